"""A forward pass as a list of allocations, and the least room in which PyTorch's allocator runs it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

from autosplit.common.units import round_up
from autosplit.memory.allocator import GRANULE, Allocator, ExpandableAllocator, segment_for

NOTHING = -1  # the handle of no tensor
_STRIDE = 192  # steps between the states that a descent keeps


class Trace:
    """The tensors that a forward pass makes and drops, in order."""

    def __init__(self, least: int = 1) -> None:
        """Tensors smaller than `least` are left out."""
        self._least = least
        self.steps: list[int] = []  # a size, or the complement of the step whose tensor is dropped

    @property
    def largest(self) -> int:
        return max(self.steps, default=0)

    @property
    def peak_live(self) -> int:
        return max(self._live(), default=0)

    def _live(self) -> Iterator[int]:
        """After each step."""
        steps = self.steps
        return accumulate([step if step > 0 else -steps[~step] for step in steps])

    def allocate(self, size: int) -> int:
        """Returns a handle for `give`. A size of zero stands for a view, and gives NOTHING."""
        if size < self._least:
            return NOTHING
        self.steps.append(size)
        return len(self.steps) - 1

    def free(self, *handles: int) -> None:
        for handle in handles:
            if handle != NOTHING:
                self.steps.append(~handle)

    def replace(self, handle: int, size: int) -> int:
        """`x = f(x)`: the new tensor exists before the old one goes."""
        new = self.allocate(size)
        self.free(handle)
        return new

    def repeat(self, count: int) -> None:
        """The last `count` steps once more, with every handle in them that much later."""
        self.steps += [step if step > 0 else step - count for step in self.steps[len(self.steps) - count :]]

    def replay(self, capacity: int, holes: Sequence[int] = ()) -> int:
        """The most that is reserved with `capacity` to run in. More than that means that it ran out."""
        return self.play(Allocator(capacity, holes))

    def pages_in_use(self, heap: ExpandableAllocator) -> int:
        """The most that live tensors touch. On a full card, expandable segments give back all other pages."""
        live, take, give = list(self._live()), heap.allocate, heap.free
        blocks, most_live, most = [0] * len(live), max(0, max(live, default=0) - 2 * self.largest), heap.held
        for position, (step, following) in enumerate(pairwise([*self.steps, 0])):
            if step < 0:
                if blocks[~step]:
                    give(blocks[~step])
            elif live[position] > most_live:
                blocks[position] = take(step)
                most_live, most = live[position], max(most, heap.held)
            elif following != ~position:  # a tensor that goes at once leaves no mark
                blocks[position] = take(step)
        return most

    def play(self, allocator: Allocator | ExpandableAllocator, taken: Sequence[int] = ()) -> int:
        """Returns its peak. `taken` are the blocks of the steps played so far."""
        left = self.steps[len(taken) :]
        take, give, blocks = allocator.allocate, allocator.free, [*taken, *[0] * len(left)]
        for position, step in enumerate(left, len(taken)):
            if step > 0:
                blocks[position] = take(step)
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
            descent = Descent(self, Allocator(holes=holes))
            while (peak := descent.peak(safe - GRANULE)) < safe:
                safe = peak
        return safe

    def need_with_release(self, capacity: int, room: int) -> int:
        """From `capacity` up, where another stream holds `room` in idle segments.

        On a full card some new segment then makes PyTorch return all that are idle, and ours with them.
        """
        allocator, blocks, need = Allocator(), [0] * len(self.steps), capacity
        for position, step in enumerate(self.steps):
            if step < 0:
                allocator.free(blocks[~step])
                continue
            if allocator.idle and not allocator.has_room(step) and allocator.reserved + segment_for(step) + room > need:
                while (peak := self.play(allocator.emptied(need), taken=blocks[:position])) > need:
                    need = peak
            blocks[position] = allocator.allocate(step)
        return need

    def _first_that_works(self, capacity: int, holes: Sequence[int]) -> int:
        while (peak := self.replay(capacity, holes)) > capacity:
            capacity = peak
        return capacity


class Descent:
    """One pass, replayed in ever less room. A replay differs from the one before only from where that outgrew it."""

    def __init__(self, trace: Trace, start: Allocator) -> None:
        self._steps, self._blocks = trace.steps, [0] * len(trace.steps)
        self._following = [*trace.steps[1:], 0]
        self._states = [start.copied()]  # before every _STRIDE-th step

    def peak(self, capacity: int) -> int:
        """The most that is reserved. Above `capacity`, it ran out, and gave up early."""
        steps, following, blocks, states = self._steps, self._following, self._blocks, self._states
        while len(states) > 1 and states[-1].peak > capacity:
            states.pop()
        for first in range(_STRIDE * (len(states) - 1), len(steps), _STRIDE):
            memory = states[-1].copied(capacity)
            memory.peak, take, give = states[-1].peak, memory.allocate, memory.free
            states.append(memory)
            for position, step in enumerate(steps[first : first + _STRIDE], first):
                if step < 0:
                    if block := blocks[~step]:
                        give(block)
                elif following[position] == ~position and memory.has_room(step):  # it leaves no mark
                    blocks[position] = 0
                else:
                    blocks[position] = take(step)
            if memory.peak > capacity:
                break
        return states[-1].peak
