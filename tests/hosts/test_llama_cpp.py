"""`auto` for llama.cpp: on llama-server's command line, and in the small web UI."""

import shutil

import pytest
from ruamel.yaml import YAML

import autosplit
from support.checkpoints.gguf_files import TINY, model_named, write_gguf
from tests.hosts.driver import CARDS, SMALL, start

pytestmark = pytest.mark.slow  # each test starts the host, and a planner for each load

MACHINE = {"gpus": "2x3090", "platform": "linux"}
SMALL_CARDS = ["--gpus", "8GB,6GB", "--platform", "linux"]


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
    result, words = server("llama-3-70b", "-ts auto -c 8192 --lora x.gguf")
    assert words == "-c 8192 --lora x.gguf" and "with --lora" in result.err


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
    flags = ["--model", "qwen3-30b-a3b.json", "--tensor-split", "auto", "--gpu-layers", 49]
    remedy = next(line for line in webui(models, *flags, run=SMALL_CARDS).log.splitlines() if "n-cpu-moe=" in line)
    assert webui(models, *flags, *remedy.rpartition(": ")[2].split(), run=SMALL_CARDS).loads[0]["gpu_layers"] == 49


def test_the_webui_gets_the_rest_of_a_plan_as_extra_flags_for_one_load(models):
    flags = ["--model", "qwen3-30b-a3b.json", "--tensor-split", "auto", "--extra-flags", "jinja,temp=0.5"]
    steps = [["pick", "gemma-3-12b.json"], ["click"]]
    session = webui(models, *flags, steps=steps, run=["--gpus", "12GB,6GB"])
    first, second = (" ".join(step["flags"]) for step in session.steps("server"))
    assert first.startswith("--jinja --temp 0.5 ") and "--n-cpu-moe " in first and "system RAM holds" in session.log
    assert second.startswith("--jinja --temp 0.5") and "--n-cpu-moe" not in second and "exps" not in second


def test_the_webuis_projector_draft_and_mtp_are_planned(models):
    def flags_for(model, *flags):
        session = webui(models, "--model", f"{model}.json", "--tensor-split", "auto", *flags)
        assert " gets " in session.log, session.log
        return " ".join(session.steps("server")[0]["flags"])

    assert "--mmproj-device CUDA" in flags_for("gemma-3-12b", "--mmproj", "vision/mmproj-F16.gguf")
    drafted = flags_for("llama-3-70b", "--model-draft", "llama-3.2-1b.json")
    assert "--spec-type draft-simple --device-draft CUDA" in drafted and "--model-draft" not in drafted
    mtp = ["--model", "qwen3.5-27b-mtp.json", "--tensor-split", "auto", "--ctx-size", 0]
    contexts = [
        webui(models, *mtp, "--spec-type", kind, run=["--gpus", "2x3060"]).loads[0]["context"]
        for kind in ("none", "draft-mtp")
    ]
    assert contexts[1] < contexts[0]


def test_the_webui_keeps_the_reserve_when_it_is_left_to_fit(models):
    flags = ["--model", "gemma-3-12b.json", "--tensor-split", "auto", "--extra-flags", "moe-cache-mib=100"]
    session = webui(models, *flags, run=[*CARDS, "--reserve", "2GiB,0"])
    assert session.steps("server")[0]["flags"] == ["--moe-cache-mib", "100", "--fit-target", "2176,512"]


def test_the_webui_keeps_the_reserve_for_numbers_that_cannot_be_checked(models):
    flags = ["--model", "gemma-3-12b.json", "--tensor-split", "1,1", "--ctx-size", 0]
    session = webui(models, *flags, run=[*CARDS, "--reserve", "2GiB,0"])
    assert session.steps("server")[0]["flags"] == ["--fit-target", "2176,512"] and session.splits == ["1,1"]
    assert "With --tensor-split 1,1, llama.cpp may not keep" in session.log


def test_a_profile_keeps_the_webui_from_turning_mtp_on(tmp_path, cli):
    root = shutil.copytree(SMALL / "webui", tmp_path / "webui")
    file = write_gguf(model_named("qwen3.5-27b-mtp"), root / "user_data/models/m.gguf")
    autosplit.save_profile("p", autosplit.plan(file, context=4096, **MACHINE))
    assert cli("profile", "apply", "p", "--webui", root).status == 0
    assert "spec_type: none" in file.with_name("config-user.yaml").read_text()
    autosplit.save_profile("q", autosplit.plan(file, context=4096, cache="q8_0/q4_0", **MACHINE))
    assert "cannot hold the q8_0/q4_0 cache" in cli("profile", "apply", "q", "--webui", root).err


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
