"""A plan's warnings and assumptions, on standard error."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum

from autosplit.api.result import Plan
from autosplit.cli.output import note
from autosplit.common.errors import AutosplitError


class Detail(Enum):
    """How much is said of the assumptions. Warnings are always shown."""

    QUIET = "none"
    FOLDED = "one line"
    VERBOSE = "a line for each"

    @staticmethod
    def of(*, quiet: bool, verbose: bool) -> Detail:
        if quiet and verbose:
            raise AutosplitError("--quiet shows no assumptions, and --verbose all of them. Give only one.")
        if quiet:
            return Detail.QUIET
        return Detail.VERBOSE if verbose else Detail.FOLDED


def show_notes(plan: Plan, detail: Detail) -> None:
    notes(plan.warnings, shown_assumptions(plan.assumptions, plan._assumed_in_brief, detail))


def shown_assumptions(in_full: Sequence[str], in_brief: Sequence[str], detail: Detail) -> Sequence[str]:
    if detail is Detail.VERBOSE:
        return in_full
    if detail is Detail.QUIET or not in_full:
        return []
    return [f"{'; '.join(in_brief)}. --verbose says more."]


def notes(warnings: Sequence[str], assumptions: Sequence[str]) -> None:
    for kind, texts in (("warning", warnings), ("assumed", assumptions)):
        for text in texts:
            note(kind, text)
