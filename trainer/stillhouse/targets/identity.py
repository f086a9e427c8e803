"""What a cache is made from. A recipe and a stored cache each give one, and the two are compared."""

import posixpath
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from stillhouse.corpus.chat.checks import load_check
from stillhouse.corpus.chat.template import names_a_file, read_template
from stillhouse.corpus.held_out import HeldOut, held_out
from stillhouse.corpus.readers.files import is_available, is_on_the_hub
from stillhouse.corpus.readers.records import Reader
from stillhouse.corpus.text.windows import holds_token_files
from stillhouse.files.storage import digest, fingerprint
from stillhouse.migrations.records import NOTHING
from stillhouse.models import fingerprints, locate, weight_sets
from stillhouse.recipe import roles
from stillhouse.recipe.data import Data
from stillhouse.recipe.model import Pretrained
from stillhouse.recipe.schema import Recipe
from stillhouse.recipe.source import Source
from stillhouse.recipe.teacher import Teacher
from stillhouse.targets.meta import META, read_metas
from stillhouse.targets.pipeline.parts import fetch_parts, local_parts
from stillhouse.targets.schema import HIDDEN_KIND, LOGITS_KIND

# Those without a dot go into the cache's fingerprint. The others are compared only where their whole cannot be.
INPUTS = {
    "pipeline": "the pipeline's class, settings or tokenizers",
    "weights": "the teacher's weights",
    "weights.config": "the teacher's config",
    "weights.commit": "the teacher's commit on the hub",
    "additions": "the teacher's adapter or own code",
    "tokenizer": "the teacher's tokenizer",
    "sources": "data.sources",
    "validation": "data.validation",
    "commits": "the data set's commit on the hub",
    "answerer": "the student that answered",
    "generation": "the stop tokens, adapter or own code of the model that answered",
}
LISTS = ("sources", "validation")  # each source of these is an input of its own
UNSTATED: dict[str, Any] = {
    **{f"data.{name}": value for name, value in roles.unstated_values(HeldOut).items()},
    **{f"teacher.{name}": value for name, value in roles.unstated_values(Teacher).items()},
    "teacher.batch_size": None,
    "answers": None,
}
# By the tokens stage, where they are `auto`.
FOUND_OUT = ("data.date", "data.bundled_prompts", "data.vary_padding", "data.comfyui")
PIPELINE_DECIDES = ("teacher.layers", "teacher.padding", "data.template", "data.max_len")


@dataclass(frozen=True)
class Input:
    """One that is on this disk is compared by its content, and any other by its name."""

    content: str | None
    name: Any = None

    def is_met_by(self, recorded: "Input") -> bool:
        return self.content == recorded.content if self.content else _plain(self.name) == _plain(recorded.name)


@dataclass(frozen=True)
class Identity:
    settings: dict[str, Any]  # by their dotted keys
    inputs: dict[str, Input]

    @classmethod
    def of_cache(cls, meta: dict[str, Any]) -> "Identity":
        settings = UNSTATED | {key: value for key, value in meta["identity"].items() if key not in INPUTS}
        if not settings["data.date"]:  # its template prints none, so it serves any day
            del settings["data.date"]
        return cls(settings, {key: Input(found["content"], found["name"]) for key, found in meta["inputs"].items()})

    @classmethod
    def of_recipe(cls, recipe: Recipe) -> "Identity":
        """It lacks what the recipe leaves to the cache."""
        settings, inputs = _settings(recipe), _teacher_inputs(recipe.teacher) | _answerers_inputs(recipe)
        for key, data in (("sources", recipe.data), ("validation", held_out(recipe.data))):
            if data.sources or is_complete(recipe):
                inputs |= _source_inputs(key, recipe, data)
        inputs |= _commits(recipe.data)
        if names_a_file(template := settings.get("data.chat_template")):
            file = Path(settings.pop("data.chat_template")).expanduser()
            settings |= {"data.chat_template": read_template(file)} if file.is_file() else {}
            inputs["template"] = Input(NOTHING if file.is_file() else None, template)  # its content is in `settings`
        else:
            inputs["template"] = Input(NOTHING)
        found = cls(settings, inputs)
        if not (found.can_be_made or recipe.given("data.split_by")):  # then it cannot be split anew
            settings.pop("data.split_by", None)
        return found

    @property
    def can_be_made(self) -> bool:
        """Whether the teacher and the sources are on this disk."""
        needed = ("weights", "tokenizer", "sources", "validation")
        return all(self.content(key) for key in needed) and self.content("weights") != NOTHING

    def content(self, key: str) -> str | None:
        return self.inputs[key].content if key in self.inputs else None

    def differences(self, cached: "Identity") -> dict[str, str]:
        """A line for each key that both have, in which a cache is not what this recipe asks for."""
        found = {
            key: f"{key}: {cached.settings[key]!r} in the cache, {value!r} in the recipe"
            for key, value in self.settings.items()
            if cached.settings.get(key, value) != value
        }
        shared = {key: (ours, cached.inputs[key]) for key, ours in self.inputs.items() if key in cached.inputs}
        verified = {key for key, (ours, theirs) in shared.items() if ours.content and ours.is_met_by(theirs)}
        for key, (ours, theirs) in shared.items():
            if not (key in LISTS or key.partition(".")[0] in verified or ours.is_met_by(theirs)):
                found[key] = _describe(key, ours, theirs)
        return found

    def fingerprinted(self) -> dict[str, Any]:
        """meta.json's `identity`."""
        settings = {key: value for key, value in self.settings.items() if value != UNSTATED.get(key, ...)}
        contents = {key: self.content(key) for key in INPUTS if "." not in key}
        return settings | {key: content for key, content in contents.items() if content not in (None, NOTHING)}

    def recorded(self) -> dict[str, Any]:
        """meta.json's `inputs`."""
        return {key: asdict(found) for key, found in self.inputs.items()}


