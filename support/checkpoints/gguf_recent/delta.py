"""Qwen's models with gated delta nets between the attention layers."""

from support.checkpoints.gguf_model import RECURRENT
from support.checkpoints.gguf_recent import parts


def _delta_net(model):
    hidden, heads = model.hidden, model.state_heads
    inner, convolved = parts.state_widths(model)
    shapes = {
        "ssm_conv1d": (convolved, model.convolution),
        "ssm_dt.bias": (heads,),
        "ssm_a": (heads,),
        "ssm_norm": (model.state_head_dim,),
        "ssm_out": (hidden, inner),
    }
    if model.fused_inputs:
        return shapes | {"attn_qkv_gate": (convolved + inner, hidden), "ssm_beta_alpha": (2 * heads, hidden)}
    shapes |= {"attn_qkv": (convolved, hidden), "attn_gate": (inner, hidden)}
    if model.architecture == "qwen3next":
        return shapes | {"ssm_ba": (2 * heads, hidden)}
    return shapes | {"ssm_beta": (heads, hidden), "ssm_alpha": (heads, hidden)}


def layer_without_norms(model, index):
    if model.kind(index) == RECURRENT:
        shapes = _delta_net(model)
    else:
        shapes = parts.attention(model, index, gate_in_queries=True) | parts.head_norms(model, index)
    if model.experts:
        shapes["ffn_gate_inp_shexp"] = (model.hidden,)
    return shapes | parts.feed_forward(model, index)


def _layer(model, index):
    return parts.norms(model, "attn_norm", "post_attention_norm") | layer_without_norms(model, index)


def _next_settings(model):
    return parts.state_settings(model) | parts.shared_width(model) | {"full_attention_interval": len(model.pattern)}


def settings(model):
    return _next_settings(model) | {
        "attention.recurrent_layers": [model.kind(index) == RECURRENT for index in model.blocks],
        "rope.dimension_sections": [11, 11, 10, 0],
    }


FAMILIES = {
    "qwen35": parts.Family(_layer, settings),
    "qwen35moe": parts.Family(_layer, settings),
    "qwen3next": parts.Family(_layer, _next_settings),
}
