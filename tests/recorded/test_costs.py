"""Every term of every loader's costs, to the byte. The rig shows that they are right, and this that they stay so.

A tensor that is not alive at the peak leaves the total alone, so the record also adds up all that were traced.
"""

import sys

import pytest

from autosplit.api.request import read_request
from autosplit.loaders.contract.encoding import Room, numbers_in
from autosplit.loaders.contract.layout import Device
from autosplit.loaders.exllamav3.cost import V3Costs
from autosplit.loaders.llama_cpp.graph.allocator import Allocator
from autosplit.loaders.llama_cpp.graph.replay import Peaks, replay
from autosplit.memory.streams import Tensors
from autosplit.memory.trace import Trace
from autosplit.profiler.model import describe_model
from support.checkpoints import gguf_files, headers_of
from tests.recorded.cost_cases import CASES


@pytest.fixture
def traced(monkeypatch):
    """The sizes of all tensors that are traced from now on. No trace is left over from an earlier test."""
    for module in [module for name, module in sys.modules.items() if name.startswith("autosplit.loaders")]:
        for value in vars(module).values():
            if hasattr(value, "cache_clear"):
                value.cache_clear()
    sizes = []

    def spy_on(owner, name):
        method = getattr(owner, name)

        def spy(self, size, **more):
            sizes.extend(each for each in (size, *more.get("made_from", ())) if each)
            return method(self, size, **more)

        monkeypatch.setattr(owner, name, spy)

    def replay_anew(peaks, cells, from_stretches=Peaks.at):
        """llama.cpp's tensors are counted in a replay of just this context, which has to give the same peak."""
        count, peak = len(sizes), from_stretches(peaks, cells)
        del sizes[count:]
        assert replay(peaks._layers, Allocator(), 1, cells).peak == peak
        return peak

    monkeypatch.setattr(Peaks, "at", replay_anew)
    spy_on(Trace, "allocate")
    spy_on(Tensors, "keep")
    spy_on(Allocator, "allocate")
    return sizes


def model_of(case):
    if isinstance(case.model, str):
        return describe_model(headers_of(case.model, **case.config))
    return describe_model(gguf_files.headers_of(case.model))


def row(title, cost):
    return f"  {title:<14}" + "".join(f"{size:>17,}" for size in cost)


def lines_of(case, loader_name):
    options = {"loader": loader_name, "gpus": "3x3090", "platform": "linux"} | case.options
    request = read_request(model_of(case), options)
    loader, cards = request.loader, request.machine.cards
    settings = loader.settings(request.asked_settings, case.from_host)
    costs = request.planner.costs(settings)[0]
    first, end = costs.on_cards.start, costs.on_cards.stop
    cuts = (first + (end - first) // 3, end - 2, end)
    on_cards = [(0, range(first, end)), (0, range(first, cuts[0])), (1, range(*cuts[:2])), (2, range(*cuts[1:]))]
    on_cards += [(2, range(end - 1, end)), (0, range(0))]
    for kernel, model in enumerate(costs.models):
        yield f"  {model.kernel} attention: at most {model.context_limit}, {model.cache_bytes_per_token:,} for a token"
        for card, run in on_cards:
            card %= len(cards)
            is_on_cards = not run or run.start >= first
            if is_on_cards and (cost := costs.card(Device.of(card, cards[card]), run, kernel)):
                yield row(f"GPU {card}: {run.start}-{run.stop}", cost)
                if isinstance(model, V3Costs) and run:
                    trial = model.trial(Device.of(card, cards[card]), run)
                    yield f"    its trial: {tuple(trial.least)} to {tuple(trial.most)}"
    yield row("system RAM", costs.ram)
    if len(cards) == len(cuts) and costs.on_cards:
        rooms = [
            Room(card.total_bytes, card.free_bytes, card.free_bytes, case.held, Device.of(0, card)) for card in cards
        ]
        split = costs.encoding.encode(cuts, rooms)
        for numbers in (numbers_in(split, len(cards)), case.numbers):
            for landing in costs.encoding.decode(numbers, rooms):
                yield f"  {numbers} lands at {tuple(landing)}"
    pinned, notes = loader.launch(settings, "1").pinned_bytes, loader.notes(settings, hosted=False)
    yield f"  pinned: {pinned:,}; a chat can strand {notes.chat_fragmentation:,}"


@pytest.mark.parametrize(
    ("loader", "name"), [(loader, name) for loader, cases in CASES.items() for name in cases], ids=lambda each: each
)
def test_the_costs_are_as_recorded(loader, name, traced, matches_record, monkeypatch):
    case = CASES[loader][name]
    for variable, value in case.environment.items():
        monkeypatch.setenv(variable, value)
    heading = row("", []) + "".join(f"{term:>17}" for term in ("weights", "cache", "persistent", "temporary", "margin"))
    lines = [heading, *lines_of(case, loader)]
    lines.append(f"  traced: {len(traced):,} tensors of {sum(traced):,} bytes")
    matches_record(f"costs/{loader}-{name}.txt", "\n".join(lines) + "\n")