def cache_kind(recipe: Recipe) -> str:
    return LOGITS_KIND if recipe.needs_teachers_head else HIDDEN_KIND


def is_complete(recipe: Recipe) -> bool:
    """Whether the recipe says how to make its cache. Otherwise it relies on one that exists."""
    has_prompts = recipe.data.sources or (recipe.has_bundled_prompts and not _has_own_prompts(recipe.teacher.cache))
    return bool(recipe.teacher.origin and has_prompts)


def _has_own_prompts(cache: str | None) -> bool:
    """Whether this is a finished cache that has more than the bundled prompts."""
    if not (cache and Path(cache, META).is_file()):
        return False
    identity = read_metas([Path(cache)]).get(Path(cache), {}).get("identity", {})
    return "sources" in identity or "bundled" not in identity


def _settings(recipe: Recipe) -> dict[str, Any]:
    settings = {
        f"{section}.{name}": value
        for section in ("teacher", "data")
        for name, value in roles.shaping(getattr(recipe, section), recipe.data_kind).items()
    }
    settings |= {} if recipe.data_kind == roles.TEXT else {"data.whole": isinstance(recipe.data, HeldOut)}
    settings |= recipe.own_cache_keys() | {"answers": recipe.answers and recipe.answers.identity()}
    if recipe.answers and recipe.answers.runs_code and (check := load_check(recipe.answers)):
        settings["answers"] |= {"check": f"{check.name}, as of {check.fingerprint}"}
    if recipe.teacher.batch_size == 1:
        settings["teacher.batch_size"] = 1
    if recipe.teacher.pipeline and (component := _as_a_model(recipe.teacher).subfolder or recipe.teacher.component):
        settings["teacher.component"] = component

    left_open = [key for key in ("teacher.precision", *FOUND_OUT) if settings.get(key) == "auto"]
    left_open += PIPELINE_DECIDES if recipe.teacher.pipeline else ()
    left_open += () if is_complete(recipe) else (key for key in settings if not recipe.given(key))
    return {"task": cache_kind(recipe)} | {key: value for key, value in settings.items() if key not in left_open}


def _as_a_model(teacher: Teacher) -> Teacher:
    parts = local_parts(teacher)
    return parts.model(teacher) if parts else teacher


def _teacher_inputs(teacher: Teacher) -> dict[str, Input]:
    if not teacher.origin:
        return {}
    name_parts = (teacher.origin, teacher.subfolder, teacher.revision)
    name = "/".join(filter(None, name_parts))
    inputs = {"pipeline": Input(NOTHING, name)}
    if teacher.pipeline:
        parts = fetch_parts(teacher) if _is_a_folder(teacher.pipeline) else local_parts(teacher)
        inputs["pipeline"] = Input(parts.fingerprint() if parts else None, name)

    spec = _as_a_model(teacher)
    place, origin = locate.local_tokenizer(spec), spec.tokenizer or spec.name
    content = place and fingerprints.of_tokenizer(place, with_named_templates=True)
    inputs["tokenizer"] = Input(content or (NOTHING if _is_a_folder(origin) else None), spec.tokenizer)
    return inputs | _weights_inputs(spec, teacher.weights or name, place)


