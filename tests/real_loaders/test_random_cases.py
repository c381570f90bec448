"""A fixed sample of what benchmarks/accuracy.py measures."""

import pytest

import autosplit
from tests.real_loaders.cases import sample
from tests.rig.harness import MIB
from tests.rig.random_cases import Case, a_miss_fails, draw_case, run_tightly

pytestmark = pytest.mark.rig
SEEDS = {
    "ExLlamaV3 on six cards": 105,
    "AutoGPTQ": 108,
    "the load's idle segments are returned in mid-pass": 40071,
    "Marlin packs large zero points anew": 60029,
    "ExLlama's last rotary temporaries outlive empty_cache": 60030,
    "Gemma 2 makes two masks within its window": 60117,
    "the final norm stays off a card that has only the head": 60137,
    "softmax in FP16, and cuBLAS after Marlin": 100047,
    "Gemma 2 without flash-attn, in 50 chunks": 100114,
    "a prompt skips the last MLP": 120041,
    "AutoGPTQ's state returns to the first card after every layer": 130018,
    "ExLlama's fourth layer packs worst": 140130,
    "each of ExLlama's small rotary tables pins a segment": 260040,
    "a rejected layer leaves its slab behind": 260055,
    "on one card, small tensors load in the file's order too": 270149,
    "a trial that may stop in three places": 100135,
}
MISSES_IN_CI = [list(SEEDS.values()).index(seed) for seed in (100114, 120041, 100135)]


@pytest.mark.parametrize("seed", SEEDS.values(), ids=SEEDS)
def test_the_plan_runs(seed, tmp_path):
    assert run_tightly(*draw_case(seed, tmp_path))[0]


@pytest.mark.parametrize("seed", sample(SEEDS.values(), *MISSES_IN_CI), ids=SEEDS)
def test_a_miss_does_not(seed, tmp_path):
    assert a_miss_fails(*draw_case(seed, tmp_path), seed)


UNQUANTIZED = [
    ("mistral-7b@16", 2, 512, 5000),
    ("llama-3.3-70b@10", 2, 2048, 16000),
    ("qwen2.5-72b@12", 3, 2048, 21000),
    ("qwen3-32b@16", 2, 2048, 14500),
    ("mistral-large-123b@8", 2, 2048, 13000),
    ("gemma-2-27b@12", 2, 2048, 15000),
    ("mixtral-11bx2@10", 2, 1024, 9000),
]


@pytest.mark.parametrize(("name", "cards", "chunk", "context"), sample(UNQUANTIZED, 0))
def test_check_follows_every_chunk_where_a_plan_keeps_spare_room(name, cards, chunk, context, folder):
    options = {"loader": "exllamav2", "flash_attn": False, "chunk": chunk, "strategy": "spread"}
    case = Case(name, folder(f"{name} fp16"), options, [24576] * cards, [0] * cards)
    plan = autosplit.plan(case.model, context=context, **case.machine())

    def judged(case):
        return autosplit.check(case.model, plan.split, context=context, **case.machine())

    full = case.with_more_used([23000] * cards)
    tight = full.with_more_used([gpu.headroom_bytes // MIB for gpu in judged(full).gpus])
    verdict = judged(tight)
    assert verdict.fits and sum(g.peak_bytes for g in verdict.gpus) < sum(g.peak_bytes for g in plan.gpus)
    assert tight.run(verdict)[0]
    assert a_miss_fails(tight, verdict, 0)
