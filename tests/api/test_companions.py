"""Draft models, vision towers, and what is not planned."""

import pytest

import autosplit

LINUX = {"platform": "linux", "flash_attn": True}


@pytest.mark.parametrize("form", ["exl2", "exl3"])
@pytest.mark.parametrize(("gpus", "fast"), [("3090,3060", 0), ("3060,3090", 1), ("P40,4080", 1)])
def test_the_main_model_keeps_the_faster_card(form, gpus, fast, snapshot):
    draft = snapshot(f"qwen3_draft {form}")
    plan = autosplit.plan(snapshot(f"llama-3.1-8b {form}"), draft=draft, gpus=gpus, context=4096, **LINUX)
    assert [plan.gpus[fast].contents, plan.gpus[1 - fast].contents] == ["0-31, head", "draft"]
    assert [float(number) > 0 for number in plan.draft_split.split(",")] == [fast == 1, fast == 0]
    assert plan.draft.split == plan.to_dict()["draft_split"] and plan.draft.load_kwargs != plan.load_kwargs
    assert any("vocabulary" in warning for warning in plan.warnings)


def test_a_draft_costs_context_and_a_profile_keeps_it(snapshot, cli):
    model, draft = snapshot("llama-3.1-8b exl3"), snapshot("qwen3_draft exl3")
    words = ["--gpus", "8GB", "--platform", "linux", "--json"]
    alone, both = cli("plan", model, *words).json, cli("plan", model, "--draft", draft, "--save", "both", *words).json
    assert both["context"] < alone["context"] and both["cache_bytes_per_token"] == (32 + 28) * 4096
    again = cli("plan", "--profile", "both", *words).json
    assert (again["draft_split"], again["warnings"]) == (both["draft_split"], both["warnings"])
    miss = cli("plan", model, "--draft", draft, "--context", alone["context"], *words).json
    assert not miss["fits"] and miss["draft_split"] is None
    for remedy in filter(lambda remedy: remedy["flags"], miss["remedies"]):
        assert cli("plan", model, "--draft", draft, "--context", alone["context"], *words, *remedy["flags"]).status == 0


@pytest.mark.parametrize(("form", "always_loaded"), [("exl2", False), ("exl3", False), ("fp16", True)])
def test_a_vision_tower_goes_on_the_first_card(form, always_loaded, snapshot):
    options = {"gpus": "2x3090", "context": 1024, "strategy": "spread", **LINUX}
    without, seeing = (autosplit.plan(snapshot(f"gemma3 {form}"), vision=each, **options) for each in (False, True))
    added = sum(gpu.weights_bytes for gpu in seeing.gpus) - sum(gpu.weights_bytes for gpu in without.gpus)
    assert added == 0 if always_loaded else added >= 839_632_608
    assert ["vision" in gpu.contents for gpu in seeing.gpus] == [True, False]
    assert any("896 x 896" in text for text in seeing.assumptions)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--vision"], "no vision tower"),
        (["--tensor-parallel"], "ratios"),
        (["--enable_tp"], "ratios"),
        (["--draft", "tiny exl3"], "--draft: ExLlamaV2 cannot load"),
        (["--draft", "tiny gptq", "--loader", "autogptq"], "does not plan --draft for it. Use --loader exllamav2."),
        (["--chunk", "512", "--loader", "autogptq"], "in one pass"),
        (["--print", "flags", "--loader", "gptqmodel"], "only a device map"),
    ],
)
def test_what_is_not_planned_is_said(words, message, snapshot, cli):
    words = [snapshot(word) if word.startswith("tiny") else word for word in words]
    result = cli("plan", snapshot("tiny gptq"), "--gpus", "3090", *words)
    assert result.status == 2 and message in " ".join(result.err.split()) and not result.out
