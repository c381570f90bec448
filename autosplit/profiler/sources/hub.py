"""A model on the Hugging Face Hub, read by range requests, or from the hub's cache if the hub does not answer."""

from __future__ import annotations

import glob
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

from huggingface_hub import snapshot_download

from autosplit.common.errors import AutosplitError
from autosplit.common.progress import Progress
from autosplit.common.text import listed
from autosplit.profiler.sources import hub_client
from autosplit.profiler.sources.folder import Folder
from autosplit.profiler.sources.headers import Headers
from autosplit.profiler.sources.hub_client import UnknownRevision, Unreachable
from autosplit.profiler.sources.hub_id import HubId
from autosplit.profiler.sources.quants import TAG, Quant, SeveralQuants, matching, projectors_for, quants_in
from autosplit.profiler.sources.source import NoWeights, Source, has_safetensors, read_checkpoint

# What a loader reads beside the weights: the config, the tokenizer in its several forms, and the chat template.
_SMALL_FILES = ("*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt")
_TEMPLATES_FOLDER = "additional_chat_templates"


class Repository:
    """All the files of one revision, by their paths."""

    remote = True

    def __init__(self, repo: str, revision: str | None) -> None:
        self.repo, self.revision = repo, revision or "main"
        self.label = f"{repo} ({self.revision})"
        self._failure: Unreachable | None = None  # once set, later reads fail at once instead of timing out
        try:
            self.sizes = hub_client.list_files(repo, self.revision)
        except UnknownRevision as error:
            raise UnknownRevision(f"{error}{self._other_branches() or ' Check --revision.'}") from None

    def read(self, name: str, offset: int, length: int) -> bytes:
        if self._failure:
            raise self._failure
        try:
            return hub_client.read_range(self.repo, self.revision, name, offset, length) if length else b""
        except Unreachable as error:
            self._failure = error
            raise

    def where_else(self) -> str:
        if folders := _folders_with_safetensors(self):
            example = f"{self.repo}/tree/{quote(self.revision, safe='')}/{quote(folders[0])}"
            return f" It has weights in {listed(folders, most=30)}: choose one, as in {example}."
        return self._other_branches()

    def _other_branches(self) -> str:
        branches = [name for name in hub_client.list_branches(self.repo) if name != self.revision]
        if not branches:
            return ""
        return (
            f" Its other branches are {listed(branches, most=30)}. "
            f"EXL2 repositories keep each bitrate on a branch: choose one, as in --revision {branches[0]}."
        )


class _CachedRepository(Folder):
    """Those of its files that were downloaded."""

    def __init__(self, path: Path, repo: str, failure: AutosplitError) -> None:
        self.path, self.label, self._failure = path, f"The copy of {repo} in the hub's cache", failure
        files = (file for file in path.rglob("*") if file.is_file())
        self.sizes = {file.relative_to(path).as_posix(): file.stat().st_size for file in files}

    def where_else(self) -> str:
        return f" {self._failure}"


class _Subfolder:
    """The files that lie directly in one folder of a repository. "" is the top level."""

    def __init__(self, whole: Source, folder: str) -> None:
        self._whole, self._prefix = whole, f"{folder}/" if folder else ""
        self.label, self.remote = f"{folder} in {whole.label}" if folder else whole.label, whole.remote
        paths = {name.rpartition("/"): size for name, size in whole.sizes.items()}
        self.sizes = {name: size for (parent, _, name), size in paths.items() if parent == folder}

    def read(self, name: str, offset: int, length: int) -> bytes:
        return self._whole.read(self._prefix + name, offset, length)

    def where_else(self) -> str:
        return self._whole.where_else()


def read_hub(hub_id: HubId, progress: Progress | None, *, gguf_first: bool = False) -> Headers:
    repo, revision, wanted = hub_id
    try:
        hub = _HubModels(repo, revision or "main", progress)
    except UnknownRevision:
        if f"{revision}/{wanted}" not in hub_client.list_branches(repo):  # an address of a branch such as exl2/4.0
            raise
        return read_hub(HubId(repo, f"{revision}/{wanted}"), progress, gguf_first=gguf_first)
    folder, file = _folder_and_file(wanted or "", hub.source)
    has_checkpoint = has_safetensors(_Subfolder(hub.source, folder))
    if has_checkpoint and (file or not gguf_first) and not file.lower().endswith(".gguf"):
        return hub.checkpoint(folder, file)
    quants = quants_in(hub.source, hub.add_origin, include_all=wanted in hub.source.sizes)
    if chosen := list(matching(quants, wanted)) if wanted else quants:
        return hub.only_one_of(chosen, quants)
    if not wanted or (has_checkpoint and not file):
        return hub.checkpoint(folder, file)  # which says so if there are no weights
    if quants:
        names = listed((each.name for each in quants), most=30)
        why_only_these = hub.source.where_else() if hub.is_cached else ""
        raise AutosplitError(f"{hub.source.label} has no {wanted}. It has {names}.{why_only_these}")
    if TAG.fullmatch(wanted) and not revision:  # no GGUF file has this tag, so try it as a branch name
        return read_hub(HubId(repo, wanted), progress, gguf_first=gguf_first)
    raise AutosplitError(f"{hub.source.label} has no model {wanted}. Check the name, or give only {repo}.")


