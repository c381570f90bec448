"""Plans for llama.cpp on remote cards, and on AMD's and Intel's. tests/real_loaders/test_llama_rpc.py runs them."""

import json
import os
import socket

import pytest

import autosplit
from autosplit.common.units import GIB, MIB
from autosplit.hardware import find_machine, nvml
from autosplit.hardware.machine import NoDriver
from autosplit.hosts import launch
from support.checkpoints.gguf_files import snapshot_of

LOCAL = {"gpus": "3090", "platform": "linux"}
SERVERS = ["a:1=2x3090", "b:2=4090"]
with_scripts = pytest.mark.skipif(os.name == "nt", reason="the programs are shell scripts")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    names = {"70b": "llama-3-70b", "8b": "llama-3-8b", "1b": "llama-3.2-1b", "moe": "qwen3-30b-a3b"}
    return {key: snapshot_of(name, folder / f"{key}.json") for key, name in names.items()}


@pytest.fixture
def watched():
    """An address that nothing may contact."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"127.0.0.1:{listener.getsockname()[1]}"
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def value_of(flag, plan):
    return plan.flags[plan.flags.index(flag) + 1] if flag in plan.flags else None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "servers", "devices"),
    [
        ("8b", {"context": "8k"}, None, "CUDA0"),
        ("70b", {"context": "8k"}, "a:1", "CUDA0,RPC0,RPC1"),
        ("70b", {"context": "128k"}, "a:1,b:2", "CUDA0,RPC0,RPC1,RPC2"),
        ("8b", {"context": "8k", "strategy": "spread"}, "a:1,b:2", "CUDA0,RPC0,RPC1,RPC2"),
        ("8b", {"context": "8k", "strategy": "speed"}, "a:1,b:2", "CUDA0,RPC0,RPC1,RPC2"),
    ],
)
def test_servers_are_used_only_as_needed(name, options, servers, devices, models):
    plan = autosplit.plan(models[name], **LOCAL, rpc=SERVERS, **options)
    assert (value_of("--rpc", plan), value_of("-dev", plan)) == (servers, devices)
    assert not any(gpu.contents for gpu in plan.gpus[devices.count(",") + 1 :])
    assert autosplit.check(models[name], plan.split, **LOCAL, rpc=SERVERS, **options).flags == plan.flags


def test_local_cards_keep_their_longest_context_to_themselves(models):
    local = {"gpus": "2x3090", "platform": "linux"}
    alone = autosplit.plan(models["70b"], **local)
    assert autosplit.plan(models["70b"], **local, rpc="a:1=4090", context=alone.context).split == f"{alone.split},0"


def test_a_draft_stays_local_if_it_can(models):
    options = {"context": "8k", "draft": models["1b"], "rpc": "a:1=3090,P40"}
    assert value_of("-devd", autosplit.plan(models["70b"], **LOCAL, **options)) == "CUDA0"
    plan = autosplit.plan(models["70b"], **LOCAL, **options, reserve="22.5GB,0,0")
    assert value_of("-devd", plan).startswith("RPC") and plan.flags[0] == "--rpc"


def test_a_full_remote_card_is_passed_over(models):
    plan = autosplit.plan(models["70b"], **LOCAL, rpc="a:1=2x3090", context="4k", reserve="0,30GB,0")
    assert [bool(gpu.layers) for gpu in plan.gpus] == [True, False, True]


def test_offloading_names_the_cards_as_llama_cpp_does(models):
    plan = autosplit.plan(models["moe"], gpus="RX 7600", rpc="a:1=6GB", cpu_moe="auto", context="8k", ram="64GB")
    assert plan.cpu_moe and "CUDA" not in " ".join(plan.flags)
    with pytest.raises(autosplit.AutosplitError, match=r"They are Vulkan0 and RPC0\[a:1\]"):
        autosplit.plan(models["8b"], gpus="RX 7600", rpc="a:1=6GB", override_tensor="ffn=CUDA0")


def test_who_refuses_servers(models, snapshot, watched):
    for model, options in [(snapshot("tiny exl2"), {}), (models["8b"], {"tensor_parallel": True})]:
        with pytest.raises(autosplit.Unsupported, match="--rpc"):
            autosplit.plan(model, **LOCAL, rpc=watched, **options)
    with pytest.raises(autosplit.Unsupported, match="at most 15 cards"):
        autosplit.plan(models["8b"], **LOCAL, rpc=f"{watched}=15x3060")


@pytest.fixture
def run(cli, monkeypatch):
    started = []
    monkeypatch.setattr(launch, "_find", str)
    monkeypatch.setattr(launch, "_start", lambda program, command, environment: started.append(command) or 0)
    return lambda *words: (cli("run", "--gpus=3090", *words), " ".join(started.pop()) if started else None)


def test_a_profile_contacts_no_server(models, watched, cli, run):
    plan = autosplit.plan(models["70b"], **LOCAL, rpc=f"{watched}=3090,RX 7900 XTX", context="32k")
    path = autosplit.save_profile("far", plan)
    again = autosplit.plan(profile="far", **LOCAL)
    assert (again.flags, again.gpus) == (plan.flags, plan.gpus) and not again.warnings
    assert not autosplit.plan(models["8b"], profile="far", **LOCAL, rpc="none").flags.count("--rpc")

    content = json.loads(path.read_text())
    content["cards"][1]["remote"]["was_asked"] = True
    path.write_text(json.dumps(content))
    assert f"give --rpc {watched}" in autosplit.check(profile="far", **LOCAL).warnings[0]
    result, command = run("--", "llama-server", "-ts", "profile:far")
    assert command is None and f"give --rpc {watched}" in result.err

    content["cards"][1]["remote"]["server"] = "a:1,b:2"
    path.write_text(json.dumps(content))
    assert "not HOST:PORT" in " ".join(cli("plan", "--profile", "far").err.split())


def test_run_takes_descriptions_for_the_commands_servers(models, watched, run):
    server = ["--", "llama-server", "-m", models["70b"], "-c", "8192", "--rpc", watched]
    _, command = run("--rpc", f"{watched}=3090", *server, "-ts", "auto")
    assert command.count("--rpc") == 1 and f"--rpc {watched} -dev CUDA0,RPC0 " in command
    assert run(*server, "-ts", "1,1")[1].endswith(f"--rpc {watched} -ts 1,1")


def test_run_refuses_a_load_whose_server_is_down(models, run):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        result, command = run("--", "llama-server", "-m", models["8b"], "--rpc", address, "-ts", "auto")
    assert (result.status, command) == (1, None) and "is not running" in result.err


@pytest.mark.parametrize(
    ("text", "cards"),
    [
        ("2x7900xtx", [("Radeon RX 7900 XTX", 24, None)] * 2),
        (
            "AMD Radeon RX 7900 XT (RADV NAVI31), rx6800",
            [("Radeon RX 7900 XT", 20, None), ("Radeon RX 6800", 16, None)],
        ),
        ("Sapphire Pulse RX 9060 XT, 16GB", [("Radeon RX 9060 XT", 16, None)]),
        ("3090 9070xt", [("RTX 3090", 24, "CUDA"), ("Radeon RX 9070 XT", 16, None)]),
        ("MI50 32GB ROCm x2", [("Instinct MI50", 32, "ROCm")] * 2),
        ("Intel(R) Arc(TM) A770 Graphics 16GB sycl + B580", [("Arc A770", 16, "SYCL"), ("Arc B580", 12, None)]),
        (
            "w7800,3090,12GB Vulkan",
            [("Radeon PRO W7800", 32, None), ("RTX 3090", 24, "CUDA"), ("12 GB card", 12, "Vulkan")],
        ),
    ],
)
def test_described_cards(text, cards):
    assert [(card.name, card.total_bytes // GIB, card.backend) for card in find_machine(text).cards] == cards


@pytest.mark.parametrize(
    ("gpus", "devices"),
    [("7900xtx,B580", "Vulkan0,Vulkan1"), ("3090,7900xtx", "Vulkan0,Vulkan1"), ("3090,7900xtx rocm", "CUDA0,ROCm0")],
)
def test_described_cards_are_named_and_kept(gpus, devices, models, cli, tmp_path):
    plan = autosplit.plan(models["8b"], gpus=gpus, context="8k")
    assert value_of("-dev", plan) == devices and any("CUDA's figure until" in each for each in plan.assumptions)
    (file := tmp_path / "box.json").write_text(cli("gpus", "--gpus", gpus, "--json").out)
    assert autosplit.plan(models["8b"], gpus=file, context="8k").gpus == plan.gpus


@pytest.mark.parametrize("loader", [None, "transformers", "vllm", "exllamav2"])
def test_loaders_that_need_cuda_refuse_them(loader, snapshot):
    with pytest.raises(autosplit.Unsupported, match=r"only on NVIDIA's cards.*GPU 1 \(Arc B580\).*Leave GPU 1 out"):
        autosplit.plan(snapshot("tiny fp16"), gpus="3090,B580", loader=loader)


@pytest.fixture
def program(tmp_path, monkeypatch):
    """A llama.cpp that lists these devices, and needs 3 GiB on each. There is no NVIDIA driver."""

    def no_driver():
        raise NoDriver("No driver.", "")

    def write(*lines):
        path = tmp_path / "llama-fit-params"
        listing = "\n".join(lines)
        path.write_text(
            f"""#!/bin/sh
