"""Real diffusers pipelines with tiny random text parts, and no denoiser unless one is asked for."""

import inspect
import json
import sys
from pathlib import Path

import diffusers
import torch
import transformers
import transformers.processing_utils  # it replaces `transformers` in sys.modules, to which we add a class
import yaml
from tokenizers import Tokenizer, processors

import tiny

PROMPTS = [prompt[:60].strip() for prompt in (tiny.DATA / "prompts.txt").read_text("utf-8").splitlines()[:336:4]]
TRAINED, HELD = PROMPTS[:60], PROMPTS[60:]
T5 = tiny.FAMILIES["t5"] | {
    "vocab_size": tiny.VOCABULARY,
    "feed_forward_proj": "gated-gelu",
    "num_layers": 3,
    "d_ff": 96,
}
LLM = tiny.COMMON | tiny.DECODER | {"num_hidden_layers": 3, "max_position_embeddings": 4096}
CLIP = tiny.COMMON | tiny.FAMILIES["bert"] | {"num_hidden_layers": 3, "projection_dim": 24, "eos_token_id": 1}
CLIP["max_position_embeddings"] = 77  # as the real one has, which is the length that pipelines pad to
ONE_HEAD = {"num_attention_heads": 1, "num_key_value_heads": 1}  # Sana's instruction is over 1,000 of our tokens
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
ROTARY = {"rope_parameters": {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e6}}
PIXTRAL = {"model_type": "pixtral", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
CHAT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content if m.content is string else m.content[0].text }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def deep(settings, layers):
    return settings | {"num_hidden_layers": layers}


# name: the class, its config, the kind of tokenizer, and the student's family
ENCODERS = {
    "t5": ("T5EncoderModel", T5, "t5"),
    "t5-wide": ("T5EncoderModel", T5 | {"d_model": 80}, "t5"),
    "umt5": ("UMT5EncoderModel", T5, "t5"),
    "clip": ("CLIPTextModel", CLIP, "clip"),
    "clip+": ("CLIPTextModelWithProjection", deep(CLIP, 4), "clip"),
    "clip+long": ("CLIPTextModelWithProjection", deep(CLIP, 4) | {"max_position_embeddings": 248}, "clip"),
    "bert": ("BertModel", tiny.COMMON | tiny.FAMILIES["bert"], "t5"),
    "gemma": ("GemmaModel", LLM, "gemma"),
    "gemma2": ("Gemma2Model", LLM, "gemma"),
    "gemma2-narrow": ("Gemma2Model", LLM | ONE_HEAD, "gemma"),
    "glm": ("GlmModel", LLM, "bos"),
    "llama": ("LlamaModel", LLM, "chat"),
    "llama+": ("LlamaForCausalLM", LLM, "bos"),
    "smollm3": ("SmolLM3ForCausalLM", LLM | {"vocab_size": 128_256}, "bos"),
    "qwen3": ("Qwen3Model", LLM, "chat"),
    "qwen3+": ("Qwen3ForCausalLM", deep(LLM, 28), "chat"),
    "qwen2.5vl": ("Qwen2_5_VLForConditionalGeneration", {"text_config": LLM | ROTARY, "vision_config": VISION}, "chat"),
    "qwen2.5vl-text": ("Qwen2_5_VLTextModel", LLM | ROTARY, "chat"),
    "qwen3vl": (
        "Qwen3VLForConditionalGeneration",
        {"text_config": deep(LLM | ROTARY, 10), "vision_config": VISION},
        "chat",
    ),
    "qwen3vl-base": ("Qwen3VLModel", {"text_config": deep(LLM | ROTARY, 36), "vision_config": VISION}, "chat"),
    "mistral3": ("Mistral3Model", {"text_config": LLM, "vision_config": PIXTRAL}, "chat"),
    "mistral3+": (
        "Mistral3ForConditionalGeneration",
        {"text_config": deep(LLM, 31), "vision_config": PIXTRAL},
        "chat",
    ),
}
# The pipeline's class, less "Pipeline", and its text encoders in order.
FAMILIES = {
    "Allegro": "t5",
    "AnimateDiff": "clip",
    "AnyFlow": "umt5",
    "AuraFlow": "umt5",
    "Bria": "t5",
    "BriaFibo": "smollm3",
    "Chroma": "t5",
    "CogVideoX": "t5",
    "CogView3Plus": "t5",
    "CogView4": "glm",
    "Cosmos2TextToImage": "t5",
    "Cosmos2_5_PredictBase": "qwen2.5vl",
    "CosmosTextToWorld": "t5",
    "EasyAnimate": "qwen2.5vl",
    "ErnieImage": "mistral3",
    "Flux": "clip t5",
    "Flux2": "mistral3+",
    "Flux2Klein": "qwen3+",
    "Helios": "umt5",
    "HiDreamImage": "clip+long clip+long t5 llama+",
    "HunyuanDiT": "bert t5",
    "HunyuanImage": "qwen2.5vl t5",
    "HunyuanVideo": "llama clip",
    "HunyuanVideo15": "qwen2.5vl-text t5",
    "IF": "t5",
    "Kandinsky3": "t5",
    "Kandinsky5T2I": "qwen2.5vl clip",
    "Krea2": "qwen3vl-base",
    "LatentConsistencyModel": "clip",
    "Latte": "t5",
    "LongCatImage": "qwen2.5vl",
    "LTX": "t5",
    "LTX2": "gemma2",
    "Lumina": "gemma",
    "Lumina2": "gemma2",
    "Mochi": "t5",
    "NucleusMoEImage": "qwen3vl",
    "OvisImage": "qwen3",
    "PixArtAlpha": "t5",
    "PixArtSigma": "t5",
    "PRX": "t5",
    "QwenImage": "qwen2.5vl",
    "QwenImage21": "qwen3vl",
    "Sana": "gemma2-narrow",
    "SanaSprint": "gemma2",
    "SanaVideo": "gemma2",
    "SkyReelsV2": "umt5",
    "StableCascadePrior": "clip+",
    "StableDiffusion": "clip",
    "StableDiffusion3": "clip+ clip+ t5-wide",
    "StableDiffusionXL": "clip clip+",
    "Wan": "umt5",
    "ZImage": "qwen3",
}


