"""The driver's quirks. tests/real_loaders/test_virtual_nvml.py has the real library on the rig."""

import os
import sys
from types import SimpleNamespace

import pynvml
import pytest

from autosplit import AutosplitError
from autosplit.common.units import MIB
from autosplit.hardware import cuda_order, find_machine, host, nvml

UUIDS = ["GPU-8932f937", "GPU-89aa0000", "GPU-17000000"]


def fail(code):
    def query(*args):
        raise pynvml.NVMLError(code)

    return query


@pytest.fixture
def driver(monkeypatch):
    """A 3090 with 6 GiB held by a program, and an idle 3060. Queries that are not set are unsupported."""

    def memory(index, version=None):
        total, used = [24576, 12288][index] * MIB, [6144, 0][index] * MIB
        return SimpleNamespace(total=total, free=total - used - 317 * MIB, used=used + (0 if version else 317 * MIB))

    class Driver(SimpleNamespace):
        def __getattr__(self, name):
            return fail(pynvml.NVML_ERROR_NOT_SUPPORTED) if name.startswith("nvml") else getattr(pynvml, name)

    fake = Driver(
        nvmlInit=lambda: None,
        nvmlDeviceGetCount=lambda: 2,
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetName=lambda index: [b"NVIDIA GeForce RTX 3090", "NVIDIA GeForce RTX 3060"][index],
        nvmlDeviceGetUUID=lambda index: UUIDS[index],
        nvmlDeviceGetMemoryInfo=memory,
        nvmlDeviceGetComputeRunningProcesses=lambda i: (
            [SimpleNamespace(pid=2**30, usedGpuMemory=6144 * MIB)] if i == 0 else []
        ),
        nvmlSystemGetProcessName=lambda pid: r"C:\Programs\ollama.exe",
    )
    monkeypatch.setattr(nvml, "pynvml", fake)
    monkeypatch.setattr(cuda_order, "ask_driver", lambda addresses: [0, 1])
    return fake


@pytest.mark.parametrize(
    ("value", "visible"),
    [
        (None, [0, 1, 2]),
        ("", []),
        ("2,1", [2, 1]),
        ("0,2,-1,1", [0, 2]),
        ("0,7,1", [0]),
        ("0, 1", [0, 1]),
        ("1gpu2,2ampere", [1, 2]),
        ("0,0", []),
        ("all", []),
        ("-1", []),
        ("0,GPU-17", [0]),
        ("GPU-17,GPU-893", [2, 0]),
        ("GPU-17,GPU-89,GPU-893", [2]),
    ],
)
def test_cuda_visible_devices(value, visible):
    assert cuda_order.apply_visible_devices(value, UUIDS) == visible


def test_the_holder_is_named_in_the_listing_and_in_a_remedy(driver, cli, snapshot):
    assert "ollama.exe (PID 1073741824) holds 6.0 GiB" in cli("gpus").out
    plan = cli("plan", snapshot("llama-33b gptq"), "--context", "8k", "--flash-attn", "--overhead", "512MB", "--json")
    assert {"description": "Close ollama.exe (PID 1073741824) to free 6.0 GiB", "flags": []} in plan.json["remedies"]


def test_wsl2_answers_only_the_first_version_and_names_no_process(driver, cli):
    second = driver.nvmlDeviceGetMemoryInfo
    driver.nvmlDeviceGetMemoryInfo = lambda index, *version: fail(999)() if version else second(index)
    driver.nvmlDeviceGetComputeRunningProcesses = lambda index: []
    assert [card.used_bytes // MIB for card in find_machine().cards] == [6144, 0]
    assert "programs that the driver does not name" in cli("gpus").out


def test_an_unknown_order_is_admitted_and_pinned(driver, monkeypatch, cli, snapshot):
    monkeypatch.setattr(cuda_order, "ask_driver", lambda addresses: None)
    plan = cli("plan", snapshot("llama-33b gptq"), "--json").json
    assert "CUDA did not tell its order" in plan["warnings"][0]
    assert plan["env"] == {"CUDA_VISIBLE_DEVICES": "GPU-8932f937,GPU-89aa0000"}


@pytest.mark.parametrize("query", ["nvmlInit", "nvmlDeviceGetMemoryInfo"])
def test_without_a_working_driver_the_message_shows_gpus(driver, query, cli):
    setattr(driver, query, fail(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND))
    result = cli("gpus")
    assert result.status == 2 and "--gpus 2x3090" in result.err and "driver" in result.err
    result = cli("verify", "any/model")
    assert result.status == 2 and "--gpus" not in result.err and "driver" in result.err


@pytest.mark.parametrize("query", ["nvmlDeviceGetHandleByIndex", "nvmlDeviceGetName", "nvmlDeviceGetUUID"])
def test_a_card_that_is_lost_halfway_is_not_left_out_silently(driver, query, cli):
    working = getattr(driver, query)
    setattr(driver, query, lambda index: fail(pynvml.NVML_ERROR_GPU_IS_LOST)() if index else working(index))
    result = cli("gpus")
    assert (result.status, result.out) == (2, "") and "GPU is lost" in result.err


def test_hidden_cards(driver, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "all")
    with pytest.raises(AutosplitError, match="hides every card"):
        find_machine()


@pytest.mark.skipif(sys.platform == "win32", reason="WSL2 is Linux inside")
def test_wsl2_is_recognised(monkeypatch):
    monkeypatch.setattr(os, "uname", lambda: SimpleNamespace(release="5.10.16.3-microsoft-standard-WSL2"))
    assert host.this_platform() == "wsl2"
