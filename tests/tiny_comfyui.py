"""Tiny encoders with real tokenizers, each as a diffusers pipeline and as the one file that ComfyUI has."""

import io
import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import sentencepiece
import torch
import transformers
from safetensors.torch import save_file

import in_comfyui
import tiny
import tiny_pipelines
from harness import run
from stillhouse.files import bundled
from stillhouse.node import families

RECIPE = bundled.ROOT / "launch/recipes/comfyui.yaml"
PROMPTS = [line for line in (tiny.DATA / "prompts.txt").read_text("utf-8").splitlines()[:336] if "(" not in line]
TRAINED, HELD = PROMPTS[1::4], PROMPTS[::32]
T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
# ComfyUI has the width of a head and RoPE's settings in its code.
DECODER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 1}
DECODER |= {"num_key_value_heads": 1}
QWEN = {"initializer_range": 0.04, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
SECTIONS = {"rope_parameters": QWEN["rope_parameters"] | {"mrope_section": [16, 24, 24]}}
QWEN_TOKENS, PIECES = 151_936, 400
KLEIN_LAYERS = [9, 18, 27]


@dataclass(frozen=True)
class Encoder:
    kind: str  # its class in transformers
    sizes: dict  # what ComfyUI is told
    more: dict  # what transformers must be told beside that
    words: str
    prefix: tuple = ("", "")  # of its weights' names in transformers, and in ComfyUI


ENCODERS = {
    "t5": Encoder("T5EncoderModel", T5 | {"vocab_size": 32_128}, {"feed_forward_proj": "gated-gelu"}, "t5"),
    "umt5": Encoder("UMT5EncoderModel", T5 | {"vocab_size": PIECES}, {}, "unigram"),
    "gemma2": Encoder(
        "Gemma2Model",
        DECODER | {"vocab_size": PIECES},
        {"attn_logit_softcapping": None, "initializer_range": 0.04},
        "gemma",
        ("", "model."),
    ),
    "qwen3": Encoder("Qwen3Model", DECODER | {"vocab_size": QWEN_TOKENS}, QWEN, "qwen", ("", "model.")),
    "klein": Encoder(
        "Qwen3Model", DECODER | {"vocab_size": QWEN_TOKENS, "num_hidden_layers": 29}, QWEN, "qwen", ("", "model.")
    ),
    "qwen2_5_vl_text": Encoder(
        "Qwen2_5_VLForConditionalGeneration",
        DECODER | {"vocab_size": QWEN_TOKENS, "hidden_size": 128},
        QWEN | SECTIONS,
        "qwen",
        ("model.language_model.", "model."),
    ),
}
PIPELINES = {
    "Flux.1": "Flux",
    "SD3": "StableDiffusion3",
    "Chroma": "Chroma",
    "PixArt": "PixArtSigma",
    "LTX": "LTX",
    "Wan": "Wan",
    "Lumina 2": "Lumina2",
    "Z-Image": "ZImage",
    "Qwen-Image": "QwenImage",
    "Flux.2 klein": "Flux2Klein",
}


@cache
def pieces(kind):
    """A SentencePiece model with the special ids of UMT5's, or of Gemma's."""
    own = {"unk_id": 2, "bos_id": -1} if kind == "unigram" else {"unk_id": 3, "bos_id": 2, "add_dummy_prefix": False}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROMPTS),
        model_writer=(model := io.BytesIO()),
        vocab_size=PIECES,
        pad_id=0,
        eos_id=1,
        minloglevel=2,
        **own,
    )
    return model.getvalue()


@cache
def tokenizer(kind):
    folder = in_comfyui.ROOT / "comfy/text_encoders"
    if kind == "t5":
        return transformers.T5TokenizerFast.from_pretrained(folder / "t5_tokenizer")
    if kind == "qwen":
        return transformers.Qwen2Tokenizer.from_pretrained(
            folder / "qwen25_tokenizer", chat_template=tiny_pipelines.CHAT
        )
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    model = sentencepiece.SentencePieceProcessor(model_proto=pieces(kind))
    scored = [(model.id_to_piece(number), model.get_score(number)) for number in range(PIECES)]
    words = Tokenizer(models.Unigram(scored, model.unk_id()))
    around, special = ("$A </s>", ("</s>", 1)) if kind == "unigram" else ("<s> $A", ("<s>", 2))
    words.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="always" if kind == "unigram" else "never")
    words.decoder, words.post_processor = decoders.Metaspace(), processors.TemplateProcessing(around, None, [special])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>")


def model(encoder, seed):
    torch.manual_seed(seed)
    kind, settings = getattr(transformers, encoder.kind), encoder.sizes | encoder.more
    if "VL" in encoder.kind:
        settings = {"text_config": settings, "vision_config": tiny_pipelines.VISION}
    network = kind(kind.config_class(**settings)).eval()
    if "Gemma" in encoder.kind:  # or its normalised layers would drown the tokens, and leave nothing to learn
        network.get_input_embeddings().weight.data *= 10
    return network


