"""The GGUF models in a folder or a repository, which often holds many quants, some of them in several files."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from autosplit.common.errors import AutosplitError
from autosplit.common.progress import Progress
from autosplit.common.text import listed
from autosplit.profiler.sources import gguf
from autosplit.profiler.sources.headers import Headers
from autosplit.profiler.sources.source import Source, missing_files, missing_shards, read_all

_PART = re.compile(r"(?:-\d{5}-of-\d{5})?\.gguf", re.ASCII | re.IGNORECASE)
_BYSTANDERS = re.compile(r"mmproj|(^|/)\._", re.IGNORECASE)
TAG = re.compile(r"(?:UD-)?(?:[IT]?Q\d(?:_\w+)?|B?F16|F32|[MN][XV]FP4\w*)", re.ASCII | re.IGNORECASE)
Place = Callable[[str, Headers], Headers]  # adds where the model of that first file can be read again


@dataclass(frozen=True)
class Quant:
    files: list[str]
    nbytes: int
    read: Callable[[Progress | None], Headers]

    @property
    def name(self) -> str:
        return _stem(self.files[0]).rpartition("/")[2]


class SeveralQuants(AutosplitError):
    """A place with more than one GGUF model, none of which was named."""

    def __init__(self, label: str, quants: list[Quant], example: str) -> None:
        names = listed((quant.name for quant in quants), most=30)
        super().__init__(f"{label} holds {len(quants)} GGUF models: {names}. Name one, as in {example}.")
        self.label, self.quants, self.example = label, quants, example


def quants_in(source: Source, place: Place, *, bystanders: bool = False) -> list[Quant]:
    """The smallest first."""
    sets: dict[str, list[str]] = {}
    for name in sorted(name for name in source.sizes if name.lower().endswith(".gguf")):
        calibration = "imatrix" in name.lower() and not TAG.search(name)  # and not a quant that was made with it
        if bystanders or not (calibration or _BYSTANDERS.search(name)):
            sets.setdefault(_stem(name), []).append(name)
    seen: gguf.Vocabularies = {}
    quants = (
        Quant(files, sum(source.sizes[name] for name in files), partial(_read, source, files, place, seen))
        for files in sets.values()
    )
    return sorted(quants, key=lambda quant: quant.nbytes)


def matching(quants: list[Quant], wanted: str) -> Iterator[Quant]:
    """By any of its files, by its folder, or by a tag such as Q4_K_M at the end of its name."""
    tag = re.compile(rf"(?:^|[-._/]){re.escape(wanted)}$", re.IGNORECASE)
    for quant in quants:
        if wanted in quant.files or tag.search(_stem(quant.files[0])) or quant.files[0].startswith(f"{wanted}/"):
            yield quant


def read_one(source: Source, name: str, place: Place) -> Headers:
    """A file of any name, such as one of Ollama's."""
    return _read(source, [name], place, {}, None)


def _stem(name: str) -> str:
    return next((name[: match.start()] for match in _PART.finditer(name) if match.end() == len(name)), name)


def _read(
    source: Source, files: list[str], place: Place, seen: gguf.Vocabularies, progress: Progress | None
) -> Headers:
    if missing := missing_shards(files):
        raise missing_files(source, missing)
    headers = read_all(source, files, progress, partial(gguf.read_header, seen=seen), lambda each: len(each.tensors))
    settings = headers[files[0]].settings
    if isinstance(parts := settings.get("split.count"), int) and parts > len(files):
        raise AutosplitError(
            f"{files[0]} is one of {parts} parts. Keep them together, with names that end in -00001-of-{parts:05}.gguf."
        )
    # The rest describes the model's origin and its tokenizer, and can hold paths.
    architecture = settings.get("general.architecture")
    config = {key: value for key, value in settings.items() if key.startswith(f"{architecture}.")}
    config["general.architecture"] = architecture
    tensors = {name: header.tensors for name, header in headers.items()}
    return place(files[0], Headers(_stem(files[0]).rpartition("/")[2], config, tensors))
