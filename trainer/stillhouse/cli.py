"""The command line. Heavy libraries are imported inside the commands, so that help and recipe errors come at once."""

import sys
from enum import StrEnum
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer
from pydantic import ByteSize, TypeAdapter, ValidationError

from stillhouse import api, console
from stillhouse.commands import arguments
from stillhouse.commands.exits import ending_by_signal, reporting_failures
from stillhouse.errors import UserError
from stillhouse.files import bundled
from stillhouse.recipe.schema import Recipe
from stillhouse.tasks.lookup import load_recipe

app = typer.Typer(
    help=(
        "Distil, fine-tune and pretrain small language models. With no arguments, runs the demo; "
        "with a recipe alone, trains."
    ),
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
with_overrides = {"ignore_unknown_options": True}  # sweep agents write --optim.lr=3e-4


def _home(path: Path | None) -> Path | None:
    return path.expanduser() if path else None


RecipeFile = Annotated[Path, typer.Argument(metavar="RECIPE", help="A YAML recipe.")]
Run = Annotated[Path, typer.Argument(help="A run's folder, or one checkpoint's.", callback=_home)]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as optim.lr=3e-4.")]
CheckpointName = Annotated[
    str | None, typer.Option(help="A step, `best` or a folder. Default: the exported one, else the newest.")
]
Trust = Annotated[
    bool, typer.Option("--trust-remote-code", help="Let the run's own code run: its task's module, or its model's.")
]


class Dtype(StrEnum):
    fp32 = "fp32"
    bf16 = "bf16"
    fp16 = "fp16"


class GgufType(StrEnum):
    f16 = "f16"
    q8_0 = "q8_0"
    q4_0 = "q4_0"
    q6_k = "q6_k"
    q5_k_m = "q5_k_m"
    q5_k_s = "q5_k_s"
    q4_k_m = "q4_k_m"
    q4_k_s = "q4_k_s"
    q3_k_l = "q3_k_l"
    q3_k_m = "q3_k_m"
    q3_k_s = "q3_k_s"
    q2_k = "q2_k"


def _ready(file: Path, overrides: list[str] | None) -> Recipe:
    """For the commands that only read the sources."""
    recipe = load_recipe(file, overrides or ())
    from stillhouse.stages.order import pinned

    return pinned(recipe)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        console.say(f"stillhouse {version('stillhouse')}")
        raise typer.Exit


@app.callback()
def common_options(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")] = False,
) -> None:
    pass


@app.command(context_settings=with_overrides)
def train(file: RecipeFile, overrides: Overrides = None) -> None:
    """Run the stages that are missing, train or resume, evaluate and export."""
    recipe = load_recipe(file, overrides or ())
    from stillhouse.commands.train import train

    train(recipe)


@app.command(context_settings=with_overrides)
def generate(file: RecipeFile, overrides: Overrides = None) -> None:
    """Only answer the prompts. The last line is a JSONL file of chats."""
    recipe = load_recipe(file, overrides or ())
    from stillhouse.commands.generate import generate

    generate(recipe)


@app.command(context_settings=with_overrides)
def prepare(file: RecipeFile, overrides: Overrides = None) -> None:
    """Only tokenise. The last line is the folder."""
    recipe = _ready(file, overrides)
    from stillhouse.stages.tokens import prepare_tokens

    console.say(str(prepare_tokens(recipe).folder))


@app.command(context_settings=with_overrides)
def cache(
    file: RecipeFile,
    overrides: Overrides = None,
    to_pt: Annotated[
        Path | None, typer.Option(help="Also write the cache here, in the .pt layout.", callback=_home)
    ] = None,
) -> None:
    """Only write the teacher's targets. The last line is the folder."""
    recipe = load_recipe(file, overrides or ())
    from stillhouse.commands.cache import cache

    cache(recipe, to_pt)


@app.command(context_settings=with_overrides)
def inspect(
    file: RecipeFile,
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="One line per kept example, in file order.")] = False,
    count: Annotated[int, typer.Option(min=0, help="How many examples to show.")] = 3,
) -> None:
    """Show examples with their trained tokens coloured, and the data's statistics."""
    recipe = _ready(file, overrides)
    from stillhouse.commands.inspect import inspect

    if console.is_main():
        inspect(recipe, as_json, count)


@app.command(context_settings=with_overrides)
def plan(
    file: RecipeFile,
    overrides: Overrides = None,
    gpu_memory: Annotated[str | None, typer.Option(help="Plan for a card of this size, such as 6GiB.")] = None,
) -> None:
    """Estimate the memory and disk of each stage, and find settings that fit."""
    try:
        card: int | None = TypeAdapter(ByteSize).validate_python(gpu_memory) if gpu_memory else None
    except ValidationError:
        card = 0
    if card is not None and card < 2**29:
        raise UserError(f"--gpu-memory {gpu_memory} is not the size of a card; write it with its unit, such as 6GiB")
    recipe = _ready(file, overrides)
    from stillhouse.commands.plan import plan

    plan(recipe, card)


@app.command("eval", context_settings=with_overrides)
def evaluate(run: Run, overrides: Overrides = None, checkpoint: CheckpointName = None, trusted: Trust = False) -> None:
    """Validate a run's model, or a named checkpoint."""
    from stillhouse.commands.evaluate import evaluate

    evaluate(run, checkpoint, overrides or (), trusted)


