"""GGUF files with true headers, written by the `gguf` package. The weights are a hole in a sparse file."""

import math
import os
from dataclasses import replace

import gguf
import numpy

from autosplit.profiler.sources.headers import Headers
from autosplit.profiler.sources.safetensors import Tensor
from autosplit.profiler.sources.snapshot import write_snapshot
from support.checkpoints import gguf_recent, gguf_types
from support.checkpoints.gguf_model import Model, RecentModel
from support.checkpoints.gguf_recent.models import RECENT_MODELS

_LISTS_OF_64_BITS = ("ple.layer_multipliers", "ple.head_offsets", "ple.head_vocab_sizes")
QK_NORMS, POST_NORMS = "attn_q_norm attn_k_norm", "post_attention_norm post_ffw_norm"
# What each architecture has, or with "-" lacks, beside Llama's tensors.
ARCHITECTURES = {
    "llama": "",
    "mistral3": "",
    "granite": "",
    "granitemoe": "",
    "smollm3": "",
    "internlm2": "",
    "deci": "",
    "exaone": "",
    "ernie4_5": "",
    "seed_oss": "-ffn_norm post_attention_norm",
    "qwen2": "qkv_biases",
    "qwen2moe": "qkv_biases ffn_gate_inp_shexp",
    "qwen3": QK_NORMS,
    "qwen3moe": QK_NORMS,
    "gemma": "",
    "gemma2": POST_NORMS,
    "gemma3": f"{QK_NORMS} {POST_NORMS}",
    "olmo2": f"-attn_norm -ffn_norm wide_norms {QK_NORMS} {POST_NORMS}",
    "phi3": "fused_qkv fused_up",
    "glm4": f"fused_up {POST_NORMS}",
    "glm4moe": "-ffn_norm post_attention_norm qkv_biases expert_bias",
    "command-r": "-ffn_norm",
    "cohere2": "-ffn_norm",
    "gpt-oss": "-ffn_norm post_attention_norm qkv_biases all_biases",
}


MODELS = {
    "llama-3-8b": Model("llama", 32, 4096, 14336, 32, 8, 128256),
    "llama-3-70b": Model("llama", 80, 8192, 28672, 64, 8, 128256),
    "llama-3.2-1b": Model("llama", 16, 2048, 8192, 32, 8, 128256, head_dim=64, tied=True),
    "mixtral-8x7b": Model("llama", 32, 4096, 14336, 32, 8, 32000, 32768, experts=8, active=2),
    "qwen3-32b": Model("qwen3", 64, 5120, 25600, 64, 8, 151936, 40960),
    "qwen3-30b-a3b": Model("qwen3moe", 48, 2048, 768, 32, 4, 151936, 40960, experts=128, active=8),
    "gemma-3-12b": Model("gemma3", 48, 3840, 15360, 16, 8, 262144, head_dim=256, tied=True, window=1024),
    "gpt-oss-20b": Model("gpt-oss", 24, 2880, 2880, 64, 8, 201088, 131072, 64, False, 32, 4, window=128, quant="MXFP4"),
    "command-r-plus": Model("command-r", 64, 12288, 33792, 96, 8, 256000, tied=True, quant="Q5_K_S"),
    **RECENT_MODELS,
}
TINY = Model("llama", 4, 256, 512, 4, 2, 2048, 4096, head_dim=64)


def model_named(name, **changes):
    return replace(MODELS[name], **changes)


def _layer(model, index):
    has, hidden = ARCHITECTURES.get(model.architecture, "").split(), model.hidden
    kv_heads, width = model.uneven.get(index, (model.kv_heads, model.width))
    queries, keys = model.heads * model.head_dim, (kv_heads or 0) * model.head_dim
    shapes = {name: (hidden,) for name in ("attn_norm", "ffn_norm") if f"-{name}" not in has}
    shapes |= {name: (hidden,) for name in has if name.startswith("post_") or name == "ffn_gate_inp_shexp"}
    if "attn_q_norm" in has:
        wide = "wide_norms" in has
        shapes |= {
            "attn_q_norm": (queries if wide else model.head_dim,),
            "attn_k_norm": (keys if wide else model.head_dim,),
        }
    if model.architecture == "command-r" and model.layers >= 64:
        shapes |= {"attn_q_norm": (model.heads, model.head_dim), "attn_k_norm": (kv_heads, model.head_dim)}
    if kv_heads is None:
        del shapes["attn_norm"]
    elif "fused_qkv" in has:
        shapes["attn_qkv"] = (queries + 2 * keys, hidden)
    elif kv_heads:
        shapes |= {"attn_q": (queries, hidden), "attn_k": (keys, hidden), "attn_v": (keys, hidden)}
    shapes |= {"attn_output": (hidden, queries)} if kv_heads is not None else {}

    def mlp(suffix, width, *count):
        wide = {"ffn_up": 2 * width} if "fused_up" in has else {"ffn_gate": width, "ffn_up": width}
        ups = {name + suffix: (*count, rows, hidden) for name, rows in wide.items()}
        return ups | {f"ffn_down{suffix}": (*count, hidden, width)}

    biases = ["attn_q", "attn_k", "attn_v"] if "qkv_biases" in has else []
    extras = {}
    if model.experts and index >= model.dense_first:
        shapes |= {"ffn_gate_inp": (model.experts, hidden), **mlp("_exps", width, model.experts)}
        shapes |= mlp("_shexp", model.shared) if model.shared else {}
        extras = {"exp_probs_b.bias": (model.experts,)} if "expert_bias" in has else {}
    else:
        shapes |= mlp("", _dense_width(model) if model.experts else width)
    if "all_biases" in has:
        biases += ["attn_output", "ffn_gate_inp", *mlp("_exps", width)]
        shapes["attn_sinks"] = (model.heads,)
    if index >= model.layers:
        shapes |= {"nextn.eh_proj": (hidden, 2 * hidden), "nextn.enorm": (hidden,), "nextn.hnorm": (hidden,)}
    weights = {f"{name}.weight": shape for name, shape in shapes.items()}
    return weights | {f"{name}.bias": shapes[name][:-1] for name in biases} | extras


