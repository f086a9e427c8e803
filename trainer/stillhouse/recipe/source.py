"""The keys of one source of examples."""

from typing import Any, Literal

from pydantic import model_validator

from stillhouse.recipe.roles import ALL_READINGS, REQUIRED, Affects, key
from stillhouse.recipe.section import Auto, Location, Positive, Section


class Source(Section):
    path: Location = key(REQUIRED, "File, folder, glob or hub data set.", Affects.INPUT, is_path=True)
    name: str | None = key(None, "The hub data set's configuration.", shapes=ALL_READINGS)
    split: str | None = key(None, "The hub data set's split. Default: `train`.", shapes=ALL_READINGS)
    revision: str | None = key(None, "The hub data set's branch, tag or commit.", shapes=ALL_READINGS)
    weight: Positive | None = key(None, "Share of the mix. Default: by size, or equal up to `data.train_tokens`.")
    columns: dict[Literal["prompt", "completion", "text", "messages"], str] = key(
        {}, "Which column holds what.", shapes=ALL_READINGS
    )
    filter: str | None = key(
        None, "Keeps records for which this holds, such as `score >= 3 and lang == 'en'`.", shapes=ALL_READINGS
    )
    txt: Auto | Literal["lines", "files"] = key("auto", "Whether each line or each whole .txt file is a record.")

    @model_validator(mode="before")
    @classmethod
    def _bare_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value
