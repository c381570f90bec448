"""Hub reads, against a small server on loopback that answers as the hub does."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from dataclasses import replace
from functools import partial

import pytest
from huggingface_hub import constants, snapshot_download

from autosplit import AutosplitError
from autosplit.profiler import read_model
from autosplit.profiler.sources import hub, hub_client, source
from support.checkpoints.gguf_files import TINY, write_gguf
from support.hub_server import EXPIRED_TOKEN


def message(*args):
    with pytest.raises(AutosplitError) as error:
        read_model(*args)
    return str(error.value)


def test_headers_are_read_in_parallel_and_nothing_more(server):
    local, steps = read_model(server.branches["4.0bpw"]), []
    count = len(local.headers.files)
    server.meeting = threading.Barrier(count)
    remote = read_model("some/model", "4.0bpw", lambda *step: steps.append(step))
    assert remote.headers.files == local.headers.files and count > 2
    files = [server.branches["4.0bpw"] / name for name in local.headers.files]
    headers = sum(int.from_bytes(file.read_bytes()[:8], "little") for file in files)
    assert server.sent - headers < 5000  # config.json and the list of files
    assert steps == [(done, count) for done in range(count + 1)]


@pytest.mark.parametrize("status", [302, 307, 308])
def test_the_token_goes_to_the_hub_alone(server, status):
    server.redirect_status = status
    read_model("some/model", "4.0bpw")
    assert (server.tokens["resolve"], server.tokens["cdn"]) == ({"Bearer hf_test"}, {None})


def test_a_token_that_may_not_be_sent(server, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    read_model("some/model", "4.0bpw")
    assert set().union(*server.tokens.values()) == {None}


def test_an_expired_token_is_named(server, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", EXPIRED_TOKEN)
    assert "rejects your token" in message("some/model")


def test_a_long_list_of_files_is_read_to_its_end(server):
    server.page_size = 2
    assert read_model("some/model", "4.0bpw").nbytes == read_model(server.branches["4.0bpw"]).nbytes


@pytest.mark.parametrize("model", ["some/model:4.0bpw", "https://huggingface.co/some/model/tree/4.0bpw"])
def test_a_branch_in_the_name(server, model):
    assert read_model(model).name == "model (4.0bpw)"


def test_ignored_ranges_and_passing_failures(server, pauses):
    server.honours_ranges, server.failures = False, [(429, {"Retry_After": 5}), (503, {})]
    assert read_model("some/model", "4.0bpw").nbytes == read_model(server.branches["4.0bpw"]).nbytes
    assert max(pauses) >= 5


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["some/model"], "--revision 4.0bpw"),
        (["some/model", "5.0bpw"], "no branch, tag or commit '5.0bpw'. Its other branches are 4.0bpw and main"),
        (["some/gated", "4.0bpw"], "is gated"),
        (["some/typo"], "was not found"),
    ],
)
def test_each_refusal_has_its_own_message(server, args, words):
    assert words in message(*args)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["stall", "trickle", "trickled headers", "drop"])
def test_a_bad_connection_gets_one_message_and_not_a_wait_for_each_file(server, fault, folder, monkeypatch):
    monkeypatch.setattr(hub_client, "TIMEOUT_SECONDS", 0.7)
    monkeypatch.setattr(source, "_READERS", 1)
    server.fault = fault
    assert message("some/model", "4.0bpw").count("cannot be reached") == len(set(server.faulty)) == 1


def test_a_lasting_rate_limit(server):
    server.failures = [(429, {})] * 20
    assert "limiting requests" in message("some/model", "4.0bpw")


@pytest.mark.skipif(os.name == "nt", reason="needs signals")
def test_ctrl_c_ends_a_stalled_read_quietly(server):
    server.fault = "stall"
    command = [sys.executable, "-m", "autosplit", "plan", "some/model:4.0bpw", "--gpus", "3090"]
    variables = os.environ | {"HF_ENDPOINT": server.endpoint, "HF_HUB_OFFLINE": "0"}
    interruptible = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job inherits it ignored
    with subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, preexec_fn=interruptible) as child:
        while not server.faulty and child.poll() is None:
            server.over.wait(0.02)
        child.send_signal(signal.SIGINT)
        assert (child.communicate(timeout=hub_client.TIMEOUT_SECONDS / 2)[1], child.returncode) == (b"", 130)


@pytest.fixture
def quants(server):
    model, root = replace(TINY, vocabulary=40_000), server.branches["main"]
    write_gguf(replace(model, quant="Q2_K"), root / "tiny-Q2_K.gguf", words=True)
    write_gguf(model, root / "tiny-Q4_K_M.gguf", words=True)
    write_gguf(replace(model, quant="F32"), root / "F32" / "tiny-F32.gguf", parts=2, words=True)
    (root / "mmproj-F16.gguf").write_bytes(b"junk")
    return root


@pytest.mark.slow
def test_each_quant_is_listed_with_whether_it_fits(server, quants, cli):
    options = ["--gpus", "4GB", "--overhead", "0", "--context", 4096]
    free = cli("plan", "some/model:q4_k_m", *options, "--json").json["gpus"][0]["headroom_bytes"]
    server.sent = 0
    listing = cli("plan", "some/model", *options, "--reserve", f"{free}B", "--json")
    rows = [(each["name"], each["fits"], each["max_context"]) for each in listing.json["quants"]]
    assert rows == [("tiny-Q2_K", True, 4096), ("tiny-Q4_K_M", True, 4096), ("tiny-F32", False, 0)]
    assert server.sent < 1_200_000  # one vocabulary of 0.6 MB, and not three
    assert "some/model:Q2_K" in cli("plan", "some/model", *options).words


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["some/model:F32", "https://huggingface.co/some/model/blob/main/F32/tiny-F32-00002-of-00002.gguf"]
)
def test_a_split_quant_in_a_folder(quants, name):
    assert read_model(name).nbytes == read_model(quants / "F32").nbytes
    assert "It has tiny-Q2_K, tiny-Q4_K_M and tiny-F32" in message("some/model:Q6_K")


def files_in(path):
    return {file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file()}


@pytest.mark.slow
def test_only_the_chosen_quant_is_downloaded(quants):
    parts = {f"F32/tiny-F32-0000{part}-of-00002.gguf" for part in (1, 2)}
    assert files_in(hub.download(read_model("some/model:F32").headers)) == parts


@pytest.mark.parametrize("where", ["", "exl2/4.0"])
def test_a_download_has_the_chat_template_and_no_code(main, folder, where):
    model = shutil.copytree(folder("tiny exl2"), main / where, dirs_exist_ok=True)
    wanted = files_in(model) - {"README.md"} | {"chat_template.jinja", "merges.txt"}
    for name in ("chat_template.jinja", "merges.txt", "modeling.py", "pytorch_model.bin"):
        (model / name).write_text("text")
    assert files_in(hub.download(read_model(f"some/model/tree/main/{where}").headers)) == wanted


def test_models_at_any_depth_and_in_both_formats(main, folder, cli):
    shutil.copytree(folder("tiny fp16"), main, dirs_exist_ok=True)
    shutil.copytree(folder("tiny exl2"), main / "exl2")
    write_gguf(TINY, main / "gguf/small/tiny-Q4_K_M.gguf")
    for name in ("some/model/gguf/small/tiny-Q4_K_M.gguf", "some/model:Q4_K_M", "hf.co/some/model/tree/main/gguf"):
        assert read_model(name).format == "gguf"
    assert read_model("https://huggingface.co/some/model/tree/main/exl2").format == "exl2"
    assert read_model("some/model").nbytes == read_model(folder("tiny fp16")).nbytes
    assert cli("plan", "some/model", "--loader", "llama.cpp", "--gpus", "3090").status == 0


def test_weights_in_folders_only_are_pointed_to(main, folder):
    shutil.copytree(folder("tiny exl2"), main / "4bit")
    assert "as in some/model/tree/main/4bit" in message("some/model")


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["cannot be reached", "HF_HUB_OFFLINE"])
def test_offline_only_what_was_downloaded_is_read(server, quants, cause, monkeypatch):
    names = ("some/model:4.0bpw", "some/model:F32")
    models = [read_model(name) for name in names]
    for model in models:
        hub.download(model.headers)
    server.stop()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", cause == "HF_HUB_OFFLINE")
    assert [read_model(name).fingerprint for name in names] == [model.fingerprint for model in models]
    assert cause in message("some/gated")
    assert cause in message("some/model:Q2_K")


@pytest.mark.slow
def test_the_root_of_a_repository_in_the_cache(quants, tmp_path):
    model = read_model("some/model:F32")
    hub.download(model.headers)
    assert read_model(tmp_path / "cache/models--some--model").fingerprint == model.fingerprint


def test_a_local_plan_imports_none_of_the_hubs_code(folder):
    command = [sys.executable, "-X", "importtime", "-m", "autosplit", "plan", folder("tiny exl2"), "--gpus", "3090"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "autosplit.profiler.sources.folder" in imports and "huggingface_hub" not in imports


@pytest.mark.network
def test_the_real_hub_gives_the_sizes_of_the_download(cli, tmp_path):
    repo = "HuggingFaceTB/SmolLM2-135M-Instruct"
    download = snapshot_download(repo, local_dir=tmp_path / repo, allow_patterns=["config.json", "model.safetensors"])
    for command in (["inspect"], ["plan", "--gpus", "2x3090"]):
        remote, local = (cli(*command, model, "--json") for model in (repo, download))
        assert remote.status == 0 and remote.json == local.json
    assert remote.json["gpus"][0]["layers"] == 30
