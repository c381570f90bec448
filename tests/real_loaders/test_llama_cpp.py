"""The real llama-server, with our flags, on cards that have no room to spare."""

import sys

import pytest

import autosplit
from autosplit.loaders.llama_cpp.families import ARCHITECTURES
from support.checkpoints.gguf_files import Model, model_named, write_gguf
from support.checkpoints.gguf_projectors import write_projector
from support.rig import llama_cpp, llama_rivals
from support.rig.harness import MIB, commas, no_room
from support.rig.llama_cases import Case, differences, draw_case
from tests.real_loaders.cases import sample

pytestmark = pytest.mark.rig
FIRST_SEED = 900_000
CASES = [
    ("llama-3-70b", [24576, 24576], {}),
    ("qwen3-32b", [12288, 6144, 8192], {"cache": "q8_0", "chunk": 1024}),
    ("mixtral-8x7b", [8192, 12288, 5120, 7168], {"cache": "q4_0"}),
    ("gemma-4-26b-a4b", [10240, 8192], {"cache": "q8_0/q4_0"}),
    ("gemma-4-e4b", [2560, 2560], {}),
    ("gpt-oss-20b", [4096, 6144, 4096], {"batch": 2}),
    ("glm-4.7-flash-mtp", [12288, 8192], {"mtp": True}),
    ("llama-3.2-1b", [2048, 2048], {"flash_attn": False}),
    ("llama-3-8b", [3072, 3584], {"gpu_layers": 30}),
    ("qwen3.5-122b-a10b-mtp", [24576, 12288], {"cpu_moe": "auto", "mtp": True, "context": 32768, "ram": "64GB"}),
    ("llama-3-70b", [24576, 12288], {"gpu_layers": "auto", "context": 16384, "ram": "64GB"}),
    ("nemotron-3-nano", [16384, 10240], {"batch": 3}),
]


def case_of(model, cards, folder, capability="8.6", **options):
    file = write_gguf(model_named(model) if isinstance(model, str) else model, folder / "m.gguf", words=True)
    return Case(str(model), file, options, cards, [capability] * len(cards))


def assert_runs(case, plan, **more):
    report = case.run_tightly(plan, **more)
    assert not differences(plan, report, case.options.get("mmproj")), report.log[-2000:]
    return report


@pytest.mark.parametrize(("name", "cards", "options"), CASES, ids=str)
def test_the_longest_plan_reads_a_full_prompt(name, cards, options, tmp_path):
    case = case_of(name, cards, tmp_path, **options)
    assert_runs(case, autosplit.plan(case.model, **case.machine()))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_architecture_in_a_random_size(architecture, tmp_path):
    seed = FIRST_SEED + list(ARCHITECTURES).index(architecture)
    assert_runs(*draw_case(seed, tmp_path, architecture), longest_prompt=2500)


@pytest.mark.parametrize("architecture", sample(ARCHITECTURES, *range(0, len(ARCHITECTURES), 4)))
def test_every_architecture_with_a_part_in_ram(architecture, tmp_path):
    seed = FIRST_SEED + list(ARCHITECTURES).index(architecture)
    assert_runs(*draw_case(seed, tmp_path, architecture, offload=True), longest_prompt=2500)


@pytest.mark.parametrize("is_full", sample([False, True], 0))
def test_qwen35_with_mtp_and_the_largest_image_on_a_3090_and_a_3060(is_full, tmp_path):
    projector = write_projector("qwen3.5", tmp_path / "mmproj-F16.gguf", 5120)
    case = case_of("qwen3.5-27b-mtp", [24576, 12288], tmp_path, mtp=True, mmproj=projector)
    plan = autosplit.plan(case.model, **case.machine())
    assert 200_000 < plan.context == plan.memory_max_context
    report = assert_runs(case, plan, image=(2048, 2048), longest_prompt=None if is_full else 8192)
    assert "n_tokens = 4096" in report.log


def test_a_draft(tmp_path):
    draft = write_gguf(model_named("llama-3.2-1b"), tmp_path / "draft.gguf", words=True)
    case = case_of("llama-3-70b", [24576, 20480], tmp_path, draft=draft, cache="q8_0")
    assert_runs(case, autosplit.plan(case.model, **case.machine()))


@pytest.mark.parametrize(("chunk", "context"), [(512, 8192), (2048, 8192)])
def test_an_image_with_deeper_features(chunk, context, tmp_path):
    projector = write_projector("qwen3-vl", tmp_path / "p.gguf", 5120)
    options = {"mmproj": projector, "chunk": chunk, "context": context, "strategy": "spread"}
    case = case_of(model_named("qwen3-vl-32b", layers=12), [24576, 24576], tmp_path, **options)
    assert_runs(case, autosplit.plan(case.model, **case.machine()), image=(2048, 1024), longest_prompt=2500)