def save_tokenizer(folder, kind):
    tokenizer(kind).save_pretrained(folder)
    if kind == "unigram":  # Gemma's is only in ComfyUI's file here, so that both places are tested
        (folder / "spiece.model").write_bytes(pieces(kind))


@dataclass
class Trained:
    """A run of the bundled recipe, and what its export printed."""

    folder: Path  # it has ComfyUI/, and all that the run needs
    title: str

    def __post_init__(self):
        self.family = families.BY_TITLE[self.title]
        self.name, self.pipeline = self.family.types[-1], self.folder / f"{PIPELINES[self.title]}Pipeline"
        self.encoder = ENCODERS["klein" if "klein" in self.title else self.family.model_type]
        self.out, self.comfyui = self.folder / self.name, self.folder / "ComfyUI"
        self.file = self.comfyui / f"models/text_encoders/original_{self.name}.safetensors"
        self.ours = {"name": self.name, "type": self.family.types[0]}
        self.theirs = {"file": self.file.name, "classes": self.family.classes, "key": self.family.key}
        self.theirs |= {"sizes": self.encoder.sizes} | (
            {"clip_l": False, "clip_g": False} if self.title == "SD3" else {}
        )

    def save_teacher(self):
        """The pipeline's folder has no weights of it."""
        diffusers_name, teacher = PIPELINES[self.title], model(self.encoder, 1)
        tiny_pipelines.save_text_parts(self.pipeline, diffusers_name)
        part = list(tiny_pipelines.components(diffusers_name))[-1]
        for folder in (self.pipeline / part, words := self.pipeline / part.replace("text_encoder", "tokenizer")):
            for file in folder.iterdir():
                file.unlink()
        teacher.config.save_pretrained(self.pipeline / part)
        save_tokenizer(words, self.encoder.words)
        index = json.loads((self.pipeline / "model_index.json").read_text("utf-8"))
        (self.pipeline / "model_index.json").write_text(json.dumps(index | {part: ["transformers", self.encoder.kind]}))

        ours, theirs = self.encoder.prefix
        weights = {
            theirs + name.removeprefix(ours): x.clone()
            for name, x in teacher.state_dict().items()
            if name.startswith(ours)
        }
        weights.pop("encoder.embed_tokens.weight", None)
        if self.family.needs_sentencepiece:
            weights["spiece_model"] = torch.tensor(list(pieces(self.encoder.words)), dtype=torch.uint8)
        self.file.parent.mkdir(parents=True, exist_ok=True)
        save_file(weights, self.file)

    def save_student(self):
        """Qwen's tokenizer is slow to load, so its students have a small one of their own."""
        folder = self.folder / f"student-{self.name}"
        if self.encoder.words == "qwen":
            return tiny.save(folder, tiny.model("qwen3", rope_parameters=QWEN["rope_parameters"]))
        return tiny.save(folder, model(self.encoder, 2), tokenizer(self.encoder.words))

    def arguments(self):
        for name, prompts in (("trained", TRAINED), ("held", HELD)):
            (self.folder / f"{name}.txt").write_text("\n".join(prompts), "utf-8")
        return [
            RECIPE,
            f"teacher.pipeline={self.pipeline}",
            f"teacher.weights={self.file}",
            f"model.name={self.folder / f'student-{self.name}'}",
            f"out={self.out}",
            f"cache_dir={self.folder / 'cache'}",
            f"data.sources={self.folder / 'trained.txt'}",
            f"data.validation={self.folder / 'held.txt'}",
            *("data.bundled_prompts=false", "adapter.width=16", "adapter.token_embeddings=32", "train.steps=4"),
            *("train.precision=fp32", "teacher.precision=fp32", "log.wandb.mode=disabled"),
        ]

    def train(self):
        self.save_teacher()
        self.save_student()
        self.printed = run(*self.arguments())
        self.exported = run("export", self.out, "--comfyui", self.comfyui)
        return self


def save_clip_l(path, seed=0):
    """ComfyUI's loader wants the real sizes. All of the layers are alike, so that it is quick to make."""
    torch.manual_seed(seed)
    sizes = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "num_hidden_layers": 1}
    weights = {}
    for name, weight in transformers.CLIPTextModel(transformers.CLIPTextConfig(**sizes)).half().state_dict().items():
        for layer in range(12):
            weights["text_model." + name.removeprefix("text_model.").replace(".0.", f".{layer}.")] = weight.clone()
    save_file(weights, path)


def r2(found, right):
    found, right = np.concatenate(found).astype(float), np.concatenate(right).astype(float)
    return 1 - np.square(found - right).sum() / np.square(right - right.mean(0)).sum()
