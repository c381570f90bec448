"""Older, newer and mixed cards, on which PyTorch and the loaders choose other kernels."""

import json
from dataclasses import replace

import pytest

import autosplit
from support.checkpoints import add_tokenizer, write_folder
from support.rig.harness import no_room, run_loader, run_plan
from support.rig.random_cases import Case, run_tightly
from tests.real_loaders.cases import sample

pytestmark = pytest.mark.rig
FP16, BF16 = {"torch_dtype": "float16"}, {"torch_dtype": "bfloat16"}


def case_of(recipe, config, loader, cards, capabilities, folder):
    model = add_tokenizer(write_folder(recipe, folder / "model", **config))
    return Case(recipe, model, {"loader": loader}, cards, [0] * len(cards), capabilities)


@pytest.mark.parametrize(
    ("recipe", "config", "loader", "cards", "capabilities"),
    sample(
        [
            ("mistral-7b@4 fp16", BF16, "transformers", [9216], ["7.5"]),  # unfused even with its window's mask
            ("mistral-7b fp16", BF16, "transformers", [20480], ["7.5"]),
            ("llama-13b@6 fp16", BF16, "transformers", [6144, 6144], ["6.1", "6.1"]),
            ("llama-3.1-8b@6 fp16", BF16, "transformers", [6144, 6144], ["7.5", "8.6"]),  # unfused on the newer too
            ("llama-3.1-8b@6 fp16", FP16, "transformers", [4096, 4096], ["7.5", "7.5"]),
            ("gemma3 fp16", FP16, "transformers", [4096, 4096], ["7.5", "7.5"]),  # wide heads take an accumulator
            ("openllama_3b fp16", FP16, "transformers", [4608, 4608], ["8.6", "8.6"]),  # flash pads its odd heads
            ("llama-13b@8 gptq", {}, "exllama", [2048, 2304], ["6.1", "8.9"]),
            ("llama-13b@8 gptq", {}, "autogptq", [3584, 3584], ["8.6", "7.5"]),  # with a mask, so never flash
        ],
        0,
    ),
    ids=str,
)
def test_the_longest_plan_runs(recipe, config, loader, cards, capabilities, tmp_path):
    case = case_of(recipe, config, loader, cards, capabilities, tmp_path)
    longest = autosplit.plan(case.model, context=256, **case.machine()).memory_max_context
    plan = autosplit.plan(case.model, context=longest, **case.machine())
    assert all(gpu.contents for gpu in plan.gpus)
    assert run_tightly(case, plan)[0]


def test_grouped_heads_in_fp16_are_not_refused_on_turing(tmp_path):
    case = case_of("mistral-7b fp16", FP16, "transformers", [18432], ["7.5"], tmp_path)
    plan = autosplit.plan(case.model, context=4000, **case.machine())
    assert case.with_more_used(no_room(plan)).run(plan, env=plan.env)[0]  # which a context that is not round needs


@pytest.mark.parametrize(
    ("recipe", "loader"),
    sample(
        [
            ("mistral-7b@4 fp16", "transformers"),
            ("llama-7b@4 gptq", "exllama"),
            ("mistral-7b@4 gptq", "gptqmodel"),
            ("mistral-7b@4 gptq", "autogptq"),
        ],
        0,
    ),
)
def test_an_older_card_behind_a_newer_one_really_fails(recipe, loader, tmp_path):
    case = case_of(recipe, FP16 | {"pad_token_id": 0}, loader, [8192, 8192], ["7.5", "8.6"], tmp_path)
    options = {"context": 512, "strategy": "spread"}
    on_both, swapped = (
        autosplit.plan(case.model, **options, **case.machine()),
        replace(case, capabilities=["8.6", "7.5"]),
    )
    with pytest.raises(RuntimeError, match="FlashAttention only supports Ampere"):
        swapped.run(on_both)
    assert not autosplit.plan(case.model, **options, **swapped.machine()).gpus[1].contents


@pytest.mark.thorough
@pytest.mark.parametrize("capabilities", [["7.5", "8.6"], ["8.6", "7.5"]])
def test_exllamav2_runs_on_both_generations_only_without_sdpa(capabilities, tmp_path):
    """With the older card first, it fails only after a first answer, so this is a chat."""
    case = case_of("llama-7b@4 gptq", {}, "exllamav2", [8192, 8192], capabilities, tmp_path)
    plan = autosplit.plan(case.model, context=1024, strategy="spread", **case.machine())
    assert all(gpu.layers for gpu in plan.gpus) and case.run(plan, chat=1)[0]
    with pytest.raises(RuntimeError, match="FlashAttention only supports Ampere"):
        case.run(plan, chat=1, env={})


@pytest.mark.thorough
def test_gptqmodel_runs_bf16_on_turing_only_with_the_planned_kernel(tmp_path):
    case = case_of("llama-3.1-8b@6 gptq", {"dtype": "bfloat16"}, "gptqmodel", [6144, 6144], ["7.5", "7.5"], tmp_path)
    plan = autosplit.plan(case.model, **case.machine())
    with pytest.raises(RuntimeError, match="takes only FP16 on Turing"):
        case.run(plan)
    options = (f"device_map={json.dumps(plan.device_map)}", f"backend={plan.load_kwargs['backend']}")
    assert case.with_more_used(no_room(plan)).run(plan, option=options)[0]


def test_transformers_is_given_the_smallest_card_that_it_loads_onto_and_no_smaller(folder):
    """The driver hides 317 MiB, and 1.2 GiB is 1,228.8."""
    model = folder("tiny fp16")
    large_enough, too_small = (Case("", model, {"loader": "transformers"}, [size], [0]) for size in (1546, 1545))
    plan = autosplit.plan(model, context=512, **large_enough.machine())
    assert run_plan(plan, model, large_enough.cards)["status"] == "ok"
    with pytest.raises(RuntimeError, match="negative dimension"):
        run_loader(model, too_small.cards, loader="transformers", option='device_map={"": 0}')
    with pytest.raises(autosplit.Unsupported, match="negative dimension"):
        autosplit.plan(model, context=512, **too_small.machine())
