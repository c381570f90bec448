"""ExLlamaV3 finds its own boundaries by trial. Ours is to know the context beforehand."""

from dataclasses import replace

import pytest

import autosplit
from support.checkpoints import add_tokenizer
from support.costs import longest_context_of
from support.rig.harness import (
    MIB,
    PYTHON,
    blocks_placed,
    no_room,
    program_environment,
    run_command,
    run_program,
    run_verify,
)
from support.rig.random_cases import LONGEST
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


NEWEST, TABBYS = {}, {"release": "1.4.2"}
FAMILIES = [  # with whether TabbyAPI's release loads them, and their prediction head
    ("qwen35@8", True, True),
    ("qwen35_experts@4", True, True),
    ("gemma4_experts@6", True, None),
    ("gemma4_unified@12", True, None),
    ("laguna@5", True, None),
    ("muse_glimmer@8", True, None),
    ("nemotron_nano@7", True, False),
    ("nemotron_super@6", True, False),
    ("qwen4@4", False, False),
    ("glm5@4", False, False),
    ("deepseek_v4@4", True, True),
]
RECENT = [(name, NEWEST, {"mtp": True}) for name, _, mtp in FAMILIES if mtp is not None]
RECENT += [(name, NEWEST, {}) for name, _, _ in FAMILIES]
RECENT += [(name, TABBYS, {"mtp": True}) for name, _, mtp in FAMILIES if mtp]
RECENT += [(name, TABBYS, {}) for name, loads, _ in FAMILIES if loads]
RECENT += [(name, {"release": "1.6.5"}, {"mtp": True}) for name, _, mtp in FAMILIES if mtp is False]
RECENT += [(name, NEWEST, {"cache": "q4", "chunk": 4096}) for name in ("qwen4@4", "glm5@4", "deepseek_v4@4")]
RECENT += [("qwen35_experts@4", rig, {"cpu_moe": 2}) for rig in (NEWEST, TABBYS, {"release": "1.6.5"})]
RECENT += [(name, NEWEST, {"cpu_moe": 1, "mtp": True}) for name in ("nemotron_nano@7", "qwen4@4")]
IN_CI = [("qwen35@8", TABBYS, {"mtp": True}), ("qwen35_experts@4", NEWEST, {"cpu_moe": 2})]
IN_CI += [(name, NEWEST, {"mtp": True}) for name in ("qwen35@8", "nemotron_nano@7", "qwen4@4", "glm5@4")]
IN_CI += [(name, NEWEST, {}) for name in ("gemma4_experts@6", "laguna@5", "muse_glimmer@8", "deepseek_v4@4")]


def with_cards_for(each, model, count=2, context=24576):
    """Cards that are just large enough for about this context, so that each of them limits it."""
    roomy = replace(each, cards=[40_000] * count)
    spread = autosplit.plan(model, context=context, strategy="spread", **roomy.options, **roomy.machine())
    return replace(each, cards=[gpu.peak_bytes // MIB + 317 + 10 for gpu in spread.gpus])


def runs_at_its_longest(each, model):
    longest = min(longest_context_of(each.request(model, **each.machine())), LONGEST)
    plan = autosplit.plan(model, context=longest, **each.options, **each.machine())
    report = each.run(plan, model, other_mib=no_room(plan), generator=True, prompt=700)
    assert (report["status"], report["message"]) == ("ok", None)
    assert plan._origin.recipe.foresees(blocks_placed(report))


@pytest.mark.parametrize(("name", "rig", "options"), sample(RECENT, *map(RECENT.index, IN_CI)), ids=str)
def test_a_recent_family_runs_in_the_generator_with_no_room_to_spare(name, rig, options, folder, monkeypatch):
    """The second card is slow, so that chunks pile up before it, and a few experts get all the tokens."""
    monkeypatch.setenv("VGPU_SLOW_CARD", "1")
    monkeypatch.setenv("VGPU_BUSY_EXPERTS", "16")
    each, model = case(f"{name} exl3", [], rig, ram="200GB", **options), folder(f"{name} exl3")
    runs_at_its_longest(with_cards_for(each, model), model)


def test_chunks_may_pile_up_before_any_card(folder, monkeypatch):
    monkeypatch.setenv("VGPU_SLOW_CARD", "3")
    each, model = case("llama-3.3-70b@10 exl3", []), folder("llama-3.3-70b@10 exl3")
    runs_at_its_longest(with_cards_for(each, model, count=5, context=16384), model)


def test_without_its_margin_the_trial_passes_and_the_plan_still_runs(folder, monkeypatch):
    model = folder("llama-3.1-8b@8 exl3")
    each = with_cards_for(case("llama-3.1-8b@8 exl3", [], chunk=512), model)
    with_margin = each.longest(model, **each.machine()).context
    monkeypatch.setenv("EXL3_AUTOSPLIT_MARGIN_MB", "0")
    assert each.longest(model, **each.machine()).context > with_margin
    runs_at_its_longest(each, model)


def test_verify_and_the_snippet_draft_with_experts_in_ram(folder):
    model = add_tokenizer(folder("qwen35_experts@4 exl3"))
    environment = program_environment([3584, 3072])
    options = [model, "--mtp", "--cpu-moe", 1, "--context", 4096, "--peer-fix", "--python", PYTHON]
    assert run_verify(environment, *options)["ok"]
    found = """
result = [model.modules[1].mlp.cpu_offload, model.modules[2].mlp.cpu_offload, str(draft_model.modules[1].device)]
result += [draft_cache.max_num_tokens, cache.max_history]
"""
    snippet = run_command(environment, "plan", *options, "--print", "python").stdout
    assert run_program(snippet + found, environment, with_autosplit=False) == [True, False, "cuda:0", 4096, 4]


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
