"""Which mixer a GGUF layer has, which its tensors' names tell, and the mixer's sizes."""

from __future__ import annotations

from collections.abc import Mapping

from autosplit.profiler.model.families import ALL_SLIDE, family_of, slides
from autosplit.profiler.model.gguf_metadata import Metadata
from autosplit.profiler.model.layers import (
    Attention,
    Latent,
    Mixer,
    MixerKind,
    Projections,
    Recurrent,
    ShortConvolution,
    StateSpace,
    UnsizedMixer,
)
from autosplit.profiler.model.modules import Module
from autosplit.profiler.model.spec import Dimensions

_PATTERN = "attention.sliding_window_pattern"
# Llama 4 attends within chunks in three layers of four. llama.cpp caches a chunk as it does a window.
_LLAMA4_CHUNK, _LLAMA4_PERIOD = 8192, 4


def mixer_of(index: int, modules: Mapping[str, Module], metadata: Metadata, dimensions: Dimensions) -> Mixer:
    if any(name.startswith(("ssm_", "time_mix", "shortconv")) for name in modules):
        return _stateful(modules, metadata, dimensions)
    if any(name.startswith("attn_kv_a") for name in modules):
        return _latent(modules, metadata)
    if not modules or not (kv_heads := metadata.number("attention.head_count_kv", index, dimensions.heads)):
        return None
    window = _window(index, metadata)

    def head_size(name: str) -> int:
        usual = metadata.number(f"attention.{name}", default=dimensions.head_dim)
        return metadata.number(f"attention.{name}_swa", default=usual) if window else usual

    if (head_dim := head_size("key_length")) != head_size("value_length"):
        return UnsizedMixer(MixerKind.UNKNOWN)
    source, last_with_cache = None, metadata.number("block_count") - metadata.number("attention.shared_kv_layers") - 1
    if index > last_with_cache > 0:  # Gemma 4: the last layer with a cache is a full one, and the one before it slides
        source = last_with_cache - 1 if window else last_with_cache
    return Attention(Projections.of(modules), kv_heads * head_dim, window, "attn_q_norm" in modules, head_dim, source)


def _window(index: int, metadata: Metadata) -> int:
    """As `load_swa_pattern`: the file's pattern outranks the family's. A family with none ignores the file's window."""
    family = family_of(metadata.architecture)
    period, window = family.sliding_period, metadata.number("attention.sliding_window", default=family.usual_window)
    if metadata.architecture == "llama4" and metadata.value("attention.sliding_window") != 0:
        period, window = _LLAMA4_PERIOD, _LLAMA4_CHUNK
    if not period or not window:
        return 0
    if isinstance(metadata.value(_PATTERN), list):
        return window if metadata.number(_PATTERN, index) else 0
    period = metadata.number(_PATTERN, default=period) or ALL_SLIDE
    is_sliding = index % period != 0 if family.period_starts_full and period != ALL_SLIDE else slides(index, period)
    return window if is_sliding and index < metadata.trunk_layers else 0


def _latent(modules: Mapping[str, Module], metadata: Metadata) -> Mixer:
    key_dim, value_dim = metadata.number("attention.key_length_mla"), metadata.number("attention.value_length_mla")
    rank, rope_dim = metadata.number("attention.kv_lora_rank"), metadata.number("rope.dimension_count")
    # Files from before these lengths existed are run with a cache of whole keys and values.
    if not (key_dim and value_dim and rank and {"attn_k_b", "attn_v_b"} <= modules.keys()):
        return UnsizedMixer(MixerKind.LATENT)
    return Latent(Projections.of(modules), rank, rope_dim, key_dim - rope_dim, value_dim)


def _stateful(modules: Mapping[str, Module], metadata: Metadata, dimensions: Dimensions) -> Mixer:
    kernel, state_dim = metadata.number("ssm.conv_kernel"), metadata.number("ssm.state_size")
    inner, groups = metadata.number("ssm.inner_size"), metadata.number("ssm.group_count")
    heads = metadata.number("ssm.time_step_rank")
    if "shortconv.conv" in modules and (kept := metadata.number("shortconv.l_cache")):
        return ShortConvolution(dimensions.hidden, kept)
    if "ssm_f_a" in modules and kernel and (head_dim := metadata.number("kda.head_dim")):
        width = dimensions.heads * head_dim
        return Recurrent(Projections.of(modules), dimensions.heads, width, width, head_dim, kernel)
    if all((kernel, state_dim, inner, groups, heads)):
        if modules.keys() & {"ssm_beta", "ssm_ba", "ssm_beta_alpha"}:
            return Recurrent(Projections.of(modules), heads, groups * state_dim, inner, state_dim, kernel)
        if "ssm_in" in modules and "ssm_x" not in modules:  # which only the first Mamba has
            return StateSpace(heads, inner, groups, state_dim, kernel)
    return UnsizedMixer(MixerKind.RECURRENT)
