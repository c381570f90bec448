"""The GGUF architectures that autosplit calculates, and what llama.cpp's graph does that their tensors do not show."""

from __future__ import annotations

from typing import NamedTuple


class Graph(NamedTuple):
    rope: bool = True
    keys_before_values: bool = False  # in the order of the operations
    normalizes_values: bool = False
    normalizes_routing: bool = True  # if not, the file says whether the chosen experts' weights sum to 1
    weighs_before_experts: bool = False  # the routing weights scale the experts' input, and not their output
    rescales_activations: bool = False  # build_amax_src1_f16 keeps the experts' activations within FP16's range
    experts_beside_mlp: bool = False
    sums_in_state: bool = False  # a residual sum is written over the state, and not over the block's output
    fp32_products: tuple[str, ...] = ()  # the matrices that are multiplied in FP32
    takes_back_states: bool = False  # llm_arch_supports_rs_rollback: it keeps a recurrent state for each drafted token
    is_approximate: bool = False  # our order of its operations is not always llama.cpp's
    needs_even_shares: bool = False  # its graph aborts unless the ubatch is a multiple of the server's slots
    has_mtp: bool = False  # it can draft with the model's own prediction layers
    skips_only: tuple[str, ...] = ()  # without MTP it skips these parts of those layers. Empty if it skips them whole


_BY_FILE = Graph(normalizes_routing=False)
_GLM4 = _BY_FILE._replace(fp32_products=("attn_output", "ffn_down", "ffn_down_shexp"))
_NEMOTRON = _BY_FILE._replace(rope=False, takes_back_states=True, is_approximate=True)
_LFM2 = Graph(sums_in_state=True, takes_back_states=True)
_REQUIRED = ("attn_norm", "attn_q", "attn_k", "attn_v", "attn_qkv", "attn_output", "ffn_norm", "nextn.eh_proj")
_QWEN35 = Graph(takes_back_states=True, has_mtp=True)

# Each was checked against the real program. Another may slide, share its cache or keep larger temporaries.
OLDER_ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral3", "deci", "granite", "granitemoe", "internlm2"), Graph()),
    "smollm3": Graph(is_approximate=True),
    **dict.fromkeys(("exaone", "ernie4_5", "seed_oss", "qwen2", "qwen3", "qwen3moe", "phi3", "olmo2"), Graph()),
    **dict.fromkeys(("gemma", "gemma2", "gemma3", "command-r"), Graph()),
    "cohere2": Graph(keys_before_values=True, is_approximate=True),
    **dict.fromkeys(("qwen2moe", "gpt-oss"), _BY_FILE),
    "glm4": _GLM4,
    "glm4moe": _GLM4._replace(has_mtp=True),
}
ARCHITECTURES = {
    **OLDER_ARCHITECTURES,
    **dict.fromkeys(("qwen3vl", "qwen3vlmoe", "minimax-m2", "muse-glimmer"), Graph()),
    **dict.fromkeys(("qwen35", "qwen35moe"), _QWEN35),
    "qwen3next": Graph(has_mtp=True),
    "gemma4": Graph(keys_before_values=True, normalizes_values=True, experts_beside_mlp=True),
    "laguna": _BY_FILE._replace(rescales_activations=True, keys_before_values=True),
    "step35": _BY_FILE._replace(has_mtp=True, skips_only=_REQUIRED, is_approximate=True),
    "llama4": _BY_FILE._replace(keys_before_values=True, weighs_before_experts=True),
    "nemotron_h": _NEMOTRON,
    "nemotron_h_moe": _NEMOTRON._replace(has_mtp=True),
    "granitehybrid": Graph(rope=False),
    **dict.fromkeys(("lfm2", "lfm2moe"), _LFM2),
    "deepseek2": _BY_FILE._replace(has_mtp=True),
    "mistral4": _BY_FILE._replace(rescales_activations=True),
    "kimi-linear": Graph(rope=False, needs_even_shares=True),
}
