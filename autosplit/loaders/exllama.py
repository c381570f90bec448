"""ExLlama v1. Names in backticks are in its model.py."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache

from autosplit.common.text import listed
from autosplit.common.units import round_up
from autosplit.hardware.machine import Capability
from autosplit.loaders import attention
from autosplit.loaders.attention import Sizes
from autosplit.loaders.base import Block, Cost, Kernels, Loader, Settings, Target, Unsupported
from autosplit.loaders.rule import GreedyRule, Item
from autosplit.memory.allocator import GRANULE, MIN_BLOCK, SMALL_LIMIT, SMALL_SEGMENT, Allocator
from autosplit.memory.streams import Stream, Tensors
from autosplit.memory.trace import Trace
from autosplit.profiler.model.modules import Module
from autosplit.profiler.model.spec import Dimensions, ModelSpec

_MATRICES = {f"self_attn.{x}_proj" for x in "qkvo"} | {f"mlp.{x}_proj" for x in ("gate", "up", "down")}
_NORMS = {"input_layernorm", "post_attention_layernorm"}
_SKIPPED = re.compile(r"_proj\.bias$|\.rotary_emb\.inv_freq$")  # `_skip_key`
_COUNTED_WIDTHS = {"weight": 2, "qweight": 4, "qzeros": 4, "scales": 2, "g_idx": 0}  # `_layer_dtype_size`
_FUSED_MLP_ROWS = 2  # `fused_mlp_thd`
_SDPA_ROWS = 8  # `sdp_thd`
_ANSWER_TOKENS = 200  # what the web UI of 2023 keeps free after a prompt (its default max_new_tokens)
_LAYERS_FOLLOWED = 4  # after the first, the hidden state takes turns in three places
_ZEROS_BUFFER = 4 * 65536  # `temp_zeros_float`


class ExLlama(Loader):
    name = package = "exllama"
    title = "ExLlama"
    checked_releases = ("0.1.0",)
    smaller_format = "an EXL2 quantization, for ExLlamaV2,"
    caches = ("fp16",)
    peer_fix_flags = ("--gpu_peer_fix",)
    separate_cache = False  # `fused` takes the cache's length from the config

    def __init__(self, checkpoint: ModelSpec, target: Target | None = None) -> None:
        super().__init__(checkpoint, target)
        norm, head = _check(checkpoint)
        layers = [list(layer.modules.values()) for layer in checkpoint.layers]
        matrices = list(checkpoint.matrices())
        self.blocks = [
            *(Block("layer", x.index, sum(m.inputs * m.outputs for m in x.matrices)) for x in checkpoint.layers),
            Block("head", None, 0),
        ]
        self._weights = Stream([_tensors(modules) for modules in (*layers[:-1], [*layers[-1], norm], [head])])
        # Layer 0's size stands for every layer's.
        layer, norm_item, head_item = (Item(_counted(modules)) for modules in (layers[0], [norm], [head]))
        self._rule = GreedyRule([*[[layer]] * (len(layers) - 1), [layer, norm_item], [head_item]])
        self._intermediate = checkpoint.layers[0].modules["mlp.up_proj"].outputs
        self._temp_dq = 2 * max(matrix.inputs * matrix.outputs for matrix in matrices)
        # make_sequential in q4_matrix.cu takes these outside PyTorch: a row map for good, and a passing copy.
        ordered = [matrix for matrix in checkpoint.layers[0].matrices if matrix.has_row_order]
        self._row_maps = sum(round_up(4 * matrix.inputs, MIN_BLOCK) for matrix in ordered)
        self._reorder_copy = round_up(max((m.parts["qweight"].nbytes for m in ordered), default=0), GRANULE)

    @property
    def default_context(self) -> int:
        return 2048

    def kernels(self, flash_attn: bool | None) -> Kernels:
        software = self.target.software
        choices: tuple[str, ...]
        if torch := software.version("torch"):
            fused = torch >= (2, 1)
            choices = ("sdpa" if fused else "unfused",)
            note = f"{software.describe('torch')}, which runs {'fused' if fused else 'unfused'} attention."
        else:
            choices = ("unfused", "sdpa")
            note = (
                "The PyTorch release is unknown, so the split also holds for the unfused attention of torch 2.0. "
                "Give --python, or the release as in --assume torch=2.4, to free that memory."
            )
        if not flash_attn:  # ExLlama uses it only on request
            return Kernels(choices, (note,))
        warning = (
            "flash-attn saves no memory in ExLlama, where it serves only a chat's first chunk. It also stops "
            "ExLlama from shortening the first chunk of later prompts, which can then need more than this plan."
        )
        return Kernels(choices, (note,), (warning,), ("--flash_attn",))

    def context_limit(self, settings: Settings) -> int | None:
        return settings.chunk**2  # beyond max_attention_size, `forward` would take chunks of no tokens

    def cost(self, settings: Settings, start: int, stop: int, capability: Capability | None, total: int = 0) -> Cost:
        layers, has_head = self._contents(start, stop)
        allocator = Allocator()
        if has_head:  # tensors load in the order of their names
            allocator.keep(self._weights.blocks[-1].large)
        for block in self._weights.blocks[start : start + layers]:
            allocator.keep(block.large)
        loading, small = 0, self._weights.small_pool(start, stop)
        if layers:
            positions, half, whole = attention.rotary_tables(settings.context, self.checkpoint.dimensions.head_dim)
            # Small tables are made among temporaries, so each can pin a segment. The small buffers fit beside them.
            small += SMALL_SEGMENT * (2 if half <= SMALL_LIMIT else 1)
            passing = [allocator.allocate(size) for size in _large([positions, half, whole]) if size]
            allocator.keep(_large([-whole, half, -whole, half]))
            loading = allocator.reserved + self._reorder_copy
            last = start + layers == len(self.checkpoint.layers)  # its temporaries stay in the constructor's locals
            for block_taken in passing * (not last):
                allocator.free(block_taken)
            allocator.keep(_large(self._buffers(settings)))
            loading = max(loading, allocator.needed)
            allocator.empty_cache()
            for block_taken in passing * last:
                allocator.free(block_taken)
            allocator.keep([self._cache(settings) // 2] * 2 * layers * settings.cache_copies)  # `ExLlamaCache`
        workload = _workload(
            self.checkpoint.dimensions,
            self._intermediate,
            settings,
            capability or attention.USUAL_CAPABILITY,
            bool(layers),
            has_head,
        )
        total = max(loading, allocator.held + workload.need(allocator.holes())) + small
        total += round_up(layers * self._row_maps, GRANULE)
        weights, cache = self._weights.nbytes(start, stop), layers * self._cache(settings) * settings.cache_copies
        return Cost(weights, cache, total - weights - cache)

    def estimate(self, settings: Settings, start: int, stop: int) -> int:
        layers, _ = self._contents(start, stop)
        working = sum(self._buffers(settings)) + self.fragmentation_risk(settings) * 2
        working += 4 * self.checkpoint.dimensions.heads * settings.chunk**2 * (settings.attention == "unfused")
        return self._weights.nbytes(start, stop) + layers * self._cache(settings) + bool(layers) * working

    def rule(self, settings: Settings) -> GreedyRule:
        return self._rule

    def flags(self, settings: Settings, split: str) -> list[str]:
        return ["--gpu_split", split, "--length", str(settings.context)]

    def notes(self, settings: Settings) -> list[str]:
        notes = []
        if settings.chunk != self.default_chunk:
            notes.append(
                f"ExLlama has no flag for the chunk size: set config.max_input_len = {settings.chunk} "
                f"and config.max_attention_size = {settings.chunk**2}."
            )
        if settings.batch > 1:
            notes.append(f"ExLlama has no flag for the batch: make the cache with batch_size={settings.batch}.")
            if self._row_maps and settings.context > settings.chunk:
                notes.append(
                    "With a batch, long prompts overrun a buffer in ExLlama's PyPI package. Use its repository."
                )
        if any(m.parts.get("bias") for m in self.checkpoint.layers[0].matrices) and (
            self.checkpoint.config.get("attention_bias") or self.checkpoint.architecture.startswith("Qwen2")
        ):
            notes.append("ExLlama drops this model's biases, so its output will be wrong. Use --loader exllamav2.")
        gaps = [f"has no {key}" for key in ("bos_token_id", "eos_token_id", "pad_token_id")]
        gaps = [gap for gap in gaps if gap.split()[-1] not in self.checkpoint.headers.config]
        gaps += ["comes in several files"] * (len(self.checkpoint.headers.files) > 1)
        if gaps:
            notes.append(f"This model {listed(gaps)}: ExLlama's repository version loads it, its PyPI package doesn't.")
        return notes

    def fragmentation_risk(self, settings: Settings) -> int:
        return Sizes(self.checkpoint.dimensions, settings, attention.Chunk(settings.context - 1, 1)).repeated_keys

    def _contents(self, start: int, stop: int) -> tuple[int, bool]:
        has_head = stop == len(self.blocks)
        return stop - start - has_head, has_head

    def _cache(self, settings: Settings) -> int:
        return 4 * settings.tokens_cached * self.checkpoint.layers[0].kv_width

    def _buffers(self, settings: Settings) -> list[int]:
        """`temp_state`, `temp_mlp`, `temp_zeros_float` and `temp_dq`, on each card with layers."""
        row = 2 * self._intermediate
        return [settings.chunk * row, 2 * _FUSED_MLP_ROWS * row, _ZEROS_BUFFER, self._temp_dq]


def _large(sizes: Sequence[int]) -> list[int]:
    return [size * (abs(size) > SMALL_LIMIT) for size in sizes]


def _check(checkpoint: ModelSpec) -> tuple[Module, Module]:
    dimensions, norm, head = checkpoint.dimensions, checkpoint.norm, checkpoint.head
    for layer in checkpoint.layers:
        names = {name for name in layer.modules if not name.endswith("rotary_emb")}
        if checkpoint.layer_prefix != "model.layers" or names != _MATRICES | _NORMS:
            raise Unsupported(f"it reads only layers built like Llama's, and these ({checkpoint.architecture}) differ")
        if any(matrix.format != "gptq" or matrix.packed_bits != 4 for matrix in layer.matrices):
            raise Unsupported("it reads GPTQ only with every matrix at 4 bits")
        if layer.kv_width != dimensions.kv_heads * (dimensions.hidden // dimensions.heads):
            raise Unsupported("it needs heads of hidden_size / num_attention_heads, in every layer")
    if norm is None or head is None or head.format != "unquantized":
        raise Unsupported("it needs a final norm and an unquantized lm_head of the model's own")
    if checkpoint.others:
        raise Unsupported(f"it stops at tensors that it doesn't know, such as {checkpoint.others[0].name}")
    return norm, head


def _loaded(modules: Sequence[Module]) -> list[tuple[str, int]]:
    """Each tensor's kind and elements, in the order of their names."""
    named = ((f"{module.name}.{part}", part, t.elements) for module in modules for part, t in module.parts.items())
    loaded = [(part, elements) for name, part, elements in sorted(named) if not _SKIPPED.search(name)]
    if unknown := {part for part, _ in loaded} - set(_COUNTED_WIDTHS):
        raise Unsupported(f"it stops at the {listed(sorted(unknown))} of {modules[0].name}")
    return loaded


