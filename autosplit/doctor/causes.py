"""Finding the causes of the errors in a log. Each clue has a weight, and the cause with the heaviest comes first."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from autosplit.common.units import GIB, MIB, format_size
from autosplit.doctor.evidence import SIZE, Figures, Setting, Traceback, size_of
from autosplit.doctor.finding import Finding
from autosplit.doctor.fixes import FIXES
from autosplit.doctor.log_text import Log
from autosplit.doctor.signatures import SIGNATURES

SURE, LIKELY, PLAUSIBLE, POSSIBLE = 4, 3, 2, 1
_MOST_ERRORS = 50  # of one kind; a server that retries repeats them
_CONTEXT_BYTES, _WINDOWS_CONTEXT_BYTES = 700 * MIB, 1700 * MIB  # the most that reports show outside PyTorch's pool
_LONG_CONTEXT = 16384
_SHORT_CONTEXT = 4096
# From these shares of a card on, other programs or fragmentation are a likely cause rather than a possible one.
_LIKELY_BUSY_SHARE = 0.15
_LIKELY_FRAGMENTED_SHARE = 0.12
TORCH_MESSAGE = rf"(?:outofmemory\.?triedtoallocate|(?<=b)requested:){SIZE}"
_OOM_WITHOUT_FIGURES = (
    r"cudaerror:outofmemory|(?:error|exception):cudaoutofmemory(?!\.?triedto)|cublas_status_alloc_failed"
    r"|cudaerror2at.{0,80}?outofmemory"
)
_LLAMA_CPP = rf"allocating{SIZE}ondevice(\d{{1,2}}):cudamallocfailed"
_LLAMA_STAGES = (  # llama.cpp's final error, for logs that lack the cudaMalloc line before it
    (r"unabletoallocatecuda\d{1,2}buffer", "vram", "llama.cpp found no room on a card for the weights (-ngl, -ts)."),
    (r"failedtoallocatebufferforkvcache", "context", "The weights loaded, and llama.cpp's cache did not fit (-c)."),
    (r"failedtoallocatecompute(?:pp|tg)?buffers", "context", "llama.cpp's compute buffers did not fit (-c, -ub)."),
)
_WRONG_OUTPUT = (
    r"gibberish|garbled|probabilitytensorcontainseither|(?:garbage|nonsense)(?:output|text|token|response)"
    r"|(?:outputs?|get(?:ting)?|gives|produces|generates|answers?|is|are|just|only)(?:garbage|nonsense)(?!collect|_)"
)
_EXLLAMA_OUT_OF_CARDS = r"insufficientvram(?:insplit)?formodelandcache"
_ANY_FAILURE = re.compile(
    r"^Traceback|\b\w*[a-z](?:Error|Exception):(?! No module named '(?:flash_attn|xformers))|\berror:|\bfatal\b|\bOOM\b"
    r"|out\s+of\s+memory|\b[Ss]egmentation fault|core dumped|\bcrash(?:es|ed)?\b|\b[Ff]ailed to load (?:the )?model"
)


class Clue(NamedTuple):
    weight: int
    cause: str
    summary: str
    evidence: tuple[str, ...]


def diagnose(log: Log, setting: Setting) -> list[Finding]:
    readers = (_signatures, _torch, _without_figures, _exllama_out_of_cards, _llama_cpp, _symptoms)
    clues = [clue for read in readers for clue in read(log, setting)]
    best: dict[str, Clue] = {}
    for clue in sorted(clues, key=lambda clue: -clue.weight):
        best.setdefault(clue.cause, clue)
    if len(best) > 1:
        best.pop("unknown", None)
    retried = bool(log.find("retryingwithoutpipeline"))
    if not best and (failures := [line for line in log.text.splitlines() if _is_failure(line, retried)]):
        summary = "Something failed, but nothing in the log shows that memory was the cause."
        best["unknown"] = Clue(POSSIBLE, "unknown", summary, (" ".join(failures[-1].split())[:300],))
    return [Finding(clue.cause, clue.summary, FIXES[clue.cause], clue.evidence) for clue in best.values()]


def _is_failure(line: str, retried: bool) -> bool:
    """Whether a line reports a failure.

    "Traceback" alone does not count, because the web UI prints one for a missing flash-attn and carries on. The last
    line of the traceback decides.
    """
    return (
        not line.startswith("Traceback")
        and not (retried and "cudaMalloc failed" in line)
        and bool(_ANY_FAILURE.search(line[:2000]))
        and not re.search(r"\b[Nn]o \w* ?(OOM|out of)", line[:2000])
    )


def _first_matches(log: Log, pattern: str) -> Iterator[re.Match[str]]:
    return islice(log.find_all(pattern), _MOST_ERRORS)


def _signatures(log: Log, setting: Setting) -> Iterator[Clue]:
    for cause, pattern, summary in SIGNATURES:
        if match := log.find(pattern):
            yield Clue(SURE, cause, summary, (log.quote(*match.span()),))
    for match in _first_matches(log, r"indexerror:listindexoutofrange"):
        trace = Traceback.before(log, match.start())
        if "auto_map" in trace.text or ("exllama/model.py" in trace.text and trace.phase == "loading"):
            yield Clue(
                SURE,
                "split",
                "ExLlama ran off the end of the split: its numbers are too small.",
                _quoted(log, match, trace),
            )
    if match := re.search(r"\b(?:_Array)?MemoryError\b.{0,120}", log.text):
        yield Clue(SURE, "host-memory", "The host's RAM ran out. The cards did not.", (match[0].strip(),))
    if match := re.search(r"(?m)^(?:.{0,80}?: line \d+: +\d+ )?Killed\b.{0,120}$", log.text):
        yield Clue(
            LIKELY, "host-memory", "Linux killed the process, which it does when the RAM runs out.", (match[0].strip(),)
        )


def _quoted(log: Log, match: re.Match[str], trace: Traceback, stop: int | None = None) -> tuple[str, ...]:
    return tuple(filter(None, [trace.frame, log.quote(match.start(), stop or match.end())]))


def _torch(log: Log, setting: Setting) -> Iterator[Clue]:
    for match in _first_matches(log, TORCH_MESSAGE):
        figures, trace = Figures.read(log, match), Traceback.before(log, match.start())
        evidence = _quoted(log, match, trace, figures.stop)
        clues = list(_from_figures(figures, setting))
        if figures.total is None and trace.phase is None:
            clues.append((POSSIBLE, "unknown", "A card ran out of memory, but the message has lost its figures."))
        elif not any(weight == SURE and cause == "host-memory" for weight, cause, _ in clues):
            clues += _from_phase(trace, setting, figures.card, figures.total, figures.asked)
        yield from (Clue(*clue, evidence) for clue in clues)


def _from_figures(figures: Figures, setting: Setting) -> Iterator[tuple[int, str, str]]:
    total, free, asked = figures.total, figures.free, figures.asked
    if total is None or free is None or figures.allocated is None:
        return
    held, card = figures.allocated + figures.unallocated, _card(figures.card)
    if held > 1.01 * total:
        yield (
            SURE,
            "sysmem-fallback",
            f"PyTorch holds {format_size(held)} on a card of {format_size(total)}, so the driver had spilled "
            "into system RAM before even that ran out.",
        )
    elif figures.allowed and held + asked > figures.allowed and free > asked:
        yield (
            SURE,
            "split",
            f"{card} had room, but the process was capped at {format_size(figures.allowed)}, which is what an "
            "ExLlamaV3 split does.",
        )
    elif free > asked + 512 * MIB:
        yield (
            SURE,
            "host-memory",
            f"{format_size(asked)} was refused with {format_size(free)} free on {card}. The card is not the "
            "limit: the driver backs it with RAM and the page file.",
        )
    own = figures.process or held + (_WINDOWS_CONTEXT_BYTES if setting.windows or setting.wsl else _CONTEXT_BYTES)
    if (others := total - free - own) >= max(GIB, asked - free):
        yield (
            LIKELY if others >= _LIKELY_BUSY_SHARE * total else POSSIBLE,
            "busy-gpu",
            f"Other programs hold about {format_size(others)} of the {format_size(total)} on {card}.",
        )
    if figures.unallocated >= max(512 * MIB, asked - free):
        yield (
            LIKELY if figures.unallocated >= _LIKELY_FRAGMENTED_SHARE * total else POSSIBLE,
            "fragmentation",
            f"PyTorch has {format_size(figures.unallocated)} unused on {card}, but not the "
            f"{format_size(asked)} that it needed in one piece.",
        )


def _from_phase(
    trace: Traceback, setting: Setting, card: int | None, total: int | None, asked: int = 0
) -> Iterator[tuple[int, str, str]]:
    """For a card that is really full, find the cause from what the program was doing when it ran out."""
    name, split = _card(card), setting.split
    filled_to = 0.0  # this card's entry in the split, unless it is the last card
    if card is not None and card < len(split) - 1 and total:
        filled_to = split[card]
    if (
        total
        and filled_to * GIB >= 0.9 * total
        and (trace.phase == "loading" or (setting.context or 0) < _LONG_CONTEXT)
    ):
        yield (
            PLAUSIBLE,
            "split",
            f"The split puts {filled_to:g} GB on {name}, which leaves it no room for the cache and a prompt "
            "while a later card has some.",
        )
    if trace.phase in ("cache", "prompt") or (total and asked > total and trace.phase != "loading"):
        what = "making the cache, whose size is set by the context" if trace.phase == "cache" else "running a prompt"
        size = f" ({setting.context:,} tokens)" if setting.context else ""
        yield PLAUSIBLE, "context", f"The weights loaded, and {name} ran out of memory while {what}{size}."
        if setting.cards != 1:
            yield POSSIBLE, "split", "If there is another card, the split may have left this one too little room."
        return
    loading = trace.phase == "loading"
    fills_in_order = setting.cards is None and loading and "exllama" in trace.text
    if (setting.cards or 0) > 1 or fills_in_order:
        when = " while the weights were loading" if loading else ""
        yield (
            PLAUSIBLE,
            "split",
            f"{name} filled up{when}. A split's numbers are not the memory that a card ends up using.",
        )
        yield POSSIBLE, "vram", "The model may be too large for the cards under any split."
    else:
        when = ", before the weights have loaded" if loading else ""
        yield PLAUSIBLE, "vram", f"{name} is full of this program's own tensors{when}."


def _without_figures(log: Log, setting: Setting) -> Iterator[Clue]:
    """Explain out-of-memory errors that give no sizes, and so did not come from PyTorch's GPU allocator."""
    for match in _first_matches(log, _OOM_WITHOUT_FIGURES):
        trace = Traceback.before(log, match.start())
        evidence, from_driver = _quoted(log, match, trace), match[0].startswith("cudaerror")
        if trace.phase == "pinning" or log.find("cudamallochost|cudahostalloc", match.end(), match.end() + 250):
            yield Clue(
                SURE,
                "pinned-memory",
                "Pinned host memory was refused. The words say CUDA, but the card is not full.",
                evidence,
            )
        elif log.find(r"cumemcreate|infunctionalloc|ggml_cuda_pool", match.end(), match.end() + 300):
            yield Clue(
                PLAUSIBLE, "context", "llama.cpp loaded, and ran out of memory for a prompt's temporaries.", evidence
            )
        elif from_driver and trace.phase != "starting" and setting.wsl:
            yield Clue(
                PLAUSIBLE,
                "pinned-memory",
                "Under WSL2 this message with no figures usually means pinned host memory.",
                evidence,
            )
        elif from_driver and trace.phase in ("starting", "loading"):
            yield Clue(
                PLAUSIBLE,
                "busy-gpu",
                "CUDA could not even start on the card, so something else probably holds it.",
                evidence,
            )
        elif trace.phase:
            yield from (Clue(*clue, evidence) for clue in _from_phase(trace, setting, None, None))
        else:
            yield Clue(
                POSSIBLE,
                "unknown",
                "With no figures and no traceback, this can be the card, pinned host memory or another program.",
                evidence,
            )


