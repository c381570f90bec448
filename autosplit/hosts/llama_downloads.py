"""The files that llama-server takes for -hf, -hfd and --mmproj-url: its common/download.cpp and hf-cache.cpp."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from autosplit.common.errors import AutosplitError
from autosplit.hosts.hook.llama_load import DRAFT_HEAD_MARKS
from autosplit.hosts.hook.llama_wishes import HubFile
from autosplit.profiler.sources.quants import llama_cpp_choice, projectors_for

_HUB = "https://huggingface.co/"  # the hub's reader takes addresses in this form, whichever endpoint it then asks
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_CACHE_FOLDERS = {
    "LLAMA_CACHE": "",
    "HF_HUB_CACHE": "",
    "HUGGINGFACE_HUB_CACHE": "",
    "HF_HOME": "hub",
    "XDG_CACHE_HOME": "huggingface/hub",
}


class Download:
    """A repository as the server sees it: on the hub, or else in its cache."""

    def __init__(self, wanted: HubFile, *, offline: bool) -> None:
        self._wanted = wanted
        self._repository, _, self._tag = wanted.repository.partition(":")
        if not _REPOSITORY.fullmatch(self._repository):
            raise AutosplitError(f"{wanted.repository!r} is no repository. Write owner/name or owner/name:quant.")
        self._snapshot: Path | None = None
        self.note = ""
        self._names = self._cached(f"{self._repository} is not in llama.cpp's cache.") if offline else self._listed()
        if "preset.ini" in self._names:
            raise AutosplitError(f"{self._repository} holds a router's presets. Give them with --models-preset.")

    @property
    def model(self) -> str:
        return self._source(self._model_name())

    @property
    def projector(self) -> str | None:
        return next(map(self._source, projectors_for(self._model_name(), self._names)), None)

    def has_head(self, marks: tuple[str, ...] = DRAFT_HEAD_MARKS) -> bool:
        """Whether it has prediction layers or another drafting head in a file of their own."""
        files = [name.rpartition("/")[2] for name in self._names if name.endswith(".gguf")]
        return any(mark in file for file in files for mark in marks)

    def _listed(self) -> list[str]:
        from autosplit.profiler.sources.hub import Repository

        try:
            return sorted(Repository(self._repository, None).sizes)
        except AutosplitError as error:
            self.note = f"The hub gave no files for {self._repository}, so those in llama.cpp's cache are planned."
            return self._cached(str(error))

    def _cached(self, problem: str) -> list[str]:
        self._snapshot = _snapshot(_cache() / f"models--{self._repository.replace('/', '--')}")
        if self._snapshot is None:
            raise AutosplitError(problem)
        return list(_files_in(self._snapshot))

    def _model_name(self) -> str:
        name = self._wanted.file or llama_cpp_choice(self._names, self._tag or None)
        if name is None:
            raise AutosplitError(f"{self._repository} has no GGUF model {self._tag}".rstrip())
        return name

    def _source(self, name: str) -> str:
        if self._snapshot:
            return str(self._snapshot / name)
        return f"{_HUB}{self._repository}/resolve/main/{quote(name)}"


def projector_at(address: str, *, offline: bool) -> str:
    """The address for the hub's reader, which reads from no other site."""
    endpoint = os.environ.get("HF_ENDPOINT", _HUB).rstrip("/") + "/"
    if offline or not address.startswith((endpoint, _HUB)):
        raise AutosplitError("autosplit can read an --mmproj-url only from the hub. Give the file with --mmproj.")
    return _HUB + address.removeprefix(endpoint).removeprefix(_HUB)


def cached_models() -> Iterator[str]:
    """As owner/name:TAG, which is how a router lists them."""
    for folder in sorted(_cache().glob("models--*")):
        snapshot = _snapshot(folder)
        for name in sorted(_files_in(snapshot)) if snapshot else []:
            tag = re.search(r"[-.](\w+)$", re.sub(r"(-00001-of-\d{5})?\.gguf$", "", name), re.ASCII)
            if tag and llama_cpp_choice([name], None):
                yield f"{folder.name.removeprefix('models--').replace('--', '/')}:{tag[1].upper()}"


def _cache() -> Path:
    for variable, below in _CACHE_FOLDERS.items():
        if folder := os.environ.get(variable):
            return Path(folder, below)
    return Path.home() / ".cache/huggingface/hub"


def _snapshot(repository: Path) -> Path | None:
    """That of the main branch, or else of any."""
    for ref in [repository / "refs/main", *sorted(repository.glob("refs/*"))]:
        with suppress(OSError, ValueError):
            if re.fullmatch(r"[0-9a-fA-F]{40}", commit := ref.read_text(encoding="ascii").strip()):
                snapshot = repository / "snapshots" / commit
                return snapshot.absolute() if snapshot.is_dir() else None
    return None


def _files_in(folder: Path) -> Iterator[str]:
    """In the file system's own order. The server does not sort them either, and takes the first that matches."""
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                yield from (f"{entry.name}/{name}" for name in _files_in(Path(entry.path)))
            else:
                yield entry.name
