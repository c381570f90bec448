"""A plan as an adapter needs it: plain values that can cross to another interpreter as JSON."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Recipe:
    loader: str
    folder: str | None  # None for a plan made from a snapshot or a hub id
    files: list[str]
    split: list[float]
    context: int
    cache: str
    batch: int
    cache_tokens: int | None
    chunk: int
    kernels: list[str]  # the attention kernels that the split holds for
    flash_attn: bool  # whether the user asked for it
    placements: list[list[int]]  # for each of those kernels, the card of every block
    cards: list[tuple[str | None, str]]  # UUID and name, in CUDA's order
    env: dict[str, str]
    peer_fix: bool

    @property
    def used_cards(self) -> list[int]:
        return sorted({card for placement in self.placements for card in placement})

    @property
    def path(self) -> Path:
        return Path(self.folder or "path/to/model")
