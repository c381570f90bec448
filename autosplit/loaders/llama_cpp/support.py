"""Which GGUF models autosplit can calculate, and which settings a model can have."""

from __future__ import annotations

from autosplit.common.errors import OptionError, Unsupported, UnsupportedOption
from autosplit.common.text import listed
from autosplit.common.units import round_up
from autosplit.loaders.contract.loader import CannotPlan
from autosplit.loaders.llama_cpp import cache_types
from autosplit.loaders.llama_cpp.families import ARCHITECTURES, Graph
from autosplit.loaders.llama_cpp.pool import FLASH_HEAD_DIMS
from autosplit.loaders.llama_cpp.releases import Release
from autosplit.loaders.llama_cpp.settings import LlamaCppSettings
from autosplit.profiler.model.layers import Attention, Latent, LayerSpec, UnknownFeedForward, UnsizedMixer
from autosplit.profiler.model.spec import ModelSpec
from autosplit.profiler.sources.gguf import TYPES
from autosplit.profiler.sources.headers import Headers

_NOT_ON_CUDA = {"TQ1_0", "TQ2_0"}
_MOST_SEQUENCES = 256
_QUANTIZATION_BLOCK = 32  # elements, in every quantized type of cache
# ggml_cuda_get_best_fattn_kernel. The wider heads need each key head to serve a multiple of so many query heads.
_GROUPED_FLASH_HEADS = {(512, 512): 2, (576, 512): 2, (320, 256): 32}


def check_weight_types(headers: Headers) -> None:
    kinds = {tensor.dtype for tensors in headers.files.values() for tensor in tensors.values()}
    if unknown := kinds - TYPES.keys():
        raise CannotPlan(
            f"autosplit cannot plan {headers.name}: its tensors of {listed(sorted(unknown))} are for a fork such as "
            "ik_llama.cpp, or for a llama.cpp that is newer or much older than those it knows. Use another quant."
        )
    if unsupported := kinds & _NOT_ON_CUDA:
        raise Unsupported(f"it has no CUDA kernels for {listed(sorted(unsupported))} weights")


def why_not_calculated(model: ModelSpec, release: Release) -> str | None:
    """A clause, or None if the model's architecture and its kinds of layer are known."""
    if model.architecture not in release.architectures:
        for_build = f" for {release.checked_as}" if model.architecture in ARCHITECTURES else ""
        return f"autosplit does not calculate the architecture {model.architecture}{for_build}"
    for layer in (*model.layers, *model.prediction_layers):
        if isinstance(layer.mixer, UnsizedMixer):
            return f"autosplit does not calculate this file's form of {layer.kind.value}"
        if isinstance(layer.feed_forward, UnknownFeedForward):
            return f"autosplit cannot find the MLP of layer {layer.index} under the names that it knows"
    return None


def heads_without_flash(model: ModelSpec) -> int | None:
    """The size of heads for which CUDA has no flash attention, if the model has any."""
    for layer in model.layers:
        if sizes := _head_sizes(layer):
            key_dim, value_dim, group = sizes
            least_group = _GROUPED_FLASH_HEADS.get((key_dim, value_dim))
            is_grouped_enough = (
                least_group is not None and group >= 2 and (least_group == 2 or group % least_group == 0)
            )
            if not (key_dim == value_dim and key_dim in FLASH_HEAD_DIMS) and not is_grouped_enough:
                return key_dim
    return None


def cache_problem(model: ModelSpec, cache: str, *, flash: bool) -> str | None:
    """Why the model cannot have this cache, if it cannot."""
    keys, values = cache_types.ggml_types(cache)
    head_dims = (sizes[0] for sizes in map(_head_sizes, model.layers) if sizes)
    if keys == values == "F16":
        return None
    if not flash or (
        TYPES[keys].block + TYPES[values].block > 2 and any(size % _QUANTIZATION_BLOCK for size in head_dims)
    ):
        return "A quantized cache needs flash attention in llama.cpp, and heads of a multiple of 32."
    if any(isinstance(layer.mixer, Latent) for layer in model.layers) and (keys != values or keys == "F8_E4M3"):
        return "With latent attention llama.cpp takes only one type for keys and values, and not FP8."
    if (length := model.declared.latent_value_length) % TYPES[values].block:  # Kimi Linear's converter leaves it so
        return f"llama.cpp refuses a quantized cache for this file, because it states values of {length} elements."
    return None


def check_settings(model: ModelSpec, settings: LlamaCppSettings, release: Release, *, flash: bool) -> None:
    if problem := cache_problem(model, settings.cache, flash=flash):
        raise OptionError(problem, "Use --cache fp16.")
    if settings.slots > _MOST_SEQUENCES:
        raise OptionError(f"llama.cpp runs at most {_MOST_SEQUENCES} sequences.", "Lower --batch.")
    if ARCHITECTURES.get(model.architecture, Graph()).needs_even_shares and settings.chunk % settings.slots:
        raise OptionError(
            f"With {model.architecture}, llama.cpp aborts unless its ubatch divides among its {settings.slots} slots.",
            f"Use --chunk {round_up(settings.chunk, settings.slots)}.",
        )
    if settings.cpu_moe and not has_experts(model):
        raise OptionError(f"{model.name} has no experts.", "Use --gpu-layers instead of --cpu-moe.")
    if not release.has_lean_graph:
        _check_for_older_build(settings, release)
    if settings.mtp and not model.prediction_layers:
        raise OptionError(f"{model.name} has no prediction layers.", "Leave --mtp out, or use a file that keeps them.")
    if settings.mtp and model.architecture in ARCHITECTURES and not ARCHITECTURES[model.architecture].has_mtp:
        cause = f"llama.cpp cannot run the prediction layers of {model.architecture}."
        raise UnsupportedOption(cause, "Leave --mtp out.")


def has_experts(model: ModelSpec) -> bool:
    return any(name.endswith("_exps") for layer in model.layers for name in layer.modules)


def _check_for_older_build(settings: LlamaCppSettings, release: Release) -> None:
    asked = {
        f"the {settings.cache} cache": settings.cache not in cache_types.USUAL,
        "drafting": settings.draft_tokens,
        "a projector": settings.vision,
        "tensor overrides": settings.override_tensor,
    }
    if unplanned := [name for name, is_asked in asked.items() if is_asked]:
        raise UnsupportedOption(
            f"autosplit does not plan {listed(unplanned, last='or')} for llama.cpp's {release.checked_as}.",
            "Use a current llama.cpp, and leave it out of --assume.",
        )


def _head_sizes(layer: LayerSpec) -> tuple[int, int, int] | None:
    """Of a key and of a value, and the number of query heads for each key head."""
    if isinstance(mixer := layer.mixer, Latent):
        return mixer.rank + mixer.rope_dim, mixer.rank, layer.modules["attn_k_b"].parts["weight"].shape[0]
    if isinstance(mixer, Attention) and (output := layer.modules.get("attn_output")):
        return mixer.head_dim, mixer.head_dim, output.inputs // max(1, mixer.kv_width)
    return None
