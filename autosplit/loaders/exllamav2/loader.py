"""ExLlamaV2 as a `Loader`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from autosplit.loaders.contract.cost import Component
from autosplit.loaders.contract.layout import Device, Layout
from autosplit.loaders.contract.loader import Launch, Loader, Notes, Variant, Variants
from autosplit.loaders.contract.settings import Target
from autosplit.loaders.contract.speed import Reads
from autosplit.loaders.exllama_shared.encoding import FillInOrder
from autosplit.loaders.exllama_shared.settings import ExLlamaSettings
from autosplit.loaders.exllamav2 import INFO, launch
from autosplit.loaders.exllamav2.cost import V2Costs, vision_cost
from autosplit.loaders.exllamav2.encoding import accounting
from autosplit.loaders.exllamav2.families import family_for
from autosplit.loaders.exllamav2.releases import KernelChoice, choose_kernels
from autosplit.loaders.exllamav2.weights import V2Weights
from autosplit.memory.kernels import blas_workspaces
from autosplit.profiler.model.config import number, text_settings
from autosplit.profiler.model.spec import ModelSpec
from autosplit.profiler.model.vision import vision_tower_of

# Its config.py takes the default context from the first of these, which is not transformers' order.
_CONTEXT_KEYS = ("max_sequence_length", "model_max_length", "max_position_embeddings", "max_seq_len", "n_positions")


class ExLlamaV2(Loader[ExLlamaSettings]):
    info, settings_type = INFO, ExLlamaSettings

    def __init__(self, model: ModelSpec, target: Target) -> None:
        super().__init__(model, target)
        self._weights = V2Weights(model, family_for(model))
        self.blocks = self._weights.blocks

    @cached_property
    def default_context(self) -> int:  # type: ignore[override]
        return number(text_settings(self.model.headers.config), *_CONTEXT_KEYS) or 2048

    def cost_models(self, settings: ExLlamaSettings) -> list[V2Costs]:
        workspaces = blas_workspaces(self.target.cards)
        return [V2Costs(self._weights, settings, kernel, workspaces) for kernel in self._choice(settings).kernels]

    def component(self, role: str, settings: ExLlamaSettings) -> Component:
        return self._vision

    def encoding(self, settings: ExLlamaSettings, components: Sequence[Component] = ()) -> FillInOrder:
        kernels = self._choice(settings).kernels
        return FillInOrder([accounting(self._weights, settings, kernel) for kernel in kernels])

    def reads(self, settings: ExLlamaSettings, layout: Layout, depth: int) -> Mapping[Device, Reads]:
        """The published runs are of quantized dense models, at the start of the context."""
        if depth or self.model.dimensions.experts or self.model.format == "unquantized":
            return {}
        return {
            device: Reads(sum(self._weights.nbytes(shard.blocks) for shard in shards))
            for device, shards in layout.items()
        }

    def variants(self, settings: ExLlamaSettings) -> Variants:
        usual, kernels = super().variants(settings), self._choice(settings).kernels
        statements = []
        if "flash" in kernels and len(kernels) > 1:
            statements = [
                Variant(replace(settings, flash_attn=True), "If the loader has flash-attn, say so"),
                Variant(replace(settings, flash_attn=False), "If the loader lacks flash-attn, say so"),
            ]
        # The paged generator refuses the FP8 cache.
        return usual._replace(caches=[each for each in usual.caches if each.cache != "fp8"], kernels=statements)

    def launch(self, settings: ExLlamaSettings, split: str) -> Launch:
        choice = self._choice(settings)
        return Launch(settings, launch.flags(settings, split), choice.flags, env=choice.env)

    def notes(self, settings: ExLlamaSettings, *, hosted: bool) -> Notes:
        choice, instructions = self._choice(settings), () if hosted else launch.instructions(settings)
        return Notes(
            assumptions=choice.assumptions,
            warnings=[*choice.warnings, *instructions, *launch.model_warnings(self.model)],
            assumes_default_allocator=True,
            chat_fragmentation=self.cost_models(settings)[0].chat_fragmentation,
        )

    @cached_property
    def _vision(self) -> Component:
        return Component(block=0, cost=vision_cost(vision_tower_of(self.model)))

    def _choice(self, settings: ExLlamaSettings) -> KernelChoice:
        softcap, windowed = self.model.declared.softcap, bool(self._weights.window)
        return choose_kernels(self.target, settings.flash_attn, softcap=softcap, windowed=windowed)


LOADER = ExLlamaV2
