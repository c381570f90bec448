"""How long one generated token takes. Generation is bound by memory, so it follows from the bytes that are read."""

from __future__ import annotations

from typing import NamedTuple

BYTES_PER_GB = 1e9  # bandwidths are decimal


class Reads(NamedTuple):
    """What one device reads for one token."""

    nbytes: int = 0  # weights, with only the experts that are chosen, and the cache
    layers: int = 0  # of which it has some weights. Only those of system RAM are used


class DeviceSpeed(NamedTuple):
    """One kind of device in one loader. `benchmarks/generation.py` fits these to published runs."""

    efficiency: float  # the share of the nominal bandwidth that is reached
    seconds_per_layer: float  # for starting its kernels or threads, whatever their size

    def seconds_to_read(self, nbytes: int, bandwidth: float) -> float:
        return nbytes / (self.efficiency * bandwidth * BYTES_PER_GB)


class SpeedModel(NamedTuple):
    card: DeviceSpeed
    ram: DeviceSpeed | None = None  # None where no run with weights in system RAM was published
