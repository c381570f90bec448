"""The search for the longest context."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

from autosplit.common.units import MOST_TOKENS, PAGE_TOKENS, round_up
from autosplit.loaders.contract.layout import Placement, runs
from autosplit.loaders.contract.settings import Settings
from autosplit.solver.layer_split import LayerSplit
from autosplit.solver.planner import Planner
from autosplit.solver.search import last_true, last_true_learning

_FINEST_STEP, _COARSEST_STEP = 16, PAGE_TOKENS
_STEPS_PER_DOUBLING = 64  # rounding costs at most a 64th of the context


def longest_context(planner: Planner, settings: Settings, up_to: int | None = None) -> int:
    """0 if even the shortest doesn't fit."""
    limit = min(planner.context_limit(settings), up_to or MOST_TOKENS)
    return longest(planner, lambda tokens: replace(settings, context=tokens), limit)


def longest(planner: Planner, settings_for: Callable[[int], Settings], limit: int) -> int:
    """The most tokens, on a grid of round numbers or `limit` itself, whose settings fit."""
    top = last_true(lambda step: _grid(step) < limit, 0, MOST_TOKENS) + 1

    def tokens(step: int) -> int:
        return min(round_up(_grid(step), planner.loader.info.context_step), limit)

    def at(step: int) -> Settings:
        return settings_for(tokens(step))

    def seems_to_fit(step: int) -> bool:
        return _rough(planner, at(step)).fullest is not None

    def hasty(step: int) -> Settings:
        return replace(at(step), hastily=planner.loader.can_cost_hastily(at(step)))

    if len(planner.costs(at(top))[0].models) > 1:  # which holds the cards back, so no one placement can be followed
        return tokens(last_true_learning(lambda step: planner.fits(at(step)), seems_to_fit, 0, top))
    ceiling = _ceiling(planner, hasty, top)
    return tokens(last_true(lambda step: planner.fits(at(step)), 0, ceiling, ceiling))


def _rough(planner: Planner, settings: Settings) -> LayerSplit:
    return LayerSplit(planner.main_costing, settings, planner.budgets, planner.policy, rough=True)


def _ceiling(planner: Planner, at: Callable[[int], Settings], top: int) -> int:
    """After this step nothing has room. Following a placement as far as it holds spares a search at each step."""
    rough = cache(partial(_rough, planner))

    def exact(settings: Settings) -> LayerSplit:
        if len(planner.deployment.with_own_split) == 1:
            return planner.main_split(settings)
        return LayerSplit(planner.main_costing, settings, planner.budgets, planner.policy)

    def holds(search: Callable[[Settings], LayerSplit], run: tuple[int, int, int], step: int) -> bool:
        return search(at(step)).packer.holds(*run, planner.budgets[run[0]].available)

    def follow(placement: Placement, low: int, near: int) -> int:
        used = [(card, run.start, run.stop) for card, run in enumerate(runs(placement)) if run]
        estimate = rough(at(near)).packer.need
        tightest, *others = sorted(used, key=lambda run: planner.budgets[run[0]].available - estimate(*run))
        furthest = partial(last_true_learning, partial(holds, exact, tightest), partial(holds, rough, tightest))
        step = furthest(low, top)
        # A prompt in one pass packs anew at each length, so a miss may stand alone.
        while not at(step).chunk and step + 2 <= top and holds(exact, tightest, step + 2):
            step = furthest(step + 2, top)
        for run in others:
            step = last_true(partial(holds, exact, run), low, step, step)
        return step

    guess = last_true(lambda step: bool(rough(at(step)).filled), 0, top)
    step = follow(likely, 0, guess) if guess and (likely := rough(at(guess)).filled) else 0
    while step < top and (found := exact(at(step + 1)).filled):
        step = follow(found, step + 1, step + 1)
    return step


def _grid(step: int) -> int:
    """The step-th round context: 16, 32, ... 2048, 2080, ... 16384, 16640, ..."""
    size = _FINEST_STEP
    while step > 2 * _STEPS_PER_DOUBLING and size < _COARSEST_STEP:
        step, size = step - _STEPS_PER_DOUBLING, 2 * size
    return step * size
