"""What a device needs in llama.cpp: one buffer each for the weights, the caches and the graph, and a pool."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import accumulate

from autosplit.common.units import round_up
from autosplit.loaders.contract.cost import Cost, CostModel
from autosplit.loaders.contract.layout import CPU, Device, Parts, Shard, shards_of
from autosplit.loaders.llama_cpp import CACHE_TYPES, CELL_STEP
from autosplit.loaders.llama_cpp.graph import (
    PIPELINE_COPIES,
    CardWork,
    ComputeBuffer,
    Graph,
    LayerWork,
    compute_buffer,
    unusable_hole,
)
from autosplit.loaders.llama_cpp.layers import bytes_on_card, gguf_layer
from autosplit.loaders.llama_cpp.pool import WeightProduct, pool_bytes
from autosplit.loaders.llama_cpp.settings import LlamaCppSettings
from autosplit.memory.allocator import GRANULE
from autosplit.profiler.model.spec import ModelSpec
from autosplit.profiler.sources.gguf import TYPES

_MOST_CELLS = 2**31  # over all streams, since it counts them in an int32
_BUFFERS = 4  # that depend on the context: two caches, the compute buffer and the pool
_SHIFT_INPUTS = 8  # values for each cell: up to four copies of its distance, on either side of the keys


class GgufBlocks:
    """A model's layers and then its head, with running totals over them."""

    def __init__(self, model: ModelSpec) -> None:
        self.model = model
        self.layers = [gguf_layer(layer, model) for layer in model.layers]
        self.head = bytes_on_card(model.head or model.embedding, model.norm)
        self._weights = [0, *accumulate([*(layer.weights for layer in self.layers), self.head])]
        self._experts = [0, *accumulate([*(layer.experts for layer in self.layers), 0])]
        self._full_keys = [0, *accumulate([*(0 if layer.window else layer.kv_width for layer in model.layers), 0])]
        self._sliding_keys = [0, *accumulate([*(layer.kv_width if layer.window else 0 for layer in model.layers), 0])]
        self.all = range(len(self.layers) + 1)

    def weights(self, shard: Shard) -> int:
        experts = _sum_over(self._experts, shard.blocks)
        if shard.parts is Parts.EXPERTS:
            return experts
        everything = _sum_over(self._weights, shard.blocks)
        return everything if shard.parts is Parts.ALL else everything - experts

    def key_widths(self, run: range) -> tuple[int, int]:
        """Elements of one token's keys in the full layers, and in the sliding ones."""
        return _sum_over(self._full_keys, run), _sum_over(self._sliding_keys, run)

    def in_ram(self, settings: LlamaCppSettings) -> tuple[Shard, ...]:
        """What -ngl and --n-cpu-moe leave there."""
        whole = 0 if settings.gpu_layers is None else max(0, len(self.all) - settings.gpu_layers)
        shards = Shard(range(whole)), Shard(range(whole, min(settings.cpu_moe, len(self.layers))), Parts.EXPERTS)
        return tuple(shard for shard in shards if shard.blocks)


