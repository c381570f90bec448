"""Several machines for llama.cpp: real ggml-rpc-server processes on loopback, each with virtual cards of its own."""

import itertools
import random
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import autosplit
from autosplit.api.request import read_request
from autosplit.loaders.llama_cpp.families import ARCHITECTURES
from support.checkpoints.gguf_files import write_gguf
from support.costs import compute_buffers
from support.rig import llama_cpp
from support.rig.harness import CONTEXT_MIB, MIB, no_room
from support.rig.llama_cases import DRIVER_MIB, differences, draw_case, draw_model

PROGRAM = llama_cpp.HOME / "bin" / "ggml-rpc-server"
_SERVERS = {2: [[1]], 3: [[2], [1, 1]], 4: [[2, 1], [1, 2]]}  # ways to deal out all but the first of so many cards


@dataclass
class Server:
    address: str
    process: subprocess.Popen
    log: Path

    def wait_until_it_says(self, text, times=1):
        deadline = time.monotonic() + 30
        while self.log.read_text().count(text) < times:
            assert self.process.poll() is None, f"It ended with {self.process.returncode}: {self.log.read_text()}"
            assert time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.02)


def free_addresses(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{each.getsockname()[1]}" for each in sockets]


@contextmanager
def rpc_server(cards, address=None, **variables):
    address = address or free_addresses(1)[0]
    host, port = address.split(":")
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("w") as output:
        env = llama_cpp.environment(cards, **{"driver_mib": DRIVER_MIB} | variables)
        process = subprocess.Popen([PROGRAM, "-H", host, "-p", port], env=env, stdout=output, stderr=output)
        server = Server(address, process, Path(output.name))
        try:
            server.wait_until_it_says("transport")
            while not _is_listening(host, int(port)):
                assert process.poll() is None, server.log.read_text()
            yield server
        finally:
            process.kill()
            process.wait()


def _is_listening(host, port):
    with socket.socket() as link:
        return link.connect_ex((host, port)) == 0


@dataclass
class Cluster:
    """The cards of a `Case`, dealt out to this machine and to servers."""

    case: object
    counts: list  # of cards on each machine, this one first

    def __post_init__(self):
        self.addresses = free_addresses(len(self.counts) - 1)

    def by_machine(self, values):
        remaining = iter(values)
        return [[next(remaining) for _ in range(count)] for count in self.counts]

    def described(self):
        """The options for these machines, with the rig's own overhead."""
        files = []
        machines = zip(self.by_machine(self.case.cards), self.by_machine(self.case.capabilities), strict=True)
        for number, (cards, capabilities) in enumerate(machines):
            file = replace(self.case, cards=cards, capabilities=capabilities).machine()["gpus"]
            files.append(file.rename(file.with_name(f"machine-{number}.json")))
        rpc = [f"{address}={file}" for address, file in zip(self.addresses, files[1:], strict=True)]
        return self.case.options | {"gpus": files[0], "rpc": rpc, "overhead": f"{CONTEXT_MIB}MB"}

    def asked(self):
        """The same for servers that are running, whose CUDA contexts are already missing from their free memory."""
        overheads = [CONTEXT_MIB * MIB] * self.counts[0] + [0] * sum(self.counts[1:])
        return self.described() | {"rpc": self.addresses, "overhead": overheads}

    @contextmanager
    def servers(self, other_mib=None):
        columns = self.case.cards, self.case.capabilities, other_mib or [0] * len(self.case.cards)
        _, *machines = zip(*map(self.by_machine, columns), strict=True)
        with ExitStack() as stack:
            yield [
                stack.enter_context(rpc_server(cards, address, capability=capabilities, other_mib=other))
                for address, (cards, capabilities, other) in zip(self.addresses, machines, strict=True)
            ]

    def run_tightly(self, plan, *prompts, other_mib=None):
        """Other programs take all the headroom. The report calls every card CUDA and its number in the plan."""
        other_mib, local = other_mib or no_room(plan), self.counts[0]
        here = replace(self.case, cards=self.case.cards[:local], capabilities=self.case.capabilities[:local])
        prompts = prompts or ([301] * (plan.chunk * 3 // 4), plan.context - 8)
        with self.servers(other_mib):
            report = here.serve([*plan.flags, "--fit", "off"], *prompts, other_mib=other_mib[:local])
        log, ordinals = report.log, self.by_machine(range(len(self.case.cards)))
        for address, cards in zip(self.addresses, ordinals[1:], strict=True):
            for within, ordinal in enumerate(cards):
                log = log.replace(f"RPC{within}[{address}]", f"CUDA{ordinal}")
        for ordinal in range(local, len(self.case.cards)):
            log = log.replace(f"device RPC{ordinal - local},", f"device CUDA{ordinal},")
        return llama_cpp.Report(report.ok, log, len(self.case.cards))

    def differences(self, plan, report):
        """As in `llama_cases`, which looks for a projector under its card's CUDA name."""
        names = {f"RPC{number}": f"CUDA{self.counts[0] + number}" for number in range(sum(self.counts[1:]))}
        plan = replace(plan, flags=[names.get(word, word) for word in plan.flags])
        return differences(plan, report, self.case.options.get("mmproj"))


def draw_cluster(seed, folder, *, offload=False, most_mib=5000):
    """A random case whose cards are on several machines, and its plan. All of its weights cross the loopback."""
    for attempt in itertools.count(seed * 1000):
        architecture = list(ARCHITECTURES)[seed % len(ARCHITECTURES)]
        case, plan = draw_case(attempt, folder, architecture, offload=offload)
        if len(case.cards) > 1 and sum(gpu.weights_bytes for gpu in plan.gpus[1:]) < most_mib * MIB:
            cluster = Cluster(case, [1, *random.Random(seed).choice(_SERVERS[len(case.cards)])])
            return cluster, autosplit.plan(case.model, **cluster.described())


def remote_compute_buffers(seed, folder, architecture):
    """Our MiB and the real ones for a random model, on a remote card that has all but the first layers and the head."""
    draw = random.Random(seed)
    model, _ = draw_model(draw, architecture)
    file = write_gguf(model, Path(folder, "m.gguf"))
    options = {"cache": draw.choice(["fp16", "q8_0"]), "chunk": draw.choice([512, 2048]), "gpus": "80GB Ampere"}
    with rpc_server([1_000_000] * 2) as server:
        request = read_request(file, options | {"rpc": f"{server.address}=2x80GB Ampere", "platform": "linux"})
        settings = request.loader.leanest(request.settings_at(1024 * draw.choice([8, 32, 128])))
        split = f"2,{len(request.loader.blocks) - 3},1"
        flags = [*request.loader.card_flags(settings, {0, 1, 2}), *request.loader.launch(settings, split).flags]
        command = [llama_cpp.SERVER.with_name("llama-fit-params"), "-m", file, *flags, "--fit-print", "on"]
        done = subprocess.run(command, env=llama_cpp.environment([1_000_000]), capture_output=True, text=True)
    (real,) = (int(line.split()[-1]) for line in done.stdout.splitlines() if line.startswith("RPC0"))
    return compute_buffers(request, settings, split)[1] / MIB, real
