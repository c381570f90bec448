"""What the host keeps in PyTorch beside its model, such as an embedding model. An unload does not free that."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from autosplit.adapters import cuda
from autosplit.memory.allocator import PAGE, SMALL_SEGMENT

_PAGE_BYTES = {"small": SMALL_SEGMENT, "large": PAGE}  # of an expandable segment, by its pool


class _Block(NamedTuple):
    address: int
    size: int


class Residents:
    def __init__(self) -> None:
        self._blocks: set[_Block] = set()
        self._allocated: dict[int, int] = {}  # bytes by card, for cudaMallocAsync, which does not list its blocks

    def take_stock(self) -> None:
        """Call this when no model is loaded: all that is still allocated is a resident."""
        self._blocks, self._allocated = _live_blocks(), _allocated()

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Wrap the loading or unloading of a resident."""
        own, before, model_blocks = self._allocated, _allocated(), _live_blocks() - self._blocks
        try:
            yield
        finally:
            self._blocks = _live_blocks() - model_blocks
            self._allocated = {
                card: max(0, own.get(card, 0) + size - before.get(card, 0)) for card, size in _allocated().items()
            }

    def reserved_on(self, card: int) -> int:
        """The bytes that PyTorch will not return: each segment or page that a resident shares with the model stays."""
        if not _lists_blocks():
            return self._allocated.get(card, 0)
        return sum(self._kept_of(each) for each in cuda.torch().cuda.memory_snapshot() if each["device"] == card)

    def _kept_of(self, segment: dict[str, Any]) -> int:
        unit: int = _PAGE_BYTES[segment["segment_type"]] if segment.get("is_expandable") else segment["total_size"]
        kept: set[int] = set()
        for block in self._blocks.intersection(_live_blocks_in(segment)):
            offset = block.address - segment["address"]
            kept.update(range(offset // unit, (offset + block.size - 1) // unit + 1))
        return len(kept) * unit


def _lists_blocks() -> bool:
    if not cuda.has_started():
        return False
    backend = getattr(cuda.torch().cuda, "get_allocator_backend", None)  # from torch 2.0
    return backend is None or backend() == "native"


def _allocated() -> dict[int, int]:
    return {card: cuda.torch().cuda.memory_allocated(card) for card in cuda.open_cards()}


def _live_blocks() -> set[_Block]:
    segments = cuda.torch().cuda.memory_snapshot() if _lists_blocks() else []
    return {block for segment in segments for block in _live_blocks_in(segment)}


def _live_blocks_in(segment: dict[str, Any]) -> Iterator[_Block]:
    address = segment["address"]
    for block in segment["blocks"]:
        if block["state"] == "active_allocated":
            yield _Block(address, block["size"])
        address += block["size"]
