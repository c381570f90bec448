"""Cases that once failed, run as benchmarks/accuracy.py runs its random ones."""

import pytest

import autosplit
from support.rig.random_cases import Case, a_miss_fails, fullest_that_fits, run_tightly
from tests.real_loaders.cases import sample
from tests.real_loaders.regressions import REGRESSIONS

pytestmark = pytest.mark.rig
MISSES_IN_CI = (8, 9, 15)


@pytest.mark.parametrize("regression", REGRESSIONS, ids=str)
def test_the_plan_runs(regression, tmp_path):
    case, plan = regression.planned(tmp_path)
    if regression.lands_elsewhere:
        assert fullest_that_fits(case, plan).run(plan)[0]
    else:
        assert run_tightly(case, plan)[0]


@pytest.mark.parametrize("regression", sample(REGRESSIONS, *MISSES_IN_CI), ids=str)
def test_a_miss_does_not(regression, tmp_path):
    if regression.squeezed is None:
        pytest.skip("no miss is tried for this case")
    assert a_miss_fails(*regression.planned(tmp_path), regression.squeezed)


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
def test_an_unquantized_model_runs_in_exllamav2_with_most_of_its_chunks_left_untraced(
    name, cards, chunk, context, folder
):
    options = {"loader": "exllamav2", "flash_attn": False, "chunk": chunk, "strategy": "spread"}
    case = Case(name, folder(f"{name} fp16"), options, [24576] * cards, [0] * cards)
    assert run_tightly(case, autosplit.plan(case.model, context=context, **case.machine()))[0]
