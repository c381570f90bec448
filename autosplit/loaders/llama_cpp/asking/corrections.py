"""By how much the program's answers have exceeded a survey's guesses."""

from __future__ import annotations

from collections.abc import Hashable

from autosplit.common.units import MIB

# At longer contexts, what grows with the context dwarfs the rest. So a difference found there is taken to grow too.
_LONG_CONTEXT = 262144


class Corrections:
    """The first for a key may be negative. After that it only rises, so that planning again comes to an end."""

    def __init__(self) -> None:
        self._found: dict[Hashable, list[tuple[int, int]]] = {}

    def at(self, key: Hashable, context: int) -> int:
        sizes = (size * context // at if at > _LONG_CONTEXT else size for at, size in self._found.get(key, ()))
        return max(sizes, default=0)

    def learn(self, key: Hashable, context: int, difference: int) -> None:
        """Each rise overshoots twice as far as the last, or a search could creep for long."""
        if key in self._found and difference <= self.at(key, context):
            return
        found = self._found.setdefault(key, [])
        found.append((context, difference + (MIB << len(found))))
