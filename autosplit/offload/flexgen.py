"""FlexGen 0.1.8. Names in backticks are in its flex_opt.py and pytorch_backend.py."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path

from autosplit.common.errors import AutosplitError
from autosplit.common.text import listed
from autosplit.common.units import GIB, round_up
from autosplit.hardware.machine import Card
from autosplit.loaders.attention import USUAL_CAPABILITY, blas_workspace
from autosplit.memory.allocator import SMALL_SEGMENT, Allocator, pinned_block, segment_for
from autosplit.memory.trace import Trace
from autosplit.offload.base import Candidate, Choices, Engine
from autosplit.profiler import read_model

# Layers, hidden size and heads (opt_config.py). It goes by the name, and never reads a config.
_SHAPES = {
    **{"opt-125m": (12, 768, 12), "opt-1.3b": (24, 2048, 32), "opt-2.7b": (32, 2560, 32), "opt-6.7b": (32, 4096, 32)},
    **{"opt-13b": (40, 5120, 40), "opt-30b": (48, 7168, 56), "opt-66b": (64, 9216, 72), "opt-175b": (96, 12288, 96)},
    "galactica-30b": (48, 7168, 56),
}
_POSITIONS = 2048
_THREADS, _THREAD_BYTES = 4, 2 * GIB  # `copy_worker_func` pins 2**30 FP16 values
_GROUP = 64  # values that share a scale and a minimum when compressed
Shape = tuple[int, ...]


@dataclass(frozen=True)
class _Policy:
    weights: int  # percent on the GPU; the rest is on the CPU
    cache_on_gpu: bool
    pin: bool
    compress_weight: bool
    compress_cache: bool
    threads: int
    batch: int
    prompt: int
    answer: int


class FlexGen(Engine):
    title = "FlexGen"
    options = ("batch", "prompt_len", "gen_len", "percent", "compress_weight", "compress_cache", "copy_threads")

    def __init__(self, model: str, revision: str | None) -> None:
        self.name = _known_name(model, revision)
        self._layers, self._hidden, self._heads = _SHAPES[re.sub("-iml(-max)?", "", self.name)]
        self._vocabulary = 50000 if self.name.startswith("galactica") else 50272
        h, table = self._hidden, (self._vocabulary, self._hidden)
        attention: list[Shape] = [*[(h, h), (h,)] * 4, (h,), (h,)]
        mlp: list[Shape] = [(4 * h, h), (4 * h,), (h, 4 * h), (h,), (h,), (h,)]
        self._sublayers: list[list[Shape]] = [
            [table, (_POSITIONS + 2, h)],
            *[attention, mlp] * self._layers,
            [(h,), (h,), table],
        ]

    def candidates(self, choices: Choices, card: Card) -> Iterator[Candidate]:
        """By the bytes that cross the bus for each token, pinned before unpinned."""
        prompt, answer = choices.get("prompt_len", 512), choices.get("gen_len", 32)
        if prompt + answer > _POSITIONS:
            raise AutosplitError(f"OPT has {_POSITIONS:,} positions. Lower --prompt-len or --gen-len.")
        threads = choices.get("copy_threads", _THREADS)
        compressed = bool(choices.get("compress_weight")), bool(choices.get("compress_cache"))
        shares = _shares(choices["percent"], threads) if "percent" in choices else self._distinct_shares(threads)
        for pin in (True, False):
            policies = (
                _Policy(*each, pin, *compressed, threads, choices.get("batch", 4), prompt, answer) for each in shares
            )
            found = [self._candidate(policy, card) for policy in policies]
            yield from sorted(found, key=lambda each: each.sizes["weights on the CPU"] + each.sizes["cache on the CPU"])

    def alternatives(self, choices: Choices) -> Iterator[tuple[str, Choices]]:
        edit = "In flex_opt.py, change TorchDisk(args.offload_dir) to TorchDisk(args.offload_dir, num_copy_threads={})"
        if "percent" in choices:
            yield "Let autosplit choose the shares", {"percent": None}
        cache_on_cpu = "percent" in choices and not _shares(choices["percent"], _THREADS)[0][1]
        for threads in range(cache_on_cpu, 2) if "copy_threads" not in choices else ():
            yield edit.format(threads), {"copy_threads": threads}
        both = {"compress_weight": True, "compress_cache": True}
        yield "Compress weights and cache to 4 bits, which costs some quality", both
        yield "Run one prompt at a time", {"batch": 1}
        fewest = {"copy_threads": int(cache_on_cpu), "batch": 1, **both}
        yield f"{edit.format(int(cache_on_cpu))}, compress, and run one prompt at a time", fewest

    def assumptions(self, choices: Choices) -> list[str]:
        return ["One GPU batch, and nothing on disk."]

    def _distinct_shares(self, threads: int) -> list[tuple[int, bool]]:
        """The roundest percentage for each placement that there is. A cache on the CPU needs a copy thread."""
        kinds = [*self._sublayers[:3], self._sublayers[-1]]
        roundest = sorted(range(101), key=lambda share: (share not in (0, 100), share % 10 > 0, share % 5 > 0))
        placements = {str([_on_gpu(each, share) for each in kinds]): share for share in reversed(roundest)}
        return [(share, cache) for share in placements.values() for cache in (True, False) if cache or threads]

    def _candidate(self, policy: _Policy, card: Card) -> Candidate:
        def parts(shapes: list[Shape], gpu: bool) -> list[tuple[int, bool]]:
            """Sizes, and whether each is of a matrix."""
            placed = (
                shape for shape, there in zip(shapes, _on_gpu(shapes, policy.weights), strict=True) if there == gpu
            )
            return [(size, len(shape) > 1) for shape in placed for size in _stored(shape, policy.compress_weight)]

        resident = [size for shapes in self._sublayers for size, _ in parts(shapes, True)]
        away = [parts(shapes, False) for shapes in self._sublayers]
        rows = policy.batch * (policy.prompt + policy.answer - 1)
        padded = self._heads * round_up(self._hidden // self._heads, _GROUP)
        layer_cache = 2 * (_stored((padded, rows), True) if policy.compress_cache else [2 * rows * self._hidden])
        cache = layer_cache * self._layers

        memory = Allocator()
        memory.keep([*resident, *cache * policy.cache_on_gpu])
        fetched = _in_turn([[size for size, _ in each] for each in [*away[:4], *away[-3:], away[0]]])
        fetched += _in_turn([layer_cache * (not policy.cache_on_gpu)])
        trace = self._forward(policy, card)
        # A hidden state can come to lie in the segment of the largest temporary, which then needs another.
        running = trace.play(Allocator(holes=memory.holes())) + segment_for(trace.largest)
        gpu = memory.reserved + running + fetched + SMALL_SEGMENT

        # Vectors are always pinned. What is not passes through pinned blocks, which one sublayer leaves to the next.
        pinned = sum(pinned_block(size) for each in away for size, matrix in each if policy.pin or not matrix)
        passing: Counter[int] = Counter()
        for each in away if not policy.pin else ():
            passing |= Counter(pinned_block(size) for size, matrix in each if matrix)
        if not policy.cache_on_gpu:  # from the prompt's length to the whole, which may span two sizes of block
            shortest = [size * policy.batch * policy.prompt // rows for size in layer_cache]
            passing += Counter(map(pinned_block, shortest)) | Counter(map(pinned_block, layer_cache))
        pinned += sum(passing.elements()) + policy.threads * _THREAD_BYTES
        unpinned = sum(size for each in away for size, matrix in each if matrix and not policy.pin)

        tokens, h = policy.batch * (policy.prompt + policy.answer), self._hidden
        sizes = {  # the first three as FlexGen prints them
            "model": 2 * (self._layers * (12 * h * h + 11 * h) + self._vocabulary * (h + 1)),
            "cache": 4 * tokens * self._layers * h,
            "hidden state": 2 * tokens * h,
            "copy threads": policy.threads * _THREAD_BYTES,
            "weights on the CPU": sum(size for each in away for size, _ in each),
            "cache on the CPU": sum(cache) * (not policy.cache_on_gpu),
        }
        settings, lines = self._settings(policy)
        return Candidate(settings, lines, gpu, pinned, pinned + unpinned + sizes["cache on the CPU"], sizes)

    def _forward(self, policy: _Policy, card: Card) -> Trace:
        """The prompt: `opt_input_embed`, `mha`, `mlp` and `opt_output_embed`."""
        trace, h = Trace(), self._hidden
        state = 2 * policy.batch * policy.prompt * h
        scores = 2 * policy.batch * self._heads * policy.prompt**2

        def unpacked(*shapes: Shape) -> list[int]:
            handles = []
            for rows, columns in shapes if policy.compress_weight else ():
                size = 2 * round_up(rows, _GROUP) * columns
                handles.append(trace.allocate(size))
                trace.free(trace.allocate(size // 4))
            return handles

        trace.allocate(blas_workspace(card.capability or USUAL_CAPABILITY))
        held = [*unpacked((self._vocabulary, h), (_POSITIONS + 2, h)), trace.allocate(state), trace.allocate(state)]
        hidden = trace.allocate(state)
        trace.free(*held)
        for _ in range(2):
            held = [*unpacked(*[(h, h)] * 4), trace.allocate(state)]
            queries = trace.replace(trace.allocate(state), state)
            projected = [queries, trace.allocate(state), trace.allocate(state)]
            queries, *cached = (trace.replace(each, state) for each in projected)
            weights = trace.allocate(scores)
            held += [queries, trace.allocate(policy.batch * policy.prompt**2)]
            held.append(trace.replace(trace.replace(weights, scores), scores))
            attended = trace.replace(trace.replace(trace.allocate(state), state), state)
            trace.free(*[trace.allocate(size) for size in (state, state, state) * policy.compress_cache], hidden, *held)
            held = unpacked((4 * h, h), (h, 4 * h))
            hidden = trace.replace(trace.replace(trace.allocate(state), 4 * state), state)
            trace.free(attended, *held, *cached)
        unpacked((self._vocabulary, h))
        trace.replace(hidden, state)
        trace.allocate(2 * policy.batch * policy.prompt * self._vocabulary)
        return trace

    def _settings(self, policy: _Policy) -> tuple[dict[str, object], list[str]]:
        cache = 100 * policy.cache_on_gpu
        percent = [policy.weights, 100 - policy.weights, cache, 100 - cache, 100, 0]
        settings = {
            **{"percent": percent, "pin_weight": policy.pin, "gpu_batch_size": policy.batch},
            **{"prompt_len": policy.prompt, "gen_len": policy.answer, "num_copy_threads": policy.threads},
            **{"compress_weight": policy.compress_weight, "compress_cache": policy.compress_cache},
        }
        words = [f"--model facebook/{self.name} --percent", *map(str, percent), f"--gpu-batch-size {policy.batch}"]
        words += [f"--prompt-len {policy.prompt} --gen-len {policy.answer}", *["--pin-weight 0"] * (not policy.pin)]
        words += ["--compress-weight"] * policy.compress_weight + ["--compress-cache"] * policy.compress_cache
        edit = [f"# in flex_opt.py: TorchDisk(args.offload_dir, num_copy_threads={policy.threads})"]
        return settings, [*edit * (policy.threads != _THREADS), " ".join(["python -m flexgen.flex_opt", *words])]


def _known_name(model: str, revision: str | None) -> str:
    name = re.split(r"[\\/]", model.strip().lower().rstrip("/\\"))[-1]
    if re.sub("-iml(-max)?", "", name) in _SHAPES:
        return name
    if Path(model).exists():
        checkpoint = read_model(model, revision)
        shape = (len(checkpoint.layers), checkpoint.dimensions.hidden, checkpoint.dimensions.heads)
        if checkpoint.architecture.startswith("OPT") and shape in _SHAPES.values():
            return next(name for name, known in _SHAPES.items() if known == shape)
    raise AutosplitError(f"FlexGen runs only these models, and {model} is none of them: {listed(_SHAPES, most=9)}.")


def _shares(text: str, threads: int) -> list[tuple[int, bool]]:
    numbers = [int(word) if word.isdecimal() and len(word) < 4 else -1 for word in re.findall(r"[^\s,\[\]]+", text)]
    if (
        len(numbers) != 6
        or min(numbers) < 0
        or sum(numbers[:2]) != 100
        or numbers[2:] not in ([100, 0, 100, 0], [0, 100, 100, 0])
    ):
        raise AutosplitError(
            "--percent takes six numbers, as in '70 30 100 0 100 0'. autosplit plans for nothing on disk, a cache that "
            "is wholly on the GPU or the CPU, and activations on the GPU."
        )
    if not (numbers[2] or threads):
        raise AutosplitError("A cache on the CPU is written by a copy thread. Give --copy-threads 1.")
    return [(numbers[0], numbers[2] == 100)]


def _on_gpu(shapes: list[Shape], percent: int) -> list[bool]:
    """`init_weight_list`: a whole tensor goes where its midpoint falls, and the CPU is filled first."""
    ends = [0, *accumulate(shape[0] * (shape[1] if len(shape) > 1 else 1) for shape in shapes)]
    return [50 * (start + end) >= (100 - percent) * ends[-1] for start, end in pairwise(ends)]


def _stored(shape: Shape, compress: bool) -> list[int]:
    if len(shape) == 1:
        return [2 * shape[0]]
    padded = round_up(shape[0], _GROUP) * shape[1]
    return [padded // 2, 4 * padded // _GROUP] if compress else [2 * shape[0] * shape[1]]


def _in_turn(groups: list[list[int]]) -> int:
    """Each is fetched while the one before is in use, on a stream that has a pool of its own."""
    trace = Trace()
    before: list[int] = []
    for sizes in groups:
        now = [trace.allocate(size) for size in sizes]
        trace.free(*before)
        before = now
    return trace.play(Allocator())
