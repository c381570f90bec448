"""ExLlama v1 as a `Loader`."""

from __future__ import annotations

from collections.abc import Sequence

from autosplit.loaders.contract.cards import why_sdpa_fails
from autosplit.loaders.contract.cost import Component
from autosplit.loaders.contract.layout import Block
from autosplit.loaders.contract.loader import Launch, Loader, Notes
from autosplit.loaders.contract.settings import Target
from autosplit.loaders.exllama import INFO, launch
from autosplit.loaders.exllama.cost import ExLlamaCosts
from autosplit.loaders.exllama.releases import attention_kernels
from autosplit.loaders.exllama.weights import ExLlamaWeights
from autosplit.loaders.exllama_shared.attention import repeated_keys_at_full_context
from autosplit.loaders.exllama_shared.encoding import FillInOrder
from autosplit.loaders.exllama_shared.settings import ExLlamaSettings
from autosplit.profiler.model.spec import ModelSpec


class ExLlama(Loader[ExLlamaSettings]):
    info, settings_type = INFO, ExLlamaSettings
    default_context = 2048

    def __init__(self, model: ModelSpec, target: Target) -> None:
        super().__init__(model, target)
        self._weights = ExLlamaWeights(model)
        self._kernels, self._kernel_assumption = attention_kernels(target.software)
        self.blocks = [*(Block("layer", layer.index, layer.matrix_parameters) for layer in model.layers), Block("head")]

    def why_unusable(self, card: int, settings: ExLlamaSettings) -> str:
        """A prompt's first chunk has no mask, so it gets PyTorch's flash kernel. Windows has none."""
        return "" if self.target.platform == "windows" else why_sdpa_fails(self.target.cards, card)

    def cost_models(self, settings: ExLlamaSettings) -> list[ExLlamaCosts]:
        return [
            ExLlamaCosts(self.model, self._weights, settings, kernel, self.target.cards) for kernel in self._kernels
        ]

    def encoding(self, settings: ExLlamaSettings, components: Sequence[Component] = ()) -> FillInOrder:
        """It counts only weights, so every kernel places alike."""
        return FillInOrder([self._weights.accounting] * len(self._kernels))

    def launch(self, settings: ExLlamaSettings, split: str) -> Launch:
        return launch.launch(settings, split)

    def notes(self, settings: ExLlamaSettings, *, hosted: bool) -> Notes:
        return Notes(
            assumptions=[self._kernel_assumption],
            warnings=list(launch.warnings(self.model, settings, hosted=hosted)),
            assumes_default_allocator=True,
            chat_fragmentation=repeated_keys_at_full_context(self.model.dimensions, settings),
        )


LOADER = ExLlama
