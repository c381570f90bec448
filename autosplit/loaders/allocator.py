"""PyTorch's CUDA caching allocator (c10/cuda/CUDACachingAllocator.cpp), as arithmetic on sizes.

A card is charged for whole segments, so what a run needs depends on how its tensors pack. The
rules are few and deterministic, which makes a replay far more exact than any allowance for slack.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Iterable, Sequence
from copy import copy, deepcopy

from autosplit.units import MIB, round_up

MIN_BLOCK = 512  # kMinBlockSize
SMALL_LIMIT = MIB  # kSmallSize: requests up to here have a pool of their own
SMALL_SEGMENT = 2 * MIB  # kSmallBuffer
SHARED_LIMIT = 10 * MIB  # kMinLargeAlloc: requests below this share a segment
SHARED_SEGMENT = 20 * MIB  # kLargeBuffer
GRANULE = 2 * MIB  # kRoundLarge, and the unit in which the driver hands out memory

PAGE = 20 * MIB  # what an expandable segment of the large pool grows by

_MOST_HOLES = 12
NOTHING = -1  # the handle of no tensor

# A block is one integer, its size above its address, so that a sorted list gives best fit.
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
        """`holes` are gaps in segments that were reserved, and counted, elsewhere."""
        self.capacity = capacity  # idle segments are released to stay below this
        self.reserved = self.peak = 0
        self.idle = 0  # in segments that hold nothing, which PyTorch returns before it gives up
        self.needed = 0  # the most that could not have been returned
        self._free: tuple[list[int], list[int]] = ([], [])  # large, small
        self._edges: dict[int, int] = {}  # free blocks by their start, and by the complement of their end
        self._segments: set[int] = set()
        self._next_address = 0
        for size in holes:
            block = self._edges[self._next_address] = self._edges[~(self._next_address + size)] = (
                size << _SHIFT | self._next_address
            )
            insort(self._free[0], block)
            self._next_address += size + GRANULE

    @property
    def held(self) -> int:
        return self.reserved - self.idle

    def take(self, size: int) -> int:
        """Allocate, and return the block for `give`."""
        size = -(-size // MIN_BLOCK) * MIN_BLOCK or MIN_BLOCK
        small = size <= SMALL_LIMIT
        free, edges, wanted = self._free[small], self._edges, size << _SHIFT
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
                if self.reserved - self.idle > self.needed:
                    self.needed = self.reserved - self.idle
        if room - size <= (0 if small else SMALL_LIMIT):  # should_split
            return block
        rest = edges[start + size] = edges[~(start + room)] = block - wanted + size
        insort(free, rest)
        return wanted | start

    def give(self, block: int) -> None:
        start, size = block & _ADDRESS, block >> _SHIFT
        small, edges = size <= SMALL_LIMIT, self._edges
        if after := edges.pop(start + size, 0):
            self._free[small].remove(after)
            size += after >> _SHIFT
        if before := edges.pop(~start, 0):
            self._free[small].remove(before)
            start, size = before & _ADDRESS, size + (before >> _SHIFT)
        block = edges[start] = edges[~(start + size)] = size << _SHIFT | start
        insort(self._free[small], block)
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

    def copied(self, capacity: int | None = None) -> Allocator:
        """Its peak starts anew."""
        twin = copy(self)
        twin.capacity = capacity
        twin._free, twin._segments = (list(self._free[0]), list(self._free[1])), set(self._segments)
        twin._edges, twin.peak = dict(self._edges), self.held
        return twin

    def has_room(self, size: int) -> bool:
        """Without a new segment."""
        free = self._free[size <= SMALL_LIMIT]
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
        """The largest gaps between long-lived tensors, more than a forward pass has tensors to put in."""
        return tuple(block >> _SHIFT for block in self._free[0] if block not in self._segments)[-_MOST_HOLES:]

    def _new_segment(self, size: int) -> int:
        """Planning spends most of its time here and in `take`, so neither makes a call that it can spare."""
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
        if reserved - self.idle > self.needed:
            self.needed = reserved - self.idle
        return block


class Heap:
    """The same with expandable segments, while the card has room: each pool is one range that grows at its end."""

    def __init__(self) -> None:
        self._gaps: tuple[dict[int, int], dict[int, int]] = ({}, {})  # sizes by address, for the large and small pool
        self._ends, self._mapped = [0, 0], [0, 0]

    @property
    def peak(self) -> int:
        return sum(self._mapped)

    @property
    def held(self) -> int:
        """What stays after `empty_cache`, which returns whole pages."""
        return sum(
            round_up(end, page)
            - sum(max(0, (at + size) // page * page - round_up(at, page)) for at, size in gaps.items())
            for end, gaps, page in zip(self._ends, self._gaps, (PAGE, SMALL_SEGMENT), strict=True)
        )

    def copied(self) -> Heap:
        return deepcopy(self)

    def take(self, size: int) -> int:
        size = -(-size // MIN_BLOCK) * MIN_BLOCK or MIN_BLOCK
        small = size <= SMALL_LIMIT
        gaps = self._gaps[small]
        if fitting := [(room, at) for at, room in gaps.items() if room >= size]:
            room, start = min(fitting)
            del gaps[start]
            if room > size:
                gaps[start + size] = room - size
        else:
            start = self._ends[small]
            self._ends[small] += size
            self._mapped[small] = max(self._mapped[small], round_up(start + size, SMALL_SEGMENT if small else PAGE))
        return size << _SHIFT | start

    def give(self, block: int) -> None:
        start, size = block & _ADDRESS, block >> _SHIFT
        small = size <= SMALL_LIMIT
        gaps = self._gaps[small]
        end = start + size + gaps.pop(start + size, 0)
        start = next((at for at, room in gaps.items() if at + room == start), start)
        if end == self._ends[small]:
            gaps.pop(start, None)
            self._ends[small] = start
        else:
            gaps[start] = end - start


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


class Trace:
    """The tensors that a forward pass makes and drops, in order."""

    def __init__(self, least: int = 1) -> None:
        """Tensors smaller than `least` are left out."""
        self._least = least
        self.steps: list[int] = []  # a size, or the complement of the step whose tensor is dropped
        self.largest = 0
        self.live = self.peak_live = 0

    def take(self, size: int) -> int:
        """Returns a handle for `give`. A size of zero stands for a view, and gives NOTHING."""
        if size < self._least:
            return NOTHING
        self.steps.append(size)
        self.live += size
        if self.live > self.peak_live:
            self.peak_live = self.live
        if size > self.largest:
            self.largest = size
        return len(self.steps) - 1

    def give(self, *handles: int) -> None:
        for handle in handles:
            if handle != NOTHING:
                self.live -= self.steps[handle]
                self.steps.append(~handle)

    def replace(self, handle: int, size: int) -> int:
        """`x = f(x)`: the new tensor exists before the old one goes."""
        new = self.take(size)
        self.give(handle)
        return new

    def replay(self, capacity: int, holes: Sequence[int] = ()) -> int:
        """The most that is reserved with `capacity` to run in. More than that means that it ran out."""
        return self.play(Allocator(capacity, holes))

    def pages_in_use(self, heap: Heap) -> int:
        """The most that live tensors touch. On a full card, expandable segments give back all other pages."""
        blocks, live, most_live, most = [0] * len(self.steps), 0, 0, heap.held
        for position, step in enumerate(self.steps):
            if step < 0:
                heap.give(blocks[~step])
                live -= self.steps[~step]
                continue
            blocks[position] = heap.take(step)
            live += step
            if live > max(most_live, self.peak_live - 2 * self.largest):
                most_live, most = live, max(most, heap.held)
        return most

    def play(self, allocator: Allocator | Heap, limit: int | None = None, taken: Sequence[int] = ()) -> int:
        """Returns its peak. Past `limit` it gives up early. `taken` are the blocks of the steps played so far."""
        left = self.steps[len(taken) :]
        take, give, blocks = allocator.take, allocator.give, [*taken, *[0] * len(left)]
        for position, step in enumerate(left, len(taken)):
            if step > 0:
                blocks[position] = take(step)
                if limit is not None and allocator.peak > limit:
                    break
            else:
                give(blocks[~step])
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

    def need_with_release(self, capacity: int, room: int) -> int:
        """From `capacity` up, where another stream holds `room` in idle segments.

        On a full card some new segment then makes PyTorch return all that are idle, and ours with them.
        """
        allocator, blocks, need = Allocator(), [0] * len(self.steps), capacity
        for position, step in enumerate(self.steps):
            if step < 0:
                allocator.give(blocks[~step])
                continue
            if allocator.idle and not allocator.has_room(step) and allocator.reserved + segment_for(step) + room > need:
                while (peak := self.play(allocator.emptied(need), taken=blocks[:position])) > need:
                    need = peak
            blocks[position] = allocator.take(step)
        return need

    def _first_that_works(self, capacity: int, holes: Sequence[int]) -> int:
        while (peak := self.replay(capacity, holes)) > capacity:
            capacity = peak
        return capacity
