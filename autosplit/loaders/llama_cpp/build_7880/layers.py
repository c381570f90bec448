"""A GGUF model's layers, as llama.cpp loads and runs them."""

from __future__ import annotations

from typing import NamedTuple

from autosplit.loaders.llama_cpp.build_7880.graph import LayerWork, MlpWork
from autosplit.loaders.llama_cpp.build_7880.pool import WeightProduct
from autosplit.loaders.llama_cpp.families import OLDER_ARCHITECTURES
from autosplit.loaders.llama_cpp.weights import bytes_on_card
from autosplit.profiler.model.layers import LayerSpec
from autosplit.profiler.model.spec import ModelSpec

_MLP_SUFFIXES = ("_exps", "_shexp", "")  # the routed experts, the shared expert, and a dense MLP


class GgufLayer(NamedTuple):
    """The work that one layer gives a card, depending on where its weights are.

    The first card runs prompts through all weights that are in system RAM, and copies each matrix in for that.
    """

    has_experts: bool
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
        weight, in_fp32 = modules[name].parts["weight"], name in OLDER_ARCHITECTURES[model.architecture].fp32_products
        return WeightProduct(weight.dtype, weight.shape[-1], weight.shape[-2], active_experts(name), in_fp32)

    copied = tuple(mlp_copied_in(suffix) for suffix in _MLP_SUFFIXES if f"ffn_down{suffix}" in modules)
    local = tuple(mlp._replace(copied_in=(0, 0, 0)) for mlp in copied)
    resident = LayerWork(layer.kv_width, bool(layer.window), "attn_qkv" in modules, local)
    projections = (size("attn_q", "attn_qkv"), size("attn_k"), size("attn_v"), size("attn_output"))
    return GgufLayer(
        has_experts="ffn_down_exps" in modules,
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
