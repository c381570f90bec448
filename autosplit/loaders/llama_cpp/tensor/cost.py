"""What each card needs with given shares, at one context."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from autosplit.common.units import round_up
from autosplit.loaders.contract.cost import Cost
from autosplit.loaders.contract.layout import Device
from autosplit.loaders.contract.sharing import CardShare
from autosplit.loaders.llama_cpp.calculated import CalculatedCosts
from autosplit.loaders.llama_cpp.cost import SHIFT_COPIES
from autosplit.loaders.llama_cpp.pool import cublas_workspace
from autosplit.loaders.llama_cpp.tensor.cuts import Shares
from autosplit.loaders.llama_cpp.tensor.slices import CacheSlices, CardCaches, WeightSlices
from autosplit.loaders.llama_cpp.tensor.working import Temporaries, staging_bytes
from autosplit.memory.allocator import GRANULE


class _Context(NamedTuple):
    """What one llama.cpp context needs whatever the shares. MTP runs in a second one."""

    compute: int  # with the margin
    margin: int
    rotations: int
    temporaries: list[Temporaries]  # for each card
    least_pools: list[int]


class TensorCosts:
    def __init__(
        self,
        whole: CalculatedCosts,
        weights: WeightSlices,
        caches: Sequence[CacheSlices],
        temporaries: Callable[..., Temporaries],
        cards: Sequence[Device],
    ) -> None:
        """`whole` describes the model as if on one card. `caches` are the main model's, and then those of MTP."""
        self._whole, self._weights, self._caches, self._cards = whole, weights, caches, cards
        self._temporaries = temporaries
        self._blocks = range(whole.model.block_count)
        self._contexts = [self._context(mtp=False)]
        if whole.settings.mtp:
            self._contexts.append(self._context(mtp=True))
        self._margin = sum(each.margin for each in self._contexts)
        staging = staging_bytes([card.capability for card in cards])
        self._from_the_start = sum(_granules(each.compute, each.rotations, staging) for each in self._contexts)
        self._while_running = [
            sum(each.temporaries[index].all_reduce_buffers(len(cards)) for each in self._contexts)
            + len(self._contexts) * cublas_workspace(card.capability)
            for index, card in enumerate(cards)
        ]
        # With MTP it allocates these while it loads, finds that the meta device has no events, and frees them.
        self._while_loading = _granules(whole.last_states_bytes) if whole.settings.mtp else 0

    def on_cards(self, shares: Shares) -> list[CardShare]:
        cards, caches = [], self._caches_by_card(shares)
        for index, weights in enumerate(self._weights.on_cards(shares)):
            buffers = [size for each in caches[index] for size in self._cache_buffers(each)]
            pools = (
                max(each.least_pools[index], each.temporaries[index].pool_of_slices(weights.lengths))
                for each in self._contexts
            )
            later = max(self._while_loading, self._while_running[index] + _granules(*pools))
            total = _granules(weights.nbytes, *buffers) + self._from_the_start + later
            persistent = total - weights.nbytes - sum(buffers) - self._margin
            cards.append(CardShare(weights.fraction, Cost(weights.nbytes, sum(buffers), persistent, 0, self._margin)))
        return cards

    def bytes_per_token(self, shares: Shares) -> list[int]:
        """About what one more token of context takes of each card: its caches, and a column of the FP16 mask."""
        streams, mask = self._whole.settings.batch, 2 * self._whole.tokens
        return [sum(streams * each.full.per_token + mask for each in own) for own in self._caches_by_card(shares)]

    def _caches_by_card(self, shares: Shares) -> list[tuple[CardCaches, ...]]:
        return list(zip(*(each.on_cards(shares) for each in self._caches), strict=True))

    def _cache_buffers(self, caches: CardCaches) -> tuple[int, int, int]:
        whole, settings = self._whole, self._whole.settings
        return (
            caches.full.holding(settings.batch * whole.cells),
            caches.sliding.holding(settings.batch * whole.sliding_cells),
            caches.state * settings.slots * whole.snapshots,
        )

    def _context(self, *, mtp: bool) -> _Context:
        whole, blocks = self._whole, self._blocks
        graphs = [whole.graph(card, blocks, mtp=mtp) for card in self._cards]
        temporaries = [
            self._temporaries(graph, self._weights, card.capability)
            for graph, card in zip(graphs, self._cards, strict=True)
        ]
        margin = whole.margin(graphs[0])
        return _Context(
            compute=self._compute_buffer(whole, mtp=mtp) + margin,
            margin=margin,
            rotations=whole.mtp_rotation_bytes(blocks) if mtp else whole.rotation_bytes(blocks),
            temporaries=temporaries,
            least_pools=[each.pool_of_the_rest(whole.cells) for each in temporaries],
        )

    def _compute_buffer(self, whole: CalculatedCosts, *, mtp: bool) -> int:
        """The largest at this context and at any shorter one."""
        graphs = [whole.graph(self._cards[0], self._blocks, mtp=mtp)]
        if whole.settings.vision and whole.model.spec.declared.deepstack_layers:
            graphs.append(whole.graph(self._cards[0], self._blocks, mtp=mtp, image=True))
        sizes = [graph.largest_compute_buffer(whole.cells) for graph in graphs]
        if 0 < whole.sliding_cells < whole.cells:  # until then the sliding layers' masks grow too, in another graph
            sizes.append(self._compute_buffer(whole.at_context(whole.sliding_cells), mtp=mtp))
        return max(*sizes, whole.shift_buffer(self._blocks, SHIFT_COPIES))


def _granules(*allocations: int) -> int:
    return sum(round_up(size, GRANULE) for size in allocations)
