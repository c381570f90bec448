"""The examples, and a frozen sample of each format version. Never regenerate a file in frozen/: add one."""

from pathlib import Path

import pytest

import autosplit
from autosplit.hardware import find_machine
from autosplit.hardware.machine import Card, Process
from autosplit.profiler import read_checkpoint
from autosplit.units import MIB

FROZEN, CONFIGS = Path(__file__).parent / "frozen", Path(__file__).parent.parent / "configs"


@pytest.mark.parametrize("machine", sorted(CONFIGS.glob("machines/*")), ids=lambda path: path.stem)
@pytest.mark.parametrize("model", sorted(CONFIGS.glob("models/*")), ids=lambda path: path.stem)
def test_every_example_model_on_every_example_machine(model, machine):
    verdict = autosplit.check(model, "9,24", gpus=machine, context=2048)
    assert sum(gpu.layers for gpu in verdict.gpus) == len(read_checkpoint(model).layers)


def test_snapshot_version_1():
    checkpoint = read_checkpoint(FROZEN / "snapshot-v1.json")
    assert (checkpoint.name, checkpoint.format_label, len(checkpoint.layers)) == ("tiny", "GPTQ 4-bit", 4)
    assert checkpoint.nbytes == 2_311_680


def test_machine_file_version_1():
    machine = find_machine(FROZEN / "machine-v1.json")
    assert (machine.platform, machine.driver, len(machine.cards)) == ("linux", "580.65.06", 2)
    uuid, holder = "GPU-01000000-0000-4000-8000-000000000000", Process(1234, "Xorg", 900 * MIB)
    assert machine.cards[0] == Card("RTX 3090", 24576 * MIB, 23359 * MIB, uuid, (8, 6), 936, 900 * MIB, (holder,), 0)
