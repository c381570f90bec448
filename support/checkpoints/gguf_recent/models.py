"""Published models at their real sizes."""

from dataclasses import replace

from support.checkpoints.gguf_model import RecentModel


def _experts(count, active, shared=0, dense_first=0, dense_width=0):
    return {
        "experts": count,
        "active": active,
        "shared": shared,
        "dense_first": dense_first,
        "dense_width": dense_width,
    }


def _delta(heads):
    return {"pattern": "RRRA", "head_dim": 256, "rope_dim": 64, "state_heads": heads, "state_groups": 16}


def _mamba(pattern, heads, size, groups):
    return {"pattern": pattern, "state_heads": heads, "state_head_dim": size, "state_groups": groups, "context": 2**20}


def _latent(query_rank, latent_rank, head_dim, value_dim, rope_dim=64):
    sizes = {"head_dim": head_dim, "value_dim": value_dim, "rope_dim": rope_dim}
    return sizes | {"query_rank": query_rank, "latent_rank": latent_rank}


def _gemma(window):
    return {"pattern": "WWWWWA", "window": window, "head_dim": 512, "window_head_dim": 256, "tied": True}


def _large_gemma(window_kv_heads):
    return _gemma(1024) | {"window_kv_heads": window_kv_heads, "values_from_keys": True}


def _full_first(window_heads):
    return {"pattern": "AWWW", "window": 512, "window_heads": window_heads}


def _lfm(pattern):
    return {"pattern": pattern, "head_dim": 64, "convolution": 3, "tied": True, "context": 128000}


_NEMOTRON_9B = "RMRMRMRRMRMRMRAMRMRMRAMRMRMRMRAMRMRMRMRAMRMRRMRMRMRMRMRM"
_NEMOTRON_NANO = "RMRMRAMRMRMRAMRMRMRAMRMRMRAMRMRMRAMRMRMRMRAMRMRMRMRM"
_NEMOTRON_SUPER = "RMRMRMRAMRMRMRMRAMRMRMRMRAMRMRMRMRMRAMRMRMRMRMRAMRMRMRMRMRAMRMRMRMRMRAMRMRMRMRAMRMRMRMRM"
_GRANITE = "RRRRRARRRR"
_LLAMA_4 = {"pattern": "WWWA", "window": 8192}

