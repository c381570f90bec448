import sys

import pytest

from autosplit import AutosplitError, plan
from autosplit.loaders.software import EXPANDABLE, find_software

ASYNC = "backend:cudaMallocAsync"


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
    ("torch", "variables", "allocator"),
    [
        ("2.9.1", {"PYTORCH_ALLOC_CONF": EXPANDABLE}, None),
        ("2.10.0", {"PYTORCH_ALLOC_CONF": EXPANDABLE}, EXPANDABLE),
        ("2.9.1", {"PYTORCH_CUDA_ALLOC_CONF": EXPANDABLE}, EXPANDABLE),
        ("2.14.1", {"PYTORCH_ALLOC_CONF": EXPANDABLE, "PYTORCH_CUDA_ALLOC_CONF": ASYNC}, ASYNC),
        ("none", {"PYTORCH_ALLOC_CONF": EXPANDABLE}, None),
        ("none", {"PYTORCH_ALLOC_CONF": ASYNC}, ASYNC),
    ],
)
def test_the_allocators_settings_are_those_that_this_torch_reads(torch, variables, allocator, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert find_software(None, {"torch": torch}).allocator == allocator


def test_a_variable_that_torch_ignores_gives_no_context_and_a_warning(snapshot, monkeypatch):
    def planned(torch):
        options = {"loader": "transformers", "gpus": "6GB", "platform": "linux", "assume": {"torch": torch}}
        return plan(snapshot("llama-3.1-8b@4 fp16"), **options)

    without = planned("2.9.0")
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", EXPANDABLE)
    old, new = planned("2.9.0"), planned("2.10.0")
    assert old.context == without.context < new.context
    assert (old.env, new.env) == ({"PYTORCH_CUDA_ALLOC_CONF": EXPANDABLE}, {})
    assert "only from 2.10" in " ".join(old.warnings) and "only from 2.10" not in " ".join(new.warnings)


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
