"""`sft` and `pretrain`: next-token prediction, with a weight per token."""

import math
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stillhouse import console
from stillhouse.corpus.examples import Corpus, Example, Examples
from stillhouse.engine.ranks import Ranks
from stillhouse.models import attention, causal, loading, locate, losses, trainable
from stillhouse.models.head import TokenLoss, chunked_loss
from stillhouse.models.packing import first_positions
from stillhouse.models.vocab_map import VocabMap
from stillhouse.recipe import Recipe
from stillhouse.targets.identity import reading
from stillhouse.tasks import student
from stillhouse.tasks.base import Measure, Output, Task
from stillhouse.tasks.generation import Writer
from stillhouse.tasks.kept import GENERATION_CONFIG, VOCAB_MAP, Kept
from stillhouse.tasks.tokens import Tokens, check_ids, open_tokenizer, prepare_tokens


class NextToken(nn.Module):
    def __init__(self, model: Any, loss: Callable[[list[Example], Tensor], TokenLoss]) -> None:
        super().__init__()
        self.model, self.loss, self.packed = model, loss, False

    def forward(self, examples: list[Example], grad_scale: float = 1.0) -> Output:
        trained = [example.trained for example in examples]
        inputs = [example.inputs for example in examples]
        starts = first_positions([len(ids) for ids in inputs])
        columns = [
            (rows + start, e.ids[rows + 1], e.weights[rows + 1])
            for e, rows, start in zip(examples, trained, starts, strict=True)
            if e.weights is not None
        ]
        rows, targets, weights = (
            torch.cat(column).to(self.model.device, non_blocking=True) for column in zip(*columns, strict=True)
        )

        hidden = causal.hidden_states(self.model, inputs, self.packed).index_select(0, rows)
        loss, figures = chunked_loss(
            hidden, causal.head_of(self.model), weights, self.loss(examples, targets), grad_scale
        )
        return Output(loss, figures * weights[:, None], [len(rows) for rows in trained])


