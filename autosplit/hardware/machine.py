"""Cards as the loader will see them, and what CUDA takes from each."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from autosplit.common.units import MIB

Platform = Literal["linux", "windows", "wsl2"]
Capability = tuple[int, int]
MOST_CARDS = 64

# The sources of these figures are in docs/hardware.md.
CUDA_CONTEXT = 512 * MIB  # Linux reports on otherwise empty cards run from 152 to 472 MiB
# A context keeps a stack for every thread that the card can run at once, so it is larger on a larger chip.
CONTEXT_PER_THREAD = 2048  # an H200's bare context of 518 MiB, over its 270,336 threads
THREADS_COVERED = 125_952  # by CUDA_CONTEXT: an RTX 3090's
_THREADS_PER_CORE = {(6, 0): 32, (6, 1): 16, (7, 0): 32, (7, 5): 16, (8, 0): 32, (8, 6): 12, (8, 9): 12, (12, 0): 12}
LEAST_CUDA_CONTEXT = 152 * MIB
NEWER_DRIVER = 184 * MIB  # drivers hide from 317 to 501 MiB of a card; the catalogue subtracts the least
WINDOWS_BUDGET = 1615 * MIB  # the most that CUDA reported as not free on an empty Windows card
WSL2_LOSS = 512 * MIB  # usable memory under WSL2, against Linux


@dataclass(frozen=True)
class Process:
    pid: int
    name: str
    used_bytes: int | None  # Windows does not say


class Holding(NamedTuple):
    """A card, as a process with a CUDA context on it sees it."""

    free: int
    reserved: int  # by its PyTorch
    releasable: int = 0  # the part of that which goes before the load


@dataclass(frozen=True)
class Card:
    name: str
    total_bytes: int
    free_bytes: int
    uuid: str | None = None  # None for a card that was described rather than read
    capability: Capability | None = None
    bandwidth: int | None = None  # GB/s, which decides the speed of generation
    used_bytes: int = 0  # by other programs
    processes: tuple[Process, ...] = ()
    smi_index: int | None = None
    cores: int | None = None  # CUDA cores

    @property
    def context_bytes(self) -> int:
        """The allowance for a CUDA context with a loader's kernels in it."""
        threads = (self.cores or 0) * _THREADS_PER_CORE.get(self.capability or (8, 6), 16)
        return CUDA_CONTEXT + max(0, threads - THREADS_COVERED) * CONTEXT_PER_THREAD // MIB * MIB

    def without_context(self, pid: int, holding: Holding, overhead: int) -> Card:
        """As it was before that process opened its context. No more than `overhead` is given back."""
        own = sum(process.used_bytes or 0 for process in self.processes if process.pid == pid)
        free = min(self.free_bytes, holding.free)
        unseen = self.free_bytes - free  # by NVML, which can lag behind CUDA's own reading
        # Windows, WSL2 and containers do not tell what one process holds.
        context = max(own - holding.reserved, 0) if own else max(unseen - holding.reserved, LEAST_CUDA_CONTEXT)
        return replace(
            self,
            free_bytes=free + min(context, overhead) + holding.releasable,
            used_bytes=max(0, self.used_bytes + unseen - context - holding.reserved),
            processes=tuple(process for process in self.processes if process.pid != pid),
        )


@dataclass(frozen=True)
class Machine:
    cards: tuple[Card, ...]  # in CUDA's order
    platform: Platform
    driver: str | None = None
    live: bool = False  # read from this machine just now
    warnings: tuple[str, ...] = ()
    ram_bytes: int | None = None  # available, as a machine file gives it

    @property
    def cards_differ(self) -> bool:
        return len({(card.name, card.total_bytes) for card in self.cards}) > 1

    def default_overhead(self, card: Card) -> int:
        """What a process loses on `card`, beyond what is already missing from its free memory."""
        overhead = card.context_bytes + (0 if card.uuid else NEWER_DRIVER)
        if self.platform == "wsl2":
            overhead += WSL2_LOSS
        if self.platform != "linux":
            overhead = max(overhead, WINDOWS_BUDGET - (card.total_bytes - card.free_bytes))
        return overhead
