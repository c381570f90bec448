"""The operating system: its kind, its memory, its IOMMU, and the names of its processes."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import NamedTuple

from autosplit.common.errors import AutosplitError
from autosplit.hardware.machine import Machine, Platform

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


class HostMemory(NamedTuple):
    total: int
    available: int
    swap: int


def host_memory(root: Path = Path("/")) -> HostMemory:
    """In a container, no more than its own limit."""
    import psutil

    ram = psutil.virtual_memory()
    limits = (_read(root / "sys/fs/cgroup" / name) or "" for name in ("memory.max", "memory/memory.limit_in_bytes"))
    total = min([ram.total, *(int(limit) for limit in limits if limit.isdecimal())])
    return HostMemory(total, min(total, ram.available), psutil.swap_memory().total)


def available_ram(machine: Machine) -> int | None:
    return host_memory().available if machine.live else machine.ram_bytes


def iommu_mode(root: Path = Path("/")) -> str:
    """Off, passthrough or translating. Kernels before 5.11 do not show a group's type."""
    groups = list((root / "sys/kernel/iommu_groups").glob("*"))
    if not groups:
        return "off"
    kinds = {_read(group / "type") for group in groups} - {None}
    passes = "identity" in kinds if kinds else "iommu=pt" in (_read(root / "proc/cmdline") or "")
    return "passthrough" if passes else "translating"


def process_name(pid: int) -> str | None:
    return _read(Path(f"/proc/{pid}/comm"))


def _read(path: Path) -> str | None:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return None