def _weights_inputs(spec: Teacher, name: str, tokenizer: Path | None) -> dict[str, Input]:
    folder, is_local = locate.local_model(spec), _is_a_folder(spec.name)
    if not folder:
        return {"weights": Input(NOTHING if is_local else None, name)}
    weights = fingerprints.of_weights(folder, spec.weights_file)
    inputs = {"weights": Input(weights, name), "weights.config": Input(fingerprints.of_config(folder))}
    if not is_local:
        inputs["weights.commit"] = Input(locate.commit_of(spec))
    if weights:
        return inputs | {"additions": Input(_additions(folder, tokenizer, spec) or NOTHING)}

    if spec.weights:  # it has been deleted or moved, so it is known by its name
        return inputs

    # A folder without its weights may be a copy under way. Only a pipeline is of use without its encoder's.
    is_deliberate = bool(spec.cache or spec.pipeline) and not weight_sets.has_some_weights(folder)
    if is_local and not is_deliberate:
        return {"weights": Input(NOTHING, name)}
    if spec.cache and spec.pipeline:  # the cache stands for the encoder, wherever the rest is now
        return {"weights.config": inputs["weights.config"]}
    return inputs


def _additions(folder: Path, tokenizer: Path | None, spec: Pretrained) -> str | None:
    found = [
        fingerprints.of_additions(folder, spec),
        tokenizer and fingerprints.of_tokenizer_code(tokenizer, spec),
    ]
    return fingerprint(found) if any(found) else None


def _answerers_inputs(recipe: Recipe) -> dict[str, Input]:
    if not recipe.answers:
        return {}
    spec, inputs = recipe.answerer, {}
    folder, tokenizer = locate.local_model(spec), locate.local_tokenizer(spec)
    weights = folder and fingerprints.of_weights(folder, spec.weights_file)
    if folder and weights:
        inputs["generation"] = Input(fingerprints.of_generation(folder, spec))
    if spec is recipe.model:
        inputs["answerer"] = Input(None, spec.name)
    if spec is recipe.model and weights and tokenizer:
        content = fingerprint([weights, fingerprints.of_tokenizer(tokenizer), spec.quantize])
        inputs["answerer"] = Input(content, spec.name)
    return inputs


def _source_inputs(key: str, recipe: Recipe, data: Data) -> dict[str, Input]:
    """The list, which has a fingerprint only if all of it is here, and each of its sources."""
    sources = [source.model_copy(update={"commit": None}) for source in data.sources]
    is_text = recipe.data_kind == roles.TEXT
    here = [source for source in sources if is_available(source)]
    weights = [source.weight for source in sources]
    if is_text and holds_token_files(data):
        digests = [digest(file) for file in sorted(Path(sources[0].path).glob("*.bin"))]
        parts: list[Any] = [digests if sources[0].dtype == "auto" else [digests, sources[0].dtype]]
        whole = fingerprint(parts[0])
    else:
        documents = is_text or (recipe.data_kind == roles.CHATS and not recipe.answers)
        parts = Reader(data.model_copy(update={"sources": here}), documents).contents()
        whole = fingerprint([fingerprint(parts), weights]) if is_text else fingerprint(parts)

    inputs = {key: Input(NOTHING if not sources else whole if here == sources else None)}
    inputs[f"{key}.count"] = Input(None, len(sources))
    inputs |= {f"{key}.weights": Input(None, weights)} if is_text else {}
    for number, source in enumerate(sources):
        # A missing folder, such as data/prompts, looks like a hub id.
        is_verified = source in here and not is_on_the_hub(source)
        inputs[f"{key}.{number}"] = Input(
            fingerprint(parts[here.index(source)]) if is_verified else None, _name(source)
        )
    return inputs


def _name(source: Source) -> dict[str, Any]:
    return source.model_dump(mode="json", exclude={"weight"}, exclude_defaults=True)


def _commits(data: Data) -> dict[str, Input]:
    commits = [source.commit for source in (*data.sources, *data.validation) if source.commit]
    return {"commits": Input(fingerprint(commits) if commits else None)}


def _is_a_folder(name: str | None) -> bool:
    return bool(name and Path(name).exists())


def _plain(name: Any) -> Any:
    """The same for the ways to write one path."""
    if isinstance(name, dict):
        return name | {"path": _plain(name.get("path"))}
    return posixpath.normpath(name.replace("\\", "/")) if isinstance(name, str) else name


def _describe(key: str, ours: Input, theirs: Input) -> str:
    whole, _, part = key.partition(".")
    what = INPUTS.get(key) or (f"data.{key}" if whole in LISTS else "data.chat_template")
    if part in ("count", "weights"):
        return f"the {part} of data.{whole}: {theirs.name} in the cache, {ours.name} in the recipe"
    if not ours.content:
        return f"{what}: {_shown(ours)} is not on this disk, and the cache was made from {_shown(theirs)}"
    if not theirs.content and whole in LISTS:
        return f"{what}: this cache can verify {_shown(ours)} only together with all of its other sources"
    if key == "weights" and ours.content == NOTHING:
        return f"{what}: {ours.name} has no complete set of them"
    return f"{what}: not the same"


def _shown(found: Input) -> str:
    if isinstance(found.name, dict):
        return ", ".join(str(value) if key == "path" else f"{key}: {value}" for key, value in found.name.items())
    return str(found.name or "one of no recorded name")