class CausalLm(Task):
    module: NextToken
    FIGURES: tuple[str, ...] = ("loss",)

    def __init__(self, recipe: Recipe, device: torch.device, kept: Kept | None = None) -> None:
        super().__init__(recipe, device, kept)
        self._peft: Any = None

    @cached_property
    def tokens(self) -> Tokens:
        kept = self.kept
        return prepare_tokens(
            self.recipe, (kept.tokenizer, kept.tokenizer_mark) if kept and kept.tokenizer_mark else None
        )

    @cached_property
    def corpus(self) -> Corpus:
        check_ids(self.tokens.corpus, self.config, "the model")
        return self.tokens.corpus

    @cached_property
    def tokenizer(self) -> Any:
        if self.kept:
            return self.kept.tokenizer
        if self.recipe.task == "pretrain":
            return self.tokens.tokenizer
        return open_tokenizer(self.recipe, self.recipe.model)[0]

    @cached_property
    def vocab_map(self) -> VocabMap | None:
        return VocabMap(self.recipe.model.vocab_map, self.tokenizer) if self.recipe.model.vocab_map else None

    @cached_property
    def config(self) -> Any:
        vocabulary = self.kept.vocabulary if self.kept else self._vocabulary()
        return student.student_config(self.recipe, self.tokenizer, vocabulary)

    def _vocabulary(self) -> int:
        """Of a model that starts from random weights."""
        return len(self.tokenizer) if self.tokenizer else self.tokens.corpus.largest_id + 1

    def keep(self) -> Kept:
        spec, files = self.recipe.model, {}
        if spec.vocab_map:
            files[VOCAB_MAP] = Path(spec.vocab_map)
        if spec.name and (settings := locate.fetch_model(spec) / GENERATION_CONFIG).is_file():
            files[GENERATION_CONFIG] = settings
        mark = None if self.recipe.distils else self.tokens.tokenizer_mark
        return Kept(self.tokenizer, mark, self.config.get_text_config().vocab_size, files=files)

    def build(self) -> None:
        spec = self.recipe.model
        if spec.name:
            placement = {"device_map": {"": self.device}} if spec.quantize or loading.is_quantized(self.config) else {}
            config = self.vocab_map.remap_config(self.config) if self.vocab_map else self.config
            dtype = student.weights_dtype(self.recipe, trained=not spec.lora)
            model = loading.load_causal_lm(locate.fetch_model(spec), spec, dtype, config=config, **placement)
            loading.require_exportable(model, spec)
            if self.kept and GENERATION_CONFIG in self.kept.files:
                model.generation_config = loading.load_generation_config(self.kept.files[GENERATION_CONFIG])
        else:
            model = loading.new_causal_lm(self.config, spec.trust_remote_code)
        self._peft = trainable.add_lora(model, spec.lora) if spec.lora else None
        trainable.freeze_unread(model)
        self._plain_attention = model.config._attn_implementation
        self.module = NextToken(model.eval(), self._loss)

    def _loss(self, examples: list[Example], targets: Tensor) -> TokenLoss:
        return losses.cross_entropy(targets)

    def get_ready(self, ranks: Ranks) -> None:
        self.prove()

    def prove(self) -> None:
        """Shows that we can train this model, and sets it up for that."""
        model, train = self.module.model, self.recipe.train
        rows = len(model.get_input_embeddings().weight)
        if self.vocab_map and len(self.vocab_map.old_to_new) < len(self.tokenizer) <= rows:
            console.warn("model.vocab_map is set, but the model has a row for every token; is it the trimmed one?")
        attention.install()
        causal.check_causal(model)
        causal.check_head(model, causal.head_of(model))
        obstacle = causal.enable_packing(model) if train.packing else None
        if obstacle:
            console.say(f"This model gets length-grouped padded batches instead of packed ones: {obstacle}")
        self.module.packed = train.packing and not obstacle
        self.padded = not self.module.packed
        trainable.set_up_training(model, train.gradient_checkpointing is True)

    def recompute_activations(self) -> None:
        trainable.recompute_activations(self.module.model)

    def validate(self, measure: Measure, ranks: Ranks, thorough: bool = False) -> dict[str, Any]:
        val: dict[str, Any] = {}
        if examples := self.validation_set:
            sums, weight = measure(examples).sum(0), math.fsum(map(examples.weight, range(len(examples))))
            val = dict(zip(self.FIGURES, (sums / weight).tolist(), strict=True))
            entropy = val.get("cross_entropy", val["loss"])
            val["perplexity"] = math.exp(min(entropy, 700))
            if reading(self.recipe) == "text" and self.tokenizer and self._val_bytes:
                val["bits_per_byte"] = entropy * weight / math.log(2) / self._val_bytes
        if self.recipe.data.probes and self.tokenizer and ranks.main:
            with attention.using_attention(self.module.model, self._plain_attention):
                val["probes"] = {
                    name: self.writer.answer(self.module.model, text, self.recipe.log.probe_tokens)
                    for name, text in self.recipe.data.probes.items()
                }
        return val

    @cached_property
    def _val_bytes(self) -> int:
        return _text_bytes(self.validation_set, self.writer)

    @cached_property
    def writer(self) -> Writer:
        return Writer(self.tokenizer, self.vocab_map, chats=reading(self.recipe) == "chats")

    def report(self, val: dict[str, Any], start: dict[str, Any]) -> None:
        if names := [name for name in val if name != "probes"]:
            rows = [
                [label, *(figures.get(name) for name in names)]
                for label, figures in (("start", start), ("trained", val))
                if figures
            ]
            console.table(["validation", *names], rows)
        for name, answer in val.get("probes", {}).items():
            console.say(f"{name}: {self.recipe.data.probes.get(name, '')}", "bold")
            console.say(answer)

    def export(self, folder: Path) -> None:
        model = self.module.model
        if self._peft:
            for config in self._peft.peft_config.values():
                config.base_model_name_or_path = self.recipe.model.name
            self._peft.save_pretrained(folder / "adapter", save_embedding_layers=False)
        if self.tokenizer:
            self.writer.save(model, folder)
        settings = model.generation_config
        if not loading.is_quantized(self.config):  # merging into quantized weights would round the LoRA away
            model = self._peft.merge_and_unload() if self._peft else model
            # transformers loads generation settings that it then refuses to save, so we write them ourselves.
            model.generation_config = type(settings)()
            model.save_pretrained(folder)
        settings.to_json_file(folder / GENERATION_CONFIG)

    def usage(self, folder: Path) -> str:
        if loading.is_quantized(self.config):
            lines = [
                "from peft import PeftModel",
                "from transformers import AutoModelForCausalLM, GenerationConfig",
                f'model = AutoModelForCausalLM.from_pretrained("{self.recipe.model.name}", device_map="cpu")',
                f'model.generation_config = GenerationConfig.from_pretrained("{folder}")',
                f'model = PeftModel.from_pretrained(model, "{folder / "adapter"}")',
            ]
        else:
            lines = [
                "from transformers import AutoModelForCausalLM",
                f'model = AutoModelForCausalLM.from_pretrained("{folder}")',
            ]
        return "\n".join([*lines, *(self.writer.usage(folder) if self.tokenizer else [])])


def _text_bytes(windows: Examples, writer: Writer) -> int:
    """The UTF-8 size of the predicted text.

    A window is decoded behind the token before it, as spaces depend on that.
    """
    total = 0
    for i in range(len(windows)):
        ids = windows[i].ids.tolist()
        total += len(writer.decode(ids).encode()) - len(writer.decode(ids[:1]).encode())
    return total
