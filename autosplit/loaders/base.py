"""What every loader provides: costs, a placement rule, an encoding and flags."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import ClassVar, NamedTuple

from autosplit.common.errors import AutosplitError, OptionError
from autosplit.common.text import listed
from autosplit.hardware.machine import Capability, Card, Platform
from autosplit.loaders.rule import Leftover, Rule
from autosplit.loaders.software import Software
from autosplit.loaders.split_text import Given, Split, parse_max_memory, parse_split
from autosplit.profiler.model.spec import Attention, ModelSpec

_CACHE_SPELLINGS = {"f16": "fp16", "16": "fp16", "half": "fp16", "float16": "fp16", "8bit": "fp8", "4bit": "q4"}


class Unsupported(AutosplitError):
    """This loader cannot read this checkpoint. Another one may."""


@dataclass(frozen=True)
class Target:
    """Where the loader will run."""

    software: Software = field(default_factory=Software)
    platform: Platform = "linux"
    cards: Sequence[Card] = ()


@dataclass(frozen=True)
class Settings:
    context: int
    cache: str = "fp16"
    batch: int = 1
    cache_tokens: int | None = None  # None follows batch and context
    chunk: int = 2048
    attention: str = "sdpa"  # the kernel: flash, xformers, sdpa or unfused
    vision: bool = False
    draft_tokens: int = 0  # guessed ahead in one step, by a draft model or otherwise
    sequences: int = 0  # that may share the cache at once, if not `batch`
    state_slots: int = 0  # sequences that rings and recurrent layers have room for, if not `batch`
    cache_copies: int = 1  # 2 where a negative prompt has a cache of its own
    loads_first: bool = False  # the main model, before its draft and its vision tower
    gpu_layers: int | None = None  # the last so many blocks; None for all
    cpu_moe: int = 0  # the first so many layers keep their experts on the host
    bfloat16: bool = False  # a host runs the model in it, whatever the config says
    whole_windows: bool = False  # sliding layers keep the whole context
    shifts: bool = False  # cached keys get moved to other positions
    closely: bool = False  # costs are worked out in full, where that is too slow for a search
    hastily: bool = False  # costs leave out a slow part that seldom decides, so they may be too low

    @property
    def tokens_cached(self) -> int:
        return self.cache_tokens or self.batch * self.context


Offload = Sequence[Settings]  # one way of using the host, from the least of it to the most


@dataclass(frozen=True)
class Block:
    """The smallest piece that a loader places."""

    kind: str  # layer, attention, mlp, embed, head or embed+head
    layer: int | None
    quantized_weights: int  # parameters that a lower bitrate would shrink
    modules: tuple[str, ...] = ()  # its keys in a device map

    @property
    def has_cache(self) -> bool:
        return self.kind in ("layer", "attention")


class Cost(NamedTuple):
    """One card's bytes at the worst moment."""

    weights: int
    cache: int
    working: int  # fixed buffers, the forward pass and the allocator's slack
    passing: int = 0  # the part of `working` that another model can use between this one's passes

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.working

    def with_leftover(self, leftover: Leftover) -> Cost:
        size, growth = leftover
        return self._replace(working=self.working + growth, passing=self.passing + growth - size)


@dataclass(frozen=True)
class Kernels:
    """The attention kernels that may run. A split has to be safe with each; the report shows the first."""

    choices: tuple[str, ...]
    assumptions: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()  # what holds the loader to these choices


