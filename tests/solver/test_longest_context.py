"""The promises about the longest context. benchmarks/properties.py tries them on many more cases."""

from itertools import pairwise

import pytest

import autosplit
from autosplit.api.request import read_request
from autosplit.loaders import LOADERS
from autosplit.loaders.contract.contexts import RoundContexts
from support.costs import cost_of
from support.properties import PROPERTIES, draw_case


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("loader", LOADERS)
def test_the_promises_hold_on_random_cases(loader, seed, tmp_path):
    case = draw_case(loader, seed, tmp_path, most_layers=12)
    assert [fault for check in PROPERTIES for fault in check(case, samples=2)] == []


@pytest.mark.parametrize(
    ("recipe", "options", "contexts"),
    [
        ("llama-2-70b@8 gptq", {"loader": "exllama", "assume": "torch=2.4", "chunk": 128}, range(1800, 2400, 37)),
        ("qwen3-32b@32 exl2", {"flash_attn": True, "cache": "q4"}, range(13000, 21000, 333)),
        ("qwen3-32b@32 exl3", {"platform": "windows"}, range(25000, 29000, 200)),
        ("qwen3-32b@12 awq", {"loader": "gptqmodel"}, range(3000, 12000, 301)),
        ("gemma-2-27b@8 gptq", {"loader": "transformers"}, range(2000, 7000, 203)),
        ("mistral-7b@8 gptq", {"loader": "transformers", "platform": "windows"}, range(3500, 9000, 191)),
    ],
)
def test_a_cost_never_falls_where_a_single_replay_does(recipe, options, contexts, snapshot):
    request = read_request(snapshot(recipe), {"gpus": "3090", "platform": "linux"} | options)
    totals = [cost_of(request, context, 0, len(request.loader.blocks) - 1).total for context in contexts]
    assert totals == sorted(totals) and totals[0] < totals[-1]


def test_a_prompt_just_within_the_window_counts_for_every_longer_context(snapshot):
    """Without PyTorch's flash kernel, a prompt of 4,000 tokens needs far more than one of 8,192."""
    options = {"loader": "transformers", "gpus": "3060", "platform": "windows"}
    verdicts = [autosplit.check(snapshot("mistral-7b gptq"), "12", context=n, **options) for n in (4000, 8192)]
    assert [verdict.fits for verdict in verdicts] == [False, False]
    assert verdicts[0].max_context == verdicts[1].max_context < 4000
    assert autosplit.plan(snapshot("mistral-7b gptq"), **options).context == verdicts[0].max_context


def test_a_reserve_never_gains_context(snapshot):
    options = {"loader": "gptqmodel", "gpus": "3090", "platform": "linux"}
    longest = [
        autosplit.plan(snapshot("qwen3-32b awq"), reserve=f"{n}MB", **options).max_context for n in (0, 150, 300)
    ]
    assert longest == sorted(longest, reverse=True)


def test_a_shorter_context_gets_the_longest_ones_cache_where_its_own_is_not_safe(snapshot, cli):
    model = snapshot("qwen3-32b@13 exl3 --bits 3")
    options = {"gpus": "4680MB,6051MB", "platform": "linux", "overhead": "512MB", "assume": "exllamav3=1.4.1"}
    plan = autosplit.plan(model, context=65536, **options)
    assert (plan.context, plan.cache_tokens) == (65536, plan.memory_max_context) != (65536, 65536)
    assert str(plan.cache_tokens) in plan.flags and plan.cache_kwargs["max_num_tokens"] == plan.cache_tokens
    words = [word for name, value in options.items() for word in (f"--{name}", value)]
    assert f"--ctx-size {plan.cache_tokens}" in cli("plan", model, "--context", 65536, *words).out
    autosplit.save_profile("longer", plan)
    assert autosplit.check(profile="longer", **options).fits
    with pytest.raises(autosplit.DoesNotFit):  # bare numbers cannot say which cache they need
        autosplit.resolve_split("auto", model, context=65536, **options)


def test_a_short_context_fits_where_a_still_shorter_one_packs_far_worse(snapshot):
    options = {"gpus": "4848MB,4641MB,3914MB", "platform": "windows", "overhead": "512MB", "cache": "q8"}
    plan = autosplit.plan(snapshot("llama-13b@15 exl3 --bits 6"), context=1130, **options)
    assert plan.context == 1130 < plan.memory_max_context


@pytest.mark.parametrize("contexts", [RoundContexts(64, 256), RoundContexts(64, steps_per_doubling=16)])
def test_round_contexts_can_be_walked_in_both_directions(contexts):
    for shorter, longer in pairwise(map(contexts.nth, range(300))):
        assert contexts.below(longer) == contexts.below(shorter + 1) == shorter
        assert contexts.at_least(shorter + 1) == contexts.at_least(longer) == longer
