"""docs/support.md is up to date, and `plan` agrees with a sample of its cells."""

import re
from contextlib import nullcontext

import pytest

import autosplit
from support.checkpoints import write_snapshot_of
from support.checkpoints.gguf_files import snapshot_of
from support.support_page import PAGE, page

TENSOR, MTP = {"tensor_parallel": True}, {"mtp": True}


def cell(row, column):
    """Empty if no table has that row and that column."""
    for table in PAGE.read_text(encoding="utf-8").split("\n\n"):
        header, *rows = ([text.strip(" `") for text in line.split("|")[1:-1]] for line in table.splitlines())
        for cells in rows if column in header else ():
            if cells[0] == row:
                return cells[header.index(column)]
    return ""


def assert_plan_agrees(is_listed, model, **options):
    gpus = "2x24GB" if options.get("tensor_parallel") else "24GB"
    with nullcontext() if is_listed else pytest.raises(autosplit.Unsupported):
        assert autosplit.plan(model, gpus=gpus, platform="linux", context=256, **options).fits


def test_the_page_is_up_to_date():
    assert PAGE.read_text(encoding="utf-8") == page(), "Run `python -m support.support_page`."


@pytest.mark.parametrize(
    ("recipe", "architecture", "loader", "word", "options", "is_listed"),
    [
        ("gemma4_unified@6 exl3", "Gemma4UnifiedForConditionalGeneration", "ExLlamaV3", "yes", {}, True),
        ("tiny exl3", "LlamaForCausalLM", "ExLlamaV3", "TP", TENSOR, True),
        ("tiny exl3", "Olmo3ForCausalLM", "ExLlamaV3", "TP", TENSOR, False),
        ("nemotron_nano@1 exl3", "NemotronHForCausalLM", "ExLlamaV3", "TP", TENSOR, False),
        ("tiny exl3", "OrionForCausalLM", "ExLlamaV3", "yes", {}, False),
        ("tiny exl2", "OrionForCausalLM", "ExLlamaV2", "yes", {}, True),
        ("tiny awq", "MistralForCausalLM", "vLLM", "yes", {}, True),
        ("tiny awq", "OrionForCausalLM", "vLLM", "yes", {}, False),
    ],
)
def test_safetensors_models(recipe, architecture, loader, word, options, is_listed, tmp_path):
    assert (word in re.findall(r"\w+", cell(architecture, loader))) == is_listed
    model = write_snapshot_of(recipe, tmp_path / "model.json", architectures=[architecture])
    assert_plan_agrees(is_listed, model, loader=loader, **options)


@pytest.mark.parametrize("loader", ["exllamav2", "gptqmodel"])
def test_an_unlisted_model_that_is_built_like_llama(loader, tmp_path):
    model = write_snapshot_of("tiny gptq", tmp_path / "model.json", architectures=["NewForCausalLM"], model_type="new")
    assert_plan_agrees(True, model, loader=loader)


@pytest.mark.parametrize(
    ("name", "architecture", "column", "options", "is_listed"),
    [
        ("qwen3.5-27b-mtp", "qwen35", "MTP", MTP, True),
        ("llama-3-8b", "llama", "Tensor parallelism", TENSOR, True),
        ("minimax-m2", "minimax-m2", "Tensor parallelism", TENSOR, False),
        ("deepseek-v4-flash", "deepseek4", "MTP", {}, False),
    ],
)
def test_gguf_models(name, architecture, column, options, is_listed, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))  # so there is no llama.cpp to ask
    assert (cell(architecture, column) == "yes") == is_listed
    assert_plan_agrees(is_listed, snapshot_of(name, tmp_path / "model.json", layers=4), **options)
