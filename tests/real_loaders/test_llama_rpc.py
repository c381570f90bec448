"""The real llama-server with real ggml-rpc-server processes on loopback, each with virtual cards of its own."""

import json
import os
import signal
import socket
import subprocess
import sys
from dataclasses import replace

import pytest

import autosplit
from autosplit.hardware import remote
from autosplit.loaders.llama_cpp.families import ARCHITECTURES
from support.checkpoints.gguf_files import model_named, write_gguf
from support.rig import llama_cpp
from support.rig.harness import no_room, run_command, run_verify
from support.rig.llama_cases import Case
from support.rig.llama_rpc import Cluster, draw_cluster, free_addresses, remote_compute_buffers, rpc_server
from tests.real_loaders.cases import sample

pytestmark = pytest.mark.rig
SMALL = model_named("llama-3.2-1b", vocabulary=32000)
SMALL_CARDS = [960, 900, 900, 1000]


def cluster_of(model, cards, folder, **options):
    file = write_gguf(model, folder / "m.gguf", words=True)
    return Cluster(Case("", file, options, cards, ["8.6"] * len(cards)), [1, 2, 1])


@pytest.mark.parametrize(
    ("model", "cards", "options"),
    [
        (SMALL, SMALL_CARDS, {}),
        pytest.param(
            model_named("llama-3-8b"), [2560, 2048, 1536, 3072], {"cache": "q8_0"}, marks=pytest.mark.thorough
        ),
    ],
    ids=["1b", "8b"],
)
def test_a_model_too_large_for_one_machine_runs_on_three(model, cards, options, tmp_path):
    cluster = cluster_of(model, cards, tmp_path, **options)
    with cluster.servers():
        plan = autosplit.plan(cluster.case.model, **cluster.asked())
    with pytest.raises(autosplit.DoesNotFit):
        autosplit.plan(cluster.case.model, **cluster.described() | {"rpc": None, "overhead": None})
    assert plan.flags[:4] == ["--rpc", ",".join(cluster.addresses), "-dev", "CUDA0,RPC0,RPC1,RPC2"]
    assert plan.context == plan.memory_max_context and all(gpu.layers for gpu in plan.gpus)
    assert plan.flags == autosplit.plan(cluster.case.model, **cluster.described()).flags
    report = cluster.run_tightly(plan)
    assert not cluster.differences(plan, report), report.log[-2000:]


@pytest.mark.thorough
def test_mtp_on_a_remote_card(tmp_path):
    cluster = cluster_of(model_named("qwen3.5-27b-mtp", layers=8), [1800, 1536, 1536, 3072], tmp_path, mtp=True)
    plan = autosplit.plan(cluster.case.model, **cluster.described())
    report = cluster.run_tightly(plan, [301] * 384, 4000)
    assert plan.context == plan.memory_max_context and not cluster.differences(plan, report), report.log[-2000:]


@pytest.mark.thorough
def test_an_architecture_that_the_local_program_is_asked_about(tmp_path, monkeypatch):
    shape = model_named("qwen3-30b-a3b", architecture="bailingmoe", shared=768, layers=8)
    cluster = cluster_of(shape, [1600, 1536, 1700, 2048], tmp_path, llama_cpp=llama_cpp.SERVER, cache="q8_0")
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", llama_cpp.environment([8192]))
        plan = autosplit.plan(cluster.case.model, **cluster.described())
    report = cluster.run_tightly(plan, [301] * 384, 4000)
    assert plan.basis == "asked" and "RPC2" in plan.flags[3] and report.ok, report.log[-2000:]


