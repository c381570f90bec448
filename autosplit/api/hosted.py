"""How a load inside a host, such as text-generation-webui, differs from one that `autosplit.load` makes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from autosplit.loaders.software import Software


class Hosted(NamedTuple):
    software: Software
    samples_on_first_card: bool  # it generates through transformers
    settings: Mapping[str, Any]  # fields of the loader's settings that have no option
    companion_settings: Mapping[str, Mapping[str, Any]]  # by role, where they differ from the main model's
    has_settings: bool  # for the model. If not, a profile fills in those that were not given
