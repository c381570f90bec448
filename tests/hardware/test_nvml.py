"""The driver's quirks. tests/real_loaders/test_virtual_nvml.py has the real library on the rig."""

import os
import sys
from types import SimpleNamespace

import psutil
import pynvml
import pytest

from autosplit import AutosplitError
from autosplit.api.origin import card_order
from autosplit.common.units import MIB
from autosplit.hardware import cuda_order, find_machine, host, nvml, usable_cards_variable
from autosplit.hosts import launch

UUIDS = ["GPU-8932f937", "GPU-89aa0000", "GPU-17000000"]


def fail(code):
    def query(*args):
        raise pynvml.NVMLError(code)

    return query


def break_card(driver, broken, code=pynvml.NVML_ERROR_GPU_IS_LOST, query="nvmlDeviceGetHandleByIndex"):
    working = getattr(driver, query)
    setattr(driver, query, lambda index: fail(code)() if index == broken else working(index))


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
    remedies = [(each["description"], each["flags"]) for each in plan.json["remedies"]]
    assert ("Close ollama.exe (PID 1073741824) to free 6.0 GiB", []) in remedies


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
    break_card(driver, 1, query=query)
    result = cli("gpus")
    assert result.status == 0 and "RTX 3090" in result.out and "RTX 3060" not in result.out
    assert "GPU 1 cannot be read by the NVIDIA driver (GPU is lost)" in result.err


@pytest.mark.parametrize("code", [pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_NO_PERMISSION])
def test_a_plan_keeps_the_loader_off_an_unreadable_card(driver, code, cli, snapshot):
    break_card(driver, 0, code)
    plan = cli("plan", snapshot("llama-33b gptq"), "--json").json
    assert [gpu["name"] for gpu in plan["gpus"]] == ["RTX 3060"]
    assert plan["env"] == usable_cards_variable() == {"CUDA_VISIBLE_DEVICES": UUIDS[1]}
    assert nvml.free_bytes_by_uuid() == {UUIDS[1]: (12288 - 317) * MIB}


def test_a_host_is_started_without_an_unreadable_card(driver, monkeypatch):
    break_card(driver, 0)
    started = {}
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(launch, "_start", lambda program, command, environment: started.update(environment))
    launch.run([sys.executable], {}, print, fit_context=False)
    assert started["CUDA_VISIBLE_DEVICES"] == UUIDS[1]