def _folders_with_safetensors(source: Source) -> list[str]:
    weights = [name for name in source.sizes if name.lower().endswith(".safetensors")]
    return sorted({name.rpartition("/")[0] for name in weights} - {""})


def _folder_and_file(wanted: str, source: Source) -> tuple[str, str]:
    folder, _, file = wanted.rpartition("/")
    return (folder, file) if wanted in source.sizes else (wanted, "")


class _HubModels:
    """Reads the models of one revision, and records where each can be read again."""

    def __init__(self, repo: str, revision: str, progress: Progress | None) -> None:
        self._repo, self._revision, self._progress = repo, revision, progress
        self._cached: Path | None = None
        self.source: Source
        try:
            self.source = Repository(repo, revision)
        except AutosplitError as error:
            self._cached = hub_client.cached_folder(repo, revision)
            if self._cached is None:
                raise
            self.source = _CachedRepository(self._cached, repo, error)

    @property
    def is_cached(self) -> bool:
        return self._cached is not None

    def add_origin(self, first: str, headers: Headers) -> Headers:
        projectors = tuple(f"{self._repo}/{name}" for name in projectors_for(first, self.source.sizes))
        source = f"{self._repo}/{first}"
        return replace(headers, path=self._cached, source=source, revision=self._revision, projectors=projectors)

    def only_one_of(self, chosen: list[Quant], quants: list[Quant]) -> Headers:
        first = chosen[0]
        if len(chosen) == 1:
            return first.read(self._progress)
        unique_tags = (found[0] for found in TAG.finditer(first.name) if list(matching(quants, found[0])) == [first])
        tag = next(unique_tags, None)
        example = f"{self._repo}:{tag}" if tag else f"{self._repo}/{first.files[0]}"
        raise SeveralQuants(self.source.label, chosen, example)

    def checkpoint(self, folder: str, file: str) -> Headers:
        """Safetensors files. `file` picks one set of them, unless it is something else, such as config.json."""
        only = file if file.lower().endswith(".safetensors") else None
        variant = [part for part in (self._revision, folder) if part not in ("main", "")]
        name = self._repo.partition("/")[2] + (f" ({'/'.join(variant)})" if variant else "")
        inner = "/".join(filter(None, (folder, only)))
        try:
            headers = read_checkpoint(_Subfolder(self.source, folder), name, only, self._progress)
        except NoWeights as error:
            error.folders = _folders_with_safetensors(self.source)
            raise
        return replace(
            headers,
            path=self._cached / folder if self._cached else None,
            source=f"{self._repo}/tree/main/{quote(inner)}" if inner else self._repo,  # `revision` outranks "main"
            revision=self._revision,
            hub_folder=folder,
        )


def download(headers: Headers) -> Path:
    """Download the weights, JSON files and tokenizer into the hub's usual cache. Code and pickles are left out."""
    repo, prefix = "/".join(headers.source.split("/")[:2]), f"{headers.hub_folder}/" if headers.hub_folder else ""
    wanted, ignored = [*map(glob.escape, headers.files)], None
    if "general.architecture" not in headers.config:  # a GGUF file is complete in itself
        wanted += [*_SMALL_FILES, f"{_TEMPLATES_FOLDER}/*.jinja"]
        ignored = [f"{glob.escape(prefix)}*/*.{suffix}" for suffix in ("json", "model", "tiktoken")]
    wanted = [glob.escape(prefix) + pattern for pattern in wanted]
    try:
        folder = snapshot_download(repo, revision=headers.revision, allow_patterns=wanted, ignore_patterns=ignored)
    except Exception as error:  # the classes are those of whichever HTTP client this release uses
        raise AutosplitError(f"Downloading {headers.source} failed: {error}\nTry again; it will resume.") from None
    return Path(folder, headers.hub_folder)
