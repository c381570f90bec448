"""A plan is a device map, which the loader follows. This is what it makes of a `max_memory` instead.

The rules are accelerate's get_balanced_memory and infer_auto_device_map. They count only weights.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate

from autosplit.common.units import GIB
from autosplit.loaders.contract.encoding import Encoding, Landing, Room, last_listed, shortest_decimal
from autosplit.loaders.contract.layout import Placement, runs

_NARROWEST_INTERVAL = 0.001  # GiB


class MaxMemory(Encoding):
    def __init__(self, sizes: Sequence[int], spare: int) -> None:
        """`sizes` are the blocks' weights. Balancing allows each card an even share of them, and `spare` more."""
        self._sizes, self._spare = sizes, spare

    def ask_for(self, placement: Placement, rooms: Sequence[Room]) -> tuple[str, list[Landing]]:
        return self.encode(placement, rooms), [Landing(placement)]

    def encode(self, placement: Placement, rooms: Sequence[Room]) -> str:
        """With device_map="sequential" these numbers give the placement. No numbers can undo the balancing."""
        numbers = []
        for card, (run, room) in enumerate(zip(runs(placement), rooms, strict=True)):
            charges = [charge / GIB for charge in self._charges(card, run.start)]
            if not run:
                numbers.append("0")
            elif len(run) < len(charges):
                low = charges[len(run) - 1]
                numbers.append(shortest_decimal(low, max(charges[len(run)], low + _NARROWEST_INTERVAL)))
            else:
                numbers.append(str(max(round(room.total / GIB), math.floor(charges[-1]) + 1)))
        return ",".join(numbers)

    def decode(self, numbers: Sequence[float], rooms: Sequence[Room]) -> list[Landing]:
        """Balanced, as with device_map="auto" and with a `max_memory` alone. The last card is not limited."""
        listed = [card for card, number in enumerate(numbers) if number > 0]
        share = (sum(self._sizes) // max(1, len(listed)) + self._spare) / GIB
        limits = [min(number, share) if card in listed[:-1] else number for card, number in enumerate(numbers)]
        return [self.sequential(limits)]

    def sequential(self, numbers: Sequence[float]) -> Landing:
        stops, blocks = [0], len(self._sizes)
        for card, number in enumerate(numbers):
            stops.append(stops[-1] + sum(1 for charge in self._charges(card, stops[-1]) if charge <= number * GIB))
        if stops[-1] == blocks:
            return Landing(tuple(stops[1:]))
        # The rest goes to the CPU. We show it on the last card that is listed.
        last = last_listed(numbers)
        return Landing((*stops[1 : last + 1], *[blocks] * (len(numbers) - last)), sum(self._sizes[stops[-1] :]))

    def refusal(self, title: str, short: str) -> str:
        return f"The numbers are too small: {short} of the weights would go to the CPU or the disk, without an error."

    def other_readings(
        self, numbers: Sequence[float], placement: Placement, *, planned: bool, fits: bool
    ) -> Iterator[tuple[str, Landing]]:
        (balanced,), sequential = self.decode(numbers, ()), self.sequential(numbers)
        if not planned and balanced != sequential:
            yield 'max_memory gets rebalanced, as judged here. device_map="sequential" gives', sequential
        elif planned and fits and balanced.placement != placement:
            yield 'Use the device map, or device_map="sequential". Alone, this max_memory is rebalanced to', balanced

    def _charges(self, card: int, start: int) -> list[int]:
        """What counts against a card's number after each block from `start` on."""
        sizes = self._sizes[start:]
        totals = list(accumulate(sizes))
        if card > 0 or not sizes:
            return totals
        # GPU 0 also holds back room for the largest block that is still to come.
        largest_to_come = [*accumulate(reversed([*sizes[1:], 0]), max)][::-1]
        return list(accumulate(map(sum, zip(totals, largest_to_come, strict=True)), max))
