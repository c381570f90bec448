"""Architectures with sparse attention and several residual streams. Their own sizes are fixed, and none has MTP."""

from support.checkpoints.gguf_model import FULL
from support.checkpoints.gguf_recent import delta, latent, parts

STREAMS, INDEX_DIM, POOL = 4, 128, 4
QWEN_INDEX_HEADS, QWEN_STREAM_RANK = 4, 320
NGRAM_LAYER, NGRAM_SIZE, NGRAM_HEADS, NGRAM_ROWS = 1, 3, 16, 20_000_000
GLM_INDEX_HEADS = 32
DEEPSEEK_INDEX_HEADS, OUTPUT_GROUPS, OUTPUT_RANK, HASHED_LAYERS = 64, 8, 1024, 3


def _indexer_settings(heads, top):
    return {
        "attention.indexer.head_count": heads,
        "attention.indexer.key_length": INDEX_DIM,
        "attention.indexer.top_k": top,
        "hyper_connection.count": STREAMS,
    }


def _qwen_mixer(model, name):
    wide = STREAMS * model.hidden
    return {f"{name}_norm": (wide,), f"{name}_up": (wide, QWEN_STREAM_RANK)}


def _qwen_layer(model, index):
    hidden, wide = model.hidden, STREAMS * model.hidden
    shapes = delta.layer_without_norms(model, index)
    for name in ("hc_attn", "hc_ffn"):
        shapes |= _qwen_mixer(model, name)
        if model.fused_inputs:
            shapes[f"{name}_down_inject"] = (QWEN_STREAM_RANK + STREAMS, wide)
        else:
            shapes |= {f"{name}_down": (QWEN_STREAM_RANK, wide), f"{name}_inject": (STREAMS, wide)}
    if model.kind(index) == FULL:
        shapes |= {"indexer.q_proj": (QWEN_INDEX_HEADS * INDEX_DIM, hidden), "indexer.k_proj": (INDEX_DIM, hidden)}
        shapes |= dict.fromkeys(["indexer.q_norm", "indexer.k_norm"], (INDEX_DIM,))
    if index == NGRAM_LAYER:
        shapes |= {"ple_key": (wide, hidden), "ple_value": (hidden, hidden), "ple_conv1d": (wide, model.convolution)}
        shapes |= dict.fromkeys(["ple_norm_key", "ple_norm_query", "ple_norm_conv"], (wide,))
    return shapes


