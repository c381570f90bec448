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
_NON_MODEL_FILES = re.compile(r"mmproj|(^|/)\._", re.IGNORECASE)
TAG = re.compile(r"(?:UD-)?(?:[IT]?Q\d(?:_\w+)?|B?F16|F32|[MN][XV]FP4\w*)", re.ASCII | re.IGNORECASE)
AddOrigin = Callable[[str, Headers], Headers]  # given a model's first file, records where to read the model again


@dataclass(frozen=True)
class Quant:
    files: list[str]
    nbytes: int
    read: Callable[[Progress | None], Headers]

    @property
    def name(self) -> str:
        return _stem(self.files[0]).rpartition("/")[2]


class SeveralQuants(AutosplitError):
    """A folder or repository holds more than one GGUF model, and the user did not name one."""

    def __init__(self, label: str, quants: list[Quant], example: str) -> None:
        names = listed((quant.name for quant in quants), most=30)
        super().__init__(f"{label} holds {len(quants)} GGUF models: {names}. Name one, as in {example}.")
        self.label, self.quants, self.example = label, quants, example


def quants_in(source: Source, add_origin: AddOrigin, *, include_all: bool = False) -> list[Quant]:
    """List the GGUF models, smallest first. Projectors and imatrix files are left out unless `include_all` is set."""
    sets: dict[str, list[str]] = {}
    for name in sorted(name for name in source.sizes if name.lower().endswith(".gguf")):
        # A name with both "imatrix" and a quant tag is a model that was quantized with one.
        calibration = "imatrix" in name.lower() and not TAG.search(name)
        if include_all or not (calibration or _NON_MODEL_FILES.search(name)):
            sets.setdefault(_stem(name), []).append(name)
    seen: gguf.Vocabularies = {}
    quants = (
        Quant(files, sum(source.sizes[name] for name in files), partial(_read, source, files, add_origin, seen))
        for files in sets.values()
    )
    return sorted(quants, key=lambda quant: quant.nbytes)


def matching(quants: list[Quant], wanted: str) -> Iterator[Quant]:
    """Yield the quants that `wanted` names: by a file, by a folder, or by a tag such as Q4_K_M that ends the name."""
    tag = re.compile(rf"(?:^|[-._/]){re.escape(wanted)}$", re.IGNORECASE)
    for quant in quants:
        if wanted in quant.files or tag.search(_stem(quant.files[0])) or quant.files[0].startswith(f"{wanted}/"):
            yield quant


def read_one(source: Source, name: str, add_origin: AddOrigin) -> Headers:
    """Read a GGUF file whose name does not end in .gguf, such as one of Ollama's."""
    return _read(source, [name], add_origin, {}, None)


def _stem(name: str) -> str:
    return next((name[: match.start()] for match in _PART.finditer(name) if match.end() == len(name)), name)


def _read(
    source: Source, files: list[str], add_origin: AddOrigin, seen: gguf.Vocabularies, progress: Progress | None
) -> Headers:
    if missing := missing_shards(files):
        raise missing_files(source, missing)
    headers = read_all(source, files, progress, partial(gguf.read_header, seen=seen), lambda each: len(each.tensors))
    settings = headers[files[0]].settings
    if isinstance(parts := settings.get("split.count"), int) and parts > len(files):
        raise AutosplitError(
            f"{files[0]} is one of {parts} parts. Keep them together, with names that end in -00001-of-{parts:05}.gguf."
        )
    # Keep only the architecture's keys. The others describe the model's origin and tokenizer, and can hold paths.
    architecture = settings.get("general.architecture")
    config = {key: value for key, value in settings.items() if key.startswith(f"{architecture}.")}
    config["general.architecture"] = architecture
    tensors = {name: header.tensors for name, header in headers.items()}
    return add_origin(files[0], Headers(_stem(files[0]).rpartition("/")[2], config, tensors))
