"""Asking a llama.cpp: a script that answers or fails like one. tests/real_loaders/test_asking.py has the real one."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace

import psutil
import pytest

import autosplit
from autosplit.api import verification
from autosplit.common.units import MIB
from autosplit.hardware import find_machine, nvml
from autosplit.loaders.llama_cpp.asking import program
from autosplit.profiler import read_model
from autosplit.profiler.sources.stand_in import write_stand_in
from support.checkpoints.gguf_files import TINY, model_named, snapshot_of, write_gguf

pytestmark = pytest.mark.skipif(os.name == "nt", reason="the programs are shell scripts")
CARDS = {"gpus": "4GB,3GB", "platform": "linux"}
FLAGS = ["--gpus", "4GB,3GB", "--platform", "linux"]
# Each layer has 100 MiB of weights, and 1 MiB of cache for every 256 tokens.
ANSWERS = """
while [ $# -gt 0 ]; do case $1 in -ts) split=$2;; -c) context=$2;; esac; shift; done
device=0
for layers in $(echo $split | tr , ' '); do
    echo "CUDA$device $((layers * 100)) $((layers * context / 256)) 50"
    device=$((device + 1))
done
"""
LOSES_ITS_REASON = """
case "$*" in *--fit-print*) echo "terminate called after throwing";; *) echo "unknown model architecture";; esac
exit 1
"""
HANGS = 'sleep 600 & echo $! >> "$0.pids"; wait'


@pytest.fixture(autouse=True)
def no_llama_cpp_on_path(monkeypatch):
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    if program.program_on_path():
        pytest.skip("a llama.cpp is installed in /usr/bin")


@pytest.fixture
def llama(tmp_path):
    """Writes a program, which notes each of its runs in a file beside it."""

    def write(body=ANSWERS, name="llama-fit-params", version="1.0.0 (build 1, commit f5e6915)"):
        path = tmp_path / "llama.cpp" / "bin" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        start = f'echo "$*" >> "$0.runs"\ncase "$*" in *--version) echo "version: {version}"; exit;; esac'
        path.write_text(f"#!/bin/sh\n{start}\n{body}\n")
        path.chmod(0o755)
        return path

    return write


@pytest.fixture
def novel(tmp_path):
    return write_gguf(replace(TINY, architecture="novel", layers=24, context=131072), tmp_path / "novel.gguf")


@pytest.fixture
def known(tmp_path):
    return write_gguf(replace(TINY, layers=24, context=131072), tmp_path / "known.gguf")


def runs_of(path):
    log = path.with_name(f"{path.name}.runs")
    return log.read_text().splitlines() if log.exists() else []


def assert_all_ended(path):
    pids = path.with_name(f"{path.name}.pids").read_text().split()
    assert pids
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(int(pid))
            for _ in range(1000):  # a signal takes a moment to arrive
                if process.status() == psutil.STATUS_ZOMBIE:
                    break
                time.sleep(0.01)
            assert process.status() == psutil.STATUS_ZOMBIE


@pytest.mark.slow
def test_the_plan_has_the_programs_figures(novel, llama):
    tool = llama()
    plan = autosplit.plan(novel, llama_cpp=tool, context=8192, strategy="spread", **CARDS)
    assert plan.basis == plan.to_dict()["basis"] == "asked"
    counts = [int(count) for count in plan.split.split(",")]
    assert [gpu.weights_bytes // MIB for gpu in plan.gpus] == [100 * count for count in counts]
    assert [gpu.cache_bytes // MIB for gpu in plan.gpus] == [32 * count for count in counts]
    assert len(runs_of(tool)) <= 20 and not any(str(novel) in run for run in runs_of(tool))
    assert autosplit.check(novel, plan.split, llama_cpp=tool, context=8192, **CARDS).fits
    assert not autosplit.check(novel, "0,1", llama_cpp=tool, context=8192, **CARDS).fits


def test_the_longest_context_holds_when_it_is_asked_for(novel, llama):
    longest = autosplit.plan(novel, llama_cpp=llama(), context=4096, **CARDS).max_context
    assert 4096 < longest < 131072
    assert autosplit.plan(novel, llama_cpp=llama(), context=longest, **CARDS).fits


def test_the_remedy_for_weights_that_are_too_large_takes_few_questions(llama, tmp_path):
    model, tool = snapshot_of("llama-3-70b", tmp_path / "m.json", architecture="novel"), llama()
    with pytest.raises(autosplit.DoesNotFit) as miss:
        autosplit.plan(model, llama_cpp=tool, context=4096, **CARDS)
    assert any("--gpu-layers" in remedy.flags for remedy in miss.value.plan.remedies)
    assert not any("q8_0" in run or "-ub 256" in run for run in runs_of(tool))


@pytest.mark.slow
@pytest.mark.parametrize("given", ["llama.cpp", "llama.cpp/bin", "llama.cpp/bin/llama-server", None])
def test_ways_to_name_the_program(given, novel, llama, tmp_path, monkeypatch):
    tool, server = llama(), llama("exit 1", "llama-server")
    if given is None:
        monkeypatch.setenv("PATH", f"{tool.parent}:{os.environ['PATH']}")
    assert autosplit.plan(novel, llama_cpp=given and tmp_path / given, context=4096, **CARDS).basis == "asked"
    assert not runs_of(server)


def test_without_a_program_the_refusal_says_how_to_give_one(novel):
    with pytest.raises(autosplit.Unsupported, match=r"autosplit cannot plan novel by itself.*PATH.*--llama-cpp"):
        autosplit.plan(novel, **CARDS)


def test_a_calculated_plan_starts_no_program_and_neither_does_its_profile(known, llama, monkeypatch):
    tool = llama()
    path = autosplit.save_profile("daily", autosplit.plan(known, llama_cpp=tool, context=4096, **CARDS))
    assert "llama.cpp/bin" not in path.read_text()
    before = runs_of(tool)
    monkeypatch.setenv("PATH", f"{tool.parent}:{os.environ['PATH']}")
    assert autosplit.plan(known, **CARDS).basis == autosplit.plan(profile="daily", **CARDS).basis == "calculated"

    content = json.loads(path.read_text())
    content["settings"]["llama_cpp"] = str(tool)
    path.write_text(json.dumps(content))
    with pytest.raises(autosplit.AutosplitError, match="llama_cpp"):
        autosplit.plan(profile="daily", **CARDS)
    assert runs_of(tool) == before


def test_a_build_that_needs_more_gets_another_plan(known, llama):
    calculated, confirmed = (autosplit.plan(known, llama_cpp=each, **CARDS) for each in (None, llama()))
    assert confirmed.basis == "calculated" and confirmed.context < calculated.context
    assert any("than calculated" in warning for warning in confirmed.warnings)
    for gpu, count in zip(confirmed.gpus, map(int, confirmed.split.split(",")), strict=True):
        assert gpu.peak_bytes - gpu.overhead_bytes >= count * (100 + confirmed.context // 256) * MIB


def test_an_old_build_gets_the_old_arithmetic_and_no_question(known, llama):
    tool = llama(version="7900 (a1b2c3d)")
    plan = autosplit.plan(known, llama_cpp=tool, **CARDS)
    assert plan.gpus == autosplit.plan(known, assume="llama-cpp=7880", **CARDS).gpus
    assert plan.gpus != autosplit.plan(known, **CARDS).gpus
    assert runs_of(tool) == ["--version"]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("echo \"error loading model: unknown model architecture: 'x'\"; exit 1", "does not know the architecture"),
        ("echo 'error while handling argument \"-dev\": invalid device: CUDA0'; exit 1", "sees no CUDA card"),
        ("echo 'error: invalid argument: --fit-print'; exit 1", "too old"),
        ("echo 'CUDA error: out of memory'; exit 1", "Close a program"),
        ("echo 'model.cpp:1: GGML_ASSERT(n_rot > 0) failed'; exit 134", "GGML_ASSERT(n_rot > 0) failed"),
        ("printf '\\377\\376 CUDA0 1'", "gave no figures"),
        (LOSES_ITS_REASON, "does not know the architecture"),
        ("kill -KILL $$", "ended without a message"),
    ],
)
def test_a_program_that_fails(body, words, novel, known, llama, cli):
    refused, unconfirmed = (cli("plan", model, *FLAGS, "--llama-cpp", llama(body)) for model in (novel, known))
    assert (refused.status, unconfirmed.status) == (2, 0)
    assert words in " ".join(refused.err.split()) and refused.err.count("error:") == 1
    assert words in " ".join(unconfirmed.err.split()) and "did not confirm" in unconfirmed.err


@pytest.mark.slow
def test_a_program_that_hangs_is_ended_with_its_children(novel, llama, cli, monkeypatch):
    monkeypatch.setattr(program, "SECONDS", 1.0)
    tool = llama(HANGS)
    result = cli("plan", novel, *FLAGS, "--llama-cpp", tool)
    assert result.status == 2 and "gave no answer in 1 seconds" in " ".join(result.err.split())
    assert_all_ended(tool)


@pytest.mark.parametrize("name", ["missing", ".", "known.gguf"])
def test_a_path_with_no_program(name, known, cli, tmp_path):
    result = cli("plan", known, *FLAGS, "--llama-cpp", tmp_path / name)
    assert result.status == 2 and "There is no llama.cpp" in result.err and "Give --llama-cpp" in result.err


def test_the_users_own_settings_do_not_reach_the_program(novel, llama, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_CTX_SIZE", "1")
    tool = llama(f'[ -z "$LLAMA_ARG_CTX_SIZE" ] || exit 1\n{ANSWERS}')
    assert autosplit.plan(novel, llama_cpp=tool, context=4096, **CARDS).fits


def test_a_stand_in_has_the_models_settings_and_tensors_and_takes_no_room(tmp_path):
    file = write_gguf(model_named("qwen3.8-flash-next"), tmp_path / "m.gguf", parts=3)
    model, path = read_model(file), tmp_path / "stand-in" / "m.gguf"
    path.parent.mkdir()
    write_stand_in(model.headers, model.dimensions.vocabulary, path)
    copy = read_model(path)
    assert copy.headers.config.items() >= model.headers.config.items() and copy.nbytes == model.nbytes
    assert copy.headers.encoded_settings == model.headers.encoded_settings != {}
    assert 512 * path.stat().st_blocks < MIB


def test_a_snapshot_can_be_asked_about(llama, tmp_path):
    snapshot = snapshot_of("llama-3.2-1b", tmp_path / "m.json", architecture="novel")
    assert autosplit.plan(snapshot, llama_cpp=llama(), context=4096, **CARDS).basis == "asked"


@pytest.fixture
def cards(monkeypatch):
    monkeypatch.setattr(nvml, "read_machine", lambda: find_machine("2x3090", "linux"))


def test_verify_without_a_server(known, cards, cli):
    result = cli("verify", known)
    assert result.status == 2 and "verify starts llama-server, and found none" in result.err


def test_verify_quotes_a_server_that_dies(known, llama, cards):
    server = llama("echo '0.00.1 E llama_model_load: error loading model: bad magic'; exit 1", "llama-server")
    result = autosplit.verify(known, llama_cpp=server)
    assert not result.ok and "failed while loading" in result.summary and "bad magic" in result.error
    assert "--host 127.0.0.1 --port 0" in runs_of(server)[-1]


@pytest.mark.slow
def test_verify_ends_a_silent_server(known, llama, cards, monkeypatch):
    monkeypatch.setattr(verification, "PHASE_SECONDS", 0.5)
    server = llama(HANGS, "llama-server")
    assert "no answer" in autosplit.verify(known, llama_cpp=server).error
    assert_all_ended(server)


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_an_interrupted_command_ends_the_program(name, novel, llama):
    tool, number = llama(HANGS), getattr(signal, name)
    command = [sys.executable, "-m", "autosplit", "plan", novel, *FLAGS, "--llama-cpp", tool]
    pids = tool.with_name(f"{tool.name}.pids")
    with subprocess.Popen(command, stderr=subprocess.PIPE) as child:
        while child.poll() is None and not (pids.exists() and len(pids.read_text().split()) == 3):
            time.sleep(0.02)
        child.send_signal(number)
        assert (child.communicate()[1], child.returncode) == (b"", 128 + number)
    assert_all_ended(tool)
