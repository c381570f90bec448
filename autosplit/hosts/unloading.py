"""The machine as it will be once the host has unloaded its model.

A look ahead plans from this in the same way as the real plan does later, so the two agree if this is right.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from autosplit.hardware.machine import Card, GpuProcess, Holding, Machine


def without_model(machine: Machine, pid: int, holdings: Mapping[int, Holding]) -> tuple[Machine, dict[int, Holding]]:
    """For a model in the host's own process. Returns the machine, and what that process will still hold."""
    cards, remaining = list(machine.cards), {}
    for index, card in enumerate(machine.cards):
        if (holding := holdings.get(index)) is None:
            continue
        remaining[index] = Holding(holding.free + holding.releasable, holding.reserved - holding.releasable)
        is_shown_by_nvml = card.free_bytes - holding.free < holding.reserved  # NVML can lag behind CUDA
        if is_shown_by_nvml:
            processes = (_smaller_by(each, holding.releasable) if each.pid == pid else each for each in card.processes)
            cards[index] = _after_freeing(card, holding.releasable, processes)
    return replace(machine, cards=tuple(cards)), remaining


def without_server(
    machine: Machine, pid: int, holdings: Mapping[int, Holding], free_before_load: Sequence[int]
) -> tuple[Machine, dict[int, Holding]]:
    """The same for a model in a child of the host, such as llama-server.

    Where NVML does not say what a process holds, the child gets all that was taken since `free_before_load` was read.
    """
    children = _children_of(pid)
    sizes = [sum(each.used_bytes or 0 for each in card.processes if each.pid in children) for card in machine.cards]
    if not any(sizes):
        sizes = [card.used_bytes for card in machine.cards]
        if len(free_before_load) == len(sizes):
            sizes = [max(0, free - card.free_bytes) for free, card in zip(free_before_load, machine.cards, strict=True)]
    cards, remaining = [], {}
    for index, (card, size) in enumerate(zip(machine.cards, sizes, strict=True)):
        cards.append(_after_freeing(card, size, (each for each in card.processes if each.pid not in children)))
        if holding := holdings.get(index):
            remaining[index] = Holding(holding.free + size, holding.reserved)
    return replace(machine, cards=tuple(cards)), remaining


def _after_freeing(card: Card, size: int, processes: Iterable[GpuProcess]) -> Card:
    free, used = card.free_bytes + size, max(0, card.used_bytes - size)
    return replace(card, free_bytes=free, used_bytes=used, processes=tuple(processes))


def _smaller_by(process: GpuProcess, size: int) -> GpuProcess:
    return replace(process, used_bytes=max(0, process.used_bytes - size)) if process.used_bytes else process


def _children_of(pid: int) -> set[int]:
    import psutil

    try:
        return {child.pid for child in psutil.Process(pid).children(recursive=True)}
    except psutil.Error:
        return set()
