"""A forward pass as a list of allocations, and the least memory in which PyTorch's allocator runs it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise

from autosplit.common.units import round_up
from autosplit.memory.allocator import GRANULE, Allocator, ExpandableAllocator, segment_for

NO_TENSOR = -1  # the handle of a view, or of a tensor that is too small to record
_STEPS_BETWEEN_SNAPSHOTS = 192


class Trace:
    """The tensors that a forward pass allocates and frees, in order. A tensor's handle is its position in `steps`.

    `largest` and `peak_live` are worked out once, so ask for them only when the trace is complete.
    """

    def __init__(self, *, smallest: int = 1, blas_workspace: int = 0) -> None:
        """Tensors below `smallest` are not recorded. `blas_workspace` is allocated by the first `matmul`."""
        self._smallest, self._blas_workspace = smallest, blas_workspace
        self.steps: list[int] = []  # a size to allocate, or ~handle to free that tensor

    @cached_property
    def largest(self) -> int:
        return max(self.steps, default=0)

    @cached_property
    def peak_live(self) -> int:
        """The most bytes in tensors at one time. No allocator runs the pass in less."""
        return max(self._live_after_each_step(), default=0)

    def _live_after_each_step(self) -> Iterator[int]:
        steps = self.steps
        return accumulate([step if step > 0 else -steps[~step] for step in steps])

    def allocate(self, size: int) -> int:
        """Returns the tensor's handle. A size of zero stands for a view."""
        if size < self._smallest:
            return NO_TENSOR
        self.steps.append(size)
        return len(self.steps) - 1

    def free(self, *handles: int) -> None:
        for handle in handles:
            if handle != NO_TENSOR:
                self.steps.append(~handle)

    def replace(self, handle: int, size: int) -> int:
        """`x = f(x)`: the new tensor is allocated before the old one is freed."""
        new = self.allocate(size)
        self.free(handle)
        return new

    def matmul(self) -> None:
        """Marks a call of cuBLAS."""
        if self._blas_workspace:
            self.allocate(self._blas_workspace)
            self._blas_workspace = 0

    def repeat(self, count: int) -> None:
        """Appends the last `count` steps again. Every handle in the copy is `count` higher."""
        self.steps += [step if step > 0 else step - count for step in self.steps[len(self.steps) - count :]]

    def play(self, allocator: Allocator | ExpandableAllocator, played: Sequence[int] = ()) -> int:
        """Runs the steps through `allocator`, and returns its peak. To resume, give the blocks of the `played` ones."""
        remaining = self.steps[len(played) :]
        allocate, free, blocks = allocator.allocate, allocator.free, [*played, *[0] * len(remaining)]
        for position, step in enumerate(remaining, len(played)):
            if step > 0:
                blocks[position] = allocate(step)
            else:
                free(blocks[~step])
        return allocator.peak

    def replay(self, capacity: int, holes: Sequence[int] = ()) -> int:
        """The most that PyTorch reserves on a card with `capacity`. A result above that means that it ran out."""
        return self.play(Allocator(capacity, holes))

    def peak_pages(self, allocator: ExpandableAllocator) -> int:
        """The most bytes of pages that hold a live tensor. On a full card, expandable segments return all others."""
        live, allocate, free = list(self._live_after_each_step()), allocator.allocate, allocator.free
        # Counting pages is slow, so it is done only at each new high of live bytes that is near the peak.
        high = max(0, max(live, default=0) - 2 * self.largest)
        blocks, most = [0] * len(live), allocator.held
        for position, (step, following) in enumerate(pairwise([*self.steps, 0])):
            if step < 0:
                if blocks[~step]:
                    free(blocks[~step])
            elif live[position] > high:
                blocks[position] = allocate(step)
                high, most = live[position], max(most, allocator.held)
            elif following != ~position:  # a tensor that is freed at once changes nothing
                blocks[position] = allocate(step)
        return most

    def least_capacity(self, holes: Sequence[int] = (), checked_above: int = 0) -> int:
        """The least capacity in which the pass runs.

        A little more memory can be worse: an idle segment survives, and a small tensor then keeps it from being
        returned. So with `checked_above`, the result is one from which every capacity that much higher works too.
        """
        safe = self._first_that_works(round_up(max(0, self.peak_live - sum(holes)), GRANULE), holes)
        if checked_above:
            safe = self._first_that_works(safe + checked_above, holes)
            # Every capacity from a replay's peak up to its limit behaves alike, so the next to try is below the peak.
            replays = ShrinkingReplay(self, Allocator(holes=holes))
            while (peak := replays.peak(safe - GRANULE)) < safe:
                safe = peak
        return safe

    def least_capacity_beside(self, idle_elsewhere: int, capacity: int) -> int:
        """The least, from `capacity` up, where another CUDA stream holds `idle_elsewhere` in idle segments.

        On a full card, any new segment may then make PyTorch return all idle segments, this stream's among them.
        """
        allocator, blocks = Allocator(), [0] * len(self.steps)
        for position, step in enumerate(self.steps):
            if step < 0:
                allocator.free(blocks[~step])
                continue
            grows = allocator.idle and not allocator.has_room(step)
            if grows and allocator.reserved + segment_for(step) + idle_elsewhere > capacity:
                while (peak := self.play(allocator.emptied(capacity), played=blocks[:position])) > capacity:
                    capacity = peak
            blocks[position] = allocator.allocate(step)
        return capacity

    def _first_that_works(self, capacity: int, holes: Sequence[int]) -> int:
        while (peak := self.replay(capacity, holes)) > capacity:
            capacity = peak
        return capacity


class ShrinkingReplay:
    """One pass, replayed in less and less memory. Each replay resumes where the last one outgrew the new capacity."""

    def __init__(self, trace: Trace, start: Allocator) -> None:
        self._steps, self._blocks = trace.steps, [0] * len(trace.steps)
        self._following = [*trace.steps[1:], 0]
        self._snapshots = [start.copied()]  # of the allocator, at regular steps

    def peak(self, capacity: int) -> int:
        """The most that is reserved. A result above `capacity` means that it ran out, and the replay stopped there."""
        steps, following, blocks, snapshots = self._steps, self._following, self._blocks, self._snapshots
        while len(snapshots) > 1 and snapshots[-1].peak > capacity:
            snapshots.pop()
        for first in range(_STEPS_BETWEEN_SNAPSHOTS * (len(snapshots) - 1), len(steps), _STEPS_BETWEEN_SNAPSHOTS):
            memory = snapshots[-1].copied(capacity)
            memory.peak, allocate, free = snapshots[-1].peak, memory.allocate, memory.free
            snapshots.append(memory)
            for position, step in enumerate(steps[first : first + _STEPS_BETWEEN_SNAPSHOTS], first):
                if step < 0:
                    if block := blocks[~step]:
                        free(block)
                elif following[position] == ~position and memory.has_room(step):  # freed at once, it changes nothing
                    blocks[position] = 0
                else:
                    blocks[position] = allocate(step)
            if memory.peak > capacity:
                break
        return snapshots[-1].peak
