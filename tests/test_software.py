import sys

import pytest

from autosplit import AutosplitError
from autosplit.loaders.software import find_software


def test_releases_are_found_in_another_interpreter_without_importing_them(tmp_path, monkeypatch):
    for name in ("torch-2.0.1+cu118.dist-info", "flash_attn-2.5.7-py3.10.egg-info", "torchvision-0.15.dist-info"):
        (tmp_path / name).mkdir()
    (tmp_path / "torch.py").write_text("raise SystemExit(1)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    software = find_software(sys.executable, None)
    assert (software.version("torch"), software.release("flash-attn")) == ((2, 0, 1), "2.5.7")

    monkeypatch.setenv("EXLLAMA_NO_FLASH_ATTN", "1")
    assert find_software(sys.executable, None).has("flash-attn", beside="exllamav2") is False


@pytest.mark.parametrize("text", ["torch=2.0,flash-attn=none", "PyTorch == 2.0  flash_attn=None"])
def test_assumptions(text):
    software = find_software(None, text)
    assert (software.version("torch"), software.has("flash-attn", beside="exllamav2")) == ((2, 0), False)


@pytest.mark.parametrize(
    ("python", "assume", "words"),
    [
        (None, "troch=2", "Did you mean torch?"),
        (None, "torch", "needs a release"),
        ("/no/python", None, "no interpreter"),
    ],
)
def test_mistakes(python, assume, words):
    with pytest.raises(AutosplitError) as error:
        find_software(python, assume)
    assert words in str(error.value)
