"""Architectures with latent attention, alone or between layers of Kimi's delta attention."""

from support.checkpoints.gguf_model import RECURRENT
from support.checkpoints.gguf_recent import parts


def queries(model):
    rows, rank = model.heads * model.head_dim, model.query_rank
    if not rank:
        return {"attn_q": (rows, model.hidden)}
    return {"attn_q_a": (rank, model.hidden), "attn_q_a_norm": (rank,), "attn_q_b": (rows, rank)}


def _latent_attention(model):
    heads, rank = model.heads, model.latent_rank
    return queries(model) | {
        "attn_kv_a_mqa": (rank + model.rope_dim, model.hidden),
        "attn_kv_a_norm": (rank,),
        "attn_k_b": (heads, rank, model.head_dim - model.rope_dim),
        "attn_v_b": (heads, model.value_dim, rank),
        "attn_output": (model.hidden, heads * model.value_dim),
    }


def _delta_attention(model):
    hidden, heads, size = model.hidden, model.heads, model.state_head_dim
    inner = heads * size
    return {
        **parts.projections(model, inner, inner),
        **dict.fromkeys(["ssm_conv1d_q", "ssm_conv1d_k", "ssm_conv1d_v"], (inner, 1, model.convolution)),
        **dict.fromkeys(["ssm_f_a", "ssm_g_a"], (size, hidden)),
        **dict.fromkeys(["ssm_f_b", "ssm_g_b"], (inner, size)),
        "ssm_beta": (heads, hidden),
        "ssm_a": (heads, 1) if model.architecture == "kimi-linear" else (heads,),
        "ssm_dt.bias": (inner,),
        "ssm_norm": (size,),
        "attn_output": (hidden, inner),
    }


def layer(model, index):
    mixer = _delta_attention(model) if model.kind(index) == RECURRENT else _latent_attention(model)
    return parts.norms(model, "attn_norm", "ffn_norm") | mixer | parts.feed_forward(model, index, model.router_bias)


def _settings(model):
    return {
        **parts.routing(model, parts.SIGMOID if model.router_bias else parts.SOFTMAX),
        **parts.shared_count(model),
        "attention.q_lora_rank": model.query_rank or None,
        "attention.kv_lora_rank": model.latent_rank,
        "attention.key_length": model.latent_rank + model.rope_dim,
        "attention.value_length": model.latent_rank,
        "attention.key_length_mla": model.head_dim,
        "attention.value_length_mla": model.value_dim,
        "rope.dimension_count": model.rope_dim,
    }


def recurrent_settings(model):
    state = {"ssm.conv_kernel": model.convolution, "kda.head_dim": model.state_head_dim}
    return _settings(model) | parts.kv_heads_by_layer(model) | state


def _kimi_settings(model):
    """The length of a value is the config's head size, which no layer has."""
    return recurrent_settings(model) | {
        "attention.value_length": model.hidden // model.heads,
        "expert_weights_norm": None,
    }


FAMILIES = {
    "deepseek2": parts.Family(layer, _settings),
    "mistral4": parts.Family(layer, _settings),
    "kimi-linear": parts.Family(layer, _kimi_settings),
}
