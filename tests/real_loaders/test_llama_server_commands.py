"""`autosplit run` in front of the real llama-server, with the commands that people type."""

import http.client
import json
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import pytest

from autosplit.hosts.hook import llama_flags
from autosplit.hosts.hook.llama_ini import read_ini
from autosplit.hosts.hook.session import Unplanned
from support.checkpoints.gguf_files import TINY, model_named, write_gguf
from support.checkpoints.gguf_projectors import write_projector
from support.rig import llama_cpp

pytestmark = pytest.mark.rig
RUN = [sys.executable, "-m", "autosplit", "run", "--overhead", "302MB"]
LLAMA_SERVE = ["--", llama_cpp.SERVER.with_name("llama"), "serve"]
HELP_COLUMN = 40  # where a flag's description starts


@pytest.fixture(autouse=True)
def llama_cpp_folders(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "cache"))


def test_the_table_has_every_flag_with_its_values_and_variable():
    text = subprocess.check_output([llama_cpp.SERVER, "--help"], env=llama_cpp.environment([8192]), text=True)
    values, variables = {}, {}
    for entry in re.split(r"\n(?=-)", text):
        if flags := re.match(r"(?:-[\w.-]+, +)*--?[a-zA-Z][\w.-]*", entry):
            line = entry.partition("\n")[0]
            has_description = line[HELP_COLUMN - 2 : HELP_COLUMN] == "  "
            hint = line[flags.end() : HELP_COLUMN if has_description else None].strip()
            count = 2 if hint == "START END" else len(hint[:1])
            variable = re.search(r"\(env: (\w+)\)", entry)
            for spelling in re.split(", +", flags[0]):
                values[spelling], variables[spelling] = count, variable and variable[1]
    older = f"{llama_flags.OLDER_SWITCHES} {llama_flags.OLDER_WITH_VALUE}".split()
    table = {spelling: flag for spelling, flag in llama_flags.BY_SPELLING.items() if spelling not in older}
    assert {spelling: flag.values for spelling, flag in table.items()} == values
    free = {spelling for spelling, flag in table.items() if flag.name == llama_flags.FREE}
    assert all(flag.variable == variables[spelling] for spelling, flag in table.items() if spelling not in free)
    theirs = {variables[spelling].removeprefix("LLAMA_ARG_") for spelling in free if variables[spelling]}
    assert theirs == set(llama_flags.FREE_VARIABLES.split())


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


@pytest.mark.parametrize(
    ("name", "cards", "flags"),
    [
        ("qwen3.5-27b-mtp", [10240, 10240], "--spec-type draft-mtp"),
        ("qwen3-30b-a3b", [6144, 4096], ""),
        thorough("llama-3-8b", [4096, 4096], "-md {draft} --spec-type ngram-mod -ctk q8_0 -ctv q4_0"),
        thorough("llama-3-8b", [4096, 3072], "--spec-default -np 2 -kvu -no-kvu"),
        thorough("llama-3-8b", [3072, 2048], "-ngl auto"),
        thorough("llama-3-8b", [2048, 2048], "-ncffn 32"),
        thorough("gemma-3-12b", [6144, 6144], "--mmproj {projector}"),
        thorough("gemma-3-12b", [6144, 4096], "--mmproj {projector} --no-mmproj-offload"),
        thorough("qwen3-30b-a3b", [8192, 8192], r"-ncmoe 20 -ot blk\.(1|2).\.ffn_.*_exps=CUDA1"),
        thorough("qwen3-30b-a3b", [8192, 6144], "-ngl 99 -ncmoe auto --kv-unified-per-slot 4096"),
    ],
)
def test_a_command_runs_as_planned(name, cards, flags, tmp_path):
    model = write_gguf(model_named(name), tmp_path / "m.gguf", words=True)
    files = {"draft": tmp_path / "draft.gguf", "projector": tmp_path / "vision/mmproj.gguf"}
    if "{draft}" in flags:
        write_gguf(model_named("llama-3.2-1b"), files["draft"], words=True)
    if "{projector}" in flags:
        write_projector("gemma-3", files["projector"], model_named(name).hidden)
    command = [*RUN, *LLAMA_SERVE, "-m", model, *(word.format(**files) for word in flags.split()), "-ts", "auto"]
    report = llama_cpp.serve(command, cards, lambda context: min(context - 80, 4096))
    assert report.ok and "gets --tensor-split" in report.log, report.log[:2000] + report.log[-2000:]
    assert not report.gave_up_pipelining and "does not know" not in report.log
    assert "Your llama.cpp confirmed" in report.log


@pytest.mark.parametrize(("layers", "is_offloaded"), [(8, False), thorough(48, True)])
def test_the_server_is_asked_about_an_architecture_that_we_do_not_calculate(layers, is_offloaded, tmp_path):
    shape = model_named("qwen3-30b-a3b", architecture="bailingmoe", shared=768, layers=layers)
    model = write_gguf(shape, tmp_path / "m.gguf", words=True)
    report = llama_cpp.serve([*RUN, *LLAMA_SERVE, "-m", model, "-ts", "auto"], [8192, 6144], 1024)
    assert report.ok and "asked your llama.cpp" in report.log, report.log[:2000]
    assert ("system RAM holds" in report.log) == is_offloaded


