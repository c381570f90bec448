"""Record all that the command prints for a few hundred fixed cases, to show that a change leaves it alone.

    python -m support.record BEFORE --checkout ../main     # another checkout's autosplit
    python -m support.record AFTER
    diff -r BEFORE AFTER

Each command runs in a fresh process. The JSON has every card's costs to the byte.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from support.checkpoints import GUANACO, gguf_draws, gguf_files, write_snapshot_of
from support.checkpoints.gguf_recent.models import RECENT_MODELS

ROOT = Path(__file__).parent.parent
CASES_PER_LOADER = {
    "exllama": 30,
    "exllamav2": 75,
    "exllamav3": 75,
    "llama.cpp": 70,
    "transformers": 45,
    "autogptq": 20,
    "gptqmodel": 25,
}
_DENSE = ["llama-3.1-8b", "mistral-7b", "qwen3-32b", "llama-3.3-70b", "gemma-2-27b", "yi-34b-200k", "llama-13b"]
_EXPERTS = ["mixtral-11bx2", "many_experts"]
_MODELS = {
    "exllama": [GUANACO, "llama-7b gptq", "llama-33b gptq --act-order", "llama-2-70b gptq", "openllama_3b gptq"],
    "exllamav2": [
        *(f"{name} exl2 --bits 4.5" for name in [*_DENSE, *_EXPERTS, "cohere", "gemma3", "starcoder2"]),
        *("llama-33b gptq --act-order", "mistral-7b fp16", "phi3 fp16", "bigcode fp16", "odd_vocabulary fp16"),
    ],
    "exllamav3": [
        *(f"{name} exl3 --bits 4" for name in [*_DENSE, *_EXPERTS, "ring", "latent", "recurrent", "deci"]),
        *("recurrent_experts exl3", "gemma3 exl3", "gemma4 exl3", "mistral-7b fp16"),
    ],
    "transformers": [
        *(f"{name} fp16" for name in ["mistral-7b", "llama-3.1-8b", "gemma3", "opt-6.7b", "dolly-v2-12b", "phi3"]),
        *("mixtral-11bx2 fp16", "mistral-7b gptq", "qwen3-32b awq", "gemma-2-27b gptq", "llama-13b gptq"),
    ],
    "autogptq": ["llama-13b gptq --zero-bias", "mistral-7b gptq", "mixtral-11bx2 gptq", "llama-7b gptq --bits 8"],
    "gptqmodel": ["qwen3-32b awq", "mistral-7b gptq --act-order", "mixtral-11bx2 gptq", "llama-13b gptq --bits 8"],
}
_MACHINES = [
    "2x3090",
    "4090,3060",
    "3060",
    "3090",
    "3x12GB",
    "8GB,16GB,6GB",
    "2xP40",
    "2080ti,5090",
    "4x8GB",
    "A100 40GB",
]
_SETTINGS = {
    "exllama": ["--chunk 1024", "--batch 2", "--assume torch=2.0", "--assume torch=2.4", "--flash-attn"],
    "exllamav2": [
        *("--flash-attn", "--flash-attn", "--no-flash-attn", "--assume xformers=0.0.28"),
        *("--cache q4", "--cache fp8", "--chunk 512", "--batch 2", "--cache-tokens 64k"),
    ],
    "exllamav3": [
        *("--assume exllamav3=0.0.30", "--assume exllamav3=1.4.1", "--assume exllamav3=1.4.5"),
        *("--assume exllamav3=1.5.1", "--cache q4", "--cache q8_q4", "--chunk 512", "--batch 2", "--cache-tokens 64k"),
    ],
    "llama.cpp": ["--cache q8_0", "--no-flash-attn", "--chunk 2048", "--batch 2", "--gpu-layers 12", "--cpu-moe 6"],
    "transformers": ["--assume transformers=4.38.2", "--assume transformers=4.55", "--flash-attn", "--batch 2"],
    "autogptq": ["--assume transformers=4.30.2,auto-gptq=0.2.2", "--assume transformers=4.46", "--batch 2"],
    "gptqmodel": ["--flash-attn", "--batch 2", "--assume transformers=4.57"],
}
_SHARED_SETTINGS = [
    *("--platform windows", "--platform wsl2", "--reserve 1GB", "--reserve-last 700MB", "--overhead 300MB"),
    *("--strategy speed", "--strategy spread", "--peer-fix"),
]
_DRAFTS = {"exllamav2": "qwen3_draft exl2", "exllamav3": "qwen3_draft exl3"}
# What the hooks of the hosts send beside the options.
_HOST_SETTINGS = {
    "exllama": [{"cache_copies": 2}],
    "exllamav2": [{"cache_copies": 2}, {"loads_first": True}],
    "exllamav3": [{"state_slots": 16, "sequences": 16}, {"loads_first": True, "draft_tokens": 3}],
    "llama.cpp": [{"sequences": 4}, {"swa_full": True}, {"context_shift": True}],
    "transformers": [{"bfloat16": True}],
}
_SERVICE = "from autosplit.hosts.service import serve; serve()"


@dataclass
class Case:
    name: str
    files: dict  # each snapshot's name, and the function that writes it
    commands: list  # the words after `autosplit`, or a host's request


def snapshot_file(recipe):
    """The name of a recipe's snapshot, and the function that writes it. As in 'llama-7b gptq' or 'qwen3-32b gguf'."""
    name = re.sub(r"[ -]+", "-", recipe) + ".json"
    if recipe.endswith(" gguf"):
        return name, partial(gguf_files.snapshot_of, recipe.split()[0])
    return name, partial(write_snapshot_of, recipe)


