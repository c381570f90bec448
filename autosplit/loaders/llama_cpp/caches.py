"""What each layer keeps between tokens: keys and values, compressed vectors, or a recurrent state."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from autosplit.loaders.llama_cpp.cache_types import ggml_types
from autosplit.profiler.model.layers import Attention, Latent, LayerSpec, Stateful
from autosplit.profiler.sources.gguf import TYPES

_ROTATION_STEP = 64


class Kept(NamedTuple):
    """Bytes, in the buffers that a device has for them."""

    full: int = 0  # for each token
    sliding: int = 0  # for each token
    state: int = 0  # for each sequence
    rotations: int = 0


class Caches:
    def __init__(self, layers: Sequence[LayerSpec | None], cache: str, widest_values: int) -> None:
        """Without flash attention every layer's values are as wide as the `widest_values`. With it, that is 0."""
        each = [_kept(layer, cache, widest_values) if layer else Kept() for layer in layers]
        if not any(kept.state for kept in each):  # then even a layer with no attention gets a cache for values
            no_keys = Kept(full=TYPES[ggml_types(cache)[1]].nbytes(widest_values))
            each = [
                no_keys if layer and layer.mixer is None else kept for layer, kept in zip(layers, each, strict=True)
            ]
        self._before = [(0, *accumulate(column)) for column in zip(*each, strict=True)]

    def of(self, run: range) -> Kept:
        return Kept(*[before[run.stop] - before[run.start] for before in self._before])


def rotation_bytes(head_dim: int, cache_type: str, *, of_keys: bool) -> int:
    """Of the matrix that spreads a head's outliers before it is quantized (`init_rotation`), or 0 if there is none."""
    if TYPES[cache_type].block == 1 or head_dim % _ROTATION_STEP:
        return 0
    side = head_dim & -head_dim if of_keys else _ROTATION_STEP  # for keys, the largest power of two that divides it
    return 4 * side * side


def history_elements(mixer: Stateful) -> int:
    """The last few tokens, which the convolution needs again."""
    return (mixer.conv_kernel - 1) * mixer.conv_width


def key_width(layer: LayerSpec) -> int:
    """The elements that are cached as one token's key."""
    return layer.mixer.rank + layer.mixer.rope_dim if isinstance(layer.mixer, Latent) else layer.kv_width


def _kept(layer: LayerSpec, cache: str, widest_values: int) -> Kept:
    mixer, (keys, values) = layer.mixer, ggml_types(cache)
    if isinstance(mixer, Stateful):  # n_embd_r and n_embd_s, always in FP32
        return Kept(state=4 * (history_elements(mixer) + mixer.state_elements))
    size = TYPES[keys].nbytes(key_width(layer))
    if isinstance(mixer, Latent):
        return Kept(full=size, rotations=rotation_bytes(key_width(layer), keys, of_keys=True))
    if not isinstance(mixer, Attention) or not layer.kv_width:
        return Kept()
    size += TYPES[values].nbytes(widest_values or layer.kv_width)
    rotations = rotation_bytes(mixer.head_dim, keys, of_keys=True) + rotation_bytes(
        mixer.head_dim, values, of_keys=False
    )
    return Kept(sliding=size, rotations=rotations) if layer.window else Kept(full=size, rotations=rotations)
