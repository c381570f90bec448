"""The families whose code in transformers is not built like Llama's. Each has a module here that traces its layers."""

from __future__ import annotations

from enum import Enum


class HfFamily(Enum):
    USUAL = "every other family"
    QWEN3_5 = "Qwen3.5"
    GEMMA4 = "Gemma 4"


# By model_type. A config for the language model alone has the same with _text at its end.
QWEN3_5_TYPES = ("qwen3_5", "qwen3_5_moe")
GEMMA4_TYPES = ("gemma4", "gemma4_unified")


def hf_family_of(model_type: str) -> HfFamily:
    if model_type in QWEN3_5_TYPES:
        return HfFamily.QWEN3_5
    return HfFamily.GEMMA4 if model_type in GEMMA4_TYPES else HfFamily.USUAL
