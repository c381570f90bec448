"""Searching a monotone predicate when each question is costly and a good guess is at hand."""

from __future__ import annotations

from collections.abc import Callable


def last_true(holds: Callable[[int], bool], low: int, high: int, guess: int | None = None) -> int:
    """The largest value up to `high` for which `holds` is true. It is taken to be true at `low`, and not asked."""
    if guess is not None and low < high:
        first = probe = min(max(guess, low + 1), high)
        while low < probe <= high:
            step = abs(probe - first) or 1
            if holds(probe):
                low, probe = probe, probe + step
            else:
                high, probe = probe - 1, probe - step
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if holds(middle) else (low, middle - 1)
    return low
