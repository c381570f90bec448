"""The placement rule that ExLlama v1 and V2 share: fill each card up to its number, and never go back."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from autosplit.units import GIB

Placement = tuple[int, ...]  # for each card, the block after its last; a card with no blocks repeats its predecessor


def runs(placement: Placement) -> list[tuple[int, int]]:
    return list(zip((0, *placement), placement, strict=False))


class Item(NamedTuple):
    """A module as the loader's own accounting sees it, which is not real memory."""

    footprint: int  # adds up
    scratch: float = 0  # only the largest on a card counts
    attention: float = 0  # likewise, but on top of the scratch


class GreedyRule:
    def __init__(self, blocks: Sequence[Sequence[Item]], per_card: int = 0) -> None:
        """A block lands where its largest item does. The others are norms and the like."""
        self._per_card = per_card
        self._items = [item for block in blocks for item in block]
        self._starts, self._anchors = [0], []
        for block in blocks:
            self._anchors.append(self._starts[-1] + block.index(max(block)))
            self._starts.append(self._starts[-1] + len(block))

    def replay(self, numbers: Sequence[float]) -> tuple[Placement, float]:
        """Where the blocks land, and how many bytes the last number is too small by (0 if the loader accepts them)."""
        stops, position = [], 0
        for number in numbers:
            position += sum(charge <= number * GIB for charge in self._charges(position))
            stops.append(position)
        short = 0.0
        if position < len(self._items):
            last = max((card for card, number in enumerate(numbers) if number > 0), default=0)
            short = self._charges(stops[last - 1] if last else 0)[-1] - numbers[last] * GIB
            stops[last:] = [len(self._items)] * (len(stops) - last)
        return tuple(sum(anchor < stop for anchor in self._anchors) for stop in stops), short

    def encode(self, placement: Placement, card_sizes: Sequence[int]) -> str:
        numbers = []
        for (start, stop), size in zip(runs(placement), card_sizes, strict=True):
            charges = self._charges(self._starts[start])
            count = self._starts[stop] - self._starts[start]
            if not count:
                numbers.append("0")
            elif count < len(charges):
                numbers.append(_shortest_decimal(charges[count - 1] / GIB, charges[count] / GIB))
            else:  # the last number moves nothing; it only has to be large enough
                numbers.append(str(max(round(size / GIB), math.floor(charges[-1] / GIB) + 1)))
        return ",".join(numbers)

    def _charges(self, first: int) -> list[float]:
        """What counts against a card's number after each item from `first` on."""
        charges, total, scratch, attention = [], self._per_card, 0.0, 0.0
        for item in self._items[first:]:
            total += item.footprint
            scratch, attention = max(scratch, item.scratch), max(attention, item.attention)
            charges.append(total + scratch + attention)
        return charges


def _shortest_decimal(low: float, high: float) -> str:
    """From the middle half of the interval, so that a slightly different release still places alike."""
    middle, digits = (low + high) / 2, 0
    while abs(round(middle, digits) - middle) > (high - low) / 4:
        digits += 1
    return f"{middle:.{digits}f}"
