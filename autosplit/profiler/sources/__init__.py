"""Reading a model's headers from a folder, the hub or a snapshot, in safetensors or GGUF."""

from __future__ import annotations

import os
import re
from pathlib import Path
from urllib.parse import unquote

from autosplit.common.errors import AutosplitError
from autosplit.common.files import unreadable, user_path
from autosplit.common.progress import Progress
from autosplit.common.text import close_match
from autosplit.profiler.sources.folder import read_folder
from autosplit.profiler.sources.headers import Headers
from autosplit.profiler.sources.quants import TAG
from autosplit.profiler.sources.snapshot import read_snapshot
from autosplit.profiler.sources.source import explain_no_weights

# owner/name, the web UI's owner/name:branch, llama.cpp's owner/name:quant, a GGUF file, or the address of either.
_HUB_ID = re.compile(
    r"(?:(?:https?://)?(?:huggingface\.co|hf\.co)/)?(?P<repo>\w[\w.-]*/\w[\w.-]*)"
    r"(?:(?:/(?:blob|resolve)/(?P<at>[^/\s]+))?[/:](?P<file>\S+\.gguf)(?:\?download=true)?|(?::|/tree/)(?P<branch>\S+?))?/?",
    re.ASCII,
)
_FILE_SUFFIXES = (".json", ".safetensors", ".gguf")
_FOREIGN_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")


def read_headers(model: str | os.PathLike[str], revision: str | None, progress: Progress | None) -> Headers:
    """`model` is a folder, a weights file, a header snapshot or a hub id."""
    if not os.fspath(model).strip():
        raise AutosplitError("The model's name is empty. Give a folder, a weights file, a snapshot or a hub id.")
    path = user_path(model)
    try:
        if path.exists():
            if revision:
                raise AutosplitError(f"--revision is for hub ids, and {path} is a local path. Leave it out.")
            return _read_local(path)
        hub_id = _HUB_ID.fullmatch(model.strip()) if isinstance(model, str) else None
        if not hub_id or _is_mistyped_path(hub_id, path, revision):
            neighbours = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
            raise AutosplitError(
                f"{path} does not exist.{close_match(path.name, neighbours)} "
                "Give a model's folder, a weights file, a header snapshot, or a hub id (owner/name)."
            )
    except OSError as error:
        raise unreadable(path, error) from None
    from autosplit.profiler.sources.hub import read_hub

    branch = unquote(hub_id["branch"] or hub_id["at"] or "") or None
    quant = unquote(hub_id["file"] or "") or None
    if branch and not quant and TAG.fullmatch(branch):
        branch, quant = None, branch
    elif branch and branch.startswith("main/"):  # the address of a folder's page on the hub
        branch, quant = branch.split("/", 1)
    return read_hub(hub_id["repo"], revision or branch, progress, quant)


def _is_mistyped_path(hub_id: re.Match[str], path: Path, revision: str | None) -> bool:
    """A name like "models/typo" has the form of a hub id, but means a local path if the folder "models" exists."""
    if hub_id["repo"].endswith(_FILE_SUFFIXES):
        return True
    if path.parent.is_dir() and not (revision or hub_id["branch"]):
        return True
    return bool(hub_id["file"]) and not revision and Path(path.parts[0]).is_dir()


def _starts_as_gguf(path: Path) -> bool:
    if not path.is_file():  # a pipe can be read only once
        return False
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def _read_local(path: Path) -> Headers:
    if path.is_dir():
        return read_folder(path)
    suffix = path.suffix.lower()
    if suffix in (".safetensors", ".gguf") or _starts_as_gguf(path):
        return read_folder(path.parent, only=path.name)
    if path.name == "config.json" or path.name.endswith(".index.json"):
        return read_folder(path.parent)
    if suffix in _FOREIGN_SUFFIXES:
        raise explain_no_weights("This model", [path.name])
    return read_snapshot(path)
