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
from autosplit.hardware.generations import USUAL_CAPABILITY
from autosplit.hardware.machine import Card
from autosplit.memory.allocator import SMALL_SEGMENT, Allocator, pinned_block, segment_for
from autosplit.memory.kernels import blas_workspace
from autosplit.memory.trace import Trace
from autosplit.offload.base import Candidate, Choices, Engine
from autosplit.profiler import read_model

# Layers, hidden size and heads (opt_config.py). FlexGen goes by the model's name, and never reads a config.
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
        """Yield pinned setups before unpinned ones, each ordered by the bytes that cross the bus per token."""
        prompt, answer = choices.get("prompt_len", 512), choices.get("gen_len", 32)
        if prompt + answer > _POSITIONS:
            raise AutosplitError(f"OPT has {_POSITIONS:,} positions. Lower --prompt-len or --gen-len.")
        threads = choices.get("copy_threads", _THREADS)
        shares = _shares(choices["percent"], threads) if "percent" in choices else self._distinct_shares(threads)
        for pin in (True, False):
            policies = (
                _Policy(
                    weights=weights,
                    cache_on_gpu=cache_on_gpu,
                    pin=pin,
                    compress_weight=bool(choices.get("compress_weight")),
                    compress_cache=bool(choices.get("compress_cache")),
                    threads=threads,
                    batch=choices.get("batch", 4),
                    prompt=prompt,
                    answer=answer,
                )
                for weights, cache_on_gpu in shares
            )
            found = [self._candidate(policy, card) for policy in policies]
            yield from sorted(found, key=lambda each: each.sizes["weights on the CPU"] + each.sizes["cache on the CPU"])

    def alternatives(self, choices: Choices) -> Iterator[tuple[str, Choices]]:
        edit = "In flex_opt.py, change TorchDisk(args.offload_dir) to TorchDisk(args.offload_dir, num_copy_threads={})"
        if "percent" in choices:
            yield "Let autosplit choose the shares", {"percent": None}
        cache_on_cpu = "percent" in choices and not _shares(choices["percent"], _THREADS)[0][1]
        least_threads = 1 if cache_on_cpu else 0  # a cache on the CPU is written by a copy thread
        if "copy_threads" not in choices:
            for threads in range(least_threads, 2):
                yield edit.format(threads), {"copy_threads": threads}
        both = {"compress_weight": True, "compress_cache": True}
        yield "Compress weights and cache to 4 bits, which costs some quality", both
        yield "Run one prompt at a time", {"batch": 1}
        fewest = {"copy_threads": least_threads, "batch": 1, **both}
        yield f"{edit.format(least_threads)}, compress, and run one prompt at a time", fewest

    def assumptions(self, choices: Choices) -> list[str]:
        return ["One GPU batch, and nothing on disk."]

    def _distinct_shares(self, threads: int) -> list[tuple[int, bool]]:
        """Return (percent of the weights on the GPU, cache on the GPU) for every distinct placement.

        Many percentages give the same placement, and the roundest one stands for them all.
        """
        kinds = [*self._sublayers[:3], self._sublayers[-1]]
        roundest = sorted(range(101), key=lambda share: (share not in (0, 100), share % 10 > 0, share % 5 > 0))
        placements = {str([_on_gpu(each, share) for each in kinds]): share for share in reversed(roundest)}
        cache_choices = (True, False) if threads else (True,)  # a cache on the CPU needs a copy thread
        return [(share, cache_on_gpu) for share in placements.values() for cache_on_gpu in cache_choices]

    def _candidate(self, policy: _Policy, card: Card) -> Candidate:
        def parts(shapes: list[Shape], gpu: bool) -> list[tuple[int, bool]]:
            """Return (bytes, belongs to a matrix) for each tensor of a sublayer on the GPU, or else on the CPU."""
            tensors = []
            for shape, on_gpu in zip(shapes, _on_gpu(shapes, policy.weights), strict=True):
                if on_gpu == gpu:
                    tensors += [(size, len(shape) > 1) for size in _stored(shape, policy.compress_weight)]
            return tensors

        resident = [size for shapes in self._sublayers for size, _ in parts(shapes, True)]
        offloaded = [parts(shapes, False) for shapes in self._sublayers]
        rows = policy.batch * (policy.prompt + policy.answer - 1)
        padded = self._heads * round_up(self._hidden // self._heads, _GROUP)
        layer_cache = 2 * (_stored((padded, rows), True) if policy.compress_cache else [2 * rows * self._hidden])
        cache = layer_cache * self._layers

        memory = Allocator()
        memory.keep(resident + cache if policy.cache_on_gpu else resident)
        # The layers repeat, so the first and last few sublayers show every step, up to the start of the next token.
        fetch_order = [*offloaded[:4], *offloaded[-3:], offloaded[0]]
        fetched = _prefetch_peak([[size for size, _ in each] for each in fetch_order])
        if not policy.cache_on_gpu:
            fetched += _prefetch_peak([layer_cache])
        trace = self._forward(policy, card)
        # A hidden state may be allocated in the largest temporary's segment, and that temporary then needs a new one.
        running = trace.play(Allocator(holes=memory.holes())) + segment_for(trace.largest)
        gpu = memory.reserved + running + fetched + SMALL_SEGMENT

        # Vectors are always pinned. Unpinned matrices are staged in pinned blocks, which the next sublayer reuses.
        pinned = sum(pinned_block(size) for each in offloaded for size, matrix in each if policy.pin or not matrix)
        staging: Counter[int] = Counter()
        if not policy.pin:
            for each in offloaded:
                staging |= Counter(pinned_block(size) for size, matrix in each if matrix)
        if not policy.cache_on_gpu:  # the cache grows from the prompt's length, so it may use two sizes of block
            shortest = [size * policy.batch * policy.prompt // rows for size in layer_cache]
            staging += Counter(map(pinned_block, shortest)) | Counter(map(pinned_block, layer_cache))
        pinned += sum(staging.elements()) + policy.threads * _THREAD_BYTES
        unpinned = sum(size for each in offloaded for size, matrix in each if matrix and not policy.pin)

        tokens, h = policy.batch * (policy.prompt + policy.answer), self._hidden
        sizes = {  # the first three as FlexGen prints them
            "model": 2 * (self._layers * (12 * h * h + 11 * h) + self._vocabulary * (h + 1)),
            "cache": 4 * tokens * self._layers * h,
            "hidden state": 2 * tokens * h,
            "copy threads": policy.threads * _THREAD_BYTES,
            "weights on the CPU": sum(size for each in offloaded for size, _ in each),
            "cache on the CPU": 0 if policy.cache_on_gpu else sum(cache),
        }
        settings, lines = self._settings(policy)
        return Candidate(settings, lines, gpu, pinned, pinned + unpinned + sizes["cache on the CPU"], sizes)

    def _forward(self, policy: _Policy, card: Card) -> Trace:
        """Trace the allocations of a prefill: `opt_input_embed`, `mha`, `mlp` and `opt_output_embed`."""
        trace, h = Trace(), self._hidden
        state = 2 * policy.batch * policy.prompt * h
        scores = 2 * policy.batch * self._heads * policy.prompt**2

        def decompress(*shapes: Shape) -> list[int]:
            if not policy.compress_weight:
                return []
            handles = []
            for rows, columns in shapes:
                size = 2 * round_up(rows, _GROUP) * columns
                handles.append(trace.allocate(size))
                trace.free(trace.allocate(size // 4))
            return handles

        trace.allocate(blas_workspace(card.capability or USUAL_CAPABILITY))
        held = [*decompress((self._vocabulary, h), (_POSITIONS + 2, h)), trace.allocate(state), trace.allocate(state)]
        hidden = trace.allocate(state)
        trace.free(*held)
        for _ in range(2):
            held = [*decompress(*[(h, h)] * 4), trace.allocate(state)]
            queries = trace.replace(trace.allocate(state), state)
            projected = [queries, trace.allocate(state), trace.allocate(state)]
            queries, *cached = (trace.replace(each, state) for each in projected)
            weights = trace.allocate(scores)
            held += [queries, trace.allocate(policy.batch * policy.prompt**2)]
            held.append(trace.replace(trace.replace(weights, scores), scores))
            attended = trace.replace(trace.replace(trace.allocate(state), state), state)
            compression = [trace.allocate(state) for _ in range(3)] if policy.compress_cache else []
            trace.free(*compression, hidden, *held)
            held = decompress((4 * h, h), (h, 4 * h))
            hidden = trace.replace(trace.replace(trace.allocate(state), 4 * state), state)
            trace.free(attended, *held, *cached)
        decompress((self._vocabulary, h))
        trace.replace(hidden, state)
        trace.allocate(2 * policy.batch * policy.prompt * self._vocabulary)
        return trace

    def _settings(self, policy: _Policy) -> tuple[dict[str, object], list[str]]:
        cache = 100 if policy.cache_on_gpu else 0
        percent = [policy.weights, 100 - policy.weights, cache, 100 - cache, 100, 0]
        settings = {
            "percent": percent,
            "pin_weight": policy.pin,
            "gpu_batch_size": policy.batch,
            "prompt_len": policy.prompt,
            "gen_len": policy.answer,
            "num_copy_threads": policy.threads,
            "compress_weight": policy.compress_weight,
            "compress_cache": policy.compress_cache,
        }
        words = [f"--model facebook/{self.name} --percent", *map(str, percent), f"--gpu-batch-size {policy.batch}"]
        words.append(f"--prompt-len {policy.prompt} --gen-len {policy.answer}")
        if not policy.pin:
            words.append("--pin-weight 0")
        if policy.compress_weight:
            words.append("--compress-weight")
        if policy.compress_cache:
            words.append("--compress-cache")
        lines = []
        if policy.threads != _THREADS:
            lines.append(f"# in flex_opt.py: TorchDisk(args.offload_dir, num_copy_threads={policy.threads})")
        lines.append(" ".join(["python -m flexgen.flex_opt", *words]))
        return settings, lines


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
    """Return the bytes of the tensors that store a weight. A compressed matrix has two: its data and its scales."""
    if len(shape) == 1:
        return [2 * shape[0]]
    padded = round_up(shape[0], _GROUP) * shape[1]
    return [padded // 2, 4 * padded // _GROUP] if compress else [2 * shape[0] * shape[1]]


def _prefetch_peak(groups: list[list[int]]) -> int:
    """Return the peak reserved memory when each group of tensors is fetched while the one before is still in use.

    The fetches run on a separate stream, which has its own allocator pool.
    """
    trace = Trace()
    before: list[int] = []
    for sizes in groups:
        now = [trace.allocate(size) for size in sizes]
        trace.free(*before)
        before = now
    return trace.play(Allocator())
