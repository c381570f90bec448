"""A plan for the same context that is clearly faster than the one that was asked for."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from autosplit.api.budgets import fastest_card, with_only_card
from autosplit.api.confirming import costs_changed_on_a_closer_look
from autosplit.api.request import Request
from autosplit.api.solving import best_verdict
from autosplit.loaders.contract.settings import Settings
from autosplit.solver.planner import Planner
from autosplit.solver.remedies import Remedy
from autosplit.solver.speed import CLEARLY_FASTER, tokens_per_second
from autosplit.solver.verdict import Verdict

# Where there is no estimate, by how much less time the cards must take to read their weights. A loader's fixed costs
# take a part of any such gain.
_CLEARLY_LESS_READING = 1.3


class _Change(NamedTuple):
    request: Request
    settings: Settings
    flags: tuple[str, ...] = ()


def faster_plan(request: Request, verdict: Verdict) -> Remedy | None:
    """A Q8 cache costs a little precision, so it is offered only if it clearly beats the plans without it."""
    loader = request.loader
    if not verdict.fits or verdict.settings.tensor_parallel or loader.info.fills_cards or loader.basis == "asked":
        return None
    best, best_gain = None, 1.0
    for change in _changes(request, verdict):
        other = best_verdict(change.request, change.settings)
        if costs_changed_on_a_closer_look(change.request.planner, other):
            other = best_verdict(change.request, change.settings)
        gain, clear = _gain(request, verdict, other)
        if gain >= best_gain * clear:
            best, best_gain = (change, other), gain
    if best is None:
        return None
    change, other = best
    same_context = () if request.asked_context else ("--context", str(verdict.settings.context))
    speed, uses_ram = tokens_per_second(request.planner, other), bool(loader.in_ram(other.settings))
    return Remedy(_describe(request, verdict, other), (*change.flags, *same_context), speed, uses_ram)


def _changes(request: Request, verdict: Verdict) -> Iterator[_Change]:
    """With the cache as it is, and then with Q8. There are none where all weights are on the fastest cards."""
    planner, loader = request.planner, request.loader
    speeds = [budget.card.bandwidth or 0 for budget in planner.budgets]
    uses_slower_card = all(speeds) and any(speeds[card] < max(speeds) for card in verdict.used_cards)
    if not (uses_slower_card or loader.in_ram(verdict.settings)) or planner.policy.last_resorts:
        return
    change = _Change(request, request.settings_at(verdict.settings.context))
    if change.settings.cpu_moe and not planner.policy.free_offloads and loader.info.speed:
        free_to_offload = planner.changed(policy=planner.policy._replace(free_offloads=frozenset({"cpu_moe"})))
        change = _changed(change, free_to_offload, "--cpu-moe", "auto")
        change = change._replace(settings=replace(change.settings, cpu_moe=0))
    changes = [change]
    with_q8 = next((each for each in loader.variants(change.settings).caches if each.cache.startswith("q8")), None)
    if with_q8 and change.settings.cache == "fp16":
        changes.append(_Change(change.request, with_q8, (*change.flags, "--cache", with_q8.cache)))
    may_choose_cards = uses_slower_card and request.options.get("only_gpu") is None
    for each in map(_fastest_card_first, changes) if may_choose_cards else changes:
        if each.flags:
            yield each


def _fastest_card_first(change: _Change) -> _Change:
    """Alone, if it holds the model."""
    planner = change.request.planner
    if (card := fastest_card(planner.budgets)) is not None:
        alone = planner.changed(with_only_card(planner.budgets, card))
        if alone.fits(change.settings):
            return _changed(change, alone, "--only-gpu", str(card))
    if planner.policy.strategy == "speed":
        return change
    return _changed(change, planner.changed(policy=planner.policy._replace(strategy="speed")), "--strategy", "speed")


def _changed(change: _Change, planner: Planner, *flags: str) -> _Change:
    return _Change(replace(change.request, planner=planner), change.settings, (*change.flags, *flags))


def _gain(request: Request, verdict: Verdict, other: Verdict) -> tuple[float, float]:
    """How many times as fast the other is, and the least gain that can be trusted."""
    own_speed, other_speed = (tokens_per_second(request.planner, each) for each in (verdict, other))
    if own_speed and other_speed:
        return other_speed / own_speed, CLEARLY_FASTER
    if not other.fits or request.loader.in_ram(verdict.settings):
        return 0, _CLEARLY_LESS_READING
    return _reading_time(request, verdict) / _reading_time(request, other), _CLEARLY_LESS_READING


def _reading_time(request: Request, verdict: Verdict) -> float:
    costs = zip(verdict.order, verdict.shown.costs, strict=True)
    return sum(cost.weights / (request.planner.budgets[card].card.bandwidth or 1) for card, cost in costs if cost)


def _describe(request: Request, verdict: Verdict, other: Verdict) -> str:
    loader, budgets, used = request.loader, request.planner.budgets, other.used_cards
    if other.settings.cache != verdict.settings.cache:
        return f"Faster with a Q8 cache on GPU {used[0]}" if len(used) == 1 else "Faster with a Q8 cache"
    if loader.in_ram(other.settings):
        return "Faster with less in RAM"
    if len(used) == 1:
        return f"Faster on GPU {used[0]} alone"
    if loader.in_ram(verdict.settings):
        return "Faster on the cards alone"
    return f"Faster with more on GPU {max(used, key=lambda card: budgets[card].card.bandwidth or 0)}"
