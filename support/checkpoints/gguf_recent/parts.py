"""Tensors and metadata that several architectures have. Shapes are in PyTorch's order: rows first."""

from collections.abc import Callable
from typing import NamedTuple

from support.checkpoints.gguf_model import FULL, WINDOW

SOFTMAX, SIGMOID, SQRT_SOFTPLUS = 1, 2, 4
NO_HEAD_SIZES = {"attention.key_length": None, "attention.value_length": None}


def norms(model, *names):
    return dict.fromkeys(names, (model.hidden,))


def final_norm(model):
    return norms(model, "output_norm")


class Family(NamedTuple):
    layer: Callable  # the shapes in one layer
    settings: Callable  # the metadata beside the common keys
    ends: Callable = final_norm  # the shapes outside the layers, without the embedding and the head


def tables(model):
    names = ["token_embd"] if model.tied else ["token_embd", "output"]
    return dict.fromkeys(names, (model.vocabulary, model.hidden))


def projections(model, queries, keys):
    if model.fused_qkv:
        return {"attn_qkv": (queries + 2 * keys, model.hidden)}
    return {"attn_q": (queries, model.hidden), "attn_k": (keys, model.hidden), "attn_v": (keys, model.hidden)}


def attention(model, index, gate_in_queries=False):
    heads, kv_heads, size = model.attention(index)
    queries = 2 * heads * size if gate_in_queries else heads * size
    return projections(model, queries, kv_heads * size) | {"attn_output": (model.hidden, heads * size)}


def head_norms(model, index):
    _, _, size = model.attention(index)
    return {"attn_q_norm": (size,), "attn_k_norm": (size,)}


def mlp(model, width, suffix=""):
    up = (width, model.hidden)
    return {f"ffn_gate{suffix}": up, f"ffn_up{suffix}": up, f"ffn_down{suffix}": (model.hidden, width)}


def experts(model, biased=False):
    count, width, hidden = model.experts, model.width, model.hidden
    shapes = {"ffn_gate_inp": (count, hidden), "ffn_down_exps": (count, hidden, width)}
    if model.fused_experts:
        shapes["ffn_gate_up_exps"] = (count, 2 * width, hidden)
    else:
        shapes |= dict.fromkeys(["ffn_gate_exps", "ffn_up_exps"], (count, width, hidden))
    if biased:
        shapes["exp_probs_b.bias"] = (count,)
    return shapes | (mlp(model, model.shared, "_shexp") if model.shared else {})


def feed_forward(model, index, biased=False):
    if not model.experts:
        return mlp(model, model.width)
    return mlp(model, model.dense_width) if index < model.dense_first else experts(model, biased)


def prediction(model):
    """What an MTP layer has beside the tensors of an ordinary one."""
    shapes = norms(model, "nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm")
    shapes["nextn.eh_proj"] = (model.hidden, 2 * model.hidden)
    if model.predicting_tables:
        shapes |= dict.fromkeys(["nextn.embed_tokens", "nextn.shared_head_head"], (model.vocabulary, model.hidden))
    return shapes


def common_settings(model):
    settings = {
        "block_count": len(model.blocks),
        "context_length": model.context,
        "embedding_length": model.hidden,
        "vocab_size": model.vocabulary,
        "feed_forward_length": model.dense_width if model.experts else model.width,
        "attention.head_count": model.heads,
        "attention.head_count_kv": model.kv_heads,
        "attention.key_length": model.head_dim,
        "attention.value_length": model.head_dim,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.sliding_window": model.window,
        "rope.freq_base": 1e6,
        "rope.dimension_count": model.rope_dim,
        "expert_count": model.experts,
        "expert_used_count": model.active,
        "expert_feed_forward_length": model.width if model.experts else 0,
        "expert_group_count": model.expert_groups,
        "expert_group_used_count": model.expert_groups // 2,
        "nextn_predict_layers": model.predicting,
    }
    return {key: value for key, value in settings.items() if value}


def routing(model, gating=SIGMOID):
    return {
        "leading_dense_block_count": model.dense_first,
        "expert_gating_func": gating,
        "expert_weights_scale": 2.5,
        "expert_weights_norm": True,
    }


def shared_count(model):
    return {"expert_shared_count": model.shared // model.width}


def shared_width(model):
    return {"expert_shared_feed_forward_length": model.shared or None}


def window_pattern(model):
    return {"attention.sliding_window_pattern": [model.kind(index) == WINDOW for index in model.blocks]}


def heads_by_layer(model):
    return {"attention.head_count": [model.attention(index)[0] for index in model.blocks]}


def kv_heads_by_layer(model):
    """A layer without attention has none."""
    counts = [model.attention(index)[1] if model.kind(index) in (FULL, WINDOW) else 0 for index in model.blocks]
    return {"attention.head_count_kv": counts}


def state_settings(model):
    return {
        "ssm.conv_kernel": model.convolution,
        "ssm.state_size": model.state_size,
        "ssm.group_count": model.state_groups,
        "ssm.time_step_rank": model.state_heads,
        "ssm.inner_size": model.state_heads * model.state_head_dim,
    }


def state_widths(model):
    """Of a recurrent layer's values, and of all that goes through its convolution."""
    inner = model.state_heads * model.state_head_dim
    return inner, inner + 2 * model.state_groups * model.state_size
