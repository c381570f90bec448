"""llama.cpp as a `Loader`."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property

from autosplit.common.errors import OptionError, Unsupported
from autosplit.common.text import listed
from autosplit.loaders.contract.cost import Component, Cost
from autosplit.loaders.contract.layout import CPU, Block
from autosplit.loaders.contract.loader import AnyLoader, Launch, Loader, Notes, PartInRam, Variants
from autosplit.loaders.contract.settings import Target
from autosplit.loaders.llama_cpp import INFO, cache_types, launch, offloading, support
from autosplit.loaders.llama_cpp.calculated import CalculatedCosts
from autosplit.loaders.llama_cpp.cost import GgufCosts
from autosplit.loaders.llama_cpp.encoding import Shares
from autosplit.loaders.llama_cpp.graph.model import ModelGraphs
from autosplit.loaders.llama_cpp.model import GgufModel
from autosplit.loaders.llama_cpp.overrides import NO_PIPELINING
from autosplit.loaders.llama_cpp.releases import release_of
from autosplit.loaders.llama_cpp.settings import LlamaCppSettings
from autosplit.profiler.model import describe_model
from autosplit.profiler.model.spec import ModelSpec
from autosplit.profiler.sources.headers import Headers

_MOST_PROJECTORS_NAMED = 3


class LlamaCpp(Loader[LlamaCppSettings]):
    info, settings_type = INFO, LlamaCppSettings

    def __init__(self, model: ModelSpec, target: Target) -> None:
        super().__init__(model, target)
        support.check_weight_types(model)
        self._release, self._gguf = release_of(self.version), GgufModel(model, len(target.cards))
        if reason := support.why_not_calculated(model, self._release) or self._graphs.unknown_part(self._gguf):
            raise Unsupported(reason)
        self._heads_without_flash = support.heads_without_flash(model)
        self.blocks = [*(Block("layer", layer.index, layer.matrix_parameters) for layer in model.layers), Block("head")]
        self.default_context = model.dimensions.max_context or 4096

    def check(self, settings: LlamaCppSettings) -> None:
        support.check_settings(self.model, settings, self._release, flash=self._uses_flash(settings))
        self._gguf.weights(settings)  # reads the overrides

    def cost_models(self, settings: LlamaCppSettings) -> list[GgufCosts]:
        flash = self._uses_flash(settings)
        if self._release.has_lean_graph:
            return [CalculatedCosts(self._gguf, self._graphs, settings, flash=flash)]
        from autosplit.loaders.llama_cpp.build_7880.cost import Build7880Costs

        return [Build7880Costs(self._gguf, settings, flash=flash)]

    def companion_file(self, role: str) -> str:
        if not self.model.headers.projectors:
            raise OptionError(
                f"No projector lies beside {self.model.name}. A GGUF model's vision tower is a file of its own.",
                "Name it with --mmproj, or leave --vision out.",
            )
        return self.model.headers.projectors[0]

    def companion(self, role: str, headers: Headers) -> AnyLoader:
        from autosplit.loaders.llama_cpp.companions import Draft, Projector
        from autosplit.profiler.model.projector import describe_projector

        if role == "vision":
            return Projector(self.model, describe_projector(headers), self.target)
        if (draft := describe_model(headers)).format != "gguf":
            raise Unsupported(f"llama.cpp reads only GGUF weights, and {draft.name} is {draft.format_label}.")
        try:
            return Draft(LlamaCpp(draft, self.target), self.target)
        except Unsupported as reason:
            raise Unsupported(f"{draft.name} cannot be planned as a draft: {reason}.") from None

    def encoding(self, settings: LlamaCppSettings, components: Sequence[Component] = ()) -> Shares:
        return Shares(self._on_cards(settings))

    def leanest(self, settings: LlamaCppSettings) -> LlamaCppSettings:
        return replace(settings, pipelining=False) if settings.pipelining and self._release.has_lean_graph else settings

    def offloads(self, settings: LlamaCppSettings, free: Collection[str]) -> list[LlamaCppSettings]:
        return offloading.offloads(self._gguf, settings, free)

    def parts_in_ram(self, settings: LlamaCppSettings, block: int) -> list[PartInRam]:
        return offloading.parts_in_ram(self._gguf, settings, block) if self._release.has_lean_graph else []

    def variants(self, settings: LlamaCppSettings) -> Variants:
        ways = [self.offloads(settings, {"gpu_layers"})]
        if support.has_experts(self.model):
            ways.insert(0, self.offloads(settings, {"cpu_moe", "gpu_layers"}))
        caches = cache_types.smaller_than(settings.cache)
        flash = self._uses_flash(settings)
        return (
            super()
            .variants(settings)
            ._replace(
                caches=[
                    replace(settings, cache=each)
                    for each in caches
                    if not support.cache_problem(self.model, each, flash=flash)
                ],
                offloads=ways,
            )
        )

    def in_ram(self, settings: LlamaCppSettings) -> str:
        return offloading.in_ram_in_words(self._gguf, settings)

    def launch(self, settings: LlamaCppSettings, split: str) -> Launch:
        is_turned_off, prompt_cache = self._turns_pipelining_off(settings), self._prompt_cache(settings)
        cpu_moe = min(settings.cpu_moe, len(self.model.layers))
        settings = replace(settings, gpu_layers=len(self._on_cards(settings)), cpu_moe=cpu_moe)
        flags = launch.flags(settings, split, flash=self._uses_flash(settings), turns_pipelining_off=is_turned_off)
        return Launch(settings, [*flags, *prompt_cache.flags])

    def notes(self, settings: LlamaCppSettings, *, hosted: bool) -> Notes:
        warnings = []
        if settings.flash_attn is not False and self._heads_without_flash:
            warnings.append(f"llama.cpp has no flash attention for heads of {self._heads_without_flash}, so it is off.")
        if self._turns_pipelining_off(settings):
            warnings.append(
                f"This context leaves no room for pipeline parallelism, so -ot {NO_PIPELINING} turns it off, and "
                "prompts may be slower. Without that flag the server may abort."
            )
        if (projectors := self.model.headers.projectors) and not settings.vision and not hosted:
            names = listed(
                [each.replace("\\", "/").rpartition("/")[2] for each in projectors], most=_MOST_PROJECTORS_NAMED
            )
            warnings.append(f"The projector beside the model ({names}) is not planned. For images, add --vision.")
        if warning := self._prompt_cache(settings).warning:
            warnings.append(warning)
        assumption = f"The compute buffers are those of llama.cpp's {self._release.checked_as}. Others can differ."
        return Notes([assumption], warnings)

    def companion_notes(self, role: str, companion: AnyLoader, settings: LlamaCppSettings, *, hosted: bool) -> Notes:
        return companion.notes(settings, hosted=hosted)

    @cached_property
    def _graphs(self) -> ModelGraphs:
        return ModelGraphs(self.model)

    def _on_cards(self, settings: LlamaCppSettings) -> range:
        return range(self._gguf.weights(settings).first_on_cards, len(self.blocks))

    def _uses_flash(self, settings: LlamaCppSettings) -> bool:
        return settings.flash_attn is not False and not self._heads_without_flash

    def _turns_pipelining_off(self, settings: LlamaCppSettings) -> bool:
        """Whether llama.cpp would use it, and the plan does not."""
        return not settings.pipelining and self.cost_models(replace(settings, pipelining=True))[0].pipelined

    def _prompt_cache(self, settings: LlamaCppSettings) -> offloading.PromptCache:
        (costs,) = self.cost_models(settings)
        if not costs.weights.in_ram or (ram := self.target.available_ram()) is None:
            return offloading.PromptCache()
        return offloading.prompt_cache(costs, max(0, ram - (costs.cost(CPU, costs.in_ram) or Cost()).total))


LOADER = LlamaCpp
