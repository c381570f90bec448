"""`Loader`: one loader's knowledge of one model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields, replace
from types import MappingProxyType
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from autosplit.common.errors import Unsupported
from autosplit.loaders.contract.cards import OldestCard
from autosplit.loaders.contract.cost import Component, CostModel
from autosplit.loaders.contract.encoding import Encoding, Room
from autosplit.loaders.contract.info import LoaderInfo
from autosplit.loaders.contract.layout import Block, CardOrder, Device, Layout, Placement
from autosplit.loaders.contract.settings import Settings, Target
from autosplit.loaders.contract.sharing import Sharing
from autosplit.loaders.contract.speed import Reads
from autosplit.loaders.contract.versions import Version
from autosplit.loaders.software import version_of
from autosplit.profiler.model.spec import ModelSpec
from autosplit.profiler.model.vision import vision_tower_of
from autosplit.profiler.sources.headers import Headers

OwnSettings = TypeVar("OwnSettings", bound=Settings)
_SMALLER_CHUNKS = (1024, 512, 256)


class CannotPlan(Unsupported):
    """The loader may well load the model, but we have no figures for it. The message is whole, with the fix."""


class Variant(NamedTuple):
    settings: Settings
    description: str


class Variants(NamedTuple):
    """Other settings that need less memory. The remedies try them."""

    chunks: Sequence[Settings] = ()  # the largest first
    caches: Sequence[Settings] = ()  # the most precise first
    kernels: Sequence[Variant] = ()  # where it is not known which one runs, and the plan has to hold for each
    limits: Sequence[Variant] = ()  # on speed or on the number of requests, the mildest first
    environments: Sequence[Variant] = ()  # which the user sets up with a variable, and not with an option
    offloads: Sequence[Sequence[Settings]] = ()  # each way of using system RAM, from the least of it to the most


class MovedPart(NamedTuple):
    """Settings that move a part of one block between a card and system RAM."""

    nbytes: int
    settings: Settings


class Launch(NamedTuple):
    """What the loader has to be given for the costs to hold."""

    settings: Settings  # with the loader's own roundings
    flags: Sequence[str]  # for its command line
    kernel_flags: Sequence[str] = ()  # those that hold it to the planned attention kernels
    env: Mapping[str, str] = MappingProxyType({})
    adapter_options: Mapping[str, str | int] = MappingProxyType({})
    keywords: Mapping[str, Any] = MappingProxyType({})  # the flags as keyword arguments, if it takes those too
    pinned_bytes: int = 0  # of page-locked system RAM that it allocates
    flags_for_main: Sequence[str] = ()  # a companion's, which the main model's command needs to load it


class Notes(NamedTuple):
    """What the user should know of a plan."""

    assumptions: Sequence[str] = ()
    warnings: Sequence[str] = ()
    needs_expandable_segments: bool = False  # the costs count on them
    assumes_default_allocator: bool = False  # the costs ignore the user's settings for PyTorch's allocator
    chat_fragmentation: int = 0  # bytes that a series of prompts can strand on a card, beyond what one prompt needs


class Loader(ABC, Generic[OwnSettings]):
    """The constructor raises Unsupported for a model that cannot be planned. Its only I/O is asking its program."""

    info: ClassVar[LoaderInfo]
    settings_type: type[OwnSettings]
    blocks: Sequence[Block]
    default_context: int  # what the loader uses when it is told nothing
    basis = "calculated"  # or "asked", where the costs come from the loader's own program
    can_ask = False  # whether `confirm` has a program to ask
    can_reexamine = False  # whether `reexamine` does anything
    lasting_bytes = 0  # what it may allocate on a card outside PyTorch, and keep for as long as the process lives
    pages_from_disk = True  # weights that system RAM has no room for are read from their file. If not, the load fails

    def __init__(self, model: ModelSpec, target: Target) -> None:
        self.model, self.target = model, target

    @property
    def name(self) -> str:
        """Of what it loads."""
        return self.model.name

    @property
    def version(self) -> Version:
        return self.target.software.version(self.info.package) or version_of(self.info.checked_releases[0])

    @property
    def oldest_card(self) -> OldestCard | None:
        """For this release and this model. A machine with an older card is refused."""
        return self.info.oldest_card

    def why_unusable(self, card: int, settings: OwnSettings) -> str:
        """Why this card must stay empty, although the loader runs beside it. Empty if it may be used."""
        return ""

    def extra_overhead(self, card: int, settings: OwnSettings) -> Mapping[str, int]:
        """Named margins for what it takes outside PyTorch, beyond a CUDA context. A measurement replaces them."""
        return {}

    def card_orders(self, settings: OwnSettings) -> Sequence[CardOrder]:
        """The orders in which it could be given the cards, the preferred first."""
        return [tuple(range(len(self.target.cards)))]

    def settings(self, asked: Settings, from_host: Mapping[str, Any]) -> OwnSettings:
        """`from_host` are settings that have no option. A host may send some that are for other loaders."""
        own = {field.name for field in fields(self.settings_type)}
        return self.settings_type(**vars(asked) | {name: value for name, value in from_host.items() if name in own})

    def check(self, settings: OwnSettings) -> None:
        """Raises for settings that this model cannot have."""

    @abstractmethod
    def cost_models(self, settings: OwnSettings) -> Sequence[CostModel]:
        """One for each attention kernel that may run. A split has to be safe with each, and reports show the first."""

    def confirm(self, cases: Sequence[tuple[OwnSettings, Placement]]) -> bool:
        """Puts a plan, and then those that it mentions, to the loader's own program. True if the costs have changed."""
        return False

    def reexamine(self, settings: OwnSettings, placement: Placement) -> bool:
        """Costs a finished plan more closely than a search can afford to. True if the costs have changed."""
        return False

    def companion_file(self, role: str) -> str | None:
        """Where to read a part of the model that a switch asks for, or None if it lies among the model's weights."""
        return None

    def companion(self, role: str, headers: Headers) -> AnyLoader | None:
        """The loader of a companion in files of its own, or None if that loads as a main model does."""
        return None

    def companion_notes(self, role: str, companion: AnyLoader, settings: OwnSettings, *, hosted: bool) -> Notes:
        if role == "vision":
            side = vision_tower_of(self.model).side
            return Notes([f"The vision tower reads one picture at a time, of up to {side} x {side} pixels."])
        if hosted or role != "draft":
            return Notes()
        return Notes(
            ["The draft model loads first, with the main model's context and cache type."],
            [
                "The draft needs its own split and loads first, as in TabbyAPI, autosplit.load and --print python. "
                "The loader's scripts have no flag for that, and the web UI needs `autosplit run`."
            ],
        )

    def own_components(self, settings: OwnSettings) -> Sequence[str]:
        """The roles of the components that these settings bring with them, beside those that options name."""
        return ()

    def component(self, role: str, settings: OwnSettings) -> Component:
        raise Unsupported(f"autosplit does not plan --{role} for it")

    @abstractmethod
    def encoding(self, settings: OwnSettings, components: Sequence[Component] = ()) -> Encoding: ...

    def sharing(self, settings: OwnSettings, components: Sequence[Component] = ()) -> Sharing:
        """For `settings.tensor_parallel`, in place of the cost models' figures for cards and of the encoding.

        Raises Unsupported, with a reason that calls the loader "it", where it has no such mode or we have no figures.
        """
        raise Unsupported("autosplit does not plan its tensor parallelism")

    def leanest(self, settings: OwnSettings) -> OwnSettings:
        """The same without what is only for speed. A plan falls back on it by itself, so it decides what fits."""
        return settings

    def offloads(self, settings: OwnSettings, free: Collection[str]) -> Sequence[OwnSettings]:
        """The settings with more and more in system RAM, by way of the options that are `free` to change."""
        return ()

    def offload_starts(self, settings: OwnSettings, free: Collection[str]) -> Sequence[OwnSettings]:
        """Other settings from which `offloads` may end with less in system RAM."""
        return ()

    def parts_in_ram(self, settings: OwnSettings, block: int) -> Sequence[MovedPart]:
        """The ways to leave only a part of this block there."""
        return ()

    def parts_from_ram(self, settings: OwnSettings, card: int) -> Sequence[MovedPart]:
        """The ways to bring a small part of what `offloads` left there to this card, the largest first."""
        return ()

    def in_ram(self, settings: OwnSettings) -> str:
        """What the settings leave in system RAM, in words."""
        return ""

    def reads(self, settings: OwnSettings, layout: Layout, depth: int) -> Mapping[Device, Reads]:
        """For one token after `depth` others. Empty where the runs behind `info.speed` say nothing of the case."""
        return {}

    def variants(self, settings: OwnSettings) -> Variants:
        names = self.info.caches.names
        smaller_caches = names[names.index(settings.cache) + 1 :] if settings.cache in names else ()
        return Variants(
            chunks=[replace(settings, chunk=chunk) for chunk in _SMALLER_CHUNKS if chunk < settings.chunk],
            caches=[replace(settings, cache=cache) for cache in smaller_caches],
        )

    @abstractmethod
    def launch(self, settings: OwnSettings, split: str) -> Launch: ...

    def card_flags(self, settings: OwnSettings, used: Collection[int]) -> Sequence[str]:
        """The flags that give it its cards, which go first. `used` are those with a part of any member."""
        return ()

    def launch_within(self, settings: OwnSettings, split: str, rooms: Sequence[Room]) -> Launch:
        """The launch where memory has to stay free. It differs for a loader that `fills_cards`."""
        return self.launch(settings, split)

    @abstractmethod
    def notes(self, settings: OwnSettings, *, hosted: bool) -> Notes:
        """A `hosted` load is handed its settings, so its notes leave out how to make them."""


AnyLoader = Loader[Any]
