"""A long prompt as ExLlama v1 and V2 cut it into chunks, and the memory that its forward passes need."""

from __future__ import annotations

import math
from typing import NamedTuple

from autosplit.memory.allocator import SHARED_SEGMENT, SMALL_SEGMENT, segment_for
from autosplit.memory.kernels import FLASH_TILE
from autosplit.memory.trace import Trace

# How many chunks are traced one by one. More would make a cost tighter by about one segment, and slower to work out.
MOST_CHUNKS = 48
MOST_FRAGMENTING_CHUNKS = 16  # where the pass may fragment, each chunk takes many replays
MOST_WINDOWED_CHUNKS = 128  # with unfused attention and a window, skipping any costs a very large margin
_FIRST_CHUNKS = 4  # which are kept of a prompt that has too many

# The margin for steps that a trace skips. In any of them, a tensor can end up alone in a segment of either pool.
SKIPPED_STEPS_MARGIN = SHARED_SEGMENT + SMALL_SEGMENT

# The weights, the cache, the rotary tables and the passes can each end in one more segment that is almost empty.
PACKING_SWING = 4 * SKIPPED_STEPS_MARGIN


class Chunk(NamedTuple):
    past: int  # tokens before it
    length: int

    @property
    def end(self) -> int:
        return self.past + self.length


class Prompt(NamedTuple):
    chunks: list[Chunk]  # the last is the first generated token
    abridged: bool  # some chunks were skipped


def longest_chunk(past: int, chunk: int) -> int:
    """Both loaders' `forward` keeps length * (past + length) within max_attention_size, which is chunk squared."""
    return max(1, math.floor((math.sqrt(past**2 + 4 * chunk**2) - past) / 2))


def last_chunk_margin(context: int, chunk: int, kernel: str) -> int:
    """A prompt of several chunks may end in one of any length, whose tensors can strand a segment of either pool.

    With flash attention no tensor grows with the past, so the large ones fit into the segments of the full chunks.
    Only a chunk that is short enough for the small pool needs more: its state, queries and output fill two segments.
    """
    if context <= chunk:
        return 0
    return 2 * SMALL_SEGMENT if kernel == "flash" else SKIPPED_STEPS_MARGIN


def full_prompt(context: int, chunk: int, *, shrinking: bool, most: int, window: int = 0) -> Prompt:
    """A prompt that fills the context. With `shrinking`, its chunks get shorter as the past grows.

    Up to `most` chunks are all listed. Of more, the first few, the last and a few between stand for the rest.
    """

    def longest_after(past: int) -> int:
        return longest_chunk(past, chunk) if shrinking else chunk

    def ending_at(end: int) -> Chunk:
        length = min(end, chunk, chunk**2 // end) if shrinking else end % chunk or chunk
        return Chunk(end - length, length)

    chunks: list[Chunk] = []
    past, tokens = 0, context - 1
    while past < tokens and len(chunks) < most:
        chunks.append(Chunk(past, min(longest_after(past), tokens - past)))
        past = chunks[-1].end
    abridged = past < tokens
    if abridged:
        chunks = chunks[:_FIRST_CHUNKS]
        between = {window + 1, tokens // 2, tokens * 3 // 4} if shrinking else {tokens // chunk * chunk}
        chunks += [ending_at(end) for end in sorted({*between, tokens}) if chunks[-1].end < end <= tokens]
    # Another prompt may end in a short chunk, for which flash attention splits its keys and needs more.
    if short := min(2 * FLASH_TILE, tokens, longest_after(tokens)):
        chunks.append(Chunk(tokens - short, short))
    return Prompt([*chunks, Chunk(tokens, 1)], abridged)


class Workload:
    """The traced forward passes of a prompt on one card."""

    def __init__(self, trace: Trace, *, abridged: bool, may_fragment: bool) -> None:
        """A pass `may_fragment` if it makes lasting tensors among large temporaries, whose segments they can pin."""
        self._trace = trace
        self._largest_pinned = segment_for(trace.largest) if may_fragment else 0
        self.margin = max(SKIPPED_STEPS_MARGIN, self._largest_pinned + SMALL_SEGMENT) if abridged else 0
        self._needs: dict[tuple[int, ...], int] = {}
        self._needs_beside: dict[int, int] = {}

    def need(self, holes: tuple[int, ...], idle_elsewhere: int = 0) -> int:
        """What the passes reserve, without the margin.

        `holes` are the gaps that the load left on their stream, and `idle_elsewhere` its idle segments on another.
        """
        if self._largest_pinned:
            holes = ()  # the search for such a pass is too slow to repeat for the holes of each run
        if holes not in self._needs:
            self._needs[holes] = self._trace.least_capacity(holes, checked_above=self._largest_pinned)
        if not self._largest_pinned or idle_elsewhere <= SMALL_SEGMENT:
            return self._needs[holes]
        if idle_elsewhere not in self._needs_beside:
            self._needs_beside[idle_elsewhere] = self._trace.least_capacity_beside(idle_elsewhere, self._needs[holes])
        return self._needs_beside[idle_elsewhere]
