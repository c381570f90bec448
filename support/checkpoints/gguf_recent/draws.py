"""Random sizes for each architecture, as changes to a published model."""

_FUSING_EXPERTS = ("qwen35moe", "qwen3next", "gemma4", "deepseek2", "mistral4")
_PREDICTING = ("qwen35", "qwen35moe", "qwen3next", "nemotron_h_moe", "deepseek2", "glm4moe", "step35")
_NEVER_TIED = ("minimax-m2", "muse-glimmer", "step35", "kimi-linear")
_NEVER_FUSING_QKV = ("deepseek2", "mistral4", "laguna")
_EXPERTS = [(16, 2), (32, 4), (64, 4), (64, 6), (128, 8), (256, 8), (512, 10)]


def _chance(random, probability=0.5):
    return random.random() < probability


def common_sizes(random, model):
    name = model.architecture
    hidden = random.choice([1024, 1536, 2048, 2560, 3072, 4096, 5120, 6144])
    mlp_width = 256 * round(hidden * random.uniform(2.5, 5) / 256)
    kv_heads = random.choice([2, 4, 8])
    sizes = {
        "layers": random.randint(12, 64),
        "hidden": hidden,
        "width": mlp_width,
        "kv_heads": kv_heads,
        "heads": kv_heads * random.choice([4, 6, 8, 12]),
        "vocabulary": random.choice([32000, 65536, 100352, 131072, 151936, 202048, 248320, 262144]),
        "tied": name not in _NEVER_TIED and _chance(random, 0.8 if model.tied else 0.2),
        "quant": random.choice(["Q4_K_M", "Q4_K_M", "Q5_K_M", "Q8_0", "IQ3_XXS", "Q2_K", "F16", "BF16", "IQ1_M"]),
        "fused_qkv": name not in _NEVER_FUSING_QKV and _chance(random, 0.25),
        "predicting": random.choice([0, 1]) if name in _PREDICTING else 0,
    }
    if model.experts:
        experts, active = random.choice(_EXPERTS)
        width = random.choice([256, 512, 704, 768, 1024, 1408, 1536, 2048])
        sizes |= {
            "experts": experts,
            "active": active,
            "width": width,
            "shared": width * random.choice([1, 1, 2]) if model.shared else 0,
            "dense_first": random.randint(1, 3) if model.dense_first else 0,
            "dense_width": mlp_width if model.dense_width else 0,
            "fused_experts": name in _FUSING_EXPERTS and _chance(random),
        }
    return sizes


def _delta(random, model):
    groups, kv_heads = random.choice([8, 16, 16]), random.choice([2, 4])
    return {
        "kv_heads": kv_heads,
        "heads": kv_heads * random.choice([4, 6, 8, 16]),
        "pattern": random.choice(["RRRA", "RRRA", "RRA", "RRRRRA"]),
        "state_groups": groups,
        "state_heads": groups * random.randint(1, 4),
        "fused_inputs": model.architecture == "qwen35" and _chance(random),
    }


def _gemma(random, model):
    """The layers with caches of their own end with a full one, which the later full layers read."""
    pattern, periods = random.choice(["WWWWWA", "WWWWWA", "WWWWA"]), random.randint(3, 10)
    heads = random.choice([8, 16, 32])
    sizes = {
        "pattern": pattern,
        "layers": periods * len(pattern),
        "window": random.choice([512, 1024]),
        "heads": heads,
        "kv_heads": heads // random.choice([4, 8]),
    }
    if not model.shared_caches:
        return sizes | {"window_kv_heads": heads // random.choice([2, 4])}
    return sizes | {
        "shared_caches": random.randint(1, periods // 2) * len(pattern),
        "spare_projections": _chance(random),
        "per_layer_input": random.choice([128, 256]),
    }


def _nothing_more(random, model):
    return {}


def _muse(random, model):
    return {"pattern": random.choice(["WWWA", "WWWA", "WA", "WWWWWA"]), "window": random.choice([1024, 2048, 4096])}


def _laguna(random, model):
    return {"window": random.choice([512, 1024]), "window_heads": model.heads + model.kv_heads * random.choice([2, 4])}


def _step(random, model):
    pattern = random.choice(["AWWW", "AWWW", "AW", "AWWWWW"])
    return _laguna(random, model) | {"pattern": pattern, "predicting": random.choice([0, 0, 1, 3])}


def _llama4(random, model):
    return {"active": 1, "shared": model.width, "expert_step": random.choice([1, 2])}


def _glm(random, model):
    return {"qk_norms": _chance(random), "predicting_tables": _chance(random)}


def _nemotron(random, model):
    stretches = ["RM" * random.randint(2, 4) + "RAM" for _ in range(3)]
    return {
        "pattern": "".join(stretches),
        "state_heads": random.choice([32, 64, 96, 128]),
        "state_head_dim": random.choice([64, 64, 80]),
        "expert_latent": random.choice([0, 512, 1024]) if model.experts else 0,
    }


def _heads_from_hidden(random, model, head_dim):
    heads = model.hidden // head_dim
    kv_heads = random.choice([count for count in (2, 4, 8) if heads % count == 0])
    return {"head_dim": head_dim, "heads": heads, "kv_heads": kv_heads}


def _granite(random, model):
    """llama.cpp wants a state twice as wide as the hidden size."""
    return _heads_from_hidden(random, model, random.choice([64, 128])) | {
        "pattern": random.choice([model.pattern, "RRRARR"]),
        "state_heads": 2 * model.hidden // model.state_head_dim,
    }


def _lfm(random, model):
    return _heads_from_hidden(random, model, 64) | {"pattern": random.choice(["RRAR", "RRA", "RRARRARA"])}


def _deepseek(random, model):
    head_dim, value_dim = random.choice([(192, 128), (256, 256)])
    sizes = {
        "heads": random.choice([16, 20, 32, 64, 128]),
        "kv_heads": 1,
        "head_dim": head_dim,
        "value_dim": value_dim,
        "predicting_tables": _chance(random),
        "expert_groups": 8 if model.expert_groups and model.experts >= 64 else 0,
    }
    if not model.query_rank:
        return sizes | {"layers": random.choice([26, 27]), "predicting": 0}
    return sizes | _with_query_rank(random, model)


def _with_query_rank(random, model):
    """llama.cpp ignores the rank of a model with 26 or 27 layers."""
    return {"layers": 28 if model.layers in (26, 27) else model.layers, "query_rank": random.choice([768, 1024, 1536])}


def _mistral(random, model):
    """At this latent rank, flash attention needs a multiple of 32 heads."""
    return {"heads": random.choice([32, 64]), "kv_heads": 1} | _with_query_rank(random, model)


def _kimi(random, model):
    return {"heads": random.choice([16, 32]), "kv_heads": 1, "pattern": random.choice(["RRRA", "RRRA", "RRA"])}


OWN_SIZES = {
    "qwen35": _delta,
    "qwen35moe": _delta,
    "qwen3next": _delta,
    "gemma4": _gemma,
    "qwen3vl": _nothing_more,
    "qwen3vlmoe": _nothing_more,
    "minimax-m2": _nothing_more,
    "muse-glimmer": _muse,
    "laguna": _laguna,
    "step35": _step,
    "llama4": _llama4,
    "glm4moe": _glm,
    "nemotron_h": _nemotron,
    "nemotron_h_moe": _nemotron,
    "granitehybrid": _granite,
    "lfm2": _lfm,
    "lfm2moe": _lfm,
    "deepseek2": _deepseek,
    "mistral4": _mistral,
    "kimi-linear": _kimi,
}
