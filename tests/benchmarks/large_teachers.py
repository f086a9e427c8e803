"""Caches about one batch of each large teacher's shape in fp16, with 5 GiB free on the card and 8 on the host.

It needs a GPU. The weights are zeros in sparse files, and so are the matrix products, so it shows memory and not time.
"""

import argparse
import json
import re
import threading
import time
from pathlib import Path
from unittest.mock import patch

import psutil
import torch
import transformers

import tiny
from benchmarks.common import scratch, write_recipe
from benchmarks.peaks import WithoutProducts
from harness import folder_from, run
from stillhouse import TargetCache
from stillhouse.corpus import bundled_prompts
from stillhouse.models import streaming
from stillhouse.targets.teacher import Teacher

GIB, PROMPTS, CPU = 2**30, 150, torch.device("cpu")
T5 = {"d_model": 4096, "d_ff": 10240, "num_layers": 24, "num_heads": 64, "feed_forward_proj": "gated-gelu"}
UNPACKABLE = ("T5-XXL", "UMT5-XXL", "Qwen3.5-9B")
PADDED = {"padding": "unmasked"}


def decoder(width, inner, layers, heads, keys, vocabulary, **more):
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    return dict(zip(names, (width, inner, layers, heads, keys), strict=True), vocab_size=vocabulary, **more)


ROTARY = {"rope_type": "default", "mrope_section": [16, 24, 24], "rope_theta": 1e6}
QWEN_VL = {"text_config": decoder(3584, 18944, 28, 28, 4, 152_064, rope_parameters=ROTARY)}
GEMMA = {"text_config": decoder(3840, 15360, 48, 16, 8, 262_208, head_dim=256, sliding_window=1024)}
QWEN_3_5 = {"text_config": decoder(4096, 12288, 32, 16, 4, 248_320, head_dim=256, linear_num_value_heads=32)}
# name: the class, its config, and the recipe's teacher; None for a teacher of logits
TEACHERS = {
    "T5-XXL": ("T5EncoderModel", T5 | {"vocab_size": 32128}, PADDED),
    "UMT5-XXL": ("UMT5EncoderModel", T5 | {"vocab_size": 256_384}, {}),
    "Qwen3-4B": ("Qwen3Model", decoder(2560, 9728, 36, 32, 8, 151_936, head_dim=128), {"layers": [-2]}),
    "Qwen3-8B": ("Qwen3ForCausalLM", decoder(4096, 12288, 36, 32, 8, 151_936), {"layers": [9, 18, 27]}),
    "Qwen2.5-VL-7B": ("Qwen2_5_VLForConditionalGeneration", QWEN_VL, None),
    "Gemma-3-12B": ("Gemma3ForConditionalGeneration", GEMMA, {}),
    "Qwen3.5-9B": ("Qwen3_5ForConditionalGeneration", QWEN_3_5, None),
}


def save_sparse(folder, kind, settings):
    """In bf16. Only the norms and the rows of the tiny tokenizer's ids are not zero. Gemma's overflow fp16."""
    with torch.device("meta"):
        model = kind(kind.config_class(**settings))
    model.config.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    header, filled, end = {}, {}, 0
    for name, weight in model.named_parameters():
        header[name] = {"dtype": "BF16", "shape": list(weight.shape), "data_offsets": [end, end + 2 * weight.numel()]}
        if weight is model.get_input_embeddings().weight:
            filled[end] = torch.randn(tiny.VOCABULARY, weight.shape[1]) * (1000 if "Gemma" in kind.__name__ else 1)
        elif weight.ndim == 1:
            filled[end] = torch.ones(weight.shape)
        end += 2 * weight.numel()
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        start = file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(start + end)
        for offset, values in filled.items():
            file.seek(start + offset)
            file.write(values.bfloat16().view(torch.uint8).numpy().tobytes())


def recipe_for(teacher):
    texts = [prompt.text for prompt in bundled_prompts.read("train") if prompt.text.isascii()][::40]
    records = [
        {"prompt": "Describe a picture.", "completion": text} if teacher is None else {"text": text} for text in texts
    ]
    Path("data.jsonl").write_text("\n".join(map(json.dumps, records[: 32 if teacher == PADDED else PROMPTS])))
    data = {"sources": "data.jsonl", "val_size": 0, "max_len": 512}
    return write_recipe(
        task="distill_logits" if teacher is None else "distill_hidden",
        model={"name": tiny.save(Path("student"), tiny.model())},
        teacher={"name": "teacher", **(teacher or {})},
        data=data | ({"vary_padding": False} if teacher == PADDED else {}),
    )


class HostPeak(threading.Thread):
    """Of the process's memory. A simulated card's is in there too, and is taken off."""

    def __init__(self, is_simulated):
        super().__init__(daemon=True)
        self.is_simulated, self.bytes = is_simulated, 0

    def run(self):
        while True:
            card = torch.cuda.memory_allocated() if self.is_simulated else 0
            self.bytes = max(self.bytes, psutil.Process().memory_info().rss - card)
            time.sleep(0.02)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("teacher", choices=TEACHERS)
    name = parser.parse_args().teacher
    kind, settings, teacher = TEACHERS[name]
    passes, forward, products = [], Teacher.forward, WithoutProducts()

    def counted(self, batch, packed):
        before = products.devices[CPU]
        found = forward(self, batch, packed)
        passes.append((sum(len(example.ids) for example in batch), products.devices[CPU] - before))
        return found

    (host := HostPeak(is_simulated=not torch.version.cuda)).start()
    with scratch():
        save_sparse(Path("teacher"), getattr(transformers, kind), settings)
        recipe = [recipe_for(teacher), "train.max_memory=5GiB", "train.precision=fp16", "teacher.precision=fp16"]
        planned = float(re.search(r"teacher's targets +([\d.]+) GiB", run("plan", *recipe))[1])
        with (
            patch.object(streaming, "host_memory_share", lambda: 8 * GIB),
            patch.object(Teacher, "forward", counted),
            patch.object(Teacher, "can_pack", lambda *_: name not in UNPACKABLE),  # with zeros, any model would pass
            products,
        ):
            meta = TargetCache(folder_from("cache", *recipe)).meta
    found = {
        "plan, GiB": planned,
        "peak, GiB": round(torch.cuda.max_memory_allocated() / GIB, 2),
        "the process's peak on the host, GiB": round(host.bytes / GIB, 2),
        "products on the CPU": sum(on_the_cpu for _, on_the_cpu in passes),
        "passes": len(passes),
        "largest batch": max(passes)[0],
        "events": meta["events"],
        "batching": meta["batching"],
    }
    print(name, json.dumps(found))


if __name__ == "__main__":
    main()
