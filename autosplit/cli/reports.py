"""The human-readable reports. Each fits in 80 columns."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from typing import TYPE_CHECKING, Any

from autosplit.adapters.recipe import map_lines
from autosplit.api.result import GpuPlan, Plan
from autosplit.cli.output import WIDTH, lines_to_paste, shell_command_to_paste, variables_to_paste, wrap
from autosplit.cli.speed_words import speed_range
from autosplit.common.text import listed
from autosplit.common.units import GIB, MIB, format_size
from autosplit.hardware.machine import CUDA, Machine
from autosplit.loaders import loader_named
from autosplit.loaders.contract.info import SplitKind
from autosplit.solver.remedies import Remedy

if TYPE_CHECKING:
    from autosplit.api.verification import Verification

_KERNEL_SWITCHES = ("--no_flash_attn", "--no_xformers", "--no_sdpa")
_BAR = 48  # the width of a card's memory bar
_LEGEND = "█ weights  ▓ cache  ▒ working  ░ CUDA  · free"
# Column widths in the table of cards. A card's name is clipped to make room for the list of its layers.
_SHORTEST_NAME, _NAME, _NAME_AND_LAYERS = 9, 18, 31


def table(rows: Sequence[Sequence[str]], *, left: int) -> list[str]:
    """Lay out rows in columns. The first `left` columns are aligned left, and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  " + "  ".join(cell.ljust(widths[i]) if i < left else cell.rjust(widths[i]) for i, cell in enumerate(row))
        for row in rows
    ]


def title(*parts: str) -> str:
    line = " · ".join(parts)
    return line if len(line) <= WIDTH else clip(parts[0], WIDTH) + "\n" + wrap(" · ".join(parts[1:]))


def gib(size: int) -> str:
    return f"{size / GIB:.1f}"


def plan_report(plan: Plan, *, judged: bool = False, settings: Sequence[str] = ()) -> str:
    """`settings` are lines to show in place of the plan's own flags."""
    return "\n".join(line.rstrip() for line in _plan_lines(plan, judged, settings))


def _plan_title(plan: Plan) -> str:
    tokens = f"{plan.context:,} tokens"
    if plan.batch > 1:
        tokens = f"{plan.batch} x {tokens}"
    settings = [tokens, f"{plan.cache.upper()} cache", *(["MTP"] if plan.mtp else [])]
    settings += ["tensor parallel"] if plan.tensor_parallel else []
    return title(plan.model, plan.format, loader_named(plan.loader).title, *settings)


def split_words(loader: str, split: str) -> str:
    syntax = loader_named(loader).split
    if syntax.kind is SplitKind.LAYERS:
        return f"The partition {split}"
    if syntax.kind is not SplitKind.DEVICE_MAP:
        return f"{syntax.flag} {split}"
    return f"max_memory of {', '.join(f'{round(float(number), 2):g}' for number in split.split(','))} GiB"


def _split_words(plan: Plan) -> str:
    if plan.tensor_parallel and loader_named(plan.loader).split.kind is SplitKind.LAYERS:
        return f"The split {plan.split}"
    return split_words(plan.loader, plan.split or "")


