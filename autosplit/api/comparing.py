"""`compare`: the choices that a folder or a repository offers on some cards."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

from autosplit.api.caveats import about_a_long_context, assumptions_in_brief, assumptions_of_any_plan
from autosplit.api.choices import Choice, choices_of
from autosplit.api.machines import machine_for
from autosplit.api.request import prefers_gguf, read_request
from autosplit.api.result import SCHEMA_VERSION
from autosplit.common.errors import AutosplitError
from autosplit.common.text import one_line
from autosplit.options import Options, PathLike, check_keywords, check_values, value_of
from autosplit.profiler import read_models
from autosplit.profiler.model.spec import ModelSpec
from autosplit.profiler.sources.places import Offered, chosen_from, offered_at

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class Comparison:
    """Iterating over it gives the choices: the smallest quant first, and in each the most precise cache."""

    model: str
    gpus: list[str]  # the cards' names
    context: int | None  # which every choice reaches, if one was asked for
    choices: list[Choice]
    warnings: list[str]  # among them, why a quant could not be planned
    assumptions: list[str]
    _assumed_in_brief: Sequence[str] = field(default=(), repr=False, compare=False)
    _too_short: Sequence[Choice] = field(default=(), repr=False)  # those that `context` ruled out

    def __iter__(self) -> Iterator[Choice]:
        return iter(self.choices)

    def __len__(self) -> int:
        return len(self.choices)

    @property
    def fits(self) -> bool:
        return any(choice.fits for choice in self.choices)

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        about = {"model": self.model, "gpus": self.gpus, "context": self.context, "fits": self.fits}
        choices = [choice.to_dict() for choice in self.choices]
        notes = {"assumptions": self.assumptions, "warnings": self.warnings}
        return {"schema_version": SCHEMA_VERSION, **about, "choices": choices, **notes}


def compare(model: PathLike, **options: Unpack[Options]) -> Comparison:
    """List each quant of a folder or a repository with each cache type, on the fastest card alone and on all.

    With a `context`, only the choices that reach it.
    """
    check_keywords(options)
    check_values(options)
    if options.get("profile") is not None:
        raise AutosplitError("A profile holds one plan, so it cannot be compared. Leave --profile out.")
    progress = options.pop("progress", None)
    offered = offered_at(model, options.get("revision"), progress, gguf_first=prefers_gguf(options))
    if wanted := options.pop("quant", None):
        offered = [chosen_from(offered, wanted, model)]
    models = read_models([each.read for each in offered], progress)
    any_maker = any(isinstance(each, ModelSpec) and each.format == "gguf" for each in models)
    machine = machine_for(options, any_maker=any_maker)

    choices: list[Choice] = []
    problems: dict[str, AutosplitError] = {}
    for quant, spec in zip(offered, models, strict=True):
        try:
            if isinstance(spec, AutosplitError):
                raise spec
            request = read_request(spec, options, machine=machine)
            choices += list(choices_of(request, quant.name, _flags_for(quant)))
        except AutosplitError as error:
            problems[quant.name] = error
    if not choices:  # every one failed, as with a mistake in the options
        raise next(iter(problems.values()))
    choices.sort(key=lambda choice: choice.size_bytes)
    context = cast(int | None, value_of(options, "context"))
    uses_ram = any(choice.offloads and choice.tokens_per_second for choice in choices)
    return Comparison(
        model=one_line(model),
        gpus=[card.name for card in machine.cards],
        context=context,
        choices=[choice for choice in choices if choice.fits or not context],
        warnings=[
            *machine.warnings,
            *about_a_long_context(request.loader.model, "model", context or 0),
            *(f"{name}: {error}" for name, error in problems.items()),
        ],
        assumptions=list(assumptions_of_any_plan(request, speed_uses_ram=uses_ram)),
        _assumed_in_brief=list(assumptions_in_brief(request, speed_uses_ram=uses_ram)),
        _too_short=[choice for choice in choices if context and not choice.fits],
    )


def _flags_for(quant: Offered) -> list[str]:
    if quant.revision:
        return ["--revision", quant.revision]
    return ["--quant", quant.quant] if quant.quant else []
