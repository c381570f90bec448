"""What the user's build was found to need beyond the calculated buffers."""

from __future__ import annotations

from typing import NamedTuple

from autosplit.common.units import MIB


class _Finding(NamedTuple):
    blocks: int
    cells: int
    nbytes: int

    def at(self, blocks: int, cells: int) -> int:
        """We cannot tell whether it grows with the layers, the context or neither.

        So it counts in full for a plan that comes near this one. A much smaller plan is charged the least that can be
        true, and gets its own answer.
        """
        if 4 * blocks >= 3 * self.blocks and 2 * cells >= self.cells:
            return self.nbytes
        return self.nbytes * min(blocks, self.blocks) * min(cells, self.cells) // (max(1, self.blocks) * self.cells)


class Excess:
    """One card's."""

    def __init__(self) -> None:
        self._findings: list[_Finding] = []

    def __bool__(self) -> bool:
        return bool(self._findings)

    def at(self, blocks: int, cells: int) -> int:
        return max((each.at(blocks, cells) for each in self._findings), default=0)

    def learn(self, blocks: int, cells: int, nbytes: int) -> bool:
        """Whether it is news. Each finding overshoots twice as far as the last, or a search could creep for long."""
        if nbytes <= self.at(blocks, cells):
            return False
        self._findings.append(_Finding(blocks, cells, nbytes + (MIB << len(self._findings))))
        return True
