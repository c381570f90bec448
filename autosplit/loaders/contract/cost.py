"""What a device needs for its part of a model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from autosplit.loaders.contract.layout import CPU, Device, Shard


class Cost(NamedTuple):
    """One device's bytes at the worst moment."""

    weights: int = 0
    cache: int = 0  # the KV cache, and the states of recurrent layers
    persistent: int = 0  # buffers and the allocator's slack, which no other model can use
    temporary: int = 0  # needed only while this model loads or runs a pass
    margin: int = 0  # room for what is not replayed exactly. Each loader's cost.py gives the reasons

    @property
    def total(self) -> int:
        return sum(self)

    @property
    def working(self) -> int:
        """Reports show these three terms as one."""
        return self.persistent + self.temporary + self.margin

    @property
    def between_passes(self) -> int:
        return self.total - self.temporary

    def together_with(self, other: Cost) -> Cost:
        """Two models on one device take turns, so they share the temporary memory."""
        return Cost(
            weights=self.weights + other.weights,
            cache=self.cache + other.cache,
            persistent=self.persistent + other.persistent,
            temporary=max(self.temporary, other.temporary),
            margin=self.margin + other.margin,
        )


def most_costly(alternatives: Iterable[Cost]) -> Cost:
    """Of the ways in which a card may run, where it is not known which it will."""
    return max(alternatives, key=lambda cost: cost.total)


class Component(NamedTuple):
    """A small model, such as a vision tower, that goes on the same card as one of the main model's blocks."""

    block: int
    cost: Cost
    cache_bytes_per_token: int = 0


def components_beside(run: range, components: Sequence[Component]) -> Cost:
    """The cost of the components that go on the same card as these blocks."""
    total = Cost()
    for component in components:
        if component.block in run:
            total = total.together_with(component.cost)
    return total


class CostModel(ABC):
    """A loader's arithmetic for one model, one choice of settings and one attention kernel.

    Its costs are those of exactly its context. The solver takes their peak over the shorter contexts too.
    """

    kernel: str  # such as flash, xformers, sdpa or unfused
    cache_bytes_per_token: int
    context_limit: int | None = None  # the longest context that the loader's code can run, whatever the memory
    in_ram: tuple[Shard, ...] = ()  # what the settings leave in system RAM
    covers_shorter_contexts: bool = False  # they cost exactly the same, so the solver need not look at them
    margin_between_round_contexts: int = 0  # what other contexts may need beyond the nearest round ones

    @abstractmethod
    def cost(self, device: Device, shards: tuple[Shard, ...]) -> Cost | None:
        """None for a card with no shards, unless the loader uses it all the same."""

    @abstractmethod
    def packing_swing(self, device: Device, run: range) -> int:
        """A bound on fragmentation: the most extra bytes that a shorter context, or a part of the run, can need."""

    def turning_points(self, device: Device) -> Sequence[int]:
        """The contexts after which the cost falls by more than `packing_swing`, as another kernel takes over."""
        return ()

    @abstractmethod
    def estimate(self, run: range) -> int:
        """Near a card's cost, in constant time. It only tells the solver where to start looking."""

    @abstractmethod
    def floor(self, run: range) -> int:
        """These blocks' weights and cache, or less. It lets the solver skip hopeless runs without a replay."""

    def kind_of(self, device: Device) -> Hashable:
        """Devices of one kind have the same costs, so the solver works them out once."""
        return device.capability


class WholeBlockCostModel(CostModel):
    """The base for loaders that put one run of blocks on each card, and leave unused cards alone.

    The settings decide which experts are in system RAM, so the run says all about a card's shards.
    """

    ram_bytes: int  # of the weights that stay in system RAM, such as the embeddings

    def cost(self, device: Device, shards: tuple[Shard, ...]) -> Cost | None:
        if device == CPU:
            return Cost(weights=self.ram_bytes)
        if not shards:
            return None
        return self.card_cost(device, range(shards[0].blocks.start, shards[-1].blocks.stop))

    @abstractmethod
    def card_cost(self, card: Device, run: range) -> Cost: ...
