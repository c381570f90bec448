"""A look ahead has to see the same room as the real plan does after the unload."""

import os
import re
import subprocess
import sys
from dataclasses import asdict
from types import SimpleNamespace

import pytest

from autosplit.adapters import cuda
from autosplit.api import machines
from autosplit.common.units import MIB
from autosplit.hardware.machine import Card, GpuProcess, Machine
from autosplit.hosts import service
from autosplit.hosts.hook.llama_wishes import LlamaWishes
from autosplit.hosts.hook.residents import Residents
from autosplit.hosts.hook.session import HostLoad

TOTAL, DESKTOP, CONTEXT, MODEL = 7168 * MIB, 400 * MIB, 300 * MIB, 4000 * MIB
HOST = os.getpid()
LOADS = {
    "exllamav3": ("8b-v3.json", None),
    "llama.cpp": ("gemma-3-12b.json", LlamaWishes([])),
}


@pytest.fixture
def child():
    with subprocess.Popen([sys.executable, "-c", "import sys; sys.stdin.read()"], stdin=subprocess.PIPE) as process:
        yield process.pid


@pytest.fixture
def refusal(models, monkeypatch):
    """The message for too long a context, where the processes in `held` have so many bytes of each of two cards."""

    def ask(loader, platform, held, *, reserved=0, **more):
        held = {1: DESKTOP, **held}
        free = TOTAL - sum(held.values())
        processes = tuple(
            GpuProcess(pid, "program", size if platform == "linux" else None) for pid, size in held.items()
        )
        card = Card("Card", TOTAL, free, "GPU-1", (8, 6), used_bytes=TOTAL - free, processes=processes)
        monkeypatch.setattr(machines, "find_machine", lambda *_: Machine((card, card), platform, live=True))
        model, wishes = LOADS[loader]
        load = HostLoad(str(models / model), {"loader": loader, "context": 131072}, {"--context": "-c"}, llama=wishes)
        question = asdict(load) | {"launch": {"options": {}, "fit_context": False}, "path": [], "pid": HOST}
        question |= {"value": "auto", "holdings": {card: [free, reserved, reserved] for card in (0, 1)}}
        question |= {"to_unload": None, "free_before_load": [], "promised": False, "probe": False}
        reply = service.answer(question | more)
        assert reply["outcome"] == "refused" and "Shorten the context" in reply["message"], reply
        return reply["message"]

    return ask


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["linux", "windows"])
@pytest.mark.parametrize("loader", LOADS)
def test_the_hosts_context_and_other_programs_stay(refusal, child, loader, platform):
    def verdict(*arguments, **more):
        return refusal(loader, platform, *arguments, **more).splitlines()[0]

    afterwards = verdict({HOST: CONTEXT})
    assert "MiB" in afterwards or "GiB" in afterwards
    assert verdict({HOST: CONTEXT + MODEL}, reserved=MODEL, to_unload="model") == afterwards
    free_before_load = [] if platform == "linux" else [TOTAL - DESKTOP - CONTEXT] * 2
    with_server = {HOST: CONTEXT, child: MODEL}
    assert verdict(with_server, to_unload="server", free_before_load=free_before_load) == afterwards


def test_a_remedy_holds_once_the_loaded_model_has_made_buffers_outside_pytorch(refusal):
    def offered(*arguments, **more):
        launch = {"options": {"overhead": CONTEXT}, "fit_context": False}  # an allowance with nothing to spare
        message = refusal("exllamav3", "linux", *arguments, launch=launch, **more)
        return int(re.search(r"Shorten the context to ([\d,]+)", message)[1].replace(",", ""))

    beforehand = offered({HOST: CONTEXT + MODEL}, reserved=MODEL, to_unload="model")
    assert beforehand <= offered({HOST: CONTEXT + 58 * MIB}) < offered({HOST: CONTEXT})


def test_residents_go_by_their_size_where_the_allocator_lists_no_blocks(monkeypatch):
    tensors = {"extension": 10}
    allocator = SimpleNamespace(
        get_allocator_backend=lambda: "cudaMallocAsync", memory_allocated=lambda card: sum(tensors.values())
    )
    monkeypatch.setattr(cuda, "torch", lambda: SimpleNamespace(cuda=allocator))
    monkeypatch.setattr(cuda, "has_started", lambda: True)
    monkeypatch.setattr(cuda, "open_cards", lambda: [0])
    residents = Residents()
    residents.take_stock()
    tensors["model"] = 1000
    with residents.changing():
        tensors["embeddings"] = 100
    with residents.changing():  # loading another unloads the first
        with residents.changing():
            del tensors["embeddings"]
        tensors["other embeddings"] = 50
    assert residents.reserved_on(0) == 60
