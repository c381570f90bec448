"""The search for the longest context.

Its guarantee: the result is the longest of the loader's round contexts that fits, and every shorter context fits too.
That holds because a cost never falls as the context grows. Where the loader places by trial, a shorter context may
fit only with the longest one's cache, which `plan_or_enlarge_cache` then gives it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from autosplit.common.units import MOST_TOKENS
from autosplit.loaders.contract.settings import Settings
from autosplit.solver.planner import Planner
from autosplit.solver.search import last_true, last_true_learning
from autosplit.solver.verdict import Verdict


def longest_context(planner: Planner, settings: Settings) -> int:
    """0 if not even the shortest fits."""
    others = replace(planner.loader.leanest(settings), context=0)  # its own context plays no part
    if others not in planner.longest_contexts:
        limit = planner.context_limit(settings)
        planner.longest_contexts[others] = longest(planner, lambda tokens: replace(settings, context=tokens), limit)
    return planner.longest_contexts[others]


def longest(planner: Planner, settings_for: Callable[[int], Settings], limit: int) -> int:
    """The most tokens whose settings fit: a round number, or `limit` itself."""
    contexts = planner.loader.info.round_contexts

    def tokens(position: int) -> int:
        return min(contexts.nth(position), limit)

    last = last_true(lambda position: contexts.nth(position) < limit, 0, MOST_TOKENS) + 1
    position = last_true_learning(
        lambda each: planner.may_fit(settings_for(tokens(each))),
        lambda each: planner.seems_to_fit(settings_for(tokens(each))),
        0,
        last,
    )
    # Where the loader places by trial, its less likely landings can fail at one context and fit at a longer one.
    # A binary search cannot allow for that, so we step down from here.
    while position and not planner.fits(settings_for(tokens(position))):
        position -= 1
    return tokens(position)


def plan_or_enlarge_cache(planner: Planner, settings: Settings) -> Verdict:
    """`Planner.plan`. If a context fails although a longer one fits, it is planned with the longer one's cache.

    With a smaller cache each layer is smaller, so a trial may let one too many onto a card.
    """
    verdict = planner.plan(settings)
    can_choose_cache = "cache_tokens" in planner.loader.info.options and settings.cache_tokens is None
    if can_choose_cache and not verdict.fits and settings.context < (tokens := longest_context(planner, settings)):
        return planner.plan(replace(settings, cache_tokens=settings.batch * tokens))
    return verdict