def _plan_lines(plan: Plan, judged: bool, settings: Sequence[str]) -> Iterator[str]:
    platform, kind = plan._origin.machine.platform, loader_named(plan.loader).split.kind
    yield _plan_title(plan)
    yield ""
    if not plan.fits:
        verdict = f"{_split_words(plan)} does not fit." if judged else "Does not fit."
        yield wrap(f"{verdict} {plan.problem}", "  ", "  ")
    elif judged:
        yield f"  {_split_words(plan)} fits."
        if kind in (SplitKind.SHARES, SplitKind.LAYERS):  # it may hold only with the other flags
            yield from ("", *_settings_lines(plan))
    elif settings:
        yield from settings
    elif plan.device_map:
        yield from (f"  {line}" for line in map_lines(plan.device_map))
        yield f"  # The closest {_split_words(plan)}"
    elif not (webui_flags := loader_named(plan.loader).webui_flags):
        yield from _settings_lines(plan)
    else:
        # Spelled for text-generation-webui. `--print flags` has the words for the loader's own scripts.
        context, cache = webui_flags
        # The web UI sizes its cache by its context.
        tokens = plan.cache_tokens // plan.batch if plan._origin.has_longer_cache else plan.context
        words = [*_split_words(plan).split(), context, str(tokens)]
        if plan.tensor_parallel:
            words.append("--enable_tp")
        if plan.cache != "fp16":
            words += [cache, plan.cache]
        # If it is unknown whether flash-attn is installed, the plan holds either way and no switch is shown.
        # A plan with --no_flash_attn holds only with its kernel switches.
        if "--no_flash_attn" in plan.flags:
            words += [flag for flag in plan.flags if flag in _KERNEL_SWITCHES]
        yield from lines_to_paste(words, platform)
    if plan.draft_split and plan.fits and loader_named(plan.loader).webui_flags:  # or else it is among the flags
        yield wrap(f"and for the draft, {plan.draft_model}: {plan.draft_split}", "  ", "  ")
    yield ""
    yield from _gpu_table(plan.gpus)
    cards = plan._origin.machine.cards
    for server, indices in groupby(range(len(cards)), lambda index: cards[index].server):
        if server:
            yield wrap(f"On {server}: GPU {listed(indices)}.", "  ", "  ")
    yield ""
    yield wrap(_context_line(plan), "  ", "  ")
    yield from _speed_lines(plan)
    if plan.env and plan.fits and not loader_named(plan.loader).command:
        yield ""
        if plan._origin.machine.leaves_cards_out:
            yield "  Set (so that the loader sees only these cards):"
        elif "CUDA_VISIBLE_DEVICES" in plan.env:
            yield "  Set (these cards differ, so their order has to be fixed):"
        else:
            yield "  Set:"
        yield from variables_to_paste({name: _short_uuids(value) for name, value in plan.env.items()}, platform)
    yield from remedy_lines(plan.remedies)


def _settings_lines(plan: Plan) -> Iterator[str]:
    """The flags, or the whole command where they are of no use without its variables."""
    origin, program = plan._origin, loader_named(plan.loader).command
    if not program:
        yield from lines_to_paste(plan.flags, origin.machine.platform)
        return
    headers = origin.model.headers
    if headers.revision:
        model = [headers.source, *(["--revision", headers.revision] if headers.revision != "main" else [])]
    else:
        model = [str(headers.path or "MODEL")]
    yield from shell_command_to_paste(plan.env, [*program, *model, *plan.flags])


def _short_uuids(value: str) -> str:
    """Shorten a list of GPU UUIDs. CUDA accepts any prefixes that tell the cards apart."""
    short = [word[:12] for word in value.split(",")]
    return ",".join(short) if value.startswith("GPU-") and len(set(short)) == len(short) else value


def remedy_lines(remedies: Sequence[Remedy]) -> Iterator[str]:
    if remedies:
        yield ""
        yield "  What would fit:"
    for number, remedy in enumerate(remedies, 1):
        ending = ":" if remedy.flags else "."
        yield wrap(_with_speed(remedy) + ending, f"  {number}. ", "     ")
        if remedy.flags:
            yield from lines_to_paste(remedy.flags, indent=" " * 7)


def _with_speed(remedy: Remedy) -> str:
    if remedy.tokens_per_second is None:
        return remedy.description
    when = " at first" if "gpu_layers" in remedy.options else ""  # attention on the CPU slows down much more
    return f"{remedy.description} ({speed_range(remedy.tokens_per_second, uses_ram=remedy._uses_ram)} tokens/s{when})"


def _speed_lines(plan: Plan) -> Iterator[str]:
    if plan.tokens_per_second is not None:
        at_first = speed_range(plan.tokens_per_second, uses_ram=plan._uses_ram)
        when_full = plan.tokens_per_second_full and speed_range(plan.tokens_per_second_full, uses_ram=plan._uses_ram)
        later = f", and {when_full} with a full context" if when_full and when_full != at_first else ""
        yield f"  Estimated speed: {at_first} tokens/s{'' if when_full else ' at first'}{later}."
    if plan.faster:
        opening, flags = f"  {_with_speed(plan.faster)}:", " ".join(plan.faster.flags)
        yield from [f"{opening} {flags}"] if len(opening) + len(flags) < WIDTH else [opening, f"    {flags}"]


