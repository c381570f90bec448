"""llama.cpp in its default split mode, `layer`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

from autosplit.common.errors import OptionError
from autosplit.common.text import listed
from autosplit.common.units import MIB, round_up
from autosplit.hardware.machine import Capability
from autosplit.loaders.attention import USUAL_CAPABILITY
from autosplit.loaders.base import Block, Cost, Kernels, Loader, Offload, Settings, Target
from autosplit.loaders.llama_cpp.graph import Graph, Share, Step, compute_buffer
from autosplit.loaders.llama_cpp.layers import Slot, check_supported, on_card
from autosplit.loaders.llama_cpp.pool import Matrix, pool_bytes
from autosplit.loaders.llama_cpp.slots import SlotRule, parse_shares
from autosplit.loaders.split_text import Given, Split
from autosplit.profiler.model.from_gguf import window_of
from autosplit.profiler.model.spec import Attention, ModelSpec
from autosplit.profiler.sources.gguf import TYPES

_CACHE_TYPES = {"fp16": "F16", "q8_0": "Q8_0", "q4_0": "Q4_0"}
_CACHE_NAMES = {"f16": "fp16", "fp16": "fp16", "q8": "q8_0", "q80": "q8_0", "q4": "q4_0", "q40": "q4_0"}
_FLASH_HEAD_SIZES = (40, 64, 72, 80, 96, 112, 128, 256)  # ggml_cuda_get_best_fattn_kernel
_CELL_STEP = 256
_USUAL_BATCH = 2048  # -b, which caps -ub
_MOST_SEQUENCES = 256
_GRANULE = 2 * MIB  # in which the driver hands out each buffer


class LlamaCpp(Loader):
    name, package, title = "llama.cpp", "llama-cpp", "llama.cpp"
    checked_releases = ("7880",)
    schemes = (Attention.FULL, Attention.SLIDING, Attention.NONE)
    caches = tuple(_CACHE_TYPES)
    uses_torch = separate_cache = False
    takes_shares = opens_every_card = offloads_to_host = True
    context_step = _CELL_STEP
    default_chunk = 512
    smaller_format = "a GGUF quantization"
    split_flag, host_options = "--tensor-split", None

    def __init__(self, checkpoint: ModelSpec, target: Target | None = None) -> None:
        super().__init__(checkpoint, target)
        check_supported(checkpoint)
        layers = checkpoint.layers
        self._slots = [
            Slot.of(layer, checkpoint.dimensions.active_experts, checkpoint.architecture) for layer in layers
        ]
        self._head = on_card(checkpoint.head or checkpoint.embedding, checkpoint.norm)
        self._window = window_of(checkpoint)
        self.blocks = [
            *(Block("layer", layer.index, sum(m.inputs * m.outputs for m in layer.matrices)) for layer in layers),
            Block("head", None, 0),
        ]
        self._weights = [0, *accumulate([*(slot.weights for slot in self._slots), self._head])]
        self._experts = [0, *accumulate([*(slot.experts for slot in self._slots), 0])]
        self._keys = [  # of the full layers, and of the sliding ones
            [0, *accumulate([*(s.resident.keys * (s.resident.sliding == sliding) for s in self._slots), 0])]
            for sliding in (False, True)
        ]

    @classmethod
    def cache_named(cls, text: str) -> str:
        if cache := _CACHE_NAMES.get(re.sub(r"[\s_-]", "", text.lower())):
            return cache
        why = ", whose usual CUDA builds run attention on the CPU for most other types, and for unequal keys and values"
        raise cls.no_such_cache(text, why=why)

    @classmethod
    def parse_split(cls, given: Given, cards: int) -> Split:
        return parse_shares(given, cards)

    @property
    def default_context(self) -> int:
        return self.checkpoint.dimensions.max_context or 4096

    def kernels(self, flash_attn: bool | None) -> Kernels:
        size = self.checkpoint.dimensions.head_dim
        assumed = (
            f"The compute buffers are those of llama.cpp's build {self.checked_releases[0]}. Others can differ.",
        )
        if flash_attn is False or size in _FLASH_HEAD_SIZES:
            return Kernels(("unfused" if flash_attn is False else "flash",), assumed)
        return Kernels(("unfused",), assumed, (f"llama.cpp has no flash attention for heads of {size}, so it is off.",))

    def check_settings(self, settings: Settings) -> None:
        if settings.cache != "fp16" and not self._quantizes_cache(settings):
            cause = "A quantized cache needs flash attention in llama.cpp, and heads of a multiple of 32."
            raise OptionError(cause, "Use --cache fp16.")
        if settings.batch > _MOST_SEQUENCES:
            raise OptionError(f"llama.cpp runs at most {_MOST_SEQUENCES} sequences.", "Lower --batch.")
        if settings.cpu_moe and not self._experts[-1]:
            raise OptionError(f"{self.checkpoint.name} has no experts.", "Use --gpu-layers instead of --cpu-moe.")

    def smaller_caches(self, settings: Settings) -> Sequence[str]:
        return super().smaller_caches(settings) if self._quantizes_cache(settings) else ()

    def context_limit(self, settings: Settings) -> int | None:
        return 2**31 // settings.batch - _CELL_STEP

    def cache_bytes_per_token(self, cache: str) -> int:
        return 2 * TYPES[_CACHE_TYPES[cache]].nbytes(self._keys[False][-1])

    def as_run(self, settings: Settings) -> Settings:
        layers = len(self.blocks) - self.host_blocks(settings)
        return replace(settings, gpu_layers=layers, cpu_moe=min(settings.cpu_moe, len(self._slots)))

    def host_blocks(self, settings: Settings) -> int:
        return 0 if settings.gpu_layers is None else max(0, len(self.blocks) - settings.gpu_layers)

    def host_bytes(self, settings: Settings) -> int:
        first, moved = self.host_blocks(settings), min(settings.cpu_moe, len(self._slots))
        experts = self._experts[max(first, moved)] - self._experts[first]
        graph = self._graph(settings)
        inputs = graph.size(2 * graph.hidden + sum(graph.cells)) * (4 if graph.pipelined else 1)
        return (
            self.checkpoint.embedding.nbytes
            + self._weights[first]
            + experts
            + sum(self._caches(settings, 0, first))
            + inputs
        )

    def offloads(self, settings: Settings) -> Iterator[Offload]:
        layers, on_cards = len(self._slots), len(self.blocks) - self.host_blocks(settings)
        if self._experts[-1]:
            more = [replace(settings, cpu_moe=count) for count in range(settings.cpu_moe + 1, layers + 1)]
            yield [*more, *(replace(settings, cpu_moe=layers, gpu_layers=n) for n in range(on_cards - 1, 0, -1))]
        yield [replace(settings, gpu_layers=count) for count in range(on_cards - 1, 0, -1)]

    def on_host(self, settings: Settings) -> str:
        layers, first = len(self._slots), min(self.host_blocks(settings), len(self._slots))
        experts = sum(bool(slot.experts) for slot in self._slots[first : settings.cpu_moe])
        parts = [f"{first} of the {layers} layers"] * bool(first)
        return listed(
            [
                *parts,
                *[f"the experts of {experts} {'more' if first else 'layer' + 's' * (experts > 1)}"] * bool(experts),
            ]
        )

    def cost(self, settings: Settings, start: int, stop: int, capability: Capability | None, total: int = 0) -> Cost:
        return self._cost(settings, start, stop, capability, first=False)

    def cost_on_first_card(self, settings: Settings, start: int, stop: int, capability: Capability | None) -> Cost:
        return self._cost(settings, start, stop, capability, first=True)

    def estimate(self, settings: Settings, start: int, stop: int) -> int:
        start = min(stop, max(start, self.host_blocks(settings)))
        graph = self._graph(settings)
        working = graph.size(graph.vocabulary * (stop == len(self.blocks)) + 16 * graph.hidden + 3 * graph.cells[0])
        return self._weights_of(settings, start, stop) + sum(self._caches(settings, start, stop)) + working

    def rule(self, settings: Settings) -> SlotRule:
        return SlotRule(len(self.blocks), self.host_blocks(settings))

    def flags(self, settings: Settings, split: str) -> list[str]:
        settings, cache = self.as_run(settings), _CACHE_TYPES[settings.cache].lower()
        context = settings.context if settings.batch == 1 else settings.batch * round_up(settings.context, _CELL_STEP)
        words = f"-ngl {settings.gpu_layers} -ts {split} -c {context} -ctk {cache} -ctv {cache} -ub {settings.chunk}"
        words += f" -b {settings.chunk}" * (settings.chunk > _USUAL_BATCH)
        words += f" -fa {'on' if settings.attention == 'flash' else 'off'} -np {settings.sequences or settings.batch}"
        words += " -kvu" * bool(settings.sequences) + " --swa-full" * settings.whole_windows
        return (words + f" -ncmoe {settings.cpu_moe}" * bool(settings.cpu_moe)).split()

    def notes(self, settings: Settings) -> list[str]:
        return []

    def _quantizes_cache(self, settings: Settings) -> bool:
        return settings.attention == "flash" and self.checkpoint.dimensions.head_dim % 32 == 0

    def _graph(self, settings: Settings) -> Graph:
        model, streams = self.checkpoint.dimensions, settings.batch
        cells = round_up(settings.context, _CELL_STEP)
        ubatch = min(settings.chunk, cells * streams)
        ring = round_up(min(cells, self._window * max(1, settings.sequences) + ubatch), _CELL_STEP)
        offloads = self.host_blocks(settings) or settings.cpu_moe
        return Graph(
            tokens=round_up(ubatch, settings.sequences or streams),
            hidden=model.hidden,
            heads=model.heads,
            head_dim=model.head_dim,
            experts=model.experts,
            vocabulary=model.vocabulary,
            cells=(cells, (cells if settings.whole_windows else ring) * bool(self._keys[True][-1])),
            flash=settings.attention == "flash",
            pipelined=len(self.target.cards) > 1 and not offloads,
            parallel=self.checkpoint.architecture in ("command-r", "cohere2"),
        )

    def _weights_of(self, settings: Settings, start: int, stop: int) -> int:
        moved = max(start, min(stop, settings.cpu_moe))
        return self._weights[stop] - self._weights[start] - (self._experts[moved] - self._experts[start])

    def _caches(self, settings: Settings, start: int, stop: int) -> list[int]:
        """The full layers' buffer, and the sliding ones'."""
        kind, cells = TYPES[_CACHE_TYPES[settings.cache]], self._graph(settings).cells
        return [
            2 * settings.batch * each * kind.nbytes(keys[stop] - keys[start])
            for each, keys in zip(cells, self._keys, strict=True)
        ]

    def compute_bytes(self, settings: Settings, start: int, stop: int, *, first: bool) -> int:
        on_host = self.host_blocks(settings)
        start = min(stop, max(start, on_host))
        steps, _ = self._work(settings, range(start, stop), first)
        head = self._head * (on_host == stop) if stop == len(self.blocks) and (start < stop or first) else None
        if not steps and head is None:
            return 0
        makes_masks = (not self._keys[False][start] or first, not self._keys[True][start] or first)
        graph, own = self._graph(settings), (slot.resident for slot in self._slots[start:stop])
        # build_rope_shift unpacks one layer's keys to FP32. Beside them lie up to four copies of the distances.
        unpacked = (4 * (step.keys + 8) * graph.cells[step.sliding] * settings.batch for step in own if step.keys)
        shift = max(unpacked, default=0) if settings.shifts and settings.cache != "fp16" else 0
        return max(shift, compute_buffer(graph, Share(tuple(steps), first, makes_masks, head)))

    def _cost(self, settings: Settings, start: int, stop: int, capability: Capability | None, *, first: bool) -> Cost:
        graph, start = self._graph(settings), min(stop, max(start, self.host_blocks(settings)))
        weights, caches = self._weights_of(settings, start, stop), self._caches(settings, start, stop)
        steps, matrices = self._work(settings, range(start, stop), first)
        if not (compute := self.compute_bytes(settings, start, stop, first=first)):
            return Cost(0, 0, 0)
        pool = pool_bytes(
            graph, matrices, self._attention_scratch(settings, graph, steps), capability or USUAL_CAPABILITY
        )
        taken = sum(round_up(size, _GRANULE) for size in (weights, *caches, compute, pool))
        return Cost(weights, sum(caches), taken - weights - sum(caches))

    def _work(self, settings: Settings, own: range, first: bool) -> tuple[list[Step], set[Matrix]]:
        """The first card also runs the prompts through all weights that stay on the host, fetching each in turn."""
        steps: list[Step] = []
        matrices: set[Matrix] = set()
        on_host, kind = self.host_blocks(settings), TYPES[_CACHE_TYPES[settings.cache]]
        cells = self._graph(settings).cells
        for index, slot in enumerate(self._slots):
            away = index < settings.cpu_moe and slot.experts
            fetches = first and away
            if first and index < on_host:
                cache = settings.batch * cells[slot.staged.sliding] * kind.nbytes(slot.staged.keys)
                steps.append(slot.staged._replace(staged_cache=cache))
            elif index in own:
                steps.append(slot.experts_staged if fetches else slot.experts_away if away else slot.resident)
            elif fetches:
                steps.append(Step(mlps=slot.experts_staged.mlps[:1]))
            else:
                continue
            matrices |= slot.matrices if index in own or index < on_host else slot.expert_matrices
        return steps, matrices

    def _attention_scratch(self, settings: Settings, graph: Graph, steps: Sequence[Step]) -> int:
        """Flash attention unpacks a quantized layer's cache. The other kind copies its scores to FP16."""
        sizes = {(step.keys, graph.cells[step.sliding]) for step in steps if step.keys}
        if graph.flash:
            return max((4 * keys * cells * settings.batch for keys, cells in sizes), default=0) * (
                settings.cache != "fp16"
            )
        return max((graph.size(graph.heads * (cells + graph.head_dim)) // 2 for _, cells in sizes), default=0)
