"""What GPTQModel makes of a `max_memory`: it ignores the numbers, and deals the layers to the cards in turn."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate

from autosplit.loaders.contract.encoding import Landing, Room
from autosplit.loaders.contract.layout import Placement
from autosplit.loaders.hf.encoding import MaxMemory


class RoundRobin(MaxMemory):
    def __init__(self, sizes: Sequence[int], layers: int) -> None:
        super().__init__(sizes, spare=0)
        self._layers = layers

    def decode(self, numbers: Sequence[float], rooms: Sequence[Room]) -> list[Landing]:
        """We give each card as many consecutive layers, which cost the same. The embeddings are block 0."""
        counts = (len(range(card, self._layers, len(numbers))) for card in range(len(numbers) - 1))
        return [Landing((*(1 + layers for layers in accumulate(counts)), len(self._sizes)))]

    def other_readings(
        self, numbers: Sequence[float], placement: Placement, *, planned: bool, fits: bool
    ) -> Iterator[tuple[str, Landing]]:
        (dealt,) = self.decode(numbers, ())
        if not planned or dealt.placement != placement:
            yield "GPTQModel ignores max_memory. Without a device map it deals out in turn", dealt