class LlamaCppCosts(CostModel):
    def __init__(self, blocks: GgufBlocks, settings: LlamaCppSettings, kernel: str, cards: int) -> None:
        self._blocks, self._settings, self.kernel = blocks, settings, kernel
        self._cache_type = TYPES[CACHE_TYPES[settings.cache]]
        self.in_ram = blocks.in_ram(settings)
        self._graph = self._make_graph(pipelined=cards > 1 and not self.in_ram and not settings.cpu_moe)
        self.cache_bytes_per_token = 2 * self._cache_type.nbytes(blocks.key_widths(blocks.all)[0])
        self.context_limit = _MOST_CELLS // settings.batch - CELL_STEP

    def cost(self, device: Device, shards: tuple[Shard, ...]) -> Cost:
        """It opens every card, so one with no shards costs its CUDA context."""
        weights, caches = sum(map(self._blocks.weights, shards)), self._caches(_with_attention(shards))
        if device == CPU:
            return Cost(self._blocks.model.embedding.nbytes + weights, sum(caches), self._inputs_in_ram())
        work, products = self._work(device, shards)
        if not work.layers and not work.has_head:
            return Cost()
        compute = self._compute_buffer(work, shards)
        pool = pool_bytes(self._graph, work.layers, products, device.capability, cache=self._settings.cache)
        total = sum(round_up(size, GRANULE) for size in (weights, *caches, compute.size, pool))
        return Cost(weights, sum(caches), total - compute.margin - weights - sum(caches), margin=compute.margin)

    def packing_swing(self, device: Device, run: range) -> int:
        """An unusable hole may come or go, and each of the buffers is rounded up."""
        work, _ = self._work(device, shards_of(run, self.in_ram))
        return unusable_hole(self._graph, work) + _BUFFERS * GRANULE

    def estimate(self, run: range) -> int:
        graph = self._graph
        values = 16 * graph.hidden + 3 * graph.full_cells + (graph.vocabulary if self._blocks.all[-1] in run else 0)
        return self.floor(run) + graph.size(values)

    def floor(self, run: range) -> int:
        return sum(map(self._blocks.weights, shards_of(run, self.in_ram))) + sum(self._caches(run))

    def kind_of(self, device: Device) -> Hashable:
        return device.capability, device.ordinal == 0

    def compute_bytes(self, card: Device, shards: tuple[Shard, ...]) -> int:
        """The figure that llama.cpp prints as a card's compute buffer."""
        work, _ = self._work(card, shards)
        return self._compute_buffer(work, shards).size if work.layers or work.has_head else 0

    def _make_graph(self, *, pipelined: bool) -> Graph:
        model, settings = self._blocks.model, self._settings
        cells = round_up(settings.context, CELL_STEP)
        ubatch = min(settings.chunk, cells * settings.batch)
        if not model.window:
            sliding_cells = 0
        elif settings.swa_full:
            sliding_cells = cells
        else:
            sliding_cells = round_up(min(cells, model.window * max(1, settings.sequences) + ubatch), CELL_STEP)
        return Graph(
            tokens=round_up(ubatch, settings.sequences or settings.batch),
            streams=settings.batch,
            hidden=model.dimensions.hidden,
            heads=model.dimensions.heads,
            head_dim=model.dimensions.head_dim,
            experts=model.dimensions.experts,
            vocabulary=model.dimensions.vocabulary,
            full_cells=cells,
            sliding_cells=sliding_cells,
            flash=self.kernel == "flash",
            pipelined=pipelined,
            parallel_block=model.family.parallel_block,
        )

    def _caches(self, run: range) -> list[int]:
        """The buffer of the full layers, and that of the sliding ones."""
        graph = self._graph
        pairs = zip((graph.full_cells, graph.sliding_cells), self._blocks.key_widths(run), strict=True)
        return [2 * graph.streams * cells * self._cache_type.nbytes(width) for cells, width in pairs]

    def _inputs_in_ram(self) -> int:
        """The embedded tokens and the masks are made on the CPU."""
        graph = self._graph
        inputs = graph.size(2 * graph.hidden + graph.full_cells + graph.sliding_cells)
        return PIPELINE_COPIES * inputs if graph.pipelined else inputs

    def _work(self, card: Device, shards: Sequence[Shard]) -> tuple[CardWork, set[WeightProduct]]:
        """The first card also runs prompts through all weights that are in system RAM."""
        blocks, graph, is_first = self._blocks, self._graph, card.ordinal == 0
        own, from_ram = _parts_by_block(shards), _parts_by_block(self.in_ram if is_first else ())
        layers: list[LayerWork] = []
        products: set[WeightProduct] = set()
        for index, layer in enumerate(blocks.layers):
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
            elif index in from_ram and layer.experts:  # the rest of the layer is on a later card
                layers.append(LayerWork(mlps=layer.experts_copied_in.mlps[:1]))
                products |= {product for product in layer.products if product.active_experts}
        head = blocks.all[-1]
        before = range(0 if is_first else _with_attention(shards).start)
        full_keys_before, sliding_keys_before = blocks.key_widths(before)
        work = CardWork(
            layers=tuple(layers),
            is_first=is_first,
            makes_full_mask=not full_keys_before,
            makes_sliding_mask=not sliding_keys_before,
            has_head=head in own or head in from_ram,
            head_copied_in=blocks.head if head in from_ram else 0,
        )
        return work, products

    def _compute_buffer(self, work: CardWork, shards: Sequence[Shard]) -> ComputeBuffer:
        graph, buffer = self._graph, compute_buffer(self._graph, work)
        if not self._settings.context_shift or self._settings.cache == "fp16":
            return buffer
        # build_rope_shift is a graph of its own, which turns one layer's quantized keys into FP32.
        run = _with_attention(shards)
        layers = (layer.resident for layer in self._blocks.layers[run.start : run.stop] if layer.resident.kv_width)
        shifts = (4 * (layer.kv_width + _SHIFT_INPUTS) * graph.cells(layer) * graph.streams for layer in layers)
        return buffer._replace(size=max([buffer.size, *shifts]))


def _sum_over(totals: Sequence[int], run: range) -> int:
    return totals[run.stop] - totals[run.start]


def _parts_by_block(shards: Sequence[Shard]) -> dict[int, Parts]:
    return {block: shard.parts for shard in shards for block in shard.blocks}


def _with_attention(shards: Sequence[Shard]) -> range:
    """The blocks whose attention, and so whose cache, is in these shards."""
    runs = [shard.blocks for shard in shards if shard.parts is not Parts.EXPERTS]
    return range(runs[0].start, runs[-1].stop) if runs else range(0)
