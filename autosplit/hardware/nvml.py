"""Reading this machine's cards through NVML. All workarounds for the driver's quirks are in this module."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pynvml

from autosplit.common.errors import AutosplitError, OptionError
from autosplit.hardware import cuda_order
from autosplit.hardware.catalogue import card_of_size, hidden_bytes, short_name
from autosplit.hardware.host import process_name, this_platform
from autosplit.hardware.machine import Card, GpuProcess, Machine

_DESCRIBE = "Or describe the cards instead, for example with --gpus 2x3090 or --gpus 24GB,12GB."


def read_machine() -> Machine:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise OptionError(f"No working NVIDIA driver was found ({error}). Install one.", _DESCRIBE) from None
    try:
        cards = [_read_card(index) for index in range(pynvml.nvmlDeviceGetCount())]
        addresses = [_pci_address(index) for index in range(len(cards))]
        driver = _optional(pynvml.nvmlSystemGetDriverVersion)
    except pynvml.NVMLError as error:
        raise OptionError(
            f"The NVIDIA driver failed while reading the cards ({error}). See what nvidia-smi says.", _DESCRIBE
        ) from None
    finally:
        _optional(pynvml.nvmlShutdown)
    if not cards:
        raise OptionError("The NVIDIA driver shows no cards. See what nvidia-smi says.", _DESCRIBE)
    return _in_cuda_order(Machine(tuple(cards), this_platform(), driver and _text(driver), live=True), addresses)


def free_bytes_by_uuid() -> dict[str, int]:
    """A quick reading, for watching another program. Empty if the driver does not answer."""
    try:
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return {_text(pynvml.nvmlDeviceGetUUID(each)): pynvml.nvmlDeviceGetMemoryInfo(each).free for each in handles}
    except pynvml.NVMLError:
        return {}
    finally:
        _optional(pynvml.nvmlShutdown)


def _in_cuda_order(machine: Machine, addresses: list[tuple[int, ...] | None]) -> Machine:
    uuids = [card.uuid or "" for card in machine.cards]
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    if mask and mask.startswith("MIG-"):
        raise OptionError("autosplit cannot read MIG slices. Unset CUDA_VISIBLE_DEVICES.", _DESCRIBE)
    order = cuda_order.apply_visible_devices(mask, uuids)
    warnings = []
    # CUDA puts the fastest card first by a rule that it doesn't publish. Among equal cards it keeps NVML's order.
    order_is_fixed = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or (mask or "").startswith("GPU-")
    if order and machine.cards_differ and not order_is_fixed:
        if answer := cuda_order.ask_driver(addresses):
            order = answer
        else:
            warnings.append(
                "CUDA did not tell its order of the cards, so nvidia-smi's is used. "
                "Set CUDA_DEVICE_ORDER=PCI_BUS_ID for the loader to make the two agree."
            )
    if not order:
        raise AutosplitError(
            f"CUDA_VISIBLE_DEVICES={mask!r} hides every card from CUDA. "
            f"Unset it, or list distinct numbers from 0 to {len(uuids) - 1}."
        )
    if mask and len(order) < len([entry for entry in mask.split(",") if entry.strip()]):
        warnings.append(f"CUDA stops reading CUDA_VISIBLE_DEVICES={mask} at entry {len(order) + 1}, which is no card.")
    return replace(machine, cards=tuple(machine.cards[index] for index in order), warnings=tuple(warnings))


def _read_card(index: int) -> Card:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    name = short_name(_text(pynvml.nvmlDeviceGetName(handle)))
    # Both versions of the query agree on `free`. Only version 2 leaves the driver's reserved memory out of `used`.
    if memory := _optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2):
        used = memory.used
    else:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        used = max(0, memory.used - hidden_bytes(memory.total))
    capability = _optional(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
    known = card_of_size(name, memory.total)
    return Card(
        name=name,
        total_bytes=memory.total,
        free_bytes=memory.free,
        uuid=_text(pynvml.nvmlDeviceGetUUID(handle)),
        capability=(capability[0], capability[1]) if capability else None,
        bandwidth=known.bandwidth or _bandwidth(handle),
        used_bytes=used,
        processes=_processes(handle),
        smi_index=index,
        cores=_optional(lambda: pynvml.nvmlDeviceGetNumGpuCores(handle)) or known.cores,
    )


def _pci_address(index: int) -> tuple[int, ...] | None:
    info = _optional(pynvml.nvmlDeviceGetPciInfo, pynvml.nvmlDeviceGetHandleByIndex(index))
    return (info.domain, info.bus, info.device) if info else None


def _bandwidth(handle: Any) -> int | None:
    bits = _optional(pynvml.nvmlDeviceGetMemoryBusWidth, handle)
    megahertz = _optional(pynvml.nvmlDeviceGetMaxClockInfo, handle, pynvml.NVML_CLOCK_MEM)
    return 2 * megahertz * bits // 8000 if bits and megahertz else None  # two transfers a cycle


def _processes(handle: Any) -> tuple[GpuProcess, ...]:
    found = {}
    for query in (pynvml.nvmlDeviceGetGraphicsRunningProcesses, pynvml.nvmlDeviceGetComputeRunningProcesses):
        for process in _optional(query, handle) or []:
            command = _text(_optional(pynvml.nvmlSystemGetProcessName, process.pid) or "")
            name = process_name(process.pid) or re.split(r"[\\/]", command)[-1] or "unknown program"
            found[process.pid] = GpuProcess(process.pid, name, process.usedGpuMemory)
    return tuple(sorted(found.values(), key=lambda process: -(process.used_bytes or 0)))


def _optional(query: Callable[..., Any], *args: Any) -> Any:
    """Return a query's result, or None if it fails. Many are unsupported under WSL2, on Windows or by old drivers."""
    try:
        return query(*args)
    except Exception:  # not only NVMLError: pynvml raises another class if the driver is older than pynvml
        return None


def _text(value: str | bytes) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value