case "$*" in *--list-devices) cat <<'END'\n{listing}\nEND\nexit;; *--version) exit;; esac
echo "$GGML_CUDA_DEVICES/$GGML_VK_VISIBLE_DEVICES $*" >> "$0.runs"
while [ $# -gt 0 ]; do case $1 in -dev) devices=$2;; esac; shift; done
for device in $(echo $devices | tr , ' '); do echo "$device 0 0 3072"; done
"""
        )
        path.chmod(0o755)
        return path

    monkeypatch.setattr(nvml, "read_machine", no_driver)
    return write


def row(device, name, total=16384):
    return f"  {device}: {name} ({total} MiB, {total - 900} MiB free)"


@with_scripts
@pytest.mark.parametrize(
    ("lines", "devices", "asked"),
    [
        ([row("ROCm0", "AMD Radeon RX 6800"), row("Vulkan0", "AMD Radeon RX 6800 (RADV NAVI21)")], "ROCm0", "2/ "),
        ([row("ROCm0", "AMD Radeon Graphics"), row("ROCm1", "AMD Radeon RX 6800")], "ROCm1", "2/ "),
        (["D ggml_vulkan: 0 = A (radv) | uma: 1 | fp16", row("Vulkan0", "A"), row("Vulkan1", "B")], "Vulkan1", "/5,5 "),
        ([row("SYCL0", "Intel(R) Arc(TM) A770 Graphics"), row("BLAS0", "BLAS", 0)], "SYCL0", "/ "),
    ],
)
def test_listed_cards_are_named_and_asked_about(lines, devices, asked, program, models, monkeypatch):
    monkeypatch.delenv("GGML_VK_VISIBLE_DEVICES", raising=False)
    if "Vulkan" in devices:
        monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", "3,5")
    tool = program(*lines)
    plan = autosplit.plan(models["1b"], llama_cpp=tool, context="4k")
    assert value_of("-dev", plan) == devices and plan.gpus[0].available_bytes == (16384 - 900) * MIB
    assert plan.gpus[0].peak_bytes > 3 * GIB and "Your llama.cpp needs" in plan.warnings[0]
    assert tool.with_suffix(".runs").read_text().startswith(asked)


@with_scripts
def test_a_vulkan_card_is_found_among_all_that_the_driver_has(program, models, monkeypatch):
    """llama.cpp passes over the driver's first device, a software one, and so calls the second Vulkan0."""
    monkeypatch.delenv("GGML_VK_VISIBLE_DEVICES", raising=False)
    tool = program(row("Vulkan0", "AMD Radeon RX 6800"))
    first = f'[ "$GGML_VK_VISIBLE_DEVICES" != 0 ] || {{ echo "{row("Vulkan0", "llvmpipe")}"; exit; }}'
    tool.write_text(tool.read_text().replace("\n", f"\n{first}\n", 1))
    autosplit.plan(models["1b"], llama_cpp=tool, context="4k")
    assert tool.with_suffix(".runs").read_text().startswith("/1,1 ")


@with_scripts
def test_listed_cards_beside_nvidias(program, models, snapshot, monkeypatch, cli):
    tool = program(row("CUDA0", "NVIDIA RTX 3090"), row("Vulkan0", "NVIDIA RTX 3090"), row("Vulkan1", "AMD \x1b[2JRX"))
    monkeypatch.setattr(nvml, "read_machine", lambda: find_machine("3090", "linux"))
    shown = cli("gpus", "--llama-cpp", tool).out
    assert "Vulkan1" in shown and "Vulkan0" not in shown and "\x1b" not in shown
    assert value_of("-dev", autosplit.plan(models["1b"], llama_cpp=tool, context="4k")) == "CUDA0,Vulkan1"
    assert len(autosplit.plan(snapshot("tiny exl2"), llama_cpp=tool).gpus) == 1
