"""Placement rules: from a split's numbers to where the blocks land, and back."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from autosplit.common.units import GIB
from autosplit.hardware.machine import Capability

Placement = tuple[int, ...]  # for each card, the block after its last; a card with no blocks repeats its predecessor


def runs(placement: Placement) -> list[tuple[int, int]]:
    return list(zip((0, *placement), placement, strict=False))


class Room(NamedTuple):
    """A card, as a loader finds it."""

    total: int
    usable: int = 2**62  # what the loader could take
    budget: int = 2**62  # what it may take: less by the user's reserve
    held: int = 0  # by a model that this process loaded before
    capability: Capability | None = None


class Leftover(NamedTuple):
    """What stays on a card from the block that a trial has moved on to the next."""

    size: int = 0
    growth: int = 0  # of the card's peak, which may be at another moment


class Landing(NamedTuple):
    placement: Placement
    short: float = 0  # bytes by which the loader finds the numbers too small
    ceilings: tuple[int, ...] = ()  # the most that each card can need, given that a trial has accepted its run
    leftovers: tuple[Leftover, ...] = ()


class Rule(Protocol):
    def replay(self, numbers: Sequence[float], rooms: Sequence[Room]) -> list[Landing]:
        """The likeliest first. Where there are several, every run that a card could get is in one of them."""

    def encode(self, placement: Placement, rooms: Sequence[Room]) -> str: ...


class Item(NamedTuple):
    """A module as the loader's own accounting sees it, which is not real memory."""

    footprint: int  # adds up
    scratch: float = 0  # only the largest on a card counts
    attention: float = 0  # likewise, but on top of the scratch


class GreedyRule:
    """ExLlama v1 and V2: fill each card up to its number, and never go back."""

    def __init__(self, blocks: Sequence[Sequence[Item]], per_card: int = 0) -> None:
        """A block lands where its largest item does. The others are norms and the like."""
        self._per_card = per_card
        self._items = [item for block in blocks for item in block]
        self._starts, self._anchors = [0], []
        for block in blocks:
            self._anchors.append(self._starts[-1] + block.index(max(block)))
            self._starts.append(self._starts[-1] + len(block))

    def replay(self, numbers: Sequence[float], rooms: Sequence[Room] = ()) -> list[Landing]:
        stops, position = [], 0
        for number in numbers:
            position += sum(charge <= number * GIB for charge in self._charges(position))
            stops.append(position)
        short = 0.0
        if position < len(self._items):
            last = max((card for card, number in enumerate(numbers) if number > 0), default=0)
            short = self._charges(stops[last - 1] if last else 0)[-1] - numbers[last] * GIB
            stops[last:] = [len(self._items)] * (len(stops) - last)
        return [Landing(tuple(sum(anchor < stop for anchor in self._anchors) for stop in stops), short)]

    def encode(self, placement: Placement, rooms: Sequence[Room]) -> str:
        numbers = []
        for (start, stop), room in zip(runs(placement), rooms, strict=True):
            charges = self._charges(self._starts[start])
            count = self._starts[stop] - self._starts[start]
            if not count:
                numbers.append("0")
            elif count < len(charges):
                numbers.append(shortest_decimal(charges[count - 1] / GIB, charges[count] / GIB))
            else:  # the last number moves nothing; it only has to be large enough
                numbers.append(str(max(round(room.total / GIB), math.floor(charges[-1] / GIB) + 1)))
        return ",".join(numbers)

    def _charges(self, first: int) -> list[float]:
        """What counts against a card's number after each item from `first` on."""
        charges, total, scratch, attention = [], self._per_card, 0.0, 0.0
        for item in self._items[first:]:
            total += item.footprint
            scratch, attention = max(scratch, item.scratch), max(attention, item.attention)
            charges.append(total + scratch + attention)
        return charges


def shortest_decimal(low: float, high: float) -> str:
    """From the middle half of the interval, so that a slightly different release still places alike."""
    middle, digits = (low + high) / 2, 0
    while abs(round(middle, digits) - middle) > (high - low) / 4:
        digits += 1
    return f"{middle:.{digits}f}"
