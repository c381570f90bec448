"""transformers, AutoGPTQ and GPTQModel, which are handed a device map."""

import json
import math
from dataclasses import replace

import pytest

import autosplit
from autosplit.loaders.contract.layout import Device, runs
from support.checkpoints import GUANACO
from support.costs import cost_of
from support.rig.harness import layers_placed, machine_options, no_room, run_loader
from tests.real_loaders.cases import HUGE_MIB, Case, sample

pytestmark = pytest.mark.rig
TIGHT = [
    Case("llama-3.1-8b@8 fp16", [8192], loader="transformers"),
    Case("qwen3-32b@12 fp16", [12288, 8192], loader="transformers"),
    Case("mistral-7b@12 fp16", [4096, 3072, 3584], loader="transformers"),
    Case("gemma-2-27b@6 fp16", [8192, 6144, 4096, 8192], loader="transformers"),
    Case("qwen3-30b-a3b@6 fp16", [6144, 8192, 5120], loader="transformers"),
    Case("mixtral-8x7b@6 fp16", [12288, 14336], loader="transformers"),
    Case("llama-3.3-70b@8 gptq --act-order", [6144, 8192], loader="transformers"),
    Case("qwen2.5-72b@6 awq", [6144, 7168], loader="transformers"),
    Case("llama-13b@12 gptq --act-order", [8192], loader="autogptq"),
    Case("mistral-7b@12 gptq", [6144, 4096], loader="autogptq"),
    Case("qwen2.5-72b@8 gptq", [12288, 6144, 5120, 8192], loader="autogptq"),
    Case("mixtral-8x7b@6 gptq", [5120, 4096, 4608], loader="autogptq"),
    Case("llama-3.1-8b@8 awq", [5120], loader="gptqmodel"),
    Case("qwen3-32b@12 gptq", [4096, 6144], loader="gptqmodel"),
    Case("mixtral-8x7b@6 gptq --act-order", [3072, 2560, 3584], loader="gptqmodel"),
    Case("qwen3-30b-a3b@6 gptq", [2560, 2048, 2304, 2816], loader="gptqmodel"),
]
LUCKY, UNEVEN = TIGHT[4], TIGHT[-1]
# Every other family, kernel and card that changes what is allocated.
SAFE = [
    Case("opt-6.7b@8 fp16", [3584, 3072], loader="transformers"),
    Case("dolly-v2-12b@6 fp16", [4096, 3584], loader="transformers"),
    Case("phi3 fp16", [4096, 5120], loader="transformers"),
    Case("gemma3 fp16", [5120, 4096], loader="transformers"),
    Case("cohere fp16", [4096, 5120], loader="transformers"),
    Case("starcoder2 fp16", [4096, 3584], loader="transformers"),
    Case("llama-3.1-8b@8 fp16", [4096, 5120], {"batch": 3}, "transformers"),
    Case("llama-3.1-8b@8 fp16", [15360, 15360], {"gpus": "2xT4"}, "transformers", {"capability": "7.5"}),
    Case("llama-13b@8 gptq --bits 8 --act-order", [4096, 5120], loader="autogptq"),
    Case("llama-13b@8 gptq --bits 3", [4096, 3584], loader="autogptq"),
    Case("llama-33b@12 gptq --legacy", [6144, 5120], loader="autogptq"),
    Case("opt-6.7b@8 gptq", [4096, 3584], loader="autogptq"),
    Case("llama-13b@8 gptq --bits 2", [2560, 3072], loader="gptqmodel"),
    Case("llama-3.1-8b@8 gptq --group-size 256", [5120, 4096], loader="gptqmodel"),
    Case("mixtral-11bx2@15 gptq", [5176, 4526, 5364], loader="autogptq"),  # past its limit, the rotary tables grow
    Case("mixtral-11bx2@17 gptq --group-size 32", [6667, 5310, 5684], loader="autogptq"),
    Case("mistral-large-123b@20 gptq", [22450], loader="gptqmodel"),  # on one card, tensors load in the file's order
]


def longest(case, model):
    return case.longest(model, **case.machine() | case.options)


@pytest.mark.parametrize("case", [*sample(TIGHT, 1, 4, 6, 11, 14), *sample(SAFE, 7)], ids=str)
def test_the_longest_plan_runs_with_no_room_to_spare(case, folder_with_tokenizer):
    model = folder_with_tokenizer(case.recipe)
    plan = longest(case, model)
    report = case.run(plan, model, other_mib=no_room(plan))
    assert (report["status"], report["message"], report["expandable"]) == ("ok", None, False)


