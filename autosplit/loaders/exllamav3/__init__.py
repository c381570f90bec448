"""ExLlamaV3's costs and placement rule."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from itertools import accumulate
from types import MappingProxyType

from autosplit.common.errors import AutosplitError, OptionError
from autosplit.common.text import listed
from autosplit.common.units import MIB, PAGE_TOKENS, format_size, round_up
from autosplit.hardware.machine import Capability
from autosplit.loaders.attention import USUAL_CAPABILITY, blas_workspace, multiprocessors
from autosplit.loaders.base import Block, Cost, Kernels, Loader, Settings, Target
from autosplit.loaders.exllamav3.architectures import Release, architecture_for
from autosplit.loaders.exllamav3.forward import Pass
from autosplit.loaders.exllamav3.layers import Model, cache_bits
from autosplit.loaders.exllamav3.trial import EXTENSION_BYTES, TRIAL_LOGITS, CardTrial, Load, Reach, TrialRule
from autosplit.loaders.exllamav3.weights import Original, Slabs, layer_weights, plain_weights
from autosplit.loaders.rule import Room
from autosplit.loaders.shapes import LayerShape, Matrix, shape_of
from autosplit.loaders.vision import Tower
from autosplit.memory.allocator import PAGE, SMALL_SEGMENT, Allocator, ExpandableAllocator, pinned_block, segment_for
from autosplit.profiler.model.spec import Attention, ModelSpec

_CACHE = re.compile(r"[qk]?([2-8])(?:bits?)?(?:[,_/ -]*[qv]?([2-8]))?")


class ExLlamaV3(Loader):
    name = package = "exllamav3"
    smaller_format = "an EXL3 quantization"
    title = "ExLlamaV3"
    checked_releases = ("1.6.5", "1.4.1", "0.0.30")
    schemes = (*Loader.schemes, Attention.LATENT, Attention.RECURRENT, Attention.NONE)
    caches = ("fp16", "q8", "q6", "q4")  # those worth suggesting
    places_by_trial = takes_draft = takes_vision = True
    context_step = PAGE_TOKENS
    peer_fix_env = MappingProxyType({"EXLLAMA_NO_P2P_COPY": "1"})
    host_options = ("--ctx-size", "--cache-type")

    def __init__(self, checkpoint: ModelSpec, target: Target | None = None) -> None:
        super().__init__(checkpoint, target)
        self._release = Release(self.version)
        self._model = Model.of(checkpoint, architecture_for(checkpoint, self._release), self._release)
        head = checkpoint.head or checkpoint.embedding
        self._layers = [shape_of(layer) for layer in checkpoint.layers]
        self._shapes: list[LayerShape | Matrix] = [*self._layers, Matrix.of(head)]
        self._weights = [layer_weights(layer.modules) for layer in checkpoint.layers]
        self._weights.append(plain_weights(filter(None, (checkpoint.norm, head))))
        for shape in set(self._layers):  # finds what is missing now, rather than in the middle of a plan
            Pass(self._model, 1, 1, 0).layer(shape)
        self.blocks = [
            *(
                Block(
                    "mlp" if x.attention is Attention.NONE else "layer",
                    x.index,
                    sum(m.inputs * m.outputs for m in x.matrices),
                )
                for x in checkpoint.layers
            ),
            Block("head", None, 0),
        ]
        self._sums = [0, *accumulate(weights.nbytes for weights in self._weights)]
        software = self.target.software
        self._expands_by_itself = self._release.expands_segments and self.target.platform != "windows"
        chosen = software.expandable_segments
        self.expandable = self.target.platform != "windows" and (
            self._expands_by_itself and "exl3-expansion" not in software.releases if chosen is None else chosen
        )
        self._slabs = lru_cache(maxsize=None)(lambda start: Slabs(self._weights[start:], self._release.slab_limit))
        self._trials = lru_cache(maxsize=256)(self._start_trial)
        self._cache_sums = lru_cache(maxsize=None)(self._add_up_caches)
        self._kinds = lru_cache(maxsize=None)(lambda start, stop: tuple(dict.fromkeys(self._shapes[start:stop])))

    @classmethod
    def cache_named(cls, text: str) -> str:
        if match := _CACHE.fullmatch(text.strip().lower()):
            return "_".join(f"q{bits}" for bits in dict.fromkeys(filter(None, match.groups())))
        try:
            return super().cache_named(text)
        except AutosplitError:
            raise cls.no_such_cache(text, "fp16, q2 to q8, or keys and values apart as in q8_q4") from None

    @property
    def default_context(self) -> int:
        return 8192  # model_init.py, and the web UI

    def kernels(self, flash_attn: bool | None) -> Kernels:
        old = [card.name for card in self.target.cards if card.capability and card.capability < (8, 0)]
        warnings = [f"ExLlamaV3 is made for Ampere and later, and its hosts refuse the {name}." for name in old[:1]]
        software, notes = self.target.software, []
        is_there = self.package not in software.assumed or "flash-attn" in software.assumed
        absent = flash_attn is False or (is_there and software.has("flash-attn", beside=self.package) is False)
        if self.version < (1,) and absent:
            warnings.append("This release of ExLlamaV3 does not run without flash-attn.")
        if self._expands_by_itself and not self.expandable:
            notes.append("Your allocator settings turn off ExLlamaV3's expandable segments, which costs context.")
        elif self.expandable and software.allocator is None:
            notes.append(
                "ExLlamaV3 chooses PyTorch's allocator settings. TabbyAPI overrides them unless cuda_malloc_async "
                "is false, and then needs more."
            )
        return Kernels(("own",), tuple(notes), tuple(warnings))

    def as_run(self, settings: Settings) -> Settings:
        """The cache is made of whole pages, and the trial needs a chunk to fit into it."""
        tokens = round_up(
            settings.cache_tokens or settings.batch * round_up(settings.context, PAGE_TOKENS), PAGE_TOKENS
        )
        chunk = min(round_up(settings.chunk, PAGE_TOKENS), tokens)
        rounded = settings.cache_tokens or tokens != settings.tokens_cached
        return replace(settings, chunk=chunk, cache_tokens=tokens if rounded else None)

    def pinned_bytes(self, settings: Settings) -> int:
        """The pool of stloader.cpp, and each job's tokens and logit mask (job.py)."""
        job = pinned_block(8 * settings.context) + pinned_block(2 * self._model.dimensions.vocabulary)
        return (128 if self.version >= (1,) else 16) * MIB + settings.batch * job

    def adapter_options(self, settings: Settings) -> dict[str, str | int]:
        history = {"history": settings.draft_tokens} if settings.draft_tokens else {}
        return {"slots": settings.state_slots or settings.batch, **history} if self._state_bytes else {}

    def context_limit(self, settings: Settings) -> int | None:
        return None

    def cost(self, settings: Settings, start: int, stop: int, capability: Capability | None, total: int = 0) -> Cost:
        load = self._load(settings, capability)
        reach, tower = (
            self._trials(load, start)[stop - start],
            self._tower_cost[0] if settings.vision and not start else 0,
        )
        resting, running = self._after_load(settings, load, start, stop)
        total = reach.peak(self._release.margin, running)
        weights = self._sums[stop] - self._sums[start] + tower
        cache = self._cache_sums(load.cache, load.tokens, load.slots, load.history)
        total += tower + EXTENSION_BYTES
        held = weights + cache[stop] - cache[start]
        return Cost(weights, cache[stop] - cache[start], total - held, total - tower - resting - EXTENSION_BYTES)

    def estimate(self, settings: Settings, start: int, stop: int) -> int:
        load = self._load(settings, None)
        cache = self._cache_sums(load.cache, load.tokens, load.slots, load.history)
        working = _running(self._model, (self._layers[-1],), load, load.chunk, 1) + self._release.margin + 128 * MIB
        return self._sums[stop] - self._sums[start] + cache[stop] - cache[start] + working

    def rule(self, settings: Settings) -> TrialRule:
        load_on = lru_cache(maxsize=None)(partial(self._load, settings))

        def reach(start: int, stop: int, room: Room) -> Reach:
            return self._trials(load_on(room.capability), start)[stop - start]

        def running(start: int, stop: int, room: Room) -> int:
            return self._after_load(settings, load_on(room.capability), start, stop)[1]

        def uncounted(room: Room) -> int:
            """set_memory_fraction_use adds what touch_device has just reserved."""
            workspace = load_on(room.capability).workspace
            large = round_up(workspace, PAGE) if self.expandable else segment_for(workspace)
            return (SMALL_SEGMENT + large) * self._release.caps_each_load

        tower = self._tower_cost[0] if settings.vision else 0
        alone = self._release.caps_each_load or settings.loads_first
        return TrialRule(len(self.blocks), reach, running, tower, self._release.margin, alone, uncounted)

    def flags(self, settings: Settings, split: str) -> list[str]:
        flags = ["--gpu_split", split, "--cache_size", str(settings.tokens_cached)]
        if settings.cache != "fp16":
            flags += ["--cache_quant", ",".join(map(str, dict.fromkeys(cache_bits(settings.cache))))]
        flags += ["--chunk_size", str(settings.chunk)] * (self.version >= (1, 4, 9))  # its scripts default to 4096
        return flags + ["--autosplit_max_batch_size", str(settings.batch)] * (settings.batch > 1)

    def notes(self, settings: Settings) -> list[str]:
        notes = []
        if settings.chunk != self.default_chunk:
            notes.append(
                f"The split holds only with the chunk size set to {settings.chunk} in the loader: "
                "max_chunk_size in model.load and the generator, chunk_size in TabbyAPI."
            )
        if settings.tokens_cached != settings.context:
            notes.append(f"Give the loader's cache {settings.tokens_cached} tokens: cache_size in TabbyAPI.")
        if not settings.state_slots and (each := self._state_bytes):
            notes.append(
                f"Give the loader's cache max_batch_size={settings.batch}. Each further sequence takes "
                f"{format_size(each)} of state, and the default is 16 in Cache and 4 in TabbyAPI."
            )
        if rivals := self.checkpoint.headers.other_weights:
            notes.append(f"ExLlamaV3 reads every weights file in the folder. Move {listed(rivals)} out of it first.")
        return notes

    def refusal(self, short: str) -> str:
        return f"ExLlamaV3 would refuse this split: the numbers are {short} too small for weights, cache and a chunk."

    def cache_bytes_per_token(self, cache: str) -> int:
        return self._cache_sums(cache, PAGE_TOKENS, 0, 0)[-1] // PAGE_TOKENS

    def smaller_caches(self, settings: Settings) -> Sequence[str]:
        return [name for name in self.caches if sum(cache_bits(name)) < sum(cache_bits(settings.cache))]

    @cached_property
    def _state_bytes(self) -> int:
        """Of one sequence's rings and recurrent layers."""
        return self._cache_sums("fp16", 0, 1, 0)[-1]

    @cached_property
    def _tower_cost(self) -> tuple[int, int]:
        """What it keeps, and what it needs on top to load or to read a picture."""
        tower, memory = Tower.of(self.checkpoint), ExpandableAllocator() if self.expandable else Allocator()
        weights = plain_weights(tower.modules)
        packed = Slabs([weights], self._release.slab_limit)[0]
        for size in packed.large:
            memory.allocate(size * (not isinstance(size, Original)))
        reading = tower.reading().play(ExpandableAllocator() if self.expandable else Allocator())
        return memory.held + packed.small_reserved + PAGE, max([reading, *weights.staged])

    def _after_load(self, settings: Settings, load: Load, start: int, stop: int) -> tuple[int, int]:
        """What is reserved between passes, and at the worst moment of one."""
        kinds, context = self._kinds(start, stop), min(settings.context, load.tokens)
        layers = (shape for shape in kinds if isinstance(shape, LayerShape))
        resting = self._trials(load, start)[stop - start].resting
        resting += max((self._model.decode_buffers(shape, load.multiprocessors) for shape in layers), default=0)
        sequences = max(settings.batch, min(settings.sequences, load.tokens // PAGE_TOKENS))
        passing = _running(self._model, kinds, load, context, max(sequences, TRIAL_LOGITS))
        return resting, resting + max(passing, self._tower_cost[1] if settings.vision and not start else 0)

    def _load(self, settings: Settings, capability: Capability | None) -> Load:
        run, capability = self.as_run(settings), capability or USUAL_CAPABILITY
        if run.cache != "fp16" and self._model.dimensions.head_dim % 32 and self._model.architecture.scheme is None:
            raise OptionError("ExLlamaV3 cannot quantize the cache of heads of this size.", "Use --cache fp16.")
        card = (multiprocessors(capability), blas_workspace(capability))
        return Load(
            run.cache,
            run.tokens_cached,
            run.state_slots or run.batch,
            run.draft_tokens,
            run.chunk,
            *card,
            self.expandable,
        )

    def _start_trial(self, load: Load, start: int) -> CardTrial:
        return CardTrial(self._model, load, self._shapes[start:], self._slabs(start))

    def _add_up_caches(self, cache: str, tokens: int, slots: int, history: int) -> list[int]:
        sizes = {shape: sum(self._model.cache(shape, cache, tokens, slots, history)) for shape in set(self._layers)}
        return [0, *accumulate([*(sizes[shape] for shape in self._layers), 0])]


@lru_cache(maxsize=512)
def _running(model: Model, kinds: tuple[LayerShape | Matrix, ...], load: Load, context: int, logits: int) -> int:
    """What the last chunk of a full prompt reserves, and then a step of generation. A short chunk needs others."""
    staged = model.release.staged_tokens(context, load.tokens) * (load.cache != "fp16")
    step = Pass(model, load.chunk, context, staged)
    layers = [shape for shape in kinds if isinstance(shape, LayerShape)]
    for step.rows in (load.chunk, min(load.chunk - 1, 1023)) if layers else ():
        state = step.trace.allocate(4 * step.rows * model.dimensions.hidden)
        for shape in layers * 2:
            step.layer(shape)
        step.trace.free(state)
    if isinstance(kinds[-1], Matrix):
        step.rows = logits
        step.head(kinds[-1], logits)
    if load.expandable:  # one page more, for the ends of the gaps that it uses
        return step.trace.play(ExpandableAllocator()) + PAGE
    # PyTorch keeps idle segments to itself, and the extension takes its buffers only at the first step of generation.
    varying = staged or any(shape.expert for shape in layers)  # from chunk to chunk, which can strand a segment
    return step.trace.play(Allocator()) + (segment_for(step.trace.largest) if varying else PAGE) + SMALL_SEGMENT
