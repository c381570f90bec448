"""Gemma 4."""

from dataclasses import replace

from support.checkpoints.gguf_model import FULL
from support.checkpoints.gguf_recent import parts


def _attention(model, index):
    if index >= model.layers - model.shared_caches and not model.spare_projections:
        absent = ("attn_k", "attn_v", "attn_k_norm")
    elif model.values_from_keys and model.kind(index) == FULL:
        absent = ("attn_v",)
    else:
        absent = ()
    # Only a layer with all three projections is fused.
    form = replace(model, fused_qkv=False) if absent else model
    shapes = parts.attention(form, index) | parts.head_norms(model, index)
    return {name: shape for name, shape in shapes.items() if name not in absent}


def _layer(model, index):
    shapes = parts.norms(model, "attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm")
    shapes |= _attention(model, index) | {"layer_output_scale": (1,)}
    shapes |= parts.mlp(model, model.dense_width if model.experts else model.width)
    if model.experts:
        shapes |= parts.norms(model, "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")
        shapes |= parts.experts(model)
        shapes |= {"ffn_gate_inp.scale": (model.hidden,), "ffn_down_exps.scale": (model.experts,)}
    if size := model.per_layer_input:
        shapes |= {"inp_gate": (size, model.hidden), "proj": (model.hidden, size), "post_norm": (model.hidden,)}
    return shapes


def _ends(model):
    shapes = parts.final_norm(model) | {"rope_freqs": (model.head_dim // 2,)}
    if size := model.per_layer_input:
        shapes["per_layer_token_embd"] = (model.vocabulary, size * model.layers)
        shapes["per_layer_model_proj"] = (size * model.layers, model.hidden)
        shapes["per_layer_proj_norm"] = (size,)
    return shapes


def _settings(model):
    window_sizes = ["attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"]
    return {
        **parts.window_pattern(model),
        **(parts.kv_heads_by_layer(model) if model.window_kv_heads else {}),
        **dict.fromkeys(window_sizes, model.window_head_dim or model.head_dim),
        "attention.shared_kv_layers": model.shared_caches,
        "embedding_length_per_layer_input": model.per_layer_input,
        "rope.dimension_count": model.head_dim,
        "rope.freq_base_swa": 1e4,
        "final_logit_softcapping": 30.0,
    }


FAMILIES = {"gemma4": parts.Family(_layer, _settings, _ends)}
