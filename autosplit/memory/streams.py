"""The tensors that a loader keeps for each block of a model, and what they reserve in PyTorch's small pool."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from autosplit.memory.allocator import MIN_BLOCK, SMALL_LIMIT, SmallPool


class Tensors:
    """One block's allocations on one CUDA stream, in the loader's order."""

    def __init__(self) -> None:
        self.large: list[int] = []  # in the form that Allocator.keep takes
        self.small: list[int] = []
        self.nbytes = 0

    def keep(self, size: int, *, made_from: Sequence[int] = ()) -> None:
        """`made_from` are the temporaries on the card that lead to this tensor, such as BF16 before FP16."""
        self.nbytes += size
        sources = [-source for source in made_from if source > SMALL_LIMIT] if made_from else None
        if sources:
            self.large += sources
        if size > SMALL_LIMIT:
            self.large.append(size)
            return
        if sources:
            self.large.append(0)  # frees the last source
        if size:
            self.small.append(-(-size // MIN_BLOCK) * MIN_BLOCK)


class Stream:
    """The tensors of all blocks on one CUDA stream."""

    def __init__(self, blocks: Sequence[Tensors]) -> None:
        self.blocks = blocks
        self._sums = [0, *accumulate(block.nbytes for block in blocks)]
        self._small_pools: dict[int, tuple[SmallPool, list[int]]] = {}

    def nbytes(self, run: range) -> int:
        return self._sums[run.stop] - self._sums[run.start]

    def small_pool(self, run: range) -> int:
        """No setting changes this, so all runs with the same first block share one replay."""
        pool, reserved = self._small_pools.setdefault(run.start, (SmallPool(), [0]))
        for block in self.blocks[run.start + len(reserved) - 1 : run.stop]:
            pool.keep(block.small)
            reserved.append(pool.reserved)
        return reserved[len(run)]