def test_the_remote_cards_are_really_full(tmp_path):
    cluster = cluster_of(SMALL, SMALL_CARDS, tmp_path)
    plan = autosplit.plan(cluster.case.model, **cluster.described())
    *others, last = no_room(plan)
    assert not cluster.run_tightly(plan, 600, other_mib=[*others, last + 40]).ok


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(1, 50, 2))
def test_random_plans(seed, tmp_path):
    cluster, plan = draw_cluster(seed, tmp_path, offload=seed % 3 == 0)
    report = cluster.run_tightly(plan, [301] * (plan.chunk * 3 // 4), min(plan.context - 8, 2500))
    assert not cluster.differences(plan, report), report.log[-2000:]


def test_a_remote_card_packs_experts_and_latent_attention_in_its_own_way(tmp_path):
    """This plan ran out of memory while remote cards had the graph of a local one."""
    cluster, plan = draw_cluster(1100197, tmp_path)
    assert cluster.case.title.startswith("kimi-linear") and cluster.run_tightly(plan, 2500).ok


@pytest.mark.parametrize("name", sample(list(ARCHITECTURES), list(ARCHITECTURES).index("mistral4")))
def test_a_remote_compute_buffer_is_no_larger_than_ours(name, tmp_path):
    ours, real = remote_compute_buffers(list(ARCHITECTURES).index(name), tmp_path, name)
    assert ours >= real


def test_tensors_go_to_the_remote_card_that_an_override_names(tmp_path):
    cluster = cluster_of(SMALL, [1024, 1024, 1536, 1024], tmp_path, context=2048, strategy="spread")
    override = rf"blk\.[01]\.ffn_up=RPC1[{cluster.addresses[0]}]"
    plan = autosplit.plan(cluster.case.model, **cluster.described(), override_tensor=override)
    report = cluster.run_tightly(plan, 600)
    assert override in plan.flags and not cluster.differences(plan, report), report.log[-2000:]


@pytest.mark.thorough
def test_a_machine_with_no_card_of_its_own(tmp_path):
    model = write_gguf(model_named("qwen3-30b-a3b", layers=8), tmp_path / "m.gguf", words=True)
    with rpc_server([1536, 1536]) as server:
        plan = autosplit.plan(model, rpc=server.address, overhead=0, context="16k", cpu_moe="auto", ram="64GB")
    assert plan.flags[2:4] == ["-dev", "RPC0,RPC1"] and "only remote ones" in plan.warnings[0] and plan.cpu_moe
    with rpc_server([1536, 1536], server.address, other_mib=no_room(plan)):
        assert llama_cpp.serve([llama_cpp.SERVER, "-m", model, *plan.flags, "--fit", "off"], [], 2500).ok


def test_a_server_that_is_down_stops_the_load_unless_it_is_not_needed(tmp_path):
    cluster = cluster_of(SMALL, [960, 1000, 1000, 1000], tmp_path)
    needs_all = autosplit.plan(cluster.case.model, **cluster.described())
    needs_one = autosplit.plan(cluster.case.model, **cluster.described(), context=1024)
    here = replace(cluster.case, cards=[960], capabilities=["8.6"])
    with rpc_server([1000, 1000], cluster.addresses[0]):
        assert "invalid device: RPC2" in here.serve(needs_all.flags).log
        assert needs_one.split.endswith(",0") and here.serve(needs_one.flags, 600).ok


@pytest.mark.parametrize("in_variable", [pytest.param(False, marks=pytest.mark.thorough), True])
def test_run_plans_for_the_servers_of_the_command(in_variable, tmp_path, monkeypatch):
    cluster = cluster_of(SMALL, [960, 1280, 1280, 1280], tmp_path)
    command = [sys.executable, "-m", "autosplit", "run", "--overhead", "302MB,2MB,2MB,2MB", "--", llama_cpp.SERVER]
    command += ["-m", cluster.case.model, "-ts", "auto", "-c", "32768"]
    if in_variable:
        monkeypatch.setenv("LLAMA_ARG_RPC", cluster.addresses[0])
    command += ["--rpc", ",".join(cluster.addresses[1:] if in_variable else cluster.addresses)]
    with cluster.servers():
        report = llama_cpp.serve(command, [960], 600)
    assert report.ok and "Your llama.cpp confirmed" in report.log, report.log[:2000]
    assert all(f"RPC0[{address}] model buffer" in report.log for address in cluster.addresses)


def test_verify_and_a_profile(tmp_path):
    model = write_gguf(SMALL, tmp_path / "m.gguf", words=True)
    environment = llama_cpp.environment([1536], ledger=tmp_path / "ledger")
    own = ["--llama-cpp", llama_cpp.SERVER]
    with rpc_server([1536]) as server:
        options = ["--context", "2k", "--strategy", "spread", "--rpc", server.address, "--save", "both"]
        report = run_verify(environment, model, *options, *own)
        local, there = report["gpus"]
        assert report["ok"] and local["measured_peak_bytes"] and there["measured_peak_bytes"] is None
        assert report["plan"]["gpus"][1]["layers"]
        clients = server.log.read_text().count("Accepted")
        assert json.loads(run_command(environment, "plan", "--profile", "both", "--json", *own).stdout)["verified"]
        refused = run_command(environment, "verify", "--profile", "both", *own)
        assert refused.returncode == 2 and f"give --rpc {server.address}" in refused.stderr
        assert server.log.read_text().count("Accepted") == clients
    down = run_verify(environment, model, "--strategy", "spread", "--rpc", f"{server.address}=4GB", *own)
    assert not down["ok"] and server.address in down["error"]


def occupy(server):
    """A client that holds the server for as long as it is open."""
    clients = server.log.read_text().count("Accepted")
    host, port = server.address.split(":")
    link = socket.create_connection((host, int(port)))
    server.wait_until_it_says("Accepted", clients + 1)
    return link


def cards_on(server):
    return remote.with_servers(autosplit.hardware.find_machine("3090"), [remote.RpcServer(server.address)]).cards[1:]


def test_a_client_that_greets_a_busy_server_and_leaves_kills_it():
    """This is the fault that the next two tests rule out."""
    with rpc_server([4096]) as server:
        with occupy(server) as first, socket.create_connection(first.getpeername()) as second:
            second.sendall(b"\x0e\x18" + bytes(7 + 24))
            second.close()
        assert server.process.wait(10) == -signal.SIGPIPE


def test_a_busy_server_outlives_our_timeout(monkeypatch):
    with rpc_server([4096, 2048]) as server:
        with occupy(server), monkeypatch.context() as patch, pytest.raises(autosplit.AutosplitError, match="is busy"):
            patch.setattr(remote, "SECONDS", 1.0)
            cards_on(server)
        assert [card.free_bytes >> 20 for card in cards_on(server)] == [4096 - 617, 2048 - 617]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL, "timeout"], ids=str)
