"""The recipe's `answers` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from stillhouse.recipe.roles import Affects, key, unstated_values
from stillhouse.recipe.section import Amount, Auto, Count, Precision, Section, Weight

BUILT_IN_CHECKS = ("last_number", "exact")
GIVEN_TO_EVERY_TEMPLATE = ("messages", "tools", "add_generation_prompt")


def names_code(check: object) -> bool:
    """Whether `answers.check` is a user's function."""
    return check not in (None, *BUILT_IN_CHECKS)


class Answers(Section):
    by: Literal["teacher", "student"] = key(
        "teacher", "Who [answers the prompts](logits.md#training-from-bare-prompts)."
    )
    system: str | None = key(
        None, "The system message of each chat that has none. The export makes it the default.", unstated=None
    )
    template_args: dict[str, JsonValue] = key(
        {}, "Variables of the chat template, such as `enable_thinking`. The export keeps them.", unstated={}
    )
    n: Count = key(1, "Tries for each prompt. Equal answers are dropped.", unstated=1)
    check: str | None = key(
        None,
        "`last_number`, `exact` or your `module:function`. Only [right answers](logits.md#keeping-the-right-answers) "
        "are trained, and the student's are scored.",
        unstated=None,
    )
    reference: str = key("answer", "The column that the two built-in checks compare with.", unstated="answer")
    max_tokens: Count = key(256, "Most tokens in an answer. It also has to fit in `data.max_len`, with its prompt.")
    temperature: Weight = key(1.0, "0 always takes the likeliest token.")
    top_p: Annotated[float, Field(gt=0, le=1)] = key(1.0, "Sample among the likeliest tokens with this much mass.")
    top_k: Count | None = key(None, "Sample among this many of the likeliest tokens.")
    seed: Amount = key(0, "With the prompt, it seeds each answer.")
    precision: Auto | Precision = key("auto", "What the model computes in. `auto` is as for `train.precision`.")
    batch_size: Count = key(64, "Most prompts that are answered at once. Default: 8 for a server.", Affects.NOTHING)

    @field_validator("check")
    @classmethod
    def _names_a_check(cls, name: str | None) -> str | None:
        module, _, function = (name or "").partition(":")
        is_the_users = all(part.isidentifier() for part in (*module.split("."), function)) and module[-3:] != ".py"
        if name not in (None, *BUILT_IN_CHECKS) and not is_the_users:
            raise ValueError("it should be last_number, exact, or module:function, as in grader:is_right for grader.py")
        return name

    @field_validator("template_args")
    @classmethod
    def _are_variables(cls, arguments: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if wrong := [name for name in arguments if not name.isidentifier() or name in GIVEN_TO_EVERY_TEMPLATE]:
            raise ValueError(f"{wrong[0]!r} is no variable that can be set")
        return arguments

    @model_validator(mode="after")
    def _tries_differ(self) -> Self:
        if self.n > 1 and not self.temperature:
            raise ValueError("at temperature 0 all tries are the same; raise answers.temperature, or set answers.n=1")
        return self

    @property
    def runs_code(self) -> bool:
        return names_code(self.check)

    def sampling(self) -> dict[str, Any]:
        """The settings that decide an answer, beside its model and its question."""
        return self.model_dump(include={"temperature", "top_p", "top_k", "seed", "precision"})

    def identity(self) -> dict[str, Any]:
        """The settings that decide which chats are trained."""
        unstated, settings = unstated_values(Answers), self.model_dump(exclude={"batch_size"})
        return {name: value for name, value in settings.items() if value != unstated.get(name, ...)}
