"""What a model family's code does that its files do not state. A family built like Llama needs no row."""

from __future__ import annotations

import re
from typing import NamedTuple

ALL_SLIDE = 2**31  # a period that no model reaches


class Family(NamedTuple):
    # The last of every so many layers sees the whole context, and the others use the sliding window.
    # A config's layer_types or sliding_window_pattern overrides this. 0 if the family has no such pattern.
    sliding_period: int = 0
    period_starts_full: bool = False  # the first of every so many layers sees the whole context, and not the last
    usual_window: int = 0  # for a file that states none
    parallel_block: bool = False  # attention and the MLP read the same input, instead of one following the other
    gemma_scaling: bool = False  # the embeddings are scaled, and the norms multiply by (1 + weight) in FP32
    post_norms: bool = False  # the outputs of attention and of the MLP have norms too
    transposed_weights: bool = False  # unquantized matrices are stored as inputs x outputs


# By transformers' class or model_type, or by GGUF's architecture, as `family_of` shortens them.
_FAMILIES = {
    "cohere": Family(parallel_block=True),
    "commandr": Family(parallel_block=True),
    "cohere2": Family(sliding_period=4, parallel_block=True),
    "gemma": Family(gemma_scaling=True),
    "gemma2": Family(sliding_period=2, usual_window=4096, gemma_scaling=True, post_norms=True),
    "gemma3": Family(sliding_period=6, gemma_scaling=True, post_norms=True),
    "gemma4": Family(sliding_period=6, gemma_scaling=True, post_norms=True),
    "gemma4unified": Family(sliding_period=6, gemma_scaling=True, post_norms=True),
    "gpt2": Family(transposed_weights=True),
    "gptoss": Family(sliding_period=2),
    "laguna": Family(sliding_period=4, period_starts_full=True),
    "lfm2": Family(sliding_period=ALL_SLIDE),
    "lfm2moe": Family(sliding_period=ALL_SLIDE),
    "museglimmer": Family(sliding_period=4),
    "step35": Family(sliding_period=4, period_starts_full=True),
    "olmo2": Family(sliding_period=4),  # GGUF files of OLMo 3 have this name too
}
_NOT_PART_OF_THE_NAME = re.compile(r"(For[A-Z]\w*|LMHeadModel|_text)$|[-_]")


def family_of(*names: str) -> Family:
    """By the first of `names` that has a row. Gemma3ForCausalLM, gemma3_text and gemma3 are one family."""
    for name in names:
        if family := _FAMILIES.get(_NOT_PART_OF_THE_NAME.sub("", name).lower()):
            return family
    return Family()


def slides(layer: int, period: int) -> bool:
    return (layer + 1) % period != 0
