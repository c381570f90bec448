"""The hook in the small TabbyAPI, on described cards."""

import re

import pytest

import autosplit
from support.checkpoints import write_snapshot_of
from tests.hosts.driver import CARDS, start

pytestmark = pytest.mark.slow  # each test starts the host, and a planner for each load

SMALL_CARDS = ["--gpus", "6GB,6GB", "--platform", "linux"]


def tabby(models, *flags, steps=(), run=SMALL_CARDS, **settings):
    return start("tabby", ["--model-dir", models, *flags], steps, run=run, **settings)


def test_every_load_without_numbers_is_planned(models):
    draft = {"draft_model_name": "draft", "draft_model_dir": str(models)}
    steps = [
        ["api", "32b-v3.json", {"max_seq_len": 32768, "cache_size": 4096, "draft_model": draft}],
        ["api", "8b-v3.json", {"max_seq_len": 4096, "gpu_split": [1, 1]}],
        ["api", "32b-v3.json", {"tensor_parallel": True, "cpu_moe_offload_layers": "auto"}],
    ]
    session = tabby(models, "--model-name", "8b-v3.json", "--gpu-split", "auto", "--max-seq-len", 8192, steps=steps)
    first, second, numbers, parallel = session.loads
    assert all(first["gpu_split"]) and all(second["gpu_split"]) and first["gpu_split"] != second["gpu_split"]
    assert (second["max_seq_len"], len(second["draft_model"]["draft_gpu_split"])) == (4096, 2)
    assert (numbers["gpu_split"], parallel["gpu_split"]) == ([1, 1], [])
    assert all(words in session.log for words in ("your split 1,1", "tensor parallelism", "cudaMallocAsync"))


