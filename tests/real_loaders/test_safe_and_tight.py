"""At its longest context a plan runs with nothing to spare, and no other split runs much longer."""

import bisect
import math
import re
from dataclasses import replace

import pytest

import autosplit
from autosplit.api.request import read_request
from autosplit.loaders.contract.encoding import Room
from support.checkpoints import GUANACO
from support.costs import cost_of
from support.rig.harness import PYTHON, layers_placed, machine_options, no_room, run_loader, run_plan
from tests.real_loaders.cases import HUGE_MIB, Case, sample

pytestmark = pytest.mark.rig


FLASH = {"flash_attn": True}
TIGHT = [
    Case("llama-13b gptq --act-order --group-size 32", [12288], loader="exllama"),
    Case(GUANACO, [24576, 24576], loader="exllama"),
    Case("llama-2-70b gptq --act-order --zero-bias", [24576, 12288, 8192], loader="exllama"),
    Case("llama-33b gptq --legacy", [8192, 6144, 4096, 8192], {"chunk": 1024}, "exllama"),
    Case("qwen3-32b exl2 --bits 4.65", [24576], FLASH),
    Case("llama-3.3-70b exl2 --bits 4.65 --stale-index", [24576, 24576]),
    Case("llama-2-70b gptq --act-order", [24576, 16384], {"cache": "q8", **FLASH}),
    Case("qwen2.5-72b exl2 --bits 4.0", [12288, 24576, 8192], {"cache": "q4"}),
    Case("mistral-large-123b exl2 --bits 3.0", [24576, 8192, 12288, 11264], {"cache": "q6", "chunk": 1024, **FLASH}),
    Case("gemma-2-27b exl2 --bits 4.0", [12288, 8192]),
    Case("mixtral-11bx2 exl2 --bits 3.0", [10240], FLASH),
    Case("mixtral-8x7b exl2 --bits 3.5", [16384, 8192], {"cache": "fp8", **FLASH}),
    Case("mixtral-8x7b gptq --act-order", [12288, 8192, 10240]),
    Case("many_experts exl2 --bits 4.0", [2816, 2048, 2560, 3072], FLASH),
]
# Every other architecture, format and setting that changes what a loader allocates.
SAFE = [
    Case("llama-13b gptq", [8192, 4096], {"batch": 2}, "exllama"),
    Case("llama-13b gptq", [10240], FLASH, "exllama"),
    Case("openllama_3b gptq --group-size 32", [3584, 3584], loader="exllama"),
    Case("llama-3.1-8b exl2 --bits 5", [4096, 6144], {"batch": 4, "cache": "q4", **FLASH}),
    Case("llama-3.1-8b exl2 --bits 5", [4096, 6144], {"batch": 3, "chunk": 512}),
    Case("llama-3.1-8b fp16", [12288, 8192], FLASH),
    Case("llama-7b fp16", [6144, 8192, 4096], {"cache": "q8"}),
    Case("gemma-2-27b gptq", [12288, 10240], FLASH),
    Case("mixtral-11bx2 fp16", [24576, 16384], FLASH),
    Case("odd_vocabulary fp16", [3072, 3072], FLASH),
    Case("cohere exl2", [2048, 2560], FLASH),
    Case("cohere fp16", [4096, 3584]),
    Case("phi3 exl2", [2048, 2560], FLASH),
    Case("phi3 fp16", [4096, 3584], FLASH),
    Case("starcoder2 gptq", [2048, 2560], FLASH),
    Case("bigcode fp16", [3584, 3072]),
    Case("gemma3 exl2", [2048, 2816], FLASH),
]


def assert_runs_as_planned(case, plan, model, **rig):
    report = case.run(plan, model, **rig)
    assert (report["status"], report["message"]) == ("ok", None)
    assert layers_placed(report, case.cards) == [gpu.layers for gpu in plan.gpus]
    return report