def _exllama_out_of_cards(log: Log, setting: Setting) -> Iterator[Clue]:
    """Explain the error that ExLlamaV2 and V3 raise when the weights and the cache have filled the last card."""
    for match in _first_matches(log, _EXLLAMA_OUT_OF_CARDS):
        evidence, context = (log.quote(*match.span()),), setting.context
        if "insplit" in match[0] and setting.split and (context or 0) < _LONG_CONTEXT:
            yield Clue(
                PLAUSIBLE,
                "split",
                "The split's numbers are too small for the weights, the cache and one chunk.",
                evidence,
            )
        short = context is not None and context <= _SHORT_CONTEXT
        yield Clue(
            POSSIBLE if short else PLAUSIBLE,
            "context",
            "The loader ran out of cards with the cache counted. The context defaults to the model's whole.",
            evidence,
        )
        yield Clue(
            PLAUSIBLE if short else POSSIBLE,
            "vram",
            "The weights may be too large for the cards at any context.",
            evidence,
        )


def _llama_cpp(log: Log, setting: Setting) -> Iterator[Clue]:
    """Explain llama.cpp's failed allocations. The lines after a cudaMalloc failure say what the buffer was for."""
    failed_allocations = list(_first_matches(log, _LLAMA_CPP))
    if not failed_allocations:
        for pattern, cause, summary in _LLAMA_STAGES:
            if match := log.find(pattern):
                yield Clue(PLAUSIBLE, cause, summary, (log.quote(*match.span()),))
    if match := log.find(r"failedtoallocate[\d.,]{1,15}mi?bofpinnedmemory"):
        summary = "Pinned host memory was refused. llama.cpp goes on without it, and reads prompts more slowly."
        yield Clue(POSSIBLE, "pinned-memory", summary, (log.quote(*match.span()),))
    for match in failed_allocations:
        if log.find("retryingwithoutpipeline", match.end(), match.end() + 400):  # the retry may succeed
            continue
        purpose = log.find(r"kv_?cache|computebuffer|gallocr|loadingmodel|model_load", match.end(), match.end() + 500)
        evidence, size = (log.quote(*match.span()),), f"{format_size(size_of(match[1]))} on GPU {match[2]}"
        if purpose and "model" not in purpose[0]:
            what = "the cache" if "kv" in purpose[0] else "compute buffers"
            yield Clue(
                PLAUSIBLE,
                "context",
                f"The weights loaded, and llama.cpp was refused {size} for {what} (-c, -ub).",
                evidence,
            )
        else:
            if (setting.cards or 0) > 1:
                yield Clue(
                    PLAUSIBLE,
                    "split",
                    f"llama.cpp was refused {size} for that card's share of the weights (-ts).",
                    evidence,
                )
            yield Clue(PLAUSIBLE, "vram", f"llama.cpp was refused {size} for the weights (-ngl).", evidence)


def _symptoms(log: Log, setting: Setting) -> Iterator[Clue]:
    """Find faults that raise no error, from the user's own description: wrong output, or very slow generation."""
    wrong = log.find(_WRONG_OUTPUT)
    if wrong and ((setting.cards or 0) > 1 or log.find("ggml_cuda_p2p|p2p|peer")):
        yield Clue(
            PLAUSIBLE,
            "peer-copy",
            "Wrong output on several cards points to copies between them that lose data.",
            (log.quote(*wrong.span()),),
        )
    shared = log.find(r"shared(?:gpu|video)memory|sysmemfallback")
    if shared and log.find(r"slow|crawl|(?<![\d.])[0-2]\.\d+t(?:okens)?/s"):
        yield Clue(
            PLAUSIBLE,
            "sysmem-fallback",
            "It is slow with shared GPU memory in use: the driver has spilled into RAM.",
            (log.quote(*shared.span()),),
        )


def _card(index: int | None) -> str:
    return "the card" if index is None else f"GPU {index}"
