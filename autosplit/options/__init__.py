"""The options that the commands and the library share: from what users give to checked values, and back to flags."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from autosplit.common.errors import AutosplitError, Unsupported, UnsupportedOption
from autosplit.common.split_words import AUTO
from autosplit.common.text import close_match
from autosplit.loaders.contract.info import LoaderInfo
from autosplit.loaders.contract.settings import Settings
from autosplit.options.table import OPTIONS, Options, PathLike, flag_of
from autosplit.options.values import size_for_each_card

__all__ = [
    "LAYER_SPLIT_INSTEAD",
    "OFFLOADS",
    "OPTIONS",
    "SETTINGS",
    "SWITCHES",
    "Options",
    "PathLike",
    "changed_flags",
    "check_keywords",
    "check_values",
    "companions_in",
    "flag_of",
    "flags_of",
    "free_offloads",
    "keywords_of",
    "programs_in",
    "settings_from",
    "sizes_of",
    "value_of",
    "with_keywords",
]

_SMALLEST_CHUNK, _LARGEST_CHUNK = 16, 65536
LAYER_SPLIT_INSTEAD = "Leave --tensor-parallel out, for a split by layers."
OFFLOADS = ("gpu_layers", "cpu_moe")  # as `auto`, the first includes the second
SETTINGS = [field.name for field in fields(Settings) if field.name in OPTIONS]  # the options that are settings
SWITCHES = {  # each flag's option, and the value that it gives. A spelling is --on, or --on/--off
    flag: (name, position == 0)
    for name, option in OPTIONS.items()
    for spelling in option.spellings
    for position, flag in enumerate(spelling.split("/"))
}


def check_keywords(options: Mapping[str, object]) -> None:
    for name, value in options.items():
        if name not in Options.__annotations__:
            raise TypeError(f"Unexpected keyword argument {name!r}.{close_match(name, Options.__annotations__)}")
        is_accepted = isinstance(value, OPTIONS[name].kind.accepts) if name in OPTIONS else callable(value)
        if value is not None and not is_accepted:
            raise TypeError(f"{name} does not take a {type(value).__name__}, as in {value!r:.40}.")


def check_values(options: Mapping[str, object]) -> None:
    """Called before a model is read, so that a mistake in an option does not have to wait for the hub."""
    for name in OPTIONS:
        value_of(options, name)


def value_of(options: Mapping[str, object], name: str) -> Any:
    """The checked value, or None if the option was not given."""
    value, parse = options.get(name), OPTIONS[name].kind.parse
    return parse(value, flag_of(name)) if parse and value is not None else value


def sizes_of(options: Mapping[str, Any], name: str, cards: int) -> list[int] | None:
    """For an option that takes a size for each card."""
    return None if options.get(name) is None else size_for_each_card(options[name], flag_of(name), cards)


def settings_from(options: Options, loader: LoaderInfo, context: int) -> Settings:
    """Raises for those that this loader does not take."""
    given = {name: value for name in SETTINGS if (value := value_of(options, name)) is not None}
    if "chunk" in given and "chunk" not in loader.options:
        raise AutosplitError(f"{loader.title} reads a prompt in one pass. Leave --chunk out.")
    if "chunk" in given and not _SMALLEST_CHUNK <= given["chunk"] <= _LARGEST_CHUNK:
        raise AutosplitError(f"--chunk takes {_SMALLEST_CHUNK} to {_LARGEST_CHUNK:,} tokens. 512 or 1024 is usual.")
    if "cache_tokens" in given and "cache_tokens" not in loader.options:
        how = "the memory that is left" if loader.fills_cards else "--context and --batch alone"
        raise AutosplitError(f"{loader.title} sizes its cache by {how}. Leave --cache-tokens out.")
    if ("gpu_layers" in given and "gpu_layers" not in loader.options) or (
        given.get("cpu_moe") and "cpu_moe" not in loader.options
    ):
        if "cpu_moe" in loader.options:
            raise AutosplitError(
                f"{loader.title} can keep only experts in system RAM. Use --cpu-moe, not --gpu-layers."
            )
        raise Unsupported(
            f"autosplit keeps all of a model on the cards for {loader.title}. Leave --gpu-layers and --cpu-moe out."
        )
    for name in ("override_tensor", "mtp", "mmproj", "max_num_seqs", "enforce_eager"):
        if options.get(name) and name not in loader.options:
            raise Unsupported(f"autosplit does not plan {flag_of(name)} for {loader.title}. Leave it out.")
    if given.get("tensor_parallel"):
        _check_tensor_parallelism(options, loader)
    given = {name: value for name, value in given.items() if name not in OFFLOADS or value != AUTO}
    given.setdefault("chunk", loader.default_chunk)
    given |= {"context": context, "cache": loader.cache_named(str(given.get("cache") or "fp16"))}
    given["vision"] = "vision" in companions_in(options)
    return Settings(**given, draft_tokens=loader.draft_tokens if options.get("draft") or options.get("mtp") else 0)


def _check_tensor_parallelism(options: Options, loader: LoaderInfo) -> None:
    if "tensor_parallel" not in loader.options:
        raise UnsupportedOption(f"autosplit does not plan tensor parallelism for {loader.title}.", LAYER_SPLIT_INSTEAD)
    if free_offloads(options):
        raise UnsupportedOption("autosplit chooses no offload under tensor parallelism.", LAYER_SPLIT_INSTEAD)
    if options.get("only_gpu") is not None:
        raise AutosplitError("Tensor parallelism needs two or more cards. Leave --only-gpu or --tensor-parallel out.")
    if value_of(options, "reserve_last"):
        raise AutosplitError("Under tensor parallelism no card is the last. Give --reserve instead of --reserve-last.")


def companions_in(options: Mapping[str, object]) -> dict[str, str]:
    """By role, the option that asks for each. One that names a file comes after the switch, and so outranks it."""
    return {option.role: name for name, option in OPTIONS.items() if option.role and options.get(name)}


def programs_in(options: Mapping[str, Any]) -> dict[str, str]:
    """The paths of loaders' own programs, by the option that gives each."""
    return {name: os.fspath(options[name]) for name, row in OPTIONS.items() if row.is_program and options.get(name)}


