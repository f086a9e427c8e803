"""Finding the cache that a recipe asks for."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from stillhouse.corpus import bundled_prompts
from stillhouse.errors import UserError
from stillhouse.migrations import older_caches, records
from stillhouse.recipe.schema import Recipe
from stillhouse.recipe.source import Source
from stillhouse.targets.cache import TargetCache
from stillhouse.targets.identity import Identity, is_complete
from stillhouse.targets.meta import is_finished, read_meta, read_metas
from stillhouse.targets.outputs import outputs_of
from stillhouse.targets.padding import is_worth_varying
from stillhouse.targets.pipeline.recheck import Recheck

# These only choose among examples. A cache that differs in nothing else is the start of a grown one.
CHOOSING = (
    "sources",
    "validation",
    "commits",
    "answers",
    "answerer",
    "generation",
    "data.val_size",
    "data.seed",
    "data.split_by",
    "data.date",
    "data.bundled_prompts",
    "data.vary_padding",
    "data.comfyui",
    "data.limit",
    "data.negatives",
    "data.probes",
    "data.whole",
)


@dataclass
class Search:
    recipe: Recipe
    own: str | None  # the fingerprint of the cache that the run has been trained on so far

    @cached_property
    def wanted(self) -> Identity:
        return Identity.of_recipe(self.recipe)

    @cached_property
    def metas(self) -> dict[Path, dict[str, Any]]:
        """Of the cache in `teacher.cache`, and of those in `cache_dir`."""
        named = [Path(self.recipe.teacher.cache)] if self.recipe.teacher.cache else []
        metas = read_metas([*named, *sorted(Path(self.recipe.cache_dir).glob("targets-*"))])
        return {folder: meta for folder, meta in metas.items() if "prompts" in meta}

    @cached_property
    def recheck(self) -> Recheck:
        return Recheck(self.recipe.teacher)

    def find(self) -> Path | None:
        """A matching cache, finished or not. Raises if `teacher.cache` names one that cannot grow into it."""
        if named := self.recipe.teacher.cache:
            if not (meta := self.metas.get(Path(named))):
                read_meta(Path(named))  # it refuses a newer format
                return None
            found = self._differences(meta)
            if not found and not self.is_outdated(Path(named), meta):
                return Path(named)
            if not (is_complete(self.recipe) and all(key.startswith(CHOOSING) for key in found)):
                raise UserError(
                    f"the cache in {named} does not match the recipe:\n  "
                    + "\n  ".join(found.values())
                    + "\nChange the recipe, or name another folder in teacher.cache. "
                    "To train on this cache as it is, leave the teacher's name and data.sources out."
                )
        matching = {folder: meta for folder, meta in self.metas.items() if not self._differences(meta)}
        return self._best([folder for folder, meta in matching.items() if not self.is_outdated(folder, meta)])

    def _differences(self, meta: dict[str, Any]) -> dict[str, str]:
        found = self.wanted.differences(Identity.of_cache(meta))
        if not self.recipe.given("data.max_len") and meta["identity"].get("data.max_len") == meta.get("context"):
            found.pop("data.max_len", None)  # the default shrank to fit the teacher
        if meta["fingerprint"] == self.own:  # its run goes on with what it cannot verify
            here = {key for key in self.wanted.inputs if self.wanted.content(key)}
            found = {key: line for key, line in found.items() if older_caches.can_verify(meta, key, here)}
        return found

    def nearest_with(self, missing: Source) -> str:
        """Why no cache that was made from a source of this name can stand in for it, if there is such a cache."""
        found = {
            folder: self._differences(meta)
            for folder, meta in self.metas.items()
            if missing.path in str([entry["name"] for entry in meta["inputs"].values()])
        }
        nearest = min(found, key=lambda folder: len(found[folder]), default=None)
        lines = (
            [f"{nearest} was made from it, but does not match the recipe:", *found[nearest].values()] if nearest else []
        )
        return "".join(f"\n  {line}" for line in lines) if lines[1:] else ""

    def _best(self, folders: list[Path]) -> Path | None:
        """The run's own comes first, then finished ones, then those split by prompt."""
        metas = {folder: self.metas[folder] for folder in folders}
        folders = [folder for folder in folders if metas[folder]["fingerprint"] == self.own] or folders
        made_from = ("weights", "additions", "sources", "validation", "commits", "bundled", "data.vary_padding")
        versions = {str([metas[folder]["identity"].get(key) for key in made_from]) for folder in folders}
        if len(versions) > 1 and not self.wanted.can_be_made:
            raise UserError(
                "the teacher or the sources are not on this disk, and several caches could be theirs; "
                f"set teacher.cache to one of {', '.join(map(str, folders))}"
            )

        def rank(folder: Path) -> tuple[bool, bool]:
            return not is_finished(folder), "data.split_by" not in metas[folder]["identity"]

        return min(folders, key=rank, default=None)

    def is_outdated(self, folder: Path, meta: dict[str, Any]) -> bool:
        """Whether a new cache is to take its place, although it was made from the same inputs.

        Its targets may still be reused there.
        """
        if meta["fingerprint"] == self.own or not self.wanted.can_be_made:
            return False
        return (
            older_caches.must_be_made_again(folder, meta, has_answers="generation" in self.wanted.inputs)
            or self.may_be_of_another_teacher(meta)
            or self._has_other_prompts(meta)
            or self._pipeline_has_changed(folder, meta)
        )

    def _has_other_prompts(self, meta: dict[str, Any]) -> bool:
        """Than the recipe would get today: other bundled ones, or at other lengths than `auto` gives."""
        bundled = bundled_prompts.fingerprint() if self.recipe.has_bundled_prompts else None
        outputs = outputs_of(meta)
        wants_varied = is_worth_varying(outputs.padding, outputs.max_len, meta.get("context"))
        has_other_lengths = self.recipe.data.vary_padding == "auto" and wants_varied != ("varied" in meta["prompts"])
        return has_other_lengths or meta["identity"].get("bundled") != bundled

    def may_be_of_another_teacher(self, meta: dict[str, Any]) -> bool:
        has_additions = self.wanted.content("additions") != records.NOTHING
        return has_additions and not older_caches.records_all_of_its_teacher(meta)

    def _pipeline_has_changed(self, folder: Path, meta: dict[str, Any]) -> bool:
        if "pipeline" not in meta:
            return False
        train = TargetCache(folder).corpus(with_targets=False).splits["train"] if is_finished(folder) else None
        return not self.recheck.agrees(meta["pipeline"], train)
