"""A card's working memory in build 7880."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import lru_cache

from autosplit.loaders.contract.layout import Device, Parts, Shard, shards_of
from autosplit.loaders.llama_cpp.build_7880.graph import (
    CardWork,
    ComputeBuffer,
    Graph,
    LayerWork,
    compute_buffer,
    unusable_hole,
)
from autosplit.loaders.llama_cpp.build_7880.layers import GgufLayer, gguf_layer
from autosplit.loaders.llama_cpp.build_7880.pool import WeightProduct, pool_bytes
from autosplit.loaders.llama_cpp.cache_types import ggml_types
from autosplit.loaders.llama_cpp.cost import ROUNDING_SWING, GgufCosts, Working, with_attention
from autosplit.loaders.llama_cpp.model import GgufModel
from autosplit.loaders.llama_cpp.settings import LlamaCppSettings
from autosplit.loaders.llama_cpp.weights import bytes_on_card
from autosplit.profiler.sources.gguf import TYPES


class Build7880Costs(GgufCosts):
    def __init__(self, model: GgufModel, settings: LlamaCppSettings, *, flash: bool) -> None:
        super().__init__(model, settings, flash=flash)
        self._layers, self._cache_type = _layers_of(model), TYPES[ggml_types(settings.cache)[0]]
        dimensions = model.spec.dimensions
        self._graph = Graph(
            tokens=self.tokens,
            streams=settings.batch,
            hidden=dimensions.hidden,
            heads=dimensions.heads,
            head_dim=dimensions.head_dim,
            experts=dimensions.experts,
            vocabulary=dimensions.vocabulary,
            full_cells=self.cells,
            sliding_cells=self.sliding_cells,
            flash=flash,
            pipelined=self.pipelined,
            parallel_block=model.spec.family.parallel_block,
        )

    def working(self, card: Device, shards: tuple[Shard, ...]) -> Working:
        work, products = self._work(card, shards)
        if not work.layers and not work.has_head:
            return Working()
        compute = self._compute_buffer(work, shards)
        pool = pool_bytes(self._graph, work.layers, products, card.capability, cache=self.settings.cache)
        return Working(compute.size - compute.margin, compute.margin, (pool,))

    def packing_swing(self, device: Device, run: range) -> int:
        """An unusable hole may come or go."""
        work, _ = self._work(device, shards_of(run, self.in_ram))
        return unusable_hole(self._graph, work) + ROUNDING_SWING

    def estimate(self, run: range) -> int:
        graph, has_head = self._graph, len(self._layers) in run
        return self.floor(run) + graph.size(
            16 * graph.hidden + 3 * graph.full_cells + (graph.vocabulary if has_head else 0)
        )

    def kind_of(self, device: Device) -> Hashable:
        return device.capability, device.ordinal == 0

    def _work(self, card: Device, shards: Sequence[Shard]) -> tuple[CardWork, set[WeightProduct]]:
        """The first card also runs prompts through all weights that are in system RAM."""
        spec, graph, is_first = self.model.spec, self._graph, card.ordinal == 0
        own, from_ram = _parts_by_block(shards), _parts_by_block(self.in_ram if is_first else ())
        layers: list[LayerWork] = []
        products: set[WeightProduct] = set()
        for index, layer in enumerate(self._layers):
            if from_ram.get(index) is Parts.ALL:
                cache = graph.streams * graph.cells(layer.resident) * self._cache_type.nbytes(layer.resident.kv_width)
                layers.append(layer.all_copied_in._replace(cache_copied_in=cache))
                products |= layer.products
            elif index in own:
                if own[index] is Parts.ALL:
                    layers.append(layer.resident)
                else:
                    layers.append(layer.experts_copied_in if is_first else layer.experts_elsewhere)
                products |= layer.products
            elif index in from_ram and layer.has_experts:  # the rest of the layer is on a later card
                layers.append(LayerWork(mlps=layer.experts_copied_in.mlps[:1]))
                products |= {product for product in layer.products if product.active_experts}
        head = len(self._layers)
        full_before, sliding_before, _ = self.cache_buffers(range(0 if is_first else with_attention(shards).start))
        work = CardWork(
            layers=tuple(layers),
            is_first=is_first,
            makes_full_mask=not full_before,
            makes_sliding_mask=not sliding_before,
            has_head=head in own or head in from_ram,
            head_copied_in=bytes_on_card(spec.head or spec.embedding, spec.norm) if head in from_ram else 0,
        )
        return work, products

    def _compute_buffer(self, work: CardWork, shards: Sequence[Shard]) -> ComputeBuffer:
        buffer = compute_buffer(self._graph, work)
        return buffer._replace(size=max(buffer.size, self.shift_buffer(with_attention(shards))))


@lru_cache(maxsize=8)
def _layers_of(model: GgufModel) -> list[GgufLayer]:
    return [gguf_layer(layer, model.spec) for layer in model.spec.layers]


def _parts_by_block(shards: Sequence[Shard]) -> dict[int, Parts]:
    return {block: shard.parts for shard in shards for block in shard.blocks}
