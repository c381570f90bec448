"""Plans for llama.cpp's build 7880, in that build's server."""

import statistics

import pytest

import autosplit
from support.checkpoints.gguf_files import Model, model_named, write_gguf
from support.rig import llama_cpp
from support.rig.harness import machine_options, no_room
from support.rig.llama_cases import differences

pytestmark = [pytest.mark.rig, pytest.mark.thorough]
OLD = {"assume": "llama-cpp=7880"}
GLM = Model("glm4", 40, 2048, 8960, 16, 16, 32000, quant="F16")
GEMMA = Model("gemma", 63, 1536, 6400, 6, 2, 49152, head_dim=256, tied=True, quant="IQ3_XXS")
CASES = [
    ("llama-3-8b", [8192], {}),
    ("llama-3-70b", [24576, 24576], {}),
    ("qwen3-32b", [12288, 6144, 8192], {"cache": "q8_0", "chunk": 1024}),
    ("mixtral-8x7b", [8192, 12288, 5120, 7168], {"cache": "q4_0"}),
    ("qwen3-30b-a3b", [12288, 8192], {}),
    ("gemma-3-12b", [6144, 4608], {}),
    ("gpt-oss-20b", [4096, 6144, 4096], {"batch": 2}),
    ("llama-3.2-1b", [2048, 2048], {"flash_attn": False}),
    ("llama-3-8b", [3072, 3584], {"gpu_layers": 30}),
    ("qwen3-30b-a3b", [4096, 6144], {"cpu_moe": 30}),
    ("command-r-plus", [24576, 24576, 16384, 12288], {}),
    ("llama-3-8b", [4096, 12288], {"cache": "q4_0", "batch": 4}),
    pytest.param(GLM, [3409, 3908, 2549, 2488], {}, id="products in FP32"),
    pytest.param(GEMMA, [1346, 1249, 1250, 1241], {"chunk": 256, "cache": "q8_0"}, id="the partial sums of wide heads"),
]


def assert_runs(plan, file, cards, **variables):
    report = llama_cpp.run_plan(plan, file, cards, home=llama_cpp.HOME_7880, other_mib=no_room(plan), **variables)
    assert not differences(plan, report), report.log[-2000:]


@pytest.mark.parametrize(("model", "cards", "options"), CASES, ids=str)
def test_the_longest_plan_runs_with_no_room_to_spare(model, cards, options, tmp_path):
    file = write_gguf(model_named(model) if isinstance(model, str) else model, tmp_path / "m.gguf", words=True)
    assert_runs(autosplit.plan(file, **machine_options(cards) | options | OLD), file, cards)


@pytest.mark.parametrize(
    ("gpus", "size", "capability", "quant"),
    [("2xP40", 24576, "6.1", "IQ1_M"), ("2xV100 16GB", 16384, "7.0", "Q4_K_M"), ("2x5070", 12227, "12.0", "F16")],
)
def test_other_cards_and_types_have_other_temporaries(gpus, size, capability, quant, tmp_path):
    file = write_gguf(model_named("llama-3-8b", quant=quant), tmp_path / "m.gguf", parts=2, words=True)
    plan = autosplit.plan(file, context=4096, strategy="spread", **machine_options([size] * 2) | {"gpus": gpus} | OLD)
    assert_runs(plan, file, [size] * 2, capability=capability)


def test_the_compute_buffers_are_a_close_upper_bound(tmp_path):
    sizes = [pair for seed in range(900_000, 900_060) for pair in llama_cpp.random_compute_buffers(seed, tmp_path)[1]]
    assert all(ours >= real - 0.01 for ours, real in sizes)
    assert statistics.median(ours / real for ours, real in sizes) < 1.2
