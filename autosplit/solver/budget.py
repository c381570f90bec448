"""How much of a card a model may use."""

from __future__ import annotations

from typing import NamedTuple

from autosplit.hardware.machine import Card
from autosplit.loaders.contract.cost import Cost
from autosplit.loaders.contract.encoding import Room
from autosplit.loaders.contract.layout import Device


class CardBudget(NamedTuple):
    """A card, and the bytes on it that are not the model's to use."""

    card: Card
    overhead: int  # CUDA's own memory
    reserve: int = 0  # what the user wants left free
    host_work: int = 0  # what the host program allocates here once the model runs, such as for sampling
    margin: int = 0  # for an allocator that is not replayed
    need_when_empty: int = 0  # for a CUDA context that the process opens here even if the card gets no blocks
    earlier_models: Cost | None = None  # which were loaded before this one
    already_reserved: int = 0  # by PyTorch in the loader's process, for something else. It is not among the free bytes
    why_unusable: str = ""  # if the loader would fail with anything on this card
    is_left_out: bool = False  # it gets no blocks, because the user wants them all on another card

    @property
    def free(self) -> int:
        return 0 if self.why_unusable else self.card.free_bytes

    @property
    def beside_models(self) -> int:
        return self.host_work + self.margin

    @property
    def held(self) -> int:
        """The bytes that the earlier models keep between their passes."""
        return self.earlier_models.between_passes if self.earlier_models else 0

    @property
    def available(self) -> int:
        return self.free - self.overhead - self.reserve - self.beside_models - self.held

    @property
    def shortfall_when_empty(self) -> int:
        """If this is above zero, no split helps."""
        return max(0, self.need_when_empty - self.card.free_bytes) if self.need_when_empty else 0

    def room(self, device: Device) -> Room:
        usable = self.card.free_bytes - self.overhead - self.held
        held = self.held + self.already_reserved
        return Room(self.card.total_bytes, usable, self.available, held, device, self.already_reserved, self.overhead)

    def with_earlier_models(self, cost: Cost | None) -> Cost | None:
        if cost is not None and self.earlier_models is not None:
            return cost.together_with(self.earlier_models)
        return cost or self.earlier_models
