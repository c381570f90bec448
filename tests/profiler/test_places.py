"""The quants of a repository, for `compare` and `--quant`."""

import shutil

import pytest

import autosplit
from support.checkpoints.gguf_files import TINY, write_gguf

OPTIONS = {"gpus": "3060", "cache": "fp16"}


def test_branches(server, folder):
    server.branches |= {"6.0bpw": folder("tiny exl2 --bits 6"), "measurement": server.branches["main"]}
    steps = []
    result = autosplit.compare("some/model", progress=lambda *step: steps.append(step), **OPTIONS)
    assert [each.flags[:2] for each in result] == [["--revision", "4.0bpw"], ["--revision", "6.0bpw"]]
    assert steps == [(0, 2), (1, 2), (2, 2)] and not result.warnings
    assert autosplit.plan("some/model", quant="6.0bpw", **OPTIONS).model == "model (6.0bpw)"


@pytest.mark.slow
def test_a_main_branch_with_weights_is_one_of_them(server, folder):
    server.branches["main"] = folder("tiny exl2 --bits 6")
    assert [each.quant for each in autosplit.compare("some/model", **OPTIONS)] == ["4.0bpw", "main"]
    assert len(autosplit.compare("some/model", revision="4.0bpw", **OPTIONS)) == 1


def test_gguf_files(main):
    for name in ("m-Q4_K_M", "m-Q8_0", "mmproj-F16"):
        write_gguf(TINY, main / f"{name}.gguf")
    choices = autosplit.compare("some/model", **OPTIONS)
    assert [autosplit.plan("some/model", gpus="3060", **each.options).model for each in choices] == [
        "m-Q4_K_M",
        "m-Q8_0",
    ]


def test_folders(main, folder):
    shutil.copytree(folder("tiny exl3"), main / "3.0bpw")
    (choice,) = autosplit.compare("some/model", **OPTIONS)
    assert autosplit.plan("some/model", gpus="3060", **choice.options).model == "model (3.0bpw)"