@pytest.mark.parametrize(
    ("model", "split", "override_tensor"),
    [
        # A layer's end runs on the card of the next layer with a convolution.
        ("nemotron-nano-9b", "8,49", None),
        ("granite-4-h-small", "34,7", None),
        ("lfm2-24b-a2b", "20,21", None),
        ("gpt-oss-20b", "11,14", "exps=CPU,.*=CUDA0"),  # attention follows its sinks, and copies the cache
        ("gemma-3-12b", "25,24", r"^output\.weight=CPU"),  # a tied head has the embeddings' name
        ("gemma-3-12b", "25,24", "token_embd=CUDA0"),
        ("llama-3-8b", "0,33", "token_embd=CUDA0"),
        (Model("glm4", 40, 2048, 8960, 16, 16, 32000, quant="F16"), "20,21", None),  # products in FP32
    ],
    ids=str,
)
def test_splits_that_once_failed(model, split, override_tensor, tmp_path):
    case = case_of(model, [24576, 24576], tmp_path, context=32768, override_tensor=override_tensor)
    plan = autosplit.check(case.model, split, **case.machine())
    assert_runs(case, plan, longest_prompt=2500)


@pytest.mark.parametrize(
    ("name", "options"),
    [("glm-4.5-air-mtp", {"cpu_moe": "all"}), ("qwen3.5-27b-mtp", {"override_tensor": "ffn_(up|down|gate)=CPU"})],
)
def test_mtp_with_its_weights_in_ram_has_a_buffer_on_the_first_card(name, options, tmp_path):
    case = case_of(name, [12288, 12288], tmp_path, mtp=True, context=16384, strategy="spread", **options)
    assert_runs(case, autosplit.plan(case.model, **case.machine()), longest_prompt=2500)


def test_a_buffer_that_is_largest_in_the_middle_of_a_prompt(tmp_path):
    gemma = Model("gemma", 31, 4096, 18432, 64, 16, 32000, head_dim=256, tied=True, quant="F16")
    options = {"cache": "bf16", "chunk": 256, "context": 8192, "gpu_layers": 19}
    case = case_of(gemma, [24576, 24576], tmp_path, **options)
    report = assert_runs(case, autosplit.check(case.model, "5,14", **case.machine()))
    assert "CUDA0 compute buffer size of 392.0" in report.log and report.mib("compute")[0] < 330


def test_an_approximate_graph_may_need_room_for_a_second_matrix(tmp_path):
    """This Step 3.5 has a fused projection, and its buffer on GPU 0 grows from 712 to 1,106 MiB at the first prompt."""
    case, plan = draw_case(690006, tmp_path, "step35", offload=True, plain=True, with_experts=True)
    assert_runs(case, plan, longest_prompt=4096)


def test_pipelining_is_turned_off_where_it_would_abort(tmp_path):
    """The buffers that llama.cpp reserves fit with it, so it does not retry, but its pool does not."""
    case = case_of("llama-3-8b", [24576, 24576], tmp_path, context=32768)
    pipelined = autosplit.check(case.model, "16,17", **case.machine())
    assert "-ot" not in pipelined.flags
    peak = assert_runs(case, pipelined, longest_prompt=600).peaks[0]
    short = (pipelined.gpus[0].available_bytes - peak) // MIB + 4
    aborted = case.serve([*pipelined.flags, "--fit", "off"], 600, other_mib=[short, 0])
    assert "CUDA error" in aborted.log and not aborted.gave_up_pipelining

    plan = autosplit.check(case.model, "16,17", reserve=f"{short}MB,0", **case.machine())
    assert plan.fits and "prompts may be slower" in plan.warnings[0]
    assert case.serve([*plan.flags, "--fit", "off"], 600, other_mib=[short + no_room(plan)[0], 0]).ok


@pytest.mark.parametrize(("name", "cards"), sample([("qwen3-32b", [24576, 12288]), ("gemma-4-31b", [12288, 12288])], 0))
def test_no_rival_reaches_much_further(name, cards, tmp_path):
    case = case_of(model_named(name, context=262144), cards, tmp_path)
    plan = autosplit.plan(case.model, **case.machine())
    assert not llama_rivals.fit_reaches_further(case, plan)
    assert plan.context >= 0.97 * llama_rivals.longest_of_any(case, plan)


def test_no_more_experts_in_ram_than_fit_leaves(tmp_path):
    case = case_of("qwen3-30b-a3b", [8192, 6144], tmp_path, cpu_moe="auto", context=16384, ram="64GB")
    plan = autosplit.plan(case.model, **case.machine())
    theirs = llama_rivals.run_with_fit(case, plan, plan.context)
    assert theirs.ok
    assert sum(assert_runs(case, plan).mib("model")) >= sum(theirs.mib("model"))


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
