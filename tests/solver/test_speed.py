"""The estimate of the speed: against published runs, and from a model's real tensors."""

import statistics

import pytest

import autosplit
from autosplit.cli.speed_words import speed_range
from autosplit.loaders import LOADERS
from autosplit.solver.speed import fastest_first
from benchmarks import generation
from support.checkpoints.gguf_files import snapshot_of


@pytest.fixture
def gguf(tmp_path):
    return lambda name, **changes: snapshot_of(name, tmp_path / f"{name}.json", **changes)


@pytest.mark.parametrize("loader", ["llama.cpp", "exllamav2"])
def test_the_constants_are_those_of_the_fit(loader):
    for ours, fitted in zip(LOADERS[loader].speed, generation.fit(generation.runs_of(loader)), strict=True):
        assert ours == (fitted and pytest.approx(fitted, rel=0.015))


def test_contributors_that_the_fit_has_not_seen():
    scored = generation.held_out(generation.runs_of("llama.cpp"))
    assert statistics.median(generation.errors(scored)) <= 0.15
    assert statistics.mean(generation.ordered_pairs(scored, ("contributor", "card", "cards"))) >= 0.9


@pytest.mark.parametrize(
    ("name", "options", "published"),
    [  # rows of benchmarks/data/generation.csv, whose bytes come from shapes and not from these tensors
        ("llama-3-8b", {"gpus": "3090"}, 115.4),
        ("llama-3-70b", {"gpus": "2x4090"}, 19.2),
        ("qwen3.5-27b", {"gpus": "3090ti"}, 42.0),
        ("gpt-oss-20b", {"gpus": "3090"}, 180.4),
        ("qwen3.5-35b-a3b", {"gpus": "4070", "cpu_moe": 24, "ram_bandwidth": 51.2}, 51.3),
    ],
)
def test_a_plan_is_near_a_published_run(name, options, published, gguf):
    assert autosplit.plan(gguf(name), context=2048, **options).tokens_per_second == pytest.approx(published, rel=0.25)


def test_a_full_context_is_near_a_published_run(gguf):
    plan = autosplit.plan(gguf("llama-3-8b", quant="Q4_0"), gpus="5080", context=32768)
    assert (plan.tokens_per_second, plan.tokens_per_second_full) == pytest.approx((148.4, 79.5), rel=0.2)


def test_exllamav2_is_near_its_published_run(snapshot):
    plan = autosplit.plan(snapshot("llama-33b gptq"), gpus="4090", context=1024)
    assert (plan.tokens_per_second, plan.tokens_per_second_full) == (pytest.approx(48, rel=0.15), None)


def test_each_card_reads_at_its_own_bandwidth(gguf):
    model, options = gguf("llama-3-8b"), {"gpus": "3090,3060", "context": 2048}
    fast, mixed, slow = (autosplit.check(model, each, **options).tokens_per_second for each in ("1,0", "1,1", "0,1"))
    assert fast > 1.3 * mixed > 1.69 * slow


def test_an_override_moves_what_is_read(gguf):
    model, options = gguf("qwen3-30b-a3b"), {"gpus": "3090", "context": 2048}
    by_pattern = autosplit.plan(model, override_tensor="exps=CPU", **options).tokens_per_second
    assert by_pattern == autosplit.plan(model, cpu_moe="all", **options).tokens_per_second
    assert by_pattern < autosplit.plan(model, **options).tokens_per_second / 2


@pytest.mark.parametrize(
    "options",
    [
        {"gpus": "24GB"},
        {"gpus": "P40"},
        {"gpus": "7900 XTX"},
        {"gpus": "3090", "batch": 2},
        {"gpus": "3090", "mtp": True},
        {"gpus": "2x3090", "tensor_parallel": True},
        {"gpus": "3060", "rpc": "127.0.0.1:50052=3090"},
        {"gpus": "3060", "gpu_layers": 20, "ram": "2GB"},
    ],
    ids=str,
)
def test_without_published_runs_there_is_no_estimate(options, gguf):
    plan = autosplit.plan(gguf("qwen3.5-27b-mtp"), context=4096, **options)
    assert (plan.tokens_per_second, plan.tokens_per_second_full) == (None, None)


@pytest.mark.parametrize("recipe", ["llama-3.1-8b exl3", "llama-3.1-8b fp16", "mixtral-11bx2 exl2"])
def test_nor_for_these_loaders_and_models(recipe, snapshot, cli):
    assert "tokens/s" not in cli("plan", snapshot(recipe), "--gpus", "3090", "--context", "2k").out


@pytest.mark.parametrize(
    ("speeds", "order"),
    [([10, 11, 50], [2, 0, 1]), ([10, None, 50], [2, 1, 0]), ([50, 55, 10], [0, 1, 2]), ([None], [0]), ([], [])],
)
def test_only_a_clearly_faster_choice_moves_up(speeds, order):
    assert fastest_first(speeds) == order


@pytest.mark.slow
def test_remedies_have_the_speed_of_their_plans_and_the_slow_ones_come_last(gguf):
    model, options = gguf("qwen3-30b-a3b"), {"gpus": "2x3060", "context": "128k", "chunk": 2048}
    with pytest.raises(autosplit.DoesNotFit) as miss:
        autosplit.plan(model, **options)
    rated = [each for each in miss.value.remedies if each.tokens_per_second]
    speeds = [autosplit.plan(model, **options | each.options).tokens_per_second for each in rated]
    assert speeds == [each.tokens_per_second for each in rated]
    assert "gpu_layers" in rated[-1].options and speeds[:-1] == sorted(speeds[:-1], reverse=True)


def test_a_cache_that_frees_the_slow_card_is_the_first_remedy(gguf):
    with pytest.raises(autosplit.DoesNotFit) as miss:
        autosplit.plan(gguf("llama-3-8b"), gpus="3080,3050 6GB", context="88k", chunk=256)
    assert [each.options for each in miss.value.remedies[:2]] == [{"cache": "q4_0"}, {"cache": "q8_0"}]


@pytest.mark.parametrize(
    ("speed", "uses_ram", "text"),
    [(0.3, True, "0-0.5"), (2.2, True, "1.5-3"), (17.3, False, "14-21"), (41, False, "35-50"), (187, False, "150-220")],
)
def test_ranges_are_rounded(speed, uses_ram, text):
    assert speed_range(speed, uses_ram=uses_ram) == text


@pytest.mark.parametrize("value", ["3200", "fast", "0", "DDR5"])
def test_a_bandwidth_that_is_none(value, gguf):
    with pytest.raises(autosplit.AutosplitError, match="takes GB/s"):
        autosplit.plan(gguf("llama-3-8b"), gpus="3090", ram_bandwidth=value)
