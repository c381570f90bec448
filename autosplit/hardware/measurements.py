"""What was measured on this machine's cards: CUDA's overhead, whether peer copies work, how much can be pinned.

Each finding is a small file of its own, so that processes need no lock and one damaged file loses one finding.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from autosplit.common.errors import AutosplitError
from autosplit.common.files import check_version, read_json, unreadable, write_atomically
from autosplit.common.home import home
from autosplit.common.units import MIB
from autosplit.hardware.machine import Card, Machine

PeerResult = Literal["ok", "corrupt", "hung", "not tested"]
_WORST_FIRST: tuple[PeerResult, ...] = ("corrupt", "hung", "ok")
VERSION = 1
# A context grows as kernels load, and `verify` loads no sampler and no CUDA graphs. This is an allowance for those.
KERNELS_NOT_YET_LOADED = 64 * MIB
_FIELDS: dict[str, dict[str, type]] = {
    "overhead": {"driver": str, "uuid": str, "torch": str, "bytes": int},
    "program-overhead": {"driver": str, "uuid": str, "program": str, "bytes": int},  # of a loader without PyTorch
    "peer": {"driver": str, "source": str, "target": str, "result": str},
    "pinned": {"driver": str, "bytes": int, "refused": bool},
}


class Measurements:
    """The saved measurements for this machine's driver version. There are none for described cards."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._known = machine.live and machine.driver is not None
        self.warnings: list[str] = []
        self._found = [entry for entry in self._read() if entry["driver"] == machine.driver] if self._known else []

    def overhead(self, card: Card, torch: str | None, program: str | None = None) -> int | None:
        """Return the largest CUDA overhead measured with this torch release, or with any release if it is None.

        A `program` is a loader without PyTorch. It loads other kernels, so only its own measurements count.
        """
        if program:
            entries = self._matching("program-overhead", uuid=card.uuid, program=program)
        elif torch:
            entries = self._matching("overhead", uuid=card.uuid, torch=_release(torch))
        else:
            entries = self._matching("overhead", uuid=card.uuid)
        return max((entry["bytes"] for entry in entries), default=None)

    def overhead_to_plan(self, card: Card, torch: str | None, program: str | None = None) -> int:
        """Return the overhead to plan with. It is never below the default: the next model may load more kernels."""
        measured = self.overhead(card, torch, program)
        return max(self._machine.default_overhead(card), 0 if measured is None else measured + KERNELS_NOT_YET_LOADED)

    def remember_overhead(self, card: Card, torch: str, size: int) -> None:
        if size > (self.overhead(card, torch) or 0):
            self._write("overhead", {"uuid": card.uuid, "torch": _release(torch), "bytes": size})

    def remember_program_overhead(self, card: Card, program: str, size: int) -> None:
        if size > (self.overhead(card, None, program) or 0):
            self._write("program-overhead", {"uuid": card.uuid, "program": program, "bytes": size})

    def peer(self, source: Card, target: Card) -> PeerResult:
        """Return the worst result ever seen, so that one lucky test cannot clear an intermittent fault."""
        seen = {entry["result"] for entry in self._matching("peer", source=source.uuid, target=target.uuid)}
        return next((result for result in _WORST_FIRST if result in seen), "not tested")

    def remember_peer(self, source: Card, target: Card, result: PeerResult) -> None:
        if result != "not tested":
            self._write("peer", {"source": source.uuid, "target": target.uuid, "result": result})

    def pinned(self) -> tuple[int, bool] | None:
        """How much the latest probe pinned, and whether more was refused."""
        entries = self._matching("pinned")
        if not entries:
            return None
        return entries[-1]["bytes"], entries[-1]["refused"]

    def remember_pinned(self, size: int, *, refused: bool) -> None:
        """Replace the previous result, because a Windows update can lift the limit."""
        self._write("pinned", {"bytes": size, "refused": refused}, "pinned.json")

    def _matching(self, kind: str, **values: object) -> list[dict[str, Any]]:
        return [e for e in self._found if e["kind"] == kind and all(e[key] == values[key] for key in values)]

    def _read(self) -> Iterator[dict[str, Any]]:
        try:
            paths = sorted(_folder().glob("*.json"))
        except OSError as error:
            paths = []
            self.warnings.append(f"Earlier measurements were ignored. {unreadable(_folder(), error)}")
        for path in paths:
            try:
                yield _read_entry(path)
            except AutosplitError as error:
                self.warnings.append(f"A measurement was ignored. {error}")

    def _write(self, kind: str, finding: dict[str, Any], name: str | None = None) -> None:
        if not self._known:
            return
        import hashlib

        entry = {"schema_version": VERSION, "kind": kind, "driver": self._machine.driver, **finding}
        self._found.append(entry)
        name = name or f"{kind}-{hashlib.sha256(json.dumps(entry).encode()).hexdigest()[:16]}.json"
        try:
            write_atomically(_folder() / name, json.dumps(entry, indent=2) + "\n", make_folder=True)
        except AutosplitError as error:
            self.warnings.append(f"A measurement could not be remembered. {error} AUTOSPLIT_HOME sets it.")


def _folder() -> Path:
    return home() / "measurements"


def _release(torch: str) -> str:
    """Drop a suffix such as +cu121, which torch.__version__ has and the package's metadata may lack."""
    return torch.partition("+")[0]


def _read_entry(path: Path) -> dict[str, Any]:
    fix = "Delete it, and run `autosplit verify` to measure again."
    entry = read_json(path, fix)
    check_version(entry, VERSION, path)
    fields = _FIELDS.get(str(entry.get("kind")))
    if not fields or not all(isinstance(entry.get(name), kind) for name, kind in fields.items()):
        raise AutosplitError(f"{path} is damaged. {fix}")
    return entry
