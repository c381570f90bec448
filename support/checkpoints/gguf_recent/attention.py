"""Architectures with ordinary attention in every layer, over all tokens or a window."""

from support.checkpoints.gguf_recent import parts


def _normed_attention(model, index):
    return parts.norms(model, "attn_norm", "ffn_norm") | parts.attention(model, index) | parts.head_norms(model, index)


def _qwen_vl_layer(model, index):
    return _normed_attention(model, index) | parts.feed_forward(model, index)


def _qwen_vl_settings(model):
    return {"rope.dimension_sections": [24, 20, 20, 0], "n_deepstack_layers": 3}


def _minimax_layer(model, index):
    wide = {"attn_q_norm": (model.heads * model.head_dim,), "attn_k_norm": (model.kv_heads * model.head_dim,)}
    return _normed_attention(model, index) | wide | parts.experts(model, biased=True)


def _minimax_settings(model):
    return {"feed_forward_length": model.width, "expert_gating_func": parts.SIGMOID}


def _muse_layer(model, index):
    shapes = _normed_attention(model, index) | parts.norms(model, "post_attention_norm", "post_ffw_norm")
    return shapes | {"attn_gate": (model.heads * model.head_dim, model.hidden)} | parts.mlp(model, model.width)


def _muse_settings(model):
    return parts.window_pattern(model) | {"final_logit_softcapping": 20.0, "logit_scale": 0.196}


def _attention_with_head_gates(model, index):
    heads, _, _ = model.attention(index)
    return _normed_attention(model, index) | {"attn_gate": (heads, model.hidden)}


def _laguna_layer(model, index):
    return _attention_with_head_gates(model, index) | parts.feed_forward(model, index, biased=True)


def _laguna_settings(model):
    """The file has no pattern: llama.cpp takes the first layer in four to be full."""
    rope = {"rope.dimension_count_swa": model.head_dim, "rope.freq_base_swa": 1e4}
    return parts.heads_by_layer(model) | parts.routing(model) | parts.shared_width(model) | rope


def _step_layer(model, index):
    if index < model.layers:
        return _laguna_layer(model, index)
    head = {"nextn.shared_head_head": (model.vocabulary, model.hidden)}
    return _attention_with_head_gates(model, index) | parts.mlp(model, model.dense_width) | head


def _step_settings(model):
    # Only the last two layers clamp their activations.
    limits = [7.0 if model.layers - 2 <= index < model.layers else 0.0 for index in model.blocks]
    return {
        **parts.heads_by_layer(model),
        **parts.kv_heads_by_layer(model),
        **parts.window_pattern(model),
        **parts.routing(model),
        **parts.shared_width(model),
        "moe_every_n_layers": 1,
        "rope.freq_base_swa": 1e4,
        "swiglu_clamp_exp": limits,
        "swiglu_clamp_shexp": limits,
    }


def _ends_with_rope_factors(model):
    return parts.final_norm(model) | {"rope_freqs": (model.head_dim // 2,)}


def _llama4_layer(model, index):
    shapes = parts.norms(model, "attn_norm", "ffn_norm") | parts.attention(model, index)
    has_experts = (index + 1) % model.expert_step == 0
    return shapes | (parts.experts(model) if has_experts else parts.mlp(model, model.dense_width))


def _llama4_settings(model):
    """The file has neither the size of a chunk nor the pattern."""
    return {
        "interleave_moe_layer_step": model.expert_step,
        "rope.dimension_count": model.head_dim,
        "attention.sliding_window": None,
    }


def _llama4_ends(model):
    """Scout scales its positions. Maverick, with experts in every other layer, does not."""
    return _ends_with_rope_factors(model) if model.expert_step == 1 else parts.final_norm(model)


def _glm_layer(model, index):
    shapes = parts.attention(model, index)
    shapes |= {f"{name}.bias": shape[:1] for name, shape in shapes.items() if name != "attn_output"}
    if model.qk_norms:
        shapes |= parts.head_norms(model, index)
    shapes |= parts.norms(model, "attn_norm", "post_attention_norm")
    return shapes | parts.feed_forward(model, index, biased=True)


def _glm_settings(model):
    return parts.routing(model) | parts.shared_count(model)


FAMILIES = {
    "qwen3vl": parts.Family(_qwen_vl_layer, _qwen_vl_settings),
    "qwen3vlmoe": parts.Family(_qwen_vl_layer, _qwen_vl_settings),
    "minimax-m2": parts.Family(_minimax_layer, _minimax_settings),
    "muse-glimmer": parts.Family(_muse_layer, _muse_settings),
    "laguna": parts.Family(_laguna_layer, _laguna_settings),
    "step35": parts.Family(_step_layer, _step_settings, _ends_with_rope_factors),
    "llama4": parts.Family(_llama4_layer, _llama4_settings, _llama4_ends),
    "glm4moe": parts.Family(_glm_layer, _glm_settings),
}