def test_a_server_that_becomes_busy_after_the_knock_outlives_us(ending):
    """A relay lets the knock through, has another client take the server, and then passes the greeting on."""
    (address,) = free_addresses(1)
    code = "from autosplit import cli; from autosplit.hardware import remote; remote.SECONDS = {}; cli.main()"
    command = [sys.executable, "-c", code.format(0.7 if ending == "timeout" else 30), "gpus", "--gpus=3090"]
    with rpc_server([4096]) as server, socket.create_server(("127.0.0.1", int(address.split(":")[1]))) as relay:
        relay.settimeout(30)
        ours = subprocess.Popen([*command, "--rpc", address], stderr=subprocess.PIPE, text=True, start_new_session=True)
        relay.accept()[0].close()
        with occupy(server) as other, relay.accept()[0] as probe, socket.create_connection(other.getpeername()) as link:
            link.sendall(probe.recv(33, socket.MSG_WAITALL))
            if ending != "timeout":
                os.killpg(ours.pid, ending)  # as a terminal does
            assert ("took too long" in ours.communicate(timeout=30)[1]) == (ending == "timeout")
            other.close()
            for reply, request in ((8 + 28, 9), (8 + 4, 9 + 4), (8 + 16, 0)):
                probe.sendall(link.recv(reply, socket.MSG_WAITALL))
                link.sendall(words := probe.recv(request or 1, socket.MSG_WAITALL))
                assert len(words) == request  # the probe has stayed for each answer, and leaves after the last
        assert len(cards_on(server)) == 1
