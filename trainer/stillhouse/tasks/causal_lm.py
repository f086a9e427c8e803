"""What the language-model tasks share: next-token prediction, with a weight per token."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse import console
from stillhouse.corpus.chat.generation import TextGenerator
from stillhouse.corpus.examples import Example, Sample, iterate, read_all
from stillhouse.engine.ranks import Ranks
from stillhouse.errors import UserError
from stillhouse.models import causal, loading, locate, side_files, trainable
from stillhouse.models.kernels import attention, losses
from stillhouse.models.kernels.head import TokenLoss
from stillhouse.models.kernels.norm import use_lean_norms
from stillhouse.models.older_keys import add_older_keys
from stillhouse.models.public_names import public_name
from stillhouse.models.token_rows import untrained_tokens
from stillhouse.models.vocab.vocab_map import VocabMap
from stillhouse.recipe.roles import CHATS
from stillhouse.recipe.schema import Recipe
from stillhouse.stages.prepared import Prepared
from stillhouse.tasks import student
from stillhouse.tasks.accuracy import Accuracy, examine
from stillhouse.tasks.base import Measure, Metrics, Task
from stillhouse.tasks.inputs import GENERATION_CONFIG, VOCAB_MAP, Inputs
from stillhouse.tasks.language_export import decode_greedily, generating_lines, save_tokenizer_and_stops
from stillhouse.tasks.next_token import NextToken, TokenBatch

if TYPE_CHECKING:
    from transformers import PreTrainedModel

EXAMPLES_SEARCHED = 1000  # for tokens that the model has never seen


class CausalLm(Task):
    module: NextToken
    main_metrics = (Accuracy(),)
    higher_is_better: ClassVar[tuple[str, ...]] = ("accuracy", *Accuracy.beside)
    padded = True  # until `set_up` has shown that it can be packed

    @classmethod
    def gather_inputs(cls, prepared: Prepared) -> Inputs:
        spec, files = prepared.recipe.model, {}
        if spec.vocab_map:
            files[VOCAB_MAP] = Path(spec.vocab_map)
        if spec.name and (settings := locate.fetch_model(spec, weights=False) / GENERATION_CONFIG).is_file():
            files[GENERATION_CONFIG] = settings
        return replace(super().gather_inputs(prepared), files=files)

    def __init__(self, recipe: Recipe, inputs: Inputs, device: torch.device) -> None:
        super().__init__(recipe, inputs, device)
        self.vocab_map = VocabMap(inputs.files[VOCAB_MAP], self.tokenizer) if VOCAB_MAP in inputs.files else None
        self._has_own_loss = type(self).token_loss is not CausalLm.token_loss
        if self._has_own_loss and self.metric_names == Task.metric_names:
            self.metric_names = ("loss", "cross_entropy")

    def token_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Override this to change the loss: fp32 logits [n, V] and the next tokens [n] give each token's loss [n]."""
        return F.cross_entropy(logits, targets, reduction="none")

    def chunk_loss(self, batch: TokenBatch) -> TokenLoss:
        """The loss of one micro-batch, for the chunked head."""
        if self._has_own_loss:
            return losses.by_autograd(self.token_loss, batch.targets)
        return losses.cross_entropy(batch.targets)  # its gradient is worked out in place, which saves two copies

    def build(self) -> None:
        spec = self.recipe.model
        model = self._load() if spec.name else loading.new_causal_lm(self.config, spec.trust_remote_code)
        self._peft = trainable.add_lora(model, spec.lora) if spec.lora else None
        trainable.freeze_unread(model)
        self._plain_attention = attention.attention_of(model)
        self.module = NextToken(model.eval(), self.chunk_loss)

    def _load(self) -> PreTrainedModel:
        spec = self.recipe.model
        # bitsandbytes quantizes weights on the device that they are loaded to.
        placement = {"device_map": {"": self.device}} if spec.quantize or loading.is_quantized(self.config) else {}
        config = self.vocab_map.remap_config(self.config) if self.vocab_map else self.config
        dtype = student.weights_dtype(self.recipe, trained=not spec.lora)
        model = loading.load_causal_lm(locate.fetch_model(spec), spec, dtype, config=config, **placement)
        loading.require_exportable(model, spec)
        if GENERATION_CONFIG in self.inputs.files:
            with suppress(UserError):  # from_pretrained passes over a malformed one too
                model.generation_config = loading.load_generation_config(self.inputs.files[GENERATION_CONFIG])
        return model

    def set_up(self) -> None:
        model, packing = self.module.model, self.recipe.train.packing
        rows = len(model.get_input_embeddings().weight)
        if self.vocab_map and len(self.vocab_map.old_to_new) < len(self.tokenizer) <= rows:
            console.warn("model.vocab_map is set, but the model has a row for every token; is it the trimmed one?")
        attention.install()
        causal.check_causal(model)
        causal.check_head(model, causal.head_of(model))
        obstacle = causal.enable_packing(model, self.recipe.train.batch_tokens) if packing else None
        if obstacle:
            console.say(f"This model gets length-grouped padded batches instead of packed ones: {obstacle}")
        self.padded = bool(obstacle) or not packing
        use_lean_norms(model)

    def recompute_activations(self) -> None:
        trainable.recompute_activations(self.module.model)

    def initialise(self, ranks: Ranks, dtype: torch.dtype) -> None:
        """A LoRA also trains the rows of the user's own tokens, and of those in the data that the model never saw."""
        if not (self._peft and self.tokenizer):
            return
        added = {token.content: i for i, token in self.tokenizer.added_tokens_decoder.items()}
        names = {new: token for token, old in added.items() for new in self.generator.model_ids([old])}
        sample = read_all(Sample(self.corpus.splits["train"], EXAMPLES_SEARCHED))
        used = set(torch.cat([example.ids for example in sample]).unique().tolist())
        rows = len(self.module.model.get_output_embeddings().weight)
        own = [i for i, token in names.items() if token in self.recipe.data.own_tokens and i < rows]
        untrained = untrained_tokens(self.module.model, sorted(used & names.keys()))
        ids = ranks.gather(sorted({*own, *untrained}))[0]  # rounding must not set the ranks apart
        self.module.train_rows(ids)
        if ids:
            listing = " ".join(names[i] for i in ids[:8]) + (f" and {len(ids) - 8:,} more" if len(ids) > 8 else "")
            console.say(f"Beside the LoRA, the rows of these new or untrained tokens are trained: {listing}")

    def collate(self, examples: list[Example]) -> TokenBatch:
        return TokenBatch.of(examples, not self.padded, self.sizes)

    def validate(self, measure: Measure, ranks: Ranks, thorough: bool = False) -> Metrics:
        val = super().validate(measure, ranks)
        if val:
            entropy = val["cross_entropy" if "cross_entropy" in val else "loss"]
            val["perplexity"] = math.exp(min(entropy, 700))
            if self.tokenizer and self._val_bytes:
                val["bits_per_byte"] = entropy * self.validation_weight() / math.log(2) / self._val_bytes
        if self.recipe.data.probes and self.tokenizer and ranks.main:
            probes, most = self.recipe.data.probes.items(), self.recipe.log.probe_tokens
            with self._generating() as model:
                val["probes"] = {name: self.generator.answer(model, text, most) for name, text in probes}
        return val

    def examine(self, ranks: Ranks) -> Metrics:
        if not self.exam:
            return {}
        with self._generating() as model:
            return examine(model, self.generator, self.recipe, self.exam, ranks)

    @contextmanager
    def _generating(self) -> Iterator[PreTrainedModel]:
        self.module.update_model()
        with attention.using_attention(self.module.model, self._plain_attention):
            yield self.module.model

    @cached_property
    def _val_bytes(self) -> float:
        return math.fsum(map(self.generator.trained_bytes, iterate(self.validation_set)))

    @cached_property
    def generator(self) -> TextGenerator:
        return TextGenerator(self.tokenizer, self.vocab_map, self.recipe.data_kind == CHATS, self.recipe.data.date)

    def report(self, val: Metrics, start: Metrics) -> None:
        super().report(val, start)
        for name, answer in val.get("probes", {}).items():
            console.say(f"{name}: {self.recipe.data.probes.get(name, '')}", "bold")
            console.say(answer)

    def export(self, folder: Path) -> None:
        model = self.module.model
        self.module.update_model()
        if self._peft:
            base = public_name(str(self.recipe.model.name))
            model.name_or_path = model.config.name_or_path = base  # for PEFT's own model card
            for config in self._peft.peft_config.values():
                config.base_model_name_or_path = base
            self._peft.save_pretrained(folder / "adapter", save_embedding_layers=False)
            if self.module.token_rows:
                self.module.token_rows.add_to_adapter(model, folder / "adapter")
        if self.recipe.answers and self.recipe.answers.check:  # that is how its accuracy was measured
            decode_greedily(model)
        if self.tokenizer:
            save_tokenizer_and_stops(self.generator, model, folder)
            side_files.copy_vocabularies(self.recipe.model, self.tokenizer, folder)
        settings = model.generation_config
        if not loading.is_quantized(self.config):  # merging into quantized weights would round the LoRA away
            model = self._peft.merge_and_unload() if self._peft else model
            # transformers loads generation settings that it then refuses to save, so we write them ourselves.
            model.generation_config = type(settings)()
            model.save_pretrained(folder)
            side_files.forget_draft_layers(folder)
            side_files.copy_processors(self.recipe.model, folder)
        settings.to_json_file(folder / GENERATION_CONFIG)
        add_older_keys(folder)

    def usage(self, folder: Path) -> str:
        place, adapter, base = map(console.in_python, (folder, folder / "adapter", self.recipe.model.name))
        if loading.is_quantized(self.config):
            lines = [
                "from peft import PeftModel",
                "from transformers import AutoModelForCausalLM, GenerationConfig",
                f'model = AutoModelForCausalLM.from_pretrained({base}, device_map="cpu")',
                f"model.generation_config = GenerationConfig.from_pretrained({place})",
                f"model = PeftModel.from_pretrained(model, {adapter})",
            ]
        else:
            lines = [
                "from transformers import AutoModelForCausalLM",
                f"model = AutoModelForCausalLM.from_pretrained({place})",
            ]
        if self.tokenizer:
            lines += generating_lines(self.generator, folder)
            lines.append(f"# Or, in a terminal: stillhouse chat {console.typed(folder)}")
        return "\n".join(sorted(lines, key=lambda line: not line.startswith(("from ", "import "))))