def _qwen_ends(model):
    return _qwen_mixer(model, "output_hc") | {
        "output_hc_down": (QWEN_STREAM_RANK, STREAMS * model.hidden),
        "per_layer_token_embd": (NGRAM_HEADS * NGRAM_ROWS, model.hidden // NGRAM_HEADS),
    }


def _qwen_settings(model):
    return {
        **delta.settings(model),
        **_indexer_settings(QWEN_INDEX_HEADS, 2048),
        "hyper_connection.low_rank": QWEN_STREAM_RANK,
        "attention.compress_ratios": [POOL if model.kind(index) == FULL else 0 for index in model.blocks],
        "embedding_length_per_layer_input": model.hidden // NGRAM_HEADS,
        "ple.layers": [NGRAM_LAYER],
        "ple.ngram_size": NGRAM_SIZE,
        "ple.heads_per_ngram": NGRAM_HEADS // (NGRAM_SIZE - 1),
        "ple.conv_kernel": model.convolution,
        "ple.eos_token_id": 2,
        "ple.layer_multipliers": [2**44 + 2 * place + 1 for place in range(NGRAM_SIZE)],
        "ple.head_offsets": [head * NGRAM_ROWS for head in range(NGRAM_HEADS)],
        "ple.head_vocab_sizes": [NGRAM_ROWS] * NGRAM_HEADS,
    }


def _stream_mixers(model):
    rows = (STREAMS + 2) * STREAMS
    mixer = {"fn": (rows, STREAMS * model.hidden), "base": (rows,), "scale": (3,)}
    return {f"hc_{place}_{name}": shape for place in ("attn", "ffn") for name, shape in mixer.items()}


def _stream_settings(model):
    return {
        "hyper_connection.sinkhorn_iterations": 20,
        "hyper_connection.epsilon": 1e-6,
        **dict.fromkeys(["swiglu_clamp_exp", "swiglu_clamp_shexp"], [10.0] * len(model.blocks)),
    }


def _index_queries(model, heads):
    return {"indexer.proj": (heads, model.hidden), "indexer.attn_q_b": (heads * INDEX_DIM, model.query_rank)}


def _glm_layer(model, index):
    shapes = latent.layer(model, index) | _stream_mixers(model)
    if model.kind(index) == FULL:
        shapes |= _index_queries(model, GLM_INDEX_HEADS) | {"indexer_compressor_ape": (POOL, INDEX_DIM)}
        shapes |= dict.fromkeys(["indexer.k_norm", "indexer.k_norm.bias"], (INDEX_DIM,))
        shapes |= dict.fromkeys(["indexer.attn_k", "indexer_compressor_gate"], (INDEX_DIM, model.hidden))
    return shapes


def _glm_settings(model):
    return {
        **latent.recurrent_settings(model),
        **_indexer_settings(GLM_INDEX_HEADS, 2048),
        **_stream_settings(model),
        "attention.layer_norm_epsilon": 1e-6,
        "attention.indexer.kpool": POOL,
        "attention.indexer.kpool_select_tail": True,
        "kda.gate_lower_bound": -5.0,
    }


def _compression(index):
    """How many tokens of a DeepSeek-V4 layer share one entry of its long cache. The first two layers have none."""
    if index < 2:
        return 0
    return 128 if index % 2 else POOL


def _compressor(model, name, size, ratio):
    rows = 2 * size if ratio == POOL else size
    shapes = {"kv": (rows, model.hidden), "gate": (rows, model.hidden), "ape": (ratio, rows), "norm": (size,)}
    return {f"{name}_compressor_{part}": shape for part, shape in shapes.items()}


def _deepseek_layer(model, index):
    size, ratio = model.head_dim, _compression(index)
    shapes = {
        **parts.norms(model, "attn_norm", "ffn_norm"),
        **latent.queries(model),
        **_stream_mixers(model),
        **parts.experts(model, biased=index >= HASHED_LAYERS),
        "attn_sinks": (model.heads,),
        "attn_kv": (size, model.hidden),
        "attn_kv_a_norm": (size,),
        "attn_output_a": (OUTPUT_GROUPS * OUTPUT_RANK, model.heads * size // OUTPUT_GROUPS),
        "attn_output_b": (model.hidden, OUTPUT_GROUPS * OUTPUT_RANK),
    }
    if index < HASHED_LAYERS:
        shapes["ffn_gate_tid2eid"] = (model.vocabulary, model.active)
    if ratio:
        shapes |= _compressor(model, "attn", size, ratio)
    if ratio == POOL:
        shapes |= _index_queries(model, DEEPSEEK_INDEX_HEADS) | _compressor(model, "indexer", INDEX_DIM, ratio)
    return shapes


def _deepseek_ends(model):
    mixer = {"output_hc_fn": (STREAMS, STREAMS * model.hidden), "output_hc_base": (STREAMS,), "output_hc_scale": (1,)}
    return parts.final_norm(model) | mixer


def _deepseek_settings(model):
    return {
        **parts.routing(model, parts.SQRT_SOFTPLUS),
        **parts.shared_count(model),
        **_indexer_settings(DEEPSEEK_INDEX_HEADS, 512),
        **_stream_settings(model),
        "leading_dense_block_count": None,
        "attention.q_lora_rank": model.query_rank,
        "attention.output_group_count": OUTPUT_GROUPS,
        "attention.output_lora_rank": OUTPUT_RANK,
        # The list ends with an entry for the MTP layer, which the converter puts into another file.
        "attention.compress_ratios": [*map(_compression, model.blocks), 0],
        "attention.compress_rope_freq_base": 160000.0,
        "hash_layer_count": HASHED_LAYERS,
        "embedding_length_out": STREAMS * model.hidden,
    }


FAMILIES = {
    "qwen4exp": parts.Family(_qwen_layer, _qwen_settings, _qwen_ends),
    "glm5-next": parts.Family(_glm_layer, _glm_settings),
    "deepseek4": parts.Family(_deepseek_layer, _deepseek_settings, _deepseek_ends),
}