def _gpu_table(gpus: Sequence[GpuPlan]) -> Iterator[str]:
    rows = [["GPU", "Layers", "Weights", "Cache", "Working", "CUDA", "Free (GiB)"]]
    contents = [textwrap.wrap(gpu.contents or "unused", _NAME_AND_LAYERS - _SHORTEST_NAME) for gpu in gpus]
    name_width = min(_NAME, _NAME_AND_LAYERS - max(len(first) for first, *_ in contents))
    for gpu, (first, *_) in zip(gpus, contents, strict=True):
        figures = [gib(size) if gpu.contents else "" for size in _parts(gpu)]
        free = gpu.available_bytes - gpu.peak_bytes
        rows.append([f"{gpu.index} {clip(gpu.name, name_width)}", first, *figures, gib(free)])
    heading, *lines = table(rows, left=2)
    yield heading
    for gpu, line, (_, *more) in zip(gpus, lines, contents, strict=True):
        yield line
        yield from (" " * heading.index("Layers") + words for words in more)
        if gpu.contents:
            yield f"    {_bar(gpu)}{_bar_caption(gpu)}"
    yield f"    {_LEGEND}"


def _bar_caption(gpu: GpuPlan) -> str:
    if gpu.headroom_bytes < 0:
        return f" short by {format_size(-gpu.headroom_bytes)}"
    if gpu.reserve_bytes:
        return f" keeps {format_size(gpu.reserve_bytes)}"
    return ""


def _parts(gpu: GpuPlan) -> list[int]:
    return [gpu.weights_bytes, gpu.cache_bytes, gpu.working_bytes, gpu.overhead_bytes]


def _bar(gpu: GpuPlan) -> str:
    scale, bar = _BAR / max(gpu.available_bytes, gpu.peak_bytes), ""
    for shade, end in zip("█▓▒░", accumulate(_parts(gpu)), strict=True):
        bar = bar.ljust(round(end * scale), shade)
    return bar.ljust(_BAR, "·")


def _context_line(plan: Plan) -> str:
    line = f"The cache takes {format_size(plan.cache_bytes_per_token)} per token. "
    if loader_named(plan.loader).fills_cards and plan.fits:
        line = f"{line.removesuffix('. ')}, and will hold at least {plan.cache_tokens:,} tokens. "
    if not plan.max_context:
        if plan.cache_tokens != plan.context:
            return line + "No context fits with this cache size and batch."
        return line + "No context fits."
    line += f"Longest context: {plan.max_context:,} tokens"
    if plan.max_context == plan.model_max_context:
        line += ", the model's limit"
    elif plan.model_max_context:
        line += f" of the model's {plan.model_max_context:,}"
    if plan.fits and plan.max_context == plan.context:
        return f"{line}."
    if loader_named(plan.loader).split.kind is SplitKind.DEVICE_MAP:
        return f"{line}, with its own device map (--context {plan.max_context})."
    return f"{line}, with the split {plan.max_context_split} (--context {plan.max_context})."


def verification_report(result: Verification) -> str:
    def mib(size: int | None) -> str:
        return "-" if size is None else f"{size / MIB:,.0f}"

    tried = "The device map" if result.plan.device_map else _split_words(result.plan)
    verdict = f"{tried} {'passed' if result.ok else 'failed'}. {result.summary}"
    lines = [_plan_title(result.plan), "", wrap(verdict, "  ", "  "), ""]
    rows = [["", "", "Peak", "", "CUDA", ""], ["GPU (MiB)", "Free", "predicted", "measured", "predicted", "measured"]]
    for gpu in result.gpus:
        peaks = (gpu.predicted_peak_bytes, gpu.measured_peak_bytes)
        sizes = (gpu.available_bytes, *peaks, gpu.predicted_overhead_bytes, gpu.measured_overhead_bytes)
        rows.append([f"{gpu.index} {clip(gpu.name, _NAME)}", *map(mib, sizes)])
    lines += [line.rstrip() for line in table(rows, left=1)]
    if result.peer_copies:
        copies = ", ".join(f"{copy.source} to {copy.target} {copy.result}" for copy in result.peer_copies)
        all_ok = all(copy.result == "ok" for copy in result.peer_copies)
        fixed = "" if all_ok else " They went through system RAM instead."
        lines += ["", wrap(f"Direct copies: {copies}.{fixed}", "  ", "  ")]
    if result.error:
        lines += ["", wrap(f"The loader said: {clip(result.error, 4 * WIDTH)}", "  ", "  ")]
    return "\n".join(lines)


