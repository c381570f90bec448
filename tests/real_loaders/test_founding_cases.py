"""The public failures that autosplit exists to prevent."""

import os

import pytest

import autosplit
from support.checkpoints import GUANACO, write_folder
from support.rig.harness import PYTHON, card_environment, layers_placed, run_command, run_loader, run_plan
from tests.real_loaders.cases import sample

pytestmark = pytest.mark.rig
TWO_3090S = [24576, 24576]


@pytest.mark.parametrize("python", sample([None, PYTHON], 1), ids=["torch unknown", "torch detected"])
def test_guanaco_verdicts(folder, python):
    model, options = folder(GUANACO), {"gpus": "2x3090", "loader": "exllama", "python": python}
    obvious, folk = (autosplit.check(model, split, **options) for split in ("24,24", "17.2,24"))
    ours = autosplit.plan(model, **options)

    assert not obvious.fits and obvious.problem.startswith("GPU 0 ")
    report = run_plan(obvious, model, TWO_3090S)
    assert report["status"] == "oom" and "GPU 0" in report["message"]
    for plan in (folk, ours):
        report = run_plan(plan, model, TWO_3090S)
        assert plan.fits and report["status"] == "ok"
        assert layers_placed(report, TWO_3090S) == [gpu.layers for gpu in plan.gpus]

    one_layer = 404_995_584 + 64 * 2**20
    assert abs(ours.gpus[0].headroom_bytes - ours.gpus[1].headroom_bytes) <= one_layer
    really_free = [card["free"] for card in report["devices"]]
    assert abs(really_free[0] - really_free[1]) <= one_layer


@pytest.mark.parametrize("remedy", sample(["--context", "--cache"], 0))
def test_yi_200k_on_an_a6000(folder, cli, remedy):
    model = folder("yi-34b-200k exl2 --bits 3.0 --unlabelled")
    command = ["plan", model, "--gpus", "A6000", "--context", "200000", "--flash-attn", "--platform", "linux"]
    report = cli(*command)
    assert report.status == 1 and "240 KiB per token" in report.words
    offers = [each["flags"] for each in cli(*command, "--json").json["remedies"]]
    flags = ["--cache", "q4"] if remedy == "--cache" else next(each for each in offers if each[:1] == [remedy])
    assert flags in offers

    plan = cli(*command, *flags, "--json").json
    rig = {"loader": "exllamav2", "flash_attn": True, "driver_mib": 459, "context_mib": 500}
    assert run_loader(model, [49140], split="48", context=200000, **rig)["status"] == "oom"
    report = run_loader(model, [49140], split=plan["split"], context=plan["context"], cache=plan["cache"], **rig)
    assert report["status"] == "ok"


def test_mixtral_11bx2_cut_off_and_whole(tmp_path, cli):
    model = write_folder("mixtral-11bx2 exl2 --bits 3.0 --stale-index", tmp_path / "mixtral")
    plan = autosplit.plan(model, gpus="T4", platform="linux")
    assert plan.context == 4096
    assert run_plan(plan, model, [15360], capability="7.5", context_mib=500)["status"] == "ok"

    os.truncate(model / "output.safetensors", 3_860_000_000)
    result = cli("plan", model, "--gpus", "T4")
    assert result.status == 2
    assert "output.safetensors is a truncated download: it has 3.86 GB of 7.46 GB" in result.err


def test_a_plan_from_the_live_cards_runs_beside_other_programs(folder):
    model, cards, others = folder("qwen3-32b exl2 --bits 4.65"), [12288, 24576], [700, 5000]
    environment = card_environment(cards, other_mib=others, name=["Small", "Large"], cuda_order=[1, 0])
    done = run_command(
        environment, "plan", model, "--python", PYTHON, "--cache", "q4", "--context", "12k", "--print", "split"
    )
    assert done.returncode == 0
    rig = {"loader": "exllamav2", "cache": "q4", "context": 12288, "context_mib": 500}
    assert run_loader(model, cards[::-1], split=done.stdout.strip(), other_mib=others[::-1], **rig)["status"] == "ok"


@pytest.mark.parametrize(("loader", "runs"), [("exllama", True), ("exllamav2", False)])
def test_a_first_card_too_full_for_a_context(loader, runs, folder):
    model, cards, others = folder("tiny gptq"), [8192, 8192], [7800, 0]
    assert (run_loader(model, cards, loader=loader, split="0,8", other_mib=others)["status"] == "ok") == runs
    for command in (["plan"], ["check", "--gpu-split", "0,8"]):
        done = run_command(card_environment(cards, other_mib=others), *command, model, "--loader", loader)
        assert (done.returncode == 0) == runs and ("Hide GPU 0" in done.stdout) != runs
