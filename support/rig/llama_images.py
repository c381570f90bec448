"""The real llama-server reading images and sound, with its projector alone on the second virtual card."""

import base64
from dataclasses import replace

from support.checkpoints.gguf_files import TINY, write_gguf
from support.rig import llama_cpp

CARDS = [81920, 81920]
CONTEXT_BYTES = 300 * 2**20  # what the driver's context takes of a virtual card


def prompt_with(*files):
    """A /completion request with these images or sounds, each given as the bytes of a file."""
    data = [base64.b64encode(file).decode() for file in files]
    prompt = {"prompt_string": f"w1 {llama_cpp.MEDIA_MARKER}" * len(files) + " w2", "multimodal_data": data}
    return {"prompt": prompt, "n_predict": 2, "logit_bias": [[300, 100]]}  # the logits are no numbers


def serve_projector(projector, input_width, flags, *prompts, **variables):
    """The report, and the projector's peak in bytes. `input_width` is that of the small model beside it."""
    model = write_gguf(
        replace(TINY, layers=1, hidden=input_width, context=32768), projector.with_name("m.gguf"), words=True
    )
    command = [llama_cpp.SERVER, "-m", model, "--mmproj", projector, "-dev", "CUDA0", "-mmdev", "CUDA1"]
    command += ["-c", "32768", "-np", "1", "--fit", "off", *flags]
    report = llama_cpp.serve(command, CARDS, *prompts, **variables)
    return report, report.peaks[1] - CONTEXT_BYTES if report.ok else None
