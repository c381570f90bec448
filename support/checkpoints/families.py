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


def shortened(name, layers):
    model = json.loads((Path(__file__).parent / "models" / f"{name}.json").read_text())
    stack = next(module for module in model["modules"] if "repeat" in module)
    model["config"]["num_hidden_layers"] = stack["repeat"] = layers
    return model


def many_experts():
    """A third of Qwen3-30B-A3B's layers. The whole takes half a minute to load on the rig."""
    return shortened("qwen3-30b-a3b", 16)


def qwen3_draft():
    """Qwen3-0.6B's true dimensions."""
    layer = [
        *vectors(1024, "input_layernorm", "post_attention_layernorm"),
        *attention(1024, 2048, 1024),
        *vectors(128, "self_attn.q_norm", "self_attn.k_norm"),
        *mlp(1024, 3072),
    ]
    sizes = {"hidden": 1024, "heads": 16, "kv_heads": 8, "width": 3072, "layers": 28, "vocabulary": 151936}
    more = {"model_type": "qwen3", "head_dim": 128, "max_position_embeddings": 40960, "torch_dtype": "bfloat16"}
    return decoder("Qwen3ForCausalLM", layer, **sizes, tied=True, **more)


MEDIUM = {"hidden": 4096, "heads": 32, "kv_heads": 8, "width": 12288, "layers": 12, "vocabulary": 64000}


def cohere():
    """Attention and MLP side by side, as one module."""
    layer = [*vectors(4096, "input_layernorm"), *attention(4096, 4096, 1024), *mlp(4096, 12288)]
    return decoder("CohereForCausalLM", layer, **MEDIUM, tied=True, layer_norm_eps=1e-5, model_type="cohere")


def phi3():
    """Fused matrices, which only the ExLlama converters take apart."""
    layer = [
        *vectors(4096, "input_layernorm", "post_attention_layernorm"),
        matrix("self_attn.qkv_proj", 6144, 4096, "q", parts=attention(4096, 4096, 1024)[:3]),
        attention(4096, 4096, 1024)[3],
        matrix("mlp.gate_up_proj", 24576, 4096, "up", parts=mlp(4096, 12288)[:2]),
        mlp(4096, 12288)[2],
    ]
    return decoder("Phi3ForCausalLM", layer, **MEDIUM, model_type="phi3")


def starcoder2():
    """Biases everywhere, and an MLP with no gate."""
    layer = [
        *vectors(4096, "input_layernorm", "post_attention_layernorm", bias=True),
        *attention(4096, 4096, 1024, bias=True),
        matrix("mlp.c_fc", 12288, 4096, "up", bias=True),
        matrix("mlp.c_proj", 4096, 12288, "down", bias=True),
    ]
    return decoder(
        "Starcoder2ForCausalLM", layer, **MEDIUM, tied=True, layer_norm_epsilon=1e-5, model_type="starcoder2"
    )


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
    vision = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16, "num_hidden_layers": 27}
    vision |= {"image_size": 896, "patch_size": 14, "model_type": "siglip_vision_model", "vision_use_head": False}
    model["config"] = {"architectures": model["config"]["architectures"], "model_type": "gemma3", "bos_token_id": 2}
    model["config"] |= {"text_config": text, "vision_config": vision, "mm_tokens_per_image": 256}
    model["modules"] += _siglip("vision_tower.vision_model", 1152, 4304, 27, 4096)
    model["modules"] += [
        {"name": "multi_modal_projector.mm_input_projection_weight", "shape": [1152, 2560], "bare": True},
        *vectors(1152, "multi_modal_projector.mm_soft_emb_norm"),
    ]
    images = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "resample": 2, "rescale_factor": 1 / 255}
    images |= {"size": {"height": 896, "width": 896}, "image_processor_type": "Gemma3ImageProcessor"}
    images |= dict.fromkeys(("do_normalize", "do_rescale", "do_resize"), True) | {"image_seq_length": 256}
    return model | {"files": {"preprocessor_config.json": images}}


def _siglip(prefix, hidden, width, layers, patches):
    layer = [
        *vectors(hidden, "layer_norm1", "layer_norm2", bias=True),
        *(matrix(f"self_attn.{role}_proj", hidden, hidden, bias=True) for role in ("q", "k", "v", "out")),
        matrix("mlp.fc1", width, hidden, bias=True),
        matrix("mlp.fc2", hidden, width, bias=True),
    ]
    return [
        {"name": f"{prefix}.embeddings.patch_embedding", "shape": [hidden, 3, 14, 14], "bias": True},
        matrix(f"{prefix}.embeddings.position_embedding", patches, hidden),
        {"name": f"{prefix}.encoder.layers", "repeat": layers, "modules": layer},
        *vectors(hidden, f"{prefix}.post_layernorm", bias=True),
    ]


def _with_layers(model, layers):
    """For models whose layers differ."""
    listed = [
        module | {"name": f"model.layers.{index}.{module['name']}", "layer": index}
        for index, layer in enumerate(layers)
        for module in layer
    ]
    model["modules"][1:2] = listed
    return model