@pytest.mark.parametrize("case", sample(TIGHT, 2), ids=str)
def test_with_the_plans_variables_a_shorter_prompt_runs_too(case, folder_with_tokenizer, monkeypatch):
    """The prompt is the one that packs worst without them."""
    model = folder_with_tokenizer(case.recipe)
    plan, request = longest(case, model), case.request(model, **case.machine())
    replays, conditions = request.loader._replays, request.loader._conditions(request.settings)

    def need(context):
        used = [run for run in runs(plan._origin.placement) if run]
        return sum(replays.cost(conditions, Device(0, size=2**40), run, context).total for run in used)

    worst = max((plan.context * share // 100 for share in range(90, 101)), key=need)
    for name, value in plan.env.items():
        monkeypatch.setenv(name, value)
    report = case.run(replace(plan, context=worst), model, other_mib=no_room(plan))
    assert (report["status"], report["message"], report["expandable"]) == ("ok", None, True)


@pytest.mark.parametrize("case", sample(TIGHT, 0), ids=str)
def test_no_hand_made_map_runs_much_longer(case, folder_with_tokenizer):
    """Each card in turn takes all that it can run, with the others made huge. What is left must sink the last."""
    model = folder_with_tokenizer(case.recipe)
    plan, request = longest(case, model), case.request(model, **case.machine())
    beyond, loader = replace(plan, context=math.ceil(plan.context / 0.95)), request.loader
    settings, end = replace(request.settings, context=beyond.context), len(loader.blocks)
    if case is LUCKY:
        pytest.skip("see the next test")
    if case is UNEVEN:
        pytest.xfail("its plan ends at a prompt that packs badly, and some longer ones run")
    if beyond.context > request.planner.context_limit(settings):
        pytest.skip("the loader's own limit comes first")

    def runs_on(card, start, stop):
        sides = [0] * start + [1] * (stop - start) + [2] * (end - stop)
        device_map = {name: side for block, side in zip(loader.blocks, sides, strict=True) for name in block.modules}
        sizes = [HUGE_MIB, case.cards[card], HUGE_MIB]
        return case.run(replace(beyond, device_map=device_map), model, cards=sizes, driver_mib=None)["status"] == "ok"

    start = 0
    for card in range(len(case.cards) - 1):
        budget = request.planner.budgets[card].available  # our own figure only says where to begin
        stop = next(
            stop
            for stop in range(start + 1, end + 1)
            if cost_of(request, beyond.context, start, stop, card).total > budget
        )
        while runs_on(card, start, stop):
            stop += 1
        start = stop - 1
    assert not runs_on(len(case.cards) - 1, start, end)


@pytest.mark.thorough
def test_a_map_that_runs_longer_by_luck_fails_with_more_memory(folder_with_tokenizer, monkeypatch):
    """A full card returns an idle segment that a roomier one pins down. Expandable segments need no such luck."""
    model = folder_with_tokenizer(LUCKY.recipe)
    plan, blocks = longest(LUCKY, model), LUCKY.request(model, **LUCKY.machine()).planner.loader.blocks
    device_map = {name: 0 if index < 3 else 1 for index, block in enumerate(blocks) for name in block.modules}
    beyond = replace(plan, context=18594, device_map=device_map)
    assert plan.context < 0.95 * beyond.context
    reports = [LUCKY.run(beyond, model, cards=[size, HUGE_MIB], driver_mib=None) for size in (6144, 6400)]
    assert [report["status"] for report in reports] == ["ok", "oom"]
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    plan = longest(LUCKY, model)
    assert plan.context > 1.15 * beyond.context
    assert LUCKY.run(plan, model, other_mib=no_room(plan))["status"] == "ok"


@pytest.mark.parametrize(("context", "status"), sample([(2048, "oom"), (1024, "ok")], 0))
def test_guanaco_with_a_max_memory_of_24000mb_each(context, status, folder):
    model, cards = folder(GUANACO), [24576, 24576]
    options = machine_options(cards, loader="autogptq") | {"loader": "autogptq", "context": context}
    verdict = autosplit.check(model, "24000MB,24000MB", **options)
    limits = json.dumps({"0": "24000MB", "1": "24000MB"})
    report = run_loader(model, cards, loader="autogptq", context=context, option=f"max_memory={limits}")
    assert (report["status"], verdict.fits) == (status, status == "ok")
    assert layers_placed(report, cards) == [gpu.layers for gpu in verdict.gpus]


def test_guanaco_runs_the_longest_context_that_we_promise(folder):
    case = Case(GUANACO, [24576, 24576], loader="autogptq")
    plan = longest(case, folder(GUANACO))
    assert case.run(plan, folder(GUANACO), other_mib=no_room(plan))["status"] == "ok"


@pytest.mark.parametrize("case", sample([TIGHT[1], TIGHT[3], TIGHT[11]], 0), ids=str)
def test_the_closest_max_memory_places_as_we_say(case, folder_with_tokenizer):
    """In sequence it gives the plan. Left to the loader it is rebalanced, which is what `check` judges."""
    model = folder_with_tokenizer(case.recipe)
    plan, huge = longest(case, model), [HUGE_MIB] * len(case.cards)
    in_sequence = run_loader(model, huge, loader=case.loader, split=plan.split, context=16)
    assert layers_placed(in_sequence, huge) == [gpu.layers for gpu in plan.gpus]
    balanced = run_loader(
        model, huge, loader=case.loader, option=f"max_memory={json.dumps(plan.max_memory)}", context=16
    )
    verdict = autosplit.check(model, plan.max_memory, loader=case.loader, **case.machine())
    assert layers_placed(balanced, huge) == [gpu.layers for gpu in verdict.gpus]


@pytest.mark.thorough
def test_gptqmodel_ignores_max_memory(folder_with_tokenizer):
    model, cards = folder_with_tokenizer("llama-13b@8 gptq"), [8192] * 3
    verdict = autosplit.check(model, "1,6,6", loader="gptqmodel", **machine_options(cards, loader="gptqmodel"))
    report = run_loader(model, cards, loader="gptqmodel", split="1,6,6")
    assert layers_placed(report, cards) == [gpu.layers for gpu in verdict.gpus] == [3, 3, 2]


def test_marlin_scatters_the_small_tensors_that_it_repacks(folder_with_tokenizer):
    case = Case("llama-3.3-70b@11 awq", [8346, 5545, 7388], loader="gptqmodel")
    model = folder_with_tokenizer(case.recipe)
    plan = autosplit.plan(model, context=11264, loader=case.loader, **case.machine())
    assert case.run(plan, model, other_mib=no_room(plan))["status"] == "ok"
