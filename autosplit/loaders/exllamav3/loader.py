"""ExLlamaV3 as a `Loader`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from autosplit.common.errors import OptionError
from autosplit.common.text import listed
from autosplit.loaders.contract.cost import Component
from autosplit.loaders.contract.layout import Block
from autosplit.loaders.contract.loader import Launch, Loader, Notes, Variants
from autosplit.loaders.contract.settings import Target
from autosplit.loaders.exllamav3 import INFO, cache_bits, launch
from autosplit.loaders.exllamav3.cache import SCALE_GROUP
from autosplit.loaders.exllamav3.cost import V3Blocks, V3Costs, vision_cost
from autosplit.loaders.exllamav3.encoding import TrialEncoding
from autosplit.loaders.exllamav3.families import family_for
from autosplit.loaders.exllamav3.releases import release_of
from autosplit.loaders.exllamav3.settings import V3Model, V3Settings
from autosplit.profiler.model.spec import ModelSpec
from autosplit.profiler.model.vision import vision_tower_of


class ExLlamaV3(Loader[V3Settings]):
    info, settings_type = INFO, V3Settings
    default_context = 8192  # in model_init.py, and in the web UI

    def __init__(self, model: ModelSpec, target: Target) -> None:
        super().__init__(model, target)
        self._release, self._family = release_of(self.version), family_for(model, self.version)
        self._blocks = V3Blocks(model, V3Model(model.dimensions, self._family, self._release))
        layers = (Block("layer" if each.mixer else "mlp", each.index, each.matrix_parameters) for each in model.layers)
        self.blocks = [*layers, Block("head")]
        self._expands_by_itself = self._release.expands_segments and target.platform != "windows"
        if target.software.expandable_segments is None:
            switched_off = target.software.is_switched_off("exl3-expansion")  # by EXL3_EXPANDABLE_SEGMENTS=0
            self._expandable = self._expands_by_itself and not switched_off
        else:
            self._expandable = target.software.expandable_segments and target.platform != "windows"

    def check(self, settings: V3Settings) -> None:
        if settings.cache != "fp16" and not self._can_quantize_cache:
            raise OptionError("ExLlamaV3 cannot quantize the cache of heads of this size.", "Use --cache fp16.")

    def cost_models(self, settings: V3Settings) -> list[V3Costs]:
        return [V3Costs(self._blocks, settings, expandable=self._expandable)]

    def component(self, role: str, settings: V3Settings) -> Component:
        return self._vision

    def encoding(self, settings: V3Settings, components: Sequence[Component] = ()) -> TrialEncoding:
        return TrialEncoding(self.cost_models(settings)[0], components)

    def variants(self, settings: V3Settings) -> Variants:
        smaller = [name for name in INFO.caches.names if sum(cache_bits(name)) < sum(cache_bits(settings.cache))]
        caches = [replace(settings, cache=name) for name in smaller] if self._can_quantize_cache else []
        return super().variants(settings)._replace(caches=caches)

    def launch(self, settings: V3Settings, split: str) -> Launch:
        has_states = self._blocks.state_bytes > 0
        return launch.launch(self._blocks.model, settings.in_whole_pages(), split, has_states=has_states)

    def notes(self, settings: V3Settings, *, hosted: bool) -> Notes:
        assumptions = []
        if self._expands_by_itself and not self._expandable:
            assumptions.append("Your allocator settings turn off ExLlamaV3's expandable segments, which costs context.")
        elif self._expandable and self.target.software.allocator is None:
            assumptions.append(
                "ExLlamaV3 chooses PyTorch's allocator settings. TabbyAPI overrides them unless cuda_malloc_async "
                "is false, and then needs more."
            )
        warnings = list(launch.machine_warnings(self.target, self._release, settings.flash_attn))
        if not hosted:
            warnings += launch.instructions(settings.in_whole_pages(), self._blocks.state_bytes)
        if others := self.model.headers.other_weights:
            warnings.append(f"ExLlamaV3 reads every weights file in the folder. Move {listed(others)} out of it first.")
        return Notes(assumptions, warnings, needs_expandable_segments=self._expandable)

    @property
    def _can_quantize_cache(self) -> bool:
        return self.model.dimensions.head_dim % SCALE_GROUP == 0 or self._family.unusual_mixer is not None

    @cached_property
    def _vision(self) -> Component:
        cost = vision_cost(vision_tower_of(self.model), self._release.slab_limit, expandable=self._expandable)
        return Component(block=0, cost=cost)


LOADER = ExLlamaV3
