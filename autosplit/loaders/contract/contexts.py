"""The round contexts at which a loader's costs are replayed, and among which the longest context is sought."""

from __future__ import annotations

from typing import NamedTuple

from autosplit.common.units import MOST_TOKENS, round_up


class RoundContexts(NamedTuple):
    """Multiples of a step that grows with the context. All three fields are powers of two."""

    finest_step: int
    coarsest_step: int = MOST_TOKENS
    steps_per_doubling: int = 64

    def nth(self, position: int) -> int:
        """The 0th is 0."""
        step = self.finest_step
        while position > 2 * self.steps_per_doubling and step < self.coarsest_step:
            position, step = position - self.steps_per_doubling, 2 * step
        return position * step

    def at_least(self, tokens: int) -> int:
        return round_up(tokens, self._step_below(tokens))

    def below(self, tokens: int) -> int:
        """The longest that is shorter, or 0."""
        return self.at_least(tokens) - self._step_below(tokens)

    def _step_below(self, tokens: int) -> int:
        doubling_start = (1 << (tokens - 1).bit_length()) // 2
        return max(self.finest_step, min(doubling_start // self.steps_per_doubling, self.coarsest_step))
