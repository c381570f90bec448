"""What each kind of layer keeps for the tokens that it has read."""

from __future__ import annotations

from autosplit.common.units import PAGE_TOKENS, round_up
from autosplit.loaders.exllamav3 import cache_bits
from autosplit.loaders.exllamav3.releases import States
from autosplit.loaders.exllamav3.settings import CacheSize, V3Model
from autosplit.loaders.exllamav3.shapes import BlockShape, Layer, NgramLayer
from autosplit.profiler.model.layers import Attention, Compressed, Latent, Recurrent, StateSpace

SCALE_GROUP = 32  # elements of a quantized cache that share an FP16 scale
_RING_SURPLUS = 2 * PAGE_TOKENS  # sliding_window_overp
_NGRAM_HISTORY = 9  # conv_state_len in ple.py


def paged_width(layer: Layer) -> int:
    """The width of the layer's keys if attention reads all of them from the paged cache, and otherwise 0."""
    mixer = layer.mixer
    return mixer.kv_width if isinstance(mixer, Attention) and not (mixer.window or mixer.indexer) else 0


def cache_tensors(model: V3Model, shape: BlockShape, size: CacheSize) -> list[int]:
    """The `alloc` methods in cache/, and those of the modules' states."""
    if isinstance(shape, NgramLayer):
        width = model.dimensions.streams * model.dimensions.hidden
        return [2 * size.state_slots * width * (_NGRAM_HISTORY + size.draft_tokens)]
    mixer, (key_bits, value_bits) = shape.mixer if isinstance(shape, Layer) else None, cache_bits(size.type)
    if isinstance(mixer, Attention) and mixer.window:
        return [_ring(size, mixer.window, mixer.kv_width)] * 2
    if isinstance(mixer, Attention):
        keys, values = (_paged(size.tokens * mixer.kv_width, bits) for bits in (key_bits, value_bits))
        tensors = sorted(keys + values, reverse=True)
        if indexer := mixer.indexer:  # its keys, and one for each pool of them
            tensors += [2 * size.tokens * indexer.head_dim, 2 * size.tokens // indexer.pool * indexer.head_dim]
        return tensors
    if isinstance(mixer, Latent):
        tensors = [*_paged(size.tokens * mixer.rank, key_bits), 2 * size.tokens * mixer.rope_dim]
        if indexer := mixer.indexer:  # the same, and a gate beside each key
            tensors += [4 * size.tokens * indexer.head_dim, 2 * size.tokens // indexer.pool * indexer.head_dim]
        return tensors
    if isinstance(mixer, Compressed):
        return _compressed(mixer, size, key_bits if model.release.quantizes_compressed_cache else 16)
    if isinstance(mixer, Recurrent | StateSpace):
        return _states(mixer, size, model.release.states)
    return []


def _paged(elements: int, bits: int) -> list[int]:
    return [2 * elements] if bits == 16 else [elements * bits // 8, 2 * elements // SCALE_GROUP]


def _ring(size: CacheSize, window: int, width: int) -> int:
    """One for each sequence, always in FP16."""
    return 2 * size.state_slots * round_up(window + _RING_SURPLUS, PAGE_TOKENS) * width


def _compressed(mixer: Compressed, size: CacheSize, bits: int) -> list[int]:
    """DSV4LayerState and CacheLayer_dsa. A compressor keeps a page of its inputs, so that it can be rewound."""
    tensors = [_ring(size, mixer.window, mixer.head_dim)]
    if not mixer.ratio:
        return tensors
    entries, inputs = size.tokens // mixer.ratio, size.state_slots * (PAGE_TOKENS + mixer.ratio)
    if indexer := mixer.indexer:  # such a layer's entries overlap, which doubles the inputs and keeps more in FP32
        for width in (mixer.head_dim, indexer.head_dim):
            tensors += [4 * inputs * width] * 2 + [8 * (inputs + size.state_slots * mixer.ratio) * width]
        tensors.append(2 * entries * indexer.head_dim)
    else:
        tensors += [2 * inputs * mixer.head_dim] * 2
    return [*tensors, *_paged(entries * (mixer.head_dim - mixer.rope_dim), bits), 2 * entries * mixer.rope_dim]


def _states(mixer: Recurrent | StateSpace, size: CacheSize, states: States) -> list[int]:
    """GDNLayerState."""
    slots, steps = size.state_slots, 1 + size.draft_tokens
    convolution = 2 * slots * mixer.conv_width * (mixer.conv_kernel + size.draft_tokens)
    if states is States.ONE_FOR_EACH_GUESS:
        return [convolution, 4 * slots * steps * mixer.state_elements]
    item = 2 if states is States.TWO_IN_FP16 and isinstance(mixer, Recurrent) else 4  # Mamba's are always FP32
    decay = mixer.key_width if isinstance(mixer, Recurrent) and mixer.has_decay_for_each_channel else 0
    return [convolution, 2 * item * slots * mixer.state_elements, slots * steps * (2 * mixer.conv_width + 4 * decay)]