def test_the_default_context_is_not_stretched_by_yarn(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
    model = write_snapshot_of("tiny exl3", tmp_path / "yarn.json", max_position_embeddings=2048, rope_scaling=yarn)
    assert autosplit.plan(model, gpus="6GB").model_max_context == 8192
    (load,) = tabby(tmp_path, "--model-name", model.name, "--gpu-split", "auto").loads
    assert (load["max_seq_len"], load["cache_size"]) == (2048, 2048)


def test_offloading_that_we_do_not_plan_is_not_refused(models):
    offloads = [{"cpu_moe_split_experts": 100}, {"vision": True, "vision_offload": True}]
    session = tabby(models, "--gpu-split=auto", steps=[["api", "32b-v3.json", each] for each in offloads])
    assert session.splits == [[], []] and session.log.count("in system RAM. This load is left") == 2


def test_a_prediction_head_gets_the_models_split_and_a_cache_type_of_its_own(models):
    def request(cache):
        return ["api", "qwen35-v3.json", {"draft_model": {"draft_mode": "mtp", "draft_cache_mode": cache}}]

    def longest(cache):
        (step,) = tabby(models, "--gpu-split=auto", steps=[request(cache)], run=["--gpus", "10GB"]).steps("api")
        return int(re.search(r"Shorten the context to [\d,]+ tokens: max_seq_len: (\d+)", step["result"])[1])

    assert longest("Q4") > longest("FP16")
    (load,) = tabby(models, "--gpu-split=auto", steps=[request("FP16")], run=[*SMALL_CARDS, "--fit-context"]).loads
    assert load["draft_model"]["draft_gpu_split"] == load["gpu_split"] != []


def test_experts_in_ram_are_planned_offered_and_chosen(models):
    def session(*flags, **settings):
        steps = [["api", "qwen35-experts-v3.json", {"max_seq_len": 8192, **settings}]]
        return tabby(models, *flags, steps=steps, run=["--gpus", "4GB,4GB", "--platform", "linux", "--ram", "64GB"])

    refusal = session("--gpu-split=auto").steps("api")[0]["result"]
    layers = int(re.search(r"cpu_moe_offload_layers: (\d+) under `model:` in", refusal)[1])
    assert session("--gpu-split=auto", cpu_moe_offload_layers=layers).steps("api")[0]["result"] == "finished"
    assert "does not fit" in session("--gpu-split=auto", cpu_moe_offload_layers=layers - 1).steps("api")[0]["result"]
    for chosen in (session("--cpu-moe-offload-layers", "auto"), session(cpu_moe_offload_layers="auto")):
        assert chosen.loads[0]["cpu_moe_offload_layers"] == layers and all(chosen.loads[0]["gpu_split"])
    left_to_tabby = session(cpu_moe_offload_layers="auto", tensor_parallel=True)
    assert left_to_tabby.loads[0]["cpu_moe_offload_layers"] == 0


def test_a_miss_keeps_the_working_model_and_its_remedies_work(models):
    session = tabby(
        models, "--gpu-split=auto", steps=[["api", "ring.json", {"max_seq_len": 2048}], ["api", "8b-v3.json"]]
    )
    refused = session.steps("api")[1]
    assert refused["loaded"] == "ring.json" and "131,072 tokens" in refused["result"]
    lines = [line.partition(": ")[2] for line in refused["result"].splitlines() if "max_seq_len: " in line]
    remedies = [{k: int(v) if v.isdigit() else v for k, v in re.findall(r"(\w+): (\w+)", line)} for line in lines]
    again = tabby(models, "--gpu-split=auto", steps=[["api", "8b-v3.json", remedy] for remedy in remedies])
    assert [step["result"] for step in again.steps("api")] == ["finished"] * 2


def test_one_request_at_a_time_is_offered_where_each_has_a_ring_cache(models):
    def outcomes(*requests, **settings):
        steps = [["api", *request] for request in requests]
        session = tabby(models, "--gpu-split=auto", steps=steps, run=["--gpus", "4GB,4GB"], **settings)
        return [step["result"] for step in session.steps("api")]

    ring, plain = outcomes(["gemma4-v3.json"], ["8b-v3.json"])
    assert "does not fit" in plain and "max_batch_size" not in plain
    remedy = next(line for line in ring.splitlines() if "max_batch_size: 1" in line)
    assert remedy.endswith(str(models / "gemma4-v3.json" / "tabby_config.yml"))
    keys = {key: int(value) for key, value in re.findall(r"(\w+): (\d+)", remedy)}
    longer = ["gemma4-v3.json", {"max_seq_len": keys["max_seq_len"]}]
    assert f"keep {keys['max_seq_len']:,} tokens: max_batch_size: 1 under" in outcomes(longer)[0]
    assert outcomes(["gemma4-v3.json"], config={"gemma4-v3.json": keys}) == ["finished"]


def test_a_miss_that_waits_for_another_load_keeps_that_model(models):
    requests = [["ring.json", {"max_seq_len": 2048}], ["8b-v3.json"]]
    step = tabby(models, "--gpu-split=auto", steps=[["together", *requests]]).steps("together")[0]
    assert step["loaded"] == "ring.json" and "still in place" in step["result"][1]


def test_a_miss_at_start_up_has_no_traceback(models):
    session = tabby(models, "--model-name", "8b-v3.json", "--gpu-split", "auto")
    assert (
        (session.status, session.loads) == (1, []) and "--fit-context" in session.log and "Traceback" not in session.log
    )


def test_fit_context_leaves_a_margin_for_cuda_malloc_async(models):
    def fitted(*flags):
        load = tabby(models, "--model-name", "8b-v3.json", *flags, run=["--fit-context", *SMALL_CARDS]).loads[0]
        assert load["max_seq_len"] == load["cache_size"]
        return load["cache_size"]

    assert 8192 < fitted() <= fitted("--cuda-malloc-async", "false") - 2 * 2048  # 256 MiB a card, at 128 KiB a token


def test_without_the_flag_only_a_models_own_auto_is_planned(models):
    steps = [["api", name, {"max_seq_len": 2048}] for name in ("8b-v3.json", "ring.json")]
    session = tabby(models, steps=steps, run=CARDS, config={"ring.json": {"gpu_split": "auto"}})
    assert session.splits == [[], [24, 0]]
