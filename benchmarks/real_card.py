"""`autosplit verify` on a real card that another program has filled up to a consumer card's size.

    python -m benchmarks.real_card [LOADER...]

Needs one NVIDIA card of 24 GB or more, and the loaders with their compiled extensions in this Python. Each case runs at
its longest context with the default allowance, and other programs take all the headroom.
The weights are zeros, which changes nothing about memory but the experts' routing.
"""

import os
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import autosplit
from autosplit.hardware import find_machine
from support.checkpoints import add_tokenizer, write_folder

MIB = 2**20
EXL3 = "exl3 --bits 4 --stock-rates"
CASES = [
    ("exllama", "llama-13b gptq --act-order", 11264, {}),
    ("exllamav2", "llama-3.1-8b exl2", 7168, {"cache": "q4"}),
    ("exllamav2", "mixtral-11bx2 exl2 --bits 3", 10240, {}),
    ("exllamav3", f"llama-3.1-8b {EXL3}", 8192, {}),
    ("exllamav3", f"qwen3-32b {EXL3}", 20480, {"cache": "q8_q4"}),
    ("exllamav3", f"mixtral-11bx2 {EXL3}", 14336, {}),
    ("transformers", "llama-3.1-8b fp16", 20480, {}),
    ("transformers", "mixtral-8x7b@4 fp16", 16384, {}),
]


@contextmanager
def leaving_free(size):
    import torch

    torch.cuda.mem_get_info()  # this process's own context comes first
    ballast = torch.empty(find_machine().cards[0].free_bytes - size, dtype=torch.uint8, device="cuda")
    try:
        yield
    finally:
        del ballast
        torch.cuda.empty_cache()


def verify_longest(model, free, **options):
    with tempfile.TemporaryDirectory() as os.environ["AUTOSPLIT_HOME"]:
        with leaving_free(free):
            context = autosplit.plan(model, context=256, **options).memory_max_context
            peak = autosplit.plan(model, context=context, **options).gpus[0].peak_bytes
        with leaving_free(peak + 2 * MIB):
            result = autosplit.verify(model, context=context, **options)
    gpu = result.gpus[0]
    sizes = (gpu.predicted_overhead_bytes, gpu.measured_overhead_bytes, peak, gpu.measured_peak_bytes)
    figures = "CUDA {} allowed, {} measured; peak {} predicted, {} measured".format(*((s or 0) // MIB for s in sizes))
    print(f"  {context} tokens {'ran' if result.ok else 'FAILED'}: {figures}", (result.error or "")[:120], flush=True)


if __name__ == "__main__":
    for loader, recipe, free_mib, settings in CASES:
        if loader in (sys.argv[1:] or [loader]):
            print(loader, recipe, settings, flush=True)
            with tempfile.TemporaryDirectory() as scratch:
                folder = add_tokenizer(write_folder(recipe, Path(scratch)))
                verify_longest(folder, free_mib * MIB, loader=loader, **settings)
