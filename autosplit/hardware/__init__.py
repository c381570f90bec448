"""The machine's cards in CUDA's order, read from the driver or described by the user. No CUDA context is created."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace

from autosplit.common.errors import OptionError
from autosplit.common.files import user_path
from autosplit.hardware.catalogue import describe_cards
from autosplit.hardware.host import parse_platform, this_platform
from autosplit.hardware.machine import Machine


def find_machine(gpus: str | os.PathLike[str] | Sequence[str] | None = None, platform: str | None = None) -> Machine:
    """`gpus` is a description, a machine file, or None for this machine."""
    wanted = parse_platform(platform) if platform else None
    if gpus is None:
        if wanted not in (None, this_platform()):
            raise OptionError(
                f"--platform {wanted} is for described cards, and this machine runs {this_platform()}.",
                "Add --gpus, or leave --platform out.",
            )
        from autosplit.hardware.nvml import read_machine

        return read_machine()
    if not isinstance(gpus, str | os.PathLike):
        gpus = ",".join(map(str, gpus if isinstance(gpus, Sequence) else [gpus]))
    path = user_path(gpus)
    is_file = os.path.isfile(path)  # noqa: PTH113 - never raises
    looks_like_path = path.suffix.lower() == ".json" or len(path.parts) > 1
    if isinstance(gpus, str) and not is_file and not looks_like_path:
        return Machine(describe_cards(gpus), wanted or this_platform())
    from autosplit.hardware.machine_file import read_machine_file

    machine = read_machine_file(path)
    return replace(machine, platform=wanted or machine.platform)