@pytest.mark.parametrize("case", [*sample(TIGHT, 0, 1, 3, 5, 7, 9, 11), *sample(SAFE, 3, 10, 16)], ids=str)
def test_the_longest_plan_runs_with_no_room_to_spare(case, folder):
    model = folder(case.recipe)
    plan = case.longest(model, **machine_options(case.cards))
    report = assert_runs_as_planned(case, plan, model, other_mib=no_room(plan))

    request = read_request(
        model, {"loader": case.loader, "flash_attn": False} | case.options | machine_options(case.cards)
    )
    stops = request.planner.judge(request.settings_at(plan.context), plan.split).shown.placement
    blocks = [device for name, device in report["placement"].items() if ".layers." in name or "lm_head" in name]
    assert blocks == [f"cuda:{sum(stop <= block for stop in stops)}" for block in range(stops[-1])]


@pytest.mark.parametrize("case", sample(TIGHT, 0, 4), ids=str)
def test_no_manual_split_runs_much_longer(case, folder):
    """Each card in turn takes all that it can run, with the others made huge. What is left must sink the last."""
    model, machine = folder(case.recipe), machine_options(case.cards)
    plan = case.longest(model, **machine)
    beyond = replace(plan, context=math.ceil(plan.context / 0.95))
    request = read_request(model, {"loader": case.loader, "flash_attn": False} | case.options | machine)
    settings, loader, count = request.settings_at(beyond.context), request.loader, len(case.cards)
    end = len(loader.blocks)

    def runs_on(card, start, stop):
        sizes = [HUGE_MIB, case.cards[card], HUGE_MIB]
        split = loader.encoding(settings).encode((start, stop, end), [Room(size * 2**20) for size in sizes])
        report = case.run(replace(beyond, split=split), model, cards=sizes, driver_mib=None)
        assert report["status"] == "ok" or "GPU 1" in report["message"]
        return report["status"] == "ok"

    start = 0
    for card in range(count - 1):
        budget = request.planner.budgets[card].available  # our own figure only says where to begin
        stop = next(
            stop for stop in range(start + 1, end) if cost_of(request, beyond.context, start, stop, card).total > budget
        )
        while runs_on(card, start, stop):
            stop += 1
        start = stop - 1
    assert not runs_on(count - 1, start, end)


@pytest.mark.parametrize("case", sample(TIGHT[4:], 0), ids=str)
def test_the_loaders_own_autosplit_does_not_reach_further(case, folder):
    model = folder(case.recipe)
    plan = case.longest(model, **machine_options(case.cards))
    assert case.run(replace(plan, split="auto", context=plan.context + 1), model)["status"] in ("oom", "refused")


@pytest.mark.parametrize("case", sample([TIGHT[1], TIGHT[5], TIGHT[11]], 1), ids=str)
def test_the_default_overhead_covers_a_context_of_500_mib_under_a_recent_driver(case, folder):
    model = folder(case.recipe)
    plan = case.longest(model, **machine_options(case.cards, exact=False))
    assert_runs_as_planned(case, plan, model, context_mib=500, driver_mib=490)


@pytest.mark.parametrize("installed", [False, True], ids=["without", "with"])
@pytest.mark.parametrize("case", sample([TIGHT[5], TIGHT[7]], 0), ids=str)
def test_a_plan_made_without_knowing_of_flash_attn_runs_either_way(case, installed, folder):
    model = folder(case.recipe)
    plan = case.longest(model, **machine_options(case.cards) | {"python": None, "flash_attn": None})
    assert case.run(plan, model, flash_attn=installed)["status"] == "ok"


def test_unfused_attention_fits_where_torch_2_0_is_assumed(folder):
    """sdp_thd=0 makes ExLlama build the score matrices itself, as torch 2.0 does for it."""
    case = TIGHT[1]
    model = folder(case.recipe)
    plan = case.longest(model, **machine_options(case.cards), assume="torch=2.0")
    assert_runs_as_planned(case, plan, model, option="sdp_thd=0")
    assert case.run(case.longest(model, **machine_options(case.cards)), model, option="sdp_thd=0")["status"] == "oom"


