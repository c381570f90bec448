"""Draft models, vision towers, and what is not planned."""

import json

import pytest

import autosplit

LINUX = {"platform": "linux", "flash_attn": True}


@pytest.mark.slow
@pytest.mark.parametrize("form", ["exl2", "exl3"])
@pytest.mark.parametrize(("gpus", "fast"), [("3090,3060", 0), ("3060,3090", 1), ("2080 Ti,4080", 1)])
def test_the_main_model_keeps_the_faster_card(form, gpus, fast, snapshot):
    draft = snapshot(f"qwen3_draft {form}")
    plan = autosplit.plan(snapshot(f"llama-3.1-8b {form}"), draft=draft, gpus=gpus, context=4096, **LINUX)
    assert [plan.gpus[fast].contents, plan.gpus[1 - fast].contents] == ["0-31, head", "draft"]
    assert [float(number) > 0 for number in plan.draft_split.split(",")] == [fast == 1, fast == 0]
    assert plan.draft.split == plan.to_dict()["draft_split"] and plan.draft.load_kwargs != plan.load_kwargs
    assert any("vocabulary" in warning for warning in plan.warnings)


@pytest.mark.slow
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


def test_a_profile_replays_the_drafts_split_as_it_was_saved(snapshot):
    model, draft = snapshot("llama-3.1-8b exl2"), snapshot("qwen3_draft exl2")
    plan = autosplit.plan(model, draft=draft, gpus="3090,3060", context=4096, **LINUX)
    file = autosplit.save_profile("both", plan)
    file.write_text(json.dumps(json.loads(file.read_text()) | {"draft_split": "24,0"}))
    for again in (autosplit.check(profile="both"), autosplit.plan(profile="both")):
        assert (again.draft_split, again.gpus[1].contents) == ("24,0", "") != (plan.draft_split, plan.gpus[1].contents)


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
        (["--tensor-parallel"], "needs two or more cards. Leave --tensor-parallel out"),
        (["--enable_tp", "--gpus", "2x3090", "--loader", "exllamav2"], "tensor parallelism for ExLlamaV2"),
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


@pytest.mark.slow
@pytest.mark.parametrize("family", ["recurrent", "ring"])
def test_with_a_draft_a_stateful_cache_can_take_guesses_back(family, snapshot):
    model, options = snapshot(f"{family} exl3"), {"gpus": "3090", "context": 2048, **LINUX}
    alone, both = (autosplit.plan(model, draft=draft, **options) for draft in (None, snapshot("qwen3_draft exl3")))
    assert "max_history" not in alone.cache_kwargs and both.cache_kwargs["max_history"] == 4
    assert "max_history=4" in both.to_python() and "max_history" not in both.draft.cache_kwargs


def test_what_a_host_would_do_differently_is_warned_of(snapshot):
    options = {"gpus": "2x3090", "context": "64k", **LINUX}
    seeing = autosplit.plan(snapshot("gemma3 exl3"), **options)
    drafted = autosplit.plan(snapshot("llama-3.1-8b exl3"), draft=snapshot("qwen3_draft exl3"), **options)
    assert "add --vision" in " ".join(seeing.warnings) and "cuda_malloc_async" in " ".join(seeing.assumptions)
    assert "draft was made for 40,960" in " ".join(drafted.warnings) and "own split" in " ".join(drafted.warnings)


def test_exllamav3s_own_switch_for_the_allocator_counts(snapshot, monkeypatch):
    def longest():
        return autosplit.plan(snapshot("llama-3.1-8b exl3"), gpus="8GB", **LINUX).context

    usual = longest()
    monkeypatch.setenv("EXL3_EXPANDABLE_SEGMENTS", "0")
    assert longest() < usual


@pytest.mark.slow
def test_a_profile_does_not_freeze_what_was_left_out(snapshot, cli):
    words = ["--gpus", "3060,4090", "--platform", "linux", "--json"]
    cli("plan", snapshot("tiny fp16"), "--loader", "exllamav2", "--context", 1024, "--save", "p", *words)
    assert cli("plan", "--profile", "p", "--loader", "transformers", *words).status == 0
    assert cli("plan", "--profile", "p", "--draft", snapshot("tiny fp16"), *words).json["strategy"] == "speed"


def test_numbers_that_would_be_rebalanced_into_a_miss_are_not_printed(snapshot, cli):
    words = [
        snapshot("llama-3.1-8b@8 fp16"),
        "--gpus",
        "12GB,4GB",
        "--platform",
        "linux",
        "--context",
        1024,
        "--reserve",
        "6GB,1.4GB",
    ]
    assert cli("plan", *words, "--save", "map").status == 0
    bare = cli("plan", *words, "--print", "split")
    assert (bare.status, bare.out) == (1, "") and "Use the device map" in bare.err
    saved = cli("check", "--profile", "map", *words[1:5])
    assert saved.status == 0 and "device_map =" in saved.out and "GiB fits" not in saved.out
    assert cli("check", *words, "--gpu-split", "3221225472,4294967296", "--json").json["split"] == "3,4"


def test_a_miss_beyond_what_small_chunks_can_run_has_remedies(snapshot):
    with pytest.raises(autosplit.DoesNotFit) as miss:
        autosplit.plan(snapshot("llama-3.1-8b exl2"), draft=snapshot("qwen3_draft exl2"), gpus="3090", context="128k")
    assert any("--cache" in remedy.flags for remedy in miss.value.remedies)
