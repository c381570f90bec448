"""The tensors that a loader keeps for each block, and how a run of blocks packs into PyTorch's segments."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from autosplit.memory.allocator import MIN_BLOCK, SMALL_LIMIT, SmallPool


@dataclass
class Tensors:
    """One block's allocations on one stream, in the loader's order."""

    large: list[int] = field(default_factory=list)  # in the form that Allocator.keep takes
    small: list[int] = field(default_factory=list)
    nbytes: int = 0

    def keep(self, size: int, *, made_from: Sequence[int] = ()) -> None:
        """`made_from` are the passing tensors on the card that lead to this one, such as BF16 before FP16."""
        self.nbytes += size
        passing = [-source for source in made_from if source > SMALL_LIMIT] if made_from else None
        if passing:
            self.large += passing
        if size > SMALL_LIMIT:
            self.large.append(size)
            return
        if passing:
            self.large.append(0)
        if size:
            self.small.append(-(-size // MIN_BLOCK) * MIN_BLOCK)


class Stream:
    """The tensors of all blocks on one stream. Runs are given as in a slice."""

    def __init__(self, blocks: Sequence[Tensors]) -> None:
        self.blocks = blocks
        self._sums = [0, *accumulate(block.nbytes for block in blocks)]
        self._small: dict[int, tuple[SmallPool, list[int]]] = {}

    def nbytes(self, start: int, stop: int) -> int:
        return self._sums[stop] - self._sums[start]

    def small_pool(self, start: int, stop: int) -> int:
        """No setting changes this, so runs with the same start share one replay."""
        pool, reserved = self._small.setdefault(start, (SmallPool(), [0]))
        for block in self.blocks[start + len(reserved) - 1 : stop]:
            pool.keep(block.small)
            reserved.append(pool.reserved)
        return reserved[stop - start]
