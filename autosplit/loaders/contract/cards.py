"""Which cards a loader supports."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from autosplit.hardware.generations import AMPERE, USUAL_CAPABILITY
from autosplit.hardware.machine import Capability, Card


class OldestCard(NamedTuple):
    """A loader does not run beside an older card than this. A card of unknown capability is always allowed."""

    capability: Capability
    reason: str  # a clause that calls the loader "it"

    def too_old(self, cards: Sequence[Card]) -> list[int]:
        return [index for index, card in enumerate(cards) if card.capability and card.capability < self.capability]


# CUDA has __hfma2 and the other half2 intrinsics from this capability on. In desktop cards that means Pascal.
FP16_KERNELS = OldestCard((5, 3), "its kernels compute in FP16")


def sdpa_capability(cards: Sequence[Card]) -> Capability:
    """PyTorch chooses an attention kernel for the current device, and not for the one that holds the tensors.

    That is GPU 0 for every layer, unless the loader switches devices (getCurrentDeviceProperties in sdp_utils.cpp).
    """
    return (cards[0].capability if cards else None) or USUAL_CAPABILITY


def why_sdpa_fails(cards: Sequence[Card], index: int) -> str:
    """For a pass in which GPU 0 would get a kernel that needs Ampere. Empty if this card can run its choice."""
    capability = cards[index].capability
    if capability is None or not capability < AMPERE <= sdpa_capability(cards):
        return ""
    return (
        "PyTorch picks its attention kernel for GPU 0, and this older card cannot run that one. "
        "To use both, put the older card first in CUDA_VISIBLE_DEVICES or --gpus"
    )
