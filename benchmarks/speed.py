"""The time and memory of `autosplit plan`, as a whole process: beside accelerate and llama-fit-params, and as the
input grows. Then the same for `autosplit compare`.

    .venv/bin/python -m benchmarks.speed

It takes those two from the rig, so run `python run.py test-rig` first. Linux only.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from autosplit.profiler import read_model
from support.checkpoints import write_folder, write_snapshot_of
from support.checkpoints.gguf_files import model_named, write_gguf
from support.rig import llama_cpp
from support.rig.harness import PYTHON, require_rig

RUNS = 9
AUTOSPLIT = Path(sys.executable).with_name("autosplit")
QUANTS = [
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "Q2_K", "IQ3_XXS", "IQ3_S", "Q3_K_S", "Q3_K_M", "Q3_K"),
    *("IQ4_XS", "IQ4_NL", "Q4_0", "Q4_1", "Q4_K_S", "Q4_K_M", "Q5_0", "Q5_1", "Q5_K_S", "Q5_K_M", "Q6_K", "Q8_0"),
    *("BF16", "F16"),
]
ACCELERATE = """
import sys
from accelerate import infer_auto_device_map, init_empty_weights
from transformers import AutoConfig, AutoModelForCausalLM
with init_empty_weights():
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(sys.argv[1]))
infer_auto_device_map(model, max_memory={0: "80GiB", 1: "80GiB"}, no_split_module_classes=model._no_split_modules)
"""
# A child starts with its parent's peak, so a small process in between does the measuring.
METER = "import os, sys; print(*os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)[2][2:3], flush=True)"


def measure(commands, runs=RUNS):
    """The median seconds and the MiB of each. They take turns, so a machine's slow moments hit all alike."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}

    def run(*command):
        started = time.perf_counter()
        output = subprocess.run(command, env=environment, capture_output=True, check=True).stdout
        return time.perf_counter() - started, output

    for command in commands.values():  # fills the caches
        run(*command)
    rounds = [{name: run(*command)[0] for name, command in commands.items()} for _ in range(runs)]
    for name, command in commands.items():
        kib = int(run(sys.executable, "-S", "-c", METER, *command)[1].split()[-1])
        yield name, statistics.median(each[name] for each in rounds), kib / 1024


def plan(model, *options):
    return [AUTOSPLIT, "plan", model, *options]


def row(title, seconds, mib, last):
    print(f"| {title} | {seconds:.2f} | {mib:.0f} | {last} |", flush=True)


def beside_accelerate(scratch):
    plain = write_folder("llama-3.3-70b fp16", scratch / "plain")
    exl2 = write_folder("llama-3.3-70b exl2 --bits 4.5", scratch / "exl2")
    gptq = write_folder("llama-3.3-70b gptq", scratch / "gptq")
    cases = {
        "EXL2": [exl2, "--flash-attn"],
        "EXL2, flash-attn unknown": [exl2],
        "GPTQ": [gptq],
        "GPTQ in transformers": [gptq, "--loader", "transformers"],
        "GPTQ in GPTQModel": [gptq, "--loader", "gptqmodel"],
        "AWQ": [write_folder("llama-3.3-70b awq", scratch / "awq")],
        "EXL3": [write_folder("llama-3.3-70b exl3 --bits 4", scratch / "exl3")],
        "Unquantized in transformers, on two 80 GB cards": [plain, "--gpus", "2x80GB"],
    }
    ours = {title: plan(*words, *([] if "--gpus" in words else ["--gpus", "2x3090"])) for title, words in cases.items()}
    results = list(measure({"`infer_auto_device_map`": [PYTHON, "-c", ACCELERATE, plain], **ours}))
    for title, seconds, mib in results:
        row(title, seconds, mib, f"{results[0][1] / seconds:.0f}")


def beside_fit_params(scratch):
    """On virtual cards, so it pays nothing for starting CUDA."""
    program, cards = llama_cpp.HOME / "bin/llama-fit-params", [24576, 24576]
    variables = [f"{name}={value}" for name, value in llama_cpp.environment(cards).items()]
    cases = {"llama-3-70b": [], "qwen3.5-27b": [], "qwen3.5-122b-a10b": ["--cpu-moe", "auto", "--context", "32768"]}
    for name, options in cases.items():
        model = write_gguf(model_named(name), scratch / f"{name}.gguf", words=True)
        theirs = ["/usr/bin/env", *variables, program, "-m", model, "--fit-target", "128"]
        theirs += ["-c", options[-1]] if options else []
        commands = {"autosplit": plan(model, "--gpus", "2x3090", *options), "`llama-fit-params`": theirs}
        for title, seconds, mib in measure(commands):
            row(name, seconds, mib, title)


def comparisons(scratch):
    """Whole processes, which also read the headers, on an RTX 3090 and an RTX 3060."""
    places = {}
    for name in ("qwen3-32b", "qwen3.5-27b", "qwen3.5-35b-a3b", "llama-3-70b", "qwen3.5-122b-a10b"):
        (place := places.setdefault(name, scratch / name)).mkdir()
        for quant in QUANTS:
            write_gguf(model_named(name, quant=quant), place / f"{name}-{quant}.gguf")
    for form in ("exl2", "exl3"):
        (place := places.setdefault(f"qwen3-32b {form}", scratch / f"quants-{form}")).mkdir()
        for step in range(len(QUANTS)):
            write_snapshot_of(f"qwen3-32b {form} --bits {2.25 + 0.22 * step:.2f}", place / f"{step}.json")
    options = ["--gpus", "3090,3060", "--flash-attn"]
    commands = {name: [AUTOSPLIT, "compare", place, *options] for name, place in places.items()}
    for name, seconds, mib in measure(commands, runs=3):
        row(name, seconds, mib, len(QUANTS))


def more_tensors(scratch):
    commands = {}
    for layers in (1, 4, 13, 43, 130):
        model = write_folder(f"qwen3-30b-a3b@{layers} gptq", scratch / f"moe{layers}")
        tensors = sum(map(len, read_model(model).headers.files.values()))
        commands[tensors] = plan(model, "--gpus", "2x48GB", "--loader", "exllamav2", "--flash-attn")
    for tensors, seconds, mib in measure(commands):
        row(f"{tensors:,}", seconds, mib, f"{seconds / tensors * 1e6:.0f}")


def more_cards(scratch):
    model = write_folder("mistral-large-123b exl2 --bits 6", scratch / "large")
    commands = {}
    for cards in (2, 4, 8, 16):
        sizes = (f"{100_000 // cards + 1800 + 300 * (card % 3)}MB" for card in range(cards))  # all are needed
        commands[cards] = plan(model, "--gpus", ",".join(sizes), "--flash-attn")
    for cards, seconds, mib in measure(commands):
        row(cards, seconds, mib, f"{seconds / cards * 1e3:.0f}")


if __name__ == "__main__":
    require_rig()
    with tempfile.TemporaryDirectory() as folder:
        for table in (beside_accelerate, beside_fit_params, more_tensors, more_cards, comparisons):
            table(Path(folder))
            print()
