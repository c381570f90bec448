"""Checks of this machine. Each gives a line on what it saw, and findings where something needs doing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from autosplit.common.errors import AutosplitError
from autosplit.common.text import listed
from autosplit.common.units import GIB, format_size
from autosplit.doctor.finding import Finding
from autosplit.hardware import find_machine
from autosplit.hardware.host import iommu_mode, system_ram, this_platform
from autosplit.hardware.machine import Machine
from autosplit.hardware.measurements import Measurements
from autosplit.hardware.pinned import WAYS_OUT, PinnedLimit
from autosplit.loaders import LOADERS
from autosplit.loaders.software import Software

_FALLBACK_FROM = (536, 40)  # the first Windows driver that spills into system RAM
_FALLBACK_SWITCH_FROM = (546, 1)  # the first that has a setting to turn that off
_LITTLE_RAM = 4 * GIB
_BUSY_SHARE = 0.25  # if other programs hold more of a card than this, it is a fault rather than a note


@dataclass
class Checkup:
    machine: Machine | None = None
    seen: dict[str, str] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)


def check_machine(software: Software, root: Path = Path("/")) -> Checkup:
    checkup = Checkup(seen={"Platform": this_platform()})
    try:
        machine = checkup.machine = find_machine()
    except AutosplitError as error:
        checkup.seen["Driver"] = "not usable"
        checkup.findings.append(_no_cards(str(error)))
    else:
        checkup.seen["Driver"] = machine.driver or "of an unknown release"
        for index, card in enumerate(machine.cards):
            checkup.seen[f"GPU {index}"] = (
                f"{card.name}, {format_size(card.free_bytes)} of {format_size(card.total_bytes)} free"
            )
        checkup.findings += [*_order(machine), *_busy_cards(machine), *_windows(machine), *_known_peer_faults(machine)]
    checkup.findings += [*_loaders(software, checkup.seen), *_ram(checkup), *_iommu(checkup, root)]
    return checkup


def _no_cards(message: str) -> Finding:
    problem, _, fix = message.partition(". ")
    if "CUDA_VISIBLE_DEVICES" in message:
        return Finding("card-order", f"{problem}.", fix)
    fixes = {
        "wsl2": "Install NVIDIA's driver in Windows, and none inside WSL2. Keep /usr/lib/wsl/lib on the library path.",
        "windows": "Install NVIDIA's driver, and see that nvidia-smi lists the cards.",
        "linux": "Install NVIDIA's driver, and reboot if it was updated. Start a container with --gpus all.",
    }
    return Finding("driver", f"{problem}.", f"{fixes[this_platform()]} Planning works without one, with --gpus 2x3090.")


def _order(machine: Machine) -> Iterator[Finding]:
    fix = "Write splits in the order shown here, or set CUDA_DEVICE_ORDER=PCI_BUS_ID to get nvidia-smi's."
    order = [card.smi_index or 0 for card in machine.cards]
    if order != sorted(order):
        summary = f"CUDA has the cards in another order than nvidia-smi, which numbers them {listed(order)}."
        yield Finding("card-order", summary, fix, severity="note")
    if machine.leaves_cards_out:
        fix = "See what nvidia-smi says of that card. A plan's CUDA_VISIBLE_DEVICES keeps the loader off it."
    yield from (Finding("card-order", warning, fix, severity="note") for warning in machine.warnings)


def _busy_cards(machine: Machine) -> Iterator[Finding]:
    for index, card in enumerate(machine.cards):
        if card.used_bytes >= GIB // 2:
            names = [f"{each.name} (PID {each.pid})" for each in card.processes]
            who = listed(names, most=4) or "programs that the driver does not name"
            where = "" if names or machine.platform == "linux" else " Windows' Task Manager lists them."
            yield Finding(
                "busy-gpu",
                f"{format_size(card.used_bytes)} of GPU {index} is held by {who}.",
                f"Close what you do not need.{where} A plan counts only the memory that is free.",
                severity="fault" if card.used_bytes > _BUSY_SHARE * card.total_bytes else "note",
            )


def _windows(machine: Machine) -> Iterator[Finding]:
    if machine.platform == "wsl2" and PinnedLimit.of(machine, None).source != "`autosplit doctor --probe`":
        yield Finding(
            "pinned-memory",
            "WSL2 limits pinned system RAM, on Windows 10 to between 0.5 and 2 GiB. Passing that limit prints "
            "'CUDA error: out of memory' with the card half empty.",
            "`autosplit doctor --probe` finds the limit. It matters for engines that offload to system RAM.",
            severity="note",
        )
    release = tuple(int(part) for part in (machine.driver or "").split(".") if part.isdecimal())
    if machine.platform != "linux" and (not release or release >= _FALLBACK_FROM):
        switch = "Set 'CUDA - Sysmem Fallback Policy' to 'Prefer No Sysmem Fallback' in NVIDIA's control panel"
        if release < _FALLBACK_SWITCH_FROM:
            switch += ", which needs driver 546.01"
        fix = f"{switch}."
        if machine.platform == "wsl2":
            fix += " WSL2 is reported to ignore that, so keep to a plan."
        yield Finding(
            "sysmem-fallback",
            "This driver spills to system RAM when a card is full, so a load that is too large crawls "
            "instead of failing.",
            fix,
            severity="note",
        )


def _known_peer_faults(machine: Machine) -> Iterator[Finding]:
    measurements, cards = Measurements(machine), list(enumerate(machine.cards))
    results = {(i, j): measurements.peer(a, b) for i, a in cards for j, b in cards if i != j}
    yield from peer_findings(results)


def peer_findings(results: Mapping[tuple[int, int], str]) -> Iterator[Finding]:
    faults = [
        f"{result} from GPU {a} to GPU {b}" for (a, b), result in results.items() if result in ("corrupt", "hung")
    ]
    if faults:
        yield Finding(
            "peer-copy",
            f"Direct copies were {listed(faults)} when tested, which makes a split model write gibberish.",
            "`autosplit run` and autosplit.load send them through RAM. To cure it, boot with iommu=pt or turn the "
            "IOMMU off, or try another driver.",
        )


def pinned_finding(size: int) -> Finding:
    return Finding(
        "pinned-memory",
        f"Only {format_size(size)} of system RAM could be pinned. Engines that offload to system RAM need more.",
        f"`autosplit offload` and `autosplit plan` now keep to that. {WAYS_OUT}.",
    )


def _loaders(software: Software, seen: dict[str, str]) -> Iterator[Finding]:
    packages = [loader.package for loader in LOADERS.values() if software.release(loader.package)]
    libraries = [name for name in ("torch", "flash-attn", "xformers") if software.release(name)]
    seen["Loaders"] = ", ".join(f"{name} {software.release(name)}" for name in packages + libraries) or "none"
    if not packages:
        fix = "If yours is in another environment, give its Python with --python. A split depends on its releases."
        yield Finding("loaders", "No loader is installed in this Python.", fix, severity="note")
    elif not software.release("torch") or "+cpu" in (software.release("torch") or ""):
        yield Finding("loaders", "The loaders have no CUDA build of PyTorch.", "Install one, as pytorch.org shows.")
    for loader in LOADERS.values():
        version = software.version(loader.package)
        if version and ".".join(map(str, version)) not in loader.checked_releases:
            summary = f"autosplit was checked against {loader.package} {listed(loader.checked_releases)}, not yours."
            yield Finding(
                "loaders", summary, "Try a plan with `autosplit verify` before you rely on it.", severity="note"
            )


def _ram(checkup: Checkup) -> Iterator[Finding]:
    memory = system_ram()
    swap = "an unknown amount" if memory.swap is None else format_size(memory.swap)
    checkup.seen["RAM"] = f"{format_size(memory.available)} of {format_size(memory.total)} available, {swap} of swap"
    cards = sum(card.total_bytes for card in checkup.machine.cards) if checkup.machine else 0
    if memory.available < _LITTLE_RAM:
        fix = "Close other programs or add swap. Under WSL2, raise memory= in .wslconfig; in a container, its limit."
        yield Finding(
            "host-memory",
            f"Only {format_size(memory.available)} of RAM is available, and loading passes through it.",
            fix,
        )
    elif this_platform() == "windows" and memory.swap is not None and memory.total + memory.swap < cards:
        summary = (
            "RAM and page file together are smaller than the cards, and Windows backs what is on a card with them."
        )
        yield Finding(
            "host-memory",
            summary,
            f"Enlarge the page file by at least {format_size(cards - memory.total - memory.swap)}.",
        )


def _iommu(checkup: Checkup, root: Path) -> Iterator[Finding]:
    if this_platform() != "linux":
        return
    checkup.seen["IOMMU"] = mode = iommu_mode(root)
    if mode == "translating" and checkup.machine and len(checkup.machine.cards) > 1:
        yield Finding(
            "peer-copy",
            "The IOMMU is translating addresses, which can silently corrupt direct copies between cards.",
            "`autosplit doctor --probe` tests them. If they fail, boot with iommu=pt or turn the IOMMU off.",
            severity="note",
        )
