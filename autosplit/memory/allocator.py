"""PyTorch's CUDA caching allocator (c10/cuda/CUDACachingAllocator.cpp), as arithmetic on sizes.

A card is charged for whole segments, so what a run needs depends on how its tensors pack. The
rules are few and deterministic, which makes a replay far more exact than any allowance for slack.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Iterable
from copy import copy

from autosplit.common.units import MIB, round_up

MIN_BLOCK = 512  # kMinBlockSize
SMALL_LIMIT = MIB  # kSmallSize: requests up to here have a pool of their own
SMALL_SEGMENT = 2 * MIB  # kSmallBuffer
SHARED_LIMIT = 10 * MIB  # kMinLargeAlloc: requests below this share a segment
SHARED_SEGMENT = 20 * MIB  # kLargeBuffer
GRANULE = 2 * MIB  # kRoundLarge, and the unit in which the driver hands out memory

PAGE = 20 * MIB  # what an expandable segment of the large pool grows by
_PAGES = (PAGE, SMALL_SEGMENT)

_MOST_HOLES = 12
_LARGE, _SMALL = 0, 1  # the positions of the two pools

# A block is packed into one integer, with its size in the high bits, so that a sorted list gives the best fit.
_SHIFT = 56
_ADDRESS = (1 << _SHIFT) - 1


def segment_for(size: int) -> int:
    if size <= SMALL_LIMIT:
        return SMALL_SEGMENT
    return SHARED_SEGMENT if size < SHARED_LIMIT else round_up(size, GRANULE)


def pinned_block(size: int) -> int:
    """PyTorch rounds each pinned block of host memory up to a power of two, and keeps it when it is freed."""
    return 1 << (size - 1).bit_length() if size else 0


class Allocator:
    """The two pools of one stream on one card."""

    def __init__(self, capacity: int | None = None, holes: Iterable[int] = ()) -> None:
        """`holes` are free gaps in segments that the caller has already counted, such as those among the weights."""
        self.capacity = capacity  # the card's limit. Idle segments are returned to stay below it
        self.reserved = self.peak = 0
        self.idle = 0  # bytes in segments that hold no tensor, which PyTorch returns before it runs out
        self.peak_held = 0  # the peak without idle segments
        self._free: tuple[list[int], list[int]] = ([], [])  # large, small
        self._edges: dict[int, int] = {}  # free blocks by `start` and by `~end`, to merge neighbours
        self._segments: set[int] = set()
        self._next_address = 0
        for size in holes:
            block = self._edges[self._next_address] = self._edges[~(self._next_address + size)] = (
                size << _SHIFT | self._next_address
            )
            insort(self._free[_LARGE], block)
            self._next_address += size + GRANULE

    @property
    def held(self) -> int:
        """Bytes in segments that hold a tensor."""
        return self.reserved - self.idle

    def allocate(self, size: int) -> int:
        """Returns the block, for `free`."""
        size = -(-size // MIN_BLOCK) * MIN_BLOCK or MIN_BLOCK
        small = size <= SMALL_LIMIT
        free, edges, wanted = self._free[_SMALL if small else _LARGE], self._edges, size << _SHIFT
        position = bisect_left(free, wanted)
        if position == len(free):
            block = self._new_segment(segment_for(size))
            start, room = block & _ADDRESS, block >> _SHIFT
        else:
            block = free.pop(position)
            start, room = block & _ADDRESS, block >> _SHIFT
            del edges[start], edges[~(start + room)]
            if block in self._segments:
                self.idle -= room
                if self.reserved - self.idle > self.peak_held:
                    self.peak_held = self.reserved - self.idle
        if room - size <= (0 if small else SMALL_LIMIT):  # should_split
            return block
        rest = edges[start + size] = edges[~(start + room)] = block - wanted + size
        insort(free, rest)
        return wanted | start

    def free(self, block: int) -> None:
        start, size = block & _ADDRESS, block >> _SHIFT
        free, edges, end = self._free[_SMALL if size <= SMALL_LIMIT else _LARGE], self._edges, start + size
        if after := edges.pop(end, 0):
            del free[bisect_left(free, after)]
            end += after >> _SHIFT
        if before := edges.pop(~start, 0):
            del free[bisect_left(free, before)]
            start = before & _ADDRESS
        if after or before:
            block = (end - start) << _SHIFT | start
        edges[start] = edges[~end] = block
        insort(free, block)
        if block in self._segments:
            self.idle += end - start

    def keep(self, sizes: Iterable[int]) -> None:
        """Allocates tensors that stay. A negative size is a temporary, freed once the next tensor is made from it."""
        source = 0
        for size in sizes:
            if size > 0 and not source:  # as nearly all are
                self.allocate(size)
                continue
            block = self.allocate(abs(size)) if size else 0
            if source:
                self.free(source)
            source = block if size < 0 else 0

    def copied(self, capacity: int | None = None) -> Allocator:
        """A copy whose peak starts again from what it holds."""
        twin = copy(self)
        twin.capacity = capacity
        twin._free, twin._segments = (list(self._free[_LARGE]), list(self._free[_SMALL])), set(self._segments)
        twin._edges, twin.peak = dict(self._edges), self.held
        return twin

    def has_room(self, size: int) -> bool:
        """Whether `size` can be allocated without a new segment."""
        free = self._free[_SMALL if size <= SMALL_LIMIT else _LARGE]
        return bool(free) and free[-1] >> _SHIFT >= size

    def emptied(self, capacity: int | None = None) -> Allocator:
        """A copy that has given up its idle segments."""
        twin = self.copied(capacity)
        twin.empty_cache()
        return twin

    def empty_cache(self) -> None:
        for free in self._free:
            free[:] = [block for block in free if block not in self._segments]
        self.reserved -= self.idle
        self.idle = 0

    def holes(self) -> tuple[int, ...]:
        """The largest free gaps between tensors. A forward pass has too few tensors to use more of them."""
        return tuple(block >> _SHIFT for block in self._free[_LARGE] if block not in self._segments)[-_MOST_HOLES:]

    def _new_segment(self, size: int) -> int:
        """Planning spends most of its time here and in `allocate`, so both avoid function calls."""
        if self.capacity is not None and self.reserved + size > self.capacity:
            if self.idle:
                self.empty_cache()
            self.capacity = max(self.capacity, self.reserved + size)
        block = size << _SHIFT | self._next_address
        self._next_address += size + GRANULE  # the gap keeps blocks of different segments apart
        self._segments.add(block)
        reserved = self.reserved = self.reserved + size
        if reserved > self.peak:
            self.peak = reserved
        if reserved - self.idle > self.peak_held:
            self.peak_held = reserved - self.idle
        return block


class ExpandableAllocator:
    """The allocator with expandable segments, on a card with room. Each pool is one range that grows at its end."""

    def __init__(self) -> None:
        self._free: tuple[list[int], list[int]] = ([], [])  # large, small
        self._edges: tuple[dict[int, int], dict[int, int]] = ({}, {})  # as in Allocator
        self._ends, self._highest_ends = [0, 0], [0, 0]

    @property
    def peak(self) -> int:
        return sum(map(round_up, self._highest_ends, _PAGES))

    @property
    def held(self) -> int:
        """What stays after `empty_cache`, which returns whole pages."""
        held = sum(map(round_up, self._ends, _PAGES))
        for gaps, page in zip(self._free, _PAGES, strict=True):
            for gap in gaps[bisect_left(gaps, page << _SHIFT) :]:
                start = gap & _ADDRESS
                held -= (start + (gap >> _SHIFT)) // page * page - round_up(start, page)
        return held

    def copied(self) -> ExpandableAllocator:
        twin = ExpandableAllocator()
        twin._free = (list(self._free[_LARGE]), list(self._free[_SMALL]))
        twin._edges = (dict(self._edges[_LARGE]), dict(self._edges[_SMALL]))
        twin._ends, twin._highest_ends = list(self._ends), list(self._highest_ends)
        return twin

    def allocate(self, size: int) -> int:
        size = -(-size // MIN_BLOCK) * MIN_BLOCK or MIN_BLOCK
        pool, wanted = _SMALL if size <= SMALL_LIMIT else _LARGE, size << _SHIFT
        gaps, edges = self._free[pool], self._edges[pool]
        position = bisect_left(gaps, wanted)
        if position == len(gaps):
            start = self._ends[pool]
            end = self._ends[pool] = start + size
            if end > self._highest_ends[pool]:
                self._highest_ends[pool] = end
            return wanted | start
        gap = gaps.pop(position)
        start, room = gap & _ADDRESS, gap >> _SHIFT
        del edges[start], edges[~(start + room)]
        if room > size:
            rest = edges[start + size] = edges[~(start + room)] = gap - wanted + size
            insort(gaps, rest)
        return wanted | start

    def free(self, block: int) -> None:
        start, size = block & _ADDRESS, block >> _SHIFT
        pool, end = _SMALL if size <= SMALL_LIMIT else _LARGE, start + size
        gaps, edges = self._free[pool], self._edges[pool]
        if after := edges.pop(end, 0):
            del gaps[bisect_left(gaps, after)]
            end += after >> _SHIFT
        if before := edges.pop(~start, 0):
            del gaps[bisect_left(gaps, before)]
            start = before & _ADDRESS
        if end == self._ends[pool]:
            edges.pop(start, None)
            self._ends[pool] = start
        else:
            gap = edges[start] = edges[~end] = (end - start) << _SHIFT | start
            insort(gaps, gap)


class SmallPool:
    """The small pool when nothing is freed, which needs no addresses. A large MoE puts 100,000 tensors here."""

    def __init__(self) -> None:
        self.reserved = 0
        self._holes: list[int] = []  # each size once, so that the list stays short
        self._counts: dict[int, int] = {}

    def keep(self, sizes: Iterable[int]) -> None:
        """`sizes` are multiples of MIN_BLOCK."""
        holes, counts = self._holes, self._counts
        for size in sizes:
            position = bisect_left(holes, size)
            if position == len(holes):
                self.reserved += (hole := SMALL_SEGMENT)
            elif counts[hole := holes[position]] > 1:
                counts[hole] -= 1
            else:
                del holes[position], counts[hole]
            if (rest := hole - size) in counts:
                counts[rest] += 1
            elif rest:
                counts[rest] = 1
                insort(holes, rest)
