"""A GGUF model as llama.cpp loads it. What does not depend on the context is worked out once here."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cache

from autosplit.loaders.llama_cpp.caches import Caches
from autosplit.loaders.llama_cpp.overrides import parse_overrides
from autosplit.loaders.llama_cpp.settings import LlamaCppSettings
from autosplit.loaders.llama_cpp.weights import GgufBlock, Weights, blocks_of, inputs_of
from autosplit.profiler.model.spec import ModelSpec


class GgufModel:
    def __init__(
        self, spec: ModelSpec, cards: int, buffers: Sequence[str] = (), remote_cards: Collection[int] = ()
    ) -> None:
        self.spec, self.cards, self.remote_cards = spec, cards, remote_cards
        self.buffers = buffers or [f"CUDA{card}" for card in range(cards)]  # the cards' names in an override
        self.block_count = len(spec.layers) + 1
        self.blocks = cache(self._blocks)
        self._weights = cache(self._new_weights)
        self._caches = cache(self._new_caches)

    def weights(self, settings: LlamaCppSettings) -> Weights:
        whole = 0 if settings.gpu_layers is None else max(0, self.block_count - settings.gpu_layers)
        with_prediction = settings.mtp or settings.build.loads_prediction_layers
        return self._weights(with_prediction, whole, settings.cpu_moe, settings.override_tensor)

    def caches(self, cache_type: str, *, flash: bool, of_prediction: bool = False) -> Caches:
        return self._caches(cache_type, flash, of_prediction)

    def _blocks(self, with_prediction: bool) -> list[GgufBlock]:
        return blocks_of(self.spec, with_prediction=with_prediction)

    def _new_weights(self, mtp: bool, whole: int, cpu_moe: int, overrides: str) -> Weights:
        return Weights(self.blocks(mtp), inputs_of(self.spec), whole, cpu_moe, parse_overrides(overrides, self.buffers))

    def _new_caches(self, cache_type: str, flash: bool, of_prediction: bool) -> Caches:
        spec = self.spec
        kept = {layer.index: layer for layer in (spec.prediction_layers if of_prediction else spec.trunk)}
        widest = 0 if flash else max(layer.kv_width for layer in (*spec.layers, *spec.prediction_layers))
        return Caches([kept.get(index) for index in range(self.block_count)], cache_type, widest)
