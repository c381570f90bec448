"""What `--print command` prints, pasted into a shell, starts the real llama-server."""

import os

import pytest

from support.checkpoints.gguf_files import model_named, write_gguf
from support.rig import harness, llama_cpp

pytestmark = pytest.mark.rig
CARDS = [4096, 4096]


def test_llama_server_starts_and_reads_a_full_prompt(cli, tmp_path, monkeypatch):
    model = write_gguf(model_named("llama-3-8b"), tmp_path / "it's $a model/m (1).gguf", words=True)
    options = ["plan", model, "--gpus", "4096MB,4096MB", "--platform", "linux", "--overhead", "302MB"]
    plan, command = cli(*options, "--json").json, cli(*options, "--print", "command").out.strip()
    monkeypatch.setenv("PATH", f"{llama_cpp.SERVER.parent}{os.pathsep}{os.environ['PATH']}")
    hidden = [size - gpu["available_bytes"] // harness.MIB for size, gpu in zip(CARDS, plan["gpus"], strict=True)]
    # The rig's own flags follow, and with exec its signals reach the server.
    in_a_shell = ["sh", "-c", f'exec {command} "$@"', "sh"]
    report = llama_cpp.serve(in_a_shell, CARDS, plan["context"] - 8, only_on_cards=True, driver_mib=hidden)
    assert report.ok, report.log[-2000:]
    assert report.slot_context == plan["context"] and not report.gave_up_pipelining
    assert [report.slots.count(card) for card in (0, 1)] == [int(share) for share in plan["split"].split(",")]
