"""Headers and config to per-layer sizes and attention shapes. Weights are never read."""

from __future__ import annotations

import os
import re
from pathlib import Path
from urllib.parse import unquote

from autosplit.errors import AutosplitError
from autosplit.files import unreadable, user_path
from autosplit.profiler import gguf_structure, structure
from autosplit.profiler.checkpoint import Checkpoint, Headers
from autosplit.profiler.config import check_nesting
from autosplit.profiler.folder import read_folder
from autosplit.profiler.quants import TAG
from autosplit.profiler.safetensors import MOST_TENSORS, too_many_tensors
from autosplit.profiler.snapshot import read_snapshot
from autosplit.profiler.source import explain_no_weights
from autosplit.progress import Progress
from autosplit.text import close_match

# owner/name, the web UI's owner/name:branch, llama.cpp's owner/name:quant, a GGUF file, or the address of either.
_HUB_ID = re.compile(
    r"(?:(?:https?://)?(?:huggingface\.co|hf\.co)/)?(?P<repo>\w[\w.-]*/\w[\w.-]*)"
    r"(?:(?:/(?:blob|resolve)/(?P<at>[^/\s]+))?[/:](?P<file>\S+\.gguf)(?:\?download=true)?|(?::|/tree/)(?P<branch>\S+?))?/?",
    re.ASCII,
)
_FILE_SUFFIXES = (".json", ".safetensors", ".gguf")
_FOREIGN_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")


def read_checkpoint(
    model: str | os.PathLike[str], revision: str | None = None, progress: Progress | None = None
) -> Checkpoint:
    """`model` is a folder, a weights file, a header snapshot or a hub id."""
    return checkpoint_of(_read(model, revision, progress))


def checkpoint_of(headers: Headers) -> Checkpoint:
    check_nesting(headers.config)
    if sum(map(len, headers.files.values())) > MOST_TENSORS:
        raise too_many_tensors(headers.name)
    reader = gguf_structure if gguf_structure.ARCHITECTURE in headers.config else structure
    checkpoint: Checkpoint = reader.build_checkpoint(headers)
    sizes = checkpoint.dimensions
    impossible = {
        "more key heads than heads": sizes.kv_heads > sizes.heads > 0,
        "more active experts than experts": sizes.active_experts > sizes.experts > 0,
        "heads of no size": sizes.heads and not sizes.head_dim,
    }
    for what in filter(impossible.get, impossible):
        raise AutosplitError(f"The settings of {headers.name} give it {what}. Download the model's own again.")
    return checkpoint


def _read(model: str | os.PathLike[str], revision: str | None, progress: Progress | None) -> Headers:
    if not os.fspath(model).strip():
        raise AutosplitError("The model's name is empty. Give a folder, a weights file, a snapshot or a hub id.")
    path = user_path(model)
    try:
        if path.exists():
            if revision:
                raise AutosplitError(f"--revision is for hub ids, and {path} is a local path. Leave it out.")
            return _read_local(path)
        hub_id = _HUB_ID.fullmatch(model.strip()) if isinstance(model, str) else None
        # "models/typo" has the form of a hub id, but the folder beside it shows what was meant.
        if (
            not hub_id
            or hub_id["repo"].endswith(_FILE_SUFFIXES)
            or (path.parent.is_dir() and not (revision or hub_id["branch"]))
            or (hub_id["file"] and not revision and Path(path.parts[0]).is_dir())
        ):
            neighbours = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
            raise AutosplitError(
                f"{path} does not exist.{close_match(path.name, neighbours)} "
                "Give a model's folder, a weights file, a header snapshot, or a hub id (owner/name)."
            )
    except OSError as error:
        raise unreadable(path, error) from None
    from autosplit.profiler.hub import read_hub

    branch, quant = (name and unquote(name) for name in (hub_id["branch"] or hub_id["at"], hub_id["file"]))
    if branch and not quant and TAG.fullmatch(branch):
        branch, quant = None, branch
    elif branch and branch.startswith("main/"):  # the page of a folder
        branch, quant = branch.split("/", 1)
    return read_hub(hub_id["repo"], revision or branch, progress, quant)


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
