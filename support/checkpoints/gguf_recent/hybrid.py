"""Architectures that mix attention with Mamba 2 or with short convolutions."""

from support.checkpoints.gguf_model import FULL, MLP_ONLY, RECURRENT
from support.checkpoints.gguf_recent import parts


def _mamba(model):
    heads, groups = model.state_heads, model.state_groups
    inner, convolved = parts.state_widths(model)
    return {
        "ssm_in": (inner + convolved + heads, model.hidden),
        "ssm_conv1d": (convolved, model.convolution),
        "ssm_conv1d.bias": (convolved,),
        "ssm_dt.bias": (heads,),
        "ssm_a": (heads, 1),
        "ssm_d": (heads, 1),
        "ssm_norm": (groups, inner // groups),
        "ssm_out": (model.hidden, inner),
    }


def _mamba_settings(model):
    return parts.state_settings(model) | parts.kv_heads_by_layer(model) | {"rope.scaling.finetuned": False}


def _nemotron_feed_forward(model):
    """It has no gates."""
    count, width, hidden = model.experts, model.width, model.hidden
    if not count:
        return {"ffn_up": (width, hidden), "ffn_down": (hidden, width)}
    inputs = model.expert_latent or hidden
    shapes = {
        "ffn_gate_inp": (count, hidden),
        "exp_probs_b.bias": (count,),
        "ffn_up_exps": (count, width, inputs),
        "ffn_down_exps": (count, inputs, width),
        "ffn_up_shexp": (model.shared, hidden),
        "ffn_down_shexp": (hidden, model.shared),
    }
    if model.expert_latent:
        shapes |= {"ffn_latent_down": (inputs, hidden), "ffn_latent_up": (hidden, inputs)}
    return shapes


def _nemotron_layer(model, index):
    """A layer does one thing, except for the MTP layer, which has both attention and experts."""
    shapes = parts.norms(model, "attn_norm")
    if model.kind(index) == RECURRENT:
        return shapes | _mamba(model)
    if model.kind(index) == FULL:
        shapes |= parts.attention(model, index)
    if index >= model.layers:
        shapes |= parts.norms(model, "post_attention_norm")
    if model.kind(index) == MLP_ONLY or index >= model.layers:
        shapes |= _nemotron_feed_forward(model)
    return shapes


def _nemotron_settings(model):
    widths = [model.width if model.kind(i) == MLP_ONLY or i >= model.layers else 0 for i in model.blocks]
    return _mamba_settings(model) | {"feed_forward_length": widths, "attention.layer_norm_epsilon": 1e-5}


def _nemotron_moe_settings(model):
    return {
        **_nemotron_settings(model),
        **parts.shared_width(model),
        **dict.fromkeys(["expert_shared_count", "expert_group_count", "expert_group_used_count"], 1),
        "expert_weights_norm": True,
        "expert_weights_scale": 2.5,
        "moe_latent_size": model.expert_latent or None,
    }


def _granite_layer(model, index):
    mixer = _mamba(model) if model.kind(index) == RECURRENT else parts.attention(model, index)
    return parts.norms(model, "attn_norm", "ffn_norm") | mixer | parts.feed_forward(model, index)


def _granite_settings(model):
    return {
        **_mamba_settings(model),
        **parts.NO_HEAD_SIZES,
        **parts.shared_width(model),
        "feed_forward_length": model.width,
        "expert_feed_forward_length": None,
        "rope.dimension_count": model.head_dim,
        "attention.scale": 1 / model.head_dim,
        "embedding_scale": 12.0,
        "residual_scale": 0.22,
        "logit_scale": 16.0,
    }


def _lfm_layer(model, index):
    hidden = model.hidden
    if model.kind(index) == RECURRENT:
        mixer = {
            "shortconv.conv": (hidden, model.convolution),
            "shortconv.in_proj": (3 * hidden, hidden),
            "shortconv.out_proj": (hidden, hidden),
        }
    else:
        mixer = parts.attention(model, index) | parts.head_norms(model, index)
    return parts.norms(model, "attn_norm", "ffn_norm") | mixer | parts.feed_forward(model, index, biased=True)


def _lfm_settings(model):
    return parts.kv_heads_by_layer(model) | parts.NO_HEAD_SIZES | {"shortconv.l_cache": model.convolution}


def _lfm_moe_settings(model):
    return _lfm_settings(model) | {"leading_dense_block_count": model.dense_first, "expert_gating_func": parts.SIGMOID}


def _lfm_ends(model):
    """Despite its name, this is the final norm."""
    return parts.norms(model, "token_embd_norm")


FAMILIES = {
    "nemotron_h": parts.Family(_nemotron_layer, _nemotron_settings),
    "nemotron_h_moe": parts.Family(_nemotron_layer, _nemotron_moe_settings),
    "granitehybrid": parts.Family(_granite_layer, _granite_settings),
    "lfm2": parts.Family(_lfm_layer, _lfm_settings, _lfm_ends),
    "lfm2moe": parts.Family(_lfm_layer, _lfm_moe_settings, _lfm_ends),
}
