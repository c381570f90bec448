import pickle
import re

import pytest

import autosplit
from autosplit.common.units import GIB, MIB
from support.checkpoints import GUANACO

LLAMA_70B, SMALL = "llama-3.3-70b exl2 --bits 4.0", "llama-3.1-8b exl2 --bits 5"
KNOWN = {"platform": "linux", "flash_attn": True}


def layers(plan):
    return [gpu.layers for gpu in plan.gpus]


def test_guanaco(snapshot):
    model, options = snapshot(GUANACO), {"gpus": "2x3090", "loader": "exllama", "platform": "linux"}
    assert layers(autosplit.plan(model, **options)) == [41, 39]
    assert layers(folk := autosplit.check(model, "17.2,24", **options)) == [45, 35] and folk.fits
    obvious = autosplit.check(model, [24, 24], **options)
    assert not obvious.fits and obvious.problem.startswith("GPU 0 (RTX 3090) is short by")
    assert obvious.remedies[0].flags == ("--gpu-split", autosplit.plan(model, **options).split)


def test_the_context_is_the_models_own_or_else_the_longest(snapshot):
    roomy, tight = (autosplit.plan(snapshot(LLAMA_70B), gpus=gpus, **KNOWN) for gpus in ("4x3090", "2x3090"))
    assert roomy.context == roomy.max_context == 131072 < roomy.memory_max_context
    assert tight.context == tight.max_context == tight.memory_max_context < 131072
    with pytest.raises(autosplit.DoesNotFit):
        autosplit.plan(snapshot(LLAMA_70B), gpus="2x3090", context=tight.context + 512, **KNOWN)


def test_a_context_under_2048_is_offered_but_not_chosen(snapshot):
    with pytest.raises(autosplit.DoesNotFit) as miss:
        autosplit.plan(snapshot("llama-13b gptq"), gpus="9GB", loader="exllama", assume="torch=2.4", platform="linux")
    plan = pickle.loads(pickle.dumps(miss.value)).plan
    assert (plan.context, plan.split) == (2048, None) and 0 < plan.max_context < 2048
    assert f"--context {plan.max_context}" in str(miss.value)


@pytest.mark.parametrize(
    ("strategy", "gpus", "used"),
    [("balanced", "3060,3090,4090", [0, 1, 0]), ("speed", "3060,3090,4090", [0, 0, 1]), ("spread", "8GB,48GB", [1, 1])],
)
def test_strategies(strategy, gpus, used, snapshot):
    plan = autosplit.plan(snapshot(SMALL), gpus=gpus, context=4096, strategy=strategy, **KNOWN)
    assert [bool(count) for count in layers(plan)] == used
    assert [number != "0" for number in plan.split.split(",")] == used


def test_speed_fills_the_fastest_card_even_when_it_comes_last(snapshot):
    plan = autosplit.plan(snapshot(LLAMA_70B), gpus="P40,4090", context=4096, strategy="speed", **KNOWN)
    assert 0 <= plan.gpus[1].headroom_bytes < 500 * MIB < plan.gpus[0].headroom_bytes


