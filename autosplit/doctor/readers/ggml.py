"""Buffers that llama.cpp's library could not allocate, in any program that is built on it.

One refusal prints several lines. The first gives the size and the device, and the last what the buffer was for.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from autosplit.common.units import GIB, format_size
from autosplit.doctor.clue import LIKELY, PLAUSIBLE, POSSIBLE, SURE, Clue, Verdict
from autosplit.doctor.evidence import SIZE, Setting, size_of
from autosplit.doctor.fixes import fix_for
from autosplit.doctor.log_text import Log
from autosplit.doctor.logged_cards import LoggedCard, logged_cards
from autosplit.doctor.readers.companions import companion_at
from autosplit.doctor.readers.pytorch import cuda_context_bytes
from autosplit.doctor.timeline import Timeline

_ON_A_CARD = rf"(?:allocating{SIZE}ondevice(\d{{1,2}}):)?(?:cuda|hip)mallocfailed(?::outofmemory)?"
_FIRST_LINE = rf"{_ON_A_CARD}|cpu_buffer_type_alloc_buffer:failed|devicememoryallocationofsize"
_BUFFER = r"(?:failed|unable)toallocate((?:cuda|rocm|vulkan|sycl|metal|cpu|rpc|backend)[\w\[\].:]{0,40}?)buffer"
_CACHE = r"failedtoallocatebufferfor(?:kv|rs)cache|kv_cache_init\(\)failed"
_COMPUTE = r"failedtoallocate(?:compute(?:pp|tg)?buffers|graph(?!,reserving))"
_LONGEST_GAP = 300  # between two lines of one refusal
_BUSY_SHARE = 0.25  # of a card, from which other programs are the likelier cause
_BUSY_SHARE_OF_USUAL_SIZE = 0.5  # where the size is a guess from the name, and the card may be a smaller variant
_LARGE_CARD = 32 * GIB  # stands in for a card of unknown size
_LARGE_BUFFER_IN_RAM = 16 * GIB  # a cache or compute buffer this large is the context's fault rather than the RAM's

Purpose = Literal["weights", "cache", "compute"]
_WORDS = {"weights": "the weights", "cache": "the cache", "compute": "a compute buffer"}
_EITHER_MEMORY = (
    Verdict(PLAUSIBLE, "vram", "The weights did not fit. The log does not say whether on a card or in system RAM."),
    Verdict(POSSIBLE, "host-memory", "The part of the weights that stays in system RAM may be too large for it."),
)


@dataclass
class Refusal:
    start: int
    stop: int
    evidence: tuple[str, ...]
    purpose: Purpose
    asked: int | None
    card: int | None
    buffer_type: str  # such as cuda0, cuda_host or cpu

    @property
    def in_words(self) -> str:
        size = format_size(self.asked) if self.asked else "memory"
        place = "a card" if self.card is None else f"GPU {self.card}"
        if self.buffer_type.startswith("rpc"):
            place = "an RPC server"
        return f"{size} {'in system RAM' if self.is_in_ram else f'on {place}'} for {_WORDS[self.purpose]}"

    @property
    def is_in_ram(self) -> bool:
        return self.buffer_type.startswith("cpu") or self.buffer_type.endswith("_host")


def read(log: Log, setting: Setting, timeline: Timeline) -> Iterator[Clue]:
    if match := log.find_last(
        r"failedto(?:allocate|register)[\d.,]{1,15}mi?bofpinnedmemory|vulkan:failedtoallocatepinned"
    ):
        summary = "Pinned system RAM was refused. The program goes on without it, and reads prompts more slowly."
        evidence = (log.quote(*match.span()),)
        yield Clue(Verdict(POSSIBLE, "pinned-memory", summary), match.start(), evidence, is_warning=True)
    refusals = [_refusal(log, timeline, lines) for lines in _lines_by_refusal(log)]
    yield from _lost_refusals(log, timeline, setting)
    cards = logged_cards(log) if refusals else {}
    for refusal in refusals:
        start, stop, is_weights = refusal.start, refusal.stop, refusal.purpose == "weights"
        if refusal.is_in_ram:
            verdicts = list(_in_ram(refusal))
        elif companion := companion_at(log, timeline, setting, start, stop, is_weights=is_weights):
            yield Clue(companion, start, refusal.evidence, "companion")
            continue
        elif is_weights and refusal.buffer_type == "backend" and refusal.card is None:
            verdicts = list(_EITHER_MEMORY)
        elif is_weights:
            verdicts = [*_busy(log, timeline, setting, refusal, cards), *_weights(log, setting, refusal, cards)]
        else:
            verdicts = [
                *_busy(log, timeline, setting, refusal, cards),
                *_context(log, timeline, setting, refusal, cards),
            ]
        yield from (Clue(verdict, start, refusal.evidence) for verdict in verdicts)


def _lost_refusals(log: Log, timeline: Timeline, setting: Setting) -> Iterator[Clue]:
    """A projector uses its buffer unchecked, and the abort can come before the logging thread writes the refusal."""
    for match in log.latest(r"ggml_assert\(buffer\)failed"):
        if log.find(_FIRST_LINE, timeline.start_of_attempt(match.start()), match.start()):
            continue
        if verdict := companion_at(log, timeline, setting, *match.span(), is_weights=True):
            yield Clue(verdict, match.start(), (log.quote(*match.span()),), "companion")


def _lines_by_refusal(log: Log) -> list[list[re.Match[str]]]:
    groups: list[list[re.Match[str]]] = []
    for match in log.latest(f"{_FIRST_LINE}|{_BUFFER}|{_CACHE}|{_COMPUTE}"):
        is_near = bool(groups) and match.start() - groups[-1][-1].end() <= _LONGEST_GAP
        if is_near and not re.match(_FIRST_LINE, match[0]):
            groups[-1].append(match)
        else:
            groups.append([match])
    return groups


def _refusal(log: Log, timeline: Timeline, lines: list[re.Match[str]]) -> Refusal:
    start, stop = lines[0].start(), lines[-1].end()
    on_a_card, buffer = log.find(_ON_A_CARD, start, stop), log.find(_BUFFER, start, stop)
    asked = card = None
    if on_a_card and on_a_card[1]:
        asked, card = size_of(on_a_card[1]), int(on_a_card[2])
    elif size := log.find(r"ofsize(\d{1,15})", start, stop + 30):
        asked = int(size[1])
    buffer_type = "cpu" if lines[0][0].startswith("cpu") else ""
    evidence = tuple(dict.fromkeys(log.quote_lines(*line.span()) for line in (lines[0], lines[-1])))
    purpose = _purpose(log, timeline, start, stop)
    return Refusal(start, stop, evidence, purpose, asked, card, buffer[1] if buffer else buffer_type)


def _purpose(log: Log, timeline: Timeline, start: int, stop: int) -> Purpose:
    if log.find(_CACHE, start, stop):
        return "cache"
    if log.find(rf"{_COMPUTE}|gallocr", start, stop + 60):
        return "compute"
    if log.find(r"unabletoallocate|errorloadingmodel", start, stop + _LONGEST_GAP):
        return "weights"
    # The log ends before it says. The last step that it reports tells what came next.
    first = max(timeline.start_of_attempt(start), start - 2000)
    step = log.find_last(r"load_tensors:|graphsplits|threadpool|n_ctx(?:_seq|_per_seq)?=|kvbuffersize", first, start)
    if step and step[0].startswith("n_ctx"):
        return "cache"
    return "compute" if step and step[0] == "kvbuffersize" else "weights"


def _in_ram(refusal: Refusal) -> Iterator[Verdict]:
    summary = f"The program was refused {refusal.in_words}."
    if refusal.purpose == "weights":
        yield Verdict(SURE, "host-memory", summary)
        return
    # The pinned part of the compute buffer holds the attention mask, which grows with the context and the chunk.
    holds_mask = refusal.purpose == "compute" and refusal.buffer_type.endswith("_host")
    is_large = (refusal.asked or 0) >= _LARGE_BUFFER_IN_RAM
    yield Verdict(POSSIBLE if holds_mask or is_large else SURE, "host-memory", summary)
    yield Verdict(PLAUSIBLE, "context", f"The weights loaded, and the program was refused {refusal.in_words}.")


def _busy(
    log: Log, timeline: Timeline, setting: Setting, refusal: Refusal, cards: Mapping[int, LoggedCard]
) -> Iterator[Verdict]:
    first = timeline.start_of_attempt(refusal.start)
    if log.find(r"cudamemgetinfofailed\(outofmemory", first, refusal.start):
        yield Verdict(LIKELY, "busy-gpu", "CUDA could not even start on a card, so something else probably holds it.")
        return
    card = None if refusal.card is None else cards.get(refusal.card) or _kobolds_card(log, refusal)
    if card is None or card.free is None or (total := card.size) is None:
        return
    room = total - cuda_context_bytes(setting)
    buffers = log.find_all(rf"cuda{refusal.card}(model|kv|rs)buffersize={SIZE}", first, refusal.start)
    needed = sum({buffer[1]: size_of(buffer[2]) for buffer in buffers}.values()) + (refusal.asked or 0)
    busy_share = _BUSY_SHARE if card.total else _BUSY_SHARE_OF_USUAL_SIZE
    if room - card.free >= busy_share * total and needed <= room:
        summary = f"Only {format_size(card.free)} of the {format_size(total)} on GPU {refusal.card} was free at first."
        yield Verdict(LIKELY, "busy-gpu", summary)


def _kobolds_card(log: Log, refusal: Refusal) -> LoggedCard | None:
    """KoboldCpp warns when it starts if other programs hold much of the first card."""
    welcome = log.find_last(r"welcometokoboldcpp", 0, refusal.start)
    first = welcome.start() if welcome else 0
    used = log.find(rf"amountofgpuvram\({SIZE}\)iscurrentlyused", first, refusal.start)
    total = log.find(rf"detectedavailablegpumemory:{SIZE}", first, refusal.start)
    if refusal.card != 0 or not used or not total:
        return None
    return LoggedCard("", size_of(total[1]), max(0, size_of(total[1]) - size_of(used[1])))


def _weights(log: Log, setting: Setting, refusal: Refusal, cards: Mapping[int, LoggedCard]) -> Iterator[Verdict]:
    summary = f"The program was refused {refusal.in_words}."
    if (setting.cards or 0) < 2:
        yield Verdict(PLAUSIBLE, "vram", summary)
        if setting.cards is None and refusal.card is not None:  # llama-server lists the cards only with -v
            yield Verdict(POSSIBLE, "split", "If there is another card, this one's share may be too large.")
        return
    file = log.find_last(rf"print_(?:info:file|meta:model)size={SIZE}", 0, refusal.start)
    weights = size_of(file[1]) if file else refusal.asked or 0
    rooms = [card.free or card.size or 0 for card in cards.values()]
    if len(rooms) == setting.cards and all(rooms) and weights > sum(rooms):
        together = f"The cards have {format_size(sum(rooms))} together, which is too little under any split."
        yield Verdict(PLAUSIBLE, "vram", f"{summary} {together}")
        return
    yield Verdict(PLAUSIBLE, "split", f"{summary} That card's share of them is too large.")
    yield Verdict(POSSIBLE, "vram", "The model may be too large for the cards under any split.")


def _context(
    log: Log, timeline: Timeline, setting: Setting, refusal: Refusal, cards: Mapping[int, LoggedCard]
) -> Iterator[Verdict]:
    summary = f"The weights loaded, and the program was refused {refusal.in_words}."
    first, last = timeline.start_of_attempt(refusal.start), timeline.end_of_attempt(refusal.start)
    is_pipelined = log.find(r"pipelineparallelismenabled", first, refusal.start) and not log.find(
        r"retryingwithoutpipeline", first, last
    )
    largest = max((card.size or _LARGE_CARD for card in cards.values()), default=_LARGE_CARD)
    if refusal.purpose == "compute" and is_pipelined and (refusal.asked or 0) > largest:
        summary += " That is more than any card has: pipeline parallelism keeps four copies of its inputs."
        fix = (
            "Build llama.cpp with -DGGML_SCHED_MAX_COPIES=1, or use a recent release, which retries without the "
            f"copies. If it still fails: {fix_for('context', setting)}"
        )
        yield Verdict(PLAUSIBLE, "context", summary, fix)
    else:
        yield Verdict(PLAUSIBLE, "context", summary)