def _dense_width(model):
    return model.width * model.active if model.dense_first else model.width


def _shapes_of(model):
    table = (model.vocabulary, model.hidden)
    shapes = {"token_embd.weight": table, "output_norm.weight": (model.hidden,)}
    shapes |= {} if model.tied else {"output.weight": table}
    for index in range(model.layers + model.predicting):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in _layer(model, index).items()}
    return shapes


def tensors_of(model):
    if isinstance(model, RecentModel):
        shapes, type_of = gguf_recent.shapes_of(model), gguf_types.recent_type_of
    else:
        shapes, type_of = _shapes_of(model), gguf_types.type_of
    tensors = {}
    for name, shape in shapes.items():
        kind = type_of(model, name, shape)
        block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
        tensors[name] = Tensor(kind, shape, math.prod(shape) // block * size)
    return tensors


def settings_of(model):
    if isinstance(model, RecentModel):
        return gguf_recent.settings_of(model)

    def by_layer(usual, pick):
        each = [pick(*model.uneven[i]) if i in model.uneven else usual for i in range(model.layers)]
        return each if model.uneven else usual

    settings = {
        "block_count": model.layers + model.predicting,
        "context_length": model.context,
        "embedding_length": model.hidden,
        "vocab_size": model.vocabulary,
        "feed_forward_length": by_layer(_dense_width(model), lambda heads, width: width),
        "attention.head_count": by_layer(model.heads, lambda heads, width: 0 if heads is None else model.heads),
        "attention.head_count_kv": by_layer(model.kv_heads, lambda heads, width: heads or 0),
        **dict.fromkeys(["attention.key_length", "attention.value_length", "rope.dimension_count"], model.head_dim),
        **dict.fromkeys(["attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"], 1e-5),
        **dict.fromkeys(["logit_scale", "residual_scale", "embedding_scale", "attention.scale"], 1.0),
        "attention.sliding_window": model.window,
        "expert_weights_scale": float(bool(model.dense_first)),
        "expert_count": model.experts,
        "expert_used_count": model.active,
        "expert_feed_forward_length": model.experts and model.width,
        "expert_shared_feed_forward_length": model.shared,
        "expert_shared_count": model.shared // model.width,
        "leading_dense_block_count": model.dense_first,
        "nextn_predict_layers": model.predicting,
    }
    return {f"{model.architecture}.{key}": value for key, value in settings.items() if value}


def headers_of(model, name="model"):
    config = {"general.architecture": model.architecture, **settings_of(model)}
    return Headers(name, config, {f"{name}.gguf": tensors_of(model)})


def snapshot_of(name, path, **changes):
    write_snapshot(headers_of(model_named(name, **changes), name), path)
    return path


def _add_setting(writer, key, value):
    if key.endswith(_LISTS_OF_64_BITS):
        writer.add_key_value(key, value, gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64)
    else:
        adders = {list: writer.add_array, float: writer.add_float32, bool: writer.add_bool, int: writer.add_uint32}
        adders[type(value)](key, value)


def write_gguf(model, path, *, parts=1, words=False):
    """The first file. A server needs `words`, a vocabulary."""
    tensors = tensors_of(model)
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, model.architecture, split_max_tensors=-(-len(tensors) // parts) if parts > 1 else 0)
    for key, value in settings_of(model).items():
        _add_setting(writer, key, value)
    writer.add_tokenizer_model("llama" if words else "none")
    if words:
        first = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
        writer.add_token_list([*first, *(f"w{index}" for index in range(model.vocabulary - len(first)))])
        writer.add_token_types([2, 3, 3, *[6] * 256, *[1] * (model.vocabulary - len(first))])
    for name, (kind, shape, size) in tensors.items():
        writer.add_tensor_info(name, shape, numpy.dtype("float32"), size, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    files = writer.format_shard_names(path)
    writer.close()
    for file, held in zip(files, writer.tensors, strict=True):
        os.truncate(file, sum(size + -size % 32 for size in [file.stat().st_size, *(t.nbytes for t in held.values())]))
    return files[0]
