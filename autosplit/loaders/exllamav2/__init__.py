"""ExLlamaV2's costs and placement rule."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import accumulate

from autosplit.common.text import listed
from autosplit.hardware.machine import Capability
from autosplit.loaders.attention import STRANDED, USUAL_CAPABILITY, Chunk, Sizes
from autosplit.loaders.base import Block, Cost, Kernels, Loader, Settings, Target
from autosplit.loaders.exllamav2.architectures import architecture_for, is_recognised
from autosplit.loaders.exllamav2.forward import FULL_CHUNK_KERNELS, Model, Run, prepare_device, workload
from autosplit.loaders.exllamav2.modules import BUFFER_PADDING, Part, Shape, build_parts
from autosplit.loaders.rule import GreedyRule, Item
from autosplit.loaders.vision import Tower
from autosplit.memory.allocator import SMALL_SEGMENT, Allocator
from autosplit.memory.streams import Stream, Tensors
from autosplit.profiler.model.config import number
from autosplit.profiler.model.spec import ModelSpec

# cache.py: sixteenths of a byte for each element of the keys, the values and, where there are any, their scales.
_CACHE_TENSORS = {"fp16": (32, 32), "q8": (16, 16, 1, 1), "fp8": (16, 16), "q6": (16, 8, 1, 1), "q4": (8, 8, 1, 1)}
_CACHE_FLAGS = {"fp8": "--cache_8bit", "q8": "--cache_q8", "q6": "--cache_q6", "q4": "--cache_q4"}
_CONTEXT_KEYS = ("max_sequence_length", "model_max_length", "max_position_embeddings", "max_seq_len", "n_positions")
_PATTERN_LENGTH = 8  # modules of a run that are traced; later ones repeat them


class ExLlamaV2(Loader):
    name = package = "exllamav2"
    title = "ExLlamaV2"
    checked_releases = ("0.3.2",)
    caches = tuple(_CACHE_TENSORS)
    smaller_format = "an EXL2 quantization"
    takes_draft = takes_vision = True
    opens_first_card = True  # stloader.py synchronizes the current device after every tensor

    def __init__(self, checkpoint: ModelSpec, target: Target | None = None) -> None:
        super().__init__(checkpoint, target)
        architecture = architecture_for(checkpoint)
        window = (number(checkpoint.config, "window") or 0) * architecture.alternating_window
        softcap = bool(checkpoint.headers.config.get("attn_logit_softcapping"))
        self._model = Model(checkpoint.dimensions, architecture, window, softcap)
        self._parts = build_parts(checkpoint, architecture)
        kinds = ["layer"] if architecture.parallel else ["attention", "mlp"]
        self.blocks = [
            *(
                Block(kinds[i % len(kinds)], i // len(kinds), p.quantized_weights)
                for i, p in enumerate(self._parts[:-1])
            ),
            Block("head", None, 0),
        ]
        self._main = Stream([part.main for part in self._parts])
        self._side = Stream([part.side for part in self._parts])
        self._caches = [0, *accumulate(block.has_cache for block in self.blocks)]
        self._scratch = lru_cache(maxsize=None)(self._scratch_buffers)
        self._rule = lru_cache(maxsize=None)(self._make_rule)
        self._side_pool = lru_cache(maxsize=None)(self._pack_side_stream)

    @property
    def default_context(self) -> int:
        return number(self.checkpoint.config, *_CONTEXT_KEYS) or 2048

    def kernels(self, flash_attn: bool | None) -> Kernels:
        software, cards = self.target.software, self.target.cards
        # Without softcapping, attention goes to PyTorch's SDPA from torch 2.2 on, which ExLlamaV2 0.3 requires.
        no_sdpa = "sdpa" in software.releases or (software.version("torch") or (2, 2)) < (2, 2)
        plain = "unfused" if self._model.softcap or no_sdpa else "sdpa"
        others: tuple[str, ...] = (plain,)
        notes, warnings = [], []
        xformers = software.has("xformers", beside=self.name)
        if xformers is None:
            notes.append("xformers is taken to be absent. If it is there, add its release to --assume.")
        if xformers:
            # arch_compat_overrides turns it off for these models, in the programs that call that.
            unsure = self._model.softcap or self._model.window
            others = (plain, "xformers") if unsure else ("xformers",)
            notes.append(f"{software.describe('xformers')}, which is used where flash-attn is not.")
        flags = ("--no_xformers",) * ("xformers" not in others)
        old = [card.name for card in cards if card.capability and card.capability < (8, 0)]
        present = software.has("flash-attn", beside=self.name) if flash_attn is None else flash_attn
        if old and present:
            warnings.append(
                f"flash-attn cannot run on the {old[0]}, so this plan is without it. Turn it off in the loader."
            )
        if present and not old:
            source = "flash-attn is used, as you said" if flash_attn else f"{software.describe('flash-attn')} is used"
            return Kernels(("flash",), (f"{source}. Without it this split does not hold.",), tuple(warnings))
        if present is None and not old:
            note = (
                "Whether flash-attn is installed is unknown, so the split holds either way. "
                "--flash-attn or --no-flash-attn gives a longer context."
            )
            return Kernels((*others, "flash"), (note, *notes), flags=flags)
        notes.insert(0, "flash-attn is not used. With it this split does not hold.")
        return Kernels(others, tuple(notes), tuple(warnings), ("--no_flash_attn", *flags))

    def context_limit(self, settings: Settings) -> int | None:
        limits = [self.checkpoint.positions.outputs] if self.checkpoint.positions else []
        if settings.attention not in FULL_CHUNK_KERNELS:
            limits.append(settings.chunk**2)  # beyond max_attention_size, model.forward would take chunks of no tokens
        return min(limits, default=None)

    def cost(self, settings: Settings, start: int, stop: int, capability: Capability | None, total: int = 0) -> Cost:
        parts = self._parts[start:stop]
        scratch = max(self._scratch(settings.chunk * settings.batch)[start:stop])
        first = next((part for part in parts if part.first_matrix_end is not None), None)  # it prepares the card
        run = Run(_pattern(parts), None, start == 0 and settings.attention == "unfused")
        if first is None and any(shape.kind == "attention" for shape in run.shapes):
            run = run._replace(late_scratch=0)  # unquantized attention asks for the rotary tables alone
        elif first is None and stop == len(self._parts):
            run = run._replace(late_scratch=scratch)
        side, holes = self._side_pool(start, stop)  # the forward pass runs on that stream too
        forward = workload(self._model, settings, capability or USUAL_CAPABILITY, run)

        def load(memory: Allocator, part: Part) -> int:
            """Returns the peak of GPTQ's reordering, for which PyTorch does not give up idle segments."""
            split = part.first_matrix_end if part is first else 0
            if part is first:
                memory.keep(part.main.large[:split])
                prepare_device(memory, self._model, settings.context, scratch)
            memory.keep(part.main.large[split:])
            return part.reorder_copy and memory.reserved + part.reorder_copy

        roomy, cache = Allocator(), self._cache_tensors(settings, start, stop)
        peak = max([load(roomy, part) for part in parts[:-1]], default=0)

        def finish(main: Allocator) -> int:
            reordering = load(main, parts[-1])
            main.keep(cache)
            return max(reordering, main.needed, main.held + forward.need_beside(holes, main.idle))

        # On a full card the idle segments go early, and the cache may settle in a worse one, such as the head's
        # BF16 original. So that way has to fit too, unless the card is too large for it to happen.
        when_full = finish(roomy.emptied()) if roomy.idle > SMALL_SEGMENT else 0
        peak = max(peak, finish(roomy))
        peak = max(peak, min(when_full, roomy.peak))

        # One more small segment holds the temporaries of loading, such as argsort's.
        small = self._main.small_pool(start, stop) + self._side.small_pool(start, stop) + SMALL_SEGMENT
        if len(parts) > _PATTERN_LENGTH and not run.shapes[0].quantized:
            peak += STRANDED  # the hidden state moves from module to module, also in those not traced
        weights = self._main.nbytes(start, stop) + self._side.nbytes(start, stop)
        tower = self._tower_cost if settings.vision and not start else Cost(0, 0, 0)
        return Cost(weights + tower.weights, sum(cache), peak + small + side - weights - sum(cache) + tower.working)

    def estimate(self, settings: Settings, start: int, stop: int) -> int:
        layers = self._caches[stop] - self._caches[start]
        sixteenths = layers * sum(_CACHE_TENSORS[settings.cache]) + 64 * (bool(layers) and settings.cache != "fp16")
        cache = settings.tokens_cached * self.checkpoint.layers[0].kv_width * sixteenths // 16
        scratch = self._scratch(settings.chunk * settings.batch)
        working = max(scratch[start], scratch[stop - 1], scratch[min(start + 1, stop - 1)])
        working += bool(layers) * 2 * self.fragmentation_risk(settings)
        working += 4 * settings.context * self._model.dimensions.head_dim
        return self._main.nbytes(start, stop) + self._side.nbytes(start, stop) + cache + working

    def floor(self, settings: Settings, start: int, stop: int) -> int:
        return self._main.nbytes(start, stop) + sum(self._cache_tensors(settings, start, stop))

    def can_cost_closely(self, settings: Settings) -> bool:
        body = (shape for part in self._parts[:-1] for shape in part.shapes)
        return settings.attention != "flash" and not all(shape.quantized for shape in body)

    def rule(self, settings: Settings) -> GreedyRule:
        return self._rule(settings)

    def _make_rule(self, settings: Settings) -> GreedyRule:
        """set_device_map in model.py."""
        dimensions, rows = self._model.dimensions, settings.chunk * settings.batch
        queries, keys = (2 * rows * heads * dimensions.head_dim for heads in (dimensions.heads, dimensions.kv_heads))
        counted = queries + 2 * keys + 3 * BUFFER_PADDING  # scratch_space of attn.py, beyond the real buffer
        if dimensions.kv_heads != dimensions.heads:
            counted += 4 * settings.context * settings.batch * dimensions.heads * dimensions.head_dim + BUFFER_PADDING
        scores: float = min(settings.chunk, settings.context) ** 2  # temp_attn_size
        if settings.attention in FULL_CHUNK_KERNELS:
            scores //= settings.chunk / 190
        scores = 4 * scores * dimensions.heads + BUFFER_PADDING

        blocks = []
        for part, block, buffer in zip(self._parts, self.blocks, self._scratch(rows), strict=True):
            scratch = buffer + counted * (block.kind == "attention")
            if block.kind == "layer":  # attention beside an MLP
                shapes = zip(part.shapes, part.dq, strict=True)
                scratch = max(self._buffer(s, dq, rows) + counted * (s.kind == "attention") for s, dq in shapes)
            blocks.append([Item(part.footprint, scratch, scores * (block.kind == "attention"))])
        blocks[-2].append(Item(2 * dimensions.hidden))  # the final norm
        if self.checkpoint.positions:
            blocks[0].insert(0, Item(2 * settings.context * dimensions.hidden))
        tables = 4 * settings.context * dimensions.head_dim * bool(self._model.architecture.rotary_tables)
        return GreedyRule(blocks, tables + 2 * rows * (dimensions.hidden + settings.chunk))

    def flags(self, settings: Settings, split: str) -> list[str]:
        flags = ["--gpu_split", split, "--length", str(settings.context)]
        flags += ["--chunk_size", str(settings.chunk)] * (settings.chunk != self.default_chunk)
        return flags + ([_CACHE_FLAGS[settings.cache]] if settings.cache in _CACHE_FLAGS else [])

    def notes(self, settings: Settings) -> list[str]:
        notes = []
        if settings.chunk != self.default_chunk:
            notes.append(
                f"The split holds only with the chunk size set to {settings.chunk} in the loader: "
                "--chunk_size in ExLlamaV2's scripts, chunk_size in TabbyAPI."
            )
        if settings.cache_tokens:
            notes.append(f"Give the loader's cache {settings.cache_tokens} tokens: cache_size in TabbyAPI.")
        if settings.batch > 1:
            notes.append(f"The split holds only with config.max_batch_size = {settings.batch}, which has no flag.")
        if not is_recognised(self.checkpoint):
            notes.append(f"ExLlamaV2 does not know {self.checkpoint.architecture}, and will load it as a Llama.")
        if rivals := self.checkpoint.headers.other_weights:
            notes.append(f"ExLlamaV2 reads every weights file in the folder. Move {listed(rivals)} out of it first.")
        return notes

    def cache_bytes_per_token(self, cache: str) -> int:
        return sum(layer.kv_width for layer in self.checkpoint.layers) * sum(_CACHE_TENSORS[cache]) // 16

    def smaller_caches(self, settings: Settings) -> Sequence[str]:
        return [name for name in super().smaller_caches(settings) if name != "fp8"]  # the paged generator refuses it

    def fragmentation_risk(self, settings: Settings) -> int:
        sizes = Sizes(self._model.dimensions, settings, Chunk(settings.context - 1, 1))
        return sizes.repeated_keys * (settings.attention != "flash")

    @cached_property
    def _tower_cost(self) -> Cost:
        """vlm/vision_tower.py loads it in FP16, with a scratch buffer of its own for one picture's rows."""
        tower, tensors, memory = Tower.of(self.checkpoint), Tensors(), Allocator()
        for tensor in (tensor for module in tower.modules for tensor in module.parts.values()):
            tensors.keep(2 * tensor.elements, made_from=[tensor.nbytes])
        memory.keep(tensors.large)
        reading = tower.reading().play(Allocator())
        return Cost(tensors.nbytes, 0, memory.held + Stream([tensors]).small_pool(0, 1) + reading - tensors.nbytes)

    def _buffer(self, shape: Shape, dq: int, rows: int) -> int:
        """scratch_space_fixed. A card allocates the largest among its modules."""
        dimensions = self._model.dimensions
        widths = {
            "attention": [max(dimensions.hidden, dimensions.heads * dimensions.head_dim)],
            "mlp": [dimensions.hidden, *[max(dimensions.hidden, shape.width)] * 2],
            "moe": [dimensions.hidden, dimensions.hidden, shape.width, shape.width, dimensions.experts],
            "head": [],
        }[shape.kind]
        return dq + sum(2 * rows * width + BUFFER_PADDING for width in widths)

    def _scratch_buffers(self, rows: int) -> list[int]:
        def largest(part: Part) -> int:
            return max(self._buffer(shape, dq, rows) for shape, dq in zip(part.shapes, part.dq, strict=True))

        return [largest(part) for part in self._parts]

    def _pack_side_stream(self, start: int, stop: int) -> tuple[int, tuple[int, ...]]:
        allocator = Allocator()
        for part in self._parts[start:stop]:
            allocator.keep(part.side.large)
        return allocator.reserved, allocator.holes()

    def _cache_tensors(self, settings: Settings, start: int, stop: int) -> list[int]:
        """A quantized cache also keeps one layer in FP16 on each card (touch_device)."""
        elements = settings.tokens_cached * self.checkpoint.layers[0].kv_width
        tensors = _CACHE_TENSORS[settings.cache] * (self._caches[stop] - self._caches[start])
        if tensors and settings.cache != "fp16":
            tensors += _CACHE_TENSORS["fp16"]
        return [elements * sixteenths // 16 for sixteenths in tensors] * settings.cache_copies


def _pattern(parts: Sequence[Part]) -> tuple[Shape, ...]:
    shapes = [shape for part in parts[:_PATTERN_LENGTH] for shape in part.shapes]
    shapes += dict.fromkeys(s for part in parts[_PATTERN_LENGTH:] for s in part.shapes if s not in shapes)
    # A quantized MLP works within the scratch buffer. Leaving it out lets more runs share one trace.
    # But one that comes first takes cuBLAS's workspace, before any tensor of attention.
    leading = [shape for shape in shapes[:1] if shape.kind == "mlp" and shape.quantized]
    shapes = [shape for shape in shapes if not (shape.kind == "mlp" and shape.quantized)]
    if all(shape.kind in ("attention", "head") and shape.quantized for shape in shapes[:-1]):
        del shapes[2:-1]  # working in place, the pass settles sooner
    return (*leading, *shapes)
