"""What PyTorch's attention kernels and cuBLAS allocate.

Sizes are in bytes. Each attention function adds its tensors to a trace, frees its temporaries, and returns its output.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from autosplit.common.units import KIB, MIB
from autosplit.hardware.generations import USUAL_CAPABILITY, multiprocessors
from autosplit.hardware.machine import Capability, Card
from autosplit.memory.trace import NO_TENSOR, Trace

FLASH_TILE = 64  # query rows for each thread block, where flash attention splits the keys
LARGEST_FLASH_HEAD = 256
_LARGEST_HEAD_IN_REGISTERS = 128  # in the memory-efficient kernel (kKeepOutputInRF in kernel_forward.h)
ALIGNMENT = 8  # elements. The fused kernels need heads, and rows of a mask, of a multiple of this


def blas_workspace(capability: Capability) -> int:
    """parseChosenWorkspaceSize in ATen's CublasHandlePool.cpp. The first matmul allocates it, and it stays."""
    return 32 * MIB if capability >= (9, 0) else 8 * MIB + 128 * KIB


def blas_workspaces(cards: Sequence[Card]) -> tuple[int, ...]:
    """The sizes that any of these cards may get. PyTorch chooses one for the whole process, at its first matmul.

    The smaller one can be the worse: it settles in a large idle segment, and keeps that from being returned.
    """
    capabilities = [card.capability or USUAL_CAPABILITY for card in cards] or [USUAL_CAPABILITY]
    return tuple(sorted({blas_workspace(capability) for capability in capabilities}))


def flash_splits(heads: int, queries: int, keys: int, capability: Capability) -> int:
    """num_splits_heuristic: too few tiles to fill the card are split along the keys, into at most four waves.

    `heads` counts those of all sequences. `queries` and `keys` are the tokens of one.
    """
    wave, tiles = 2 * multiprocessors(capability), heads * math.ceil(queries / FLASH_TILE)
    return min(4 * wave // tiles, keys // FLASH_TILE) if tiles < 0.8 * wave else 0


def flash_attention(
    trace: Trace, output: int, log_sums: int, *, splits: int = 0, padded_inputs: Sequence[int] = ()
) -> int:
    """mha_fwd in FlashAttention 2, which PyTorch also carries."""
    temporaries = [trace.allocate(size) for size in padded_inputs]
    result = trace.allocate(output)
    temporaries.append(trace.allocate(log_sums))
    trace.free(trace.allocate(splits * 2 * output), *temporaries)  # each split has an output in FP32
    return result


def output_accumulator(head_dim: int, output: int) -> int:
    """For wide heads in 16 bits, the memory-efficient kernel sums its output in a buffer of FP32."""
    return 2 * output if head_dim > _LARGEST_HEAD_IN_REGISTERS else 0


def memory_efficient_attention(
    trace: Trace, output: int, *, converted_mask: int = 0, aligned_mask: int = 0, accumulator: int = 0
) -> int:
    """The fused kernel that takes a mask. PyTorch converts a boolean mask, and copies one to align its rows."""
    mask = trace.allocate(converted_mask)
    if aligned_mask:
        mask = trace.replace(mask, aligned_mask)
    result = trace.allocate(output)
    trace.free(trace.allocate(accumulator), mask)
    return result


def half_math_attention(trace: Trace, queries: int, keys: int, scores: int) -> int:
    """_scaled_dot_product_attention_math in torch 2.0, whose fused kernels take no mask."""
    scaled_queries, scaled_keys = trace.allocate(queries), trace.allocate(keys)
    weights = trace.replace(trace.replace(scaled_keys, scores), scores)  # the product, then its softmax
    output = trace.replace(weights, queries)
    trace.free(scaled_queries)
    return trace.replace(output, queries)  # the caller's reshape


def float_math_attention(
    trace: Trace,
    queries: int,
    keys: int,
    scores: int,
    *,
    grouped_keys: int = 0,
    mask_elements: int = 0,
    given_mask: int = NO_TENSOR,
) -> int:
    """The same function from torch 2.5 on, where it works in FP32. It runs when no fused kernel takes the inputs.

    The sizes are those in 16 bits, and `keys` has a copy for every query head. With `grouped_keys`, the function is
    given that size and makes the copies itself. With `mask_elements`, it also makes its own causal mask.
    `given_mask` is the handle of a converted mask, which is freed with the temporaries.
    """
    given_keys = grouped_keys or keys
    held = [trace.allocate(2 * size) for size in (queries, given_keys, given_keys, queries)]
    if mask_elements:  # ones, their lower triangle, and the same as numbers to add
        held.append(trace.replace(trace.replace(trace.allocate(mask_elements), mask_elements), 4 * mask_elements))
    if grouped_keys:
        held += [trace.allocate(2 * keys), trace.allocate(2 * keys)]
    scaled_keys, product = trace.allocate(2 * keys), trace.allocate(2 * scores)
    trace.matmul()
    trace.free(scaled_keys)
    held.append(trace.allocate(2 * scores))  # the softmax
    trace.free(trace.allocate(scores // 2), product)  # _safe_softmax looks for rows that are wholly masked
    held.append(trace.allocate(scores))  # the weights, back in 16 bits
    output = trace.replace(trace.allocate(2 * queries), queries)
    trace.free(*held, given_mask)
    return trace.replace(output, queries)  # the caller's reshape
