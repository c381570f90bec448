"""What a host program allocates on the cards beside its loader."""

from __future__ import annotations

from autosplit.common.units import MIB
from autosplit.memory.allocator import Allocator

# PyTorch's cudaMallocAsync backend does not run on the virtual cards, so this is a margin and not a measurement.
ASYNC_ALLOCATOR_MARGIN = 256 * MIB

# Bytes for each word of the vocabulary that are alive at once in transformers' `_sample`.
_LOGITS = (2, 4, 4, 4, 4)  # the loader's row, in FP32, generate's copy, and the scores before and after a processor
_SORTED = (4, 8, 8, 13)  # values, indices before and after, and the radix sort's buffer (TopPLogitsWarper)
_DERIVED = (4, 4, 4, 4, 1, 1)  # probabilities, their logarithms and sums, and masks
_TOKEN_TENSORS = 6  # the prompt, its mask and its positions, each before and after a step adds to it


def sampling_bytes(vocabulary: int, context: int) -> int:
    """transformers samples on the card, where the ExLlamas' own generators sample on the host or in a kernel."""
    memory = Allocator()
    memory.keep([*(vocabulary * width for width in (*_LOGITS, *_SORTED, *_DERIVED)), *[8 * context] * _TOKEN_TENSORS])
    return memory.peak
