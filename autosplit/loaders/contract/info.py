"""What is known of a loader without a model: enough to choose it, and to read and spell its options."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from enum import Enum
from types import MappingProxyType
from typing import NamedTuple

from autosplit.common.errors import OptionError
from autosplit.common.text import listed
from autosplit.loaders.contract.cards import OldestCard
from autosplit.loaders.contract.contexts import RoundContexts
from autosplit.loaders.contract.speed import SpeedModel
from autosplit.loaders.split_text import Given, Split, parse_split
from autosplit.profiler.model.layers import MixerKind

_CACHE_SPELLINGS = {"f16": "fp16", "16": "fp16", "half": "fp16", "float16": "fp16", "8bit": "fp8", "4bit": "q4"}
_LLAMA_CPP_SPELLING = re.compile(r"(?<=q\d)_?0\b", re.IGNORECASE)  # q8_0, where other loaders say q8


class SplitKind(Enum):
    SIZES = "GiB on each card"
    SHARES = "shares of the layers"
    LAYERS = "layers in each stage of a pipeline"
    DEVICE_MAP = "a device map, beside which the split is only the closest max_memory"


class SplitSyntax(NamedTuple):
    kind: SplitKind = SplitKind.SIZES
    flag: str = "--gpu-split"
    parse: Callable[[Given, int], Split] = parse_split  # from what the user typed, and the number of cards


class CacheTypes(NamedTuple):
    names: tuple[str, ...] = ("fp16",)  # the largest first
    parse: Callable[[str], str | None] | None = None  # for a loader with spellings of its own. None for an unknown one
    choices: str = ""  # in words, if the loader takes more than `names`
    why_only_these: str = ""  # a clause that follows the loader's name


class PeerFix(NamedTuple):
    """The loader's own way to send copies between cards through system RAM, if it has one."""

    flags: tuple[str, ...] = ()
    env: Mapping[str, str] = MappingProxyType({})


class LoaderInfo(NamedTuple):
    name: str
    title: str
    package: str
    checked_releases: tuple[str, ...]  # the first is assumed where none is installed
    formats: tuple[str, ...]  # its own first
    options: frozenset[str]  # those that it takes, of the options that not every loader takes
    round_contexts: RoundContexts
    mixers: tuple[MixerKind, ...] = (MixerKind.FULL, MixerKind.SLIDING)
    caches: CacheTypes = CacheTypes()
    split: SplitSyntax = SplitSyntax()
    default_chunk: int = 2048  # 0 where a prompt is read in one pass
    draft_tokens: int = 4  # guessed ahead in one step of speculative decoding, unless a host says otherwise
    uses_torch: bool = True  # in a process that our adapter sets up. False for a program of its own
    fills_cards: bool = False  # its cache takes all the memory that is left, so the best split has the largest cache
    is_last_choice: bool = False  # unless it is named, it gets only the models that no other loader is planned for
    opens_first_card: bool = False  # it makes a CUDA context on GPU 0 even if it puts nothing there
    oldest_card: OldestCard | None = None  # where that depends on the release, see `Loader.oldest_card`
    command: tuple[str, ...] = ()  # what goes before the model, for a loader whose split is in its environment
    peer_fix: PeerFix = PeerFix()
    speed: SpeedModel | None = None  # None for a loader with too few published runs
    smaller_format: str = ""  # a format that comes at any bitrate, in the words of a remedy
    # text-generation-webui's flags for the context and the cache type. None shows the loader's own flags instead.
    webui_flags: tuple[str, str] | None = ("--max_seq_len", "--cache_type")
    # If the web UI has an _HF variant of it, which samples through transformers: the settings that it then has.
    hf_variant: Mapping[str, int] | None = None

    def cache_named(self, text: str) -> str:
        key = re.sub(r"exllamav2|cache|[\s_-]", "", text.lower()) or "fp16"
        if (cache := _CACHE_SPELLINGS.get(key, key)) in self.caches.names:
            return cache
        if self.caches.parse and (own := self.caches.parse(text)):
            return own
        if (plain := _LLAMA_CPP_SPELLING.sub("", text)) != text:
            with suppress(OptionError):
                return self.cache_named(plain)
        choices = self.caches.choices or listed(self.caches.names, last="or")
        cause = f"autosplit plans no {text} cache for {self.title}{self.caches.why_only_these}. It plans {choices}."
        raise OptionError(cause, "Give --cache one of those.")
