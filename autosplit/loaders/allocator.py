"""PyTorch's CUDA caching allocator (c10/cuda/CUDACachingAllocator.cpp), as arithmetic on sizes.

A card is charged for whole segments, so what a run needs depends on how its tensors pack. The
rules are few and deterministic, which makes a replay far more exact than any allowance for slack.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Iterable, Sequence
from copy import copy

from autosplit.units import MIB, round_up

MIN_BLOCK = 512  # kMinBlockSize
SMALL_LIMIT = MIB  # kSmallSize: requests up to here have a pool of their own
SMALL_SEGMENT = 2 * MIB  # kSmallBuffer
SHARED_LIMIT = 10 * MIB  # kMinLargeAlloc: requests below this share a segment
SHARED_SEGMENT = 20 * MIB  # kLargeBuffer
GRANULE = 2 * MIB  # kRoundLarge, and the unit in which the driver hands out memory

_MOST_HOLES = 12
NOTHING = -1  # the handle of no tensor

# A block is one integer, its size above its address, so that a sorted list gives best fit.
_SHIFT = 56
_ADDRESS = (1 << _SHIFT) - 1


def segment_for(size: int) -> int:
    if size <= SMALL_LIMIT:
        return SMALL_SEGMENT
    return SHARED_SEGMENT if size < SHARED_LIMIT else round_up(size, GRANULE)


class Allocator:
    """The two pools of one stream on one card."""

    def __init__(self, capacity: int | None = None, holes: Iterable[int] = ()) -> None:
        """`holes` are gaps in segments that were reserved, and counted, elsewhere."""
        self.capacity = capacity  # idle segments are released to stay below this
        self.reserved = self.peak = 0
        self.idle = 0  # in segments that hold nothing, which PyTorch returns before it gives up
        self.needed = 0  # the most that could not have been returned
        self._free: tuple[list[int], list[int]] = ([], [])  # large, small
        self._segments: set[int] = set()
        self._next_address = 0
        for size in holes:
            insort(self._free[0], self._new_block(size))

    @property
    def held(self) -> int:
        return self.reserved - self.idle

    def take(self, size: int) -> int:
        """Allocate, and return the block for `give`."""
        size = -(-size // MIN_BLOCK) * MIN_BLOCK or MIN_BLOCK
        small = size <= SMALL_LIMIT
        free = self._free[small]
        position = bisect_left(free, size << _SHIFT)
        if position == len(free):
            block = self._new_segment(segment_for(size))
        elif (block := free.pop(position)) in self._segments:
            self.idle -= block >> _SHIFT
            self.needed = max(self.needed, self.held)
        rest = (block >> _SHIFT) - size
        if rest > (0 if small else SMALL_LIMIT):  # should_split
            insort(free, block - (size << _SHIFT) + size)
            block -= rest << _SHIFT
        return block

    def give(self, block: int) -> None:
        start, size = block & _ADDRESS, block >> _SHIFT
        end = start + size
        free = self._free[size <= SMALL_LIMIT]
        for other in [b for b in free if (at := b & _ADDRESS) == end or at + (b >> _SHIFT) == start]:
            free.remove(other)
            start, size = min(start, other & _ADDRESS), size + (other >> _SHIFT)
        block = size << _SHIFT | start
        insort(free, block)
        if block in self._segments:
            self.idle += size

    def keep(self, sizes: Iterable[int]) -> None:
        """Allocate for good. A negative size is a passing tensor, from which the next one is converted."""
        source = 0
        for size in sizes:
            block = self.take(abs(size)) if size else 0
            if source:
                self.give(source)
            source = block if size < 0 else 0

    def emptied(self) -> Allocator:
        """A copy that has given up its idle segments."""
        twin = copy(self)
        twin._free, twin._segments = (list(self._free[0]), list(self._free[1])), set(self._segments)
        twin.empty_cache()
        return twin

    def empty_cache(self) -> None:
        for free in self._free:
            free[:] = [block for block in free if block not in self._segments]
        self.reserved -= self.idle
        self.idle = 0

    def holes(self) -> tuple[int, ...]:
        """The largest gaps between long-lived tensors, more than a forward pass has tensors to put in."""
        return tuple(block >> _SHIFT for block in self._free[0] if block not in self._segments)[-_MOST_HOLES:]

    def _new_block(self, size: int) -> int:
        block = size << _SHIFT | self._next_address
        self._next_address += size + GRANULE  # the gap keeps blocks of different segments apart
        return block

    def _new_segment(self, size: int) -> int:
        if self.capacity is not None and self.reserved + size > self.capacity:
            self.empty_cache()
            self.capacity = max(self.capacity, self.reserved + size)
        block = self._new_block(size)
        self._segments.add(block)
        self.reserved += size
        self.peak = max(self.peak, self.reserved)
        self.needed = max(self.needed, self.held)
        return block


class SmallPool:
    """The small pool when nothing is freed, which needs no addresses. A large MoE puts 100,000 tensors here."""

    def __init__(self) -> None:
        self.reserved = 0
        self._holes: list[int] = []

    def keep(self, sizes: Iterable[int]) -> None:
        """`sizes` are multiples of MIN_BLOCK."""
        holes = self._holes
        for size in sizes:
            position = bisect_left(holes, size)
            if position == len(holes):
                self.reserved += SMALL_SEGMENT
                insort(holes, SMALL_SEGMENT - size)
            elif rest := holes.pop(position) - size:
                insort(holes, rest)


class Trace:
    """The tensors that a forward pass makes and drops, in order."""

    def __init__(self) -> None:
        self.steps: list[int] = []  # a size, or the complement of the step whose tensor is dropped
        self.largest = 0
        self._live = self.peak_live = 0

    def take(self, size: int) -> int:
        """Returns a handle for `give`. A size of zero stands for a view, and gives NOTHING."""
        if not size:
            return NOTHING
        self.steps.append(size)
        self._live += size
        self.peak_live = max(self.peak_live, self._live)
        self.largest = max(self.largest, size)
        return len(self.steps) - 1

    def give(self, *handles: int) -> None:
        for handle in handles:
            if handle != NOTHING:
                self._live -= self.steps[handle]
                self.steps.append(~handle)

    def replace(self, handle: int, size: int) -> int:
        """`x = f(x)`: the new tensor exists before the old one goes."""
        new = self.take(size)
        self.give(handle)
        return new

    def replay(self, capacity: int, holes: Sequence[int] = ()) -> int:
        """The most that is reserved with `capacity` to run in. More than that means that it ran out."""
        allocator = Allocator(capacity, holes)
        blocks = []
        for step in self.steps:
            blocks.append(allocator.take(step) if step > 0 else 0)
            if step < 0:
                allocator.give(blocks[~step])
        return allocator.peak

    def need(self, holes: Sequence[int] = (), room: int = 0) -> int:
        """The least capacity from which the pass always runs, as far as `room` above the first that works.

        A little more room can be worse: an idle segment survives, and a small tensor then pins it down.
        """
        safe = self._first_that_works(round_up(max(0, self.peak_live - sum(holes)), GRANULE), holes)
        if room:
            safe = self._first_that_works(safe + room, holes)
            # Every capacity from a run's peak up to its limit behaves alike, so the next to try is below the peak.
            while (peak := self.replay(safe - GRANULE, holes)) < safe:
                safe = peak
        return safe

    def _first_that_works(self, capacity: int, holes: Sequence[int]) -> int:
        while (peak := self.replay(capacity, holes)) > capacity:
            capacity = peak
        return capacity
