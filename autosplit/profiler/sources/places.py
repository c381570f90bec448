"""A place with several quants of a model: GGUF files, a folder or a snapshot for each, or branches on the hub."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from autosplit.common.errors import AutosplitError
from autosplit.common.files import user_path
from autosplit.common.progress import Progress
from autosplit.common.text import listed, one_line
from autosplit.profiler.sources import read_headers
from autosplit.profiler.sources.headers import Headers
from autosplit.profiler.sources.hub_id import parse_hub_id
from autosplit.profiler.sources.quants import TAG, Quant, SeveralQuants
from autosplit.profiler.sources.snapshot import is_snapshot, starts_like_a_snapshot
from autosplit.profiler.sources.source import NoWeights

Place = str | os.PathLike[str]
_BITRATE = re.compile(r"\d")  # in the name of a branch that holds a quant, such as 4.0bpw or 6_5
_BETWEEN_WORDS = r"[-/ ]|(?<!\d)\.|\.(?!\d)"  # but not the point in 4.25bpw
_ON_BRANCHES = ("exl2", "exl3")


class Offered(NamedTuple):
    """One quant of a place."""

    name: str  # short, such as Q4_K_M or 4.0bpw
    read: Callable[[Progress | None], Headers]
    quant: str | None = None  # the value of --quant that picks it
    revision: str | None = None  # or that of --revision
    other_names: Sequence[str] = ()  # that --quant takes too, such as its file's


def offered_at(place: Place, revision: str | None, progress: Progress | None, *, gguf_first: bool) -> list[Offered]:
    """A place with a single model offers that one."""
    try:
        headers = read_headers(place, revision, progress, gguf_first=gguf_first)
    except SeveralQuants as several:
        return _gguf_files(several.quants)
    except NoWeights as error:
        if offered := models_inside(place, revision, error) or _branches(place, revision):
            return offered
        raise
    tags = TAG.findall(headers.name)
    only = Offered(tags[-1] if tags else headers.name, lambda _: headers, other_names=(headers.name, *headers.files))
    settings = headers.config.get("quantization_config")
    has_siblings = isinstance(settings, dict) and settings.get("quant_method") in _ON_BRANCHES
    branches = _branches(place, revision) if has_siblings else []
    return [only._replace(name="main"), *branches] if branches else [only]


def chosen_from(offered: Sequence[Offered], quant: str, place: Place) -> Offered:
    """The one that --quant names."""
    wanted = quant.strip().lower()
    exact = [each for each in offered if wanted in map(str.lower, (each.name, *each.other_names))]
    ending = re.compile(rf"(?:^|{_BETWEEN_WORDS}|_){re.escape(wanted)}$")
    if len(chosen := exact or [each for each in offered if ending.search(each.name.lower())]) == 1:
        return chosen[0]
    names = listed((each.quant or each.name for each in chosen or offered), most=30)
    if chosen:
        raise AutosplitError(f"--quant {one_line(quant)} could mean {names}. Give one of those.")
    raise AutosplitError(f"{one_line(place)} has no quant {one_line(quant)}. It has {names}.")


def short_names(names: Sequence[str]) -> list[str]:
    """Without the words with which they all start."""
    common = os.path.commonprefix(list(names))  # noqa: RUF071 - these are not paths
    marks = re.finditer(_BETWEEN_WORDS, common)
    start = max((mark.end() for mark in marks), default=0)
    return [name[start:] or name for name in names]


def _gguf_files(quants: list[Quant]) -> list[Offered]:
    offered, names = [], short_names([quant.name for quant in quants])
    for quant, name in zip(quants, names, strict=True):
        unique = name if names.count(name) == 1 else quant.files[0]
        offered.append(Offered(name, quant.read, unique, other_names=(quant.name, *quant.files)))
    return offered


def models_inside(place: Place, revision: str | None, failure: NoWeights) -> list[Offered]:
    """The models in the folders of a place that has no weights itself, and its snapshots."""
    if (path := user_path(place)).is_dir():
        entries = [entry for entry in path.iterdir() if _is_a_model(entry)]
        if entries:  # beside those, an unfinished download is offered too, so that the user hears what is wrong with it
            entries = sorted({*entries, *filter(_is_part_of_a_model, path.iterdir())})
        stems = [entry.name if entry.is_dir() else entry.stem for entry in entries]
        names = short_names(stems) if len(stems) > 1 else stems
        offered = []
        for entry, stem, name in zip(entries, stems, names, strict=True):
            unique, read = name if names.count(name) == 1 else entry.name, partial(read_headers, entry, None)
            offered.append(Offered(name, read, unique, other_names=(stem, entry.name)))
        return offered
    if not (hub_id := parse_hub_id(os.fspath(place))):
        return []
    from autosplit.profiler.sources.hub import read_hub

    hub_id = hub_id._replace(revision=revision or hub_id.revision)
    return [Offered(folder, partial(read_hub, hub_id._replace(wanted=folder)), folder) for folder in failure.folders]


def _is_a_model(entry: Path) -> bool:
    if entry.is_dir():
        return any(entry.glob("*.safetensors"))
    return entry.suffix == ".json" and is_snapshot(entry)


def _is_part_of_a_model(entry: Path) -> bool:
    if entry.is_dir():
        return (entry / "config.json").is_file()
    return entry.suffix == ".json" and starts_like_a_snapshot(entry)


def _branches(place: Place, revision: str | None) -> list[Offered]:
    hub_id = None if user_path(place).exists() else parse_hub_id(os.fspath(place))
    if not hub_id or revision or hub_id.revision or hub_id.wanted:
        return []
    from autosplit.profiler.sources.hub_client import list_branches

    names = filter(_BITRATE.search, list_branches(hub_id.repo))
    return [Offered(name, partial(read_headers, place, name), revision=name) for name in names]