@app.command(context_settings=with_overrides)
def export(
    run: Run,
    overrides: Overrides = None,
    checkpoint: CheckpointName = None,
    to: Annotated[Path | None, typer.Option(help="Default: a folder in the run's.", callback=_home)] = None,
    comfyui: Annotated[
        Path | None, typer.Option(help="ComfyUI's folder. It gets the student as one file, and a node.", callback=_home)
    ] = None,
    gguf: Annotated[
        GgufType | None,
        typer.Option(
            metavar="TYPE",
            case_sensitive=False,
            help="One file for llama.cpp and Ollama: f16, q8_0, q4_0, or with llama-quantize a K-quant such as q4_k_m.",
        ),
    ] = None,
    dtype: Annotated[
        Dtype | None, typer.Option(help="The type of the stored weights. Default: fp32, or fp16 for ComfyUI.")
    ] = None,
    trusted: Trust = False,
) -> None:
    """Export a run's model, or a named checkpoint. The last line is the folder, or the file."""
    if to and comfyui:
        raise UserError("--comfyui says where the student goes; remove --to")
    if gguf and comfyui:
        raise UserError("--gguf is for a language model, and --comfyui for a text encoder; remove one")
    if gguf and to:
        raise UserError("--gguf writes its file into the run's folder; remove --to")
    if gguf and dtype:
        raise UserError("--gguf names the type of the weights; remove --dtype")
    from stillhouse.commands.export import export, export_to_comfyui, export_to_gguf

    if console.is_main() and gguf:
        export_to_gguf(run, checkpoint, gguf, overrides or (), trusted)
    elif console.is_main() and comfyui:
        export_to_comfyui(run, checkpoint, comfyui, overrides or (), dtype or Dtype.fp16, trusted)
    elif console.is_main():
        export(run, checkpoint, to, overrides or (), dtype or Dtype.fp32, trusted)


@app.command()
def chat(
    run: Annotated[Path, typer.Argument(help="A run's folder, or an exported model's.", callback=_home)],
    checkpoint: Annotated[str | None, typer.Option(help="A step, `best` or a folder. Default: the export.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="Most tokens in an answer.")] = 512,
    temperature: Annotated[
        float | None, typer.Option(min=0, help="0 takes the likeliest token. Default: the model's own setting.")
    ] = None,
    whole: Annotated[bool, typer.Option("--whole", help="Read all of the input as one message.")] = False,
    trusted: Trust = False,
) -> None:
    """Talk to a run's model, a line at a time. A pretrained model continues each line."""
    from stillhouse.commands.chat import chat

    if console.is_main():
        chat(run, checkpoint, system, max_tokens, temperature, whole, trusted)


@app.command()
def compare(
    runs: Annotated[list[Path], typer.Argument(help="Run folders.")],
    to: Annotated[Path, typer.Option(help="Where the picture goes.", callback=_home)] = Path("compare.png"),
    everything: Annotated[bool, typer.Option("--all", help="Show every run, key and figure.")] = False,
) -> None:
    """Show runs side by side."""
    from stillhouse.commands.compare import compare

    if console.is_main():
        compare([run.expanduser() for run in runs], to, everything)


@app.command("trim-vocab", context_settings=with_overrides)
def trim_vocab(
    file: RecipeFile,
    to: Annotated[Path, typer.Option(help="The new model's folder.", callback=_home)],
    overrides: Overrides = None,
    size: Annotated[
        int | None, typer.Option(min=1, help="The vocabulary's size. Default: what the data needs.")
    ] = None,
    keep: Annotated[
        Path | None, typer.Option(help="A file of further tokens or texts to keep, one a line.", callback=_home)
    ] = None,
) -> None:
    """Cut a model and its tokenizer down to the recipe's data."""
    recipe = _ready(file, overrides)
    from stillhouse.commands.trim_vocab import trim_vocab

    if console.is_main():
        trim_vocab(recipe, to, size, keep)


@app.command()
def doctor(speed: Annotated[bool, typer.Option("--speed", help="Also time train.compile=true.")] = False) -> None:
    """Prove this machine and launch, with tiny models and no download."""
    from stillhouse.commands.doctor import checks

    checks.doctor(speed)


@app.command()
def init(folder: Annotated[Path, typer.Argument(metavar="DIR", callback=_home)]) -> None:
    """Copy the configs, recipes and samples into a folder."""
    if console.is_main():
        console.say(
            f"{bundled.copy_to(folder)} files are in {folder}. "
            "From there, try `stillhouse launch/recipes/pretrain.yaml`"
        )


def with_command(typed: list[str]) -> list[str]:
    commands = typer.main.get_group(app).commands
    parameters = [parameter for command in commands.values() for parameter in command.params]
    options = [name for parameter in parameters for name in parameter.opts]
    flags = [name for parameter in parameters if getattr(parameter, "is_flag", False) for name in parameter.opts]
    joined = arguments.with_joined_overrides(typed, [*options, "--help", "--version"])
    return arguments.with_command(arguments.with_command_and_recipe_first(joined, set(options) - set(flags)), commands)


def execute(typed: list[str]) -> None:
    api.forbid_hub_kernels()
    app(with_command(typed), prog_name="stillhouse")


def main() -> None:
    console.quiet_libraries()
    console.use_utf_8()
    with ending_by_signal(), reporting_failures():
        execute(sys.argv[1:])