def _draw_model(draw, loader, number):
    if loader != "llama.cpp":
        return snapshot_file(draw.choice(_MODELS[loader]))
    if draw.random() < 0.5:
        return snapshot_file(f"{draw.choice([name for name in gguf_files.MODELS if name not in RECENT_MODELS])} gguf")
    headers = gguf_files.headers_of(gguf_draws.draw_model(draw))
    return f"drawn-{number}.json", partial(gguf_files.write_snapshot, headers)


def _host_request(draw, loader, model, options):
    return {
        "model": model,
        "value": "auto",
        "options": {"loader": loader, **options},
        "launch": {"options": {"platform": "linux"}, "fit_context": draw.random() < 0.5},
        "settings": draw.choice(_HOST_SETTINGS.get(loader, [{}])),
        "draft_settings": draw.choice([{}, {"context": 4096}]),
        "samples_on_first_card": loader.startswith("exllama") and draw.random() < 0.5,
        "spellings": {"--context": "--ctx-size", "--cache": "--cache-type"},
        **dict.fromkeys(["may_shorten", "llama", "settings_file", "to_unload", "promised", "probe"], False),
        **{"has_settings": True, "seen": {}, "holdings": {}, "path": [], "pid": 0},
    }


def draw_case(loader, number):
    draw = random.Random(f"{loader} {number}")
    model, write = _draw_model(draw, loader, number)
    files, options = {model: write}, {"gpus": draw.choice(_MACHINES)}
    if draw.random() < 0.5:
        options["context"] = str(draw.choice([1000, 2048, 4000, 8192, 16384, 32768, 131072]))
    if loader in _DRAFTS and draw.random() < 0.2:
        options["draft"], files[options["draft"]] = snapshot_file(_DRAFTS[loader])
    words = [model, "--loader", loader, "--platform", "linux"]
    words += [word for name, value in options.items() for word in (f"--{name}", value)]
    for choices in (_SETTINGS[loader], _SHARED_SETTINGS):
        words += " ".join(draw.sample(choices, draw.choice([0, 1, 1, 2]))).split()
    if model.startswith("gemma3") and draw.random() < 0.7:
        words.append("--vision")
        options["vision"] = True

    numbers = draw.choice(["24", "5,24", "17.2,24", "8,7"])
    has_one_card = not re.search("[x,]", options["gpus"])
    split = ["--gpu-split", numbers.partition(",")[0] if has_one_card else numbers]
    others = [
        [["plan", *words], ["plan", *words, "--print", "flags"]],
        [["plan", *words, "--print", "python"]],
        [["check", *words, *split, "--json"], ["check", *words, *split]],
        [_host_request(draw, loader, model, options)],
    ]
    return Case(f"{loader}-{number:02}", files, [["plan", *words, "--json"], *others[number % len(others)]])


def transcript(command, status, out, err):
    title = json.dumps(command) if isinstance(command, dict) else " ".join(["autosplit", *command])
    return f"$ {title}\n{out}{err}[exit status {status}]\n"


def _run(command, checkout, models):
    environment = {"PYTHONPATH": str(checkout), "AUTOSPLIT_HOME": "home", "PYTHONUTF8": "1", "PATH": os.defpath}
    is_request = isinstance(command, dict)
    arguments = ["-c", _SERVICE] if is_request else ["-m", "autosplit", *command]
    done = subprocess.run(
        [sys.executable, *arguments],
        input=json.dumps(command),
        capture_output=True,
        encoding="utf-8",
        cwd=models,
        env=environment,
    )
    out = json.dumps(json.loads(done.stdout), indent=2) + "\n" if is_request and done.stdout else done.stdout
    return transcript(command, done.returncode, out, done.stderr)


def record(cases, checkout, out):
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as models, ThreadPoolExecutor(os.cpu_count()) as pool:
        for name, write in {name: write for case in cases for name, write in case.files.items()}.items():
            write(Path(models, name))

        def record_one(case):
            text = "\n".join(_run(command, checkout, models) for command in case.commands)
            (out / f"{case.name}.txt").write_text(text, encoding="utf-8")

        list(pool.map(record_one, cases))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="a folder, which gets one text file for each case")
    parser.add_argument("--checkout", type=Path, default=ROOT, help="whose autosplit to run")
    parser.add_argument("--only", default="", help="a regular expression for the cases' names, such as exllamav3-0")
    args = parser.parse_args()
    drawn = [draw_case(loader, number) for loader, count in CASES_PER_LOADER.items() for number in range(count)]
    record([case for case in drawn if re.match(args.only, case.name)], args.checkout.resolve(), args.out)
