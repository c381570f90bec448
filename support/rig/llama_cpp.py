"""The real llama.cpp on virtual cards. Its kernels do nothing, but it makes all of its own allocations."""

import http.client
import json
import random
import re
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from autosplit.api.request import read_request
from support.checkpoints.gguf_draws import draw_model, draw_options
from support.checkpoints.gguf_files import write_gguf
from support.costs import compute_buffers
from support.rig import harness

HOME = harness.HOME / "vgpu" / "llama.cpp-f5e6915c2" / "build"
HOME_7880 = harness.HOME / "vgpu" / "llama.cpp"  # only the thorough tests install it
SERVER = HOME / "bin" / "llama-server"
MEDIA_MARKER = "<media>"  # where an image goes in a prompt. A server draws its own unless it is given one.
_BUFFER = re.compile(r"CUDA(\d+) +(model|KV|RS|compute) buffer size = +([\d.]+) MiB")


@dataclass
class Report:
    ok: bool
    log: str
    cards: int

    def mib(self, kind):
        """Of the model, KV, RS (recurrent state) or compute buffers on each card, as llama.cpp printed them."""
        sizes = [0.0] * self.cards
        for card, each, size in _BUFFER.findall(self.log):
            if each == kind:
                sizes[int(card)] += float(size)
        return sizes

    @property
    def slots(self):
        """The card of each layer and of the head, or None for the host."""
        main_model = "".join(self.log.partition("loading draft model")[0].rpartition("layer   0 assigned")[1:])
        found = dict(re.findall(r"layer +(\d+) assigned to device (?:CPU|CUDA(\d+))", main_model))
        return [int(card) if card else None for card in found.values()]

    @property
    def slot_context(self):
        return int(re.findall(r"new slot, n_ctx = (\d+)", self.log)[-1])

    @property
    def gave_up_pipelining(self):
        return "retrying without pipeline parallelism" in self.log

    @property
    def peaks(self):
        return [int(size) for size in re.findall(r"vgpu: card \d+ peaked at (\d+)", self.log)[-self.cards :]]


def environment(cards, home=HOME, **variables):
    library = home / "vgpu" / "libcuda.so.1"
    base = harness.card_environment(cards, **variables)
    path = f"{library.parent}:{base['LD_LIBRARY_PATH']}"
    base |= {"GGML_CUDA_DISABLE_GRAPHS": "1", "GGML_NO_BACKTRACE": "1", "LLAMA_MEDIA_MARKER": MEDIA_MARKER}
    return base | {"LD_PRELOAD": str(library), "LD_LIBRARY_PATH": path}


def machine_file(folder, gpus):
    file = Path(folder, "machine.json")
    file.write_text(json.dumps({"schema_version": 1, "platform": "linux", "gpus": gpus}))
    return file


def measure(model, flags, cards, home=HOME):
    """A load that allocates nothing, and needs no vocabulary. Its `mib` holds only the compute buffers."""
    flags = [word for word in flags if word != "-kvu"]
    command = [home / "bin" / "llama-fit-params", "-m", model, *flags, "-v"]
    done = subprocess.run(command, env=environment([1_000_000] * cards, home), capture_output=True, errors="replace")
    return Report(done.returncode == 0, done.stderr.partition("memory breakdown")[0], cards)


def serve(command, cards, *prompts, only_on_cards=False, **variables):
    """Start the server on a socket file, and have it read `prompts`: lists of tokens, their lengths, or requests.

    A function makes one from the context that the server has.
    """
    with tempfile.TemporaryDirectory() as scratch:
        log, address = Path(scratch, "log"), f"{scratch}/server.sock"
        with log.open("w") as output:
            command = [*command, "--host", address, "--no-warmup", "--cache-ram", "0", "-v"]
            server = subprocess.Popen(command, env=environment(cards, **variables), stdout=output, stderr=output)
        try:
            while server.poll() is None and "all slots are idle" not in log.read_text(errors="replace"):
                time.sleep(0.1)
            loaded = Report(True, log.read_text(errors="replace"), len(cards))
            spilled = None in loaded.slots or "overridden" in loaded.log.rpartition("loading model tensors")[2]
            ok = (
                server.poll() is None
                and not (only_on_cards and spilled)
                and all(_complete(address, each(loaded.slot_context) if callable(each) else each) for each in prompts)
            )
        finally:
            _stop(server)
        return Report(ok, log.read_text(errors="replace"), len(cards))


def _stop(server):
    """Its signal handler takes a lock, and so hangs now and then. A second signal makes it exit at once."""
    for stop in (server.terminate, server.terminate, server.kill):
        stop()
        with suppress(subprocess.TimeoutExpired):
            server.wait(timeout=20)
            return


def _complete(address, prompt):
    prompt = [300] * prompt if isinstance(prompt, int) else prompt
    request = {"n_predict": 2, "logit_bias": [[300, 100]]}  # the logits are no numbers
    request |= prompt if isinstance(prompt, dict) else {"prompt": prompt}
    connection = http.client.HTTPConnection("localhost")
    connection.sock = socket.socket(socket.AF_UNIX)
    try:
        connection.sock.connect(address)
        connection.request("POST", "/completion", json.dumps(request))
        evaluated = json.load(connection.getresponse()).get("tokens_evaluated", 0)
        return evaluated > 0 if isinstance(prompt, dict) else evaluated == len(prompt)
    except (OSError, http.client.HTTPException):
        return False
    finally:
        connection.close()


def run_plan(plan, model, cards, *prompts, home=HOME, **variables):
    """The server with the plan's flags. Unless there are `prompts`, it reads one that fills the context."""
    command = [home / "bin" / "llama-server", "-m", model, *plan.flags, "--fit", "off"]
    variables = {"driver_mib": harness.hidden_mib(plan, cards)} | variables
    return serve(command, cards, *(prompts or [plan.context - 8]), home=home, **variables)


def random_compute_buffers(seed, folder):
    """In build 7880, for a random model and split: whether it offloads, then our and the real sizes, in MiB."""
    draw = random.Random(seed)
    model = draw_model(draw)
    options, cards = draw_options(draw, model), draw.randint(1, 4)
    context = 1024 * draw.choice([2, 4, 8, 16, 32, 64, 128][: 4 if "flash_attn" in options else 7])
    file = write_gguf(model, Path(folder, f"{seed}.gguf"))
    request = read_request(file, options | {"gpus": f"{cards}x80GB", "platform": "linux", "assume": "llama-cpp=7880"})
    settings, loader = request.settings_at(context), request.loader
    costs = request.planner.costs(settings)[0]
    slots = len(costs.on_cards)
    cuts = [0, *sorted(draw.randint(0, slots) for _ in range(cards - 1)), slots]
    counts = [stop - start for start, stop in pairwise(cuts)]
    real = measure(file, loader.launch(settings, harness.commas(counts)).flags, cards, HOME_7880).mib("compute")
    file.unlink()
    assert any(real), f"llama.cpp did not load {model}"
    ours = [size / 2**20 for size in compute_buffers(request, settings, harness.commas(counts))]
    # Above 16 GiB the buffer is in several parts, and a load that allocates nothing prints nonsense.
    return bool(costs.in_ram), [(a, b) for a, b in zip(ours, real, strict=True) if 0 < b < 10**9]
