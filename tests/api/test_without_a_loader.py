"""What applying a plan does before any loader is imported. The rest is in tests/real_loaders."""

import ast
import sys

import pytest

import autosplit
from autosplit.adapters.table import ADAPTERS
from autosplit.api.request import read_request
from autosplit.api.verification import GpuMeasurement, Verification, _conclusion
from autosplit.loaders import LOADERS
from support.checkpoints import GUANACO, write_folder
from support.checkpoints.gguf_files import TINY, write_gguf


def test_every_loader_has_an_adapter():
    assert set(ADAPTERS) == set(LOADERS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loader", "command"),
    [("exllama", "--no-deps exllama"), ("exllamav2", "install exllamav2"), ("autogptq", "install auto-gptq")],
)
def test_a_missing_loader_gets_its_install_command(loader, command, folder, monkeypatch):
    monkeypatch.setitem(sys.modules, ADAPTERS[loader].package, None)
    with pytest.raises(autosplit.AutosplitError, match=command):
        autosplit.load(folder("tiny gptq"), loader=loader, gpus="3090")


def test_a_snapshot_cannot_be_loaded(snapshot):
    with pytest.raises(autosplit.AutosplitError, match="no weights"):
        autosplit.load(snapshot("tiny gptq"), gpus="3090")


def test_kwargs(snapshot):
    plan = autosplit.plan(snapshot("tiny gptq"), gpus="3060,3090", context=512, batch=4)
    assert (plan.load_kwargs, plan.cache_kwargs) == ({"gpu_split": [0, 24]}, {"batch_size": 4, "max_seq_len": 512})
    pooled = autosplit.plan(snapshot("tiny gptq"), gpus="3090", context=512, batch=4, cache_tokens=1024)
    assert pooled.cache_kwargs == {"batch_size": 1, "max_seq_len": 1024}
    with pytest.raises(autosplit.DoesNotFit):
        autosplit.check(snapshot(GUANACO), "24,24", gpus="2x3090").configure(object())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpus", "peer_fix", "carried"), [("2x3090", "auto", True), ("2x3090", False, False), ("48GB", "auto", False)]
)
def test_flags_and_snippets_carry_the_peer_fix_for_untested_pairs(gpus, peer_fix, carried, snapshot):
    def plan(loader, form="gptq"):
        return autosplit.plan(
            snapshot(f"llama-7b@4 {form}"), gpus=gpus, peer_fix=peer_fix, loader=loader, strategy="spread"
        )

    v1, v2, v3 = plan("exllama"), plan("exllamav2"), plan("exllamav3", "exl3")
    assert ("EXLLAMA_NO_P2P_COPY" in v3.env) == ("EXLLAMA_NO_P2P_COPY" in v3.to_python()) == carried
    assert ("copy_through_host(model)" in plan("autogptq").to_python()) == carried
    assert ("--gpu_peer_fix" in v1.flags) == ("gpu_peer_fix = True" in v1.to_python()) == carried
    assert ("tested_peer_copy" in v2.to_python()) == carried


@pytest.mark.parametrize("loader", LOADERS)
def test_a_path_stays_text_in_the_snippet(loader, tmp_path, cli):
    model = tmp_path / "it's {x}'); 模型 #"
    if loader == "llama.cpp":
        write_gguf(TINY, model / "tiny.gguf")
    else:
        write_folder("tiny exl3" if loader == "exllamav3" else "tiny gptq", model)
    program = ast.parse(cli("plan", model, "--gpus", "3090", "--loader", loader, "--print", "python").out)
    texts = [node.value for node in ast.walk(program) if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    paths = [text for text in texts if "模型" in text]
    assert paths and all(text.startswith(str(model)) for text in paths)


@pytest.mark.parametrize(
    "path", ["/home/Jane Doe/m", "~/Jane/m", r"C:\Users\Jane Doe\m", "D:/Jane/m", r"\\nas\Jane\m", "/Édith Jane/m"]
)
def test_a_verification_hides_paths_but_not_web_addresses(path, snapshot):
    plan = autosplit.plan(snapshot("tiny gptq"), gpus="3090")
    error = f"No such file: '{path}'. See https://pytorch.org/docs/stable and/or retry"
    cleaned = Verification(False, "", error, plan, [], [], {}, []).to_dict()["error"]
    assert cleaned == "No such file: '<path>'. See https://pytorch.org/docs/stable and/or retry"


@pytest.mark.parametrize(("platform", "ok"), [("windows", False), ("linux", True)])
def test_a_peak_above_the_free_memory_means_a_spill_on_windows(platform, ok, snapshot):
    request = read_request(snapshot("tiny gptq"), {"gpus": "3090", "platform": platform})
    gpu = GpuMeasurement(0, "RTX 3090", 23000, 22900, 23500, 600, 1200)
    assert _conclusion(request, [gpu], {"phase": "generating a token"})[0] is ok
