"""The settings of the loaders that take a device map."""

from __future__ import annotations

from dataclasses import dataclass

from autosplit.loaders.contract.settings import Settings


@dataclass(frozen=True)
class DeviceMapSettings(Settings):
    bfloat16: bool = False  # a host runs the model in BF16, whatever the config says
    expandable_segments: bool = False  # cost it as if the user had turned them on, to offer that as a remedy
