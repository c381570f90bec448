"""The checks of a machine. tests/real_loaders/test_doctor.py has the real NVML and the probes."""

from dataclasses import replace

import pytest

import autosplit
from autosplit.common.errors import AutosplitError
from autosplit.common.units import GIB
from autosplit.doctor import machine as checks
from autosplit.hardware.host import SystemRam, system_ram
from autosplit.hardware.machine import Card, GpuProcess, Machine
from autosplit.loaders.software import Software

CARD = Card("RTX 3090", 24 * GIB, 23 * GIB, "GPU-a", smi_index=0)
PAIR = (CARD, replace(CARD, uuid="GPU-b", smi_index=1))
INSTALLED = Software({"exllamav2": "0.3.2", "torch": "2.6.0"})


@pytest.fixture
def examine(monkeypatch, tmp_path):
    def run(cards=PAIR, platform="linux", driver="580.65", memory=(64, 50, 8), software=INSTALLED):
        def find():
            if not cards:
                raise AutosplitError("No working NVIDIA driver was found (gone). Install one.")
            return Machine(cards, platform, driver, live=True)

        monkeypatch.setattr(checks, "find_machine", find)
        monkeypatch.setattr(checks, "this_platform", lambda: platform)
        monkeypatch.setattr(checks, "system_ram", lambda: SystemRam(*(size * GIB for size in memory)))
        findings = checks.check_machine(software, tmp_path).findings
        assert all(finding.fix for finding in findings)
        return [(finding.cause, finding.severity) for finding in findings]

    return run


def test_each_check(examine):
    held = replace(CARD, used_bytes=9 * GIB, processes=(GpuProcess(7, "python", 9 * GIB),))
    assert examine() == []
    assert examine(cards=()) == [("driver", "fault")]
    assert examine(cards=PAIR[::-1]) == [("card-order", "note")]
    assert examine(cards=(held,)) == [("busy-gpu", "fault")]
    assert (
        examine(software=Software())
        == examine(software=Software({"exllamav2": "0.2.6", "torch": "2.6"}))
        == [("loaders", "note")]
    )
    assert examine(software=Software({"exllamav2": "0.3.2", "torch": "2.6.0+cpu"})) == [("loaders", "fault")]
    assert examine(platform="wsl2") == [("pinned-memory", "note"), ("sysmem-fallback", "note")]
    assert examine(platform="windows", driver="531.79") == []
    assert (
        examine(memory=(64, 2, 0))
        == examine(platform="windows", driver="531.79", memory=(16, 9, 4))
        == [("host-memory", "fault")]
    )


@pytest.mark.parametrize(("kind", "found"), [("DMA-FQ", [("peer-copy", "note")]), ("identity", [])])
def test_the_iommu(kind, found, examine, tmp_path):
    (group := tmp_path / "sys/kernel/iommu_groups/3").mkdir(parents=True)
    (group / "type").write_text(f"{kind}\n")
    assert (examine(), examine(cards=(CARD,))) == (found, [])


def test_a_containers_limit_counts_as_the_ram(tmp_path):
    (folder := tmp_path / "sys/fs/cgroup").mkdir(parents=True)
    (folder / "memory.max").write_text("1048576\n")
    assert system_ram(tmp_path)[:2] == (2**20, 2**20)


def test_a_plan_warns_of_pinned_memory(snapshot):
    def warned(**options):
        plan = autosplit.check(snapshot("llama-3.1-8b exl3"), "24", gpus="3090", **options)
        return any("pins" in warning for warning in plan.warnings)

    many = {"batch": 512, "context": "128k", "cache_tokens": "128k"}
    assert warned(platform="wsl2", pinned_limit="100MB") and warned(platform="wsl2", **many)
    assert not warned(platform="wsl2") and not warned(platform="linux", **many)