def test_sdpa_switched_off(folder, monkeypatch):
    monkeypatch.setenv("EXLLAMA_NO_SDPA", "1")
    case = Case("llama-3.1-8b exl2 --bits 5", [4096, 5120])
    model = folder(case.recipe)
    plan = case.longest(model, **machine_options(case.cards))
    assert_runs_as_planned(case, plan, model, other_mib=no_room(plan))


def test_xformers(folder):
    case = TIGHT[5]
    model = folder(case.recipe)
    plan = case.longest(model, **machine_options(case.cards), assume="xformers=0.0.28")
    assert_runs_as_planned(case, plan, model, xformers=True, other_mib=no_room(plan))


@pytest.mark.parametrize(
    ("gpus", "cards", "capability"), sample([("2xT4", 15360, "7.5"), ("2x5070", 12227, "12.0")], 1)
)
def test_other_generations_of_cards(gpus, cards, capability, folder):
    case = Case("qwen3-32b exl2 --bits 4.65", [cards] * 2, {"cache": "fp16"})
    model = folder(case.recipe)
    plan = case.longest(model, **machine_options(case.cards) | {"gpus": gpus})
    assert_runs_as_planned(case, plan, model, capability=capability, other_mib=no_room(plan))


@pytest.mark.parametrize("strategy", sample(["balanced", "speed", "spread"], 1, 2))
def test_strategies_and_skipped_cards(strategy, folder):
    case = Case("llama-13b exl2", [12288, 24564, 8192])
    model = folder(case.recipe)
    plan = autosplit.plan(model, strategy=strategy, **machine_options(case.cards) | {"gpus": "3060,4090,3070"})
    assert [bool(gpu.layers) for gpu in plan.gpus] == [strategy == "spread", True, strategy == "spread"]
    assert_runs_as_planned(case, plan, model)


def test_a_cache_larger_than_the_context(folder):
    model, cards = folder("qwen3-32b exl2 --bits 4.65"), [16384, 12288]
    options = machine_options(cards) | {"context": 4096, "flash_attn": True}
    with pytest.raises(autosplit.DoesNotFit) as miss:
        autosplit.plan(model, cache_tokens="128k", **options)
    tokens = next(int(r.flags[1]) for r in miss.value.remedies if r.flags[:1] == ("--cache-tokens",))
    plan = autosplit.plan(model, cache_tokens=tokens, **options)
    assert run_plan(plan, model, cards, cache_tokens=tokens, flash_attn=True, other_mib=no_room(plan))["status"] == "ok"


@pytest.mark.parametrize("recipe", sample(["llama-2-70b gptq --act-order", "cohere exl2"], 1))
def test_check_knows_when_the_loader_refuses_the_numbers(recipe, folder):
    model, options = folder(recipe), {"gpus": "2x48GB", "python": PYTHON, "context": 2048, "loader": "exllamav2"}
    enough = bisect.bisect(range(480), False, key=lambda n: autosplit.check(model, [1.5, n / 10], **options).fits) / 10
    for number, status in ((enough, "ok"), (round(enough - 0.1, 1), "refused")):
        assert run_loader(model, [49152] * 2, loader="exllamav2", split=f"1.5,{number}")["status"] == status


@pytest.mark.thorough
def test_a_long_chat_without_flash_attn_needs_what_the_warning_says(folder, monkeypatch):
    case = TIGHT[2]
    model = folder(case.recipe)
    plan = case.longest(model, **machine_options(case.cards))
    stranded = int(re.search(r"A long chat.*another (\d+) MiB", " ".join(plan.warnings))[1])
    assert case.run(plan, model, chat=1)["status"] == "oom"
    assert case.run(plan, model, chat=1, cards=[size + stranded for size in case.cards])["status"] == "ok"
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    assert case.run(plan, model, chat=1)["status"] == "ok"
