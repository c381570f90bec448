"""A block without its tensors, as ExLlamaV3 runs it. Blocks that allocate alike compare equal."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from autosplit.common.errors import Unsupported
from autosplit.loaders.exllamav3.settings import V3Model
from autosplit.profiler.model.layers import (
    Attention,
    Compressed,
    Dense,
    Experts,
    Indexer,
    Latent,
    LayerSpec,
    Matrix,
    Recurrent,
    StateSpace,
    UnknownFeedForward,
)
from autosplit.profiler.model.modules import Module, is_expert

V3Mixer = Attention | Latent | Compressed | Recurrent | StateSpace
_MOST_INT8_BITS = 5  # int8_prefill_max_k in quant/exl3.py
_TRELLIS_WORDS_PER_BIT = 16


class Layer(NamedTuple):
    mixer: V3Mixer | None
    mlp: Dense | None  # the dense MLP, or the shared expert
    expert: Dense | None
    int8_roles: frozenset[str] = frozenset()  # those of the MLP's matrices that can read a prompt in INT8
    experts_in_ram: bool = False

    @property
    def indexer(self) -> Indexer | None:
        return self.mixer.indexer if isinstance(self.mixer, Attention | Latent | Compressed) else None


class NgramLayer(NamedTuple):
    """Qwen4's PLELayer, which adds embeddings of the last few tokens to the state. Its table stays on disk."""

    width: int  # of those embeddings


BlockShape = Layer | NgramLayer | Matrix  # a matrix is the head


def shape_of(layer: LayerSpec, model: V3Model) -> Layer:
    """Raises Unsupported if a part of the layer is not understood."""
    mixer, feed_forward = layer.mixer, layer.feed_forward
    if mixer is not None and not isinstance(mixer, V3Mixer):
        raise Unsupported(f"autosplit cannot read the sizes of the {layer.kind.value} in layer {layer.index}")
    if isinstance(feed_forward, UnknownFeedForward):
        raise Unsupported(f"autosplit cannot find the MLP of layer {layer.index} under the names that it knows")
    if isinstance(mixer, Attention) and not model.family.ring_cache:  # it then takes as much as a full layer
        mixer = mixer._replace(window=0)
    int8_roles = _int8_roles(layer.modules) if model.release.int8_prefill else frozenset()
    if isinstance(feed_forward, Experts):
        return Layer(mixer, feed_forward.shared, feed_forward.expert, int8_roles)
    return Layer(mixer, feed_forward, None, int8_roles)


def ngram_modules(layer: LayerSpec) -> dict[str, Module]:
    """They are stored with a layer, but the loader places them by themselves, just before it."""
    return {name: module for name, module in layer.modules.items() if name.startswith("ple.")}


def ngram_shape_of(modules: Mapping[str, Module]) -> NgramLayer:
    if not (keys := modules.get("ple.key_proj")) or keys.format != "unquantized":
        raise Unsupported("autosplit sizes an n-gram layer in it only with an unquantized key_proj")
    return NgramLayer(keys.inputs)


def can_offload_experts(layer: LayerSpec) -> bool:
    """load_cpu_offload passes over a layer whose experts have another codebook than mul1."""
    expert = next((module for name, module in layer.modules.items() if module.format and is_expert(name)), None)
    return expert is not None and "mul1" in expert.parts


def is_all_int8(modules: Mapping[str, Module]) -> bool:
    """Whether every matrix can read a prompt in INT8, which needs no cuBLAS."""
    return all(_has_int8(module) and not is_expert(name) for name, module in modules.items() if module.format)


def _has_int8(module: Module) -> bool:
    """LinearEXL3._int8_prefill_eligible."""
    return "mul1" in module.parts and module.parts["trellis"].shape[-1] <= _TRELLIS_WORDS_PER_BIT * _MOST_INT8_BITS


def _int8_roles(modules: Mapping[str, Module]) -> frozenset[str]:
    of_mlp = (module for name, module in modules.items() if not module.in_attention and not is_expert(name))
    return frozenset(module.role for module in of_mlp if module.role and _has_int8(module))
