"""Qwen3.5 and Gemma 4 in the loaders that take a device map: what the map names, and what is refused."""

import pytest

import autosplit
from autosplit.profiler.sources.snapshot import write_snapshot
from support.checkpoints import headers_of, write_snapshot_of

CARDS = {"gpus": "2x3090", "platform": "linux", "context": 2048}
NESTED = ["model.language_model.embed_tokens", "model.language_model.rotary_emb", "model.language_model.norm"]
FLAT = ["model.embed_tokens", "model.rotary_emb", "model.norm"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "options", "names", "auto_class"),
    [
        ("qwen3.5-27b@4 fp16", {}, FLAT, "AutoModelForCausalLM"),
        ("qwen3.5-27b@4 fp16", {"vision": True}, [*NESTED, "model.visual"], "AutoModelForImageTextToText"),
        ("qwen3.5-35b-a3b+text@4 fp16", {}, FLAT, "AutoModelForCausalLM"),
        ("qwen3.5-27b@4 gptq", {"loader": "gptqmodel"}, [*NESTED, "model.visual"], "GPTQModel"),
        ("gemma-4-31b+text@6 fp16", {}, FLAT, "AutoModelForCausalLM"),
        ("gemma-4-31b@6 fp16", {}, [*NESTED, "model.vision_tower", "model.embed_vision"], "ImageTextToText"),
        ("gemma-4-12b@6 fp16", {}, [*NESTED, "model.embed_vision", "model.embed_audio"], "ImageTextToText"),
    ],
)
def test_the_map_has_the_names_of_the_class_that_is_loaded(recipe, options, names, auto_class, folder, cli):
    plan = autosplit.plan(folder(recipe), **CARDS | options)
    assert {name for name in plan.device_map if ".layers." not in name} == {*names, "lm_head"}
    flags = ["--vision"] if "vision" in options else ["--loader", plan.loader]
    assert auto_class in cli("plan", folder(recipe), "--gpus", "2x3090", "--print", "python", *flags).out


def test_recurrent_layers_cache_nothing_for_each_token(snapshot):
    plan = autosplit.plan(snapshot("qwen3.5-27b@8 fp16"), **CARDS)
    assert plan.cache_bytes_per_token == 2 * 4096  # two layers of attention, of 4 KiB each
    assert sum(gpu.cache_bytes for gpu in plan.gpus) > 2048 * 2 * 4096 + 6 * 3 * 2**20  # and six states of 3 MiB
    assert any("without flash-linear-attention" in assumption for assumption in plan.assumptions)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "reason"),
    [
        ("qwen3.5-27b@4 gptq", r"take model\.layers\.0\.linear_attn\.in_proj_[ab] for quantized"),
        ("gemma-4-31b+mlp@2 gptq", r"take model\.language_model\.layers\.0\.self_attn\.\w+ for quantized"),
        ("qwen3.5-35b-a3b+apart@4 gptq", "leave the experts unquantized"),
    ],
)
def test_what_transformers_misreads_is_sent_to_a_loader_that_plans_it(recipe, reason, snapshot):
    with pytest.raises(autosplit.AutosplitError, match=rf"{reason}.* Use --loader gptqmodel or vllm\.$"):
        autosplit.plan(snapshot(recipe), loader="transformers", **CARDS)
    assert autosplit.plan(snapshot(recipe), loader="gptqmodel", **CARDS).fits


@pytest.mark.slow
@pytest.mark.parametrize(
    ("patterns", "is_read"),
    [
        (None, False),
        (["vision_tower"], False),  # a pattern has to match from the start of a name
        (["model.vision_tower"], True),
        ([".*vision_tower"], True),
        (["model\\.(vision|audio)_tower"], True),
        ("model.vision_tower", False),
        ([7, "(a+)+$"], True),
    ],
)
def test_awq_in_transformers_needs_the_tower_among_its_exceptions(patterns, is_read, tmp_path):
    headers = headers_of("gemma-4-31b@2 awq")
    headers.config["quantization_config"]["modules_to_not_convert"] = patterns
    write_snapshot(headers, tmp_path / "model.json")
    if is_read:
        assert autosplit.plan(tmp_path / "model.json", loader="transformers", **CARDS).fits
    else:
        with pytest.raises(autosplit.AutosplitError, match=r"take model\.vision_tower\..* for quantized"):
            autosplit.plan(tmp_path / "model.json", loader="transformers", **CARDS)


@pytest.mark.parametrize("loader", ["transformers", "gptqmodel"])
def test_only_vllm_is_offered_for_gemmas_quantized_experts(loader, snapshot):
    model = snapshot("gemma-4-26b-a4b+apart@2 awq --group-size 64")
    with pytest.raises(autosplit.AutosplitError, match=r"Use --loader vllm\.$"):
        autosplit.plan(model, loader=loader, **CARDS)
    assert autosplit.plan(model, **CARDS).loader == "vllm"


@pytest.mark.parametrize(
    ("recipe", "config", "options", "reason"),
    [
        ("recurrent_experts fp16", {}, {}, "Qwen3NextForCausalLM uses linear attention"),
        ("gemma-4-31b+text@2 fp16", {"hidden_size_per_layer_input": 256}, {}, "small Gemma 4 models"),
        ("gemma4 fp16", {}, {}, "files do not hold its weights"),
        ("gemma-4-31b@2 fp16", {}, {"assume": "transformers=5.4"}, "does not know the model type gemma4"),
        ("qwen3.5-27b@4 fp16", {}, {"assume": "transformers=4.57"}, "does not know the model type qwen3_5"),
        ("gemma-4-31b@2 fp16", {}, {"flash_attn": True}, "Leave --flash-attn out"),
        ("qwen3.5-35b-a3b@4 gptq", {}, {"loader": "gptqmodel"}, "experts only if they are quantized"),
    ],
)
def test_refusals_name_their_cause(recipe, config, options, reason, tmp_path):
    model = write_snapshot_of(recipe, tmp_path / "model.json", **config)
    with pytest.raises(autosplit.AutosplitError, match=reason):
        autosplit.plan(model, **CARDS | {"loader": "transformers"} | options)
