"""A fixed sample of what benchmarks/accuracy.py measures."""

import pytest

from tests.rig.random_cases import a_miss_fails, draw_case, run_tightly

pytestmark = pytest.mark.rig
SEEDS = {
    "ExLlamaV3 on six cards": 105,
    "AutoGPTQ": 108,
    "the load's idle segments are returned in mid-pass": 40071,
    "Marlin packs large zero points anew": 60029,
    "ExLlama's last rotary temporaries outlive empty_cache": 60030,
    "Gemma 2 makes two masks within its window": 60117,
    "softmax in FP16, and cuBLAS after Marlin": 100047,
}


@pytest.mark.parametrize("seed", SEEDS.values(), ids=SEEDS)
def test_the_plan_runs_and_a_miss_does_not(seed, tmp_path):
    case, plan = draw_case(seed, tmp_path)
    assert run_tightly(case, plan)[0]
    assert a_miss_fails(case, plan, seed)
