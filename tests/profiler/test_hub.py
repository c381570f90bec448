"""Hub reads, against a small server on loopback that answers as the hub does."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
from dataclasses import replace
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
from huggingface_hub import constants, snapshot_download
from huggingface_hub.utils import filter_repo_objects

from autosplit import AutosplitError
from autosplit.profiler import read_model
from autosplit.profiler.sources import hub, source
from support.checkpoints.gguf_files import TINY, write_gguf


class Hub(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.server.sent += len(body)
        self.wfile.write(body)

    def misbehave(self, fault):
        self.server.faulty.append(self.path)
        if fault != "stall":
            self.send_response(206)
            self.send_header("Content-Length", "23")
            self.end_headers()
        while fault != "drop" and not self.server.over.wait(0.05):
            self.wfile.write(b" " if fault == "trickle" else b"")

    def do_GET(self):
        server = self.server
        repo, action, branch, name = re.fullmatch(
            r"/(?:api/models/)?(\w+/\w+)/(\w+)/?([^/]*)/?(.*)", self.path
        ).groups()
        folder = server.branches.get(unquote(branch))
        server.tokens[action].add(self.headers["Authorization"])
        if server.failures:
            return self.reply(server.failures.pop())
        if repo == "some/gated" and action == "resolve":
            return self.reply(401, X_Error_Code="GatedRepo")
        if repo not in ("some/model", "some/gated"):
            return self.reply(401, X_Error_Code="RepoNotFound")
        if action == "refs":
            return self.reply(200, json.dumps({"branches": [{"name": name} for name in server.branches]}).encode())
        if folder is None:
            return self.reply(404, X_Error_Code="RevisionNotFound")
        if action == "tree":
            files = [
                {"type": "file" if file.is_file() else "directory", "size": file.stat().st_size}
                | {"path": file.relative_to(folder).as_posix()}
                for file in (folder / name).iterdir()
            ]
            return self.reply(200, json.dumps(files).encode())
        if action == "resolve":  # files live on another host
            return self.reply(302, Location=f"http://localhost:{server.server_port}/{repo}/cdn/{branch}/{name}")
        if server.meeting and name.endswith(".safetensors") and self.headers["Range"].startswith("bytes=0-"):
            server.meeting.wait(timeout=10)
        if server.fault and name.endswith(".safetensors"):
            return self.misbehave(server.fault)
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        data = (folder / name).read_bytes()
        return self.reply(206, data[first : last + 1]) if server.ranges else self.reply(200, data)


@pytest.fixture
def server(folder, tmp_path, monkeypatch):
    (tmp_path / "README.md").write_text("Bitrates are on branches.")
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.handle_error = lambda *args: None  # the client hangs up on purpose
    server.branches = {"main": tmp_path, "4.0bpw": folder("tiny exl2 --stale-index --shard-gb 0.0005")}
    server.sent, server.ranges, server.failures, server.meeting = 0, True, [], None
    server.fault, server.faulty, server.over = None, [], threading.Event()
    server.tokens = {action: set() for action in ("tree", "refs", "resolve", "cdn")}
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(hub, "RETRY_PAUSES", (0, 0))
    monkeypatch.setenv("HF_TOKEN", "hf_test")
    monkeypatch.setenv("no_proxy", "*")
    yield server
    server.over.set()
    server.shutdown()
    server.server_close()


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
    assert server.sent - headers < 4000  # config.json and the list of files
    assert steps == [(done, count) for done in range(count + 1)]


def test_the_token_goes_to_the_hub_alone(server):
    read_model("some/model", "4.0bpw")
    assert (server.tokens["resolve"], server.tokens["cdn"]) == ({"Bearer hf_test"}, {None})


@pytest.mark.parametrize("model", ["some/model:4.0bpw", "https://huggingface.co/some/model/tree/4.0bpw"])
def test_a_branch_in_the_name(server, model):
    assert read_model(model).name == "model (4.0bpw)"


def test_ignored_ranges_and_passing_failures(server):
    server.ranges, server.failures = False, [429, 503]
    assert read_model("some/model", "4.0bpw").nbytes == read_model(server.branches["4.0bpw"]).nbytes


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


@pytest.mark.parametrize("fault", ["stall", "trickle", "drop"])
def test_a_bad_connection_gets_one_message_and_not_a_wait_for_each_file(server, fault, folder, monkeypatch):
    monkeypatch.setattr(hub, "TIMEOUT_SECONDS", 0.4)
    monkeypatch.setattr(source, "_READERS", 1)
    server.fault = fault
    assert message("some/model", "4.0bpw").count("cannot be reached") == len(set(server.faulty)) == 1


def test_a_lasting_rate_limit(server):
    server.failures = [429] * 3
    assert "limiting requests" in message("some/model", "4.0bpw")


@pytest.mark.skipif(os.name == "nt", reason="needs signals")
def test_ctrl_c_ends_a_stalled_read_quietly(server):
    server.fault = "stall"
    command = [sys.executable, "-m", "autosplit", "plan", "some/model:4.0bpw", "--gpus", "3090"]
    variables = os.environ | {"HF_ENDPOINT": constants.ENDPOINT, "HF_HUB_OFFLINE": "0"}
    interruptible = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job inherits it ignored
    with subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, preexec_fn=interruptible) as child:
        while not server.faulty and child.poll() is None:
            server.over.wait(0.02)
        child.send_signal(signal.SIGINT)
        assert (child.communicate(timeout=hub.TIMEOUT_SECONDS / 2)[1], child.returncode) == (b"", 130)


@pytest.fixture
def quants(server):
    model, root = replace(TINY, vocabulary=40_000), server.branches["main"]
    write_gguf(replace(model, quant="Q2_K"), root / "tiny-Q2_K.gguf", words=True)
    write_gguf(model, root / "tiny-Q4_K_M.gguf", words=True)
    write_gguf(replace(model, quant="F32"), root / "F32" / "tiny-F32.gguf", parts=2, words=True)
    (root / "mmproj-F16.gguf").write_bytes(b"junk")
    return root


def test_each_quant_is_listed_with_whether_it_fits(server, quants, cli):
    options = ["--gpus", "4GB", "--overhead", "0", "--context", 4096]
    free = cli("plan", "some/model:q4_k_m", *options, "--json").json["gpus"][0]["headroom_bytes"]
    server.sent = 0
    listing = cli("plan", "some/model", *options, "--reserve", f"{free}B", "--json")
    rows = [(each["name"], each["fits"], each["max_context"]) for each in listing.json["quants"]]
    assert rows == [("tiny-Q2_K", True, 4096), ("tiny-Q4_K_M", True, 4096), ("tiny-F32", False, 0)]
    assert server.sent < 1_200_000  # one vocabulary of 0.6 MB, and not three
    assert "some/model:Q2_K" in cli("plan", "some/model", *options).words


@pytest.mark.parametrize(
    "name", ["some/model:F32", "https://huggingface.co/some/model/blob/main/F32/tiny-F32-00002-of-00002.gguf"]
)
def test_a_split_quant_in_a_folder(quants, name):
    assert read_model(name).nbytes == read_model(quants / "F32").nbytes
    assert "It has tiny-Q2_K, tiny-Q4_K_M and tiny-F32" in message("some/model:Q6_K")


def test_only_the_chosen_quant_is_downloaded(quants, monkeypatch):
    def download(repo, *, revision, **patterns):
        names = (file.relative_to(quants).as_posix() for file in quants.rglob("*"))
        fetched.append((repo, sorted(filter_repo_objects(names, **patterns))))
        return quants

    fetched = []
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    hub.download(read_model("some/model:F32").headers)
    assert fetched == [("some/model", [f"F32/tiny-F32-0000{part}-of-00002.gguf" for part in (1, 2)])]


def test_offline(server, monkeypatch):
    server.shutdown()
    server.server_close()
    assert "cannot be reached" in message("some/model")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE" in message("some/model")


@pytest.mark.network
def test_the_real_hub_gives_the_sizes_of_the_download(cli, tmp_path):
    repo = "HuggingFaceTB/SmolLM2-135M-Instruct"
    download = snapshot_download(repo, local_dir=tmp_path / repo, allow_patterns=["config.json", "model.safetensors"])
    for command in (["inspect"], ["plan", "--gpus", "2x3090"]):
        remote, local = (cli(*command, model, "--json") for model in (repo, download))
        assert remote.status == 0 and remote.json == local.json
    assert remote.json["gpus"][0]["layers"] == 30
