"""The speed of generation with a split, for choosing between plans that all fit.

There is an estimate only for what published runs cover. docs/choosing.md has the method and its errors.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from autosplit.hardware.machine import Card
from autosplit.loaders.contract.layout import CPU
from autosplit.loaders.contract.speed import Reads, SpeedModel
from autosplit.solver.planner import Planner
from autosplit.solver.verdict import Verdict

USUAL_RAM_BANDWIDTH = 70  # GB/s: the geometric mean of two channels of DDR4-3200 and of DDR5-6000
CLEARLY_FASTER = 1.15  # beyond the error that is usual for the ratio of two estimates on one machine
_GENERATIONS_WITH_RUNS = ((7, 5), (8, 6), (8, 9), (12, 0))  # Turing to Blackwell, without the data centres' chips


class Speed(NamedTuple):
    """Tokens per second. Either is None where it is unknown."""

    empty: float | None = None  # at the start of the context
    full: float | None = None
    uses_ram: bool = False


def speed_of(planner: Planner, verdict: Verdict) -> Speed:
    empty = tokens_per_second(planner, verdict)
    full = tokens_per_second(planner, verdict, verdict.settings.context)
    return Speed(empty, full, empty is not None and bool(planner.loader.in_ram(verdict.settings)))


def tokens_per_second(planner: Planner, verdict: Verdict, depth: int = 0) -> float | None:
    """With `depth` tokens in the context."""
    loader, settings = planner.loader, verdict.settings
    drafts = settings.mtp or planner.deployment.companion("draft")
    if not (verdict.fits and loader.info.speed) or drafts or settings.tensor_parallel or settings.batch > 1:
        return None
    if not (reads := loader.reads(settings, verdict.shown.layout, depth)):
        return None
    in_ram = reads.get(CPU, Reads())
    on_cards = [
        (each.nbytes, planner.budgets[device.ordinal].card)
        for device, each in reads.items()
        if device.ordinal is not None and each.nbytes
    ]
    if not all(_has_published_runs(card) for _, card in on_cards) or (in_ram.nbytes and _reads_disk(planner, verdict)):
        return None
    bytes_and_bandwidths = [(nbytes, card.bandwidth or 0) for nbytes, card in on_cards]
    ram_bandwidth = planner.policy.ram_bandwidth or USUAL_RAM_BANDWIDTH
    layers = len(loader.model.trunk)
    return round(1 / seconds_per_token(loader.info.speed, bytes_and_bandwidths, layers, in_ram, ram_bandwidth), 1)


def seconds_per_token(
    model: SpeedModel, on_cards: Sequence[tuple[int, float]], layers: int, in_ram: Reads, ram_bandwidth: float
) -> float:
    """The devices work in turn, so their times add up. `on_cards` has each card's bytes and its bandwidth."""
    seconds = layers * model.card.seconds_per_layer
    seconds += sum(model.card.seconds_to_read(nbytes, bandwidth) for nbytes, bandwidth in on_cards)
    if model.ram:
        seconds += in_ram.layers * model.ram.seconds_per_layer + model.ram.seconds_to_read(in_ram.nbytes, ram_bandwidth)
    return seconds


def fastest_first(speeds: Sequence[float | None]) -> list[int]:
    """An order for choices that are already in order of preference. One moves up only if it is clearly faster.

    Those of unknown speed keep their places.
    """
    waiting = {position: speed for position, speed in enumerate(speeds) if speed}
    order = []
    for position, speed in enumerate(speeds):
        if speed:
            fast_enough = max(waiting.values()) / CLEARLY_FASTER
            order.append(next(each for each in waiting if waiting[each] > fast_enough))
            del waiting[order[-1]]
        else:
            order.append(position)
    return order


def _has_published_runs(card: Card) -> bool:
    return card.is_local_cuda and bool(card.bandwidth) and card.capability in _GENERATIONS_WITH_RUNS


def _reads_disk(planner: Planner, verdict: Verdict) -> bool:
    ram = planner.loader.target.available_ram()
    return ram is not None and ram < planner.ram_bytes(verdict.settings)
