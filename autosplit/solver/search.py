"""Binary search for where a predicate turns from true to false, when it is slow and a good guess is at hand."""

from __future__ import annotations

from collections.abc import Callable

_CORRECTED_GUESSES = 3


def last_true(holds: Callable[[int], bool], low: int, high: int, guess: int | None = None) -> int:
    """The largest value up to `high` for which `holds` is true. It is taken to be true at `low`, and not asked."""
    if guess is not None and low < high:  # move away from the guess in doubling steps, until the answer is enclosed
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


def last_true_learning(holds: Callable[[int], bool], seems_to_hold: Callable[[int], bool], low: int, high: int) -> int:
    """`last_true`, guided by a fast predicate that gets more accurate with each call of `holds`."""
    probe = None
    for _ in range(_CORRECTED_GUESSES):
        if low < high:
            probe = max(last_true(seems_to_hold, low, high, probe), low + 1)
            low, high = (probe, high) if holds(probe) else (low, probe - 1)
    return last_true(holds, low, high, last_true(seems_to_hold, low, high, probe))
