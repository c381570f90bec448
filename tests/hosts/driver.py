"""Starting the small hosts under `autosplit run`."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

SMALL = Path(__file__).parent / "small"
CARDS = ["--gpus", "2x3090", "--platform", "linux"]


@dataclass
class Session:
    status: int
    events: list
    log: str

    @property
    def loads(self):
        return [event for event in self.events if "load" in event]

    @property
    def splits(self):
        return [load.get("split", load.get("gpu_split")) for load in self.loads]

    def steps(self, name):
        return [event for event in self.events if event.get("step") == name]


def command_of(host, flags, run, python):
    script = {"webui": "server.py", "tabby": "main.py"}[host]
    return [
        sys.executable,
        "-m",
        "autosplit",
        "run",
        *run,
        "--",
        *map(str, [*(python or [sys.executable, script]), *flags]),
    ]


def variables(steps, era=2025, config=None, **more):
    own = {"STEPS": json.dumps(steps), "ERA": str(era), "USER_CONFIG": json.dumps(config or {})}
    return own | {"PYTHONDONTWRITEBYTECODE": "1"} | more


def start(host, flags, steps=(), *, run=CARDS, python=None, cwd=None, base=None, **settings):
    """`python` replaces the interpreter and the script. `base` is the environment to start from."""
    done = subprocess.run(
        command_of(host, flags, run, python),
        cwd=cwd or SMALL / host,
        env=(base or dict(os.environ)) | variables(steps, **settings),
        capture_output=True,
        text=True,
    )
    events = [json.loads(line[6:]) for line in done.stdout.splitlines() if line.startswith("event ")]
    return Session(done.returncode, events, done.stderr)
