"""The models and settings that have no tensor-parallel plan. A reason that starts with "it" is llama.cpp's own."""

from __future__ import annotations

from autosplit.common.errors import Unsupported
from autosplit.loaders.llama_cpp.families import ARCHITECTURES
from autosplit.loaders.llama_cpp.model import GgufModel
from autosplit.loaders.llama_cpp.releases import Release
from autosplit.loaders.llama_cpp.settings import LlamaCppSettings
from autosplit.profiler.model.layers import LayerSpec
from autosplit.profiler.sources.gguf import TYPES

# llm_arch_supports_sm_tensor, among the architectures that we calculate
WITHOUT_THE_MODE = frozenset(
    {"olmo2", "minimax-m2", "laguna", "nemotron_h", "nemotron_h_moe", "granitehybrid"}
    | {"deepseek2", "mistral4", "kimi-linear"}
)


def check(gguf: GgufModel, settings: LlamaCppSettings, release: Release, *, flash: bool) -> None:
    model, weights = gguf.spec, gguf.weights(settings)
    if not release.has_lean_graph:
        raise Unsupported(f"its {release.checked_as} has no such mode")
    if model.architecture in WITHOUT_THE_MODE:
        raise Unsupported(f"it has no such mode for the architecture {model.architecture}")
    if any(layer.mixer is None for layer in model.trunk):
        raise Unsupported("it crashes in that mode on layers that have no attention")
    if any(_has_rows_of_one_block(layer) for layer in model.trunk[settings.cpu_moe :]):
        raise Unsupported("it aborts in that mode on experts that are only one block of their quantization wide")
    if model.prediction_layers and not settings.mtp and ARCHITECTURES[model.architecture].skips_only:
        raise Unsupported("it aborts in that mode unless --mtp loads this file's prediction layers whole")
    if not flash and settings.flash_attn is False:
        raise Unsupported("it needs flash attention in that mode, and --no-flash-attn turns that off")
    if not flash:
        raise Unsupported("it needs flash attention in that mode, and has none for this model's heads")
    if weights.first_on_cards:
        raise Unsupported(f"--gpu-layers is planned in that mode only with all {gguf.block_count} on the cards")
    if settings.override_tensor:
        raise Unsupported("--override-tensor is not planned in that mode, though --cpu-moe N is")


def _has_rows_of_one_block(layer: LayerSpec) -> bool:
    """`ggml_backend_meta_buffer_init_tensor_impl` gives a slice of such a matrix the wrong strides."""
    if "ffn_down_exps" not in layer.modules:
        return False
    dtype, shape, _ = layer.modules["ffn_down_exps"].parts["weight"]
    return shape[-1] == TYPES[dtype].block