def _experts(hidden, width, count, **more):
    return {"name": "mlp.experts", "repeat": count, "modules": [each | more for each in mlp(hidden, width, "")]}


NORMS = ("input_layernorm", "post_attention_layernorm")


def ring():
    """gpt-oss as ExLlamaV3 stores it: every other layer keeps only its window, and the width needs padding."""
    layer = [
        *vectors(2880, *NORMS),
        *attention(2880, 4096, 512, bias=True),
        {"name": "self_attn.sinks", "shape": [64], "bare": True},
        matrix("mlp.router", 16, 2880, bias=True),
        _experts(2880, 2880, 16, bias=True),
    ]
    sizes = {"hidden": 2880, "heads": 64, "kv_heads": 8, "width": 2880, "layers": 12, "vocabulary": 201088}
    config = {"head_dim": 64, "sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"] * 6}
    config |= {"num_local_experts": 16, "num_experts_per_tok": 4, "max_position_embeddings": 131072}
    return decoder("GptOssForCausalLM", layer, **sizes, **config, model_type="gpt_oss")


def latent():
    """DeepSeek V3's latent attention, with a dense first layer and shared experts."""
    mixer = [
        *vectors(2048, *NORMS),
        matrix("self_attn.q_a_proj", 768, 2048, "q"),
        *vectors(768, "self_attn.q_a_layernorm"),
        matrix("self_attn.q_b_proj", 32 * 192, 768, "q"),
        matrix("self_attn.kv_a_proj_with_mqa", 576, 2048, "k"),
        *vectors(512, "self_attn.kv_a_layernorm"),
        matrix("self_attn.kv_b_proj", 32 * 256, 512),
        matrix("self_attn.o_proj", 2048, 32 * 128, "o"),
    ]
    sparse = [
        matrix("mlp.gate", 32, 2048),
        {"name": "mlp.gate.e_score_correction_bias", "shape": [32], "bare": True},
        _experts(2048, 1408, 32),
        *mlp(2048, 2816, "mlp.shared_experts."),
    ]
    sizes = {"hidden": 2048, "heads": 32, "kv_heads": 32, "width": 11264, "layers": 14, "vocabulary": 163840}
    config = {"q_lora_rank": 768, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
    config |= {"v_head_dim": 128, "moe_intermediate_size": 1408, "n_shared_experts": 2, "n_routed_experts": 32}
    config |= {"num_experts_per_tok": 6, "first_k_dense_replace": 1, "max_position_embeddings": 131072}
    model = decoder("DeepseekV3ForCausalLM", [], **sizes, **config, model_type="deepseek_v3")
    return _with_layers(model, [mixer + mlp(2048, 11264), *[mixer + sparse] * 13])


def _gated_delta(architecture, projections, feed, **config):
    """Three recurrent layers to each one with attention, whose queries carry a gate."""
    recurrent = [
        *(matrix(f"linear_attn.in_proj_{name}", outputs, 4096, role) for name, outputs, role in projections),
        {"name": "linear_attn.conv1d", "shape": [8192, 1, 4]},
        *vectors(32, "linear_attn.A_log", "linear_attn.dt_bias", bare=True),
        *vectors(128, "linear_attn.norm"),
        matrix("linear_attn.out_proj", 4096, 4096, "o"),
    ]
    full = [matrix("self_attn.q_proj", 8192, 4096, "q"), *attention(4096, 4096, 1024)[1:]]
    full += vectors(256, "self_attn.q_norm", "self_attn.k_norm")
    sizes = MEDIUM | {"heads": 16, "kv_heads": 4, "layers": 16}
    config |= {"head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128}
    config |= {"linear_value_head_dim": 128, "linear_conv_kernel_dim": 4, "max_position_embeddings": 262144}
    layers = [[*vectors(4096, *NORMS), *mixer, *feed] for mixer in [*[recurrent] * 3, full] * 4]
    return _with_layers(decoder(architecture, [], **sizes, **config), layers)


def recurrent():
    """Qwen3.5."""
    projections = [("qkv", 8192, "q"), ("z", 4096, "q"), ("b", 32, ""), ("a", 32, "")]
    return _nested(_gated_delta("Qwen3_5ForCausalLM", projections, mlp(4096, 12288), model_type="qwen3_5_text"))


def recurrent_experts():
    """Qwen3-Next, which fuses the recurrent layer's projections."""
    feed = [matrix("mlp.gate", 64, 4096), _experts(4096, 512, 64), *mlp(4096, 512, "mlp.shared_expert.")]
    feed.append(matrix("mlp.shared_expert_gate", 1, 4096))
    config = {"num_experts": 64, "num_experts_per_tok": 10, "moe_intermediate_size": 512, "decoder_sparse_step": 1}
    projections = [("qkvz", 12288, "q"), ("ba", 64, "")]
    return _gated_delta("Qwen3NextForCausalLM", projections, feed, **config, model_type="qwen3_next")


def deci(plan=((8, 2.625), (8, 5.25), (None, 5.25), (None, 1.0), (16, 1.3125), (None, None)) * 3, **sizes):
    """Nemotron's searched layers: `plan` has each one's query heads per key head and its MLP's width, or None."""
    sizes = MEDIUM | sizes | {"layers": len(plan), "kv_heads": None}
    hidden, layers, blocks = sizes["hidden"], [], []
    for group, factor in plan:
        mixer = group and [*vectors(hidden, NORMS[0]), *attention(hidden, hidden, hidden // group)]
        feed = factor and [*vectors(hidden, NORMS[1]), *mlp(hidden, -(-int(2 * factor * hidden / 3) // 256) * 256)]
        layers.append([*(mixer or []), *(feed or [])])
        blocks.append(
            {
                "attention": {"no_op": not group, "n_heads_in_group": group},
                "ffn": {"no_op": not factor, "ffn_mult": factor},
            }
        )
    config = {"block_configs": blocks, "max_position_embeddings": 131072, "model_type": "nemotron-nas"}
    return _with_layers(decoder("DeciLMForCausalLM", [], **sizes, **config), layers)


def gemma4():
    """Rings, and every sixth layer global, with wider heads whose keys serve as values."""
    norms = vectors(2816, *NORMS, "pre_feedforward_layernorm", "post_feedforward_layernorm")
    rest = [*norms, *mlp(2816, 11264), {"name": "layer_scalar", "shape": [1], "bare": True}]
    local = [*attention(2816, 4096, 2048), *vectors(256, "self_attn.q_norm", "self_attn.k_norm"), *rest]
    q, k, _, o = attention(2816, 8192, 1024)
    whole = [q, k, o, *vectors(512, "self_attn.q_norm", "self_attn.k_norm"), *rest]
    sizes = {"hidden": 2816, "heads": 16, "kv_heads": 8, "width": 11264, "layers": 18, "vocabulary": 262144}
    text = {"head_dim": 256, "global_head_dim": 512, "num_global_key_value_heads": 2, "attention_k_eq_v": True}
    text |= {"sliding_window": 1024, "layer_types": [*["sliding_attention"] * 5, "full_attention"] * 3}
    model = decoder("Gemma4ForConditionalGeneration", [], **sizes, **text, tied=True, max_position_embeddings=262144)
    vision = dict.fromkeys(("hidden_size", "intermediate_size", "head_dim", "position_embedding_size"), 128)
    vision |= {"num_hidden_layers": 1, "num_attention_heads": 1, "patch_size": 16, "pooling_kernel_size": 3}
    config = {"architectures": model["config"].pop("architectures"), "vision_soft_tokens_per_image": 280}
    config |= {"model_type": "gemma4", "text_config": model["config"], "vision_config": vision | {"rms_norm_eps": 1e-6}}
    images = {"image_mean": [0.0] * 3, "image_std": [1.0] * 3, "resample": 3, "rescale_factor": 1 / 255}
    images |= dict.fromkeys(("do_normalize", "do_rescale", "do_resize", "do_convert_rgb"), True)
    images |= {"max_soft_tokens": 280, "patch_size": 16, "pooling_kernel_size": 3}
    files = {"processor_config.json": {"image_processor": images}}
    return _nested(_with_layers(model, [*[local] * 5, whole] * 3)) | {"config": config, "files": files}


def _nested(model):
    renamed = [each | {"name": each["name"].replace("model.", "model.language_model.")} for each in model["modules"]]
    return model | {"modules": renamed}


# The true dimensions of models that have published figures.


def _qwen2(hidden, heads, kv_heads, width, layers, vocabulary, **more):
    model = llama(hidden, heads, kv_heads, width, layers, vocabulary, max_position_embeddings=131072, **more)
    for module in model["modules"][1]["modules"]:
        module["bias"] = module.get("role") in ("q", "k", "v")
    model["config"] |= {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2"}
    return model


def qwen2_1b5():
    return _qwen2(1536, 12, 2, 8960, 28, 151936, tied=True)


def qwen2_32b():
    return _qwen2(5120, 40, 8, 27648, 64, 152064)


def nemotron_49b():
    """The same layers as the real one, but sorted."""
    widths = {5.25: 1, 3.28125: 1, 2.625: 5, 1.3125: 10, 1.0: 8, 0.5: 6}
    plan = [(8, 2.625), *[(8, 5.25)] * 48, *((None, factor) for factor, count in widths.items() for _ in range(count))]
    return deci(plan, hidden=8192, heads=64, vocabulary=128256)


def ernie_300b():
    """From memory; they add up to 299.5 billion weights."""
    mixer = [*vectors(8192, *NORMS), *attention(8192, 8192, 1024)]
    sparse = [matrix("mlp.gate", 64, 8192), _experts(8192, 3584, 64)]
    sizes = {"hidden": 8192, "heads": 64, "kv_heads": 8, "width": 28672, "layers": 54, "vocabulary": 103424}
    model = decoder("Ernie4_5_MoeForCausalLM", [], **sizes, moe_num_experts=64, moe_k=8, max_position_embeddings=131072)
    return _with_layers(model, [*[mixer + mlp(8192, 28672)] * 3, *[mixer + sparse] * 51])
