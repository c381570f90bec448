"""Playing layers through ggml's allocator, for one context or for a whole stretch of contexts at once.

Every size is a fixed part plus a part for each cell of the cache. So as long as no comparison in the allocator turns
out differently, every offset grows in a straight line with the context, and one replay gives the peak for them all.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from autosplit.common.units import MOST_TOKENS
from autosplit.loaders.llama_cpp.graph.allocator import ALIGNMENT, NO_SPAN, Allocator, Span
from autosplit.loaders.llama_cpp.graph.scheduling import HISTORY, STATE, Action, Step

_ALLOCATE, _FREE = Action.ALLOCATE, Action.FREE
# In a traced replay, a size is its bytes times this, plus its bytes for each cell times ALIGNMENT. Sums and differences
# of such numbers keep both parts apart, and they compare as the bytes do, unless those are equal.
_BYTE = 2**48
_MOST_CELLS = 16 * MOST_TOKENS


@dataclass(frozen=True, eq=False)
class LayerSteps:
    """Equal steps are one object, so it is quick to compare and to hash."""

    steps: tuple[Step, ...]


def replay(layers: Sequence[LayerSteps], buffer: Allocator, fixed_unit: int, cell_unit: int) -> Allocator:
    """A tensor takes `fixed_unit` for each of its fixed bytes, and `cell_unit` for each of its bytes per cell.

    Most layers find the buffer as an earlier one did, and so leave it as that one did.
    """
    spans: dict[Hashable, Span] = {}
    allocate, free = buffer.allocate, buffer.free
    outcomes: dict[Hashable, tuple[tuple[Span, ...], int, Span, Span]] = {}
    for layer in layers:
        before = layer, tuple(buffer.holes), buffer.end, spans.get(STATE), spans.get(HISTORY)
        if (after := outcomes.get(before)) is not None:
            holes, buffer.end, spans[STATE], spans[HISTORY] = after
            buffer.holes[:] = holes
            continue
        for action, slot, (fixed, per_cell), new_slot in layer.steps:
            if action is _ALLOCATE:
                spans[slot] = allocate((fixed + -fixed % ALIGNMENT) * fixed_unit + per_cell * cell_unit)
            elif action is _FREE:
                free(spans.pop(slot, NO_SPAN))
            else:
                spans[new_slot] = spans.pop(slot, NO_SPAN)
        outcomes[before] = tuple(buffer.holes), buffer.end, spans.get(STATE, NO_SPAN), spans.get(HISTORY, NO_SPAN)
    return buffer


class _Stretch(NamedTuple):
    """Contexts at which every tensor goes into the same hole."""

    cells: range
    ends: Sequence[tuple[int, int]]  # where the buffer may have its peak: the fixed bytes, and those for each cell


class Peaks:
    """The size of the compute buffer for some layers, at any multiple of ALIGNMENT cells."""

    def __init__(self, layers: Sequence[LayerSteps]) -> None:
        self._layers = layers
        self._stretches: list[_Stretch] = []
        self._between_stretches: dict[int, int] = {}

    def at(self, cells: int) -> int:
        if cells in self._between_stretches:
            return self._between_stretches[cells]
        for stretch in reversed(self._stretches):
            if cells in stretch.cells:
                break
        else:
            stretch = self._stretch_from(cells)
            self._stretches.append(stretch)
        if cells in stretch.cells:
            return max([fixed + per_cell * cells for fixed, per_cell in stretch.ends], default=0)
        # Two sizes are equal at just this context, so its stretch starts after it.
        self._between_stretches[cells] = replay(self._layers, Allocator(), 1, cells).peak
        return self._between_stretches[cells]

    def _stretch_from(self, cells: int) -> _Stretch:
        buffer = _TracingAllocator()
        replay(self._layers, buffer, _BYTE, cells * _BYTE + ALIGNMENT)
        start, stop = 0, _MOST_CELLS
        for difference, growth in map(_taken_apart, buffer.differences):
            if not growth:
                continue
            cells_to_zero = -(-abs(difference) // abs(growth))
            if difference * growth < 0:
                stop = min(stop, cells + cells_to_zero)
            else:
                start = max(start, cells - cells_to_zero + 1)
        furthest = {growth: end - growth * cells for end, growth in map(_taken_apart, sorted(buffer.ends))}
        return _Stretch(range(start, stop), [(fixed, growth) for growth, fixed in furthest.items()])


class _TracingAllocator(Allocator):
    """It notes the difference between any two sizes that decide where a tensor goes, and where the buffer ends."""

    def __init__(self) -> None:
        super().__init__()
        self.differences: set[int] = set()
        self.ends: set[int] = set()

    def allocate(self, size: int) -> Span:
        if not size:
            return NO_SPAN
        holes, note = self.holes[:], self.differences.add
        span = super().allocate(size)
        if (choice := self.last_choice) < 0:
            self.ends.add(self.end)
        chosen_room = size if choice < 0 else holes[choice][1]
        for _, room in holes:
            note(room - size)
            note(room - chosen_room)
        return span


def _taken_apart(traced: int) -> tuple[int, int]:
    """Its bytes, and its bytes for each cell."""
    nbytes = (traced + _BYTE // 2) // _BYTE
    return nbytes, (traced - nbytes * _BYTE) // ALIGNMENT
