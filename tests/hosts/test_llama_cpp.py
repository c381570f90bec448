"""`auto` for llama.cpp: on llama-server's command line, and in the small web UI."""

import shutil

import pytest
from ruamel.yaml import YAML

import autosplit
from autosplit.hosts import launch
from support.checkpoints.gguf_files import TINY, write_gguf
from tests.hosts.driver import CARDS, SMALL, start

MACHINE = {"gpus": "2x3090", "platform": "linux"}
SMALL_CARDS = ["--gpus", "8GB,6GB", "--platform", "linux"]


@pytest.fixture
def server(cli, monkeypatch, models):
    """The result of the command, and the words that the server would be started with."""
    started = []
    monkeypatch.setattr(launch, "_find", str)
    monkeypatch.setattr(launch, "_start", lambda program, command, environment: started.append(command) or 0)

    def run(name, flags, run=CARDS):
        result = cli("run", *run, "--", "bin/llama-server", "-m", models / f"{name}.json", *flags.split())
        return result, " ".join(started.pop()[3:]) if started else None

    return run


def test_the_word_becomes_the_plans_flags(server, models):
    plan = autosplit.plan(models / "llama-3-70b.json", context=8192, cache="q4", batch=2, chunk=256, **MACHINE)
    flags = "--port 1 -ngl 99 -c 16384 -np 2 -fa --cache_type_k q4_0 -ctv q4_0 -b 256 --tensor-split=AUTO --jinja"
    assert server("llama-3-70b", flags)[1] == f"--port 1 -b 256 --jinja {' '.join(plan.flags)}"


def test_only_a_context_that_nobody_chose_is_shortened(server, monkeypatch):
    result, words = server("llama-3-70b", "-ts auto")
    assert "-np 4 -kvu" in words and "so this load uses a context of" in result.err
    monkeypatch.setenv("LLAMA_ARG_CTX_SIZE", "65536")
    result, words = server("llama-3-70b", "-ts auto -np 2")
    assert (result.status, words) == (1, None)
    remedies = [line.rpartition(": ")[2] for line in result.err.splitlines() if ": -" in line]
    assert len(remedies) > 1 and all(server("llama-3-70b", f"-ts auto -np 2 {flags}")[1] for flags in remedies)


def test_numbers_and_what_is_not_planned_are_left_alone(server):
    result, words = server("llama-3-70b", "-c 8192 -ts 3,1")
    assert words == "-c 8192 -ts 3,1" and "will not fit" in result.err
    result, words = server("llama-3-70b", "-ts auto -c 8192 -ot exps=CPU")
    assert words == "-c 8192 -ot exps=CPU" and "--override-tensor" in result.err


def test_a_profile_gives_what_the_command_leaves_out(server, models):
    plan = autosplit.plan(models / "llama-3-70b.json", context=4096, cache="q8", chunk=256, gpu_layers=70, **MACHINE)
    autosplit.save_profile("p", plan)
    assert server("llama-3-70b", "-ts profile:p")[1] == " ".join(plan.flags)


def test_a_profile_gives_the_model_too_and_a_typo_is_caught(server, cli, models):
    autosplit.save_profile("p", autosplit.plan(models / "gemma-3-12b.json", **MACHINE))
    assert "gemma-3-12b gets" in cli("run", *CARDS, "--", "llama-server", "-ts", "profile:p").err
    assert "Did you mean auto?" in server("gemma-3-12b", "-ts atuo")[0].err


def webui(models, *flags, steps=(), run=CARDS):
    return start("webui", ["--model-dir", models, "--loader", "llama.cpp", *flags], steps, run=run, era=2026)


@pytest.mark.parametrize("flag", ["--gpu-split", "--tensor-split"])
def test_the_webui_gets_all_three_for_its_own_ubatch(flag, models):
    steps = [["api", "llama-3-70b.json", {"ctx_size": 65536}], ["api", "gemma-3-12b.json", {"tensor_split": "1,1"}]]
    session = webui(models, "--model", "llama-3-70b.json", "--ctx-size", 0, flag, "auto", steps=steps)
    plan = autosplit.plan(models / "llama-3-70b.json", chunk=1024, **MACHINE)
    assert session.loads == [
        {"load": "llama-3-70b.json", "split": plan.split, "context": plan.context, "gpu_layers": 81},
        {"load": "gemma-3-12b.json", "split": "1,1", "context": 0, "gpu_layers": -1},
    ]
    refused = session.steps("api")[0]
    assert refused["loaded"] == "llama-3-70b.json" and "--gpu-layers" in refused["result"][1]


def test_the_webuis_remedy_for_experts_works(models):
    flags = ["--model", "qwen3-30b-a3b.json", "--tensor-split", "auto"]
    remedy = next(line for line in webui(models, *flags, run=SMALL_CARDS).log.splitlines() if "n-cpu-moe=" in line)
    assert webui(models, *flags, *remedy.rpartition(": ")[2].split(), run=SMALL_CARDS).loads[0]["gpu_layers"] == 49


def test_a_profile_as_the_webuis_settings(tmp_path, cli):
    root = shutil.copytree(SMALL / "webui", tmp_path / "webui")
    file = write_gguf(TINY, root / "user_data/models/tiny+.gguf")
    plan = autosplit.plan(file, strategy="spread", cache="q8", **MACHINE)
    autosplit.save_profile("p", plan)
    assert cli("profile", "apply", "p", "--webui", root).status == 0
    values = {
        "loader": "llama.cpp",
        "tensor_split": plan.split,
        "ctx_size": 4096,
        "gpu_layers": 5,
        "cache_type": "q8_0",
    }
    values |= {"ubatch_size": 512, "parallel": 1, "cpu_moe": False}
    assert YAML(typ="safe").load(file.with_name("config-user.yaml")) == {r"tiny\+\.gguf$": values}
