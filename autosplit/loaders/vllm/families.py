"""How vLLM builds each family that we plan for it."""

from __future__ import annotations

from typing import NamedTuple

from autosplit.common.errors import Unsupported
from autosplit.profiler.model.layers import Attention, Recurrent
from autosplit.profiler.model.spec import ModelSpec


class Family(NamedTuple):
    through_transformers: bool = False  # its Transformers backend runs it, with rotary embeddings in plain PyTorch
    passes_residual: bool = True  # a stage hands on two tensors, the hidden state and the residual, and not their sum
    embedding_on_every_stage: bool = False
    head_on_every_stage: bool = False  # a tied one is dropped again once the model is built
    is_compiled: bool = True  # by torch.compile, unless that is turned off
    uses_triton_attention: bool = False  # whatever the cache type, because its heads differ in size
    has_fp32_norms: bool = False  # in plain PyTorch, unless it is compiled
    tower: str = ""  # the kind of its vision tower, if we size that
    has_mtp: bool = False
    usual_context: int = 0  # transformers' default, for a config.json that leaves it out


_TRANSFORMERS = Family(through_transformers=True, passes_residual=False)
_QWEN3_5 = Family(is_compiled=False, has_mtp=True)
_GEMMA3 = Family(has_fp32_norms=True, usual_context=131072)
_GEMMA4 = Family(
    passes_residual=False, embedding_on_every_stage=True, head_on_every_stage=True, uses_triton_attention=True
)
FAMILIES = {  # by the class in config.json, as in model_executor/models/registry.py
    "LlamaForCausalLM": _TRANSFORMERS,
    "Qwen2ForCausalLM": _TRANSFORMERS,
    "Phi3ForCausalLM": _TRANSFORMERS,
    "MistralForCausalLM": Family(),
    "MixtralForCausalLM": Family(embedding_on_every_stage=True, head_on_every_stage=True),
    "Qwen3ForCausalLM": Family(),
    "Qwen3MoeForCausalLM": Family(),
    "Qwen3_5ForCausalLM": _QWEN3_5,
    "Qwen3_5MoeForCausalLM": _QWEN3_5,
    "Qwen3_5ForConditionalGeneration": _QWEN3_5._replace(tower="qwen"),
    "Qwen3_5MoeForConditionalGeneration": _QWEN3_5._replace(tower="qwen"),
    "Gemma2ForCausalLM": Family(embedding_on_every_stage=True, has_fp32_norms=True),
    "Gemma3ForCausalLM": _GEMMA3,
    "Gemma3ForConditionalGeneration": _GEMMA3,
    "Gemma4ForCausalLM": _GEMMA4,
    "Gemma4ForConditionalGeneration": _GEMMA4._replace(tower="gemma"),
    "Gemma4UnifiedForConditionalGeneration": _GEMMA4._replace(tower="embedder"),
}


def family_of(model: ModelSpec) -> Family:
    """Raises Unsupported."""
    if (family := FAMILIES.get(model.architecture)) is None:
        raise Unsupported(f"autosplit has no figures for {model.architecture} in it")
    if model.declared.per_layer_inputs:
        raise Unsupported("autosplit does not size the embeddings for each layer that the small Gemma 4 models have")
    for layer in model.layers:
        mixer, mlp, expert = layer.shape
        if not isinstance(mixer, Attention | Recurrent) or not (mlp or expert):
            raise Unsupported(f"autosplit cannot find the attention and the MLP of layer {layer.index}")
        if expert and not (model.dimensions.experts and model.dimensions.active_experts):
            raise Unsupported("config.json does not say how many experts there are, or how many a token uses")
    if not (model.max_context or family.usual_context):
        raise Unsupported("config.json does not give the model's context")
    return family


def is_multimodal(model: ModelSpec) -> bool:
    return model.architecture.endswith("ForConditionalGeneration")
