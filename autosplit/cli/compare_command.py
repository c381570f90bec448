"""`autosplit compare`: one table of the choices, within 80 columns."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated

import typer

from autosplit.api.choices import Choice
from autosplit.api.comparing import Comparison
from autosplit.api.comparing import compare as compare_choices
from autosplit.cli.notes import Detail, notes, shown_assumptions
from autosplit.cli.options import Json, Quiet, Verbose, with_options
from autosplit.cli.output import WIDTH, lines_to_paste, show, show_json, wrap
from autosplit.cli.plan_command import READING
from autosplit.cli.reports import clip, gib, table, title
from autosplit.cli.speed_words import speed_range
from autosplit.common.progress import progress_bar
from autosplit.common.split_words import AUTO
from autosplit.common.text import listed
from autosplit.loaders import loader_named
from autosplit.loaders.contract.info import SplitKind
from autosplit.options import OFFLOADS, OPTIONS, Options, flag_of, flags_of

_WHY_NO_SPEED = (
    "Speed is estimated only for llama.cpp and ExLlamaV2 on known RTX cards, for one sequence without drafting or "
    "tensor parallelism."
)
_AMPLE_CONTEXT = 32768  # the example is the largest quant that reaches this on the cards


@with_options(*(name for name in OPTIONS if name != "profile"))
def compare(
    options: Options,
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A folder or a hub id with several quants, or one.")],
    as_json: Json = False,
    quiet: Quiet = False,
    verbose: Verbose = False,
) -> None:
    """List the quants and cache types that fit, with their context and speed. --context keeps those that reach it."""
    detail = Detail.of(quiet=quiet, verbose=verbose)
    with progress_bar(READING) as progress:
        result = compare_choices(model, **options | {"progress": progress})
    if as_json:
        show_json(result.to_dict())
    else:
        show("\n".join(line.rstrip() for line in _lines(result, model, options)) + "\n")
        notes(result.warnings, shown_assumptions(result.assumptions, result._assumed_in_brief, detail))
    raise typer.Exit(0 if result.fits else 1)


def _lines(result: Comparison, model: str, options: Options) -> Iterator[str]:
    loaders = listed(dict.fromkeys(loader_named(each.loader).title for each in (*result, *result._too_short)))
    yield title(result.model, loaders, *([f"at least {result.context:,} tokens"] if result.context else []))
    yield ""
    if result.choices:
        yield from _table(result)
        yield ""
    if not result.fits:
        yield wrap(_why_nothing(result), "  ", "  ")
        return
    yield wrap(_legend(result), "  ", "  ")
    example = _example(result.choices)
    where = "" if example.only_gpu is None else f" on GPU {example.only_gpu} alone"
    yield ""
    yield wrap(f"To get the settings, as for {example.quant} with the {example.cache} cache{where}:", "  ", "  ")
    yield from lines_to_paste(["autosplit", "plan", model, *_example_flags(example, options)], indent="    ")
    yield wrap(_how_to_change_it(result, example), "  ", "  ")


def _table(result: Comparison) -> Iterator[str]:
    """A cache type that changes no figure has no row. A name that the table has no room for gets a line of its own."""
    alone = [each.only_gpu for each in (*result, *result._too_short) if each.only_gpu is not None]
    sets = list(dict.fromkeys([*alone, *(each.only_gpu for each in result)]))
    speed = ["Tokens/s"] if any(choice.tokens_per_second for choice in result) else []
    ram = ["RAM"] if any(choice.offloads for choice in result) else []
    # A card alone offloads only what the user has asked for, and then all cards offload the same.
    headings = [["Context", *speed, ""] for _ in sets[:-1]] + [["Context", *ram, *speed]]
    names, rows = ["Quant"], [["Cache", "GiB", *(word for words in headings for word in words)]]
    for (quant, size), of_quant in groupby(result, lambda each: (each.quant, each.size_bytes)):
        previous = None
        for cache, of_cache in groupby(of_quant, lambda each: each.cache):
            by_set = {each.only_gpu: each for each in of_cache}
            columns = zip(sets, headings, strict=True)
            cells = [cell for only, words in columns for cell in _cells(by_set.get(only), words)]
            if cells != previous:
                names.append("" if previous else quant)
                rows.append([cache, "" if previous else gib(size), *cells])
            previous = cells
    figures = table(rows, left=1)
    width = max(len(name) for name in names if name == "Quant" or 2 + len(name) + len(figures[0]) <= WIDTH)
    yield _group_titles(" " * (2 + width) + figures[0], [_name_of_set(result, only) for only in sets])
    for name, line in zip(names, figures, strict=True):
        if len(name) > width:
            yield f"  {clip(name, WIDTH - 2)}"
            name = ""
        yield f"  {name:<{width}}{line}"


def _cells(choice: Choice | None, headings: Sequence[str]) -> list[str]:
    figures = {"Context": "-"}
    if choice and choice.fits:
        figures["Context"] = f"{choice.max_context:,}"
        if choice.offloads:  # what is left over after the offload says little, since more of it gives more
            figures["Context"] = f"{choice.context:,}"
            figures["RAM"] = gib(choice.host_bytes)
        if choice.tokens_per_second:
            figures["Tokens/s"] = speed_range(choice.tokens_per_second, uses_ram=choice.offloads)
    return [figures.get(heading, "") for heading in headings]


def _name_of_set(result: Comparison, only_gpu: int | None) -> str:
    if only_gpu is not None or len(result.gpus) == 1:
        return f"{clip(result.gpus[only_gpu or 0], 14)}{'' if only_gpu is None else ' alone'}"
    return "Both cards" if len(result.gpus) == 2 else f"All {len(result.gpus)} cards"


def _group_titles(heading: str, titles: Sequence[str]) -> str:
    """The last starts above its first column. One before it may start further left, so that the two do not meet."""
    *earlier, last = titles
    start = heading.rindex("Context")
    first = ""
    if earlier:
        first = " " * min(heading.index("Context"), start - len(earlier[0]) - 2) + earlier[0]
    return first.ljust(min(start, WIDTH - len(last))) + last


def _legend(result: Comparison) -> str:
    sentences = ["Context is the longest that fits on the cards."]
    if any(choice.offloads for choice in result):
        sentences.append("A row with RAM keeps so many GiB there, and a larger --context keeps more.")
    if not any(choice.tokens_per_second for choice in result):
        sentences.append(_WHY_NO_SPEED)
    elif result.context:
        sentences.append(f"Speeds are estimates for the start of a chat, with a split for {result.context:,} tokens.")
    else:
        sentences.append("Speeds are estimates for the start of a chat.")
    return " ".join(sentences)


def _example_flags(example: Choice, options: Options) -> list[str]:
    """With `auto` for the offload, so that they still fit when the user changes the quant."""
    own = {name: value for name, value in example.options.items() if name not in OFFLOADS}
    if own != example.options:
        own[_offload_option(example)] = AUTO
    return flags_of({name: value for name, value in options.items() if name not in own} | own)


def _offload_option(choice: Choice) -> str:
    return next(name for name in OFFLOADS if name in loader_named(choice.loader).options)


def _how_to_change_it(result: Comparison, example: Choice) -> str:
    sentences = []
    changing = [flag_of(name) for name in ("quant", "revision", "cache") if len(_values_of(name, result)) > 1]
    if changing:
        then = "" if result.context else ", and leave --context out or give your own"
        sentences.append(f"For another row, change {listed(changing)}{then}.")
    alone = [choice.only_gpu for choice in result if choice.fits and choice.only_gpu is not None]
    if alone and any(choice.only_gpu is None for choice in result):
        sentences.append(f"--only-gpu {alone[0]} is for that card alone.")
    if offloading := next((choice for choice in result if choice.options.keys() & OFFLOADS), None):
        sentences.append(f"A row with RAM needs {flag_of(_offload_option(offloading))} auto.")
    if loader_named(example.loader).split.kind is SplitKind.DEVICE_MAP:
        return " ".join([*sentences, "--print python gives a program that loads it."])
    return " ".join([*sentences, "--print command gives the whole command."])


def _values_of(option: str, result: Comparison) -> set[str | None]:
    return {choice.options.get(option) for choice in result}


def _example(choices: Sequence[Choice]) -> Choice:
    """The largest quant with an ample context and at least 8 bits in its cache, on the cards alone if there is one."""

    def merit(choice: Choice) -> tuple[bool, bool, bool, int]:
        is_precise, is_ample = choice.cache.startswith(("fp", "q8")), choice.max_context >= _AMPLE_CONTEXT
        return not choice.offloads, is_ample, is_precise, -choice.size_bytes if choice.offloads else choice.size_bytes

    return max((choice for choice in choices if choice.fits), key=merit)


def _why_nothing(result: Comparison) -> str:
    best = max(result._too_short, key=lambda choice: choice.max_context, default=None)
    if best and best.max_context:
        return (
            f"No choice reaches {result.context:,} tokens. The longest on the cards is {best.max_context:,}, "
            f"for {best.quant} with the {best.cache} cache."
        )
    return "Nothing fits. `autosplit plan` with one of the quants says what would."
