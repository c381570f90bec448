"""The GGUF models that autosplit plans for llama.cpp."""

from __future__ import annotations

from autosplit.common.errors import Unsupported
from autosplit.common.text import listed
from autosplit.profiler.model.spec import ModelSpec
from autosplit.profiler.sources.gguf import TYPES

# Each was checked against the real program. Another may slide, share its cache or keep larger temporaries.
ARCHITECTURES = (
    *("llama", "mistral3", "deci", "granite", "granitemoe", "smollm3", "internlm2", "exaone", "ernie4_5", "seed_oss"),
    *("qwen2", "qwen2moe", "qwen3", "qwen3moe", "gemma", "gemma2", "gemma3", "olmo2", "phi3", "glm4", "glm4moe"),
    *("command-r", "cohere2", "gpt-oss"),
)
# The matrices that a family's graph multiplies in FP32 (ggml_mul_mat_set_prec).
FP32_PRODUCTS = dict.fromkeys(("glm4", "glm4moe"), ("attn_output", "ffn_down", "ffn_down_shexp"))
_NOT_ON_CUDA = {"TQ1_0", "TQ2_0"}


def check_supported(model: ModelSpec) -> None:
    if model.architecture not in ARCHITECTURES:
        raise Unsupported(f"autosplit has not checked its architecture, {model.architecture}, so it cannot size it")
    kinds = {tensor.dtype for tensors in model.headers.files.values() for tensor in tensors.values()}
    if unsupported := kinds & _NOT_ON_CUDA or kinds - TYPES.keys():
        raise Unsupported(f"it has no CUDA kernels for {listed(sorted(unsupported))} weights")