def _counted(modules: Sequence[Module]) -> int:
    return sum(elements * _COUNTED_WIDTHS[part] for part, elements in _loaded(modules))


def _tensors(modules: Sequence[Module]) -> Tensors:
    """Floats become FP16 on the host. `g_idx` is dropped after loading, but its place is seldom regained."""
    tensors = Tensors()
    for part, elements in _loaded(modules):
        tensors.keep(elements * (_COUNTED_WIDTHS[part] or 4))
        tensors.nbytes -= 4 * elements * (part == "g_idx")
    return tensors


@lru_cache(maxsize=256)
def _workload(
    dimensions: Dimensions, intermediate: int, settings: Settings, capability: Capability, layers: bool, head: bool
) -> attention.Workload:
    restless = bool(dimensions.head_dim % 8) and settings.attention == "sdpa"  # in FP32, with many large temporaries
    most = attention.MOST_RESTLESS_CHUNKS if restless else attention.MOST_CHUNKS
    prompt = attention.full_prompt(settings.context, settings.chunk, shrinking=True, most=most)
    chunks = prompt.chunks
    if settings.attention == "unfused" and not dimensions.head_dim % 8 and settings.context > _ANSWER_TOKENS + 1:
        # A first prompt begins without a mask, which torch 2.0 can fuse. One that reuses cached tokens has a mask.
        length = min(attention.longest_chunk(1, settings.chunk), settings.context - _ANSWER_TOKENS - 1)
        chunks = [attention.Chunk(1, length), *chunks]
    trace = forward_trace(dimensions, intermediate, settings, capability, layers, head, chunks)
    return attention.Workload(trace, abridged=prompt.abridged and layers, restless=restless)


