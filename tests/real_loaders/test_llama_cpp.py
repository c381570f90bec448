"""The real llama-server, with our flags."""

import statistics
import sys

import pytest

import autosplit
from support.checkpoints.gguf_files import Model, model_named, write_gguf
from support.rig import llama_cpp
from support.rig.harness import MIB, commas, machine_options, no_room
from support.rig.random_cases import Case, run_tightly

pytestmark = pytest.mark.rig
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
]


def assert_as_planned(plan, report):
    assert report.ok, report.log[-2000:]
    assert not report.gave_up_pipelining
    counts = map(int, plan.split.split(","))
    assert report.slots[-plan.gpu_layers :] == [card for card, count in enumerate(counts) for _ in range(count)]
    assert set(report.slots[: -plan.gpu_layers]) <= {None}
    assert report.mib("model") == pytest.approx([gpu.weights_bytes / MIB for gpu in plan.gpus], abs=1)
    assert report.mib("KV") == pytest.approx([gpu.cache_bytes / MIB for gpu in plan.gpus], abs=1)


@pytest.mark.parametrize(("name", "cards", "options"), CASES, ids=str)
def test_the_longest_plan_runs_with_no_room_to_spare(name, cards, options, tmp_path):
    model = write_gguf(model_named(name), tmp_path / "m.gguf", words=True)
    plan = autosplit.plan(model, **machine_options(cards) | options)
    assert_as_planned(plan, llama_cpp.run_plan(plan, model, cards, other_mib=no_room(plan)))


@pytest.mark.parametrize(
    ("gpus", "size", "capability", "quant"),
    [("2xP40", 24576, "6.1", "IQ1_M"), ("2xV100 16GB", 16384, "7.0", "Q4_K_M"), ("2x5070", 12227, "12.0", "F16")],
)
def test_other_cards_and_types_have_other_temporaries(gpus, size, capability, quant, tmp_path):
    model = write_gguf(model_named("llama-3-8b", quant=quant), tmp_path / "m.gguf", parts=2, words=True)
    plan = autosplit.plan(model, context=4096, strategy="spread", **machine_options([size] * 2) | {"gpus": gpus})
    assert_as_planned(plan, llama_cpp.run_plan(plan, model, [size] * 2, other_mib=no_room(plan), capability=capability))


def test_the_compute_buffers_are_a_close_upper_bound(tmp_path):
    sizes = [pair for seed in range(900_000, 900_060) for pair in llama_cpp.random_compute_buffers(seed, tmp_path)[1]]
    assert all(ours >= real - 0.01 for ours, real in sizes)
    assert statistics.median(ours / real for ours, real in sizes) < 1.2


@pytest.mark.parametrize("flags", ["", "--swa-full -ub 1024 -np 2 -kvu"])
def test_auto_on_the_servers_own_command_line(flags, tmp_path):
    model, cards = write_gguf(model_named("gemma-3-12b"), tmp_path / "m.gguf", words=True), [6144, 6144]
    run = [sys.executable, "-m", "autosplit", "run", "--gpus", commas(f"{size}MB" for size in cards), "--"]
    command = [llama_cpp.SERVER, "-m", model, *flags.split(), "--fit", "off"]
    report = llama_cpp.serve([*run, *command, "--tensor-split", "auto"], cards, lambda context: context - 4)
    assert report.ok and "gets --tensor-split" in report.log
    assert not llama_cpp.serve([*command, "-ngl", "99", "--tensor-split", "1,1"], cards).ok


def test_shifting_a_quantized_cache(tmp_path):
    model = write_gguf(model_named("llama-3-8b", kv_heads=32, vocabulary=32000), tmp_path / "m.gguf", words=True)
    run = [sys.executable, "-m", "autosplit", "run", "--overhead", "302MB", "--"]
    flags = ["-ctk", "q4_0", "-ctv", "q4_0", "-np", "1", "--cache-reuse", "256", "--fit", "off", "-ts", "auto"]

    def whole(context):
        return [400 + position % 30000 for position in range(context - 4)]

    def with_a_gap(context):
        return whole(context)[:10] + whole(context)[30:]

    report = llama_cpp.serve([*run, llama_cpp.SERVER, "-m", model, *flags], [10240], whole, with_a_gap)
    assert report.ok and "applying K-shift" in report.log


def test_products_in_fp32(tmp_path):
    model = write_gguf(Model("glm4", 40, 2048, 8960, 16, 16, 32000, quant="F16"), tmp_path / "m.gguf", words=True)
    case = Case("glm4", model, {"loader": "llama.cpp"}, [4513, 3908, 2549, 3597], [1104, 0, 0, 1109])
    assert run_tightly(case, autosplit.plan(model, context=9216, **case.machine()))[0]


def test_the_partial_sums_of_wide_heads(tmp_path):
    gemma = Model("gemma", 63, 1536, 6400, 6, 2, 49152, head_dim=256, tied=True, quant="IQ3_XXS")
    model = write_gguf(gemma, tmp_path / "m.gguf", words=True)
    cards, used = [1134, 2122, 1155, 1249, 1336, 1410, 1241, 2645], [0, 776, 0, 0, 0, 160, 0, 1407]
    case = Case("gemma", model, {"loader": "llama.cpp", "chunk": 256, "cache": "q8_0"}, cards, used)
    assert run_tightly(case, autosplit.plan(model, context=34048, **case.machine()))[0]
