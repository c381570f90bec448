"""A GGUF checkpoint's layers, as llama.cpp loads and runs them."""

from __future__ import annotations

from dataclasses import dataclass

from autosplit.common.text import listed
from autosplit.common.units import round_up
from autosplit.loaders.base import Unsupported
from autosplit.loaders.llama_cpp.graph import Mlp, Step
from autosplit.loaders.llama_cpp.pool import ROW_PADDING, Matrix
from autosplit.profiler.model.modules import Module
from autosplit.profiler.model.spec import Attention, Layer, ModelSpec
from autosplit.profiler.sources.gguf import TYPES

# Each was run beside the real program. Another may slide, share its cache or keep larger temporaries.
ARCHITECTURES = (
    *("llama", "mistral3", "deci", "granite", "granitemoe", "smollm3", "internlm2", "exaone", "ernie4_5", "seed_oss"),
    *("qwen2", "qwen2moe", "qwen3", "qwen3moe", "gemma", "gemma2", "gemma3", "olmo2", "phi3", "glm4", "glm4moe"),
    *("command-r", "cohere2", "gpt-oss"),
)
_NOT_ON_CUDA = {"TQ1_0", "TQ2_0"}
_ALIGNMENT = 128


def check_supported(checkpoint: ModelSpec) -> None:
    if checkpoint.architecture not in ARCHITECTURES:
        raise Unsupported(
            f"autosplit has not checked its architecture, {checkpoint.architecture}, so it cannot size it"
        )
    kinds = {tensor.dtype for tensors in checkpoint.headers.files.values() for tensor in tensors.values()}
    if strange := kinds & _NOT_ON_CUDA or kinds - TYPES.keys():
        raise Unsupported(f"it has no CUDA kernels for {listed(sorted(strange))} weights")


def on_card(*modules: Module | None) -> int:
    """`ggml_backend_cuda_buffer_type_get_alloc_size` pads the last row of a quantized tensor."""
    tensors = (tensor for module in modules if module for tensor in module.parts.values())
    return sum(
        round_up(size + (TYPES[kind].block > 1) * TYPES[kind].nbytes(-shape[-1] % ROW_PADDING), _ALIGNMENT)
        for kind, shape, size in tensors
    )


@dataclass(frozen=True)
class Slot:
    weights: int
    experts: int  # the part of them that --n-cpu-moe leaves on the host
    matrices: frozenset[Matrix]
    expert_matrices: frozenset[Matrix]
    resident: Step  # with its weights on the card
    experts_staged: Step  # with its experts on the host, on the first card
    experts_away: Step  # the same on another, for which the first runs them
    staged: Step  # wholly on the host, but for the size of its cache

    @staticmethod
    def of(layer: Layer, active: int, architecture: str) -> Slot:
        modules = layer.modules

        def size(name: str) -> int:
            return on_card(modules.get(name))

        def mlp(kind: str) -> Mlp:
            down, gate = modules[f"ffn_down{kind}"], size(f"ffn_gate{kind}")
            staged = (gate, size(f"ffn_up{kind}") + size(f"ffn_gate_up{kind}"), on_card(down))
            return Mlp(down.inputs, active * (kind == "_exps"), not gate, staged)

        def matrix(name: str) -> Matrix:
            weight = modules[name].parts["weight"]
            precise = architecture.startswith("glm4") and name in ("attn_output", "ffn_down", "ffn_down_shexp")
            return Matrix(weight.dtype, weight.shape[-1], weight.shape[-2], active * name.endswith("_exps"), precise)

        mlps = tuple(mlp(kind) for kind in ("_exps", "_shexp", "") if f"ffn_down{kind}" in modules)
        projections = (size("attn_q") + size("attn_qkv"), size("attn_k"), size("attn_v"), size("attn_output"))
        staged = Step(layer.kv_width, layer.attention is Attention.SLIDING, "attn_qkv" in modules, mlps, projections)
        local = [each._replace(staged=(0, 0, 0)) for each in mlps]
        resident = staged._replace(mlps=tuple(local), staged=(0, 0, 0, 0))
        mixed = tuple(away if away.active else here for away, here in zip(mlps, local, strict=True))
        matrices = frozenset(matrix(name) for name, module in modules.items() if module.format)
        return Slot(
            weights=on_card(*modules.values()),
            experts=sum(size(name) for name in modules if name.endswith("_exps")),
            matrices=matrices,
            expert_matrices=frozenset(each for each in matrices if each.active),
            resident=resident,
            experts_staged=resident._replace(mlps=mixed),
            experts_away=resident._replace(mlps=tuple(m._replace(width=0) if m.active else m for m in local)),
            staged=staged,
        )
