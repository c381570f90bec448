"""Plans for llama.cpp's -sm tensor, as users get them. tests/real_loaders/test_llama_tensor.py judges their sizes."""

import random
from itertools import product

import pytest

import autosplit
from autosplit.api.request import read_request
from autosplit.loaders.contract.sharing import NCCL_MARGIN
from autosplit.loaders.llama_cpp import CELL_STEP
from support.checkpoints.gguf_files import snapshot_of

TENSOR = {"tensor_parallel": True, "platform": "linux"}
ON_TWO = ["--tensor-parallel", "--gpus", "2x3090", "--platform", "linux"]
BOUND_BY_MEMORY = [
    ("qwen3-32b", "16GB,8GB", {}),
    ("qwen3-30b-a3b", "12GB,8GB,6GB", {"cache": "q8_0"}),
    ("gemma-4-31b", "16GB,12GB", {"cache": "q8_0"}),
    ("qwen3.5-27b-mtp", "12GB,8GB,6GB", {"mtp": True}),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return lambda name, **changes: snapshot_of(name, tmp_path_factory.mktemp("gguf") / "m.json", **changes)


def test_equal_cards_get_equal_shares(model, cli):
    path = model("llama-3-70b")
    flags = "-ngl 81 -ts 1,1 -c 8192 -ctk f16 -ctv f16 -ub 512 -sm tensor -fa on -np 1"
    assert cli("plan", path, *ON_TWO, "--context", "8k", "--print", "flags").out.strip() == flags
    assert [gpu["share"] for gpu in cli("plan", path, *ON_TWO, "--json").json["gpus"]] == [0.5, 0.5]


def test_the_faster_card_gets_more_while_there_is_room(model):
    assert autosplit.plan(model("llama-3-8b"), gpus="3090,3060 12GB", context=4096, **TENSOR).split == "3,1"


@pytest.mark.slow
def test_shares_that_do_not_fit_are_corrected(model, cli):
    command = ["check", model("gemma-4-31b"), "--tensor-parallel", "--gpus", "24GB,12GB", "--context", "32k", "--json"]
    miss = cli(*command, "-ts", "1,1")
    assert miss.status == 1 and miss.json["gpus"][1]["headroom_bytes"] < 0
    assert cli(*command, *miss.json["remedies"][0]["flags"]).status == 0


def test_the_layer_split_is_offered_where_only_it_fits(model, cli):
    miss = cli("plan", model("gemma-4-31b"), "--tensor-parallel", "--gpus", "4x8GB", "--context", "44k", "--json")
    assert miss.status == 1 and any("--no-tensor-parallel" in each["flags"] for each in miss.json["remedies"])


def test_the_layer_split_is_offered_without_nccls_margin(model, cli):
    path = model("llama-3-8b")
    cards = {"gpus": "2x4GB", "platform": "linux"}
    longest = autosplit.plan(path, **cards).context
    words = ["--gpus=2x4GB", "--platform=linux", "--tensor-parallel", f"--context={longest}", "--json"]
    assert ["--no-tensor-parallel"] in [each["flags"] for each in cli("plan", path, *words).json["remedies"]]


def test_a_card_with_no_share_still_holds_what_is_not_cut(model):
    idle = autosplit.check(model("gemma-3-12b"), "1,0", gpus="2x3090", context=4096, **TENSOR).gpus[1]
    assert idle.share == idle.cache_bytes == 0 and idle.weights_bytes > 2**29 and idle.working_bytes > 2**26


@pytest.mark.parametrize(("platform", "margin"), [("linux", NCCL_MARGIN), ("wsl2", NCCL_MARGIN), ("windows", 0)])
def test_nccl_is_allowed_for_where_llama_cpp_uses_it(platform, margin, model):
    plans = [
        autosplit.plan(model("llama-3-8b"), gpus="2x3090", platform=platform, context=4096, tensor_parallel=each)
        for each in (True, False)
    ]
    assert plans[0].gpus[0].overhead_bytes - plans[1].gpus[0].overhead_bytes == margin


@pytest.mark.parametrize(
    ("name", "changes", "options", "words"),
    [
        ("glm-4.7-flash", {}, [], "no such mode for the architecture deepseek2"),
        ("llama-3-8b", {"architecture": "deci", "uneven": {3: (None, 14336)}}, [], "layers that have no attention"),
        ("qwen3-30b-a3b", {"width": 256}, [], "only one block of their quantization wide"),
        ("step-3.5-flash-mtp", {}, [], "unless --mtp loads this file's prediction layers whole"),
        ("llama-3-8b", {}, ["--no-flash-attn"], "--no-flash-attn turns that off"),
        ("llama-3-8b", {"head_dim": 160}, [], "has none for this model's heads"),
        ("llama-3-8b", {}, ["--gpu-layers", 20], "--gpu-layers is planned in that mode only with all 33"),
        ("llama-3-8b", {}, ["--override-tensor", "ffn_up=CPU"], "--override-tensor is not planned"),
        ("llama-3-8b", {}, ["--assume", "llama-cpp=7880"], "build 7880 has no such mode"),
    ],
)
def test_refusals_give_the_cause_and_the_layer_split(name, changes, options, words, model, cli):
    result = cli("plan", model(name, **changes), *ON_TWO, *options)
    assert result.status == 2 and words in result.err and "Leave --tensor-parallel out" in result.err


def test_shares_that_abort_are_neither_chosen_nor_accepted(model):
    path, options = model("qwen3-next-80b"), {"gpus": "3x3090", **TENSOR}
    assert sum(map(int, autosplit.plan(path, **options).split.split(","))) == 8
    with pytest.raises(autosplit.AutosplitError, match="whole numbers that add up to 8"):
        autosplit.check(path, "1,1,1", **options)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "gpus", "options"), BOUND_BY_MEMORY, ids=str)
def test_every_shorter_context_fits_and_no_plain_shares_reach_further(name, gpus, options, model):
    path, options = model(name, context=2**20), {"gpus": gpus, **TENSOR, **options}
    request = read_request(path, options)
    planner, longest = request.planner, autosplit.plan(path, **options).max_context
    shorter = [longest - CELL_STEP, *random.Random(0).sample(range(CELL_STEP, longest), 20)]
    assert all(planner.fits(request.settings_at(context)) for context in [longest, *shorter])
    beyond = request.settings_at(longest + longest // 100 + CELL_STEP)
    for shares in product(range(1, 11), repeat=len(planner.budgets)):
        assert not planner.judge(beyond, ",".join(map(str, shares))).fits, shares


@pytest.mark.parametrize(("name", "gpus", "options"), BOUND_BY_MEMORY, ids=str)
def test_a_cost_never_falls_as_the_context_grows(name, gpus, options, model):
    request = read_request(model(name), {"gpus": gpus, **TENSOR, **options})
    split = ",".join("321"[: len(request.planner.budgets)])
    verdicts = [request.planner.judge(request.settings_at(context), split) for context in range(256, 70000, 256)]
    for costs in zip(*(verdict.shown.costs for verdict in verdicts), strict=True):
        totals = [cost.total for cost in costs]
        assert totals == sorted(totals)
