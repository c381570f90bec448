"""The real pynvml and the real child process, against the rig's driver."""

import json

import pytest

from support.rig.harness import MIB, card_environment, run_command

pytestmark = pytest.mark.rig
CARDS = {"name": ["NVIDIA GeForce RTX 3060", "NVIDIA GeForce RTX 3090"], "other_mib": [1000, 0], "cuda_order": [1, 0]}


@pytest.mark.parametrize(
    ("variables", "names"),
    [
        ({}, ["RTX 3090", "RTX 3060"]),
        ({"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, ["RTX 3060", "RTX 3090"]),
        ({"CUDA_VISIBLE_DEVICES": "1"}, ["RTX 3060"]),
        ({"CUDA_VISIBLE_DEVICES": "1,0"}, ["RTX 3060", "RTX 3090"]),
        ({"CUDA_VISIBLE_DEVICES": "GPU-01"}, ["RTX 3060"]),
        ({"CUDA_VISIBLE_DEVICES": "0,5,1"}, ["RTX 3090"]),
    ],
)
def test_cards_come_in_cudas_order(variables, names):
    gpus = json.loads(run_command(card_environment([12288, 24576], **CARDS) | variables, "gpus", "--json").stdout)[
        "gpus"
    ]
    free = {"RTX 3060": (12288 - 317 - 1000) * MIB, "RTX 3090": (24576 - 317) * MIB}
    assert [(gpu["name"], gpu["free_bytes"]) for gpu in gpus] == [(name, free[name]) for name in names]


def test_a_machine_file_plans_like_the_machine(snapshot, tmp_path):
    environment, model = card_environment([12288, 24576], **CARDS), snapshot("qwen3-32b exl2 --bits 4.65")
    (tmp_path / "box.json").write_text(run_command(environment, "gpus", "--json").stdout)
    live, saved = (
        json.loads(run_command(environment, "plan", model, "--json", *more).stdout)
        for more in ([], ["--gpus", tmp_path / "box.json"])
    )
    assert live["fits"] and live["gpus"] == saved["gpus"]
    assert [uuid[:6] for uuid in live["env"]["CUDA_VISIBLE_DEVICES"].split(",")] == ["GPU-02", "GPU-01"]
