"""The families that ExLlamaV2 knows, and what its architecture.py decides about each where that changes memory."""

from __future__ import annotations

from typing import NamedTuple

from autosplit.common.errors import Unsupported
from autosplit.profiler.model.layers import LayerSpec
from autosplit.profiler.model.modules import Module
from autosplit.profiler.model.spec import ModelSpec


class V2Family(NamedTuple):
    moe: bool = False
    gated_mlp: bool = True
    tied_head: bool = False  # it uses the embeddings as the head whatever the config says
    rotary_tables: int = 1
    fp32_residual: bool = False
    uses_window: bool = False  # in other families it ignores a sliding window
    layer_prefix: str = "model.layers"


_LLAMA, _MOE = V2Family(), V2Family(moe=True)
_MULTIMODAL = "language_model.model.layers"
FAMILIES = {
    "LlamaForCausalLM": _LLAMA,
    "MistralForCausalLM": _LLAMA,
    "YiForCausalLM": _LLAMA,
    "OrionForCausalLM": _LLAMA,
    "Qwen2ForCausalLM": _LLAMA,
    "Qwen3ForCausalLM": _LLAMA,
    "Phi3ForCausalLM": _LLAMA,
    "MiniCPMForCausalLM": _LLAMA,
    "InternLM2ForCausalLM": _LLAMA,
    "IndexForCausalLM": _LLAMA,
    "GraniteForCausalLM": _LLAMA,
    "Qwen2VLForConditionalGeneration": _LLAMA,
    "Qwen2_5_VLForConditionalGeneration": _LLAMA,
    "LlavaForConditionalGeneration": V2Family(layer_prefix=_MULTIMODAL),
    "Mistral3ForConditionalGeneration": V2Family(layer_prefix=_MULTIMODAL),
    "Glm4ForCausalLM": V2Family(tied_head=True),
    "MixtralForCausalLM": _MOE,
    "Qwen3MoeForCausalLM": _MOE,
    "GemmoeForCausalLM": V2Family(moe=True, tied_head=True),
    "DbrxForCausalLM": V2Family(moe=True, layer_prefix="transformer.blocks"),
    "GemmaForCausalLM": V2Family(tied_head=True),
    "Gemma2ForCausalLM": V2Family(tied_head=True, fp32_residual=True, uses_window=True),
    "Gemma3ForConditionalGeneration": V2Family(
        tied_head=True, fp32_residual=True, uses_window=True, rotary_tables=2, layer_prefix=_MULTIMODAL
    ),
    "CohereForCausalLM": V2Family(tied_head=True),
    "Cohere2ForCausalLM": V2Family(tied_head=True, uses_window=True),
    "Starcoder2ForCausalLM": V2Family(tied_head=True, gated_mlp=False),
    "GPTBigCodeForCausalLM": V2Family(tied_head=True, gated_mlp=False, rotary_tables=0, layer_prefix="transformer.h"),
    "GPT2LMHeadModel": V2Family(tied_head=True, gated_mlp=False, rotary_tables=0, layer_prefix="h"),
}
_LLAMA_MODULES = {
    *(f"self_attn.{x}_proj" for x in "qkvo"),
    *(f"mlp.{x}_proj" for x in ("gate", "up", "down")),
    "input_layernorm",
    "post_attention_layernorm",
}


def is_known(model: ModelSpec) -> bool:
    """ExLlamaV2 tries any other model as a Llama."""
    return model.architecture in FAMILIES


def family_for(model: ModelSpec) -> V2Family:
    """Raises Unsupported for a model that ExLlamaV2 would fail on, or load as something that it is not."""
    family = FAMILIES.get(model.architecture, _LLAMA)
    for layer in model.layers:
        _check_layer(layer, model, family)
    if model.layer_prefix != family.layer_prefix:
        raise Unsupported(f"it looks for layers under {family.layer_prefix}, not {model.layer_prefix}")
    if model.norm is None or (family.moe and not model.dimensions.experts):
        raise Unsupported("the final norm or the number of experts is missing")
    # It reads this key only at the top of config.json, and not in a text_config.
    if model.head is None and not (family.tied_head or model.headers.config.get("tie_word_embeddings")):
        raise Unsupported("there is no lm_head, and config.json does not say tie_word_embeddings")
    _check_matrix(model.head or model.embedding)
    return family


def _check_layer(layer: LayerSpec, model: ModelSpec, family: V2Family) -> None:
    dimensions = model.dimensions
    if not is_known(model) and {name for name in layer.modules if not name.endswith("rotary_emb")} != _LLAMA_MODULES:
        raise Unsupported(f"autosplit does not know the architecture {model.architecture}")
    if layer.kv_width != dimensions.kv_heads * dimensions.head_dim:
        raise Unsupported(
            f"config.json gives {dimensions.kv_heads} key heads of {dimensions.head_dim}, "
            f"but the keys of layer {layer.index} are {layer.kv_width} wide"
        )
    for matrix in layer.matrices:
        _check_matrix(matrix)
    roles = {matrix.role for matrix in layer.matrices}
    inputs = {"gate", "up"} if family.gated_mlp else {"up"}
    if "o" not in roles:
        raise Unsupported(f"autosplit cannot find the attention's output projection in layer {layer.index}")
    if "down" not in roles or not (inputs <= roles or "gate_up" in roles):
        raise Unsupported(f"autosplit cannot find the MLP of layer {layer.index} under the names that it knows")


def _check_matrix(matrix: Module) -> None:
    if matrix.format not in ("exl2", "gptq", "unquantized"):
        raise Unsupported(f"it cannot read the packing of {matrix.name}")
    if matrix.format == "gptq" and matrix.packed_bits != 4:
        raise Unsupported(f"it reads GPTQ only at 4 bits, and this is {matrix.packed_bits}-bit")
    if matrix.quantized and matrix.role in ("qkv", "gate_up"):
        raise Unsupported(f"it cannot take apart a fused matrix that is quantized, such as {matrix.name}")
