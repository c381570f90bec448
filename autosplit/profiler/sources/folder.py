"""A model on this machine."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from autosplit.common.errors import AutosplitError
from autosplit.common.files import unreadable
from autosplit.common.text import listed, one_line
from autosplit.profiler.sources.headers import Headers
from autosplit.profiler.sources.quants import TAG, SeveralQuants, projectors_for, quants_in, read_one
from autosplit.profiler.sources.safetensors import Tensor, read_header
from autosplit.profiler.sources.snapshot import is_snapshot
from autosplit.profiler.sources.source import has_safetensors, read_checkpoint


class Folder:
    remote = False

    def __init__(self, path: Path, only: str | None = None) -> None:
        self.path, self.label = path, one_line(path)
        try:
            entries = list(path.iterdir())
            self.sizes = {entry.name: entry.stat().st_size for entry in entries if entry.is_file()}
        except OSError as error:
            raise unreadable(path, error) from None
        self._folders = [entry for entry in entries if entry.name not in self.sizes]
        broken = [e.name for e in self._folders if e.suffix in (".safetensors", ".gguf") and not e.exists()]
        if broken and not only:  # if a file was named, broken links among its shards are reported later as missing
            raise AutosplitError(f"{listed(broken)} in {self.label}: the link leads nowhere. Download the model again.")

    def read(self, name: str, offset: int, length: int) -> bytes:
        try:
            with (self.path / name).open("rb") as file:
                file.seek(offset)
                return file.read(length)
        except OSError as error:
            raise unreadable(self.path / name, error) from None

    def where_else(self) -> str:
        patterns = ("*/config.json", "snapshots/*/config.json", "*/*/*.gguf")
        models = sorted({str(file.parent) for pattern in patterns for file in self.path.glob(pattern)})
        models += sorted(str(file) for file in self.path.glob("*.json") if file.is_file() and is_snapshot(file))
        return f" Did you mean {listed(models, last='or', most=5)}?" if models else ""


def read_folder(path: Path, only: str | None = None, *, gguf_first: bool = False) -> Headers:
    """The model in `path`, or the one that its file `only` belongs to."""
    path = _snapshot_in(path) or path
    folder = Folder(path, only)
    absolute = Path(os.path.abspath(path))  # noqa: PTH100 - resolve() would lose the name of a linked folder
    is_safetensors = only.lower().endswith(".safetensors") if only else has_safetensors(folder) and not gguf_first
    if not is_safetensors and (headers := _read_gguf(folder, absolute, only)):
        return headers
    headers = read_checkpoint(folder, _model_name(absolute), only, None)
    return replace(headers, path=absolute, source=str(absolute / (only or "")))


def _snapshot_in(path: Path) -> Path | None:
    """For a repository's folder in the hub's cache: the files of its main branch, or of the only one that it has."""
    if not path.absolute().name.startswith("models--"):
        return None
    snapshots, main = list(path.glob("snapshots/*")), path / "refs/main"
    if len(snapshots) > 1 and main.is_file():
        commit = main.read_bytes().strip()
        snapshots = [each for each in snapshots if os.fsencode(each.name) == commit]
    return snapshots[0] if len(snapshots) == 1 else None


def _read_gguf(folder: Folder, absolute: Path, only: str | None) -> Headers | None:
    def add_origin(first: str, headers: Headers) -> Headers:
        return replace(
            headers, path=absolute, source=str(absolute / first), projectors=_projectors(folder, absolute, first)
        )

    if only and not only.lower().endswith(".gguf"):
        return read_one(folder, only, add_origin)
    quants = quants_in(folder, add_origin, include_all=bool(only))
    if not only and (not quants or absolute.parent.name == "snapshots"):  # large quants have folders of their own
        below = (file for file in folder.path.glob("*/*.gguf") if file.is_file())
        folder.sizes |= {f"{file.parent.name}/{file.name}": file.stat().st_size for file in below}
        quants = quants_in(folder, add_origin)
    if only:
        exact = [quant for quant in quants if only in quant.files]
        # Windows and macOS open a file by any letter case.
        quants = exact or [quant for quant in quants if only.lower() in map(str.lower, quant.files)]
    if len(quants) > 1:
        raise SeveralQuants(folder.label, quants, str(folder.path / quants[0].files[0]))
    return quants[0].read(None) if quants else None


def _projectors(folder: Folder, absolute: Path, model: str) -> tuple[str, ...]:
    names = list(folder.sizes)
    if TAG.search(absolute.name) and "/" not in model:  # a quant's own folder, so the projector may be one up
        names = [f"{absolute.name}/{name}" for name in names]
        model, absolute = f"{absolute.name}/{model}", absolute.parent
        with suppress(OSError):
            names += [entry.name for entry in absolute.glob("*.gguf") if entry.is_file()]
    return tuple(str(absolute / name) for name in projectors_for(model, names, by_name=True))


def tensors_in(path: Path, name: str) -> dict[str, Tensor]:
    """Read the tensors of a single file, for a checkpoint that does not have a model's usual layout."""
    folder = Folder(path)
    if name not in folder.sizes:
        raise AutosplitError(f"{name} is missing from {folder.label}. Download the model again.")
    return read_header(name, folder.sizes[name], lambda offset, length: folder.read(name, offset, length))


def _model_name(path: Path) -> str:
    if path.parent.name == "snapshots" and path.parent.parent.name.startswith("models--"):  # the hub's cache
        return path.parent.parent.name.rpartition("--")[2]
    return path.name
