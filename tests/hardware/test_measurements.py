import shutil
from dataclasses import replace
from pathlib import Path

from autosplit.common.units import GIB, MIB
from autosplit.hardware.machine import Card, Machine
from autosplit.hardware.measurements import Measurements

CARDS = tuple(Card("RTX 3090", 24 * GIB, 23 * GIB, f"GPU-0{n}000000-0000-4000-8000-000000000000") for n in (1, 2))
MACHINE = Machine(CARDS, "linux", "580.65.06", live=True)


def planned_mib(machine=MACHINE, card=0, torch="2.14.1"):
    return Measurements(machine).overhead_to_plan(CARDS[card], torch) // MIB


def test_a_measurement_only_ever_raises_the_allowance():
    early, late = Measurements(MACHINE), Measurements(MACHINE)  # two processes that know nothing of each other
    early.remember_overhead(CARDS[0], "2.14.1+cu130", 200 * MIB)
    assert planned_mib() == 512
    early.remember_overhead(CARDS[0], "2.14.1+cu130", 1200 * MIB)
    late.remember_overhead(CARDS[0], "2.14.1+cu130", 700 * MIB)
    assert planned_mib() == planned_mib(torch=None) == 1264


def test_it_belongs_to_one_card_driver_and_torch():
    Measurements(MACHINE).remember_overhead(CARDS[0], "2.14.1", 1200 * MIB)
    assert planned_mib(card=1) == planned_mib(torch="2.4.0") == 512
    assert planned_mib(replace(MACHINE, driver="590.1")) == planned_mib(replace(MACHINE, live=False)) == 512


def test_a_program_without_torch_has_its_own():
    Measurements(MACHINE).remember_program_overhead(CARDS[0], "llama.cpp", 900 * MIB)
    Measurements(MACHINE).remember_overhead(CARDS[1], "2.14.1", 1200 * MIB)
    assert [Measurements(MACHINE).overhead_to_plan(card, None, "llama.cpp") // MIB for card in CARDS] == [964, 512]
    assert planned_mib(torch=None) == 512


def test_peer_results_have_a_direction_and_a_fault_is_not_forgotten():
    for result in ("ok", "corrupt", "ok", "not tested"):
        Measurements(MACHINE).remember_peer(*CARDS, result)
    assert (Measurements(MACHINE).peer(*CARDS), Measurements(MACHINE).peer(*CARDS[::-1])) == ("corrupt", "not tested")


def test_version_1_opens_beside_a_damaged_file(tmp_path):
    folder = shutil.copytree(Path(__file__).parent.parent / "frozen/measurements-v1", tmp_path / "home/measurements")
    (folder / "broken.json").write_text('{"schema_version": 1, "kind": "overhead"}')
    found = Measurements(MACHINE)
    assert (found.overhead(CARDS[0], "2.14.1"), found.peer(*CARDS)) == (1200 * MIB, "corrupt")
    assert found.pinned() == (992 * MIB, True)
    assert len(found.warnings) == 1 and "broken.json is damaged" in found.warnings[0]


def test_a_home_that_cannot_be_written_is_only_a_warning(tmp_path):
    (tmp_path / "home").write_text("a file")
    measurements = Measurements(MACHINE)
    measurements.remember_peer(*CARDS, "ok")
    assert "could not be remembered" in measurements.warnings[0]
