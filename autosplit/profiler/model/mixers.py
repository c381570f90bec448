"""Which mixer a safetensors layer has, going by its modules' names and by config.json."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from autosplit.common.errors import AutosplitError
from autosplit.profiler.model.config import number
from autosplit.profiler.model.families import Family, slides
from autosplit.profiler.model.layers import Attention, Latent, Mixer, MixerKind, Projections, Recurrent, UnsizedMixer
from autosplit.profiler.model.modules import Module, outputs_of
from autosplit.profiler.model.spec import Dimensions

_TELLING_NAMES = {
    MixerKind.LATENT: re.compile(r"kv_[ab]_proj|wkv_[ab]"),
    MixerKind.RECURRENT: re.compile(r"linear_attn|mamba|conv1d|(^|\.)conv\.|rg_lru|time_mix"),
    MixerKind.CROSS: re.compile(r"cross_att|encoder_attn"),
}
_LAYER_TYPES = {
    "full_attention": MixerKind.FULL,
    "attention": MixerKind.FULL,
    "sliding_attention": MixerKind.SLIDING,
    "chunked_attention": MixerKind.SLIDING,
    "linear_attention": MixerKind.RECURRENT,
    "mamba": MixerKind.RECURRENT,
    "conv": MixerKind.RECURRENT,
}
_MOST_PADDING = 128  # EXL2 and EXL3 pad a matrix by fewer columns than this


def mixer_of(
    index: int, modules: Mapping[str, Module], config: Mapping[str, Any], family: Family, dimensions: Dimensions
) -> Mixer:
    kind = _kind(index, modules, config)
    if kind is MixerKind.NONE:
        return None
    if kind is MixerKind.LATENT:
        return _latent(modules, config)
    if kind is MixerKind.RECURRENT and any(name.startswith("linear_attn.") for name in modules):
        return _delta_net(modules, config)
    if kind not in (MixerKind.FULL, MixerKind.SLIDING):
        return UnsizedMixer(kind)
    if not dimensions.heads:
        raise AutosplitError("config.json does not give num_attention_heads. Download the model's own config.json.")
    configured, stored = dimensions.kv_heads * dimensions.head_dim, outputs_of(modules, "k")
    has_own_width = stored and not 0 <= stored - configured < _MOST_PADDING
    if not (width := stored if has_own_width else configured):
        return UnsizedMixer(MixerKind.UNKNOWN)
    head_norms = any(name.endswith(".q_norm") for name in modules)
    return Attention(Projections.of(modules), width, _window(index, config, family), head_norms)


def _declared_kind(index: int, config: Mapping[str, Any]) -> MixerKind | None:
    types = config.get("layer_types")
    if isinstance(types, list) and index < len(types):
        return _LAYER_TYPES.get(str(types[index]), MixerKind.UNKNOWN)
    return None


def _kind(index: int, modules: Mapping[str, Module], config: Mapping[str, Any]) -> MixerKind:
    names = " ".join(f".{name}." for name in modules if ".experts." not in name)
    for kind, pattern in _TELLING_NAMES.items():
        if pattern.search(names):
            return kind
    if config.get("kv_lora_rank"):
        return MixerKind.LATENT
    declared = _declared_kind(index, config) or MixerKind.FULL
    if declared not in (MixerKind.FULL, MixerKind.SLIDING):
        return declared
    roles = {module.role for module in modules.values() if module.in_attention}
    if "k" in roles and config.get("attention_k_eq_v"):  # the values come from the keys' projection
        roles.add("v")
    if "qkv" in roles or {"q", "k", "v"} <= roles:
        return declared
    return MixerKind.UNKNOWN if roles else MixerKind.NONE


def _window(index: int, config: Mapping[str, Any], family: Family) -> int:
    """As transformers decides it: by layer_types, or else by a pattern, or else every layer slides."""
    if config.get("use_sliding_window") is False:
        return 0
    window = number(config, "window") or family.usual_window
    if declared := _declared_kind(index, config):
        return (window or number(config, "attention_chunk_size") or 0) if declared is MixerKind.SLIDING else 0
    if isinstance(letters := config.get("sliding_window_pattern"), str) and letters:  # such as LLLG: local or global
        return window if letters[index % len(letters)] == "L" else 0
    period = number(config, "sliding_window_pattern") or family.sliding_period
    return window if not period or slides(index, period) else 0


def _latent(modules: Mapping[str, Module], config: Mapping[str, Any]) -> Mixer:
    keys = ("kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim")
    rank, rope_dim, key_dim, value_dim = (number(config, key) or 0 for key in keys)
    if not (rank and key_dim and value_dim):
        return UnsizedMixer(MixerKind.LATENT)
    return Latent(Projections.of(modules), rank, rope_dim, key_dim, value_dim)


def _delta_net(modules: Mapping[str, Module], config: Mapping[str, Any]) -> Recurrent:
    """The defaults are those of transformers' Qwen3NextConfig."""
    value_heads, key_dim = number(config, "linear_num_value_heads") or 32, number(config, "linear_key_head_dim") or 128
    return Recurrent(
        Projections.of(modules),
        value_heads=value_heads,
        key_width=(number(config, "linear_num_key_heads") or 16) * key_dim,
        value_width=value_heads * (number(config, "linear_value_head_dim") or 128),
        key_dim=key_dim,
        conv_kernel=number(config, "linear_conv_kernel_dim") or 4,
    )
