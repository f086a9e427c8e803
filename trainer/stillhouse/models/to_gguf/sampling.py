"""How a model picks its tokens. llama.cpp and Ollama have other defaults than transformers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import gguf

if TYPE_CHECKING:
    from transformers import GenerationConfig


@dataclass(frozen=True)
class Sampling:
    """The fields have Ollama's names."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repeat_penalty: float

    @classmethod
    def of(cls, settings: GenerationConfig) -> Sampling:
        """What is not set gets the value that `generate` would take."""
        return cls(
            temperature=(settings.temperature or 1.0) if settings.do_sample else 0.0,
            top_k=50 if settings.top_k is None else settings.top_k,
            top_p=settings.top_p or 1.0,
            min_p=settings.min_p or 0.0,
            repeat_penalty=settings.repetition_penalty or 1.0,
        )

    def as_options(self) -> list[str]:
        """llama-server reads these from the file, but llama-cli samples its own way unless it is given them."""
        options = {"--temp": self.temperature}
        if self.temperature:
            options |= {"--top-k": self.top_k, "--top-p": self.top_p, "--min-p": self.min_p}
        if self.repeat_penalty != 1:
            options["--repeat-penalty"] = self.repeat_penalty
        return [word for name, value in options.items() for word in (name, f"{value:g}")]

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        writer.add_sampling_temp(self.temperature)
        writer.add_sampling_top_k(self.top_k)
        writer.add_sampling_top_p(self.top_p)
        writer.add_sampling_min_p(self.min_p)
        writer.add_sampling_penalty_repeat(self.repeat_penalty)
