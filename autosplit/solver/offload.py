"""The least of a model that has to stay in system RAM, found together with the split."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from autosplit.loaders.contract.settings import Settings
from autosplit.solver.planner import Planner
from autosplit.solver.search import last_true, last_true_learning
from autosplit.solver.speed import fastest_first, tokens_per_second
from autosplit.solver.verdict import Verdict


def first_that_fits(steps: Sequence[Settings], fits: Callable[[Settings], bool]) -> int:
    """A position in steps that need less and less. It is the last if none fits."""
    return len(steps) - 1 - last_true(lambda back: fits(steps[-1 - back]), 0, len(steps) - 1)


def plan_with_least_offload(planner: Planner, settings: Settings) -> Verdict:
    """`Planner.plan`, where the policy leaves the offload to us. A miss is the one with the most offload.

    Of the loader's ways to offload, we take the one that leaves the least in system RAM, or a clearly faster one.
    """
    if planner.fits(settings):
        return planner.plan(settings)
    starts = settings, *planner.loader.offload_starts(settings, planner.policy.free_offloads)
    verdicts = [_least_offload_from(planner, start) for start in starts]
    fitting = sorted((each for each in verdicts if each.fits), key=lambda each: planner.ram_bytes(each.settings))
    if not fitting:
        return verdicts[0]
    return fitting[fastest_first([tokens_per_second(planner, each) for each in fitting])[0]]


def least_whole_offload(planner: Planner, settings: Settings, free: Collection[str]) -> Settings | None:
    """Only whole layers or all their experts, which is much quicker to find. None if no offload fits."""
    steps = planner.loader.offloads(settings, free)
    kept = last_true_learning(
        lambda count: planner.fits(steps[-count]), lambda count: planner.seems_to_fit(steps[-count]), 0, len(steps)
    )
    return steps[-kept] if kept else None


def _least_offload_from(planner: Planner, settings: Settings) -> Verdict:
    """The loader's steps move whole layers or all their experts, which can leave almost a layer free on every card.

    So we then go back a step at a time, and make up for it with a part of one layer on each card. Last, a card that
    still has room takes parts of other cards' layers.
    """
    if not (offloads := planner.loader.offloads(settings, planner.policy.free_offloads)):
        return planner.plan(settings)
    position = first_that_fits(offloads, planner.fits)
    best = coarse = planner.plan(offloads[position])
    if not coarse.fits:
        return coarse
    for step in reversed([settings, *offloads[:position]]):
        if (verdict := _with_parts_in_ram(planner, step, coarse)) is None:
            break
        if verdict.fits and planner.ram_bytes(verdict.settings) < planner.ram_bytes(best.settings):
            best = verdict
    for card in range(len(planner.budgets)):
        while fuller := _with_part_from_ram(planner, best, card):
            best = fuller
    return best


def most_offload_within_ram(planner: Planner, settings: Settings) -> Settings:
    steps = [settings, *planner.loader.offloads(settings, planner.policy.free_offloads)]
    ram = planner.loader.target.available_ram() or 0
    return steps[last_true(lambda position: planner.ram_bytes(steps[position]) <= ram, 0, len(steps) - 1)]


def judge_with_least_offload(planner: Planner, settings: Settings, split: str) -> Verdict:
    """For a given split. More offload can move its blocks to other cards, so every step is tried in turn."""
    for step in (settings, *planner.loader.offloads(settings, planner.policy.free_offloads)):
        if (verdict := planner.judge(step, split)).fits:
            break
    return verdict


def _with_parts_in_ram(planner: Planner, settings: Settings, coarse: Verdict) -> Verdict | None:
    """Fills the cards in turn. Each takes one block more than it holds, and leaves a part of a block in system RAM."""
    blocks, last_card = planner.main_beside(coarse, settings).costs.on_cards, len(planner.budgets) - 1
    start, stops = blocks.start, []
    for card in range(last_card + 1):
        stop = planner.main_beside(coarse, settings).furthest_stop(card, start)
        wanted = range(start, blocks.stop if card == last_card else stop + 1)
        if stop < blocks.stop and (lighter := _least_part_in_ram(planner, coarse, settings, card, wanted)):
            settings, stop = lighter, wanted.stop
        stops.append(start := stop)
    if start < blocks.stop:
        return None
    return planner.main_beside(coarse, settings).ask_for(tuple(stops))._replace(companions=coarse.companions)


def _least_part_in_ram(planner: Planner, coarse: Verdict, settings: Settings, card: int, run: range) -> Settings | None:
    """Settings with which the card holds the run. Blocks differ in size, so one of each size is tried."""
    shortfall = planner.main_beside(coarse, settings).least_shortfall(card, run)
    by_size = {part.nbytes: part for block in reversed(run) for part in planner.loader.parts_in_ram(settings, block)}
    for size in sorted(size for size in by_size if size >= shortfall):
        if planner.main_beside(coarse, by_size[size].settings).holds(card, run):
            return by_size[size].settings
    return None


def _with_part_from_ram(planner: Planner, verdict: Verdict, card: int) -> Verdict | None:
    """The same placement, with the largest part that the card has room for. Unused cards are left alone."""
    shown = verdict.shown
    if not (cost := shown.costs[card]) or not cost.weights:
        return None
    for part in planner.loader.parts_from_ram(verdict.settings, card):
        if part.nbytes <= (shown.headroom[card] or 0):
            fuller = planner.main_beside(verdict, part.settings).ask_for(shown.placement)
            if fuller.fits:
                return fuller._replace(companions=verdict.companions)
    return None
