"""Header snapshots: a model's config and tensor list in one small file, for planning without the weights."""

from __future__ import annotations

import json
import os
from pathlib import Path

from autosplit.common.errors import AutosplitError
from autosplit.common.files import check_version, read_json, write_atomically
from autosplit.common.text import one_line
from autosplit.profiler.sources.headers import Headers
from autosplit.profiler.sources.safetensors import TensorKinds

KIND, VERSION = "autosplit-snapshot", 1
_BYTES_WITH_THE_KIND = 100  # it is the first key
_FIX = "Write a snapshot with `autosplit inspect MODEL --save FILE`."


def read_snapshot(path: Path) -> Headers:
    content = read_json(path, _FIX)
    if content.get("kind") != KIND:
        raise AutosplitError(f"{one_line(path)} is not a model or a header snapshot. {_FIX}")
    check_version(content, VERSION, path)
    kinds = TensorKinds()
    try:
        files = {
            name: {key: kinds.get(*entry) for key, entry in tensors.items()}
            for name, tensors in content["files"].items()
        }
        encoded = {key: bytes.fromhex(data) for key, data in content.get("encoded_settings", {}).items()}
        config, source = dict(content["config"]), str(path.absolute())
        return Headers(str(content["name"]), config, files, source=source, encoded_settings=encoded)
    except (KeyError, TypeError, ValueError, AttributeError):
        raise AutosplitError(f"The snapshot {one_line(path)} is damaged. {_FIX}") from None


def write_snapshot(headers: Headers, path: Path) -> None:
    if os.path.lexists(path) and not (is_snapshot(path) or (path.is_file() and path.stat().st_size == 0)):
        raise AutosplitError(
            f"{one_line(path)} exists and is not a snapshot, so it was left alone. Choose another name."
        )
    # Snapshots get shared, and this key often holds a path on someone's disk.
    config = {key: value for key, value in headers.config.items() if key != "_name_or_path"}
    top = {"kind": KIND, "schema_version": VERSION, "name": headers.name, "config": config}
    if headers.encoded_settings:
        top["encoded_settings"] = {key: data.hex() for key, data in headers.encoded_settings.items()}
    sections = []
    for name, tensors in headers.files.items():
        # One tensor to a line, so that snapshots can be compared with diff.
        lines = [f"{json.dumps(key)}:{json.dumps(tensor, separators=(',', ':'))}" for key, tensor in tensors.items()]
        sections.append(f"{json.dumps(name)}: {{\n" + ",\n".join(lines) + "\n}")
    files = ",\n".join(sections)
    write_atomically(path, json.dumps(top, indent=2).removesuffix("\n}") + f',\n  "files": {{\n{files}\n}}}}\n')


def is_snapshot(path: Path) -> bool:
    try:
        return read_json(path, _FIX).get("kind") == KIND
    except AutosplitError:
        return False


def starts_like_a_snapshot(path: Path) -> bool:
    """True also for one that was cut short, which is no longer JSON."""
    try:
        with path.open("rb") as file:
            return KIND.encode() in file.read(_BYTES_WITH_THE_KIND)
    except OSError:
        return False