@pytest.mark.parametrize(
    ("mask", "cuda_shows", "warning"),
    [
        ("0", [1], None),  # CUDA skips the card, so its first is nvidia-smi's second
        ("1", [1], None),  # CUDA counts it
        ("0,1", [None, 1], "GPU 0 cannot be read"),
        ("1", None, "nvidia-smi's numbers are used"),
        (UUIDS[1], None, None),
    ],
)
def test_cuda_says_what_a_mask_means_beside_an_unreadable_card(driver, monkeypatch, mask, cuda_shows, warning):
    break_card(driver, 0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    monkeypatch.setattr(cuda_order, "ask_driver", lambda addresses: cuda_shows)
    machine = find_machine()
    assert [card.uuid for card in machine.cards] == [UUIDS[1]]
    assert warning in machine.warnings[0] if warning else not machine.warnings
    assert machine.leaves_cards_out == (mask != UUIDS[1])


def put_in_mig_mode(driver, *cards, slices=True):
    """Each of these cards gets a slice of 5 GiB in place 0, and one of 10 GiB in place 2."""
    whole = SimpleNamespace(**vars(driver))

    def slice_handle(index, place):
        return f"MIG-{index}{place}" if slices and place != 1 else fail(pynvml.NVML_ERROR_NOT_FOUND)()

    def memory(handle, *version):
        if isinstance(handle, int):
            return whole.nvmlDeviceGetMemoryInfo(handle, *version)
        size = (10240 if handle.endswith("2") else 5120) * MIB
        return SimpleNamespace(total=size, free=size, used=0)

    driver.nvmlDeviceGetMigMode = lambda index: [int(index in cards), 1]
    driver.nvmlDeviceGetMaxMigDeviceCount = lambda index: 3
    driver.nvmlDeviceGetMigDeviceHandleByIndex = slice_handle
    driver.nvmlDeviceGetMemoryInfo = memory
    driver.nvmlDeviceGetUUID = lambda handle: handle if isinstance(handle, str) else UUIDS[handle]
    driver.nvmlDeviceGetName = lambda handle: "A100 MIG" if isinstance(handle, str) else whole.nvmlDeviceGetName(handle)


def test_a_mig_card_beside_a_whole_one_is_left_out(driver):
    put_in_mig_mode(driver, 0)
    machine = find_machine()
    assert card_order(machine) == {"CUDA_VISIBLE_DEVICES": UUIDS[1]}
    assert machine.warnings == ("nvidia-smi's GPU 0 is in MIG mode, so it is left out.",)


@pytest.mark.parametrize(
    ("mask", "uuid", "total"),
    [
        (None, "MIG-02", 10240),
        ("MIG-10", "MIG-10", 5120),
        ("MIG-10,MIG-12", "MIG-10", 5120),
        (UUIDS[1], "MIG-12", 10240),
    ],
)
def test_with_only_mig_cards_one_slice_is_planned(driver, monkeypatch, tmp_path, cli, mask, uuid, total):
    put_in_mig_mode(driver, 0, 1)
    if mask:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    machine = find_machine()
    assert [(card.uuid, card.total_bytes // MIB) for card in machine.cards] == [(uuid, total)]
    assert card_order(machine).get("CUDA_VISIBLE_DEVICES", mask) == uuid
    (tmp_path / "box.json").write_text(cli("gpus", "--json").out)
    assert find_machine(tmp_path / "box.json").cards[0].free_bytes == total * MIB


def test_mig_without_slices(driver):
    put_in_mig_mode(driver, 0, 1, slices=False)
    with pytest.raises(AutosplitError, match="MIG mode, and has no slice"):
        find_machine()


def test_unified_memory_is_named_with_a_description_that_works(driver):
    driver.nvmlDeviceGetCount = lambda: 1
    driver.nvmlDeviceGetName = lambda index: "NVIDIA GB10"
    driver.nvmlDeviceGetCudaComputeCapability = lambda index: (12, 1)
    driver.nvmlDeviceGetMemoryInfo = fail(pynvml.NVML_ERROR_NOT_SUPPORTED)
    with pytest.raises(AutosplitError, match=r"\(GB10\) has unified memory.*--gpus '\d+GB sm_121'"):
        find_machine()
    assert find_machine("110GB sm_121").cards[0].capability == (12, 1)


def test_a_name_that_is_not_text(driver):
    driver.nvmlDeviceGetName = lambda index: b"\xf8\x95".decode()
    assert [card.name for card in find_machine().cards] == ["24 GB card", "12 GB card"]


def test_a_card_without_a_name_has_room_for_the_largest_chip(driver, cli, tmp_path):
    driver.nvmlDeviceGetName = lambda index: b"\xf8\x95".decode()
    driver.nvmlDeviceGetCudaComputeCapability = lambda index: (8, 9)
    (tmp_path / "box.json").write_text(cli("gpus", "--json").out)
    for machine in (find_machine(), find_machine(tmp_path / "box.json")):
        assert machine.cards[0].context_bytes >= find_machine("4090").cards[0].context_bytes


def test_a_card_in_tcc_mode_is_not_charged_for_wddm(driver, monkeypatch):
    monkeypatch.setattr(nvml, "this_platform", lambda: "windows")
    overheads = []
    for model in (pynvml.NVML_DRIVER_WDDM, pynvml.NVML_DRIVER_WDM):
        driver.nvmlDeviceGetDriverModel = lambda index, model=model: [model, pynvml.NVML_DRIVER_WDM]
        machine = find_machine()
        overheads.append(machine.default_overhead(machine.cards[1]) // MIB)
    assert overheads == [1615 - 317, 512]


def test_windows_without_performance_counters(driver, monkeypatch, cli):
    def swap_memory():
        raise RuntimeError("PdhAddEnglishCounterW failed. Performance counters may be disabled.")

    monkeypatch.setattr(psutil, "swap_memory", swap_memory)
    assert cli("gpus", "--json").json["available_ram_bytes"] > 0
    assert "an unknown amount of swap" in cli("doctor").out


def test_hidden_cards(driver, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "all")
    with pytest.raises(AutosplitError, match="hides every card"):
        find_machine()


@pytest.mark.skipif(sys.platform == "win32", reason="WSL2 is Linux inside")
def test_wsl2_is_recognised(monkeypatch):
    monkeypatch.setattr(os, "uname", lambda: SimpleNamespace(release="5.10.16.3-microsoft-standard-WSL2"))
    assert host.this_platform() == "wsl2"