def forward_trace(
    dimensions: Dimensions,
    intermediate: int,
    settings: Settings,
    capability: Capability,
    layers: bool,
    head: bool,
    chunks: Sequence[attention.Chunk],
) -> Trace:
    """`_forward`, for each chunk."""
    trace = Trace()
    workspace = attention.blas_workspace(capability)
    for chunk in chunks if layers else chunks[-1:]:
        sizes = Sizes(dimensions, settings, chunk)
        masked = chunk.past > 0 or settings.batch > 1
        mask = attention.build_mask(trace, sizes)
        hidden = trace.allocate(sizes.hidden)
        for _ in range(_LAYERS_FOLLOWED * layers):
            norm, queries = trace.allocate(sizes.hidden), trace.allocate(sizes.queries)
            trace.allocate(workspace)
            workspace = 0
            trace.free(trace.allocate(sizes.new_keys), trace.allocate(sizes.new_keys))
            keys, values = trace.allocate(sizes.repeated_keys), trace.allocate(sizes.repeated_keys)
            if chunk.length < _SDPA_ROWS:
                output = trace.replace(trace.replace(trace.allocate(sizes.scores), sizes.scores), sizes.queries)
            elif settings.attention == "unfused" and (masked or dimensions.head_dim % 8):
                output = attention.unfused_sdpa(trace, sizes)
            else:
                output = attention.sdpa(trace, sizes, capability, masked=masked)
            projected = trace.replace(output, sizes.hidden)
            trace.free(queries, keys, values, norm)
            residual = trace.replace(projected, sizes.hidden)

            wide = 2 * sizes.rows * intermediate  # `ExLlamaMLP.forward`
            norm = trace.allocate(sizes.hidden)
            activated = trace.replace(trace.allocate(wide), wide)
            trace.free(trace.allocate(wide))
            down = trace.replace(activated, sizes.hidden)
            trace.free(norm)
            output = trace.replace(down, sizes.hidden)
            trace.free(residual, hidden)
            hidden = output
        trace.free(hidden, mask)
    if head:  # one row of logits for each sequence, in FP16 and again in FP32
        trace.allocate(workspace)
        logits = 2 * settings.batch * dimensions.vocabulary
        trace.replace(trace.allocate(logits), 2 * logits)
    return trace