def free_offloads(options: Mapping[str, object]) -> frozenset[str]:
    """Those that are `auto`. As in llama.cpp, --gpu-layers auto moves experts first, unless --cpu-moe is given."""
    free = {name for name in OFFLOADS if value_of(options, name) == AUTO}
    return frozenset(free | {"cpu_moe"} if free and options.get("cpu_moe") is None else free)


def changed_flags(before: Settings, after: Settings) -> list[str]:
    """The flags that turn one into the other."""
    return flags_of({name: getattr(after, name) for name in SETTINGS if getattr(after, name) != getattr(before, name)})


def flags_of(options: Mapping[str, Any]) -> list[str]:
    """The flags that give these options."""
    words = []
    for name, value in options.items():
        if OPTIONS[name].kind.metavar:
            for each in value if isinstance(value, list) else [value]:
                words += [flag_of(name), str(each)]
        else:
            words.append(next(flag for flag, given in SWITCHES.items() if given == (name, bool(value))))
    return words


def keywords_of(flags: Sequence[str]) -> dict[str, Any]:
    """The same as keyword arguments. A flag that is no option's is the one for the split of `check`."""
    keywords: dict[str, Any] = {}
    words = iter(flags)
    for flag in words:
        name = flag.removeprefix("--").replace("-", "_")
        if flag in SWITCHES:
            keywords.update([SWITCHES[flag]])
        elif name in (*SETTINGS, "only_gpu"):
            keywords[name] = value_of({name: next(words)}, name)
        else:
            keywords[name if name in OPTIONS else "gpu_split"] = next(words)
    return keywords


def with_keywords(settings: Settings, keywords: Mapping[str, Any]) -> Settings:
    return replace(settings, **{name: value for name, value in keywords.items() if name in SETTINGS})
