"""A fixed sample of what benchmarks/accuracy.py measures."""

import pytest

from tests.rig.random_cases import a_miss_fails, draw_case, run_tightly

pytestmark = pytest.mark.rig


# In the last, PyTorch returns the idle segments of the load in the middle of a pass.
@pytest.mark.parametrize("seed", [100, 105, 108, 40071])
def test_the_plan_runs_and_a_miss_does_not(seed, tmp_path):
    case, plan = draw_case(seed, tmp_path)
    assert run_tightly(case, plan)[0]
    assert a_miss_fails(case, plan, seed)
