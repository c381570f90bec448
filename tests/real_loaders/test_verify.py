"""`autosplit verify`, from an environment that has neither torch nor a loader."""

import json
from pathlib import Path

import pytest

from support.checkpoints import GUANACO, write_folder
from support.rig.harness import MIB, PYTHON, program_environment, run_command, run_verify
from tests.real_loaders.cases import sample

pytestmark = pytest.mark.rig
TWO_3090S = [24576, 24576]


def verify(environment, *args):
    return run_verify(environment, *args, "--python", PYTHON)


def test_a_costly_context_fails_once_and_then_is_planned_for(folder):
    model = folder("llama-3.3-70b exl2 --bits 4.65")
    environment = program_environment(TWO_3090S, context_mib=1200)
    failed = run_command(environment, "verify", model, "--python", PYTHON)
    text = " ".join(failed.stdout.split())
    assert failed.returncode == 1 and "ran out of memory while" in text
    assert "CUDA took 1,200 MiB on GPU 0 and 1,200 MiB on GPU 1, where the plan allowed 512 MiB" in text
    assert max(map(len, failed.stdout.splitlines())) <= 80

    passed = verify(environment, model)
    assert passed["ok"] and [gpu["measured_overhead_bytes"] for gpu in passed["gpus"]] == [1200 * MIB] * 2

    # A later, smaller measurement changes nothing; another driver, or described cards, know nothing of either.
    assert verify(program_environment(TWO_3090S, context_mib=200), folder("tiny gptq"))["ok"]
    for variables, more, mib in (
        ({}, [], 1264),
        ({"VGPU_DRIVER_VERSION": "1.0"}, [], 512),
        ({}, ["--gpus", "2x3090"], 696),
    ):
        plan = json.loads(run_command(environment | variables, "plan", model, "--json", *more).stdout)
        assert plan["gpus"][0]["overhead_bytes"] == mib * MIB


@pytest.mark.parametrize("loader", sample(["exllama", "exllamav2"], 1))
def test_predicted_is_close_to_measured_and_a_profile_records_it(loader, folder):
    environment = program_environment(TWO_3090S, peer="corrupt")
    options = ["--loader", loader, "--overhead", "300MB", "--python", PYTHON]
    run_command(environment, "plan", folder(GUANACO), *options, "--save", "big")
    report = verify(environment, "--profile", "big")
    assert report["ok"] and [copy["result"] for copy in report["peer_copies"]] == ["corrupt"] * 2
    for gpu in report["gpus"]:
        assert abs(gpu["predicted_peak_bytes"] - gpu["measured_peak_bytes"]) < 100 * MIB
    assert json.loads(run_command(environment, "profile", "show", "big", "--json").stdout)["verified"]


def test_the_json_of_a_failure_has_no_paths(tmp_path):
    model = write_folder("tiny exl2 --no-values", tmp_path / "Jane Doe" / "tiny")
    (model / "generation_config.json").mkdir()  # the loader's error names this path
    report = verify(program_environment([8192]), model)
    assert not report["ok"] and "IsADirectoryError" in report["error"]
    for private in ("Jane", "Doe", tmp_path.name, str(PYTHON.parent), str(Path.home()), "GPU-0"):
        assert private not in json.dumps(report)


def test_a_missing_loader_gets_its_install_command(folder):
    done = run_command(program_environment([8192]), "verify", folder("tiny exl2"))
    assert done.returncode == 2 and "pip install exllamav2" in done.stderr and "--python" in done.stderr
