"""What llama.cpp calls each card of a plan."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from autosplit.common.errors import Unsupported
from autosplit.common.text import listed
from autosplit.hardware.machine import CUDA, Card

VULKAN = "Vulkan"
MOST_DEVICES = 15  # GGML_SCHED_MAX_BACKENDS, less the CPU


class Devices:
    def __init__(self, cards: Sequence[Card]) -> None:
        self._cards = cards
        self.names: list[str] = []  # for -dev
        self.buffers: list[str] = []  # for -ot
        self.backends = _local_backends(cards)
        counts = Counter[str]()
        for card, backend in zip(cards, self.backends, strict=False):
            self.names.append(card.device or f"{backend}{counts[backend]}")
            counts[backend] += 1
        self.buffers += self.names
        # Remote devices are numbered across the servers, and their buffers within each.
        for number, card in enumerate(card for card in cards if card.server):
            self.names.append(f"RPC{number}")
            self.buffers.append(f"RPC{counts[str(card.server)]}[{card.server}]")
            counts[str(card.server)] += 1
        remote_backends = [card.backend or VULKAN for card in cards if card.server]
        self.on_vulkan = {card for card, each in enumerate([*self.backends, *remote_backends]) if each == VULKAN}
        self.remote = {index for index, card in enumerate(cards) if card.server}
        self.are_usual = all(card.is_local_cuda for card in cards)  # so llama.cpp takes just these by itself
        if not self.are_usual and len(cards) > MOST_DEVICES:
            raise Unsupported(f"it takes at most {MOST_DEVICES} cards, and there are {len(cards)}")

    def flags(self, used: Collection[int]) -> list[str]:
        """They come before all others, since llama.cpp reads its flags in order and knows no RPC device until --rpc.

        Servers after the last that is `used` are left out, so that they need not be up. Their shares in -ts are zeros
        at its end, which llama.cpp ignores.
        """
        if self.are_usual:
            return []
        servers = list(dict.fromkeys(card.server for card in self._cards[: max(used, default=0) + 1] if card.server))
        names = [name for name, card in zip(self.names, self._cards, strict=True) if card.server in (None, *servers)]
        return [*(["--rpc", ",".join(servers)] if servers else []), "-dev", ",".join(names)]

    def assumptions(self) -> Iterator[str]:
        if any(card.backend is None and not card.server for card in self._cards):
            yield (
                f"The cards are {listed(self.names[: len(self.backends)])}, as in a Vulkan build with no other device. "
                "For another build, add ROCm or SYCL to a card's name, or give --llama-cpp."
            )
        if remote := [index for index, card in enumerate(self._cards) if card.server and card.backend != CUDA]:
            yield f"The working memory on GPU {listed(remote)} is CUDA's figure, since autosplit cannot ask that build."


def _local_backends(cards: Sequence[Card]) -> list[str]:
    """A Vulkan build has NVIDIA's cards as Vulkan devices too."""
    local = [card for card in cards if not card.server]
    if any(card.backend in (None, VULKAN) and not card.device for card in local):
        return [VULKAN if card.backend in (None, CUDA) else str(card.backend) for card in local]
    return [card.backend or VULKAN for card in local]