def tokenizer(kind):
    """All have the vocabulary of `tiny.tokenizer`, and differ in their special tokens and padding."""
    bpe = Tokenizer.from_str(tiny.tokenizer().backend_tokenizer.to_str())
    marks = [("<|endoftext|>", 0), ("<|im_start|>", 1), ("<|im_end|>", 2)]
    around, settings = {
        "t5": ("$A <|im_end|>", {"pad_token": "<|endoftext|>", "model_max_length": 512}),
        "clip": ("<|endoftext|> $A <|im_start|>", {"pad_token": "<|im_start|>", "model_max_length": 77}),
        "gemma": ("<|im_start|> $A", {"pad_token": "<|endoftext|>", "padding_side": "left"}),
        "bos": ("<|im_start|> $A", {"pad_token": "<|endoftext|>"}),
        "chat": ("$A", {"pad_token": "<|endoftext|>", "chat_template": CHAT}),
    }[kind]
    bpe.post_processor = processors.TemplateProcessing(around, special_tokens=marks)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token="<|im_end|>", **settings)


class TextProcessor(transformers.PreTrainedTokenizerFast):
    """The text half of a multimodal processor, whose other half needs torchvision."""

    tokenizer = property(lambda self: self)

    def apply_chat_template(self, messages, **options):
        return [super().apply_chat_template(messages, **options)]


def encoder(name, seed=1):
    torch.manual_seed(seed)
    kind = getattr(transformers, ENCODERS[name][0])
    return kind(kind.config_class(**ENCODERS[name][1])).eval()


def student(folder, name):
    """A model of the encoder's kind, with other weights. A multimodal or deep one gets a small plain decoder."""
    kind = ENCODERS[name][2]
    model = tiny.model("qwen3", max_position_embeddings=4096) if kind == "chat" else encoder(name, seed=2)
    return tiny.save(Path(folder), model, tokenizer(kind))


def pipeline_class(family):
    return getattr(diffusers, f"{family}Pipeline")


def components(family):
    names = FAMILIES[family].split()
    return dict(zip(["text_encoder", *(f"text_encoder_{n}" for n in range(2, 5))], names, strict=False))


