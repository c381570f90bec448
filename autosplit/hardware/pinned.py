"""The limit that Windows and WSL2 put on pinned system RAM. It is not a fixed number, and no API reports it."""

from __future__ import annotations

from dataclasses import dataclass

from autosplit.common.units import format_size
from autosplit.hardware.host import system_ram
from autosplit.hardware.machine import Machine
from autosplit.hardware.measurements import Measurements

# The sources of these figures are in docs/troubleshooting.md.
LOWEST_REPORTED_CAP = 500 * 10**6  # WSL2 on Windows 10
_WINDOWS_SHARE = 0.4  # the share of the RAM that we assume can be pinned; Windows 11 refuses at about a half
WAYS_OUT = "Use native Linux, or Windows 11 22H2 or later after `wsl --update`, which pins up to about half of the RAM"


@dataclass(frozen=True)
class PinnedLimit:
    size: int | None  # None if nothing is known to limit it
    source: str = ""  # where the limit comes from, as messages name it
    warn_above: int | None = None  # some machines like this one refuse to pin more than this

    @staticmethod
    def of(machine: Machine, stated: int | None) -> PinnedLimit:
        if stated is not None:
            return PinnedLimit(stated, "--pinned-limit")
        reached, refused = Measurements(machine).pinned() or (0, False)
        if refused:
            return PinnedLimit(reached, "`autosplit doctor --probe`")
        warn_above = max(reached, LOWEST_REPORTED_CAP) if machine.platform == "wsl2" else None
        if not machine.live:
            return PinnedLimit(None, warn_above=warn_above)
        if machine.platform == "linux":
            return PinnedLimit(system_ram().total, "the size of the RAM")
        return PinnedLimit(max(reached, int(_WINDOWS_SHARE * system_ram().total)), "40% of the RAM", warn_above)

    def allows(self, size: int) -> bool:
        return self.size is None or size <= self.size

    def excess(self, size: int) -> str:
        """Return the message for a size that is over the limit."""
        return f"It pins {format_size(size)} of system RAM, and {self.source} allows {format_size(self.size or 0)}."

    def doubt(self, size: int) -> str | None:
        """Return a warning if some machines like this one would refuse to pin `size` bytes."""
        if self.warn_above is None or size <= self.warn_above:
            return None
        return (
            f"It pins {format_size(size)} of system RAM. WSL2 on Windows 10 refuses from 0.5 to 2 GiB on, with the "
            "words 'CUDA error: out of memory'. `autosplit doctor --probe` finds your limit."
        )
