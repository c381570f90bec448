"""llama.cpp as a `Loader`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from autosplit.common.errors import OptionError
from autosplit.common.text import listed
from autosplit.loaders.contract.cost import Component
from autosplit.loaders.contract.layout import Block, first_on_cards
from autosplit.loaders.contract.loader import Launch, Loader, Notes, Variant, Variants
from autosplit.loaders.contract.settings import Target
from autosplit.loaders.llama_cpp import INFO, launch
from autosplit.loaders.llama_cpp.cost import GgufBlocks, LlamaCppCosts
from autosplit.loaders.llama_cpp.encoding import Shares
from autosplit.loaders.llama_cpp.families import check_supported
from autosplit.loaders.llama_cpp.settings import LlamaCppSettings
from autosplit.profiler.model.spec import ModelSpec

_FLASH_HEAD_SIZES = (40, 64, 72, 80, 96, 112, 128, 256)  # ggml_cuda_get_best_fattn_kernel
_QUANTIZATION_BLOCK = 32  # elements, in Q8_0 and Q4_0
_MOST_SEQUENCES = 256


class LlamaCpp(Loader[LlamaCppSettings]):
    info, settings_type = INFO, LlamaCppSettings

    def __init__(self, model: ModelSpec, target: Target) -> None:
        super().__init__(model, target)
        check_supported(model)
        self._blocks = GgufBlocks(model)
        self._has_experts = any(layer.experts for layer in self._blocks.layers)
        self.blocks = [*(Block("layer", layer.index, layer.matrix_parameters) for layer in model.layers), Block("head")]
        self.default_context = model.dimensions.max_context or 4096

    def check(self, settings: LlamaCppSettings) -> None:
        if settings.cache != "fp16" and not self._can_quantize_cache(settings):
            cause = "A quantized cache needs flash attention in llama.cpp, and heads of a multiple of 32."
            raise OptionError(cause, "Use --cache fp16.")
        if settings.batch > _MOST_SEQUENCES:
            raise OptionError(f"llama.cpp runs at most {_MOST_SEQUENCES} sequences.", "Lower --batch.")
        if settings.cpu_moe and not self._has_experts:
            raise OptionError(f"{self.model.name} has no experts.", "Use --gpu-layers instead of --cpu-moe.")

    def cost_models(self, settings: LlamaCppSettings) -> list[LlamaCppCosts]:
        kernel = "flash" if self._uses_flash(settings) else "unfused"
        return [LlamaCppCosts(self._blocks, settings, kernel, len(self.target.cards))]

    def encoding(self, settings: LlamaCppSettings, components: Sequence[Component] = ()) -> Shares:
        return Shares(self._on_cards(settings))

    def variants(self, settings: LlamaCppSettings) -> Variants:
        usual, layers = super().variants(settings), len(self._blocks.layers)
        fewer_layers = range(len(self._on_cards(settings)) - 1, 0, -1)
        ways = [[replace(settings, gpu_layers=count) for count in fewer_layers]]
        if self._has_experts:  # these go first, because a token reads only a few of them
            experts = [replace(settings, cpu_moe=count) for count in range(settings.cpu_moe + 1, layers + 1)]
            ways.insert(0, [*experts, *(replace(settings, cpu_moe=layers, gpu_layers=count) for count in fewer_layers)])
        return usual._replace(
            caches=usual.caches if self._can_quantize_cache(settings) else (),
            offloads=[[Variant(each, self._in_ram_in_words(each)) for each in way] for way in ways],
        )

    def launch(self, settings: LlamaCppSettings, split: str) -> Launch:
        cpu_moe = min(settings.cpu_moe, len(self._blocks.layers))
        settings = replace(settings, gpu_layers=len(self._on_cards(settings)), cpu_moe=cpu_moe)
        return Launch(settings, launch.flags(settings, split, flash=self._uses_flash(settings)))

    def notes(self, settings: LlamaCppSettings, *, hosted: bool) -> Notes:
        build, warnings = INFO.checked_releases[0], []
        if settings.flash_attn is not False and not self._uses_flash(settings):
            warnings = [
                f"llama.cpp has no flash attention for heads of {self.model.dimensions.head_dim}, so it is off."
            ]
        assumption = f"The compute buffers are those of llama.cpp's build {build}. Others can differ."
        return Notes([assumption], warnings, in_ram=self._in_ram_in_words(settings))

    def _on_cards(self, settings: LlamaCppSettings) -> range:
        return range(first_on_cards(self._blocks.in_ram(settings)), len(self.blocks))

    def _uses_flash(self, settings: LlamaCppSettings) -> bool:
        return settings.flash_attn is not False and self.model.dimensions.head_dim in _FLASH_HEAD_SIZES

    def _can_quantize_cache(self, settings: LlamaCppSettings) -> bool:
        return self._uses_flash(settings) and self.model.dimensions.head_dim % _QUANTIZATION_BLOCK == 0

    def _in_ram_in_words(self, settings: LlamaCppSettings) -> str:
        layers = self._blocks.layers
        whole = min(self._on_cards(settings).start, len(layers))
        with_experts = sum(1 for layer in layers[whole : settings.cpu_moe] if layer.experts)
        parts = [f"{whole} of the {len(layers)} layers"] if whole else []
        if with_experts and whole:
            parts.append(f"the experts of {with_experts} more")
        elif with_experts:
            parts.append(f"the experts of {with_experts} {'layers' if with_experts > 1 else 'layer'}")
        return listed(parts)


LOADER = LlamaCpp
