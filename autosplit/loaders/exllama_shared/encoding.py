"""How ExLlama v1 and V2 place a model: they fill each card up to its number, and never go back."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from autosplit.common.units import GIB
from autosplit.loaders.contract.encoding import Encoding, Landing, Room, shortest_decimal
from autosplit.loaders.contract.layout import Placement, runs


class Item(NamedTuple):
    """A module as the loader counts it against a card's number. That is not the memory that it really takes."""

    footprint: int  # these add up
    scratch: float = 0  # only the largest on a card counts
    attention: float = 0  # likewise, on top of the scratch


class Accounting:
    """The loader's count for every module, with one attention kernel."""

    def __init__(self, blocks: Sequence[Sequence[Item]], per_card: int = 0) -> None:
        """A block lands where its largest item does. Its other items are norms and the like."""
        self._per_card = per_card
        self._items = [item for block in blocks for item in block]
        self._first_items, self._largest_items = [0], []
        for block in blocks:
            self._largest_items.append(self._first_items[-1] + block.index(max(block)))
            self._first_items.append(self._first_items[-1] + len(block))

    def land(self, numbers: Sequence[float]) -> Landing:
        stops, position = [], 0  # in items
        for number in numbers:
            position += sum(1 for charge in self._charges(position) if charge <= number * GIB)
            stops.append(position)
        short = 0.0
        if position < len(self._items):  # the loader refuses, and we show the rest on the last card that is listed
            last = max((card for card, number in enumerate(numbers) if number > 0), default=0)
            short = self._charges(stops[last - 1] if last else 0)[-1] - numbers[last] * GIB
            stops[last:] = [len(self._items)] * (len(stops) - last)
        return Landing(tuple(sum(1 for item in self._largest_items if item < stop) for stop in stops), short)

    def number_for(self, run: range, room: Room) -> str:
        first = self._first_items[run.start]
        charges, count = self._charges(first), self._first_items[run.stop] - first
        if not count:
            return "0"
        if count < len(charges):
            return shortest_decimal(charges[count - 1] / GIB, charges[count] / GIB)
        # The last number moves nothing. It only has to be large enough.
        return str(max(round(room.total / GIB), math.floor(charges[-1] / GIB) + 1))

    def _charges(self, first: int) -> list[float]:
        """What counts against a card's number after each item, if the card starts with item `first`."""
        charges, total, scratch, attention = [], self._per_card, 0.0, 0.0
        for item in self._items[first:]:
            total += item.footprint
            scratch, attention = max(scratch, item.scratch), max(attention, item.attention)
            charges.append(total + scratch + attention)
        return charges


class FillInOrder(Encoding):
    def __init__(self, by_kernel: Sequence[Accounting]) -> None:
        """The numbers are chosen for the first kernel. With another, the same numbers may place differently."""
        self._by_kernel = by_kernel

    def encode(self, placement: Placement, rooms: Sequence[Room]) -> str:
        return ",".join(map(self._by_kernel[0].number_for, runs(placement), rooms))

    def replay(self, numbers: Sequence[float], rooms: Sequence[Room]) -> list[Landing]:
        return [each.land(numbers)._replace(kernel=kernel) for kernel, each in enumerate(self._by_kernel)]
