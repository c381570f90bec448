"""Which host a folder holds. The hook uses this too, so it needs only the standard library."""

from __future__ import annotations

from pathlib import Path

WEBUI, TABBY = "text-generation-webui", "TabbyAPI"
_SIGNS = {WEBUI: ("modules/models.py", "load_model"), TABBY: ("common/model.py", "load_model")}


def host_in(folder: Path) -> str | None:
    return next((host for host, (file, word) in _SIGNS.items() if word in source_of(folder / file)), None)


def source_of(file: Path) -> str:
    """Return the text of a file, or "" if it cannot be read."""
    try:
        return file.read_text(encoding="utf-8", errors="replace")
    except (OSError, ValueError):
        return ""
