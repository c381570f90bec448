"""ExLlamaV3 finds its own boundaries by trial. Ours is to know the context beforehand."""

from dataclasses import replace

import pytest

import autosplit
from support.rig.harness import blocks_placed, no_room
from tests.real_loaders.cases import Case, sample

pytestmark = pytest.mark.rig


def case(recipe, cards, rig=None, **options):
    return Case(recipe, cards, options, "exllamav3", rig or {})


USUAL = [
    case("gemma-2-27b exl3 --bits 4", [24576]),
    case("llama-3.3-70b exl3 --bits 4", [24576, 24576]),
    case("qwen3-32b exl3 --bits 4.25", [12288, 8192, 4096], cache="q8_q4"),
    case("mistral-large-123b exl3 --bits 3", [24576, 8192, 12288, 11264], cache="q3", chunk=1024),
    case("mixtral-11bx2 exl3 --bits 3", [12288]),
    case("mixtral-8x7b exl3 --bits 3", [16384, 8192]),
    case("mixtral-11bx2 exl3 --bits 2.29 --seed 52", [3482, 4472, 4639, 3831]),
    case("many_experts exl3 --bits 4", [3072, 2816, 3584]),
    case("ring exl3", [3072, 3072]),
    case("latent exl3", [3072, 2816]),
    case("recurrent exl3 --bits 4.29 --seed 73", [4096]),
    case("recurrent_experts exl3", [3840, 3840], cache="q4"),
    case("deci exl3", [2048, 2560]),
    case("cohere exl3", [2048, 2560]),
    case("phi3 exl3", [2048, 2560]),
    case("gemma3 exl3", [2048, 2560]),
    case("gemma4 exl3", [2560, 2816]),
]
OTHERS = [
    case("llama-3.1-8b exl3", [4096, 4096], {"release": "0.0.30"}, cache="q4"),
    case("llama-3.1-8b exl3", [4096, 4096], {"release": "1.4.1"}, cache="q4"),
    case("llama-3.1-8b exl3", [4096, 6144], {"release": "0.0.30"}),
    case("mixtral-11bx2 exl3 --bits 3", [6144, 6144], {"release": "0.0.30"}),
    case("many_experts exl3 --bits 4", [4096, 5120], {"release": "1.4.1"}),
    case("ring exl3", [3072, 3072], {"release": "1.4.1"}),
    case("llama-3.1-8b fp16", [12288, 8192]),
    case("mixtral-8x7b@4 fp16", [12288, 12288]),
    case("latent exl3", [2816, 2816], cache="q4", chunk=1024),
    case("recurrent exl3", [2560, 2816], {"cache_tokens": 16384}, batch=4, cache_tokens=16384),
]


@pytest.mark.parametrize("case", [*sample(USUAL, 1, 2, 6, 8, 9, 10, 12), *sample(OTHERS, 0, 1)], ids=str)
def test_the_longest_plan_runs_with_no_room_to_spare(case, folder):
    model = folder(case.recipe)
    plan = case.longest(model, **case.machine())
    report = case.run(plan, model, other_mib=no_room(plan))
    assert (report["status"], report["message"]) == ("ok", None)
    assert blocks_placed(report) in plan._origin.recipe.placements


@pytest.mark.parametrize("case", sample(USUAL, 0, 2, 6), ids=str)
def test_the_loaders_own_autosplit_does_not_reach_further(case, folder):
    model = folder(case.recipe)
    plan = case.longest(model, **case.machine())
    assert case.run(replace(plan, split="auto", context=plan.context + 256), model)["status"] in ("oom", "refused")


@pytest.mark.parametrize("case", sample([USUAL[1], USUAL[5]], 0), ids=str)
def test_the_default_overhead_holds_wherever_the_boundary_falls(case, folder):
    """A cheap context leaves the trial more room than the plan knew of, and a costly one less."""
    model = folder(case.recipe)
    plan = case.longest(model, **case.machine(exact=False))
    for rig in ({"context_mib": 150}, {"context_mib": 500, "driver_mib": 490}):
        report = case.run(plan, model, **rig)
        assert report["status"] == "ok" and blocks_placed(report) in plan._origin.recipe.placements


def test_check_knows_what_the_loader_accepts(folder):
    each, model = case("llama-3.1-8b exl3", [4096, 6144]), folder("llama-3.1-8b exl3")
    for split, context, status in (("4,6", 16384, "ok"), ("4,6", 32768, "refused"), ("2,3", 16384, "refused")):
        verdict = autosplit.check(model, split, context=context, **each.machine())
        assert verdict.fits == (status == "ok")
        assert each.run(verdict, model)["status"] == status


@pytest.mark.parametrize("split", ["2.2,24", "2.57,24"], ids=["it leaves four slabs", "its load is undone"])
def test_check_counts_what_a_rejected_layer_leaves(split, folder):
    each, model = case("many_experts exl3 --bits 7", [24576, 24576]), folder("many_experts exl3 --bits 7")
    verdict = autosplit.check(model, split, context=8192, **each.machine())
    report = each.run(verdict, model, other_mib=no_room(verdict))
    assert verdict.fits and report["status"] == "ok"


def test_a_number_does_not_count_what_touching_the_card_reserved(folder):
    """The head takes a little more than the 253 MiB of its card's number, and is accepted."""
    each = case("qwen3_draft exl3 --bits 3.48 --seed 23", [1254, 1105, 1490, 1330, 1155, 1857])
    model = folder(each.recipe)
    verdict = autosplit.check(model, "0.364,0,0.306,0.247,0.25,2", context=2048, **each.machine())
    placed = blocks_placed(each.run(verdict, model))
    assert placed[-1] == 3 and verdict._origin.recipe.foresees(placed)
    assert not verdict._origin.recipe.foresees([0] * len(placed))


@pytest.mark.thorough
def test_without_expandable_segments_as_on_windows(folder, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:False")
    each = USUAL[2]
    model = folder(each.recipe)
    plan = each.longest(model, **each.machine())
    report = each.run(plan, model, other_mib=no_room(plan))
    assert (report["status"], report["expandable"]) == ("ok", False)
