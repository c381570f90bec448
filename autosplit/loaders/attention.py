"""A long prompt as the ExLlama loaders cut it up, and what PyTorch's attention kernels allocate for each piece."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from autosplit.common.units import KIB, MIB, round_up
from autosplit.hardware.machine import Capability
from autosplit.loaders.base import Settings
from autosplit.memory.allocator import SHARED_SEGMENT, SMALL_SEGMENT, segment_for
from autosplit.memory.trace import NOTHING, Trace
from autosplit.profiler.model.spec import Dimensions

USUAL_CAPABILITY = (8, 6)  # for cards described by size
# Of the largest card of each generation, from NVIDIA's data sheets: A100, 3090 Ti, RTX 6000 Ada and H100.
_MULTIPROCESSORS = {(8, 0): 108, (8, 6): 84, (8, 9): 142, (9, 0): 132}
_MOST_BEFORE_AMPERE, _MOST_MULTIPROCESSORS = 84, 188  # the whole GV100, and the RTX PRO 6000
# Chunks that are traced one by one. More would be tighter by a segment or so, and slower.
MOST_CHUNKS, MOST_RESTLESS_CHUNKS, MOST_CLOSE_CHUNKS = 48, 16, 128
STRANDED = SHARED_SEGMENT + SMALL_SEGMENT  # in a step that was skipped, a tensor can end up alone in either pool
_FIRST_CHUNKS = 4
_FLASH_TILE = 64  # query rows per thread block when flash attention splits the keys


class Chunk(NamedTuple):
    past: int
    length: int


def longest_chunk(past: int, chunk: int) -> int:
    """Both loaders' `forward`: keep length * (past + length) within max_attention_size, which is chunk squared."""
    return max(1, math.floor((math.sqrt(past**2 + 4 * chunk**2) - past) / 2))


class Prompt(NamedTuple):
    """A prompt that fills the context, and the token after it."""

    chunks: list[Chunk]
    abridged: bool  # chunks of slightly different sizes were skipped


