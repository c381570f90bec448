"""Copies between cards that fail without an error."""

import json
import os

import pytest

from autosplit.adapters import peer_probe
from support.rig.harness import PYTHON, program_environment, run_command, run_program
from tests.real_loaders.cases import sample

pytestmark = pytest.mark.rig
CARDS = [8192, 8192]
REAL_COPIES = {"copy_mib": 64}
# The stand-ins compute nothing, so the state that reaches the second card should be the embedding that was put in.
CROSSING = """
import autosplit, torch
loaded = autosplit.load({model!r}, loader={loader!r}, strategy="spread", context=2048, peer_fix={peer_fix!r})
model, arrived = loaded.model, []
v1 = {loader!r} == "exllama"
modules = model.layers if v1 else model.modules[1:]
second = model.config.device_map.layers.index("cuda:1") if v1 else [m.device_idx for m in modules].index(1)
sent = torch.rand((1, 2047, model.config.hidden_size)).half()
modules[second - 1].forward = lambda *args, **kwargs: sent.to("cuda:0")
forward = modules[second].forward
def receive(state, *args, **kwargs):
    arrived.append(state.cpu())
    return forward(state, *args, **kwargs)
modules[second].forward = receive
model.forward(torch.ones((1, 2047), dtype=torch.long), loaded.cache, preprocess_only=True)
result = torch.equal(arrived[0], sent)
"""


@pytest.mark.parametrize(
    ("loader", "fault"),
    sample([("exllama", {}), ("exllama", {"peer_source": 0}), ("exllamav2", {"peer_min_kib": 512})], 1, 2),
    ids=["v1", "v1, one direction", "V2, which misses large copies"],
)
def test_a_crossing_tensor_arrives_wrong_without_us_and_right_with_us(loader, fault, folder):
    environment = program_environment(CARDS, peer="corrupt", **REAL_COPIES, **fault)
    for peer_fix, intact in ((False, False), ("auto", True)):
        program = CROSSING.format(model=str(folder("tiny gptq")), loader=loader, peer_fix=peer_fix)
        assert run_program(program, environment) is intact


@pytest.mark.parametrize(
    ("variables", "results"),
    [
        ({"peer": "ok", **REAL_COPIES}, ["ok", "ok"]),
        ({"peer": "corrupt", "peer_min_kib": 32768, **REAL_COPIES}, ["corrupt", "corrupt"]),
        ({"peer": "corrupt", "peer_source": 1, **REAL_COPIES}, ["ok", "corrupt"]),
        ({"peer": "hang", "peer_source": 0, **REAL_COPIES}, ["hung", "ok"]),
        ({"peer": "ok", "other_mib": [0, 7550], **REAL_COPIES}, ["not tested", "not tested"]),
    ],
)
def test_the_probe(variables, results, monkeypatch):
    monkeypatch.setattr(peer_probe, "PAIR_SECONDS", 10)
    found = peer_probe.probe(str(PYTHON), [(0, 1), (1, 0)], program_environment(CARDS, **variables))
    assert list(found.values()) == results


def test_results_are_remembered_by_driver_and_planning_never_probes(folder):
    model, home = folder("tiny gptq"), os.environ["AUTOSPLIT_HOME"]
    environment = program_environment(CARDS, peer="ok", **REAL_COPIES)

    def flags(**variables):
        command = ["plan", model, "--loader", "exllama", "--strategy", "spread", "--json"]
        return json.loads(run_command(environment | variables, *command).stdout)["flags"]

    assert "--gpu_peer_fix" in flags() and not os.path.lexists(home)
    program = f"import autosplit\nloaded = autosplit.load({str(model)!r}, loader='exllama', strategy='spread')"
    assert run_program(program + "\nresult = loaded.model.config.gpu_peer_fix", environment) is False
    assert "--gpu_peer_fix" not in flags()
    assert "--gpu_peer_fix" in flags(VGPU_DRIVER_VERSION="590.1")


def test_the_snippet_carries_the_fix_for_exllamav2(folder):
    environment = program_environment(CARDS, peer="corrupt", peer_min_kib=512, **REAL_COPIES)
    snippet = run_command(environment, "plan", folder("tiny gptq"), "--strategy", "spread", "--print", "python").stdout
    move = "sent = torch.rand(2**20)\nresult = torch.equal(compat.safe_move_tensor(sent.to(0), 1).cpu(), sent)"
    assert run_program(snippet + move, environment, with_autosplit=False)
