"""The options that `plan` and `check` share, from what users type to checked values."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Literal, TypedDict

from autosplit.common.errors import AutosplitError
from autosplit.common.progress import Progress
from autosplit.common.text import close_match, listed
from autosplit.common.units import MIB, parse_count, parse_size
from autosplit.hardware.machine import Machine
from autosplit.loaders.base import Loader, Settings
from autosplit.solver.planner import STRATEGIES, Slot

Size = str | int | float
PathLike = str | os.PathLike[str]

_SMALLEST_CHUNK, _LARGEST_CHUNK = 16, 65536
_ALL_LAYERS = 9999
_KINDS: dict[str, tuple[type, ...]] = {  # all others are text or a path
    **dict.fromkeys(["flash_attn", "vision", "tensor_parallel"], (int,)),
    **dict.fromkeys(["context", "cache", "batch", "cache_tokens", "chunk", "gpu_layers", "cpu_moe"], (str, Number)),
    **dict.fromkeys(["reserve_last", "pinned_limit", "peer_fix"], (str, Number)),
    **dict.fromkeys(["reserve", "overhead", "gpus"], (Sequence, Number, os.PathLike)),
    "assume": (str, Mapping),
}
_DRAFT_TOKENS = 4  # the default of ExLlamaV3's generator


class Options(TypedDict, total=False):
    """Keyword arguments that mirror the command's options. None is the same as leaving one out."""

    loader: str | None
    gpus: PathLike | Sequence[str] | None
    platform: str | None
    python: PathLike | None
    assume: str | Mapping[str, str] | None
    revision: str | None
    context: int | str | None
    cache: str | None
    batch: int | str | None
    cache_tokens: int | str | None
    chunk: int | str | None
    gpu_layers: int | str | None
    cpu_moe: int | str | bool | None
    flash_attn: bool | None
    reserve: Size | Sequence[Size] | None
    reserve_last: Size | None
    overhead: Size | Sequence[Size] | None
    pinned_limit: Size | None
    strategy: str | None
    draft: PathLike | None
    vision: bool | None
    tensor_parallel: bool | None
    peer_fix: bool | Literal["auto"] | None
    profile: PathLike | None
    progress: Progress | None


def check_keywords(options: Mapping[str, object]) -> None:
    for name in options.keys() - Options.__annotations__.keys():
        raise TypeError(f"Unexpected keyword argument {name!r}.{close_match(name, Options.__annotations__)}")
    for name, value in options.items():
        kinds = _KINDS.get(name, (str, os.PathLike))
        if value is not None and not (callable(value) if name == "progress" else isinstance(value, kinds)):
            raise TypeError(f"{name} does not take a {type(value).__name__}, as in {value!r:.40}.")


def refuse_tensor_parallel(options: Options) -> None:
    if options.get("tensor_parallel"):
        raise AutosplitError(
            "autosplit does not plan tensor-parallel loads. Their numbers are ratios, so a layer split would mean "
            "something else there. Turn tensor parallelism off, or let the loader share the model out by itself."
        )


def count_of(options: Mapping[str, object], name: str) -> int | None:
    value = options.get(name)
    return None if value is None else parse_count(str(value), "--" + name.replace("_", "-"))


def layers_of(options: Mapping[str, object], name: str) -> int | None:
    if (value := options.get(name)) is None:
        return None
    text = str(value).strip().lower()
    if text in ("all", "-1", "true"):
        return _ALL_LAYERS
    if text not in ("false", "none") and not re.fullmatch(r"\d{1,9}", text, re.ASCII):
        raise AutosplitError(f"--{name.replace('_', '-')} takes a number of layers, or all, not {value!r}.")
    return min(int(text), _ALL_LAYERS) if text.isdecimal() else 0


