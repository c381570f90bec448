"""What `plan` prints for a place with several GGUF quants."""

from __future__ import annotations

from dataclasses import asdict
from typing import NoReturn

from autosplit.api.presenting import present
from autosplit.api.quant_plans import plan_each
from autosplit.api.solving import solve
from autosplit.cli.notes import notes
from autosplit.cli.output import show, show_json, wrap
from autosplit.cli.reports import clip, gib, table, title
from autosplit.options import Options, value_of
from autosplit.profiler.sources.places import short_names
from autosplit.profiler.sources.quants import SeveralQuants


def show_quants(several: SeveralQuants, options: Options, as_json: bool) -> NoReturn:
    plans, best = plan_each(several.quants, options)
    fits = any(plan.fits for plan in plans)
    if as_json:
        show_json({**present(solve(best)).to_dict(), "quants": [asdict(plan) for plan in plans]})
        raise SystemExit(0 if fits else 1)
    context = value_of(options, "context")
    rows = [["Quant", "GiB", f"Fits {context:,}" if context else "Fits", "Longest context"]]
    for plan, name in zip(plans, short_names([plan.name for plan in plans]), strict=True):
        verdict = "yes" if plan.fits else "no"
        if plan.problem:
            verdict = "?"
        longest = f"{plan.max_context:,}" if plan.max_context else "-"
        rows.append([clip(name, 36), gib(plan.size_bytes), verdict, longest])
    advice = f"Name one for its flags, or for what would make it fit, as in {several.example}"
    more = "`autosplit compare` adds the cache types, the fastest card alone and the speed."
    ending = (wrap(sentence, "  ", "  ") for sentence in (advice, more))
    show("\n".join([title(several.label, f"{len(plans)} quants"), "", *table(rows, left=1), "", *ending]))
    notes([f"{plan.name}: {plan.problem}" for plan in plans if plan.problem], [])
    raise SystemExit(0 if fits else 1)
