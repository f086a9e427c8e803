"""The keys of one source of examples."""

from typing import Any, Literal

from pydantic import model_validator

from stillhouse.recipe.roles import ALL_KINDS, REQUIRED, TEXT, Affects, key
from stillhouse.recipe.section import Amount, Auto, Commit, Location, Positive, Section


class Source(Section):
    path: Location = key(REQUIRED, "File, folder, glob or hub data set.", Affects.INPUT, is_path=True)
    name: str | None = key(None, "The hub data set's configuration.", shapes=ALL_KINDS)
    split: str | None = key(None, "The hub data set's split. Default: `train`.", shapes=ALL_KINDS)
    revision: str | None = key(None, "The hub data set's branch, tag or commit.", shapes=ALL_KINDS)
    commit: Commit | None = key(
        None,
        "The commit that `revision` stands for. Default: the hub's, when the run begins.",
        Affects.INPUT,
        shapes=ALL_KINDS,
        unstated=None,
    )
    weight: Positive | None = key(None, "Share of the mix. Default: by size, or equal up to `data.train_tokens`.")
    columns: dict[Literal["prompt", "completion", "text", "messages"], str] = key(
        {}, "Which column holds what.", shapes=ALL_KINDS
    )
    filter: str | None = key(
        None, "Keeps records for which this holds, such as `score >= 3 and lang == 'en'`.", shapes=ALL_KINDS
    )
    txt: Auto | Literal["lines", "files"] = key("auto", "Whether each line or each whole .txt file is a record.")
    header: Auto | Amount = key(
        "auto", "The line of a table's header; `false` if it has none.", shapes=ALL_KINDS, unstated="auto"
    )
    quotes: Auto | bool = key(
        "auto",
        "Whether `\"` encloses a table's cells, or is part of their text.",
        shapes=ALL_KINDS,
        unstated="auto",
    )
    dtype: Auto | Literal["uint16", "uint32", "int64"] = key(
        "auto", "The type of the ids in token files that another tool wrote.", shapes=(TEXT,), unstated="auto"
    )

    @model_validator(mode="before")
    @classmethod
    def _bare_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value
