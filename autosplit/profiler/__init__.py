"""Headers and config to per-layer sizes and attention shapes. Weights are never read."""

from __future__ import annotations

import os
import re
from pathlib import Path
from urllib.parse import unquote

from autosplit.errors import AutosplitError
from autosplit.files import unreadable, user_path
from autosplit.profiler.checkpoint import Checkpoint, Headers
from autosplit.profiler.folder import read_folder
from autosplit.profiler.snapshot import read_snapshot
from autosplit.profiler.source import explain_no_weights
from autosplit.profiler.structure import build_checkpoint
from autosplit.progress import Progress
from autosplit.text import close_match

# owner/name, the web UI's owner/name:branch, or the address of the model's page.
_HUB_ID = re.compile(
    r"(?:(?:https?://)?(?:huggingface\.co|hf\.co)/)?(\w[\w.-]*/\w[\w.-]*)(?:(?::|/tree/)(\S+?))?/?", re.ASCII
)
_FILE_SUFFIXES = (".json", ".safetensors")
_FOREIGN_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".gguf")


def read_checkpoint(
    model: str | os.PathLike[str], revision: str | None = None, progress: Progress | None = None
) -> Checkpoint:
    """`model` is a folder, a weights file, a header snapshot or a hub id."""
    if not os.fspath(model).strip():
        raise AutosplitError("The model's name is empty. Give a folder, a weights file, a snapshot or a hub id.")
    path = user_path(model)
    try:
        if path.exists():
            if revision:
                raise AutosplitError(f"--revision is for hub ids, and {path} is a local path. Leave it out.")
            return build_checkpoint(_read_local(path))
        hub_id = _HUB_ID.fullmatch(model.strip()) if isinstance(model, str) else None
        # "models/typo" has the form of a hub id, but the folder beside it shows what was meant.
        if not hub_id or path.suffix in _FILE_SUFFIXES or (path.parent.is_dir() and not (revision or hub_id[2])):
            neighbours = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
            raise AutosplitError(
                f"{path} does not exist.{close_match(path.name, neighbours)} "
                "Give a model's folder, a weights file, a header snapshot, or a hub id (owner/name)."
            )
    except OSError as error:
        raise unreadable(path, error) from None
    from autosplit.profiler.hub import read_hub

    return build_checkpoint(read_hub(hub_id[1], revision or (hub_id[2] and unquote(hub_id[2])), progress))


def _read_local(path: Path) -> Headers:
    if path.is_dir():
        return read_folder(path)
    suffix = path.suffix.lower()
    if suffix == ".safetensors":
        return read_folder(path.parent, only=path.name)
    if path.name == "config.json" or path.name.endswith(".index.json"):
        return read_folder(path.parent)
    if suffix in _FOREIGN_SUFFIXES:
        raise explain_no_weights("This model", [path.name])
    return read_snapshot(path)
