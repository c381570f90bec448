"""Running a program of the user's, so that it never outlives us and its own configuration plays no part."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

_CONFIG_FOLDERS = ("XDG_CONFIG_HOME", "APPDATA", "PROGRAMDATA")
_SECONDS_TO_DIE = 10  # a process that is stuck in the driver may not die at all


def unconfigured_environment(prefix: str, empty_folder: Path) -> dict[str, str]:
    """Ours, without the variables that start with `prefix`, and with no configuration files to be found."""
    kept = {name: value for name, value in os.environ.items() if not name.upper().startswith(prefix)}
    return kept | dict.fromkeys(_CONFIG_FOLDERS, str(empty_folder))


@contextmanager
def running(command: Sequence[str], env: Mapping[str, str], log: Path) -> Iterator[subprocess.Popen[bytes]]:
    """All that it prints goes to `log`. It is killed at the end, with its children, since it may be a wrapper."""
    with log.open("wb") as output:
        process = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    try:
        yield process
    finally:
        kill(process)


def stop_politely(process: subprocess.Popen[bytes]) -> None:
    """Lets it print its last words. Behind a wrapper, the program is the wrapper's child."""
    import psutil

    with suppress(psutil.Error, subprocess.TimeoutExpired):
        parent = psutil.Process(process.pid)
        for each in parent.children(recursive=True) or [parent]:
            each.terminate()
        process.wait(_SECONDS_TO_DIE)


def kill(process: subprocess.Popen[bytes]) -> None:
    """With its children."""
    if process.poll() is not None:
        return
    import psutil

    children = []
    with suppress(psutil.Error):
        children = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    for child in children:
        with suppress(psutil.Error):
            child.kill()
    with suppress(subprocess.TimeoutExpired):
        process.wait(_SECONDS_TO_DIE)
