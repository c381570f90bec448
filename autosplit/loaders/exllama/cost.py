"""What a card needs in ExLlama: the load and then a full prompt, replayed through PyTorch's allocator."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from autosplit.common.units import round_up
from autosplit.hardware.generations import AMPERE
from autosplit.hardware.machine import Card
from autosplit.loaders.contract.cards import sdpa_capability
from autosplit.loaders.contract.cost import Cost, WholeBlockCostModel, most_costly
from autosplit.loaders.contract.layout import Device
from autosplit.loaders.exllama.forward import SDPA_ROWS, ExLlamaPasses
from autosplit.loaders.exllama.weights import ExLlamaWeights
from autosplit.loaders.exllama_shared.attention import RotaryTables, repeated_keys_at_full_context
from autosplit.loaders.exllama_shared.prompt import PACKING_SWING, last_chunk_margin
from autosplit.loaders.exllama_shared.settings import ExLlamaSettings
from autosplit.memory.allocator import GRANULE, SMALL_LIMIT, SMALL_SEGMENT, Allocator
from autosplit.memory.kernels import blas_workspaces
from autosplit.profiler.model.spec import ModelSpec

_FUSED_MLP_ROWS = 2  # `fused_mlp_thd`
_ZEROS_BUFFER = 4 * 65536  # `temp_zeros_float`

_workload = lru_cache(maxsize=256)(ExLlamaPasses.workload)


class ExLlamaCosts(WholeBlockCostModel):
    def __init__(
        self, model: ModelSpec, weights: ExLlamaWeights, settings: ExLlamaSettings, kernel: str, cards: Sequence[Card]
    ) -> None:
        self._has_flash, self._blas_workspaces = sdpa_capability(cards) >= AMPERE, blas_workspaces(cards)
        self._model, self._weights, self._settings, self.kernel = model, weights, settings, kernel
        self._layer_cache = 4 * settings.tokens_cached * model.layers[0].kv_width
        self._tables = RotaryTables.of(settings.context, model.dimensions.head_dim)
        self.cache_bytes_per_token = model.cache_bytes_per_token or 0
        self.margin_between_round_contexts = last_chunk_margin(settings.context, settings.chunk, kernel)
        self.ram_bytes = 2 * model.embedding.inputs * model.embedding.outputs
        self.context_limit = settings.chunk**2  # beyond max_attention_size, `forward` would take chunks of no tokens

    def card_cost(self, card: Device, run: range) -> Cost:
        return most_costly(self._cost_with(workspace, card, run) for workspace in self._blas_workspaces)

    def _cost_with(self, blas_workspace: int, card: Device, run: range) -> Cost:
        layers = self._layers_in(run)
        has_head = len(layers) < len(run)
        memory = Allocator()
        if has_head:  # tensors load in the order of their names, and lm_head comes before model.layers
            memory.keep(self._weights.stream.blocks[-1].large)
        for layer in layers:
            memory.keep(self._weights.stream.blocks[layer].large)
        load_peak, small_pool = 0, self._weights.stream.small_pool(run)
        if layers:
            load_peak = self._prepare_card(memory, has_last_layer=layers.stop == len(self._model.layers))
            memory.keep([self._layer_cache // 2] * 2 * len(layers) * self._settings.cache_copies)  # `ExLlamaCache`
            # The small buffers take one segment. Small rotary tables are made among temporaries, so they pin one each.
            small_pool += 2 * SMALL_SEGMENT if self._tables.kept_table <= SMALL_LIMIT else SMALL_SEGMENT

        dimensions, mlp_width = self._model.dimensions, self._weights.mlp_width
        passes = _workload(
            ExLlamaPasses(
                dimensions,
                mlp_width,
                self._settings,
                self.kernel,
                card.capability,
                self._has_flash,
                blas_workspace,
                bool(layers),
                has_head,
            )
        )
        run_peak = memory.held + passes.need(memory.holes())
        peak = max(load_peak, run_peak)
        weights = self._weights.stream.nbytes(run)
        cache = len(layers) * self._layer_cache * self._settings.cache_copies
        row_maps = round_up(len(layers) * self._weights.row_maps_per_layer, GRANULE)
        return Cost(
            weights=weights,
            cache=cache,
            persistent=memory.held + small_pool + row_maps - weights - cache,
            temporary=peak - memory.held,
            margin=max(0, run_peak + passes.margin - peak),
        )

    def packing_swing(self, device: Device, run: range) -> int:
        return PACKING_SWING

    def turning_points(self, device: Device) -> list[int]:
        """Beyond this context, chunks are too short for SDPA. A long prompt's trace may skip the last that use it."""
        return [self._settings.chunk**2 // SDPA_ROWS]

    def estimate(self, run: range) -> int:
        if not self._layers_in(run):
            return self.floor(run)
        working = sum(self._buffers()) + 2 * repeated_keys_at_full_context(self._model.dimensions, self._settings)
        if self.kernel == "unfused":
            working += 4 * self._model.dimensions.heads * self._settings.chunk**2
        return self.floor(run) + working

    def floor(self, run: range) -> int:
        return self._weights.stream.nbytes(run) + len(self._layers_in(run)) * self._layer_cache

    def _layers_in(self, run: range) -> range:
        return range(run.start, min(run.stop, len(self._model.layers)))

    def _prepare_card(self, memory: Allocator, *, has_last_layer: bool) -> int:
        """The rest of `ExLlama.__init__`: the rotary tables, act-order and the buffers. Returns its peak."""
        tables = self._tables
        temporaries = [memory.allocate(size) for size in tables if size > SMALL_LIMIT]
        memory.keep(_in_large_pool([-tables.table, tables.kept_table] * 2))
        peak = memory.reserved + self._weights.reorder_copy
        if not has_last_layer:
            for block in temporaries:
                memory.free(block)
        memory.keep(_in_large_pool(self._buffers()))
        peak = max(peak, memory.peak_held)
        memory.empty_cache()
        if has_last_layer:  # the last card's temporaries are still in the constructor's locals at its empty_cache
            for block in temporaries:
                memory.free(block)
        return peak

    def _buffers(self) -> list[int]:
        """`temp_state`, `temp_mlp`, `temp_zeros_float` and `temp_dq`, on each card with layers."""
        row = 2 * self._weights.mlp_width
        return [self._settings.chunk * row, 2 * _FUSED_MLP_ROWS * row, _ZEROS_BUFFER, self._weights.largest_dequantized]


def _in_large_pool(sizes: Sequence[int]) -> list[int]:
    return [size if abs(size) > SMALL_LIMIT else 0 for size in sizes]