def settings_from(options: Options, loader: Loader | type[Loader], context: int) -> Settings:
    chunk = count_of(options, "chunk") or loader.default_chunk
    if chunk and not loader.default_chunk:
        raise AutosplitError(f"{loader.title} reads a prompt in one pass. Leave --chunk out.")
    if chunk and not _SMALLEST_CHUNK <= chunk <= _LARGEST_CHUNK:
        raise AutosplitError(f"--chunk takes {_SMALLEST_CHUNK} to {_LARGEST_CHUNK:,} tokens. 512 or 1024 is usual.")
    if options.get("cache_tokens") and not loader.separate_cache:
        raise AutosplitError(
            f"{loader.title} sizes its cache by --context and --batch alone. Leave --cache-tokens out."
        )
    gpu_layers, cpu_moe = (layers_of(options, name) for name in ("gpu_layers", "cpu_moe"))
    if (gpu_layers not in (None, _ALL_LAYERS) or cpu_moe) and not loader.offloads_to_host:
        raise AutosplitError(
            f"autosplit keeps all of a model on the cards for {loader.title}. Leave --gpu-layers and --cpu-moe out."
        )
    return Settings(
        context=context,
        cache=loader.cache_named(str(options.get("cache") or "fp16")),
        batch=count_of(options, "batch") or 1,
        cache_tokens=count_of(options, "cache_tokens"),
        chunk=chunk,
        vision=bool(options.get("vision")),
        draft_tokens=_DRAFT_TOKENS * bool(options.get("draft")),
        gpu_layers=None if gpu_layers == _ALL_LAYERS else gpu_layers,
        cpu_moe=cpu_moe or 0,
    )


def strategy_from(options: Options, *, cards_differ: bool = True) -> str:
    """Beside a draft, the main model goes to the fastest cards."""
    usual = "speed" if options.get("draft") and cards_differ else STRATEGIES[0]
    strategy = (options.get("strategy") or usual).strip().lower()
    if strategy not in STRATEGIES:
        raise AutosplitError(f"--strategy takes {listed(STRATEGIES, last='or')}, not {options['strategy']!r}.")
    return strategy


def peer_fix_from(options: Options) -> bool | None:
    """None for 'auto'."""
    value = options.get("peer_fix")
    if value not in (None, "auto", True, False):
        raise AutosplitError(f"peer_fix takes 'auto', True or False, not {value!r}.")
    return None if value in (None, "auto") else bool(value)


def reserve_last_from(options: Options) -> int:
    return parse_size(_size_word(options.get("reserve_last") or 0), "--reserve-last")


def pinned_limit_from(options: Options) -> int | None:
    size = options.get("pinned_limit")
    return None if size is None else parse_size(_size_word(size), "--pinned-limit")


def slots_from(options: Options, machine: Machine, usual_overheads: Sequence[int]) -> tuple[Slot, ...]:
    cards = machine.cards
    overheads = _per_card(options.get("overhead"), "--overhead", len(cards))
    reserves = _per_card(options.get("reserve"), "--reserve", len(cards)) or [0] * len(cards)
    return tuple(map(Slot, cards, overheads or usual_overheads, reserves))


def size_words(value: Size | Sequence[Size]) -> list[str]:
    """One size or several, each as text."""
    if isinstance(value, str):
        return re.split(r"\s*[,;]\s*|\s+(?=[\d.])", value.strip("[]() "))
    return [_size_word(each) for each in (value if isinstance(value, Sequence) else [value])]


def _size_word(value: Size) -> str:
    """A number means GiB, as on the command line. One too large for that is in bytes."""
    if not isinstance(value, str) and MIB <= value < float("inf"):
        return f"{round(value)}B"
    return value if isinstance(value, str) else f"{value:f}".rstrip("0").rstrip(".")


def _per_card(value: Size | Sequence[Size] | None, option: str, cards: int) -> list[int] | None:
    if value is None:
        return None
    if isinstance(value, str) and cards != 2 and (match := re.fullmatch(r"\s*(\d+),(\d+\s*[a-zA-Z]+)\s*", value)):
        raise AutosplitError(f"{option}: did you mean {match[1]}.{match[2]}? Decimals take a point.")
    sizes = [parse_size(word, option) for word in size_words(value)]
    if len(sizes) not in (1, cards):
        raise AutosplitError(f"{option} has {len(sizes)} sizes for {cards} card(s). Give one, or one for each card.")
    return sizes * (cards // len(sizes))
