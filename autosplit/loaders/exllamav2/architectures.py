"""What ExLlamaV2's architecture.py and config.py decide about a model, where it changes memory."""

from __future__ import annotations

from dataclasses import dataclass

from autosplit.loaders.base import Unsupported
from autosplit.profiler.model.modules import Module
from autosplit.profiler.model.spec import ModelSpec


@dataclass(frozen=True)
class Architecture:
    moe: bool = False
    parallel: bool = False  # attention and MLP are one module
    rotary_tables: int = 1
    fp32_residual: bool = False
    alternating_window: bool = False
    layer_prefix: str = "model.layers"


_LLAMA, _MOE = Architecture(), Architecture(moe=True)
_MULTIMODAL = "language_model.model.layers"
_ARCHITECTURES = {
    **dict.fromkeys(
        [
            f"{family}ForCausalLM"
            for family in ("Llama", "Mistral", "Yi", "Orion", "Qwen2", "Qwen3", "Gemma", "Starcoder2", "Phi3")
        ],
        _LLAMA,
    ),
    **dict.fromkeys([f"{x}ForCausalLM" for x in ("MiniCPM", "InternLM2", "Index", "Granite", "Glm4")], _LLAMA),
    **dict.fromkeys(["Qwen2VLForConditionalGeneration", "Qwen2_5_VLForConditionalGeneration"], _LLAMA),
    **dict.fromkeys(["MixtralForCausalLM", "Qwen3MoeForCausalLM", "GemmoeForCausalLM"], _MOE),
    "DbrxForCausalLM": Architecture(moe=True, layer_prefix="transformer.blocks"),
    "LlavaForConditionalGeneration": Architecture(layer_prefix=_MULTIMODAL),
    "Mistral3ForConditionalGeneration": Architecture(layer_prefix=_MULTIMODAL),
    "Gemma2ForCausalLM": Architecture(fp32_residual=True, alternating_window=True),
    "Gemma3ForConditionalGeneration": Architecture(
        fp32_residual=True, alternating_window=True, rotary_tables=2, layer_prefix=_MULTIMODAL
    ),
    "CohereForCausalLM": Architecture(parallel=True),
    "Cohere2ForCausalLM": Architecture(parallel=True, alternating_window=True),
    "GPTBigCodeForCausalLM": Architecture(rotary_tables=0, layer_prefix="transformer.h"),
    "GPT2LMHeadModel": Architecture(rotary_tables=0, layer_prefix="h"),
}
_TIED = ("Gemm", "Cohere", "Starcoder2", "GPT", "Glm4")  # families whose head may be absent whatever the config says
_UNGATED = ("Starcoder2", "GPT")
_LLAMA_MODULES = {
    *(f"self_attn.{x}_proj" for x in "qkvo"),
    *(f"mlp.{x}_proj" for x in ("gate", "up", "down")),
    "input_layernorm",
    "post_attention_layernorm",
}


def is_recognised(checkpoint: ModelSpec) -> bool:
    return checkpoint.architecture in _ARCHITECTURES


def architecture_for(checkpoint: ModelSpec) -> Architecture:
    """Raises Unsupported for a checkpoint that ExLlamaV2 would fail on, or load as something it is not."""
    architecture = _ARCHITECTURES.get(checkpoint.architecture, _LLAMA)
    dimensions = checkpoint.dimensions
    unknown = Unsupported(f"it does not know the architecture {checkpoint.architecture}")
    for layer in checkpoint.layers:
        if not is_recognised(checkpoint):  # it would try the model as a Llama
            names = {name for name in layer.modules if not name.endswith("rotary_emb")}
            if names != _LLAMA_MODULES:
                raise unknown
        if layer.kv_width != dimensions.kv_heads * dimensions.head_dim:
            raise Unsupported(
                f"config.json gives {dimensions.kv_heads} key heads of {dimensions.head_dim}, "
                f"but the keys of layer {layer.index} are {layer.kv_width} wide"
            )
        for matrix in layer.matrices:
            _check_matrix(matrix)
        roles = {matrix.role for matrix in layer.matrices}
        wanted = {"up"} if checkpoint.architecture.startswith(_UNGATED) else {"gate", "up"}
        if not {"o", "down"} <= roles or not (wanted <= roles or "gate_up" in roles):
            raise Unsupported(f"it cannot find the MLP of layer {layer.index} under the names that it knows")
    if checkpoint.layer_prefix != architecture.layer_prefix:
        raise Unsupported(f"it looks for layers under {architecture.layer_prefix}, not {checkpoint.layer_prefix}")
    if checkpoint.norm is None or (architecture.moe and not dimensions.experts):
        raise Unsupported("the final norm or the number of experts is missing")
    tied = checkpoint.headers.config.get("tie_word_embeddings") or checkpoint.architecture.startswith(_TIED)
    if checkpoint.head is None and not tied:
        raise Unsupported("there is no lm_head, and config.json does not say tie_word_embeddings")
    _check_matrix(checkpoint.head or checkpoint.embedding)
    return architecture


def _check_matrix(matrix: Module) -> None:
    if matrix.format not in ("exl2", "gptq", "unquantized"):
        raise Unsupported(f"it cannot read the packing of {matrix.name}")
    if matrix.format == "gptq" and matrix.packed_bits != 4:
        raise Unsupported(f"it reads GPTQ only at 4 bits, and this is {matrix.packed_bits}-bit")
    if matrix.quantized and matrix.role in ("qkv", "gate_up"):
        raise Unsupported(f"it cannot take apart a fused matrix that is quantized, such as {matrix.name}")