def other_parts(family):
    """The constructor's arguments that have no default, and are not for text."""
    parameters = list(inspect.signature(pipeline_class(family).__init__).parameters.values())[1:]
    needed = (p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD)
    return [name for name in needed if not name.startswith(("text_encoder", "tokenizer", "processor", "text_proc"))]


def save_text_parts(folder, family):
    """A pipeline's folder from which all but the text parts have been deleted."""
    folder, expected = Path(folder), inspect.signature(pipeline_class(family).__init__).parameters
    index = {"_class_name": f"{family}Pipeline"} | {name: ["diffusers", "AutoModel"] for name in other_parts(family)}
    for seed, (part, name) in enumerate(components(family).items(), 3):
        encoder(name, seed).save_pretrained(folder / part)
        index[part] = ["transformers", ENCODERS[name][0]]
        for words in {part.replace("text_encoder", "tokenizer"), "processor", "text_processor"} & expected.keys():
            tokenizer(ENCODERS[name][2]).save_pretrained(folder / words)
            index[words] = ["transformers", "TextProcessor" if family == "QwenImage21" else "PreTrainedTokenizerFast"]
    sys.modules["transformers"].TextProcessor = TextProcessor
    (folder / "model_index.json").write_text(json.dumps(index))
    return folder


def load_text_parts(folder, family, **parts):
    return diffusers.DiffusionPipeline.from_pretrained(folder, **dict.fromkeys(other_parts(family)), **parts)


def save_whole_flux(folder):
    torch.manual_seed(0)
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 32, "pooled_projection_dim": 32}
    denoiser = diffusers.FluxTransformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=1, axes_dims_rope=[4, 4, 8], **sizes
    )
    vae = diffusers.AutoencoderKL(block_out_channels=[4], latent_channels=1, norm_num_groups=1, shift_factor=0.0)
    texts = encoder("clip"), tokenizer("clip"), encoder("t5"), tokenizer("t5")
    diffusers.FluxPipeline(diffusers.FlowMatchEulerDiscreteScheduler(), vae, *texts, denoiser).save_pretrained(folder)
    return Path(folder)


def save_whole_sdxl(folder):
    torch.manual_seed(0)
    denoiser = diffusers.UNet2DConditionModel(
        block_out_channels=[8],
        down_block_types=["CrossAttnDownBlock2D"],
        up_block_types=["CrossAttnUpBlock2D"],
        layers_per_block=1,
        norm_num_groups=2,
        attention_head_dim=2,
        cross_attention_dim=64,
        addition_embed_type="text_time",
        addition_time_embed_dim=2,
        projection_class_embeddings_input_dim=6 * 2 + CLIP["projection_dim"],
        sample_size=16,
    )
    vae = diffusers.AutoencoderKL(block_out_channels=[4], norm_num_groups=1)
    texts = encoder("clip"), encoder("clip+"), tokenizer("clip"), tokenizer("clip")
    diffusers.StableDiffusionXLPipeline(vae, *texts, denoiser, diffusers.DDIMScheduler()).save_pretrained(folder)
    return Path(folder)


def write_recipe(folder, pipeline, encoder_name, **teacher):
    for name, prompts in (("train", TRAINED), ("held", HELD)):
        (folder / f"{name}.txt").write_text("\n".join(prompts))
    recipe = {
        "task": "distill_hidden",
        "out": str(folder / "run"),
        "cache_dir": str(folder / "cache"),
        "model": {"name": str(student(folder / "student", encoder_name))},
        "teacher": {"pipeline": str(pipeline), "precision": "fp32", **teacher},
        "data": {
            "sources": str(folder / "train.txt"),
            "validation": str(folder / "held.txt"),
            "negatives": "Blurry",
            "bundled_prompts": False,
        },
        "train": {"steps": 4, "precision": "fp32"},
        "adapter": {"width": 16},
        "log": {"wandb": {"mode": "disabled"}},
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return folder / "recipe.yaml"


def paint(pipe, prompt="a red kite", **arguments):
    pipe.set_progress_bar_config(disable=True)
    small = {"num_inference_steps": 1, "height": 16, "width": 16, "output_type": "np"}
    return torch.tensor(pipe(prompt, generator=torch.Generator().manual_seed(0), **small, **arguments).images)
