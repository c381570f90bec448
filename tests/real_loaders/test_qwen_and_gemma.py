"""Qwen3.5 and Gemma 4 in transformers and GPTQModel, each split over several cards at its longest context."""

import pytest

import autosplit
from support.rig.harness import PYTHON, no_room, program_environment, run_loader, run_program, run_verify
from support.rig.random_cases import Case as RandomCase
from support.rig.random_cases import a_miss_fails
from tests.real_loaders.cases import Case, sample

pytestmark = pytest.mark.rig
CASES = [
    Case("qwen3.5-27b@8 fp16", [7168, 7168], loader="transformers"),
    Case("qwen3.5-35b-a3b@4 fp16", [6144, 6144], loader="transformers"),
    Case("gemma-4-31b@7 fp16", [8192, 6144], loader="transformers"),
    Case("gemma-4-26b-a4b@6 fp16", [7168, 6144, 4096], loader="transformers"),
    Case("gemma-4-12b@7 fp16", [5632, 4096], loader="transformers"),
    Case("qwen3.5-4b@8 fp16", [4608, 3072], {"vision": True}, "transformers"),
    Case("qwen3.5-27b+text@8 fp16", [7168, 6144, 7168], {"batch": 2}, "transformers"),
    Case("qwen3.5-35b-a3b+apart@4 fp16", [7168, 7168], loader="transformers"),
    Case("qwen3.5-35b-a3b+text@4 fp16", [6144, 6144], loader="transformers"),
    Case("gemma-4-31b+text@6 fp16", [9984, 3584], loader="transformers"),
    Case("gemma-4-12b+text@6 fp16", [4608, 3584], loader="transformers"),
    Case("qwen3.5-27b+listed@8 gptq", [5632, 5632], loader="transformers"),
    Case("qwen3.5-27b@8 awq", [5632, 5632], loader="transformers"),
    Case("gemma-4-31b@7 gptq --act-order", [7168, 4096], loader="transformers"),
    Case("gemma-4-31b@7 awq", [7168, 4096], loader="transformers"),
    Case("gemma-4-26b-a4b@6 awq --group-size 64", [8192, 8192], loader="transformers"),
    Case("qwen3.5-27b+mlp@8 gptq", [6656, 6144], loader="gptqmodel"),
    Case("qwen3.5-35b-a3b+apart+mlp@4 gptq", [4096, 3584], loader="gptqmodel"),
    Case("gemma-4-31b@7 awq", [5632, 4096], loader="gptqmodel"),
    Case("gemma-4-26b-a4b@6 gptq --group-size 64", [8192, 8192], loader="gptqmodel"),
    Case("gemma-4-12b@12 gptq", [5120, 3072], loader="transformers"),
    Case("gemma-4-12b@12 awq", [5120, 3072], loader="gptqmodel"),
    Case("qwen3.5-27b+text@8 gptq", [5632, 5632], loader="gptqmodel"),
    Case("qwen3.5-27b fp16", [24576] * 3, loader="transformers"),
    Case("gemma-4-31b fp16", [24576] * 4, loader="transformers"),
]


@pytest.mark.parametrize("case", sample(CASES, 0, 1, 2, 3), ids=str)
def test_the_longest_plan_runs_with_no_room_to_spare(case, folder_with_tokenizer):
    model = folder_with_tokenizer(case.recipe)
    plan = case.longest(model, **case.machine())
    assert plan.context >= 2048 and sum(1 for gpu in plan.gpus if gpu.layers) > 1
    report = case.run(plan, model, other_mib=no_room(plan))
    assert (report["status"], report["message"]) == ("ok", None)


@pytest.mark.parametrize("case", sample(CASES[:5]), ids=str)
def test_with_expandable_segments_the_plan_runs_and_a_miss_does_not(case, folder_with_tokenizer, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    model = folder_with_tokenizer(case.recipe)
    plan = case.longest(model, **case.machine())
    for prompt in (None, plan.context * 19 // 20):
        assert case.run(plan, model, other_mib=no_room(plan), prompt=prompt)["status"] == "ok"
    assert a_miss_fails(RandomCase("", model, {"loader": case.loader}, case.cards, [0] * len(case.cards)), plan, 0)


@pytest.mark.parametrize("recipe", sample(["qwen3.5-27b@8 fp16", "gemma-4-26b-a4b@6 fp16"]))
def test_verify_loads_the_class_that_the_map_is_for(recipe, folder_with_tokenizer):
    report = run_verify(program_environment([9216, 9216]), folder_with_tokenizer(recipe), "--python", PYTHON)
    assert report["ok"], report["error"]


@pytest.mark.thorough
def test_gemma_runs_a_prompt_from_its_processor(folder_with_tokenizer):
    """That marks each token as text or image, and the model then builds its masks in another way."""
    case = CASES[2]
    model = folder_with_tokenizer(case.recipe)
    plan = case.longest(model, **case.machine())
    source = f"""
import torch, transformers
model = transformers.AutoModelForImageTextToText.from_pretrained({str(model)!r}, device_map={plan.device_map})
prompt = torch.ones((1, {plan.context - 2}), dtype=torch.long, device=0)
result = model.generate(prompt, mm_token_type_ids=torch.zeros_like(prompt), max_new_tokens=2).shape[1]
"""
    environment = program_environment(case.cards, other_mib=no_room(plan)) | plan.env
    assert run_program(source, environment) == plan.context


@pytest.mark.thorough
def test_transformers_really_fails_on_the_gptq_files_that_are_refused(folder_with_tokenizer):
    model = folder_with_tokenizer("qwen3.5-27b@4 gptq")
    with pytest.raises(autosplit.AutosplitError, match="for quantized"):
        autosplit.plan(model, loader="transformers", gpus="24GB", platform="linux")
    with pytest.raises(RuntimeError, match="48 must be divisible"):
        run_loader(model, [24576], loader="transformers")
