"""The examples, and a frozen sample of each format version. Never regenerate a file in frozen/: add one."""

from pathlib import Path

import pytest

import autosplit
from autosplit.common.units import MIB
from autosplit.hardware import find_machine
from autosplit.hardware.machine import Card, GpuProcess
from autosplit.profiler import read_model

FROZEN, CONFIGS = Path(__file__).parent / "frozen", Path(__file__).parent.parent / "configs"


@pytest.mark.parametrize("machine", sorted(CONFIGS.glob("machines/*")), ids=lambda path: path.stem)
@pytest.mark.parametrize("model", sorted(CONFIGS.glob("models/**/*.json")), ids=lambda path: path.stem)
def test_every_example_model_on_every_example_machine(model, machine):
    verdict = autosplit.check(model, "9,24", gpus=machine, context=2048)
    assert sum(gpu.layers for gpu in verdict.gpus) == len(read_model(model).layers)


def test_snapshot_version_1():
    checkpoint = read_model(FROZEN / "snapshot-v1.json")
    assert (checkpoint.name, checkpoint.format_label, len(checkpoint.layers)) == ("tiny", "GPTQ 4-bit", 4)
    assert checkpoint.nbytes == 2_311_680


def test_machine_file_version_1():
    machine = find_machine(FROZEN / "machine-v1.json")
    assert (machine.platform, machine.driver, len(machine.cards)) == ("linux", "580.65.06", 2)
    uuid, holder = "GPU-01000000-0000-4000-8000-000000000000", GpuProcess(1234, "Xorg", 900 * MIB)
    assert machine.cards[0] == Card("RTX 3090", 24576 * MIB, 23359 * MIB, uuid, (8, 6), 936, 900 * MIB, (holder,), 0)


def test_profile_version_1():
    plan = autosplit.plan(profile=FROZEN / "profile-v1.json", gpus=FROZEN / "machine-v1.json")
    assert (plan.split, plan.verified, plan.peer_fix, plan.strategy) == ("0.0142,12", True, True, "spread")
    assert (plan.context, plan.cache, plan.batch, plan.cache_tokens, plan.chunk) == (4096, "q4", 2, 6144, 512)
    assert [(gpu.reserve_bytes // MIB, gpu.overhead_bytes // MIB) for gpu in plan.gpus] == [(1024, 400), (2048, 400)]


@pytest.mark.parametrize(("name", "gpus"), [("guanaco-65b-2x3090", "2x3090"), ("yi-34b-200k-a6000", "A6000")])
def test_the_example_profiles_still_hold(name, gpus):
    assert len(list(CONFIGS.glob("profiles/*"))) == 2
    path = CONFIGS / "profiles" / f"{name}.json"
    plan = autosplit.plan(profile=path, gpus=gpus, platform="linux")
    assert plan.split == autosplit.load_profile(path).split and not any("profile" in text for text in plan.warnings)
