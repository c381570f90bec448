"""How a load inside a host, such as text-generation-webui, differs from one that `autosplit.load` makes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from autosplit.loaders.software import Software
from autosplit.options import Options
from autosplit.profiler.model.spec import ModelSpec


class Hosted(NamedTuple):
    software: Software
    samples_on_first_card: bool  # it generates through transformers
    settings: Mapping[str, Any]  # fields of the loader's settings that have no option
    companion_settings: Mapping[str, Mapping[str, Any]]  # by role, where they differ from the main model's
    has_settings: bool  # for the model. If not, a profile fills in those that were not given


# For `plan --for`, where what a host does depends on the model. It returns the options to plan with in place of the
# user's, and None for a host that needs no settings of its own.
ForHost = Callable[[ModelSpec, Options, Software], tuple[Options, Hosted | None]]