# After the architecture: layers, hidden size, width, heads, KV heads, vocabulary and context.
_WITHOUT_MTP = {
    "qwen3.5-27b": RecentModel("qwen35", 64, 5120, 17408, 24, 4, 248320, **_delta(48)),
    # The converter now fuses the inputs of this one's delta nets, unless the checkpoint is quantized.
    "qwen3.5-27b-fused": RecentModel("qwen35", 64, 5120, 17408, 24, 4, 248320, **_delta(48), fused_inputs=True),
    "qwen3.5-35b-a3b": RecentModel("qwen35moe", 40, 2048, 512, 16, 2, 248320, **_delta(32), **_experts(256, 8, 512)),
    "qwen3.5-122b-a10b": RecentModel(
        "qwen35moe", 48, 3072, 1024, 32, 2, 248320, **_delta(64), **_experts(256, 8, 1024)
    ),
    "qwen3-next-80b": RecentModel(
        "qwen3next", 48, 2048, 512, 16, 2, 151936, **_delta(32), **_experts(512, 10, 512, 0, 5120)
    ),
    "gemma-4-31b": RecentModel("gemma4", 60, 5376, 21504, 32, 4, 262144, **_large_gemma(16)),
    "gemma-4-26b-a4b": RecentModel(
        "gemma4", 30, 2816, 704, 16, 2, 262144, **_large_gemma(8), **_experts(128, 8, 0, 0, 2112), fused_experts=True
    ),
    "gemma-4-12b": RecentModel("gemma4", 48, 3840, 15360, 16, 1, 262144, **_large_gemma(8)),
    "gemma-4-e4b": RecentModel(
        "gemma4", 42, 2560, 10240, 8, 2, 262144, 131072, **_gemma(512), shared_caches=18, per_layer_input=256
    ),
    "qwen3-vl-32b": RecentModel("qwen3vl", 64, 5120, 25600, 64, 8, 151936),
    "qwen3-vl-30b-a3b": RecentModel("qwen3vlmoe", 48, 2048, 768, 32, 4, 151936, **_experts(128, 8, 0, 0, 6144)),
    "minimax-m2": RecentModel("minimax-m2", 62, 3072, 1536, 48, 8, 200064, 204800, rope_dim=64, **_experts(256, 8)),
    "muse-glimmer-30b": RecentModel(
        "muse-glimmer", 52, 6656, 19968, 32, 2, 202048, 131072, pattern="WWWA", window=2048
    ),
    "laguna-xs": RecentModel(
        "laguna", 40, 2048, 512, 48, 8, 100352, rope_dim=64, **_full_first(64), **_experts(256, 8, 512, 1, 8192)
    ),
    "laguna-s": RecentModel(
        "laguna", 48, 3072, 1024, 48, 8, 100352, rope_dim=64, **_full_first(72), **_experts(256, 10, 1024, 1, 12288)
    ),
    "step-3.5-flash": RecentModel(
        "step35", 45, 4096, 1280, 64, 8, 128896, **_full_first(96), **_experts(288, 8, 1280, 3, 11264)
    ),
    "llama-4-scout": RecentModel(
        "llama4", 48, 5120, 8192, 40, 8, 202048, 10485760, **_LLAMA_4, **_experts(16, 1, 8192, 0, 16384)
    ),
    "llama-4-maverick": RecentModel(
        "llama4", 48, 5120, 8192, 40, 8, 202048, 2**20, **_LLAMA_4, **_experts(128, 1, 8192, 0, 16384), expert_step=2
    ),
    "glm-4.5-air": RecentModel(
        "glm4moe", 46, 4096, 1408, 96, 8, 151552, 131072, rope_dim=64, **_experts(128, 8, 1408, 1, 10944)
    ),
    "nemotron-nano-9b": RecentModel("nemotron_h", 56, 4480, 15680, 40, 8, 131072, **_mamba(_NEMOTRON_9B, 128, 80, 8)),
    "nemotron-3-nano": RecentModel(
        "nemotron_h_moe", 52, 2688, 1856, 32, 2, 131072, **_mamba(_NEMOTRON_NANO, 64, 64, 8), **_experts(128, 6, 3712)
    ),
    "nemotron-3-super": RecentModel(
        "nemotron_h_moe",
        88,
        4096,
        2688,
        32,
        2,
        131072,
        **_mamba(_NEMOTRON_SUPER, 128, 64, 8),
        **_experts(512, 22, 5376),
        expert_latent=1024,
    ),
    "granite-4-h-micro": RecentModel(
        "granitehybrid", 40, 2048, 8192, 32, 8, 100352, head_dim=64, tied=True, **_mamba(_GRANITE, 64, 64, 1)
    ),
    "granite-4-h-small": RecentModel(
        "granitehybrid",
        40,
        4096,
        768,
        32,
        8,
        100352,
        tied=True,
        **_mamba(_GRANITE, 128, 64, 1),
        **_experts(72, 10, 1536),
    ),
    "lfm2-2.6b": RecentModel("lfm2", 30, 2048, 10752, 32, 8, 65536, **_lfm("RRARRARRRARRRARRRARRRARRARRARR")),
    "lfm2-24b-a2b": RecentModel(
        "lfm2moe", 40, 2048, 1536, 32, 8, 65536, **_lfm("RRAR"), **_experts(64, 4, 0, 2, 11776)
    ),
    "glm-4.7-flash": RecentModel(
        "deepseek2",
        47,
        2048,
        1536,
        20,
        1,
        154880,
        202752,
        **_latent(768, 512, 256, 256),
        **_experts(64, 4, 1536, 1, 10240),
    ),
    "deepseek-v3": RecentModel(
        "deepseek2",
        61,
        7168,
        2048,
        128,
        1,
        129280,
        163840,
        **_latent(1536, 512, 192, 128),
        **_experts(256, 8, 2048, 3, 18432),
        expert_groups=8,
    ),
    # llama.cpp knows a model without a query rank by its 26 or 27 layers.
    "deepseek-v2-lite": RecentModel(
        "deepseek2",
        27,
        2048,
        1408,
        16,
        1,
        102400,
        163840,
        **_latent(0, 512, 192, 128),
        **_experts(64, 6, 2816, 1, 10944),
        router_bias=False,
    ),
    "mistral-small-4": RecentModel(
        "mistral4",
        36,
        4096,
        2048,
        32,
        1,
        131072,
        2**20,
        **_latent(1024, 256, 128, 128),
        **_experts(128, 4, 2048, 0, 12288),
        router_bias=False,
        fused_experts=True,
    ),
    "kimi-linear-48b": RecentModel(
        "kimi-linear",
        27,
        2304,
        1024,
        32,
        1,
        163840,
        2**20,
        pattern="RRRA" * 6 + "RRA",
        **_latent(0, 512, 192, 128),
        **_experts(256, 8, 1024, 1, 9216),
    ),
    "qwen3.8-flash-next": RecentModel(
        "qwen4exp", 48, 2560, 640, 24, 2, 248320, **_delta(48), **_experts(512, 10, 640), fused_inputs=True
    ),
    "glm-5.3-flash": RecentModel(
        "glm5-next",
        45,
        4096,
        2048,
        64,
        1,
        154880,
        2**20,
        pattern="RRRA",
        **_latent(1536, 512, 256, 256, rope_dim=0),
        **_experts(288, 8, 2048, 3, 12288),
    ),
    "deepseek-v4-flash": RecentModel(
        "deepseek4",
        43,
        4096,
        2048,
        64,
        1,
        129280,
        2**20,
        head_dim=512,
        rope_dim=64,
        query_rank=1024,
        window=128,
        **_experts(256, 6, 2048),
        quant="MXFP4",
    ),
}
_MTP = {
    "qwen3.5-27b": {"predicting": 1},
    "qwen3.5-35b-a3b": {"predicting": 1},
    "qwen3.5-122b-a10b": {"predicting": 1},
    "qwen3-next-80b": {"predicting": 1},
    "step-3.5-flash": {"predicting": 3},
    "glm-4.5-air": {"predicting": 1, "predicting_tables": True},
    "nemotron-3-nano": {"predicting": 1},
    "nemotron-3-super": {"predicting": 1},
    "glm-4.7-flash": {"predicting": 1, "predicting_tables": True},
}
RECENT_MODELS = _WITHOUT_MTP | {f"{name}-mtp": replace(_WITHOUT_MTP[name], **more) for name, more in _MTP.items()}
