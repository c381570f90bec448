"""What the loaders that build a transformers model have in common. They are given a device map."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from itertools import accumulate
from typing import ClassVar

from autosplit.hardware.machine import Capability
from autosplit.loaders.attention import USUAL_CAPABILITY
from autosplit.loaders.base import Cost, Kernels, Loader, Settings, Target, Unsupported
from autosplit.loaders.hf.forward import Generation, Run
from autosplit.loaders.hf.kernels import Kernel
from autosplit.loaders.hf.max_memory import MaxMemoryRule
from autosplit.loaders.hf.model import Version, blocks_of, contents, is_sliding, model_for, stated_dtype
from autosplit.loaders.hf.weights import WARM_UP_SHORT, Loaded, Weights
from autosplit.loaders.shapes import shape_of
from autosplit.loaders.software import ALLOCATOR_VARIABLES, EXPANDABLE
from autosplit.loaders.vision import Tower, tower_modules
from autosplit.memory.allocator import PAGE, Allocator, ExpandableAllocator, segment_for
from autosplit.memory.trace import Descent, Trace
from autosplit.profiler.model.spec import Attention, ModelSpec

_ANSWER_TOKENS = 2  # after the prompt: the second is the first that extends the cache
_PLENTY = 2**55
_UNBIASED_FAMILIES = ("llama", "mistral", "mixtral")  # have biases only if the config says so, whatever the file holds


class MapLoader(Loader):
    caches = ("fp16",)
    takes_map = True
    separate_cache = False
    default_chunk = 0
    round_trip: ClassVar[bool]  # it places with simple_dispatch_model, after accelerate has read the weights
    converted_on_card: ClassVar[tuple[str, ...]] = ()
    always_biased: ClassVar[bool] = False  # it gives every quantized matrix a bias
    usual_transformers: ClassVar[str]

    def __init__(self, checkpoint: ModelSpec, target: Target | None = None) -> None:
        super().__init__(checkpoint, target)
        self._kernel = self._choose_kernel()
        self._model = model_for(checkpoint, self._transformers, item=self._item, round_trip=self.round_trip)
        self._shapes = tuple(
            replace(shape_of(x), attention=Attention.SLIDING if is_sliding(checkpoint, x.index) else Attention.FULL)
            for x in checkpoint.layers
        )
        for shape in set(self._shapes):
            feed = shape.mlp or shape.expert
            if not feed or checkpoint.dimensions.hidden not in {feed.up.inputs} & {shape["o"].outputs}:
                raise Unsupported(f"autosplit does not understand the layers of {checkpoint.architecture}")
        self.blocks = blocks_of(checkpoint, self._model)
        unbiased = self._model.family in _UNBIASED_FAMILIES and not checkpoint.config.get("attention_bias")
        biased = True if self.always_biased else False if unbiased else None
        self._weights = Weights(
            contents(checkpoint),
            self._model,
            self._kernel,
            not self.round_trip,
            biased,
            self.converted_on_card,
            checkpoint.headers.files,
        )
        self._sums = [0, *accumulate(part.nbytes for part in self._weights.parts)]
        self._widths = [0, 0, *accumulate(shape.kv_width for shape in self._shapes)]
        self._widths += self._widths[-1:]
        self.expandable = bool(self.target.software.expandable_segments) and self.target.platform != "windows"
        sizes = {part.nbytes for part in self._weights.parts[1 : len(self._shapes)]}
        self._layers_are_alike = len(set(self._shapes)) == len(sizes) == 1
        self._costs = lru_cache(maxsize=None)(self._cost)
        self._needs = lru_cache(maxsize=64)(self._need_in_fixed_segments)
        self._loaded = lru_cache(maxsize=256)(self._weights.load)
        self._trace = lru_cache(maxsize=64)(self._generation)
        self._peak_live = lru_cache(maxsize=None)(self._one_layer)

    @abstractmethod
    def _choose_kernel(self) -> Kernel: ...

    @property
    def _item(self) -> int:
        return 2

    @property
    def _is_half(self) -> bool:
        """Whether it surely runs in FP16. Otherwise it is planned for BF16, whose unfused softmax takes a copy more."""
        return stated_dtype(self.checkpoint) == "float16"

    @property
    def _transformers(self) -> Version:
        """The release beside this loader. Another environment's says nothing."""
        software = self.target.software
        known = (
            software.version("transformers")
            if software.release(self.package) or "transformers" in software.assumed
            else None
        )
        return known or tuple(map(int, self.usual_transformers.split(".")))

    @property
    def default_context(self) -> int:
        return min(2048, self.checkpoint.dimensions.max_context or 2048)

    def host_bytes(self, settings: Settings) -> int:
        return 0

    def kernels(self, flash_attn: bool | None) -> Kernels:
        model, software, config = self._model, self.target.software, self.checkpoint.headers.config
        notes, warnings = [], []
        if self.package != "transformers":
            known = software.version("transformers") == model.version
            notes.append(
                f"{software.describe('transformers')}."
                if known
                else f"transformers {self.usual_transformers} is assumed."
            )
        if self._kernel.name != "plain":
            notes.append(f"The quantized matrices run on the {self._kernel.name} kernel, which must be there to use.")
        eager = "eager" in (config.get("_attn_implementation"), config.get("attn_implementation"))
        eager |= model.version < (4, 36) or (software.version("torch") or (2, 2)) < (2, 1, 1)
        eager |= model.version < (4, 48) and (
            model.softcap or not (model.traced or model.family in (*_UNBIASED_FAMILIES, "qwen2"))
        )
        choice = "flash" if flash_attn and self.package != "auto-gptq" else "unfused" if eager else "sdpa"
        if flash_attn and choice != "flash":
            warnings.append(f"{self.title} cannot be told to use flash-attn, so the plan is without it.")
        if choice == "unfused":
            dtype = " It is planned in FP16, unless a host asks for BF16, which takes more." * self._is_half
            notes.append(f"Attention is unfused here, so its memory grows with the square of the prompt.{dtype}")
        grouped = model.groups_queries and model.dimensions.kv_heads < model.dimensions.heads
        if (
            choice == "sdpa"
            and grouped
            and not all(self._has_flash_backend(card.capability) for card in self.target.cards)
        ):
            warnings.append(
                "On Windows and before Ampere, PyTorch has no fused attention for grouped heads, so memory "
                "grows with the square of the prompt. Another loader runs a much longer context."
            )
        if self._asks_for_expansion:
            notes.append(
                f"The loader will run with {ALLOCATOR_VARIABLES[0]}={EXPANDABLE}. Without it, some shorter "
                "prompts pack worse than a full one. Setting it before you plan gives a longer context."
            )
        if not self.expandable and not self._is_exact(Settings(0, attention=choice)):
            notes.append(
                "This mix of model, kernel and release has not been followed allocation by allocation, so the plan "
                "keeps room for two more of its largest tensors."
            )
        return Kernels((choice,), tuple(notes), tuple(warnings))

    def context_limit(self, settings: Settings) -> int | None:
        limit = self.checkpoint.dimensions.max_context
        if limit and not self._model.rotary:
            return limit
        return 2 * limit if limit and self._model.has_square_mask else None  # the mask can double only once

    def cost(self, settings: Settings, start: int, stop: int, capability: Capability | None, total: int = 0) -> Cost:
        if self._layers_are_alike and start > 1 and stop <= len(self._shapes):
            start, stop = 1, stop - start + 1
        return self._costs(settings, start, stop, capability, total)

    def _cost(self, settings: Settings, start: int, stop: int, capability: Capability | None, total: int) -> Cost:
        hastily, settings = settings.hastily, replace(settings, hastily=False)
        trace = self._trace(settings, self._run(start, stop), capability or USUAL_CAPABILITY)
        total *= self._sums[stop] - self._sums[start] > total - WARM_UP_SHORT  # it matters only then
        load, need = partial(self._loaded, start, stop, total), 0
        if self.expandable or (self._asks_for_expansion and not hastily):
            need = _need_expandable(load(True, None), trace)
        if not self.expandable:
            # Another prompt, or an order that was not followed exactly, can strand one of the largest segments more.
            stranded = 2 if not self._is_exact(settings) else 0 if self._asks_for_expansion else 1
            need = max(need, self._needs(trace, start, stop, total) + stranded * segment_for(trace.largest))
        if settings.vision and start == 0:  # the picture is read before the prompt, and its segments may be pinned
            need += Tower.of(self.checkpoint).reading().play(Allocator())
        weights, cache = self._sums[stop] - self._sums[start], self._cache(settings, start, stop)
        return Cost(weights, cache, need + load(self.expandable, None).small - weights - cache)

    def _need_in_fixed_segments(self, trace: Trace, start: int, stop: int, total: int) -> int:
        return _need(partial(self._loaded, start, stop, total, False), trace)

    def can_cost_hastily(self) -> bool:
        return self._asks_for_expansion and not self.expandable

    def estimate(self, settings: Settings, start: int, stop: int) -> int:
        scratch = self._weights.parts[1].scratch * (stop > 1 and start <= len(self._shapes))
        working = self._peak_live(settings, start == 0, stop == len(self.blocks))
        return self._sums[stop] - self._sums[start] + self._cache(settings, start, stop) + scratch + working

    def floor(self, settings: Settings, start: int, stop: int) -> int:
        prompt = replace(settings, context=max(1, settings.context - _ANSWER_TOKENS))
        return self._sums[stop] - self._sums[start] + self._cache(prompt, start, stop)

    def rule(self, settings: Settings) -> MaxMemoryRule:
        sizes = [part.nbytes for part in self._weights.parts]
        newer = not self.round_trip and self._model.version >= (5,)  # it counts the embeddings and the head too
        return MaxMemoryRule(sizes, int(1.25 * max(sizes if newer else sizes[1:2])))

    def flags(self, settings: Settings, split: str) -> list[str]:
        return ["--gpu-split", split]

    def notes(self, settings: Settings) -> list[str]:
        return []

    def adapter_options(self, settings: Settings) -> dict[str, str | int]:
        kind = "ImageTextToText" if tower_modules(self.checkpoint) else "CausalLM"
        kernel = f"{self.checkpoint.format}_{self._kernel.name}"
        return {"kernel": kernel, "auto_class": f"AutoModelFor{kind}", "transformers": self._model.version[0]}

    def refusal(self, short: str) -> str:
        return f"The numbers are too small: {short} of the weights would go to the CPU or the disk, without an error."

    def cache_bytes_per_token(self, cache: str) -> int:
        return 2 * self._model.item * self._widths[-1]

    def environment(self) -> dict[str, str]:
        return {ALLOCATOR_VARIABLES[0]: EXPANDABLE} if self._asks_for_expansion else {}

    def with_expandable_segments(self) -> Loader | None:
        software = replace(self.target.software, allocator=EXPANDABLE)
        return (
            type(self)(self.checkpoint, replace(self.target, software=software)) if self._asks_for_expansion else None
        )

    @property
    def _asks_for_expansion(self) -> bool:
        """With them, a shorter prompt never needs more than a full one. The plan holds for a full one either way."""
        software = self.target.software
        possible = self.target.platform == "linux" and (software.version("torch") or (2, 2)) >= (2, 2)
        return possible and software.allocator is None

    def _is_exact(self, settings: Settings) -> bool:
        return self._model.traced and self._kernel.traced and settings.batch == 1 and settings.attention != "flash"

    def _has_flash_backend(self, capability: Capability | None) -> bool:
        return self.target.platform != "windows" and (capability or USUAL_CAPABILITY) >= (8, 0)

    def _cache(self, settings: Settings, start: int, stop: int) -> int:
        width = self._widths[stop] - self._widths[start]
        width = self._widths[-1] * (start == 0) if self._model.cache_on_first_card else width
        return 2 * self._model.item * settings.tokens_cached * width

    def _run(self, start: int, stop: int) -> Run:
        layers, first = self._shapes[max(0, start - 1) : stop - 1], start == 0
        last, has_norm = stop == len(self.blocks), start <= len(self._shapes) < stop
        return Run(layers, first, last, has_norm, self._shapes[len(layers) :] if first else ())

    def _generation(self, settings: Settings, run: Run, capability: Capability) -> Trace:
        flash = self._has_flash_backend(capability)
        half = self._is_half and not settings.bfloat16
        generation = Generation(
            self._model, self._kernel, settings.attention, flash, capability, run, settings.batch, half
        )
        return generation.of(max(1, settings.context - _ANSWER_TOKENS))

    def _one_layer(self, settings: Settings, first: bool, last: bool) -> int:
        run = Run(self._shapes[:2], first, last, last, self._shapes[:1] if first and not last else ())
        trace = self._generation(settings, run, USUAL_CAPABILITY)
        return trace.peak_live + trace.largest


def _need(load: Callable[..., Loaded], trace: Trace) -> int:
    """The least capacity from which it always runs: from plenty down, until returning idle segments is no help."""
    safe, capacity = _PLENTY, None
    while (loaded := load(capacity)).peak < safe:
        assert isinstance(loaded.memory, Allocator)
        descent = Descent(trace, loaded.memory)
        while True:
            if (peak := max(loaded.peak, descent.peak(safe - 1))) >= safe:
                return safe
            safe = peak
            if safe <= loaded.memory.peak:  # with less, the load itself goes otherwise
                break
        capacity = safe - 1
    return safe


def _need_expandable(loaded: Loaded, trace: Trace) -> int:
    """With a page at either end of the tensor that did not fit, which may go elsewhere than it would with room."""
    assert isinstance(loaded.memory, ExpandableAllocator)
    return max(loaded.peak, trace.pages_in_use(loaded.memory.copied())) + 2 * PAGE