def inspection_report(model: dict[str, Any]) -> str:
    layers = model["layers"]
    experts = [f"{model['experts']} experts"] if model["experts"] else []
    lines = [title(model["model"], model["architecture"], model["format_label"], f"{len(layers)} layers", *experts), ""]
    head = "tied to the embeddings" if model["tied_head"] else format_size(model["head_bytes"])
    per_token, context, files = model["cache_bytes_per_token"], model["model_max_context"], len(model["files"])
    if per_token is None:
        cache = f"not sized: {listed(model['unsized_attention'])}"
    else:
        cache = f"{format_size(per_token)} per token in FP16"
        if any(layer["attention"] == "sliding" for layer in layers):
            cache += ", or less where a loader keeps only the sliding window"
    facts = {
        "Total": f"{format_size(model['total_bytes'])} in {files} {'files' if files > 1 else 'file'}",
        "Layers": format_size(sum(layer["bytes"] for layer in layers)),
        "Embeddings": format_size(model["embedding_bytes"]),
        "Head": head,
        "Other": format_size(model["other_bytes"]),
        "Attention": f"{model['heads']} heads of {model['head_dim']}, {model['kv_heads']} for keys and values",
        "Cache": cache,
        "Context": f"{context:,} tokens" if context else "not given in config.json",
    }
    lines += [wrap(value, f"  {name:<12}", " " * 14) for name, value in facts.items()]

    def figures(layer: dict[str, Any]) -> list[str]:
        return [layer["attention"], *(f"{layer[key] / MIB:.1f}" for key in ("attention_bytes", "mlp_bytes", "bytes"))]

    rows = [["Layers", "Kind", "Attention", "MLP", "Each (MiB)"]]
    for cells, group in groupby(layers, figures):
        first, *others = (layer["index"] for layer in group)
        rows.append([f"{first}-{others[-1]}" if others else str(first), *cells])
    return "\n".join([*lines, "", *table(rows, left=2)])


def machine_report(machine: Machine) -> str:
    rows = [["GPU", "nvidia-smi", "Total", "Used", "Free", "CUDA (GiB)"]]
    for index, card in enumerate(machine.cards):
        sizes = (card.total_bytes, card.used_bytes, card.free_bytes, machine.default_overhead(card))
        smi = "-" if card.smi_index is None else str(card.smi_index)
        rows.append([f"{index} {clip(card.name, 32)}", smi, *map(gib, sizes)])
    heading, *cards = table(rows, left=1)
    source = f"driver {machine.driver}" if machine.driver else "described"
    if any(card.is_reported for card in machine.local.cards) and machine.live:
        source = "as llama.cpp lists them"
    whose = "CUDA's" if all(card.is_local_cuda for card in machine.cards) else "llama.cpp's"
    lines = [title(f"Cards in {whose} order", machine.platform, source), "", heading]
    for card, line in zip(machine.cards, cards, strict=True):
        lines.append(line)
        if card.server:
            lines.append(f"      on {clip(card.server, 60)}")
        elif card.backend != CUDA:
            lines.append(f"      {card.device or card.backend or 'not a CUDA card'}, so only for llama.cpp")
        for process in card.processes:
            size = "an unknown amount" if process.used_bytes is None else format_size(process.used_bytes)
            lines.append(f"      {clip(process.name, 32)} (PID {process.pid}) holds {size}")
        if card.used_bytes >= GIB // 10 and not (card.processes or card.is_reported):
            lines.append("      held by programs that the driver does not name")
    return "\n".join(lines)


def clip(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 2] + ".."
