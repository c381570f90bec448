"""What a card needs in ExLlamaV2: the load, the cache and then a full prompt, replayed through PyTorch's allocator.

The weights and the cache are on two CUDA streams, and PyTorch keeps a pool of segments for each.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from autosplit.loaders.contract.cost import Cost, WholeBlockCostModel, most_costly
from autosplit.loaders.contract.layout import Device
from autosplit.loaders.exllama_shared.attention import repeated_keys_at_full_context
from autosplit.loaders.exllama_shared.prompt import PACKING_SWING, SKIPPED_STEPS_MARGIN, last_chunk_margin
from autosplit.loaders.exllama_shared.settings import ExLlamaSettings
from autosplit.loaders.exllamav2.forward import V2Card, V2Model, prepare_card, workload
from autosplit.loaders.exllamav2.releases import FULL_CHUNK_KERNELS
from autosplit.loaders.exllamav2.weights import Sublayer, V2Module, V2Weights
from autosplit.loaders.vision import picture_trace
from autosplit.memory.allocator import SMALL_SEGMENT, Allocator
from autosplit.memory.streams import Stream, Tensors
from autosplit.profiler.model.vision import VisionTower

# cache.py: sixteenths of a byte for each element of the keys, the values and, where there are any, their scales.
_CACHE_TENSORS = {"fp16": (32, 32), "q8": (16, 16, 1, 1), "fp8": (16, 16), "q6": (16, 8, 1, 1), "q4": (8, 8, 1, 1)}
_MODULES_TRACED = 8  # of a run. Later ones repeat them


class _Peaks(NamedTuple):
    loading: int
    running: int

    def with_margin(self, margin: int) -> int:
        return max(self.loading, self.running + margin)


class V2Costs(WholeBlockCostModel):
    def __init__(
        self, weights: V2Weights, settings: ExLlamaSettings, kernel: str, blas_workspaces: Sequence[int]
    ) -> None:
        model, self._blas_workspaces = weights.model, blas_workspaces
        self._weights, self._settings, self.kernel = weights, settings, kernel
        self._model = V2Model(model.dimensions, weights.family, weights.window, model.family.parallel_block)
        self._scratch = weights.scratch_buffers(settings.chunk * settings.batch)
        self._cached_elements = settings.tokens_cached * model.layers[0].kv_width  # of one layer's keys
        self._layer_cache = self._cached_elements * sum(_CACHE_TENSORS[settings.cache]) // 16
        self.cache_bytes_per_token = (
            len(model.layers) * model.layers[0].kv_width * sum(_CACHE_TENSORS[settings.cache]) // 16
        )
        self.margin_between_round_contexts = last_chunk_margin(settings.context, settings.chunk, kernel)
        self.ram_bytes = 2 * model.embedding.inputs * model.embedding.outputs
        limits = [model.positions.outputs] if model.positions else []
        if kernel not in FULL_CHUNK_KERNELS:
            limits.append(settings.chunk**2)  # beyond max_attention_size, model.forward would take chunks of no tokens
        self.context_limit = min(limits, default=None)

    @cached_property
    def chat_fragmentation(self) -> int:
        return 0 if self.kernel == "flash" else repeated_keys_at_full_context(self._model.dimensions, self._settings)

    def card_cost(self, card: Device, run: range) -> Cost:
        return most_costly(self._cost_with(workspace, card, run) for workspace in self._blas_workspaces)

    def _cost_with(self, blas_workspace: int, card: Device, run: range) -> Cost:
        modules, cache = self._weights.modules[run.start : run.stop], self._cache_tensors(run)
        scratch = max(self._scratch[run.start : run.stop])
        preparer = next((module for module in modules if module.after_first_quantized is not None), None)
        sublayers = _pattern(modules)
        late_scratch = None
        if preparer is None and any(sublayer.kind == "attention" for sublayer in sublayers):
            late_scratch = 0  # unquantized attention asks only for the rotary tables
        elif preparer is None and sublayers[-1].kind == "head":
            late_scratch = scratch
        builds_mask = run.start == 0 and self.kernel == "unfused"
        of_card = V2Card(card.capability, blas_workspace, sublayers, builds_mask, late_scratch)
        passes = workload(self._model, self._settings, self.kernel, of_card)
        side_pool, holes = self._weights.side_pool(run)  # the forward passes run on that stream too

        def load(memory: Allocator, module: V2Module) -> int:
            """Returns the peak of act-order's reordering, for which PyTorch does not return idle segments."""
            position = module.after_first_quantized if module is preparer else 0
            if module is preparer:
                memory.keep(module.main.large[:position])
                prepare_card(memory, self._model, self._settings.context, scratch)
            memory.keep(module.main.large[position:])
            return memory.reserved + module.reorder_copy if module.reorder_copy else 0

        def finish_load_and_prefill(memory: Allocator) -> _Peaks:
            reordering = load(memory, modules[-1])
            memory.keep(cache)
            return _Peaks(max(reordering, memory.peak_held), memory.held + passes.need(holes, memory.idle))

        memory = Allocator()
        earlier_peak = max([load(memory, module) for module in modules[:-1]], default=0)
        # A full card returns its idle segments early. The cache may then settle in a worse one, such as that of the
        # head's BF16 original. So that order has to fit too, unless the card is too large to be full by then.
        on_full_card = finish_load_and_prefill(memory.emptied()) if memory.idle > SMALL_SEGMENT else _Peaks(0, 0)
        on_roomy_card = finish_load_and_prefill(memory)
        never_full_from = memory.peak  # a card of this size has no need to return a segment while it loads

        def peak(margin: int) -> int:
            return max(
                earlier_peak, on_roomy_card.with_margin(margin), min(on_full_card.with_margin(margin), never_full_from)
            )

        # It may also be full in the middle of a module, and then place the later weights worse. So we go down from
        # the size that is never full, for as long as the load and the passes still fit.
        safe = never_full_from
        while safe > peak(passes.margin):
            memory = Allocator(capacity=safe - 1)
            for module in modules[:-1]:
                load(memory, module)
            if (need := max(finish_load_and_prefill(memory).with_margin(passes.margin), memory.peak)) >= safe:
                break
            safe = need

        margin = max(safe, peak(passes.margin)) - peak(0)
        if len(modules) > _MODULES_TRACED and not sublayers[0].quantized:
            margin += SKIPPED_STEPS_MARGIN  # the hidden state moves from module to module, also in those not traced
        # One more small segment holds the temporaries of loading, such as argsort's.
        small_pools = self._weights.main.small_pool(run) + self._weights.side.small_pool(run) + SMALL_SEGMENT
        weights = self._weights.nbytes(run)
        # Each model runs on a stream of its own, so another cannot use the memory of this one's passes.
        persistent = peak(0) + side_pool + small_pools - weights - sum(cache)
        return Cost(weights, sum(cache), persistent, margin=margin)

    def packing_swing(self, device: Device, run: range) -> int:
        return PACKING_SWING

    def estimate(self, run: range) -> int:
        working = max(self._scratch[run.start], self._scratch[run[-1]], self._scratch[min(run.start + 1, run[-1])])
        working += 4 * self._settings.context * self._model.dimensions.head_dim
        if self._weights.caches_in(run):
            working += 2 * self.chat_fragmentation
            if self._settings.cache != "fp16":
                working += self._cached_elements * sum(_CACHE_TENSORS["fp16"]) // 16
        return self.floor(run) + working

    def floor(self, run: range) -> int:
        return self._weights.nbytes(run) + self._weights.caches_in(run) * self._layer_cache

    def _cache_tensors(self, run: range) -> list[int]:
        tensors = _CACHE_TENSORS[self._settings.cache] * self._weights.caches_in(run)
        if tensors and self._settings.cache != "fp16":  # touch_device keeps one layer in FP16 on each card
            tensors += _CACHE_TENSORS["fp16"]
        return [self._cached_elements * sixteenths // 16 for sixteenths in tensors] * self._settings.cache_copies


def _pattern(modules: Sequence[V2Module]) -> tuple[Sublayer, ...]:
    """A few sublayers that allocate as the whole run does. The shorter it is, the more runs share one trace."""
    sublayers = [sublayer for module in modules[:_MODULES_TRACED] for sublayer in module.sublayers]
    later = (sublayer for module in modules[_MODULES_TRACED:] for sublayer in module.sublayers)
    sublayers += dict.fromkeys(sublayer for sublayer in later if sublayer not in sublayers)
    # A quantized MLP works within the scratch buffer. It matters only if it comes first, for cuBLAS's workspace.
    leading = [sublayer for sublayer in sublayers[:1] if _is_quantized_mlp(sublayer)]
    sublayers = [sublayer for sublayer in sublayers if not _is_quantized_mlp(sublayer)]
    if all(sublayer.kind in ("attention", "head") and sublayer.quantized for sublayer in sublayers[:-1]):
        # Quantized attention works in place, so its allocations repeat from the second on, unless its window differs.
        kept = sublayers[:2] + sublayers[-1:]
        sublayers[2:-1] = dict.fromkeys(each for each in sublayers[2:-1] if each not in kept)
    return (*leading, *sublayers)


def _is_quantized_mlp(sublayer: Sublayer) -> bool:
    return sublayer.kind == "mlp" and sublayer.quantized


def vision_cost(tower: VisionTower) -> Cost:
    """vlm/vision_tower.py loads it in FP16, with a scratch buffer of its own for the rows of one picture."""
    tensors, memory = Tensors(), Allocator()
    for module in tower.modules:
        for tensor in module.parts.values():
            tensors.keep(2 * tensor.elements, made_from=[tensor.nbytes])
    memory.keep(tensors.large)
    reserved = memory.held + Stream([tensors]).small_pool(range(1)) + picture_trace(tower).play(Allocator())
    return Cost(weights=tensors.nbytes, persistent=reserved - tensors.nbytes)
