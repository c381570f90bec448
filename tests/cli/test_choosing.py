"""What the report says beyond the split, and what wrappers get."""

import pytest

import autosplit
from support.checkpoints.gguf_files import snapshot_of
from tests.manual import ROOT

MODEL = ROOT / "configs/models/qwen3.5-27b/Qwen3.5-27B-Q4_K_M.json"
CARDS = ["--gpus", "3090,3060", "--platform", "linux"]


def faster_line(result):
    return next((line for line in result.out.splitlines() if line.startswith("  Faster")), None)


def test_the_longest_context_has_its_own_split(cli):
    short = cli("plan", MODEL, *CARDS, "--context", "8k", "--json").json
    longest = cli("plan", MODEL, *CARDS, "--context", short["max_context"], "--json").json
    assert short["split"] != short["max_context_split"] == longest["split"]
    assert (
        f"with the split {longest['split']} (--context 262144)" in cli("plan", MODEL, *CARDS, "--context", "8k").words
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("more", "flags", "cards"),
    [
        ("--context 128k", "--only-gpu 0", 1),
        ("--context 180k", "--cache q8_0 --only-gpu 0", 1),
        ("--context 140k --cache bf16", "--strategy speed", 2),
    ],
)
def test_a_faster_plan_is_offered_with_its_flags(more, flags, cards, cli):
    words = ["plan", MODEL, *CARDS, *more.split()]
    usual = cli(*words, "--json").json
    assert faster_line(cli(*words)).endswith(f"tokens/s): {flags}") and usual["strategy"] == "balanced"
    faster = cli(*words, *flags.split(), "--json").json
    assert faster["tokens_per_second"] == usual["faster"]["tokens_per_second"] > 1.15 * usual["tokens_per_second"]
    assert sum(1 for gpu in faster["gpus"] if gpu["contents"]) == cards


def test_fewer_experts_in_ram_are_offered(tmp_path):
    model, options = snapshot_of("qwen3-30b-a3b", tmp_path / "m.json"), {"gpus": "4080", "context": 8192}
    plan = autosplit.plan(model, cpu_moe="all", **options)
    assert plan.faster.options == {"cpu_moe": "auto"}
    assert autosplit.plan(model, cpu_moe="auto", **options).tokens_per_second == plan.faster.tokens_per_second


def test_a_faster_plan_keeps_the_context_that_was_chosen():
    plan = autosplit.plan(MODEL, gpus="3090,3060")
    assert autosplit.plan(MODEL, gpus="3090,3060", **plan.faster.options).context == plan.context


@pytest.mark.parametrize("more", [["--context", "8k"], ["--gpus", "2x3060", "--context", "8k"]])
def test_none_is_offered_where_none_is_clearly_faster(more, cli):
    assert faster_line(cli("plan", MODEL, *CARDS, *more)) is None


def test_without_an_estimate_it_has_no_figure(cli, snapshot):
    result = cli("plan", snapshot("llama-3.1-8b exl3"), "--gpus", "3060,3080", "--context", "8k")
    assert faster_line(result) == "  Faster on GPU 1 alone: --only-gpu 1"


@pytest.mark.slow
def test_assumptions_are_folded(cli):
    words = ["plan", MODEL, "--gpus", "24GB,12GB", "--context", "8k", "--gpu-layers", "60"]
    every = cli(*words, "--json").json["assumptions"]

    def assumed(*more):
        result = cli(*words, *more)
        assert "warning: System RAM keeps" in result.err
        return [line.removeprefix("assumed: ") for line in result.err.splitlines() if line.startswith("assumed")]

    (folded,) = assumed()
    assert "empty cards" in folded and "an RTX 30 (Ampere) for GPU 0 and 1" in folded
    assert assumed("--verbose") == assumed("-v") == every and len(every) > 3
    assert assumed("--quiet") == []
    assert cli(*words, "--json", "--quiet").json["assumptions"] == every
    assert cli(*words, "--quiet", "--verbose").status == 2


@pytest.mark.parametrize(
    ("words", "kind", "said"),
    [
        (["plan", "nowhere.gguf", *CARDS], "bad_input", "does not exist"),
        (["plan", MODEL, *CARDS, "--context", "lots"], "bad_input", "--context"),
        (["plan", MODEL, "--nope"], "bad_input", "--nope"),
        (["compare"], "bad_input", "Missing argument"),
        (["check", MODEL, *CARDS], "bad_input", "Give the split"),
        (["plan", MODEL, *CARDS, "--loader", "exllamav3"], "unsupported", "--loader llama.cpp"),
        (["plan", ROOT / "configs/models/yi-34b-200k-exl2.json", *CARDS, "--mtp"], "unsupported", "--mtp"),
        (["compare", MODEL, *CARDS, "--loader", "vllm"], "unsupported", "--loader llama.cpp"),
    ],
)
def test_errors_as_json(words, kind, said, cli):
    result = cli(*words, "--json")
    assert (result.status, result.json["error"]["kind"]) == (2, kind)
    assert said in result.json["error"]["message"] and said in result.err


def test_remedies_as_keyword_arguments(snapshot):
    model, options = snapshot("qwen3-32b exl2"), {"gpus": "3090", "context": "32k", "reserve": "1GB"}
    miss = autosplit.check(model, "24", **options)
    usable = [each for each in miss.remedies if each.flags]
    assert {"cache", "context", "gpu_split"} <= {name for each in usable for name in each.options}
    assert all(autosplit.check(model, **options | each.options).fits for each in usable)
    assert [each["options"] for each in miss.to_dict()["remedies"]] == [each.options for each in miss.remedies]
