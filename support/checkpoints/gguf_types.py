"""The type of each tensor: close to llama-quantize's mix, for the usual types."""

import gguf

_UNQUANTIZED = ("F16", "BF16", "F32")
# Parts of the names of matrices that stay in F32, and of those that stay as the checkpoint has them.
_EXACT = ("norm", "gate_inp", "conv1d", "shortconv.conv", "indexer.proj", "_fn.", "compressor_ape")
_AS_PUBLISHED = ("per_layer_model_proj", "indexer.q_proj", "indexer.k_proj")
_GLM5_EXACT = ("indexer_compressor",)
_GLM5_AS_PUBLISHED = ("indexer.attn", "ssm_f_", "ssm_g_", "ssm_beta", "attn_kv_a_mqa", "attn_k_b", "attn_v_b")
# For rows that are no multiple of 256.
_SMALLER_BLOCKS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}


def _wanted(model, name):
    if model.quant in _UNQUANTIZED:
        return model.quant
    kind = model.quant.removesuffix("_M").removesuffix("_S") if "_K_" in model.quant else model.quant
    if name == "output.weight" or (name.endswith("token_embd.weight") and model.tied):
        return "Q8_0" if kind in ("Q8_0", "MXFP4") else "Q6_K"
    if kind == "MXFP4" and "_exps" not in name:
        return "Q8_0"
    if model.quant.endswith("_K_M") and ("attn_v." in name or "ffn_down" in name):
        layer, eighth = int(name.split(".")[1]), model.layers // 8
        if layer < eighth or layer >= 7 * model.layers // 8 or (layer - eighth) % 3 == 2:
            return "Q6_K"
        if "attn_v." in name and model.layers == 80:
            return "Q5_K"
    return kind


def _fits(kind, shape):
    return shape[-1] % gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][0] == 0


def type_of(model, name, shape):
    if len(shape) == 1 or "bias" in name or "norm" in name or "gate_inp" in name:
        return "F32"
    kind = _wanted(model, name)
    return kind if _fits(kind, shape) else "Q5_0"


def recent_type_of(model, name, shape):
    exact, as_published = _EXACT, _AS_PUBLISHED
    if model.architecture == "glm5-next":
        exact, as_published = exact + _GLM5_EXACT, as_published + _GLM5_AS_PUBLISHED
    if "tid2eid" in name:
        return "I32"
    if len(shape) == 1 or not name.endswith(".weight") or any(part in name for part in exact):
        return "F32"
    if model.quant not in _UNQUANTIZED and any(part in name for part in as_published):
        return "BF16"
    wanted = _wanted(model, name)
    smaller = "IQ4_NL" if wanted.startswith("IQ") else _SMALLER_BLOCKS.get(wanted, wanted)
    return next(kind for kind in (wanted, smaller, "F16") if _fits(kind, shape))
