"""Benchmarks that cannot run say why, and stop."""

import os
import subprocess
import sys

import pytest

from autosplit import AutosplitError
from support.rig import harness, random_cases


@pytest.mark.slow
@pytest.mark.parametrize("words", ["accuracy 1 1", "llama_cpp 1 1", "llama_7880 1 1", "speed"])
def test_without_a_rig(words, tmp_path):
    command = [sys.executable, "-m", *f"benchmarks.{words}".split()]
    environment = os.environ | {"AUTOSPLIT_RIG": str(tmp_path)}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=harness.ROOT, timeout=60)
    (message,) = done.stderr.splitlines()
    assert done.returncode == 1
    assert message.startswith("There is no rig") and "run.py test-rig" in message


def test_drawing_ends_when_every_model_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(harness, "PYTHON", tmp_path / "python")
    monkeypatch.setattr(random_cases, "MOST_REFUSALS", 2)
    with pytest.raises(AutosplitError, match="no interpreter"):
        random_cases.draw_case(0, tmp_path, "exllama")