def full_prompt(context: int, chunk: int, *, shrinking: bool, most: int, window: int = 0) -> Prompt:
    """With `shrinking`, chunks get shorter as the past grows, and a long prompt has thousands.

    Up to `most` chunks are all listed. Of more, the first, the last and a few between stand for the rest.
    """

    def ending_at(end: int) -> Chunk:
        length = min(end, chunk, chunk**2 // end) if shrinking else end % chunk or chunk
        return Chunk(end - length, length)

    chunks: list[Chunk] = []
    past, last = 0, context - 1
    while past < last and len(chunks) < most:
        chunks.append(Chunk(past, min(longest_chunk(past, chunk) if shrinking else chunk, last - past)))
        past += chunks[-1].length
    if abridged := past < last:
        chunks = chunks[:_FIRST_CHUNKS]
        between = {window + 1, last // 2, last * 3 // 4} if shrinking else {last // chunk * chunk}
        chunks += [ending_at(end) for end in sorted({*between, last}) if sum(chunks[-1]) < end <= last]
    # Another prompt may end in a short piece, which makes flash attention split its keys.
    short = min(2 * _FLASH_TILE, last, longest_chunk(last, chunk) if shrinking else chunk)
    return Prompt([*chunks, *[Chunk(last - short, short)] * bool(short), Chunk(last, 1)], abridged)


class Workload:
    """The traced forward passes of a prompt on one card."""

    def __init__(self, trace: Trace, *, abridged: bool, restless: bool = False) -> None:
        """In a `restless` pass, long-lived tensors are made among large passing ones, and can pin their segments."""
        self._trace, self._room = trace, segment_for(trace.largest) * restless
        self._stranded = abridged * max(STRANDED, self._room + SMALL_SEGMENT)
        self._beside: dict[int, int] = {}
        self._needs: dict[tuple[int, ...], int] = {}

    def need(self, holes: tuple[int, ...]) -> int:
        """What it reserves, given the gaps that the weights and the cache left on its stream."""
        holes = () if self._room else holes  # the search of a restless pass is too slow to repeat for each run
        if holes not in self._needs:
            self._needs[holes] = self._trace.need(holes, self._room) + self._stranded
        return self._needs[holes]

    def need_beside(self, holes: tuple[int, ...], idle: int) -> int:
        """Where the load has left `idle` segments on another stream."""
        if not (self._room and idle > SMALL_SEGMENT):
            return self.need(holes)
        if idle not in self._beside:
            self._beside[idle] = self._trace.need_with_release(self.need(()) - self._stranded, idle) + self._stranded
        return self._beside[idle]


def multiprocessors(capability: Capability) -> int:
    return _MULTIPROCESSORS.get(capability, _MOST_BEFORE_AMPERE if capability < (8, 0) else _MOST_MULTIPROCESSORS)


def blas_workspace(capability: Capability) -> int:
    """parseChosenWorkspaceSize in ATen's CublasHandlePool.cpp. Taken at the first matmul, and kept."""
    return 32 * MIB if capability >= (9, 0) else 8 * MIB + 128 * KIB


@dataclass(frozen=True)
class Sizes:
    """The tensors of one chunk's attention, in FP16."""

    dimensions: Dimensions
    settings: Settings
    chunk: Chunk

    @property
    def keys(self) -> int:
        """Over all sequences, which together cannot hold more than the cache."""
        return min(self.settings.batch * sum(self.chunk), self.settings.tokens_cached)

    @property
    def rows(self) -> int:
        return min(self.settings.batch * self.chunk.length, self.settings.tokens_cached)

    @property
    def hidden(self) -> int:
        return 2 * self.rows * self.dimensions.hidden

    @property
    def queries(self) -> int:
        return 2 * self.rows * self.dimensions.heads * self.dimensions.head_dim

    @property
    def new_keys(self) -> int:
        return 2 * self.rows * self.dimensions.kv_heads * self.dimensions.head_dim

    @property
    def all_keys(self) -> int:
        """With a copy for every query head."""
        return 2 * self.keys * self.dimensions.heads * self.dimensions.head_dim

    @property
    def repeated_keys(self) -> int:
        """`repeat_kv`, which gives a view where there is one key head, or one for every query head."""
        return self.all_keys if 1 < self.dimensions.kv_heads < self.dimensions.heads else 0

    @property
    def mask(self) -> int:
        return 2 * self.chunk.length * self.keys

    @property
    def scores(self) -> int:
        return self.dimensions.heads * self.mask


def build_mask(trace: Trace, sizes: Sizes, *, copied: bool = False) -> int:
    """Both loaders fill in the causal triangle from a temporary, on the first card."""
    if sizes.chunk.length == 1:
        return NOTHING
    mask = trace.allocate(sizes.mask)
    trace.free(trace.allocate(0 if copied else 2 * (sizes.chunk.length - 1) ** 2))
    return mask


def flash_attention(trace: Trace, sizes: Sizes, capability: Capability) -> int:
    """mha_fwd in FlashAttention 2, which PyTorch also carries. Returns the output."""
    head_dim = sizes.dimensions.head_dim
    padded_queries, padded_keys = (n // head_dim * round_up(head_dim, 8) for n in (sizes.queries, sizes.all_keys))
    padding = [trace.allocate(size) for size in (padded_queries, padded_keys, padded_keys)] if head_dim % 8 else []
    output = trace.allocate(padded_queries)
    log_sums = trace.allocate(2 * sizes.queries // head_dim)
    # num_splits_heuristic: too few tiles to fill the card are split along the keys, into at most four waves.
    wave = 2 * multiprocessors(capability)
    tiles = sizes.settings.batch * sizes.dimensions.heads * math.ceil(sizes.chunk.length / _FLASH_TILE)
    splits = min(4 * wave // tiles, sum(sizes.chunk) // _FLASH_TILE) if tiles < 0.8 * wave else 0
    trace.free(trace.allocate(splits * 2 * padded_queries), log_sums, *padding)
    return trace.replace(output, sizes.queries) if padding else output


def sdpa(trace: Trace, sizes: Sizes, capability: Capability, *, masked: bool) -> int:
    """scaled_dot_product_attention from torch 2.1 on, by the backend that it selects. Returns the output."""
    if not masked and capability >= (8, 0) and sizes.dimensions.head_dim <= 256:
        return flash_attention(trace, sizes, capability)
    if sizes.dimensions.head_dim % 8:
        return _float32_math(trace, sizes)
    # The memory-efficient kernel copies the mask to align its rows.
    aligned = trace.allocate(2 * sizes.rows * round_up(sum(sizes.chunk), 8) if masked else 0)
    return trace.replace(aligned, sizes.queries)


def unfused_sdpa(trace: Trace, sizes: Sizes) -> int:
    """_scaled_dot_product_attention_math in torch 2.0, whose fused kernels take no mask. Returns the output."""
    queries, keys = trace.allocate(sizes.queries), trace.allocate(sizes.all_keys)  # each is scaled into a copy
    scores = trace.replace(trace.replace(keys, sizes.scores), sizes.scores)  # the product, then its softmax
    output = trace.replace(scores, sizes.queries)
    trace.free(queries)
    return trace.replace(output, sizes.queries)  # the caller's reshape


def _float32_math(trace: Trace, sizes: Sizes) -> int:
    """The same function from torch 2.5 on, where it works in FP32. Only odd head sizes end up here."""
    copies = [trace.allocate(2 * size) for size in (sizes.queries, sizes.all_keys, sizes.all_keys, sizes.queries)]
    product = trace.replace(trace.allocate(2 * sizes.all_keys), 2 * sizes.scores)
    softmax = trace.allocate(2 * sizes.scores)
    trace.free(trace.allocate(sizes.scores // 2), product)  # _safe_softmax looks for fully masked rows
    weights = trace.allocate(sizes.scores)
    output = trace.replace(trace.allocate(2 * sizes.queries), sizes.queries)
    trace.free(softmax, weights, *copies)
    return trace.replace(output, sizes.queries)


def rotary_tables(context: int, head_dim: int) -> tuple[int, int, int]:
    """The positions, a half table and a whole one, all in FP32. Sine and cosine are kept as FP16, half a whole each."""
    return 4 * context, 2 * context * head_dim, 4 * context * head_dim
