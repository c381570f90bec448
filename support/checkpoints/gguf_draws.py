"""Random GGUF models and settings for llama.cpp, in the range of real ones."""

from dataclasses import replace

from support.checkpoints.gguf_files import ARCHITECTURES, Model
from support.checkpoints.gguf_recent.draws import OWN_SIZES, common_sizes
from support.checkpoints.gguf_recent.models import RECENT_MODELS

RECENT_ARCHITECTURES = tuple(OWN_SIZES)
_ALWAYS_EXPERTS = ("granitemoe", "qwen2moe", "qwen3moe", "glm4moe", "gpt-oss")
_WINDOWS = {"gemma2": [4096], "gemma3": [512, 1024], "cohere2": [4096], "gpt-oss": [128], "olmo2": [0, 4096]}
_ALWAYS_TIED = ("gemma", "gemma2", "command-r", "cohere2")
_NEVER_TIED = ("gpt-oss", "qwen2moe", "olmo2", "internlm2")
_OWN_HEAD_SIZE = (
    "llama",
    "mistral3",
    "qwen3",
    "qwen3moe",
    "gemma",
    "gemma2",
    "gemma3",
    "glm4moe",
    "gpt-oss",
    "seed_oss",
)


def draw_model(random, architecture=None):
    name = architecture or random.choice(list(ARCHITECTURES))
    hidden = random.choice([1024, 1536, 2048, 2560, 3072, 3584, 4096, 5120, 6144, 8192])
    head_dim = 256 if name.startswith("gemma") else random.choice([64, 128, 128])
    heads = random.choice([16, 32, 64, 96]) if name in _OWN_HEAD_SIZE and random.random() < 0.5 else hidden // head_dim
    layers = random.randint(8, 64)
    shape = {
        "width": 256 * round(hidden * random.uniform(2.5, 6) / 256),
        "kv_heads": random.choice([count for count in (2, 4, 8, 16, heads) if heads % count == 0]),
        "vocabulary": random.choice([32000, 49152, 64000, 100352, 128256, 151936, 201088, 262144]),
        "tied": name in _ALWAYS_TIED or (name not in _NEVER_TIED and random.random() < 0.25),
        "window": random.choice(_WINDOWS.get(name, [0])),
        "quant": random.choice(["Q4_K_M", "Q4_K_M", "Q5_K_M", "Q8_0", "IQ3_XXS", "Q2_K", "F16", "BF16", "IQ1_M"]),
    }
    if name in _ALWAYS_EXPERTS or (name == "llama" and random.random() < 0.5):
        experts, active = random.choice([(8, 2), (16, 4), (32, 4), (64, 6), (128, 8)])
        shape |= {"experts": experts, "active": active, "width": 256 * max(1, shape["width"] // active // 256)}
        shape |= {"shared": shape["width"] * random.choice([1, 1, 4])} if name in ("qwen2moe", "glm4moe") else {}
        shape |= {"dense_first": random.choice([1, 3]), "predicting": 1} if name == "glm4moe" else {}
    if name == "deci":
        kinds = [(kv, 256 * round(shape["width"] * part / 256)) for kv in (None, 0, 1, 2) for part in (0.25, 0.5, 1)]
        shape["uneven"] = {index: random.choice(kinds) for index in range(1, layers - 1) if random.random() < 0.5}
    return Model(name, layers, hidden, heads=heads, head_dim=head_dim, **shape)


def draw_recent_model(draw, architecture=None):
    name = architecture or draw.choice(RECENT_ARCHITECTURES)
    model = draw.choice([each for each in RECENT_MODELS.values() if each.architecture == name and not each.predicting])
    model = replace(model, **common_sizes(draw, model))
    return replace(model, **OWN_SIZES[name](draw, model))


def draw_options(random, model, offloading=True):
    options = {"chunk": random.choice([128, 256, 512, 512, 512, 1024, 1024, 2048])}
    options |= random.choice([{}, {}, {"cache": "q8_0"}, {"cache": "q4_0"}, {"flash_attn": False}])
    options |= {"batch": random.choice([2, 3, 4])} if random.random() < 0.15 else {}
    if not offloading:
        return options
    options |= {"gpu_layers": random.randint(1, model.layers)} if random.random() < 0.25 else {}
    return options | ({"cpu_moe": random.randint(4, model.layers)} if model.experts and random.random() < 0.5 else {})
