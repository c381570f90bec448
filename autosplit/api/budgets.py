"""From the options and the machine to what each card has for the models."""

from __future__ import annotations

from collections.abc import Sequence

from autosplit.hardware.machine import Machine
from autosplit.options import Options, free_offloads, sizes_of, value_of
from autosplit.solver.budget import CardBudget
from autosplit.solver.layer_split import Policy


def budgets_from(options: Options, machine: Machine, usual_overheads: Sequence[int]) -> list[CardBudget]:
    cards = len(machine.cards)
    overheads = sizes_of(options, "overhead", cards) or usual_overheads
    return list(map(CardBudget, machine.cards, overheads, sizes_of(options, "reserve", cards) or [0] * cards))


def policy_from(options: Options, *, cards_differ: bool) -> Policy:
    """Beside a draft, which goes to the slowest card, the main model goes to the fastest ones by default."""
    usual = "speed" if options.get("draft") and cards_differ else "balanced"
    return Policy(
        value_of(options, "strategy") or usual,
        value_of(options, "reserve_last") or 0,
        free_offloads=free_offloads(options),
    )
