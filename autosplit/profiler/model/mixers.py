"""Which mixer a safetensors layer has, going by its modules' names and by config.json."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from autosplit.common.errors import AutosplitError
from autosplit.profiler.model.config import number
from autosplit.profiler.model.families import Family, slides
from autosplit.profiler.model.layers import (
    Attention,
    Compressed,
    Indexer,
    Latent,
    Mixer,
    MixerKind,
    Projections,
    Recurrent,
    StateSpace,
    UnsizedMixer,
)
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
    "indexed_attention": MixerKind.FULL,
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
    if "attn.wkv" in modules and "attn.wq_b" in modules:
        return _compressed(modules, config)
    kind = _kind(index, modules, config)
    if kind is MixerKind.NONE:
        return None
    if kind is MixerKind.LATENT:
        return _latent(modules, config)
    if kind is MixerKind.RECURRENT and any(name.startswith("linear_attn.") for name in modules):
        return _delta_net(modules, config)
    if kind is MixerKind.RECURRENT and "self_attn.f_b_proj" in modules:
        return _kimi_delta_net(modules)
    if kind is MixerKind.RECURRENT and "mixer.in_proj" in modules:
        return _mamba2(modules, config)
    if kind not in (MixerKind.FULL, MixerKind.SLIDING):
        return UnsizedMixer(kind)
    if not dimensions.heads:
        raise AutosplitError("config.json does not give num_attention_heads. Download the model's own config.json.")
    configured, stored = dimensions.kv_heads * dimensions.head_dim, outputs_of(modules, "k")
    has_own_width = stored and not 0 <= stored - configured < _MOST_PADDING
    if not (width := stored if has_own_width else configured):
        return UnsizedMixer(MixerKind.UNKNOWN)
    head_norms = any(name.endswith(".q_norm") for name in modules)
    window = _window(index, config, family)
    head_dim = 0 if window else number(config, "global_head_dim") or 0
    return Attention(
        Projections.of(modules), width, window, head_norms, head_dim, indexer=_qwen_indexer(modules, config)
    )


def _declared_kind(index: int, config: Mapping[str, Any]) -> MixerKind | None:
    types = config.get("layer_types")
    if isinstance(types, list) and index < len(types):
        return _LAYER_TYPES.get(str(types[index]), MixerKind.UNKNOWN)
    return None


def _kind(index: int, modules: Mapping[str, Module], config: Mapping[str, Any]) -> MixerKind:
    names = " ".join(f".{name}." for name in modules if ".experts." not in name and not name.startswith("ple."))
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
    indexer = _indexer(config, pool=number(config, "index_kpool") or 1) if config.get("index_topk") else None
    return Latent(Projections.of(modules), rank, rope_dim, key_dim, value_dim, indexer)


def _indexer(config: Mapping[str, Any], pool: int) -> Indexer:
    """The defaults are DeepSeek V4's."""
    heads, head_dim = number(config, "index_n_heads") or 64, number(config, "index_head_dim") or 128
    return Indexer(heads, head_dim, number(config, "index_topk") or 512, pool)


def _qwen_indexer(modules: Mapping[str, Module], config: Mapping[str, Any]) -> Indexer | None:
    """One matrix makes the queries of all its heads, and a single key."""
    if (projection := modules.get("self_attn.indexer.index_qk_proj")) is None:
        return None
    head_dim, pool = number(config, "indexer_head_dim") or 128, number(config, "indexer_compress_ratio") or 4
    return Indexer(projection.outputs // head_dim - 1, head_dim, number(config, "indexer_budget") or 2048, pool)


def _compressed(modules: Mapping[str, Module], config: Mapping[str, Any]) -> Compressed:
    """The compressor has a position embedding (`ape`) for each of the tokens that it joins."""
    compressor = modules.get("attn.compressor")
    ratio = compressor.parts["ape"].shape[0] if compressor and "ape" in compressor.parts else 0
    return Compressed(
        Projections.of(modules),
        head_dim=number(config, "head_dim") or 512,
        rope_dim=number(config, "qk_rope_head_dim") or 64,
        window=number(config, "window") or 128,
        ratio=ratio,
        indexer=_indexer(config, pool=ratio) if ratio and "attn.indexer.wq_b" in modules else None,
    )


def _mamba2(modules: Mapping[str, Module], config: Mapping[str, Any]) -> Mixer:
    keys = ("mamba_num_heads", "mamba_head_dim", "n_groups", "ssm_state_size")
    heads, head_dim, groups, state_dim = (number(config, key) or 0 for key in keys)
    if not (heads and head_dim and groups and state_dim):
        return UnsizedMixer(MixerKind.RECURRENT)
    kernel = number(config, "conv_kernel") or 4
    return StateSpace(heads, heads * head_dim, groups, state_dim, kernel, Projections.of(modules))


def _kimi_delta_net(modules: Mapping[str, Module]) -> Mixer:
    """Its decay goes through a matrix that is as narrow as one head, and comes out as wide as all of them."""
    decay = modules["self_attn.f_b_proj"]
    weights = (module.parts.get("weight") for name, module in modules.items() if name.endswith("conv1d"))
    if not (decay.format and decay.inputs) or not (convolution := next(weights, None)) or not convolution.shape:
        return UnsizedMixer(MixerKind.RECURRENT)
    width, head_dim = decay.outputs, decay.inputs
    return Recurrent(Projections.of(modules), width // head_dim, width, width, head_dim, convolution.shape[-1])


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
