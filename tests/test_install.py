"""The command as users get it: in a new environment, away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
pytestmark = pytest.mark.network


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_installed_command_plans(origin, tmp_path):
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
    assert "torch" not in run(scripts / "pip", "freeze", cwd=tmp_path)
