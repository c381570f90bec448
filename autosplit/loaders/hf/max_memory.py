"""What becomes of a `max_memory`: accelerate's get_balanced_memory and infer_auto_device_map."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from autosplit.common.units import GIB
from autosplit.loaders.rule import Landing, Placement, Room, runs, shortest_decimal


@dataclass(frozen=True)
class MaxMemoryRule:
    sizes: Sequence[int]  # of the blocks' weights, which are all that it counts
    spare: int  # what balancing allows a card beyond an even share

    def replay(self, numbers: Sequence[float], rooms: Sequence[Room] = ()) -> list[Landing]:
        """Balanced, as with device_map="auto" and with a `max_memory` alone."""
        listed = [card for card, number in enumerate(numbers) if number > 0]
        share = (sum(self.sizes) // max(1, len(listed)) + self.spare) / GIB
        return [self.in_sequence([min(n, share) if card in listed[:-1] else n for card, n in enumerate(numbers)])]

    def in_sequence(self, numbers: Sequence[float]) -> Landing:
        stops = [0]
        for card, number in enumerate(numbers):
            stops.append(stops[-1] + sum(charge <= number * GIB for charge in self._charges(card, stops[-1])))
        if stops[-1] == len(self.sizes):
            return Landing(tuple(stops[1:]))
        last = max((card for card, number in enumerate(numbers) if number > 0), default=0)
        placement = (*stops[1 : last + 1], *[len(self.sizes)] * (len(numbers) - last))
        return Landing(placement, sum(self.sizes[stops[-1] :]))

    def encode(self, placement: Placement, rooms: Sequence[Room]) -> str:
        """Exact in sequence. No number undoes the balancing."""
        numbers = []
        for card, ((start, stop), room) in enumerate(zip(runs(placement), rooms, strict=True)):
            charges, count = [charge / GIB for charge in self._charges(card, start)], stop - start
            if not count:
                numbers.append("0")
            elif count < len(charges):
                numbers.append(shortest_decimal(charges[count - 1], max(charges[count], charges[count - 1] + 0.001)))
            else:
                numbers.append(str(max(round(room.total / GIB), math.floor(charges[-1]) + 1)))
        return ",".join(numbers)

    def _charges(self, card: int, start: int) -> list[int]:
        """GPU 0 also holds back room for the largest block that is still to come."""
        sizes = self.sizes[start:]
        later = [*accumulate(reversed([*sizes[1:], 0]), max)][::-1]
        return [
            *accumulate((used + room * (card == 0) for used, room in zip(accumulate(sizes), later, strict=False)), max)
        ]


@dataclass(frozen=True)
class DealingRule(MaxMemoryRule):
    """GPTQModel reads no number, and deals the layers out like cards. The same counts in a row cost the same."""

    layers: int = 0

    def replay(self, numbers: Sequence[float], rooms: Sequence[Room] = ()) -> list[Landing]:
        counts = (len(range(card, self.layers, len(numbers))) for card in range(len(numbers) - 1))
        return [Landing((*(1 + layers for layers in accumulate(counts)), len(self.sizes)))]
