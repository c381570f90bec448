"""The operating system, and the names of its processes."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from autosplit.errors import AutosplitError
from autosplit.hardware.machine import Platform

_SPELLINGS: dict[str, Platform] = {
    "linux": "linux",
    "windows": "windows",
    "win": "windows",
    "wsl2": "wsl2",
    "wsl": "wsl2",
}


def this_platform() -> Platform:
    if sys.platform == "win32":
        return "windows"
    # A custom WSL kernel may drop the name, but it still has the device.
    return "wsl2" if "microsoft" in os.uname().release.lower() or Path("/dev/dxg").exists() else "linux"


def parse_platform(text: str) -> Platform:
    if platform := _SPELLINGS.get(text.lower().replace(" ", "")):
        return platform
    raise AutosplitError(f"{text!r} is not a platform. Choose linux, windows or wsl2.")


def process_name(pid: int) -> str | None:
    try:
        return Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
    except OSError:
        return None