class Loader(ABC):
    """One loader's arithmetic for one checkpoint. The constructor raises Unsupported."""

    name: ClassVar[str]
    package: ClassVar[str]
    title: ClassVar[str]
    checked_releases: ClassVar[tuple[str, ...]]  # the first is assumed where none is found
    schemes: ClassVar[tuple[Attention, ...]] = (Attention.FULL, Attention.SLIDING)
    caches: ClassVar[tuple[str, ...]]  # largest first
    takes_map: ClassVar[bool] = False  # a plan is then a device map, and its split only comes close
    takes_shares: ClassVar[bool] = False  # of the layers, and not sizes
    places_by_trial: ClassVar[bool] = False  # a split then has several possible outcomes
    takes_draft: ClassVar[bool] = False
    takes_vision: ClassVar[bool] = False
    context_step: ClassVar[int] = 1
    separate_cache: ClassVar[bool] = True  # whether the cache's size can be set apart from the context
    opens_first_card: ClassVar[bool] = False  # with a CUDA context, even when the split leaves it unused
    opens_every_card: ClassVar[bool] = False
    offloads_to_host: ClassVar[bool] = False
    uses_torch: ClassVar[bool] = True  # or else it is a program of its own, with no peer fix
    peer_fix_flags: ClassVar[tuple[str, ...]] = ()  # the words that send copies between cards through the host
    peer_fix_env: ClassVar[Mapping[str, str]] = MappingProxyType({})
    default_chunk: ClassVar[int] = 2048  # 0 where a prompt is read in one pass
    smaller_format: ClassVar[str] = ""  # that comes at any bitrate, in words for a remedy
    split_flag: ClassVar[str] = "--gpu-split"
    # In text-generation-webui, for the report's first line. None puts the loader's own flags there.
    host_options: ClassVar[tuple[str, str] | None] = ("--max_seq_len", "--cache_type")

    blocks: Sequence[Block]
    expandable = False  # whether the costs are for PyTorch's expandable segments

    def __init__(self, checkpoint: ModelSpec, target: Target | None = None) -> None:
        self.checkpoint, self.target = checkpoint, target or Target()

    @classmethod
    def cache_named(cls, text: str) -> str:
        key = re.sub(r"exllamav2|cache|[\s_-]", "", text.lower()) or "fp16"
        if (cache := _CACHE_SPELLINGS.get(key, key)) not in cls.caches:
            raise cls.no_such_cache(text)
        return cache

    @classmethod
    def no_such_cache(cls, text: str, choices: str = "", why: str = "") -> OptionError:
        choices = choices or listed(cls.caches, last="or")
        cause = f"autosplit plans no {text} cache for {cls.title}{why}. It plans {choices}."
        return OptionError(cause, "Give --cache one of those.")

    @classmethod
    def parse_split(cls, given: Given, cards: int) -> Split:
        return (parse_max_memory if cls.takes_map else parse_split)(given, cards)

    @property
    def version(self) -> tuple[int, ...]:
        return self.target.software.version(self.package) or tuple(map(int, self.checked_releases[0].split(".")))

    def check_settings(self, settings: Settings) -> None:  # noqa: B027 - most loaders take any
        """Raises for those that this model cannot have."""

    def host_bytes(self, settings: Settings) -> int:
        return 2 * self.checkpoint.embedding.inputs * self.checkpoint.embedding.outputs

    def host_blocks(self, settings: Settings) -> int:
        """The first so many stay on the host. In a placement they belong to the first card."""
        return 0

    def on_host(self, settings: Settings) -> str:
        """What these settings leave there, in words, or nothing."""
        return ""

    def offloads(self, settings: Settings) -> Iterator[Offload]:
        """The ways of leaving more on the host, the quickest first."""
        return iter(())

    def pinned_bytes(self, settings: Settings) -> int:
        """Of host memory."""
        return 0

    def as_run(self, settings: Settings) -> Settings:
        """With the roundings that the loader needs."""
        return settings

    def environment(self) -> dict[str, str]:
        """Variables that the costs depend on."""
        return {}

    def adapter_options(self, settings: Settings) -> dict[str, str | int]:
        """What else the adapter must set for the costs to hold."""
        return {}

    @property
    @abstractmethod
    def default_context(self) -> int:
        """What the loader uses when it is told nothing."""

    @abstractmethod
    def kernels(self, flash_attn: bool | None) -> Kernels: ...

    @abstractmethod
    def context_limit(self, settings: Settings) -> int | None:
        """The longest context that the loader's code can run with these settings, whatever the memory."""

    @abstractmethod
    def cost(self, settings: Settings, start: int, stop: int, capability: Capability | None, total: int = 0) -> Cost:
        """What a card needs for blocks[start:stop]. Only loaders that take a map are told its `total` size."""

    def cost_on_first_card(self, settings: Settings, start: int, stop: int, capability: Capability | None) -> Cost:
        """For a loader that offloads, where that card also does the host's work, even with no blocks of its own."""
        return self.cost(settings, start, stop, capability)

    @abstractmethod
    def estimate(self, settings: Settings, start: int, stop: int) -> int:
        """Near `cost` in constant time. It only tells the solver where to start looking."""

    def can_cost_closely(self, settings: Settings) -> bool:
        """Whether `closely` may lower a cost."""
        return False

    def can_cost_hastily(self) -> bool:
        """Whether `hastily` saves time."""
        return False

    def with_expandable_segments(self) -> Loader | None:
        """The same, counting on them. None unless that is open to the user, and may need less."""
        return None

    def floor(self, settings: Settings, start: int, stop: int) -> int:
        """What the run needs in any case, on one card or several. It spares the solver a slow and hopeless `cost`."""
        return 0

    @abstractmethod
    def rule(self, settings: Settings) -> Rule: ...

    @abstractmethod
    def flags(self, settings: Settings, split: str) -> list[str]:
        """The words for the loader's own command line."""

    @abstractmethod
    def notes(self, settings: Settings) -> list[str]:
        """What the user has to do or know beyond the flags."""

    def refusal(self, short: str) -> str:
        """What happens with a split whose numbers are too small."""
        return f"{self.title} would refuse this split: the numbers are {short} too small for the weights."

    def cache_bytes_per_token(self, cache: str) -> int:
        return self.checkpoint.cache_bytes_per_token or 0

    def smaller_caches(self, settings: Settings) -> Sequence[str]:
        """Those worth suggesting, the most precise first."""
        return self.caches[self.caches.index(settings.cache) + 1 :]

    def fragmentation_risk(self, settings: Settings) -> int:
        """What a series of prompts can strand on a card, beyond the need of one prompt that fills the context."""
        return 0