def test_reserves(snapshot):
    options = {"gpus": "3x3090", "context": 4096, **KNOWN}
    plan = autosplit.plan(snapshot(LLAMA_70B), reserve="1GB,0,20GB", reserve_last=3, overhead=400 * MIB, **options)
    assert [gpu.reserve_bytes // GIB for gpu in plan.gpus] == [1, 3, 20]
    assert [gpu.overhead_bytes // MIB for gpu in plan.gpus] == [400, 400, 0]
    assert abs(plan.gpus[0].headroom_bytes - plan.gpus[1].headroom_bytes) < 500 * MIB


def test_unknown_flash_attn_gives_a_split_that_passes_both_checks(snapshot):
    model, options = snapshot(LLAMA_70B), {"gpus": "3090,3060,3060", "platform": "linux"}
    plan = autosplit.plan(model, **options)
    both = [autosplit.check(model, plan.split, context=plan.context, flash_attn=flash, **options) for flash in (0, 1)]
    assert both[0].fits and both[1].fits and layers(plan) == layers(both[0]) != layers(both[1])


@pytest.mark.parametrize("flash", [{"assume": "exllamav2=0.3.2,flash-attn=2.8"}, {"flash_attn": True}])
def test_flash_attn_is_not_counted_on_for_a_card_that_cannot_run_it(flash, snapshot):
    plan = autosplit.plan(snapshot(SMALL), gpus="T4", **flash)
    assert "--no_flash_attn" in plan.flags and "cannot run on the Tesla T4" in plan.warnings[0]


def test_the_installed_loader_is_chosen_and_an_unchecked_release_is_flagged(snapshot):
    plan = autosplit.plan(snapshot(GUANACO), gpus="2x3090", assume="exllama=0.0.18,exllamav2=none")
    assert plan.loader == "exllama" and any("not 0.0.18" in warning for warning in plan.warnings)


def test_check_warns_of_an_idle_card_and_knows_numbers_that_are_too_small(snapshot):
    idle = autosplit.check(snapshot(SMALL), "20,20,0", gpus="3x3090", context=4096, **KNOWN)
    assert idle.fits and [w for w in idle.warnings if "no layers" in w] == [
        "GPU 1 is listed but gets no layers: the loader fills the cards before it first."
    ]
    small = autosplit.check(snapshot(GUANACO), "15,15", gpus="2x3090", loader="exllama", platform="linux")
    assert not small.fits and "would refuse this split: the numbers are 976 MiB too small" in small.problem


@pytest.mark.slow
def test_the_advised_bitrate_is_about_the_largest_that_fits(snapshot):
    options = {"gpus": "2x3090", "context": "32k", **KNOWN}
    with pytest.raises(autosplit.DoesNotFit) as miss:
        autosplit.plan(snapshot("llama-3.3-70b exl2 --bits 6"), **options)
    bits = float(re.search(r"about ([\d.]+) bits", str(miss.value))[1])
    assert autosplit.plan(snapshot(f"llama-3.3-70b exl2 --bits {bits}"), **options).fits
    with pytest.raises(autosplit.DoesNotFit):
        autosplit.plan(snapshot(f"llama-3.3-70b exl2 --bits {bits + 0.15}"), **options)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"gpus": ["3090", "1GB", "3090"], "strategy": "spread"}, "GPU 1 has none"),
        ({"gpus": 3090, "chunk": 64, "flash_attn": False}, "limit the context to their square"),
        ({"gpus": "3090", "context": 4096, "cache_tokens": 8192}, "cache 8192 tokens"),
        ({"gpus": "48GB", "context": "200k"}, "RoPE scaling"),
    ],
)
def test_warnings(options, words, snapshot):
    assert any(words in warning for warning in autosplit.plan(snapshot(SMALL), **KNOWN | options).warnings)


def test_a_misspelt_keyword(snapshot):
    with pytest.raises(TypeError, match="Did you mean context"):
        autosplit.plan(snapshot(SMALL), contxt=4096)


@pytest.mark.parametrize("wrong", [{"flash_attn": "no"}, {"assume": ["torch=2"]}, {"strategy": 1}, {"reserve": {0: 1}}])
def test_a_keyword_of_the_wrong_type_is_named(wrong, snapshot):
    with pytest.raises(TypeError, match=next(iter(wrong))):
        autosplit.plan(snapshot("tiny gptq"), gpus="3090", **wrong)


@pytest.mark.slow
def test_a_miss_that_depends_on_what_we_do_not_know_is_not_stated_as_a_fact(snapshot):
    model, options = snapshot(LLAMA_70B), {"gpus": "2x3090", "platform": "linux"}
    plan = autosplit.plan(model, flash_attn=True, **options)
    unsure, sure = (
        autosplit.check(model, plan.split, context=plan.context, flash_attn=known, **options) for known in (None, False)
    )
    assert not unsure.fits and "may be short by" in unsure.problem and "could not be ruled out" in unsure.problem
    assert not sure.fits and "is short by" in sure.problem
