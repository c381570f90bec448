"""Running a task in another interpreter, which needs the loader but not autosplit. It reports in lines of JSON."""

from __future__ import annotations

import importlib
import json
import os
import queue
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from autosplit.common.errors import AutosplitError
from autosplit.loaders.software import is_exllama_checkout

Event = dict[str, Any]
_MARK = b"@autosplit "  # loaders and start-up hooks print to the same stream

# Lends the child this package's folder alone, not the libraries around it, and takes the current folder off its path.
_BOOTSTRAP = """
import sys
if sys.version_info < (3, 10):
    sys.exit("autosplit needs Python 3.10 or later in the loader's environment")
sys.path[:] = [entry for entry in sys.path if entry]
package = sys.modules["autosplit"] = type(sys)("autosplit")
package.__path__ = [sys.argv[1]]
from autosplit.adapters.child import serve
serve(sys.argv[2])
"""


class ChildStopped(AutosplitError):
    """The child died or fell silent before its task was done."""

    def __init__(self, message: str, *, silent: bool = False) -> None:
        super().__init__(message)
        self.silent = silent


def run_task(python: str, task: str, argument: Any, env: Mapping[str, str], patience: float) -> Iterator[Event]:
    """The events of `run` in the module `task`. An event's "patience" replaces the seconds allowed until the next."""
    command = [python, "-c", _BOOTSTRAP, str(Path(__file__).parent.parent), task]
    with tempfile.TemporaryFile() as errors, tempfile.TemporaryFile() as request:
        request.write(json.dumps(argument).encode())
        request.seek(0)
        try:
            child = subprocess.Popen(
                command, stdin=request, stdout=subprocess.PIPE, stderr=errors, env={**os.environ, **env}
            )
        except OSError as error:
            raise ChildStopped(f"Python could not be started: {error.strerror}") from None
        events: queue.Queue[Event | None] = queue.Queue()
        threading.Thread(target=_read_events, args=(child.stdout, events), daemon=True).start()
        try:
            wait = patience
            while (event := _next_event(events, wait)) and not event.get("done"):
                wait = event.get("patience", patience)
                yield event
        finally:
            child.kill()
            with suppress(subprocess.TimeoutExpired):  # a process stuck in the driver may not die at all
                child.wait(10)
        if event is None:
            errors.seek(0)
            lines = errors.read().decode(errors="replace").strip().splitlines()
            raise ChildStopped(lines[-1] if lines else "the process ended without a message")


def _next_event(events: queue.Queue[Event | None], seconds: float) -> Event | None:
    # In short waits, because Ctrl-C does not interrupt a long one on Windows.
    for _ in range(max(1, round(4 * seconds))):
        with suppress(queue.Empty):
            return events.get(timeout=0.25)
    raise ChildStopped(f"there was no answer for {seconds:g} seconds", silent=True)


def _read_events(stream: IO[bytes], events: queue.Queue[Event | None]) -> None:
    with stream, suppress(ValueError):
        for line in stream:
            if line.startswith(_MARK):
                events.put(json.loads(line[len(_MARK) :]))
    events.put(None)


def serve(task: str) -> None:
    """The child's side."""
    if is_exllama_checkout(Path.cwd()):
        sys.path.append(str(Path.cwd()))

    def send(event: Event) -> None:
        sys.stdout.flush()
        sys.stdout.buffer.write(b"\n" + _MARK + json.dumps(event).encode() + b"\n")
        sys.stdout.buffer.flush()

    try:
        for event in importlib.import_module(f"autosplit.adapters.{task}").run(json.load(sys.stdin)):
            send(event)
    except AutosplitError as error:
        send({"error": str(error)})
    send({"done": True})
