"""The tensors of one chunk's attention in ExLlama v1 and V2, and which of PyTorch's kernels runs it."""

from __future__ import annotations

from typing import NamedTuple

from autosplit.common.units import round_up
from autosplit.hardware.generations import AMPERE
from autosplit.hardware.machine import Capability
from autosplit.loaders.contract.settings import Settings
from autosplit.loaders.exllama_shared.prompt import Chunk
from autosplit.memory import kernels
from autosplit.memory.trace import NO_TENSOR, Trace
from autosplit.profiler.model.spec import Dimensions


class ChunkSizes:
    """Bytes in FP16, except for `rows`."""

    def __init__(self, dimensions: Dimensions, settings: Settings, chunk: Chunk) -> None:
        self.dimensions, self.batch, self.chunk = dimensions, settings.batch, chunk
        # All sequences together cannot have more tokens than the cache.
        self.rows = min(settings.batch * chunk.length, settings.tokens_cached)
        tokens_seen = min(settings.batch * chunk.end, settings.tokens_cached)
        self.hidden = 2 * self.rows * dimensions.hidden
        self.queries = 2 * self.rows * dimensions.heads * dimensions.head_dim
        self.new_keys = 2 * self.rows * dimensions.kv_heads * dimensions.head_dim
        self.all_keys = 2 * tokens_seen * dimensions.heads * dimensions.head_dim  # with a copy for every query head
        # repeat_kv makes only a view if there is one key head, or one for every query head.
        self.repeated_keys = self.all_keys if 1 < dimensions.kv_heads < dimensions.heads else 0
        self.mask = 2 * chunk.length * tokens_seen
        self.scores = dimensions.heads * self.mask


def repeated_keys_at_full_context(dimensions: Dimensions, settings: Settings) -> int:
    """The largest temporary of generation without flash-attn. A long chat can strand a segment of this size."""
    return ChunkSizes(dimensions, settings, Chunk(settings.context - 1, 1)).repeated_keys


def build_mask(trace: Trace, sizes: ChunkSizes, *, copied: bool = False) -> int:
    """The first card fills in the causal triangle from a temporary. On the others the mask is `copied`."""
    if sizes.chunk.length == 1:
        return NO_TENSOR
    mask = trace.allocate(sizes.mask)
    if not copied:
        trace.free(trace.allocate(2 * (sizes.chunk.length - 1) ** 2))
    return mask


def flash_attention(trace: Trace, sizes: ChunkSizes, capability: Capability) -> int:
    """Returns the output."""
    head_dim, chunk = sizes.dimensions.head_dim, sizes.chunk
    log_sums = 2 * sizes.queries // head_dim  # one FP32 number for each head of each row
    splits = kernels.flash_splits(sizes.batch * sizes.dimensions.heads, chunk.length, chunk.end, capability)
    if head_dim % kernels.ALIGNMENT == 0:
        return kernels.flash_attention(trace, sizes.queries, log_sums, splits=splits)
    padded_dim = round_up(head_dim, kernels.ALIGNMENT)
    queries, keys = (size // head_dim * padded_dim for size in (sizes.queries, sizes.all_keys))
    padded = kernels.flash_attention(trace, queries, log_sums, splits=splits, padded_inputs=(queries, keys, keys))
    return trace.replace(padded, sizes.queries)


def sdpa(trace: Trace, sizes: ChunkSizes, capability: Capability, *, masked: bool, has_flash: bool = True) -> int:
    """scaled_dot_product_attention from torch 2.1 on, with the kernel that it selects. Returns the output."""
    head_dim = sizes.dimensions.head_dim
    if has_flash and not masked and capability >= AMPERE and head_dim <= kernels.LARGEST_FLASH_HEAD:
        return flash_attention(trace, sizes, capability)
    if head_dim % kernels.ALIGNMENT:
        return kernels.float_math_attention(trace, sizes.queries, sizes.all_keys, sizes.scores)
    aligned_mask = 2 * sizes.rows * round_up(sizes.chunk.end, kernels.ALIGNMENT) if masked else 0
    accumulator = kernels.output_accumulator(head_dim, sizes.queries)
    return kernels.memory_efficient_attention(trace, sizes.queries, aligned_mask=aligned_mask, accumulator=accumulator)


class RotaryTables(NamedTuple):
    """Bytes of the FP32 tensors from which sine and cosine are made. Each of those is kept in FP16."""

    positions: int
    frequencies: int
    table: int

    @staticmethod
    def of(context: int, head_dim: int) -> RotaryTables:
        return RotaryTables(4 * context, 2 * context * head_dim, 4 * context * head_dim)

    @property
    def kept_table(self) -> int:
        return self.table // 2
