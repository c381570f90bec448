"""A GGUF model's layers, as llama.cpp loads and runs them."""

from __future__ import annotations

from typing import NamedTuple

from autosplit.common.units import round_up
from autosplit.loaders.llama_cpp.families import FP32_PRODUCTS
from autosplit.loaders.llama_cpp.graph import LayerWork, MlpWork
from autosplit.loaders.llama_cpp.pool import ROW_PADDING, WeightProduct
from autosplit.profiler.model.layers import LayerSpec
from autosplit.profiler.model.modules import Module
from autosplit.profiler.model.spec import ModelSpec
from autosplit.profiler.sources.gguf import TYPES

_ALIGNMENT = 128
_MLP_SUFFIXES = ("_exps", "_shexp", "")  # the routed experts, the shared expert, and a dense MLP


def bytes_on_card(*modules: Module | None) -> int:
    """`ggml_backend_cuda_buffer_type_get_alloc_size` pads the last row of a quantized tensor."""
    total = 0
    for module in filter(None, modules):
        for dtype, shape, size in module.parts.values():
            padding = TYPES[dtype].nbytes(-shape[-1] % ROW_PADDING) if TYPES[dtype].block > 1 else 0
            total += round_up(size + padding, _ALIGNMENT)
    return total


class GgufLayer(NamedTuple):
    """One layer's bytes, and the work that it gives a card, depending on where its weights are.

    The first card runs prompts through all weights that are in system RAM, and copies each matrix in for that.
    """

    weights: int
    experts: int  # the part of the weights that --n-cpu-moe leaves in system RAM
    products: frozenset[WeightProduct]
    resident: LayerWork  # all its weights are on this card
    experts_copied_in: LayerWork  # its experts are in system RAM, and this is the first card
    experts_elsewhere: LayerWork  # its experts are in system RAM, and this is a later card
    all_copied_in: LayerWork  # the whole layer is in system RAM, and this is the first card


def gguf_layer(layer: LayerSpec, model: ModelSpec) -> GgufLayer:
    modules = layer.modules

    def size(*names: str) -> int:
        return bytes_on_card(*map(modules.get, names))

    def active_experts(name: str) -> int:
        return model.dimensions.active_experts if name.endswith("_exps") else 0

    def mlp_copied_in(suffix: str) -> MlpWork:
        gate, down = size(f"ffn_gate{suffix}"), f"ffn_down{suffix}"
        copied_in = (gate, size(f"ffn_up{suffix}", f"ffn_gate_up{suffix}"), size(down))
        return MlpWork(modules[down].inputs, active_experts(down), fused_gate=not gate, copied_in=copied_in)

    def product(name: str) -> WeightProduct:
        weight, in_fp32 = modules[name].parts["weight"], name in FP32_PRODUCTS.get(model.architecture, ())
        return WeightProduct(weight.dtype, weight.shape[-1], weight.shape[-2], active_experts(name), in_fp32)

    copied = tuple(mlp_copied_in(suffix) for suffix in _MLP_SUFFIXES if f"ffn_down{suffix}" in modules)
    local = tuple(mlp._replace(copied_in=(0, 0, 0)) for mlp in copied)
    resident = LayerWork(layer.kv_width, bool(layer.window), "attn_qkv" in modules, local)
    projections = (size("attn_q", "attn_qkv"), size("attn_k"), size("attn_v"), size("attn_output"))
    return GgufLayer(
        weights=size(*modules),
        experts=size(*(name for name in modules if name.endswith("_exps"))),
        products=frozenset(product(name) for name, module in modules.items() if module.format),
        resident=resident,
        experts_copied_in=resident._replace(
            mlps=tuple(from_ram if mlp.active_experts else mlp for mlp, from_ram in zip(local, copied, strict=True))
        ),
        experts_elsewhere=resident._replace(
            mlps=tuple(mlp._replace(width=0) if mlp.active_experts else mlp for mlp in local)
        ),
        all_copied_in=resident._replace(mlps=copied, copied_in=projections),
    )
