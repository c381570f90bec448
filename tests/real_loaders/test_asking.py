"""Plans from the real llama.cpp's answers, and `verify` with its server."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest

import autosplit
from autosplit.profiler import read_model
from autosplit.profiler.sources.snapshot import write_snapshot
from support.checkpoints.gguf_files import model_named, write_gguf
from support.rig import llama_cpp
from support.rig.harness import MIB, card_environment, machine_options, no_room, run_command, run_verify

pytestmark = pytest.mark.rig
thorough = pytest.mark.thorough
PROGRAMS = llama_cpp.HOME / "bin"
# A short prompt and its answer come first, since the server then packs its compute buffers anew.
PROMPTS = (20, lambda context: context - 8)
AUTO = {"cpu_moe": "auto", "ram": "512GB"}


@pytest.fixture
def one_card(monkeypatch):
    """The programs that a plan in this process starts see a virtual card, whichever cards it is for."""
    for name, value in llama_cpp.environment([8192]).items():
        monkeypatch.setenv(name, value)


def with_words(name, folder, **changes):
    return write_gguf(model_named(name, **changes), folder / f"{name}.gguf", words=True)


def case(name, cards, options, *marks, **changes):
    return pytest.param(name, changes, cards, options, marks=marks, id=f"{name} {cards} {options}")


@pytest.mark.parametrize(
    ("name", "changes", "cards", "options"),
    [
        case("qwen3.8-flash-next", [8192, 4096, 6144], {"context": 8192}, layers=8),
        case("glm-5.3-flash", [16384, 12288], {"context": 8192, "cache": "q8_0"}, layers=8),
        case("deepseek-v4-flash", [8192, 6144], {"context": 4096, **AUTO}, layers=4),
        case("qwen3.8-flash-next", [24576, 24576, 12288], {"context": 32768, **AUTO}, thorough),
        case("qwen3.8-flash-next", [49152, 32768, 8192], {"context": 16384, "batch": 2, "chunk": 1024}, thorough),
        case("glm-5.3-flash", [81920, 49152, 32768, 32768], {"context": 32768}, thorough),
        case("glm-5.3-flash", [24576, 32768, 12288, 16384], {"context": 16384, **AUTO}, thorough),
        case("deepseek-v4-flash", [98304, 49152, 24576], {"context": 32768}, thorough),
        case("deepseek-v4-flash", [24576, 16384], {"context": 16384, **AUTO}, thorough),
    ],
)
def test_an_asked_plan_runs_with_no_room_to_spare(name, changes, cards, options, one_card, tmp_path):
    model = with_words(name, tmp_path, **changes)
    plan = autosplit.plan(model, llama_cpp=PROGRAMS, **machine_options(cards) | options)
    report = llama_cpp.run_plan(plan, model, cards, *PROMPTS, other_mib=no_room(plan))
    assert plan.basis == "asked" and report.ok and not report.gave_up_pipelining, report.log[-2000:]
    assert report.mib("model") == pytest.approx([gpu.weights_bytes / MIB for gpu in plan.gpus], abs=2)
    if "cpu_moe" not in options:  # which leaves room for a second copy of a matrix
        assert all(gpu.peak_bytes - peak < 300 * MIB for gpu, peak in zip(plan.gpus, report.peaks, strict=True))


@pytest.mark.parametrize("name", ["llama", "llama-server"])
def test_any_one_of_the_programs_will_do(name, one_card, tmp_path):
    model, options = with_words("glm-5.3-flash", tmp_path, layers=8), machine_options([16384, 12288])
    alone = tmp_path / name
    alone.write_text(f'#!/bin/sh\nexec "{PROGRAMS / name}" "$@"\n')
    alone.chmod(0o755)
    whole, single = (autosplit.plan(model, llama_cpp=each, context=8192, **options) for each in (PROGRAMS, alone))
    assert single.split == whole.split
    assert [gpu.peak_bytes for gpu in single.gpus] == pytest.approx([gpu.peak_bytes for gpu in whole.gpus], rel=0.02)


@pytest.mark.parametrize(
    ("name", "cards", "options"),
    [
        ("llama-3-70b", [24576, 24576], {}),
        ("qwen3.5-27b", [12288, 6144, 8192], {"cache": "q8_0"}),
        ("gemma-4-26b-a4b", [8192, 6144], {"context": 16384, **AUTO}),
    ],
    ids=str,
)
def test_our_own_build_confirms_a_calculated_plan_unchanged(name, cards, options, one_card, tmp_path):
    model, options = write_gguf(model_named(name), tmp_path / "m.gguf"), machine_options(cards) | options
    calculated, confirmed = autosplit.plan(model, **options), autosplit.plan(model, llama_cpp=PROGRAMS, **options)
    assert (confirmed.basis, confirmed.flags, confirmed.gpus) == ("calculated", calculated.flags, calculated.gpus)
    assert "Your llama.cpp confirmed the calculated buffers." in confirmed.assumptions


def test_the_headers_alone_give_the_same_plan(one_card, tmp_path):
    """As for a hub id. This family has lists of 64-bit numbers, whose type its values do not tell."""
    model, snapshot = with_words("qwen3.8-flash-next", tmp_path, layers=8), tmp_path / "m.json"
    options = {"llama_cpp": PROGRAMS, "context": 8192, **machine_options([12288, 8192])}
    write_snapshot(read_model(model).headers, snapshot)
    local = autosplit.plan(model, **options)
    model.unlink()
    assert autosplit.plan(snapshot, **options).gpus == local.gpus


def test_an_architecture_that_the_build_does_not_know(one_card, tmp_path):
    model = write_gguf(replace(model_named("llama-3.2-1b"), architecture="novel"), tmp_path / "m.gguf")
    with pytest.raises(autosplit.Unsupported, match=r"does not know the architecture novel\. Update llama\.cpp"):
        autosplit.plan(model, llama_cpp=PROGRAMS, gpus="3090")


@thorough
def test_nearly_every_architecture_gets_a_plan(one_card, tmp_path):
    subprocess.run([PROGRAMS / "test-llama-archs", "-o", tmp_path], check=True, capture_output=True)
    files, refusals = sorted(tmp_path.glob("*.gguf")), []
    for file in files:
        try:
            autosplit.plan(file, llama_cpp=PROGRAMS, gpus="24GB,12GB", platform="linux")
        except autosplit.AutosplitError as error:
            refusals.append(f"{file.name}: {error}")
        file.unlink()
    print(f"{len(files) - len(refusals)} of {len(files)} files got a plan", *refusals, sep="\n")
    assert len(files) > 100 and len(refusals) <= 0.05 * len(files)


def watched(cards, tmp_path, **variables):
    return llama_cpp.environment(cards, ledger=tmp_path / "ledger", **variables)


def verify(environment, *args):
    return run_verify(environment, *args, "--llama-cpp", PROGRAMS)


def test_verify_fills_every_slot_and_measures_each_card(tmp_path):
    model = with_words("llama-3-8b", tmp_path, vocabulary=32000)
    options = ["--context", "2k", "--batch", 2, "--overhead", "300MB", "--save", "daily"]
    report = verify(watched([4096, 3072], tmp_path) | {"LLAMA_ARG_ALIAS": "mine"}, model, *options)
    assert report["ok"] and report["versions"]["llama-cpp"] == "1.0.0" and str(tmp_path) not in json.dumps(report)
    for gpu in report["gpus"]:
        assert gpu["measured_overhead_bytes"] == 300 * MIB
        assert 0 <= gpu["predicted_peak_bytes"] - gpu["measured_peak_bytes"] < 100 * MIB
    assert autosplit.load_profile("daily").verified


@pytest.mark.parametrize(("vocabulary", "is_kept"), [(32000, True), (48000, False)])
def test_verify_notices_whether_the_draft_is_kept(vocabulary, is_kept, tmp_path):
    model = with_words("llama-3-8b", tmp_path, vocabulary=32000)
    draft = with_words("llama-3.2-1b", tmp_path, vocabulary=vocabulary)
    report = verify(watched([8192], tmp_path), model, "--context", "2k", "--draft", draft)
    assert report["ok"] == is_kept and ("speculative" in (report["error"] or "")) != is_kept


def test_a_costly_context_fails_once_and_then_is_planned_for(tmp_path):
    model, cards = with_words("llama-3-8b", tmp_path, vocabulary=32000), [5760, 4096]
    environment = watched(cards, tmp_path, context_mib=1200)
    failed = verify(environment, model, "--context", "4k")
    assert not failed["ok"] and "out of memory" in failed["error"]
    assert failed["summary"].startswith("GPU 0 ran out of memory while loading. CUDA took 1,200 MiB on GPU 0")
    assert verify(environment, model, "--context", "4k")["ok"]
    plan = json.loads(run_command(card_environment(cards), "plan", model, "--json").stdout)
    assert [gpu["overhead_bytes"] for gpu in plan["gpus"]] == [1264 * MIB] * 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_an_interrupted_verify_stops_the_server(number, tmp_path):
    model = with_words("llama-3.2-1b", tmp_path, vocabulary=32000)
    command = [sys.executable, "-m", "autosplit", "verify", model, "--llama-cpp", PROGRAMS, "--context", "128k"]
    with subprocess.Popen(command, env=watched([24576], tmp_path), stderr=subprocess.PIPE, text=True) as child:
        assert any("reading a full prompt" in line for line in child.stderr)
        (server,) = psutil.Process(child.pid).children()
        assert {each.laddr.ip for each in server.net_connections()} == {"127.0.0.1"}
        os.kill(child.pid, number)
        assert "Traceback" not in child.stderr.read()
    assert child.returncode == 128 + number and not server.is_running()
