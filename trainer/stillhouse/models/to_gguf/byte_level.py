"""Byte-level BPE. llama.cpp reads no rule for splitting text from the file: it knows some rules by name."""

from typing import Any

from stillhouse.models.to_gguf.refusal import cannot_write

BYTES, GPT_2, DIGITS = "bytes", "bytes, split as by GPT-2", "single digits"
LLAMA_3, QWEN_2 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
    + number
    + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for number in (r"\p{N}{1,3}", r"\p{N}")
)
# By the pre-tokenizer's steps, and whether a word that is in the vocabulary skips the merges.
RULES: dict[tuple[tuple[str | None, ...], bool], str] = {
    ((GPT_2,), False): "gpt-2",
    ((DIGITS, GPT_2), False): "smollm",
    ((QWEN_2, BYTES), False): "qwen2",
    ((LLAMA_3, BYTES), True): "llama-bpe",
    ((LLAMA_3, BYTES), False): "smaug-bpe",
}


def steps_of(part: dict[str, Any] | None) -> list[dict[str, Any]]:
    """The steps of a normalizer or a pre-tokenizer, as tokenizer.json has them."""
    if not part:
        return []
    if part["type"] != "Sequence":
        return [part]
    parts = part["normalizers"] if "normalizers" in part else part["pretokenizers"]
    return [step for inner in parts for step in steps_of(inner)]


def rule_name(spec: dict[str, Any]) -> str:
    """llama.cpp's name for how this tokenizer.json splits text."""
    if others := [step["type"] for step in steps_of(spec["normalizer"]) if step["type"] != "NFC"]:
        raise cannot_write(f"its tokenizer has the normalizer {others[0]}")
    steps = tuple(map(_described, steps_of(spec["pre_tokenizer"])))
    if name := RULES.get((steps, spec["model"]["ignore_merges"])):
        return name
    raise cannot_write("its tokenizer does not split text as GPT-2's, SmolLM2's, Qwen2's or Llama 3's does")


def _described(step: dict[str, Any]) -> str | None:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return GPT_2 if step["use_regex"] else BYTES
        case {"type": "Digits", "individual_digits": True}:
            return DIGITS
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return pattern
    return None
