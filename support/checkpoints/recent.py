"""This year's families as ExLlamaV3 reads them. Each function takes the number of layers, and the rest is true to size.

The dimensions come from the publishers' configs, or else from the defaults in transformers. Vision towers are left out.
"""

from support.checkpoints.families import NORMS, attention, matrix, mlp, vectors

NESTED = "model.language_model."
HEAD_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
SANDWICH_NORMS = (*NORMS, "pre_feedforward_layernorm", "post_feedforward_layernorm")
_PIXELS = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "temporal_patch_size": 2, "merge_size": 2, "patch_size": 16}
_TOWER = {"depth": 1, "hidden_act": "gelu", "hidden_size": 128, "intermediate_size": 128, "num_heads": 1}
_TOWER |= {"out_hidden_size": 128, "patch_size": 16, "spatial_merge_size": 2, "temporal_patch_size": 2}


def bare(name, *shape, **more):
    return {"name": name, "shape": list(shape), "bare": True, **more}


def under(prefix, modules, **more):
    return [module | {"name": prefix + module["name"], **more} for module in modules]


def experts(name, count, expert):
    return {"name": name, "repeat": count, "modules": expert}


def repeated(pattern, count):
    return [pattern[index % len(pattern)] for index in range(count)]


def _text_config(hidden, heads, kv_heads, head_dim, layers, vocabulary, **more):
    sizes = {"hidden_size": hidden, "num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim}
    sizes |= {"num_hidden_layers": layers, "vocab_size": vocabulary, "max_position_embeddings": 262144}
    return sizes | {"rms_norm_eps": 1e-6, "bos_token_id": 1, "eos_token_id": 2, "torch_dtype": "bfloat16"} | more


def _model(architecture, text, layers, *, prefix="model.", names=("embed_tokens", "norm", "lm_head"), outer=None):
    """`outer` is the rest of the config, for a model whose text settings are nested."""
    hidden, vocabulary, (embedding, norm, head) = text["hidden_size"], text["vocab_size"], names
    modules = [matrix(prefix + embedding, vocabulary, hidden)]
    for index, layer in enumerate(layers):
        modules += under(f"{prefix}layers.{index}.", layer, layer=index)
    if norm:
        modules += vectors(hidden, prefix + norm)
    modules.append(matrix(head, vocabulary, hidden, "head", tied=text.get("tie_word_embeddings", False)))
    config = text if outer is None else {"text_config": text, "torch_dtype": "bfloat16", **outer}
    return {"formats": ["exl3"], "config": {"architectures": [architecture], **config}, "modules": modules, "files": {}}


def _mtp_input(hidden, names=("enorm", "hnorm", "eh_proj")):
    return [*vectors(hidden, *names[:2]), matrix(names[2], hidden, 2 * hidden, "o")]


def _delta_net(hidden, value_heads):
    values = 128 * value_heads
    modules = [matrix("in_proj_qkv", 4096 + values, hidden, "q"), matrix("in_proj_z", values, hidden, "q")]
    modules += [matrix("in_proj_b", value_heads, hidden), matrix("in_proj_a", value_heads, hidden)]
    modules += [{"name": "conv1d", "shape": [4096 + values, 1, 4]}, bare("A_log", value_heads)]
    modules += [bare("dt_bias", value_heads), *vectors(128, "norm"), matrix("out_proj", hidden, values, "o")]
    return under("linear_attn.", modules)


def _gated_attention(hidden, heads, kv_heads):
    _, *others = attention(hidden, 256 * heads, 256 * kv_heads)
    return [matrix("self_attn.q_proj", 512 * heads, hidden, "q"), *others, *vectors(256, *HEAD_NORMS)]


def _qwen_experts(hidden, count, active, width):
    modules = [matrix("mlp.gate", count, hidden), experts("mlp.experts", count, mlp(hidden, width, ""))]
    modules += [*mlp(hidden, width, "mlp.shared_expert."), matrix("mlp.shared_expert_gate", 1, hidden)]
    config = {"num_experts": count, "num_experts_per_tok": active, "moe_intermediate_size": width}
    return modules, config | {"shared_expert_intermediate_size": width}


def _qwen(architecture, text, value_heads, layers):
    text |= {"linear_num_key_heads": 16, "linear_num_value_heads": value_heads, "mtp_num_hidden_layers": 1}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    text["layer_types"] = repeated([*["linear_attention"] * 3, "full_attention"], len(layers))
    vision = _TOWER | {"model_type": "qwen3_5", "num_position_embeddings": 2304, "deepstack_visual_indexes": []}
    names = ("embed_tokens", None if "hc_count" in text else "norm", "lm_head")
    model = _model(architecture, text, layers, prefix=NESTED, names=names, outer={"vision_config": vision})
    size = {"shortest_edge": 65536, "longest_edge": 16777216}
    images = _PIXELS | {"size": size, "image_processor_type": "Qwen2VLImageProcessorFast"}
    return model | {"files": {"preprocessor_config.json": images}}


def _qwen35(architecture, text, value_heads, feed_forward):
    hidden, count = text["hidden_size"], text["num_hidden_layers"]
    rest = [*vectors(hidden, *NORMS), *feed_forward]
    full = _gated_attention(hidden, text["num_attention_heads"], text["num_key_value_heads"]) + rest
    model = _qwen(
        architecture, text, value_heads, repeated([*[_delta_net(hidden, value_heads) + rest] * 3, full], count)
    )
    head = [*_mtp_input(hidden, ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc")), *vectors(hidden, "norm")]
    model["modules"] += under("mtp.", head + under("layers.0.", full), layer=count)
    return model


def qwen35(layers=64):
    """Qwen3.5-27B, with its MTP head."""
    text = _text_config(5120, 24, 4, 256, layers, 248320, intermediate_size=17408)
    return _qwen35("Qwen3_5ForConditionalGeneration", text, 48, mlp(5120, 17408))


def qwen35_experts(layers=40):
    """Qwen3.5-35B-A3B, with its MTP head."""
    feed_forward, config = _qwen_experts(2048, 256, 8, 512)
    text = _text_config(2048, 16, 2, 256, layers, 248320, **config)
    return _qwen35("Qwen3_5MoeForConditionalGeneration", text, 32, feed_forward)


def _gated_residual(name, *, injects=True):
    modules = [*vectors(10240, "hc_norm"), matrix("input_mix_weight_down", 320, 10240)]
    modules.append(matrix("input_mix_weight_up", 10240, 320))
    if injects:
        modules.append(matrix("block_inject_weight", 4, 10240))
    return under(f"{name}.", modules)


def _ngram_layer():
    """The table is quantized, and far shorter than the real one."""
    rows = 2**20
    table = [bare("trellis", 16 * rows, 41, dtype="I16"), bare("head_bias", 16, 160)]
    table.append(bare("head_offsets", 16, dtype="I64", values=[rows * head for head in range(16)]))
    table.append(bare("head_vocab_sizes", 16, dtype="I64", values=[rows] * 16))
    table.append(bare("layer_multipliers", 3, dtype="I64", values=[3, 5, 7]))
    modules = [matrix("key_proj", 10240, 2560), matrix("value_proj", 2560, 2560)]
    modules += [*vectors(10240, "norm_key", "norm_query", "norm_conv"), {"name": "conv1d", "shape": [10240, 1, 4]}]
    return under("ple.", modules + under("ple_embedding.ngram_embedding.", table))


def qwen4(layers=48):
    """Qwen3.8-Flash-Next: four residual streams, indexed attention, an n-gram table and an MTP head."""
    feed_forward, config = _qwen_experts(2560, 512, 10, 640)
    config |= {"hc_count": 4, "indexer_n_heads": 16, "indexer_head_dim": 128, "indexer_budget": 2048}
    config |= {"indexer_compress_ratio": 4, "ple_layer_ids": [2], "ple_embed_dim": 2560, "ngram_size": 3}
    config |= {"heads_per_ngram": 8, "ple_conv_kernel_size": 4}
    rest = [*_gated_residual("attn_hyper_connection"), *_gated_residual("mlp_hyper_connection"), *feed_forward]
    indexer = [matrix("index_qk_proj", 17 * 128, 2560, "q"), *vectors(128, "q_layernorm", "k_layernorm")]
    full = [*_gated_attention(2560, 24, 2), *under("self_attn.indexer.", indexer), *rest]
    stack = repeated([*[_delta_net(2560, 48) + rest] * 3, full], layers)
    stack[1] = _ngram_layer() + stack[1]
    model = _qwen(
        "Qwen4ExpForConditionalGeneration", _text_config(2560, 24, 2, 256, layers, 248320, **config), 48, stack
    )
    mixer = _gated_residual("hyper_connection_mixer", injects=False)
    head = [*vectors(2560, "pre_fc_norm_embedding"), *vectors(10240, "pre_fc_norm_hidden"), *mixer]
    head += [matrix("fc_hidden", 2560, 2560, "o"), matrix("fc_embedding", 2560, 2560, "o"), *under("layers.0.", full)]
    model["modules"] += under(NESTED, mixer) + under("mtp.", head, layer=layers)
    return model


def _gemma4(architecture, hidden, heads, kv_heads, layers, feed_forward, vision, **config):
    rest = [*vectors(hidden, *SANDWICH_NORMS), *feed_forward, bare("layer_scalar", 1)]
    local = [*attention(hidden, 256 * heads, 256 * kv_heads), *vectors(256, *HEAD_NORMS), *rest]
    q, k, _, o = attention(hidden, 512 * heads, 512 * config["num_global_key_value_heads"])
    stack = repeated([*[local] * 5, [q, k, o, *vectors(512, *HEAD_NORMS), *rest]], layers)
    config |= {"global_head_dim": 512, "attention_k_eq_v": True, "sliding_window": 1024, "tie_word_embeddings": True}
    config["layer_types"] = repeated([*["sliding_attention"] * 5, "full_attention"], layers)
    vision = vision | {"patch_size": 16, "pooling_kernel_size": 3, "rms_norm_eps": 1e-6}
    outer = {"vision_config": vision, "vision_soft_tokens_per_image": 280}
    text = _text_config(hidden, heads, kv_heads, 256, layers, 262144, **config)
    images = _PIXELS | {"resample": 3, "rescale_factor": 1 / 255, "max_soft_tokens": 280, "pooling_kernel_size": 3}
    images |= dict.fromkeys(("do_normalize", "do_rescale", "do_convert_rgb"), True)
    model = _model(architecture, text, stack, prefix=NESTED, outer=outer)
    return model | {"files": {"processor_config.json": {"image_processor": images}}}


def gemma4_experts(layers=30):
    """Gemma-4-26B-A4B, whose experts run beside a dense MLP."""
    norms = ("post_feedforward_layernorm_1", "pre_feedforward_layernorm_2", "post_feedforward_layernorm_2")
    feed_forward = [*mlp(2816, 2112), experts("experts", 128, mlp(2816, 704, "")), *vectors(2816, *norms)]
    feed_forward += [matrix("router.proj", 128, 2816), bare("router.scale", 2816), bare("router.per_expert_scale", 128)]
    vision = dict.fromkeys(("hidden_size", "intermediate_size", "head_dim", "position_embedding_size"), 128)
    vision |= {"num_hidden_layers": 1, "num_attention_heads": 1}
    config = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
    config |= {"intermediate_size": 2112, "num_global_key_value_heads": 2}
    return _gemma4("Gemma4ForConditionalGeneration", 2816, 16, 8, layers, feed_forward, vision, **config)


def gemma4_unified(layers=48):
    """Gemma-4-12B."""
    vision = dict.fromkeys(("mm_embed_dim", "output_proj_dims", "mm_posemb_size"), 128) | {"model_patch_size": 48}
    config = {"intermediate_size": 15360, "num_global_key_value_heads": 1}
    return _gemma4("Gemma4UnifiedForConditionalGeneration", 3840, 16, 8, layers, mlp(3840, 15360), vision, **config)


def laguna(layers=40):
    """Laguna-XS: a gate for each head, and more heads in the sliding layers."""
    sparse = [matrix("mlp.gate", 256, 2048), experts("mlp.experts", 256, mlp(2048, 512, ""))]
    sparse += [bare("mlp.experts.e_score_correction_bias", 256), *mlp(2048, 512, "mlp.shared_expert.")]
    heads, stack = repeated([48, 64, 64, 64], layers), []
    for count in heads:
        mixer = [*attention(2048, 128 * count, 1024), matrix("self_attn.g_proj", count, 2048)]
        stack.append(
            [*vectors(2048, *NORMS), *mixer, *vectors(128, *HEAD_NORMS), *(sparse if stack else mlp(2048, 8192))]
        )
    config = {"num_attention_heads_per_layer": heads, "gating": "per-head", "sliding_window": 512, "num_experts": 256}
    config |= {"layer_types": repeated(["full_attention", *["sliding_attention"] * 3], layers), "norm_topk_prob": True}
    config |= {"rope_parameters": {kind: {"rope_theta": 1e4} for kind in ("full_attention", "sliding_attention")}}
    config |= {"intermediate_size": 8192, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
    text = _text_config(2048, 48, 8, 128, layers, 100352, num_experts_per_tok=8, **config)
    return _model("LagunaForCausalLM", text, stack)


def muse_glimmer(layers=52):
    """Muse-Glimmer-30B: a gate as wide as the queries."""
    layer = [*vectors(6656, *SANDWICH_NORMS), *attention(6656, 4096, 256), *mlp(6656, 19968)]
    layer.append(matrix("self_attn.gate_proj", 4096, 6656, "q"))
    config = {"layer_types": repeated([*["sliding_attention"] * 3, "full_attention"], layers), "sliding_window": 2048}
    text = _text_config(
        6656, 32, 2, 128, layers, 202048, intermediate_size=19968, final_logit_softcapping=20.0, **config
    )
    vision = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 1, "patch_temporal": 2, "merge_size": 2}
    vision |= {"pos_emb_height": 32, "pos_emb_width": 32, "layer_norm_eps": 1e-5, "layer_types": ["full_attention"]}
    outer = {"vision_config": vision}
    model = _model("MuseGlimmerForConditionalGeneration", text, [layer] * layers, prefix=NESTED, outer=outer)
    images = _PIXELS | {"max_image_tokens": 4096, "resample": 1, "rescale_factor": 1 / 255}
    return model | {"files": {"processor_config.json": {"image_processor": images}}}


def _nemotron_h(pattern, hidden, mamba_heads, expert_sizes, latent=None):
    """Each layer is one of Mamba 2 (M), attention (*) or experts (E). The MTP head has one of each of the last two."""
    count, active, width, shared = expert_sizes
    inner, mixed = 64 * mamba_heads, 64 * mamba_heads + 2048
    mamba = [matrix("in_proj", inner + mixed + mamba_heads, hidden, "q"), matrix("out_proj", hidden, inner, "o")]
    mamba += [{"name": "conv1d", "shape": [mixed, 1, 4], "bias": True}, *vectors(inner, "norm")]
    mamba += [bare(name, mamba_heads) for name in ("A_log", "dt_bias", "D")]
    sparse = [matrix("gate", count, hidden), bare("gate.e_score_correction_bias", count)]
    sparse += [
        experts("experts", count, mlp(latent or hidden, width, "")[1:]),
        *mlp(hidden, shared, "shared_experts.")[1:],
    ]
    if latent:
        sparse += [matrix("fc1_latent_proj", latent, hidden, "up"), matrix("fc2_latent_proj", hidden, latent, "down")]
    full = [each | {"name": each["name"].removeprefix("self_attn.")} for each in attention(hidden, 4096, 256)]
    mixers = {"M": mamba, "*": full, "E": sparse}
    kinds = {kind: [*vectors(hidden, "norm"), *under("mixer.", mixer)] for kind, mixer in mixers.items()}
    config = {"hybrid_override_pattern": pattern, "mamba_num_heads": mamba_heads, "mamba_head_dim": 64, "n_groups": 8}
    config |= {"ssm_state_size": 128, "conv_kernel": 4, "layer_norm_epsilon": 1e-5, "intermediate_size": width}
    config |= {"n_routed_experts": count, "num_experts_per_tok": active, "moe_intermediate_size": width}
    config |= {"moe_shared_expert_intermediate_size": shared, "moe_latent_size": latent}
    config |= {"num_nextn_predict_layers": 1, "mtp_hybrid_override_pattern": "*E"}
    text, names = _text_config(hidden, 32, 2, 128, len(pattern), 131072, **config), ("embeddings", "norm_f", "lm_head")
    model = _model("NemotronHForCausalLM", text, [kinds[kind] for kind in pattern], prefix="backbone.", names=names)
    model["modules"] += under("mtp.layers.0.", _mtp_input(hidden) + kinds["*"], layer=len(pattern))
    model["modules"] += under("mtp.layers.1.", kinds["E"] + vectors(hidden, "final_layernorm"), layer=len(pattern) + 1)
    return model


def nemotron_nano(layers=52):
    """Nemotron 30B-A3B."""
    return _nemotron_h("".join(repeated("MEMEM*E", layers)), 2688, 64, (128, 6, 1856, 3712))


def nemotron_super(layers=88):
    """Nemotron-3-Super, whose experts work on a narrower state."""
    return _nemotron_h("".join(repeated("MEMEM*E", layers)), 4096, 128, (512, 22, 2688, 5376), latent=1024)


def _hyper_connection(name, rows=24, scales=3):
    shapes = {"fn": (rows, 16384), "base": (rows,), "scale": (scales,)}
    return [bare(f"hc_{name}_{part}", *shape, dtype="F32") for part, shape in shapes.items()]


def glm5(layers=45):
    """GLM-5.3-Flash: four residual streams, Kimi's delta attention, indexed latent attention and an MTP layer."""
    delta = [matrix("qkv_proj", 24576, 4096, "q"), matrix("o_proj", 4096, 8192, "o"), matrix("b_proj", 64, 4096)]
    delta += [matrix(f"{gate}_a_proj", 128, 4096) for gate in "fg"] + [
        matrix(f"{gate}_b_proj", 8192, 128) for gate in "fg"
    ]
    delta += [{"name": f"{part}_conv1d", "shape": [8192, 1, 4]} for part in "qkv"]
    delta += [bare("A_log", 64), bare("dt_bias", 8192), *vectors(128, "o_norm")]
    latent = [
        matrix("q_a_proj", 1536, 4096, "q"),
        matrix("q_b_proj", 16384, 1536, "q"),
        *vectors(1536, "q_a_layernorm"),
    ]
    latent += [matrix("kv_a_proj_with_mqa", 512, 4096, "k"), *vectors(512, "kv_a_layernorm")]
    latent += [matrix("kv_b_proj", 32768, 512), matrix("o_proj", 4096, 16384, "o")]
    indexer = [matrix("wq_b", 4096, 1536, "q"), matrix("wk", 128, 4096), matrix("weights_proj", 32, 4096)]
    indexer += [*vectors(128, "k_norm", bias=True), bare("index_kpool_compress_ape", 4, 128)]
    latent += under("indexer.", [*indexer, bare("index_kpool_compress_gate", 128, 4096)])
    sparse = [matrix("mlp.gate", 288, 4096), bare("mlp.gate.e_score_correction_bias", 288)]
    sparse += [experts("mlp.experts", 288, mlp(4096, 2048, "")), *mlp(4096, 2048, "mlp.shared_experts.")]
    norms, stack = vectors(4096, *NORMS), []
    for index, mixer in enumerate(repeated([delta, delta, delta, latent], layers)):
        streams = _hyper_connection("attn") + _hyper_connection("ffn")
        stack.append([*norms, *streams, *under("self_attn.", mixer), *(mlp(4096, 12288) if index < 3 else sparse)])
    config = {"layer_types": repeated([*["linear_attention"] * 3, "deepseek_sparse_attention"], layers), "hc_mult": 4}
    config |= {
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 256,
        "qk_rope_head_dim": 0,
        "v_head_dim": 256,
    }
    config |= {"linear_attn_config": {"num_heads": 64, "head_dim": 128, "short_conv_kernel_size": 4}}
    config |= {"index_n_heads": 32, "index_head_dim": 128, "index_topk": 2048, "index_kpool": 4}
    config |= {"indexer_types": ["full"] * layers, "intermediate_size": 12288, "moe_intermediate_size": 2048}
    config |= {"n_routed_experts": 288, "num_experts_per_tok": 8, "num_nextn_predict_layers": 1, "swiglu_limit": 10.0}
    vision = _TOWER | {
        "model_type": "glm5_next_vision",
        "attention_bias": True,
        "image_size": 336,
        "rms_norm_eps": 1e-5,
    }
    outer = {"vision_config": vision, "image_start_token_id": 3, "image_end_token_id": 3}
    text = _text_config(4096, 64, 64, 0, layers, 154880, **config)
    model = _model("Glm5NextForConditionalGeneration", text, stack, prefix=NESTED, outer=outer)
    head = [*_mtp_input(4096), *norms, *under("self_attn.", latent), *sparse, *vectors(4096, "shared_head.norm")]
    model["modules"] += under(f"{NESTED}layers.{layers}.", head, layer=layers)
    images = _PIXELS | {
        "image_processor_type": "Glm5NextImageProcessor",
        "min_image_tokens": 16,
        "max_image_tokens": 8000,
    }
    return model | {"files": {"processor_config.json": {"image_processor": images}}}


def _compressor(head_dim, ratio):
    width = 2 * head_dim if ratio == 4 else head_dim
    modules = [matrix("wkv", width, 4096, "k"), matrix("wgate", width, 4096, "k"), *vectors(head_dim, "norm")]
    return under("compressor.", [*modules, bare("ape", ratio, width, dtype="F32")])


def deepseek_v4(layers=43):
    """DeepSeek-V4-Flash: a short window beside a cache that is compressed by 4, with an indexer, or by 128.

    Its MTP head is of the DSpark kind, with one layer.
    """

    def feed_forward(prefix=""):
        return [each | {"name": prefix + name} for name, each in zip(("w1", "w3", "w2"), mlp(4096, 2048), strict=True)]

    ratios, stack = [0, 0, *repeated([4, 128], layers - 2)], []
    for index, ratio in enumerate(ratios):
        mixer = [matrix("wq_a", 1024, 4096, "q"), *vectors(1024, "q_norm"), matrix("wq_b", 32768, 1024, "q")]
        mixer += [matrix("wkv", 512, 4096, "k"), *vectors(512, "kv_norm"), bare("attn_sink", 64, dtype="F32")]
        mixer += [
            *(matrix(f"wo_a.slice.{group}", 1024, 4096, "o") for group in range(8)),
            matrix("wo_b", 4096, 8192, "o"),
        ]
        if ratio:
            mixer += _compressor(512, ratio)
        if ratio == 4:
            indexer = [matrix("wq_b", 8192, 1024, "q"), matrix("weights_proj", 64, 4096), *_compressor(128, ratio)]
            mixer += under("indexer.", indexer)
        routing = bare("gate.tid2eid", 129280, 6, dtype="I64") if index < 3 else bare("gate.bias", 256, dtype="F32")
        sparse = [matrix("gate", 256, 4096), routing, experts("experts", 256, feed_forward())]
        norms = [*vectors(4096, "attn_norm", "ffn_norm"), *_hyper_connection("attn"), *_hyper_connection("ffn")]
        stack.append(norms + under("attn.", mixer) + under("ffn.", sparse + feed_forward("shared_experts.")))
    config = {
        "compress_ratios": ratios,
        "q_lora_rank": 1024,
        "qk_rope_head_dim": 64,
        "o_groups": 8,
        "o_lora_rank": 1024,
    }
    config |= {"sliding_window": 128, "index_n_heads": 64, "index_head_dim": 128, "index_topk": 512, "hc_mult": 4}
    config |= {"moe_intermediate_size": 2048, "n_routed_experts": 256, "num_experts_per_tok": 6, "num_hash_layers": 3}
    text = _text_config(4096, 64, 1, 512, layers, 129280, tie_word_embeddings=False, **config)
    model = _model("DeepseekV4ForCausalLM", text, stack, prefix="", names=("embed", "norm", "head"))
    final_mixer = _hyper_connection("head", rows=4, scales=1)
    head = [each for each in stack[0] if "tid2eid" not in each["name"]] + [bare("ffn.gate.bias", 256, dtype="F32")]
    head += [matrix("main_proj", 4096, 3 * 4096, "o"), *vectors(4096, "main_norm", "norm"), *final_mixer]
    head += [matrix(f"markov_head.markov_w{step}", 129280, 256) for step in (1, 2)]
    head.append(matrix("confidence_head.proj", 1, 4096 + 256))
    model["modules"] += final_mixer + under("mtp.0.", head, layer=layers)
    model["config"] |= {"compress_ratios": [*ratios, 0], "dspark_block_size": 5, "dspark_markov_rank": 256}
    model["config"] |= {"dspark_target_layer_ids": list(range(layers - 3, layers)), "dspark_noise_token_id": 0}
    return model
