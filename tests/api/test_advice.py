"""Refusals, warnings and remedies name the real cause."""

import re
from dataclasses import replace

import pytest

import autosplit
from autosplit.profiler import read_model
from support.checkpoints import write_snapshot_of
from support.checkpoints.gguf_files import model_named, snapshot_of, write_gguf

LLAMA_70B = "llama-3.3-70b exl2 --bits 4.0"
LINUX = {"platform": "linux"}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


def miss(model, **options):
    with pytest.raises(autosplit.DoesNotFit) as error:
        autosplit.plan(model, **LINUX, **options)
    return error.value.plan


@pytest.mark.parametrize(
    ("recipe", "config"),
    [
        ("tiny exl3", {"architectures": ["NovelForCausalLM"], "model_type": "novel"}),
        ("ring fp16", {"architectures": ["NovelForCausalLM"], "model_type": "novel"}),
    ],
)
def test_what_we_cannot_plan_is_not_blamed_on_the_loader(recipe, config, tmp_path):
    with pytest.raises(autosplit.Unsupported, match=r"^autosplit cannot plan .* Plan a GGUF file") as error:
        autosplit.plan(write_snapshot_of(recipe, tmp_path / "m.json", **config), gpus="3090")
    assert "cannot load" not in str(error.value)


def test_deepseek_v4_is_neither_incomplete_nor_taken_for_quantized(snapshot):
    assert read_model(snapshot("deepseek_v4@4 fp16")).format == "unquantized"


@pytest.mark.parametrize(
    ("settings", "context", "words"),
    [
        ({"rope_scaling": YARN}, "128k", None),
        ({"rope_scaling": None, "rope_parameters": YARN}, "128k", None),
        ({"rope_scaling": YARN}, "160k", "scaling reaches 131,072 tokens"),
        ({"rope_scaling": {"type": "linear", "factor": 4}}, "128k", "linear RoPE scaling by 4"),
        ({"rope_scaling": None}, "128k", "needs RoPE scaling"),
    ],
)
def test_rope_scaling(settings, context, words, tmp_path):
    model = write_snapshot_of("llama-3.1-8b exl2", tmp_path / "m.json", max_position_embeddings=32768, **settings)
    plan = autosplit.plan(model, gpus="2x3090", context=context, flash_attn=True, **LINUX)
    about_rope = [warning for warning in plan.warnings if "RoPE" in warning]
    if words is None:
        assert not about_rope and plan.model_max_context == 131072
    else:
        assert words in about_rope[0]


def test_a_quant_that_outgrows_the_ram_is_not_chosen(tmp_path, cli):
    for quant in ("Q2_K", "Q8_0"):
        write_gguf(replace(model_named("glm-4.5-air"), quant=quant), tmp_path / f"air-{quant}.gguf")
    plan = cli("plan", tmp_path, "--gpus", "2x3090", "--cpu-moe", "all", "--ram", "58GB", "--json").json
    assert plan["model"] == "air-Q2_K" and [quant["fits"] for quant in plan["quants"]] == [True, False]


def test_hiding_a_card_that_only_costs_comes_first(tmp_path):
    model, options = snapshot_of("llama-3-8b", tmp_path / "m.json"), {"assume": "llama-cpp=7880"}
    alone = autosplit.plan(model, gpus="4060ti16g", **options, **LINUX)
    plan = miss(model, gpus="4060ti16g,2GB", context=alone.context, **options)
    assert plan.remedies[0].description.startswith("Hide GPU 1")


@pytest.mark.slow
def test_a_draft_that_is_too_large(snapshot):
    plan = miss(snapshot(LLAMA_70B), gpus="2x3090", draft=snapshot(LLAMA_70B))
    assert [remedy.description[:10] for remedy in plan.remedies] == ["Leave the ", "Add a card"]


def test_a_large_chunks_scratch_is_not_blamed_on_the_weights(snapshot):
    options = {"gpus": "8x80GB", "chunk": 16384, "flash_attn": False, "context": "128k"}
    plan, tight = (autosplit.check(snapshot(LLAMA_70B), [size] * 8, **options, **LINUX) for size in (20, 70))
    assert "attention scratch for a chunk of 16,384" in plan.problem and plan.remedies[0].flags[0] == "--chunk"
    assert not any("256" in remedy.flags for remedy in tight.remedies)  # such chunks end at 65,536 tokens


@pytest.mark.parametrize("size", ["11.25GB", "11.5GB", "11.75GB"])
def test_the_advised_bitrate_is_a_smaller_one(size, snapshot):
    options = {"gpus": f"24GB,{size}", "context": "2k", "flash_attn": True, "chunk": 256}
    advice = miss(snapshot(LLAMA_70B), **options).remedies[-1].description
    assert float(re.search(r"about ([\d.]+) bits", advice)[1]) < 4


def test_the_words_for_experts_in_ram_count_as_the_flag_does(tmp_path):
    remedy = miss(snapshot_of("glm-4.5-air", tmp_path / "m.json"), gpus="2x3090", context="8k").remedies[0]
    assert f"the experts of the first {remedy.flags[-1]} layers" in remedy.description
