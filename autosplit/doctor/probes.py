"""`doctor --probe`: measuring the CUDA context, peer copies and the limit on pinned memory.

Each probe runs in a child process of the loader's Python, and its result is saved for later plans.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import permutations
from typing import Any, cast

from autosplit.adapters.child import ChildStopped, run_task
from autosplit.adapters.peer_probe import START_SECONDS, probe
from autosplit.api.origin import card_order
from autosplit.common.text import listed
from autosplit.common.units import GIB, format_size
from autosplit.doctor.finding import Finding
from autosplit.doctor.machine import Checkup, peer_findings, pinned_finding
from autosplit.hardware import find_machine
from autosplit.hardware.host import system_ram
from autosplit.hardware.machine import Machine
from autosplit.hardware.measurements import Measurements, PeerResult

_MOST_PINNED = 16 * GIB  # no supported engine needs more than this


def run_probes(checkup: Checkup, machine: Machine, python: str, announce: Callable[[str], None]) -> None:
    measurements, env = Measurements(machine), card_order(machine)
    announce("opening a CUDA context on each card")
    contexts = _run_memory_probe(python, {"probe": "context", "cards": len(machine.cards)}, env)
    if "usable" not in contexts:
        fix = "The probes need PyTorch with CUDA. Give your loader's Python with --python."
        checkup.findings.append(Finding("probe", f"The probes could not run: {contexts.get('error')}", fix))
        return
    _contexts(checkup, machine, measurements, contexts)
    if len(machine.cards) > 1:
        announce("copying between the cards")
        _peers(checkup, machine, measurements, probe(python, list(permutations(range(len(machine.cards)), 2)), env))
    announce("pinning system RAM")
    bound = min(_MOST_PINNED, system_ram().available // 2)
    _pinned(checkup, measurements, _run_memory_probe(python, {"probe": "pinned", "bound": bound}, env))
    checkup.findings += [
        Finding("probe", warning, "Later plans go without it.", severity="note") for warning in measurements.warnings
    ]


def _run_memory_probe(python: str, request: dict[str, Any], env: dict[str, str]) -> dict[str, Any]:
    """Return the probe's events merged into one, with the latest value of each key."""
    seen: dict[str, Any] = {}
    try:
        for event in run_task(python, "memory_probe", request, env, START_SECONDS):
            seen |= event
    except ChildStopped as stop:
        seen["error"] = str(stop)
    return seen


def _contexts(checkup: Checkup, machine: Machine, measurements: Measurements, found: dict[str, Any]) -> None:
    free_after = {card.uuid: card.free_bytes for card in find_machine().cards}
    sizes = []
    for index, (card, usable) in enumerate(zip(machine.cards, found["usable"], strict=True)):
        if usable is None:
            sizes.append(f"no room on GPU {index}")
            checkup.findings.append(
                Finding("busy-gpu", f"CUDA could not start on GPU {index}.", "Close what holds it.")
            )
            continue
        size = max(0, min(card.free_bytes, free_after.get(card.uuid, 0)) - usable)
        sizes.append(f"{format_size(size, fine=True)} on GPU {index}")
        measurements.remember_overhead(card, found["torch"], size)
        if size > (allowed := machine.default_overhead(card)):
            summary = f"CUDA takes {sizes[-1]}, more than the usual allowance of {format_size(allowed, fine=True)}."
            checkup.findings.append(
                Finding("overhead", summary, "Plan again: later plans allow for it.", severity="note")
            )
    checkup.seen["CUDA context"] = listed(sizes)


def _peers(checkup: Checkup, machine: Machine, measurements: Measurements, found: dict[tuple[int, int], str]) -> None:
    for (source, target), result in found.items():
        measurements.remember_peer(machine.cards[source], machine.cards[target], cast(PeerResult, result))
    checkup.seen["Peer copies"] = ", ".join(f"{a} to {b} {result}" for (a, b), result in found.items())
    faults = list(peer_findings(found))
    if faults:
        checkup.findings = [each for each in checkup.findings if each.cause != "peer-copy"] + faults
    elif set(found.values()) == {"ok"}:
        # A clean test removes the note that suspects the IOMMU, but not a fault that an earlier test found.
        checkup.findings = [each for each in checkup.findings if each.cause != "peer-copy" or each.severity == "fault"]


def _pinned(checkup: Checkup, measurements: Measurements, found: dict[str, Any]) -> None:
    size, refused = found.get("pinned", 0), found.get("refused", False)
    if "error" in found:
        checkup.seen["Pinned memory"] = f"not tested beyond {format_size(size)}: {found['error']}"
        return
    measurements.remember_pinned(size, refused=refused)
    checkup.seen["Pinned memory"] = f"refused after {format_size(size)}" if refused else f"at least {format_size(size)}"
    checkup.findings = [each for each in checkup.findings if each.cause != "pinned-memory"]
    if refused:
        checkup.findings.append(pinned_finding(size))
