"""The types that llama.cpp's cache can have. Unequal ones are written as keys/values, such as q8_0/q4_0."""

from __future__ import annotations

import re

from autosplit.profiler.sources.gguf import TYPES

# Our names, and ggml's. These are all that CUDA's flash attention takes (ggml_cuda_fattn_kv_type_supported).
_GGML_NAMES = {"fp32": "F32", "fp16": "F16", "bf16": "BF16", "f8_e4m3": "F8_E4M3"}
_GGML_NAMES |= {name: name.upper() for name in ("q8_0", "q5_1", "q5_0", "q4_1", "q4_0")}
NAMES = tuple(_GGML_NAMES)
USUAL = ("fp16", "q8_0", "q4_0")  # those that the remedies try
_SPELLINGS = {name.replace("_", ""): name for name in NAMES}
_SPELLINGS |= {
    "f32": "fp32",
    "f16": "fp16",
    "fp8": "f8_e4m3",
    "f8": "f8_e4m3",
    "q8": "q8_0",
    "q5": "q5_0",
    "q4": "q4_0",
}
_ONE = "|".join(sorted(_SPELLINGS, key=len, reverse=True))


def parse_cache(text: str) -> str | None:
    match = re.fullmatch(f"({_ONE})[/,:+]?({_ONE})?", re.sub(r"[\s_-]", "", text.lower()))
    return "/".join(dict.fromkeys(_SPELLINGS[name] for name in match.groups() if name)) if match else None


def ggml_types(cache: str) -> tuple[str, str]:
    """Of the keys and of the values."""
    keys, _, values = cache.partition("/")
    return _GGML_NAMES[keys], _GGML_NAMES[values or keys]


def smaller_than(cache: str) -> list[str]:
    """The usual types that take fewer bytes, the largest first."""

    def size(name: str) -> float:
        return sum(TYPES[kind].size / TYPES[kind].block for kind in ggml_types(name))

    return [name for name in USUAL if size(name) < size(cache)]