def test_fit_keeps_the_reserve(tmp_path):
    model, cards = write_gguf(model_named("llama-3-8b"), tmp_path / "m.gguf", words=True), [6144, 6144]
    command = [*RUN, "--reserve", "2GiB", *LLAMA_SERVE, "-m", model, "--no-op-offload", "-ts", "auto"]
    report = llama_cpp.serve(command, cards, 1024, driver_mib=0)
    assert report.ok and "left to the host" in report.log
    assert all(2048 <= card - peak / 2**20 < 2560 for card, peak in zip(cards, report.peaks, strict=True))


def test_settings_come_from_config_ini_then_variables_then_flags(tmp_path, monkeypatch):
    model, config = write_gguf(TINY, tmp_path / "m.gguf", words=True), tmp_path / "config/llama.cpp/config.ini"
    config.parent.mkdir(parents=True)
    config.write_bytes(b"; mine\r\n[*]\r\nc = 1024\r\nnp = 2 # slots\r\nkvu = on\r\nub = 64\r\nctk = q8_0\r\n")
    monkeypatch.setenv("LLAMA_ARG_CTX_SIZE", "2048")
    alone = llama_cpp.serve([llama_cpp.SERVER, "-m", model, "-no-kvu"], [2048])
    monkeypatch.setenv("LLAMA_ARG_TENSOR_SPLIT", "auto")
    planned = llama_cpp.serve([*RUN, "--", llama_cpp.SERVER, "-m", model, "-no-kvu"], [2048])
    assert planned.ok and "gets --tensor-split" in planned.log
    assert planned.slot_context == alone.slot_context == 1024 and planned.mib("KV") == alone.mib("KV")


@pytest.mark.parametrize(
    "text", [b"c=1\r\n\r\n", b"c=1\r[a b] #", b"\xef\xbb\xbfc=1", b"; caf\xe9", "c=1".encode("utf-16"), b" c=1", b"kvu"]
)
def test_we_read_the_ini_files_that_the_server_reads(text, tmp_path):
    config = tmp_path / "config/llama.cpp/config.ini"
    config.parent.mkdir(parents=True)
    config.write_bytes(text)
    done = subprocess.run([llama_cpp.SERVER, "--version"], env=llama_cpp.environment([2048]), capture_output=True)
    if done.returncode == 0:
        assert read_ini(config)["default"] == {"c": "1"}
    else:
        with pytest.raises(Unplanned, match=r"llama\.cpp cannot read"):
            read_ini(config)


@pytest.mark.parametrize(
    ("tag", "names"),
    [
        ("", "a-Q2_K m-Q8_0 m-UD-Q4_K_M"),
        thorough("", "a-Q2_K m-Q8_0 dflash-m-Q4_K_M"),
        thorough("", "m-IQ3_S m-Q6_K"),
        thorough(":q4_k_m", "eagle3-m-Q4_K_M m-Q4_K_M-imat m-Q8_0"),
        thorough(":Q4_K_M", "m-Q4_K_M m-UD-Q4_K_M"),
        thorough(":Q6_K", "Q6_K/m-Q6_K a-Q6_K_L m-Q4_K_M"),
    ],
)
def test_hf_plans_the_file_that_the_server_takes(tag, names, tmp_path):
    repository, commit = tmp_path / "cache/models--some--model", "a" * 40
    for name in names.split():
        write_gguf(TINY, repository / "snapshots" / commit / f"{name}.gguf", words=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    report = llama_cpp.serve([*RUN, *LLAMA_SERVE, "-hf", f"some/model{tag}", "--offline", "-ts", "auto"], [2048, 2048])
    planned, loaded = re.search(r"(\S+) gets --", report.log), re.search(r"tensors from \S*/(\S+)\.gguf", report.log)
    assert report.ok and planned[1] == loaded[1]


def ask(address, path, request=None):
    connection = http.client.HTTPConnection("localhost")
    connection.sock = socket.socket(socket.AF_UNIX)
    try:
        connection.sock.connect(address)
        connection.request("POST" if request else "GET", path, request and json.dumps(request))
        return json.load(connection.getresponse())
    finally:
        connection.close()


@pytest.mark.thorough
def test_a_router_loads_each_model_as_planned(tmp_path):
    for name in ("llama-3-8b", "qwen3-30b-a3b"):
        write_gguf(model_named(name), tmp_path / "models" / f"{name}.gguf", words=True)
    presets, log = tmp_path / "models.ini", tmp_path / "log"
    presets.write_text("[*]\ntensor-split = auto\n[llama-3-8b]\nctk = q8_0\n")
    with tempfile.TemporaryDirectory() as scratch, log.open("w") as output:
        address = f"{scratch}/router.sock"
        flags = ["--models-preset", presets, "--models-dir", tmp_path / "models", "-ub", "256", "--no-warmup"]
        command = [*RUN, *LLAMA_SERVE, *flags, "--offline", "--host", address]
        router = subprocess.Popen(command, env=llama_cpp.environment([6144, 4096]), stdout=output, stderr=output)
        try:
            listed = None
            while router.poll() is None and not listed:
                time.sleep(0.1)
                with suppress(OSError):
                    listed = ask(address, "/models").get("data")
            assert listed, log.read_text()
            for model in listed:
                assert {"--tensor-split", "--n-gpu-layers", "256"} <= set(model["status"]["args"])
                request = {"model": model["id"], "prompt": [300] * 2000, "n_predict": 2, "logit_bias": [[300, 100]]}
                assert ask(address, "/completion", request).get("tokens_evaluated") == 2000, log.read_text()
            statuses = sorted(model["status"]["value"] for model in ask(address, "/models")["data"])
            assert statuses == ["loaded", "unloaded"]
        finally:
            router.terminate()
            router.wait()
