"""What a device needs in llama.cpp: a buffer each for the weights, the caches and the graph, and a pool."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from autosplit.common.units import round_up
from autosplit.loaders.contract.cost import Cost, CostModel
from autosplit.loaders.contract.layout import CPU, Device, Parts, Shard
from autosplit.loaders.llama_cpp import CELL_STEP
from autosplit.loaders.llama_cpp.caches import Caches, key_width
from autosplit.loaders.llama_cpp.graph.card import PIPELINE_COPIES
from autosplit.loaders.llama_cpp.model import GgufModel
from autosplit.loaders.llama_cpp.settings import LlamaCppSettings
from autosplit.memory.allocator import GRANULE

_MOST_CELLS = 2**31  # over all streams, since it counts them in an int32
ROUNDING_SWING = 4 * GRANULE  # four allocations depend on the context: two caches, the compute buffer and the pool
SHIFT_COPIES = 2  # of a layer's keys in FP32 in today's builds, where undoing their rotation cannot work in place
_SHIFT_INPUTS = 8  # values for each cell: up to four copies of its distance, on either side of the keys


class Working(NamedTuple):
    """A card's allocations beside the weights and the caches."""

    compute: int = 0  # the compute buffer, which llama.cpp prints
    margin: int = 0  # by which it may be larger
    others: Sequence[int] = ()  # such as the pool


class GgufCosts(CostModel):
    """The weights and the caches, which are the same in every build. A subclass gives the working memory."""

    def __init__(self, model: GgufModel, settings: LlamaCppSettings, *, flash: bool, snapshots: int = 1) -> None:
        self.model, self.settings, self.flash, self.snapshots = model, settings, flash, snapshots
        self.kernel = "flash" if flash else "unfused"
        self.weights = model.weights(settings)
        self._caches = model.caches(settings.cache, flash=flash)
        self._mtp_caches = model.caches(settings.mtp_cache, flash=flash, of_prediction=True) if settings.mtp else None

        whole, layers = self.weights.first_on_cards, model.block_count - 1
        shards = Shard(range(whole)), Shard(range(whole, min(settings.cpu_moe, layers)), Parts.EXPERTS)
        self.in_ram = tuple(shard for shard in shards if shard.blocks)
        # llama_context: only with every layer on the cards, and no override.
        has_overrides = bool(settings.cpu_moe or settings.override_tensor)
        has_stages = model.cards > 1 and not settings.tensor_parallel
        self.pipelined = settings.pipelining and has_stages and not whole and not has_overrides

        extra_cells = settings.build.extra_cells
        self.cells = round_up(settings.context + extra_cells, CELL_STEP)
        ubatch = min(settings.chunk, self.cells * settings.batch)
        self.tokens = round_up(ubatch, settings.slots)
        window = model.spec.window
        self.sliding_cells = self.cells if window else 0
        if window and not settings.swa_full:
            self.sliding_cells = round_up(min(self.cells, window * max(1, settings.sequences) + ubatch), CELL_STEP)
            self.sliding_cells = min(self.cells, round_up(self.sliding_cells + extra_cells, CELL_STEP))
        self.context_limit = _MOST_CELLS // settings.batch - CELL_STEP
        everything = range(model.block_count)
        self.cache_bytes_per_token = sum(each.of(everything).full for each in (self._caches, self._mtp_caches) if each)

    @abstractmethod
    def working(self, card: Device, shards: tuple[Shard, ...]) -> Working: ...

    def cost(self, device: Device, shards: tuple[Shard, ...]) -> Cost | None:
        """It opens every card, so one with no shards costs its CUDA context."""
        run = with_attention(shards)
        caches = self.cache_buffers(run)
        if device == CPU:
            return Cost(self.weights.inputs_in_ram + self.weights.in_ram, sum(caches), self._inputs_in_ram())
        weights, (compute, margin, others) = (
            self.weights.on_card(device.ordinal or 0, run),
            self.working(device, shards),
        )
        total = sum(round_up(size, GRANULE) for size in (weights, *caches, compute + margin, *others))
        return Cost(weights, sum(caches), total - weights - sum(caches) - margin, margin=margin)

    def estimate(self, run: range) -> int:
        copies = PIPELINE_COPIES if self.pipelined else 1
        return self.floor(run) + self.tokens * (80 * self.model.spec.dimensions.hidden + 2 * copies * self.cells)

    def floor(self, run: range) -> int:
        return self.weights.of_run(run) + sum(self.cache_buffers(run))

    def kind_of(self, device: Device) -> Hashable:
        return device.capability, self.weights.kind_of(device.ordinal or 0), device.ordinal in self.model.remote_cards

    def cache_buffers(self, run: range) -> list[int]:
        """Those of the full layers, the sliding ones and the recurrent ones, and then the same for MTP."""
        buffers = self._buffers_of(self._caches, run)
        return [*buffers, *self._buffers_of(self._mtp_caches, run)] if self._mtp_caches else buffers

    def rotation_bytes(self, run: range) -> int:
        return self._caches.of(run).rotations

    def mtp_rotation_bytes(self, run: range) -> int:
        return self._mtp_caches.of(run).rotations if self._mtp_caches else 0

    def shift_buffer(self, run: range, copies: int = 1) -> int:
        """`build_rope_shift` is a graph of its own, which makes FP32 `copies` of one layer's quantized keys."""
        if not self.settings.context_shift or self.settings.cache == "fp16":
            return 0
        sizes = [0]
        for layer in self.model.spec.layers[run.start : run.stop]:
            if width := key_width(layer):
                cells = self.sliding_cells if layer.window else self.cells
                sizes.append(4 * (copies * width + _SHIFT_INPUTS) * cells * self.settings.batch)
        return max(sizes)

    @property
    def checkpoint_bytes(self) -> int:
        """The server cannot cut a window or a recurrent state back, so it keeps copies of them in system RAM."""
        kept = self._caches.of(range(self.model.block_count))
        return kept.state + (0 if self.settings.swa_full else kept.sliding * min(self.cells, self.model.spec.window))

    def _buffers_of(self, caches: Caches, run: range) -> list[int]:
        kept, streams = caches.of(run), self.settings.batch
        states = self.settings.slots * self.snapshots
        return [streams * self.cells * kept.full, streams * self.sliding_cells * kept.sliding, states * kept.state]

    def _inputs_in_ram(self) -> int:
        """The embedded tokens and the masks are made on the CPU."""
        inputs = 4 * self.tokens * (2 * self.model.spec.dimensions.hidden + self.cells + self.sliding_cells)
        return PIPELINE_COPIES * inputs if self.pipelined else inputs


def with_attention(shards: Sequence[Shard]) -> range:
    """The blocks whose attention, and so whose cache, is in these shards."""
    runs = [shard.blocks for shard in shards if shard.parts is not Parts.EXPERTS]
    return range(runs[0].start, runs[-1].stop) if runs else range(0)
