"""What one llama.cpp context needs on each card beside its weights and caches. MTP runs in a second context."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from autosplit.common.units import MIB, round_up
from autosplit.hardware.machine import Capability
from autosplit.loaders.llama_cpp.graph.card import CardGraph
from autosplit.loaders.llama_cpp.graph.recording import Product
from autosplit.loaders.llama_cpp.pool import WeightProduct, product_bytes
from autosplit.loaders.llama_cpp.tensor.cuts import COLUMNS
from autosplit.loaders.llama_cpp.tensor.slices import WeightSlices
from autosplit.memory.allocator import GRANULE

_VOLTA = (7, 0)
_STAGING_BYTES = 32 * MIB  # GGML_CUDA_AR_COPY_MAX_BYTES


def staging_bytes(capabilities: Sequence[Capability]) -> int:
    """`ggml_cuda_ar_pipeline_init`: without NCCL, a pair of cards add up their results through a buffer on each."""
    return _STAGING_BYTES if len(capabilities) == 2 and min(capabilities) >= _VOLTA else 0


class Temporaries:
    """What a graph's operations allocate as they run, on cards of one capability."""

    def __init__(self, graph: CardGraph, slices: WeightSlices, capability: Capability) -> None:
        self._capability = capability
        products = {(f"{product.module}.weight", product.matrix): product for _, product in graph.pools if product}
        # For each cut, the products of which a card runs only its slice, with the axis that is cut.
        self._sliced = [
            [(products[name, tensor], axis) for name, tensor, axis in tensors if (name, tensor) in products]
            for tensors in slices.by_cut.values()
        ]
        sliced = {product: axis for each in self._sliced for product, axis in each}
        self._whole = [size for size, product in graph.pools if product not in sliced]
        # A product that is cut by its inputs leaves each card with a partial result of the full size.
        self._partial = [product.sizes for product, axis in sliced.items() if axis == COLUMNS]
        self._pool_of_slice = cache(self._new_pool_of_slice)
        self.pool_of_slices = cache(self._pool_of_slices)

    def pool_of_the_rest(self, cells: int) -> int:
        """The all-reduce takes a BF16 copy of its tensor from the pool. It waits until the experts are summed."""
        copies = (2 * each.rows * each.outputs for each in self._partial)
        return max([*copies, *(size.at(cells) for size in self._whole)], default=0)

    def all_reduce_buffers(self, cards: int) -> int:
        """`ggml_backend_meta_graph_compute` has one for each step of its butterfly, whether or not it uses them.

        They grow with the largest ubatch so far. It tries to allocate a new one beside the old, but needs no room for
        that: if it fails, the old one is freed, and the new one is allocated when it is first used.
        """
        largest = max((4 * each.rows * each.outputs * max(1, each.active_experts) for each in self._partial), default=0)
        steps = (cards - 1).bit_length()
        return steps * round_up(largest, GRANULE)

    def _pool_of_slices(self, lengths: tuple[int, ...]) -> int:
        return max(map(self._pool_of_slice, range(len(lengths)), lengths), default=0)

    def _new_pool_of_slice(self, position: int, length: int) -> int:
        products = self._sliced[position] if length else []
        return max((product_bytes(_sliced(*each, length), self._capability) for each in products), default=0)


def _sliced(product: Product, axis: int, length: int) -> WeightProduct:
    return product.sizes._replace(inputs=length) if axis == COLUMNS else product.sizes._replace(outputs=length)
