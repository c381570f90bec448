"""Small models of the families that `models/` lacks, in the same form. The dimensions are made up."""

import json
from pathlib import Path

FORMATS = ["fp16", "gptq", "awq", "exl2", "exl3"]


def matrix(name, outputs, inputs, role="", **more):
    return {"name": name, "shape": [outputs, inputs], "role": role, **more}


def vectors(length, *names, **more):
    return [{"name": name, "shape": [length], **more} for name in names]


def attention(hidden, queries, keys, **more):
    shapes = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, queries)}
    return [matrix(f"self_attn.{role}_proj", *shape, role, **more) for role, shape in shapes.items()]


def mlp(hidden, width, prefix="mlp."):
    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    return [matrix(f"{prefix}{role}_proj", *shape, role) for role, shape in shapes.items()]


def decoder(
    architecture, layer, *, hidden, heads, kv_heads, width, layers, vocabulary, tied=False, prefix="", **config
):
    return {
        "formats": FORMATS,
        "config": {
            "architectures": [architecture],
            "model_type": "llama",
            "hidden_size": hidden,
            "intermediate_size": width,
            "num_attention_heads": heads,
            "num_key_value_heads": kv_heads,
            "num_hidden_layers": layers,
            "vocab_size": vocabulary,
            "max_position_embeddings": 8192,
            "tie_word_embeddings": tied,
            "torch_dtype": "float16",
            "initializer_range": 0.02,
            "rms_norm_eps": 1e-5,
            "bos_token_id": 1,
            "eos_token_id": 2,
            "pad_token_id": 0,
            **config,
        },
        "modules": [
            matrix(f"{prefix}model.embed_tokens", vocabulary, hidden),
            {"name": f"{prefix}model.layers", "repeat": layers, "modules": layer},
            *vectors(hidden, f"{prefix}model.norm"),
            matrix(f"{prefix}lm_head", vocabulary, hidden, "head", tied=tied),
        ],
    }


def llama(hidden, heads, kv_heads, width, layers, vocabulary, **more):
    layer = [
        *vectors(hidden, "input_layernorm", "post_attention_layernorm"),
        *attention(hidden, hidden, hidden // heads * kv_heads),
        *mlp(hidden, width),
    ]
    sizes = {"hidden": hidden, "heads": heads, "kv_heads": kv_heads, "width": width}
    return decoder("LlamaForCausalLM", layer, layers=layers, vocabulary=vocabulary, **sizes, **more)


def tiny():
    return llama(256, 4, 2, 512, 4, 1024)


def tiny_tied():
    return llama(256, 4, 2, 512, 4, 1024, tied=True)


def openllama_3b():
    """Its true dimensions. Heads of 100 keep PyTorch from its fused kernels."""
    return llama(3200, 32, 32, 8640, 26, 32000, max_position_embeddings=2048)


def odd_vocabulary():
    """A tied BF16 head that has to be converted and then padded."""
    return llama(4096, 32, 8, 14336, 8, 49153, tied=True, torch_dtype="bfloat16")


def many_experts():
    """A third of Qwen3-30B-A3B's layers. The whole takes half a minute to load on the rig."""
    model = json.loads((Path(__file__).parent / "models" / "qwen3-30b-a3b.json").read_text())
    model["config"]["num_hidden_layers"] = model["modules"][1]["repeat"] = 16
    return model


MEDIUM = {"hidden": 4096, "heads": 32, "kv_heads": 8, "width": 12288, "layers": 12, "vocabulary": 64000}


def cohere():
    """Attention and MLP side by side, as one module."""
    layer = [*vectors(4096, "input_layernorm"), *attention(4096, 4096, 1024), *mlp(4096, 12288)]
    return decoder("CohereForCausalLM", layer, **MEDIUM, tied=True, layer_norm_eps=1e-5)


def phi3():
    """Fused matrices, which only the ExLlama converters take apart."""
    layer = [
        *vectors(4096, "input_layernorm", "post_attention_layernorm"),
        matrix("self_attn.qkv_proj", 6144, 4096, "q", parts=attention(4096, 4096, 1024)[:3]),
        attention(4096, 4096, 1024)[3],
        matrix("mlp.gate_up_proj", 24576, 4096, "up", parts=mlp(4096, 12288)[:2]),
        mlp(4096, 12288)[2],
    ]
    return decoder("Phi3ForCausalLM", layer, **MEDIUM)


def starcoder2():
    """Biases everywhere, and an MLP with no gate."""
    layer = [
        *vectors(4096, "input_layernorm", "post_attention_layernorm", bias=True),
        *attention(4096, 4096, 1024, bias=True),
        matrix("mlp.c_fc", 12288, 4096, "up", bias=True),
        matrix("mlp.c_proj", 4096, 12288, "down", bias=True),
    ]
    return decoder("Starcoder2ForCausalLM", layer, **MEDIUM, tied=True, layer_norm_epsilon=1e-5)


def bigcode():
    """GPT-2's names, one key head, and learned positions."""
    layer = [
        *vectors(4096, "ln_1", "ln_2", bias=True),
        matrix("attn.c_attn", 4096 + 256, 4096, "q", bias=True),
        matrix("attn.c_proj", 4096, 4096, "o", bias=True),
        matrix("mlp.c_fc", 16384, 4096, "up", bias=True),
        matrix("mlp.c_proj", 4096, 16384, "down", bias=True),
    ]
    config = {"n_embd": 4096, "n_head": 32, "n_inner": 16384, "n_layer": 10, "n_positions": 8192, "multi_query": True}
    config |= {"vocab_size": 49153, "layer_norm_epsilon": 1e-5, "max_sequence_length": None}
    return {
        "formats": FORMATS,
        "config": {"architectures": ["GPTBigCodeForCausalLM"], **config},
        "modules": [
            matrix("transformer.wte", 49153, 4096),
            matrix("transformer.wpe", 8192, 4096),
            {"name": "transformer.h", "repeat": 10, "modules": layer},
            *vectors(4096, "transformer.ln_f", bias=True),
        ],
    }


def gemma3():
    """A nested text config that leaves out the head counts, beside a vision tower."""
    norms = ("input", "post_attention", "pre_feedforward", "post_feedforward")
    layer = [
        *vectors(2560, *(f"{name}_layernorm" for name in norms)),
        *attention(2560, 2048, 1024),
        *vectors(256, "self_attn.q_norm", "self_attn.k_norm"),
        *mlp(2560, 10240),
    ]
    sizes = {"hidden": 2560, "heads": 8, "kv_heads": 4, "width": 10240, "layers": 18, "vocabulary": 262208}
    model = decoder("Gemma3ForConditionalGeneration", layer, **sizes, tied=True, prefix="language_model.")
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 18, "sliding_window": 1024}
    model["config"] = {"architectures": model["config"]["architectures"], "text_config": text}
    tower = [matrix(f"self_attn.{role}_proj", 1152, 1152) for role in "qkv"]
    model["modules"].append({"name": "vision_tower.vision_model.encoder.layers", "repeat": 27, "modules": tower})
    return model
