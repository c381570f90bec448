"""Small cases that between them reach every term of the costs. Add one with each new term."""

from copy import copy
from dataclasses import replace

from support.checkpoints.gguf_files import Model, model_named

EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


class Case:
    def __init__(self, model, *, config=None, from_host=None, environment=None, held=0, numbers=None, **options):
        """`numbers` is a split to replay, on cards where earlier models have `held` bytes."""
        self.model, self.options, self.held, self.numbers = model, options, held, numbers or [0.5, 0.5, 0.5]
        self.config, self.from_host, self.environment = config or {}, from_host or {}, environment or {}

    def assuming(self, releases):
        twin = copy(self)
        twin.options = self.options | {"assume": releases}
        return twin


_LLAMA = model_named("llama-3-8b", layers=6)
_EXPERTS = model_named("qwen3-30b-a3b", layers=6)
_GLM = Model("glm4moe", 7, 4096, 1408, 96, 8, 151552, experts=32, active=8, shared=1408, dense_first=1, quant="F16")

_LLAMA_CPP = {
    "pipelined": Case(_LLAMA, context=32768, cache="q8_0", from_host={"context_shift": True}),
    "shift": Case(_LLAMA, context=131072, cache="q4_0", gpus="3090", from_host={"context_shift": True}),
    "unfused": Case(_LLAMA, context=8192, flash_attn=False, batch=2),
    "unfused-one-card": Case(_LLAMA, context=32768, flash_attn=False, gpus="P40"),
    "layers-in-ram": Case(_LLAMA, context=65536, gpu_layers=4),
    "all-in-ram": Case(_LLAMA, context=4096, gpu_layers=0),
    "experts-in-ram": Case(_EXPERTS, context=8192, cpu_moe=4),
    "sliding": Case(model_named("gemma-3-12b", layers=12), context=16384, from_host={"sequences": 4}),
    "padded-rows": Case(model_named("gpt-oss-20b", layers=6), context=8192, from_host={"swa_full": True}),
    "parallel": Case(model_named("command-r-plus", layers=6), context=2048, chunk=2048, gpus="3xV100 32GB"),
    "fused": Case(replace(_LLAMA, architecture="phi3"), context=4096, gpus="3xP40", gpu_layers=6),
    "fp32-products": Case(_GLM, context=4096),
    "sorted-experts": Case(replace(_EXPERTS, quant="F16"), context=4096, chunk=2048),
    "large-mask": Case(_LLAMA, context=131072, gpu_layers=3, chunk=4096, cache="q4_0"),
}
_RECENT_LLAMA_CPP = {
    "delta-net": Case(model_named("qwen3.5-27b-mtp", layers=8), context=16384, mtp=True, cache="q8_0/q4_0"),
    "delta-net-fused": Case(model_named("qwen3.5-27b-fused", layers=8), context=16384, gpu_layers=6, batch=2),
    "delta-net-repeated": Case(model_named("qwen3-next-80b", layers=8), context=8192, cpu_moe=5, gpus="3x5090"),
    "experts-beside-mlp": Case(model_named("gemma-4-26b-a4b"), context=8192, override_tensor="down_exps=CUDA1"),
    "shared-caches": Case(model_named("gemma-4-e4b"), context=8192),
    "state-space": Case(model_named("nemotron-3-super-mtp"), context=8192, mtp=True, from_host={"sequences": 4}),
    "latent": Case(model_named("glm-4.7-flash", layers=6), context=32768, cache="q8_0"),
    "latent-unfused": Case(model_named("deepseek-v3", layers=6), context=2048, flash_attn=False, cpu_moe=4),
    "kimi": Case(model_named("kimi-linear-48b"), context=4096),
    "short-convolution": Case(model_named("lfm2-2.6b"), context=4096, gpu_layers=20),
    "deepstack": Case(model_named("qwen3-vl-32b", layers=6), context=4096),
    "embeddings-on-a-card": Case(model_named("qwen3-vl-32b", layers=6), context=4096, override_tensor="embd=CUDA0"),
    "sinks": Case(model_named("gpt-oss-20b", layers=6), context=4096, override_tensor="sinks=CUDA0"),
    "early-history": Case(model_named("nemotron-nano-9b"), context=4096),
    "rescaled": Case(model_named("laguna-xs"), context=4096, cache="bf16"),
    "chunked": Case(model_named("llama-4-scout", layers=8), context=32768),
}
CASES = {
    "exllama": {
        "act-order": Case("llama-2-70b@6 gptq --act-order", context=6000),
        "small": Case("llama-7b@6 gptq --legacy", context=300, batch=2, from_host={"cache_copies": 2}),
        "abridged": Case("llama-13b@6 gptq", context=20000, chunk=512, assume="torch=2.4", gpus="3x5090"),
        "odd-heads": Case("openllama_3b gptq --group-size 32", context=2500, chunk=1024),
        "shortest": Case("llama-2-70b@6 gptq --act-order", context=16, chunk=16, assume="torch=2.4"),
    },
    "exllamav2": {
        "either-kernel": Case("qwen3-32b@6 exl2", context=9000, cache="q4"),
        "act-order": Case("qwen2.5-72b@6 gptq --act-order", context=64, chunk=16, flash_attn=True, cache="fp8"),
        "abridged": Case("llama-3.1-8b@6 exl2", context=20000, chunk=512, flash_attn=False, gpus="3xP40", cache="q6"),
        "window": Case("gemma-2-27b@6 exl2", context=6000, batch=2, flash_attn=False, assume="xformers=0.0.28"),
        "unquantized": Case("llama-3.1-8b@7 fp16", context=3000, chunk=512, cache="q8", from_host={"cache_copies": 2}),
        "unquantized-post-norms": Case("gemma-2-27b@6 fp16", context=600, flash_attn=False),
        "experts": Case("mixtral-11bx2@6 exl2", context=4096, flash_attn=True),
        "parallel": Case("cohere exl2", context=4096, flash_attn=True),
        "fused": Case("bigcode fp16", context=2048, flash_attn=True),
        "padded": Case("odd_vocabulary fp16", context=2048, flash_attn=True),
        "odd-heads": Case("openllama_3b gptq --group-size 32", context=2048, flash_attn=True),
        "five-windows-in-six": Case("gemma3 exl2", context=6000, flash_attn=False, assume="torch=2.1"),
        "vision": Case("gemma3 exl2", context=4096, flash_attn=True, vision=True),
        "abridged-window": Case("gemma-2-27b@4 exl2", context=20000, chunk=512, flash_attn=False),
        "peak-while-loading": Case("llama-3.3-70b@4 gptq --act-order", context=16, chunk=16, flash_attn=True),
        "full-card": Case("qwen3-32b@4 fp16", context=2048, flash_attn=True),
        "wide-heads": Case("qwen3_draft exl2", context=2048, flash_attn=True),
    },
    "exllamav3": {
        "dense": Case("qwen2.5-72b@6 exl3", context=100_000, cache="q8_q4", batch=2, numbers=[3, 3, 3]),
        "1.5": Case("llama-3.1-8b@6 exl3", context=9000, cache="q4", assume="exllamav3=1.5.1", platform="windows"),
        "1.4": Case("qwen3-32b@6 exl3", context=9000, cache="q4", assume="exllamav3=1.4.1", held=2**30),
        "0.0": Case("many_experts exl3", context=9000, cache="q4", assume="exllamav3=0.0.30", numbers=[2, 2, 2]),
        "experts": Case("many_experts exl3 --bits 7", context=8192, numbers=[2.7, 2.57, 6], held=2**30),
        "experts-windows": Case("mixtral-11bx2@6 exl3", context=512, platform="windows", numbers=[1.2, 1.2, 6]),
        "ring": Case("ring exl3", context=8192, from_host={"state_slots": 16, "sequences": 256}),
        "latent": Case("latent exl3", context=8192, cache="q8"),
        "recurrent": Case("recurrent exl3", context=8192, from_host={"draft_tokens": 4}),
        "recurrent-fused": Case("recurrent_experts exl3", context=8192, gpus="3x5090"),
        "keys-as-values": Case("gemma4 exl3", context=8192),
        "no-attention": Case("deci exl3", context=8192),
        "no-gate": Case("starcoder2 exl3", context=2048, config={"architectures": ["ApertusForCausalLM"]}),
        "unquantized": Case("mixtral-11bx2@6 fp16", context=256),
        "vision": Case("gemma3 exl3", context=4096, vision=True, numbers=[2, 2, 2]),
        "vision-1.4": Case("gemma3 exl3", context=256, vision=True, numbers=[1.5, 1, 2], assume="exllamav3=1.4.1"),
        "vision-windows": Case("gemma3 exl3", context=256, vision=True, numbers=[1.2, 1, 9], platform="windows"),
        "shared-cache": Case(
            "qwen3-32b@4 exl3", context=4096, cache_tokens=65536, cache="q4", from_host={"sequences": 256}
        ),
        "large-batch": Case("qwen3-32b@4 exl3", context=16384, batch=64, cache_tokens=16384, chunk=256, cache="q4"),
        "large-chunk": Case("mixtral-11bx2@4 exl3", context=16384, chunk=16384),
        "mtp": Case("qwen35@8 exl3", context=8192, mtp=True, numbers=[2.5, 2, 6]),
        "mtp-1.4": Case("qwen35@8 exl3", context=8192, mtp=True, numbers=[2.5, 2, 6], assume="exllamav3=1.4.2"),
        "experts-in-ram": Case("qwen35_experts@4 exl3", context=8192, cpu_moe=2),
        "experts-beside-mlp": Case("gemma4_experts@6 exl3", context=8192),
        "mamba": Case("nemotron_super@6 exl3", context=8192, gpus="3xRTX 2080 Ti"),
        "indexed": Case("qwen4@4 exl3", context=65536, cache="q4"),
        "indexed-latent": Case("glm5@4 exl3", context=65536),
        "compressed": Case("deepseek_v4@4 exl3", context=65536, mtp=True),
    },
    "llama.cpp": {
        **_LLAMA_CPP,
        **{f"7880-{name}": case.assuming("llama-cpp=7880") for name, case in _LLAMA_CPP.items()},
        **_RECENT_LLAMA_CPP,
    },
    "transformers": {
        "dense": Case("qwen3-32b@6 fp16", context=8192),
        "window": Case("mistral-7b@6 gptq --act-order", context=8191),
        "no-flash": Case("mistral-7b@6 gptq", context=4000, platform="windows", gpus="3x3060"),
        "both-sides-of-window": Case("mistral-7b@6 gptq", context=8192, platform="windows", gpus="3x3060"),
        "softcap": Case("gemma-2-27b@6 awq", context=5000),
        "eager-bf16": Case("gemma-2-27b@6 fp16", context=2048, environment=EXPANDABLE),
        "joined-experts": Case("mixtral-11bx2@6 fp16", context=4096, gpus="3x4GB"),
        "many-joined-experts": Case("many_experts fp16", context=64, environment=EXPANDABLE),
        "positions": Case("opt-6.7b@6 fp16", context=2048, batch=2, assume="transformers=4.50"),
        "fused": Case("phi3 fp16", context=4096, flash_attn=True),
        "vision": Case("gemma3 fp16", context=4096, vision=True),
        "exllama-kernel": Case("llama-13b@6 gptq", context=2048, assume="transformers=4.38.2"),
        "bf16-on-turing": Case("mistral-7b@6 fp16", context=5000, gpus="3xT4"),
        "delta-net": Case("qwen3.5-35b-a3b@8 fp16", context=4096),
        "wide-heads": Case("gemma-4-26b-a4b@6 fp16", context=4096),
        "masks-everywhere": Case("gemma-4-12b@6 fp16", context=4096),
        "fp32": Case("tiny fp16", context=4096, config={"torch_dtype": "float32"}),
    },
    "autogptq": {
        "square-mask": Case("llama-13b@6 gptq --legacy", context=3000),
        "stored-tables": Case("mixtral-11bx2@6 gptq", context=5000, config={"max_position_embeddings": 4096}),
        "oldest": Case("llama-7b@6 gptq --bits 3", context=2048, assume="transformers=4.30.2,auto-gptq=0.2.2"),
        "short": Case("llama-2-70b@6 gptq --act-order", context=16, assume="transformers=4.46"),
    },
    "gptqmodel": {
        "awq": Case("mistral-large-123b@6 awq", context=64),
        "awq-small-zeros": Case("llama-3.3-70b@6 awq", context=4096),
        "marlin": Case("llama-3.3-70b@6 gptq --group-size 32", context=64, environment=EXPANDABLE),
        "experts": Case("many_experts gptq --act-order", context=8192),
        "converted": Case("llama-3.1-8b@6 gptq", context=2048, platform="windows"),
        "experts-on-copies": Case("qwen3.5-35b-a3b+apart@4 gptq", context=2048),
        "triton": Case("llama-13b@6 gptq --bits 2", context=2048),
    },
}
