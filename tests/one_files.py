"""Weights as one file, in each of the ways that users of ComfyUI have them. Each returns what it stands for."""

import json

import gguf
import torch
from safetensors.torch import save_file

FP8 = torch.float8_e4m3fn
KINDS = gguf.GGMLQuantizationType
# llama.cpp's names, written out, so that they do not come from the table that the reader uses.
T5_NAMES = {
    "shared": "token_embd",
    "encoder.final_layer_norm": "enc.output_norm",
    "encoder.block.": "enc.blk.",
    "layer.0.SelfAttention.relative_attention_bias": "attn_rel_b",
    "layer.0.SelfAttention.": "attn_",
    "layer.0.layer_norm": "attn_norm",
    "layer.1.layer_norm": "ffn_norm",
    "layer.1.DenseReluDense.wi_0": "ffn_gate",
    "layer.1.DenseReluDense.wi_1": "ffn_up",
    "layer.1.DenseReluDense.wo": "ffn_down",
}
DECODER_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers.": "blk.",
    "input_layernorm": "attn_norm",
    "self_attn.o_proj": "attn_output",
    "self_attn.": "attn_",
    "mlp.": "ffn_",
    "_proj": "",
    "post_attention_layernorm": "ffn_norm",
}
GEMMA_NAMES = DECODER_NAMES | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}


def is_a_matrix(name, weight):
    return weight.ndim == 2 and not any(word in name for word in ("shared", "embed", "relative"))


def plain(path, weights, dtype=torch.bfloat16):
    save_file({name: weight.to(dtype) for name, weight in weights.items()}, path)
    return {name: weight.to(dtype).float() for name, weight in weights.items()}


def fp8(path, weights):
    return plain(path, weights, FP8)


def scaled(path, weights, spelling="older", prefix="", beside=None, format="float8_e4m3fn"):
    stored, meant, layers = {}, dict(weights), {}
    for name, weight in weights.items():
        layer = prefix + name.removesuffix(".weight")
        stored[prefix + name] = weight.clone()
        if is_a_matrix(name, weight):
            scale = weight.abs().max() / 448
            stored[prefix + name] = (weight / scale).to(FP8)
            stored[f"{layer}.{'scale_weight' if spelling == 'older' else 'weight_scale'}"] = scale
            meant[name], layers[layer] = stored[prefix + name].float() * scale, {"format": format}
    if spelling == "older":
        stored[f"{prefix}scaled_fp8"] = torch.zeros(0, dtype=FP8)
    for layer, settings in layers.items() if spelling == "newer" else ():
        stored[f"{layer}.comfy_quant"] = torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)
    metadata = {"_quantization_metadata": json.dumps({"layers": layers})} if spelling == "in the metadata" else None
    save_file(stored | (beside or {}), path, metadata)
    return meant


def in_a_checkpoint(path, weights):
    others = {
        "model.diffusion_model.blocks.0.attn.weight": torch.ones(4, 4, dtype=torch.uint8),
        "text_encoders.clip_l.transformer.text_model.encoder.layers.0.mlp.fc1.weight": torch.ones(4, 4),
        "text_encoders.big.logit_scale": torch.ones(()),
    }
    return scaled(path, weights, prefix="text_encoders.big.transformer.", beside=others)


def as_gguf(path, weights, architecture, kind=KINDS.Q8_0):
    """As llama.cpp's converter has it. It adds one to Gemma's norms."""
    writer, meant = gguf.GGUFWriter(path, architecture), {}
    names = T5_NAMES if "t5" in architecture else GEMMA_NAMES if "gemma" in architecture else DECODER_NAMES
    for name, weight in weights.items():
        theirs, added = name, int("gemma" in architecture and name.endswith("norm.weight"))
        for ours, new in names.items():
            theirs = theirs.replace(ours, new)
        own_kind = kind if weight.ndim == 2 and weight.shape[1] % 32 == 0 else KINDS.F32
        packed = gguf.quantize((weight + added).numpy(), own_kind)
        writer.add_tensor(theirs, packed, raw_dtype=own_kind)
        meant[name] = torch.tensor(gguf.dequantize(packed, own_kind)) - added
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return meant
