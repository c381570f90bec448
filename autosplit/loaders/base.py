"""What every loader provides: costs, a placement rule, an encoding and flags."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from autosplit.errors import AutosplitError
from autosplit.hardware.machine import Capability, Card
from autosplit.loaders.rule import GreedyRule
from autosplit.profiler.checkpoint import Checkpoint
from autosplit.software import Software


class Unsupported(AutosplitError):
    """This loader cannot read this checkpoint. Another one may."""


@dataclass(frozen=True)
class Settings:
    context: int
    cache: str = "fp16"
    batch: int = 1
    cache_tokens: int | None = None  # None follows batch and context
    chunk: int = 2048
    attention: str = "sdpa"  # the kernel: flash, xformers, sdpa or unfused

    @property
    def tokens_cached(self) -> int:
        return self.cache_tokens or self.batch * self.context


@dataclass(frozen=True)
class Block:
    """The smallest piece that a loader places."""

    kind: str  # layer, attention, mlp or head
    layer: int | None
    quantized_weights: int  # parameters that a lower bitrate would shrink

    @property
    def has_cache(self) -> bool:
        return self.kind in ("layer", "attention")


class Cost(NamedTuple):
    """One card's bytes at the worst moment."""

    weights: int
    cache: int
    working: int  # fixed buffers, the forward pass and the allocator's slack

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.working


@dataclass(frozen=True)
class Kernels:
    """The attention kernels that may run. A split has to be safe with each; the report shows the first."""

    choices: tuple[str, ...]
    assumptions: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()  # what holds the loader to these choices


class Loader(ABC):
    """One loader's arithmetic for one checkpoint. The constructor raises Unsupported."""

    name: ClassVar[str]  # also its package
    title: ClassVar[str]
    checked_release: ClassVar[str]
    formats: ClassVar[tuple[str, ...]]
    caches: ClassVar[tuple[str, ...]]  # largest first
    separate_cache: ClassVar[bool] = True  # whether the cache's size can be set apart from the context
    opens_first_card: ClassVar[bool] = False  # with a CUDA context, even when the split leaves it unused
    peer_fix_flags: ClassVar[tuple[str, ...]] = ()  # the words that send copies between cards through the host
    default_chunk: ClassVar[int] = 2048

    blocks: Sequence[Block]

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint

    @property
    @abstractmethod
    def default_context(self) -> int:
        """What the loader uses when it is told nothing."""

    @abstractmethod
    def kernels(self, flash_attn: bool | None, software: Software, cards: Sequence[Card]) -> Kernels: ...

    @abstractmethod
    def context_limit(self, settings: Settings) -> int | None:
        """The longest context that the loader's code can run with these settings, whatever the memory."""

    @abstractmethod
    def cost(self, settings: Settings, start: int, stop: int, capability: Capability | None) -> Cost:
        """What a card needs for blocks[start:stop]."""

    @abstractmethod
    def estimate(self, settings: Settings, start: int, stop: int) -> int:
        """Near `cost` in constant time. It only tells the solver where to start looking."""

    @abstractmethod
    def rule(self, settings: Settings) -> GreedyRule: ...

    @abstractmethod
    def flags(self, settings: Settings, split: str) -> list[str]:
        """The words for the loader's own command line."""

    @abstractmethod
    def notes(self, settings: Settings) -> list[str]:
        """What the user has to do or know beyond the flags."""

    def cache_bytes_per_token(self, cache: str) -> int:
        return self.checkpoint.cache_bytes_per_token or 0

    def smaller_caches(self, cache: str) -> Sequence[str]:
        """Those worth suggesting, the most precise first."""
        return self.caches[self.caches.index(cache) + 1 :]

    def fragmentation_risk(self, settings: Settings) -> int:
        """What a series of prompts can strand on a card, beyond the need of one prompt that fills the context."""
        return 0
