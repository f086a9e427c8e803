"""What a run that has begun keeps of its own settings, so that no change of a default can alter it."""

from typing import Any

from stillhouse.recipe import loading, roles
from stillhouse.recipe.answers import names_code
from stillhouse.recipe.roles import Affects
from stillhouse.recipe.schema import Recipe


def inherit(written: Recipe, begun: dict[str, Any], origin: str) -> Recipe:
    """Each key has its written value, else the one that the run began with, else today's default.

    `begun` is the run's stored recipe. It never says where anything is, or what code may run.
    """
    tree = written.written()
    tree["out"] = written.out
    _fill(tree, begun, written)
    _fill_length(tree, begun)
    for key in ("sources", "validation"):
        _fill_commits(tree["data"].get(key, []), begun["data"][key])
    return loading.validate(tree, type(written), origin).with_defaults()


def _fill(tree: dict[str, Any], begun: dict[str, Any], recipe: Recipe, prefix: str = "") -> None:
    declared = [name for name, _ in roles.fields(type(recipe))]
    for name, value in begun.items():
        key = prefix + name
        has_members = any(other.startswith(f"{key}.") for other in declared)
        is_code = key == "answers.check" and names_code(value)
        if key not in declared or is_code or (key == "answers" and not recipe.answers):
            continue
        if has_members and isinstance(value, dict):
            if isinstance(section := tree.setdefault(name, {}), dict):
                _fill(section, value, recipe, f"{key}.")
        elif not has_members and _decides_the_run(roles.role_of(recipe, key), key):
            tree.setdefault(name, value)


def _decides_the_run(role: roles.Role, key: str) -> bool:
    shapes_the_data = role.affects == Affects.INPUT and (bool(role.shapes) or key.startswith("answers."))
    return (role.affects == Affects.TRAJECTORY or shapes_the_data) and not role.is_path


def _fill_length(tree: dict[str, Any], begun: dict[str, Any]) -> None:
    """A number of decay steps goes with the length for which it was chosen."""
    train, decay_steps = tree["train"], begun["optim"]["decay_steps"]
    length = {name: begun["train"][name] for name in ("steps", "epochs")}
    if not any(map(train.get, length)):
        train |= length
    if decay_steps is None or length == {name: train.get(name) for name in length}:
        tree["optim"].setdefault("decay_steps", decay_steps)


def _fill_commits(sources: list[dict[str, Any]], begun: list[dict[str, Any]]) -> None:
    """A data set on the hub may have moved on since."""
    commits = {(source["path"], source["revision"]): source["commit"] for source in begun}
    for source in sources:
        if (place := (source["path"], source.get("revision"))) in commits:
            source.setdefault("commit", commits[place])
