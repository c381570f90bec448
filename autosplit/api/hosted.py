"""How a load inside a host differs from one that `autosplit.load` makes."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from autosplit.loaders.base import Settings
from autosplit.loaders.software import Software


@dataclass(frozen=True)
class Hosted:
    software: Software
    samples_on_first_card: bool = False  # it generates through transformers
    settings: dict[str, int] = field(default_factory=dict)  # fields of Settings that have no option
    draft_settings: dict[str, Any] = field(default_factory=dict)  # where the draft's differ from the main model's
    has_settings: bool = True  # or else a profile fills in those that were not given

    def applied_to(self, settings: Settings) -> Settings:
        changes: dict[str, Any] = dict(self.settings)
        return replace(settings, **changes)
