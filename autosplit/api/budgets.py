"""From the options and the machine to what each card has for the models."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby

from autosplit.common.errors import AutosplitError
from autosplit.hardware.machine import Machine
from autosplit.hardware.measurements import Measurements
from autosplit.loaders.contract.loader import AnyLoader
from autosplit.loaders.contract.settings import Settings
from autosplit.options import Options, free_offloads, sizes_of, value_of
from autosplit.solver.budget import CardBudget
from autosplit.solver.layer_split import Policy


def usual_overheads(loader: AnyLoader, settings: Settings, measurements: Measurements) -> list[int]:
    """What CUDA takes of each card, going by a measurement or else by our allowance and the loader's margins."""
    torch, program = loader.target.software.release("torch"), measured_as(loader, settings)
    overheads = []
    for index, card in enumerate(loader.target.cards):
        is_measured = measurements.overhead(card, torch, program) is not None
        margins = 0 if is_measured else sum(loader.extra_overhead(index, settings).values())
        overheads.append(measurements.overhead_to_plan(card, torch, program) + margins)
    return overheads


def measured_as(loader: AnyLoader, settings: Settings) -> str | None:
    """The name under which a program's overhead is remembered. A run without CUDA graphs says nothing of theirs."""
    return None if loader.info.uses_torch else ", ".join([loader.info.name, *loader.extra_overhead(0, settings)])


def budgets_from(options: Options, machine: Machine, usual_overheads: Sequence[int]) -> list[CardBudget]:
    cards = len(machine.cards)
    overheads = sizes_of(options, "overhead", cards) or usual_overheads
    budgets = map(CardBudget, machine.cards, overheads, sizes_of(options, "reserve", cards) or [0] * cards)
    usable = [_never_short(budget) if budget.card.server else budget for budget in budgets]
    if (only := value_of(options, "only_gpu")) is None:
        return usable
    if only >= cards:
        raise AutosplitError(f"--only-gpu: there is no GPU {only}. `autosplit gpus` lists them, from 0 to {cards - 1}.")
    return with_only_card(usable, only)


def fastest_card(budgets: Sequence[CardBudget]) -> int | None:
    """Of this machine's that the loader can use. Among equals, it is the one with the most room."""
    usable = [index for index, budget in enumerate(budgets) if not (budget.why_unusable or budget.card.server)]
    return max(usable, key=lambda index: (budgets[index].card.bandwidth or 0, budgets[index].available), default=None)


def with_only_card(budgets: Sequence[CardBudget], card: int) -> list[CardBudget]:
    return [budget._replace(is_left_out=index != card) for index, budget in enumerate(budgets)]


def _never_short(budget: CardBudget) -> CardBudget:
    """A full card of an RPC server stays empty. Unlike a local one it fails no load, since it is open already."""
    overhead = min(budget.overhead, budget.free)
    return budget._replace(overhead=overhead, reserve=min(budget.reserve, budget.free - overhead))


def with_remote_cards_last(policy: Policy, options: Options, machine: Machine) -> Policy:
    """Each server is used only if the cards before it do not suffice, unless a strategy says otherwise."""
    if value_of(options, "strategy") in ("speed", "spread"):
        return policy
    by_server = groupby(range(len(machine.cards)), lambda index: machine.cards[index].server)
    _, *later = (tuple(cards) for _, cards in by_server)
    return policy._replace(last_resorts=tuple(later))


def policy_from(options: Options, *, cards_differ: bool) -> Policy:
    """Beside a draft, which goes to the slowest card, the main model goes to the fastest ones by default."""
    usual = "speed" if options.get("draft") and cards_differ else "balanced"
    return Policy(
        value_of(options, "strategy") or usual,
        value_of(options, "reserve_last") or 0,
        free_offloads=free_offloads(options),
        ram_bandwidth=value_of(options, "ram_bandwidth"),
    )
