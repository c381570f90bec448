"""Attention in a transformers model: its masks, its rotary tables, its cache and its kernels."""

from __future__ import annotations

from collections.abc import Sequence

from autosplit.common.units import KIB, round_up
from autosplit.loaders.hf.model import HfLayer
from autosplit.loaders.hf.operations import Operations
from autosplit.loaders.hf.releases import Rotary
from autosplit.loaders.hf.sdpa import SdpaKernel
from autosplit.memory import kernels
from autosplit.memory.trace import NO_TENSOR

SMALLEST_TRACED = 128 * KIB  # smaller temporaries fit into the small segment that the load leaves
_COMPUTES_ROTARY = ("llama", "gemma")  # in a layer of its own. Other model types look it up in a stored table


class LayerStates:
    """The handles of the tensors that each layer keeps from one pass to the next, by the layer's index."""

    def __init__(self) -> None:
        self.caches: dict[int, list[int]] = {}  # keys and values, or a recurrent layer's states
        self.rotary_tables: dict[int, list[int]] = {}


class AttentionOperations:
    def __init__(self, operations: Operations, states: LayerStates) -> None:
        self._ops, self._states = operations, states
        self._model, self._trace, self._kernel = operations.model, operations.trace, operations.runtime.attention
        self._pairs = operations.rows * operations.keys  # of a query and a key

    def forward(self, index: int, layer: HfLayer, normed: int, *, on_first_card: bool) -> tuple[int, int]:
        """The whole block, for a prompt. Returns its output, and the attention weights if it keeps any."""
        ops, trace, projections = self._ops, self._trace, layer.attention.projections
        widths = {"q": layer.query_width, "k": layer.attention.kv_width, "v": layer.attention.kv_width}
        held, projected = [normed], {}
        if fused := projections.find("qkv"):
            held.append(ops.linear(fused))
        for role, width in widths.items():
            if not fused:
                projected[role] = ops.linear(projections.require(role))
            else:  # the values stay a view of the fused output
                projected[role] = NO_TENSOR if role == "v" else trace.allocate(ops.size(width))
            if layer.attention.head_norms and role != "v":
                projected[role] = ops.reassign(
                    projected[role], ops.norm(width, width // self._model.dimensions.head_dim)
                )
        queries, keys, values = projected.values()
        if self._model.rotary:
            self._extend_stored_tables(index)
            tables = [] if self._model.rotary is Rotary.SHARED else self._rotary_tables()
            rotated = self._rotate(ops.size(widths["q"])), self._rotate(ops.size(widths["k"]))
            trace.free(queries, keys)
            queries, keys = rotated
            if self._model.model_type in _COMPUTES_ROTARY:
                held += tables
            else:
                trace.free(*tables)
        self.extend_cache(index, layer, [keys, values])
        output, weights = self._attend(layer, queries, held)
        if self._model.cache_on_first_card and not on_first_card:  # it leaves with the layer's output
            held += self._states.caches.pop(index)
        result = ops.linear(projections.require("o"))
        trace.free(output, *held)
        return result, weights

    def step(self, index: int, layer: HfLayer) -> None:
        """Traces one generated token. Only tensors that grow with the context are large enough to matter."""
        held: list[int] = []
        self._extend_stored_tables(index)
        self.extend_cache(index, layer, [])
        self._trace.free(*self._attend(layer, NO_TENSOR, held), *held)

    def shared_inputs(self, layers: Sequence[HfLayer]) -> list[int]:
        """The masks and rotary tables that the first card makes for all `layers`."""
        masks = self._masks(layers)
        return masks + self._rotary_tables() if self._model.rotary is Rotary.SHARED else masks

    def shared_input_sizes(self, layer: HfLayer) -> list[int]:
        """The sizes of the shared inputs that this layer reads."""
        sizes = [self._mask_bytes(layer)]
        if self._model.rotary is Rotary.SHARED:
            sizes += [self._ops.size(self._model.dimensions.head_dim)] * 2
        return sizes

    def extend_cache(self, index: int, layer: HfLayer, new: Sequence[int]) -> None:
        """Concatenates, which frees the `new` keys and values. A sliding layer keeps the whole prompt at first."""
        trace, release, caches = self._trace, self._model.release, self._states.caches
        size, old = max(SMALLEST_TRACED, self.cached_keys_bytes(layer)), caches.get(index)
        if not old and not release.has_cache_layers and NO_TENSOR not in new:  # the projections become the cache
            caches[index] = list(new)
            return
        if old and release.has_cache_layers and not self._model.window_of(layer):
            caches[index] = [trace.replace(each, size) for each in old]
        else:
            caches[index] = [trace.allocate(size), trace.allocate(size)]
            if old and not release.holds_previous_cache:
                trace.free(*old)
        trace.free(*new)

    def cached_keys_bytes(self, layer: HfLayer) -> int:
        """After this pass. The values take as much."""
        return self._model.item * self._ops.runtime.batch * self._visible_keys(layer) * layer.kv_width

    def _visible_keys(self, layer: HfLayer) -> int:
        window, is_trimmed = self._model.window_of(layer), self._model.release.trims_sliding_cache
        return min(window, self._ops.keys) if window and is_trimmed and not self._ops.is_prompt else self._ops.keys

    def _outgrows_window(self, layer: HfLayer, tokens: int) -> bool:
        return 0 < self._model.window_of(layer) <= tokens

    def _square_side(self) -> int:
        """Past the model's limit, the square mask doubles."""
        limit = self._model.dimensions.max_context or self._ops.keys
        return limit if self._ops.keys <= limit else 2 * limit

    def _mask_bytes(self, layer: HfLayer) -> int:
        model, batch = self._model, self._ops.runtime.batch
        if self._kernel == "flash":
            return 0
        if model.has_square_mask:
            return model.item * batch * self._square_side() ** 2
        if self._kernel == "unfused":
            return model.item * self._pairs
        # SDPA is causal by itself. It needs a mask only for a window, or for prompts of different lengths.
        if batch == 1 and not model.masks_every_layer and not self._outgrows_window(layer, self._ops.tokens):
            return 0
        return self._pairs if model.release.boolean_masks else 2 * self._pairs

    def _masks(self, layers: Sequence[HfLayer]) -> list[int]:
        """One for the full layers and one for the sliding ones (masking_utils.py)."""
        trace, pairs, masks = self._trace, self._pairs, []
        if self._model.has_square_mask and self._kernel != "flash":
            square = self._mask_bytes(layers[0])
            masks.append(trace.allocate(square))
            in_use = square // self._square_side() * self._ops.keys // 2  # booleans, for the columns that have keys
            padding = trace.replace(trace.allocate(in_use), in_use)
            trace.free(trace.allocate(2 * in_use), padding)
            return masks
        if self._kernel == "unfused":  # it gets a sliding layer's mask even for a prompt within the window
            kinds = {bool(self._model.window_of(layer)): layer for layer in layers}
        else:
            kinds = {self._outgrows_window(layer, self._ops.keys): layer for layer in layers}
        for windowed, layer in sorted(kinds.items()):
            if size := self._mask_bytes(layer):
                mask = trace.allocate(pairs)
                if windowed or self._ops.runtime.batch > 1:  # the causal mask is combined with a second one
                    mask = trace.replace(mask, pairs)
                    second = trace.allocate(pairs)
                    mask = trace.replace(mask, pairs)
                    trace.free(second)
                masks.append(mask if size == pairs else trace.replace(mask, size))
        return masks

    def _rotary_tables(self, head_dim: int = 0) -> list[int]:
        """Returns the cosines and the sines, which are worked out in FP32."""
        trace, table, temporaries = self._trace, self._ops.size(head_dim or self._model.dimensions.head_dim), []
        if self._model.rotary is Rotary.SHARED:
            temporaries = [trace.allocate(table), trace.allocate(2 * table)]
            temporaries += [trace.replace(trace.allocate(2 * table), 2 * table) for _ in ("cos", "sin")]  # and scaled
        elif self._model.model_type in _COMPUTES_ROTARY:
            temporaries = [trace.allocate(size) for size in (table, 2 * table, 2 * table, 2 * table)]
        tables = [trace.allocate(table), trace.allocate(table)]
        trace.free(*temporaries)
        return tables

    def _extend_stored_tables(self, index: int) -> None:
        """_set_cos_sin_cache: past the model's limit, a layer that looks its tables up remakes them in each pass."""
        model, trace, keys = self._model, self._trace, self._ops.keys
        looks_up = model.rotary is Rotary.STORED and model.model_type not in _COMPUTES_ROTARY
        if not looks_up or keys <= (model.dimensions.max_context or 0):
            return
        table = model.item * keys * model.dimensions.head_dim
        temporaries, tables = [trace.allocate(table), trace.allocate(2 * table)], []
        for old in self._states.rotary_tables.get(index, (NO_TENSOR, NO_TENSOR)):
            tables.append(self._ops.reassign(old, trace.replace(trace.allocate(2 * table), table)))
        self._states.rotary_tables[index] = tables
        trace.free(*temporaries)

    def _rotate(self, size: int) -> int:
        """x * cos + rotate_half(x) * sin."""
        trace = self._trace
        first = trace.allocate(size)
        second = trace.replace(trace.replace(trace.allocate(size // 2), size), size)
        total = trace.allocate(size)
        trace.free(first, second)
        return total

    def _stays_grouped(self, layer: HfLayer) -> bool:
        """use_gqa_in_sdpa: whether PyTorch is given keys with fewer heads than the queries."""
        return self._kernel == "sdpa" and self._model.leaves_keys_grouped(layer) and not self._mask_bytes(layer)

    def _repeats_keys(self, layer: HfLayer) -> bool:
        """Whether repeat_kv copies the keys and the values for every query head."""
        release = self._model.release
        if layer.kv_width == layer.query_width or self._stays_grouped(layer):
            return False
        if self._kernel != "sdpa" or release.copies_for_masked_sdpa:
            return True
        is_view = layer.kv_width == layer.head_dim  # of the only key head
        return not is_view and not (release.packs_decoding_queries and self._ops.tokens == 1)

    def _sdpa_kernel(self, layer: HfLayer) -> SdpaKernel:
        masked, grouped = bool(self._mask_bytes(layer)), self._stays_grouped(layer)
        return self._ops.runtime.fused.select(layer.head_dim, masked=masked, grouped=grouped)

    def _attend(self, layer: HfLayer, queries: int, held: list[int]) -> tuple[int, int]:
        """Returns the output and any weights. Adds the tensors that live until the output is projected to `held`."""
        ops, trace, model = self._ops, self._trace, self._model
        output, log_sums = ops.size(layer.query_width), 4 * ops.rows * model.dimensions.heads
        held.append(queries)
        if self._kernel == "flash":
            return kernels.flash_attention(trace, output, log_sums), NO_TENSOR

        all_keys = model.item * ops.runtime.batch * self._visible_keys(layer) * layer.query_width
        repeated = [trace.allocate(all_keys), trace.allocate(all_keys)] if self._repeats_keys(layer) else []
        weights = NO_TENSOR
        if self._kernel == "unfused":
            result, weights = self._eager(output)
        else:
            if not model.release.has_attention_interface:
                held += repeated
                repeated = []
            if self._mask_bytes(layer) and model.release.copies_for_masked_sdpa:
                self._copy_for_masked_sdpa(layer, all_keys, held, queries)
            result = self._sdpa(layer, all_keys, log_sums)
        trace.free(*repeated)
        return result, weights

    def _copy_for_masked_sdpa(self, layer: HfLayer, all_keys: int, held: list[int], queries: int) -> None:
        """A slice of the mask, and contiguous inputs. Repeated keys are that already."""
        ops, trace = self._ops, self._trace
        held.append(trace.allocate(self._model.item * self._pairs))
        if ops.tokens > 1:
            held.remove(queries)
            held.append(trace.replace(queries, ops.size(layer.query_width)))
            if layer.kv_width == layer.query_width:
                held += [trace.allocate(all_keys), trace.allocate(all_keys)]

    def _sdpa(self, layer: HfLayer, all_keys: int, log_sums: int) -> int:
        ops, trace, model, kernel = self._ops, self._trace, self._model, self._sdpa_kernel(layer)
        output, is_masked = ops.size(layer.query_width), bool(self._mask_bytes(layer))
        converted = model.item * self._pairs if is_masked and model.release.boolean_masks else 0
        if kernel is SdpaKernel.FLASH:
            if layer.head_dim % kernels.ALIGNMENT == 0:
                return kernels.flash_attention(trace, output, log_sums)
            padded_dim = round_up(layer.head_dim, kernels.ALIGNMENT)
            queries, keys = (size // layer.head_dim * padded_dim for size in (output, all_keys))
            padded = kernels.flash_attention(trace, queries, log_sums, padded_inputs=(queries, keys, keys))
            return trace.replace(padded, output)
        if kernel is SdpaKernel.EFFICIENT:
            needs_aligning = is_masked and ops.keys % kernels.ALIGNMENT != 0
            aligned = ops.size(round_up(ops.keys, kernels.ALIGNMENT)) if needs_aligning else 0
            accumulator = kernels.output_accumulator(layer.head_dim, output) if model.item == 2 else 0
            return kernels.memory_efficient_attention(
                trace, output, converted_mask=converted, aligned_mask=aligned, accumulator=accumulator
            )
        mask, scores = trace.allocate(converted), 2 * self._pairs * model.dimensions.heads
        grouped_keys = all_keys * layer.kv_width // layer.query_width if self._stays_grouped(layer) else 0
        causal_mask = 0 if is_masked else self._pairs
        return kernels.float_math_attention(
            trace, output, all_keys, scores, grouped_keys=grouped_keys, mask_elements=causal_mask, given_mask=mask
        )

    def _eager(self, output: int) -> tuple[int, int]:
        """eager_attention_forward, whose softmax is in FP32."""
        trace, model = self._trace, self._model
        elements = self._pairs * model.dimensions.heads
        scores = trace.allocate(model.item * elements)
        trace.matmul()
        for _ in range(5 if model.spec.declared.softcap else 2):  # the scale and the mask, and three steps for a cap
            scores = trace.replace(scores, model.item * elements)
        upcast = NO_TENSOR if self._ops.runtime.is_fp16 else trace.allocate(4 * elements)  # softmax reads FP16 directly
        weights = trace.replace(trace.replace(upcast, 4 * elements), model.item * elements)
        trace.free(scores)
        return trace.replace(trace.allocate(output), output), weights
