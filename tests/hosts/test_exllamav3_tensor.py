"""ExLlamaV3's tensor parallelism in the small hosts, on described cards, and in their settings files."""

import re

import pytest
from ruamel.yaml import YAML

import autosplit
from support.checkpoints import write_snapshot_of
from tests.hosts.driver import start
from tests.hosts.test_settings import NAME, as_the_webui_reads, make_host

pytestmark = pytest.mark.slow  # each test starts the host, and a planner for each load

CARDS = ["--gpus", "8GB,6GB", "--platform", "linux"]
PARALLEL = {"tensor_parallel": True, "max_seq_len": 8192}


def tabby(models, *requests, run=CARDS):
    steps = [["api", name, settings] for name, settings in requests]
    return start("tabby", ["--model-dir", models, "--gpu-split=auto"], steps, run=run)


def webui(models, *requests):
    steps = [["api", name, {"enable_tp": True} | settings] for name, settings in requests]
    return start(
        "webui", ["--model-dir", models, "--loader", "ExLlamav3", "--gpu-split", "auto"], steps, run=CARDS, era=2026
    )


def test_tabby_gets_numbers_and_the_prediction_head_one_card(models):
    session = tabby(models, ("qwen35-v3.json", PARALLEL | {"draft_model": {"draft_mode": "mtp"}}))
    (load,) = session.loads
    assert load["tensor_parallel"] and all(load["gpu_split"]) and "of each layer" in session.log
    first, second = load["draft_model"]["draft_gpu_split"]
    assert first > load["gpu_split"][0] and second == 0


def test_nccl_costs_context_in_both_hosts(models):
    def longest(session):
        return [int(tokens) for tokens in re.findall(r"Shorten the context to [\d,]+ tokens: \S+ (\d+)", session.log)]

    too_long, backends = PARALLEL | {"max_seq_len": 131072}, ("native", "nccl")
    native, nccl = longest(
        tabby(models, *(("8b-v3.json", too_long | {"tensor_parallel_backend": b}) for b in backends))
    )
    assert native - nccl > 2 * 384 * 8  # each card's margin in MiB, and 8 tokens to the MiB
    native, nccl = longest(webui(models, *(("8b-v3.json", {"ctx_size": 131072, "tp_backend": b}) for b in backends)))
    assert native - nccl > 2 * 384 * 8


def test_the_users_numbers_stay_and_get_a_warning(models):
    session = tabby(models, ("8b-v3.json", PARALLEL | {"max_seq_len": 40960, "gpu_split": [1, 8]}))
    assert session.splits == [[1, 8]] and "your split 1,8 is left as it is" in session.log


def test_what_is_refused_is_left_to_the_host(models, tmp_path):
    latent = write_snapshot_of("latent exl3", tmp_path / "latent.json")
    session = tabby(tmp_path, (latent.name, PARALLEL))
    assert session.splits == [[]] and "latent attention" in session.log and "left to the host" in session.log
    assert webui(tmp_path, (latent.name, {})).splits == [None]
    assert tabby(models, ("8b-v3.json", PARALLEL), run=["--gpus", "24GB"]).splits == [[]]


def test_the_webui_gets_numbers(models):
    session = webui(models, ("8b-v3.json", {}))
    assert len(session.splits[0].split(",")) == 2 and "of each layer" in session.log


def test_a_profile_turns_the_mode_on_in_tabby(tmp_path, cli):
    root, models, plan = make_host(tmp_path, "tabby", "exl3", tensor_parallel=True)
    (file := models / NAME / "tabby_config.yml").write_text("model:\n  tensor_parallel_backend: nccl\n")
    assert cli("profile", "apply", "p", "--tabby", root).status == 0
    found = YAML(typ="safe").load(file)["model"]
    assert (found["tensor_parallel"], found["tensor_parallel_backend"]) == (True, "native")
    assert found["gpu_split"] == [float(number) for number in plan.split.split(",")]
    assert autosplit.plan(profile="p", gpus="2x3090", platform="linux").load_kwargs == plan.load_kwargs


def test_a_profile_turns_the_mode_on_in_a_webui_that_has_it(tmp_path, cli):
    root, models, plan = make_host(tmp_path, "webui", "exl3", tensor_parallel=True)
    assert "has no tensor parallelism" in cli("profile", "apply", "p", "--webui", root).err
    (root / "modules/shared.py").write_text("user_data --ctx-size --cache-type --enable-tp")
    assert cli("profile", "apply", "p", "--webui", root).status == 0
    found = as_the_webui_reads(models / "config-user.yaml", NAME)
    assert (found["enable_tp"], found["tp_backend"], found["gpu_split"]) == (True, "native", plan.split)
