"""The real FlexGen, with its dummy weights, started with the very line that `autosplit offload` prints."""

import json
import shlex
import subprocess

import pytest

from autosplit.offload import plan_offload
from support.rig.harness import CONTEXT_MIB, MIB, PYTHON, program_environment
from tests.real_loaders.cases import sample

pytestmark = pytest.mark.rig
PROGRAM = """
import ctypes, json, os, pathlib, sys, threading, time, types
import numpy, torch, transformers, flexgen

edit, *sys.argv[1:] = sys.argv[1:]
tokens = lambda prompts, max_length, **more: types.SimpleNamespace(input_ids=[[100] * max_length])
transformers.AutoTokenizer.from_pretrained = lambda *args, **kwargs: tokens  # it would be downloaded
numpy.ones = numpy.zeros  # takes no RAM

def died(failure):  # the program would wait for that thread for ever
    threading.__excepthook__(failure)
    os._exit(1)

threading.excepthook = died
source = pathlib.Path(flexgen.__file__).with_name("flex_opt.py").read_text()
try:
    exec(source.replace("TorchDisk(args.offload_dir)", edit), {"__name__": "__main__"})
except BaseException:
    sys.excepthook(*sys.exc_info())
    os._exit(1)
peak = ctypes.CDLL(None).vgpu_pinned_peak
peak.restype = ctypes.c_size_t
print(json.dumps(peak()), flush=True)
os._exit(0)
"""


def advice(model, card, pinned=None, **choices):
    options = {
        "gpus": f"{card}MB",
        "platform": "linux",
        "overhead": f"{CONTEXT_MIB}MB",
        "pinned_limit": pinned and f"{pinned}MB",
    }
    return plan_offload("flexgen", model, options, {"gen_len": 2} | choices)


def run(result, card, tmp_path, **rig):
    *edit, command = result.lines
    call = edit[0].partition(": ")[2] if edit else "TorchDisk(args.offload_dir)"
    flags = [*shlex.split(command)[3:], "--path", "_DUMMY_", "--offload-dir", tmp_path, "--no-log"]
    environment = program_environment([card], "flexgen", **rig)
    return subprocess.run(
        [PYTHON, "-c", PROGRAM, call, *flags],
        env=environment,
        capture_output=True,
        text=True,
        cwd=tmp_path,
        timeout=600,
    )


def test_it_hits_the_cap_where_we_say_and_our_advice_gets_past_it(tmp_path, cli):
    below, at = (advice("opt-6.7b", 24576, pinned) for pinned in (8191, 8192))
    assert (below.fits, at.fits) == (False, True)
    failed = run(below, 24576, tmp_path, pinned_mib=8191)
    (tmp_path / "log").write_text(failed.stderr)
    assert (
        failed.returncode and cli("doctor", tmp_path / "log", "--json").json["findings"][0]["cause"] == "pinned-memory"
    )
    assert run(advice("opt-125m", 24576, 8192), 24576, tmp_path, pinned_mib=8192).returncode == 0

    assert advice("opt-6.7b", 24576, 512).remedies[0].flags == ("--copy-threads", "0")
    cured = run(advice("opt-6.7b", 24576, 512, copy_threads=0, gen_len=32), 24576, tmp_path, pinned_mib=512)
    assert (
        cured.returncode == 0
        and "model size: 12.386 GB, cache size: 1.062 GB, hidden size (prefill): 0.017" in cured.stdout
    )


TIGHT = [
    ("opt-1.3b", 2800, None, {}),
    ("opt-1.3b", 2400, 600, {"copy_threads": 0}),
    ("opt-2.7b", 3000, None, {"compress_weight": True, "compress_cache": True}),
    ("opt-1.3b", 4800, 2600, {"copy_threads": 1, "batch": 16, "percent": "50 50 0 100 100 0"}),
    ("opt-2.7b", 9000, None, {"prompt_len": 2000, "batch": 2}),
    ("opt-1.3b", 1600, 300, {"compress_weight": True, "copy_threads": 0, "batch": 1, "percent": "0 100 100 0 100 0"}),
]


@pytest.mark.parametrize(("model", "card", "pinned", "choices"), sample(TIGHT, 3), ids=str)
def test_its_settings_run_with_no_room_to_spare(model, card, pinned, choices, tmp_path):
    result = advice(model, card, pinned, **choices)
    assert result.fits
    room = (result.gpu_available_bytes - result.gpu_bytes) // MIB
    done = run(result, card, tmp_path, other_mib=room, pinned_mib=-(-result.pinned_bytes // MIB))
    assert done.returncode == 0, done.stderr[-1500:]
    assert json.loads(done.stdout.splitlines()[-1]) >= 0.8 * result.pinned_bytes
