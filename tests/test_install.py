"""The command as users get it: in a new environment, away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import requires
from pathlib import Path

import pytest

from support.checkpoints import write_folder
from support.hub_server import HubServer
from tests.hosts.driver import SMALL

ROOT = Path(__file__).parent.parent
pytestmark = pytest.mark.network


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_installed_command_plans_and_compares(origin, tmp_path):
    scripts = tmp_path / "env" / ("Scripts" if os.name == "nt" else "bin")
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    if origin == "wheel":
        run(scripts / "pip", "wheel", "--quiet", "--no-deps", ROOT, cwd=tmp_path)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        requirement = f"git+{ROOT.as_uri()}"
    run(scripts / "pip", "install", "--quiet", requirement, cwd=tmp_path)

    model = shutil.copy(ROOT / "configs/models/guanaco-65b-gptq.json", tmp_path)
    plan = run(scripts / "autosplit", "plan", model, "--gpus", "2x3090", "--loader", "exllama", "--json", cwd=tmp_path)
    assert [gpu["layers"] for gpu in json.loads(plan)["gpus"]] == [41, 39]
    quants = shutil.copytree(ROOT / "configs/models/qwen3.5-27b", tmp_path / "quants")
    choices = json.loads(run(scripts / "autosplit", "compare", quants, "--gpus", "3090,3060", "--json", cwd=tmp_path))
    assert {each["quant"] for each in choices["choices"] if each["fits"]} == {"Q3_K_M", "Q4_K_M", "Q6_K", "Q8_0"}
    assert "torch" not in run(scripts / "pip", "freeze", cwd=tmp_path)


def test_the_oldest_dependencies_that_we_allow(tmp_path, cli, monkeypatch):
    scripts = tmp_path / "env" / ("Scripts" if os.name == "nt" else "bin")
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    oldest = [each.replace(">=", "==") for each in requires("autosplit") if "extra ==" not in each]
    assert all("==" in each for each in oldest)
    run(scripts / "pip", "install", "--quiet", ROOT, *oldest, cwd=tmp_path)

    def autosplit(*words):
        return run(scripts / "autosplit", *words, cwd=tmp_path)

    model, options = write_folder("tiny exl3", tmp_path / "model"), ["--gpus", "2x3060", "--json"]
    expected = cli("plan", model, *options).json["gpus"]
    assert json.loads(autosplit("plan", model, *options, "--save", "daily"))["gpus"] == expected
    assert json.loads(autosplit("plan", "--profile", "daily", *options))["gpus"] == expected
    hub = HubServer({"main": model})
    monkeypatch.setenv("HF_ENDPOINT", hub.endpoint)
    monkeypatch.setenv("no_proxy", "*")
    try:
        assert json.loads(autosplit("plan", "some/model", *options))["gpus"] == expected
    finally:
        hub.stop()

    tabby = shutil.copytree(SMALL / "tabby", tmp_path / "tabby")
    (tabby / "config.yml").write_text(f"model:\n  model_dir: {tmp_path}\n")
    autosplit("profile", "apply", "daily", "--tabby", tabby)
    assert "gpu_split" in (model / "tabby_config.yml").read_text()
    assert "--context" in autosplit("plan", "--help")
    missing = subprocess.run([scripts / "autosplit", "inspect"], capture_output=True, text=True)
    mistyped = subprocess.run([scripts / "autosplit", "compare", "--json", "--nope"], capture_output=True, text=True)
    assert (mistyped.returncode, json.loads(mistyped.stdout)["error"]["kind"]) == (2, "bad_input")
    assert missing.returncode == 2 and "Traceback" not in missing.stderr
