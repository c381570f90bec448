"""What a plan was made from, which applying, verifying and saving it need."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import permutations
from typing import TYPE_CHECKING, cast

from autosplit.adapters.recipe import Recipe
from autosplit.hardware.machine import Machine
from autosplit.hardware.measurements import Measurements, PeerResult
from autosplit.loaders.contract.layout import Placement
from autosplit.loaders.software import Software
from autosplit.options import Options, value_of
from autosplit.profiler.model.spec import ModelSpec

if TYPE_CHECKING:
    from logging import Logger

    from autosplit.adapters.base import Adapter

PeerResults = dict[tuple[int, int], PeerResult]


def log() -> Logger:
    """logging is imported on demand, as the adapters are, because the plan command needs neither."""
    import logging

    return logging.getLogger("autosplit")


def adapter_for(recipe: Recipe) -> Adapter:
    from autosplit.adapters import table

    return table.adapter_for(recipe)


@dataclass(frozen=True)
class Origin:
    options: Options
    model: ModelSpec
    machine: Machine
    software: Software
    recipe: Recipe  # its peer fix goes by earlier tests. Planning runs none
    placement: Placement
    draft: ModelSpec | None = None
    has_longer_cache: bool = False  # than the context needs, and the split holds only with it

    @cached_property
    def adapter(self) -> Adapter:
        """The adapter for a load in this process. Copies between the cards are tested first, if they have not been."""
        adapter_for(self.recipe).require()
        measurements = Measurements(self.machine)
        recipe, _ = self.with_peers_tested(sys.executable, measurements, again=False)
        for warning in measurements.warnings:
            log().warning(warning)
        return adapter_for(recipe)

    def with_peers_tested(self, python: str, measurements: Measurements, *, again: bool) -> tuple[Recipe, PeerResults]:
        if value_of(self.options, "peer_fix") is not None or not (
            self.machine.live and adapter_for(self.recipe).in_python
        ):
            return self.recipe, {}
        from autosplit.adapters.peer_probe import probe

        cards = self.machine.cards
        results = known_peers(measurements, self.machine, self.recipe.used_cards)
        wanted = [pair for pair, result in results.items() if again or result == "not tested"]
        for (source, target), found in probe(python, wanted, self.recipe.env).items():
            measurements.remember_peer(cards[source], cards[target], cast(PeerResult, found))
        results = known_peers(measurements, self.machine, self.recipe.used_cards)
        for (source, target), result in results.items():
            if result != "ok":
                log().info("Direct copies from GPU %d to GPU %d: %s. They go through RAM.", source, target, result)
        return replace(self.recipe, peer_fix=needs_fix(results)), results


def card_order(machine: Machine) -> dict[str, str]:
    """The variable that fixes the cards' numbers where they are in doubt. UUIDs do so under any CUDA_DEVICE_ORDER."""
    return machine.visible_devices if machine.local.cards_differ or machine.leaves_cards_out else {}


def stage_order(machine: Machine, stages: Sequence[int]) -> dict[str, str]:
    """The variable that gives a pipeline just these cards, by nvidia-smi's numbers. Described ones are numbered so."""
    if list(stages) == list(range(len(machine.cards))) and not any(card.uuid for card in machine.cards):
        return {}
    words = []
    for index in stages:
        card = machine.cards[index]
        words.append(card.uuid or str(index) if card.smi_index is None or card.is_mig_slice else str(card.smi_index))
    return {"CUDA_VISIBLE_DEVICES": ",".join(words)}


def known_peers(measurements: Measurements, machine: Machine, used: list[int]) -> PeerResults:
    return {(a, b): measurements.peer(machine.cards[a], machine.cards[b]) for a, b in permutations(used, 2)}


def needs_fix(results: PeerResults) -> bool:
    return any(result != "ok" for result in results.values())
