"""A card's working memory in today's llama.cpp, from a replay of its graphs."""

from __future__ import annotations

from dataclasses import replace

from autosplit.loaders.contract.layout import Device, Shard
from autosplit.loaders.llama_cpp.cache_types import ggml_types
from autosplit.loaders.llama_cpp.caches import key_width
from autosplit.loaders.llama_cpp.cost import ROUNDING_SWING, SHIFT_COPIES, GgufCosts, Working, with_attention
from autosplit.loaders.llama_cpp.graph.card import CardGraph
from autosplit.loaders.llama_cpp.graph.model import ModelGraphs
from autosplit.loaders.llama_cpp.graph.recording import Ubatch
from autosplit.loaders.llama_cpp.model import GgufModel
from autosplit.loaders.llama_cpp.pool import cublas_workspace
from autosplit.loaders.llama_cpp.settings import LlamaCppSettings

_SAMPLER_ARRAYS = 6  # as long as the vocabulary: MTP's top-k sorts the logits and their indices, with CUB's scratch


class CalculatedCosts(GgufCosts):
    def __init__(self, model: GgufModel, graphs: ModelGraphs, settings: LlamaCppSettings, *, flash: bool) -> None:
        keeps_snapshots = settings.mtp and graphs.family.takes_back_states
        super().__init__(model, settings, flash=flash, snapshots=1 + settings.draft_tokens if keeps_snapshots else 1)
        self._graphs = graphs

    def at_context(self, context: int) -> CalculatedCosts:
        return CalculatedCosts(self.model, self._graphs, replace(self.settings, context=context), flash=self.flash)

    def working(self, card: Device, shards: tuple[Shard, ...]) -> Working:
        run = with_attention(shards)
        graph = self.graph(card, run)
        compute, margin, others = self._embedding_bytes(card), 0, []
        if not graph.is_empty:
            compute += self._compute_buffer(card, run, graph)
            margin += self.margin(graph)
            others += [graph.pool(self.cells), cublas_workspace(card.capability), self.rotation_bytes(run)]
            if self.settings.build.converts_cache_in_pool:
                others.append(self._converted_cache_bytes(run))
        # GPU 0 has a part in the prediction layers too, if some of their weights are in system RAM.
        if self.settings.mtp and not (mtp := self.graph(card, run, mtp=True)).is_empty:
            margin += self.margin(mtp)
            others += self._beside_mtp_graph(card, mtp, has_layers=run.stop > len(self.model.spec.trunk))
        return Working(compute, margin, others)

    def packs_worse_within_a_prompt(self, card: Device, run: range) -> bool:
        """By more than the margin. It takes weights that are copied in, whose holes are large."""
        graph = self.graph(card, run)
        if not graph.largest_copy:
            return False
        return graph.largest_compute_buffer(self.cells) > graph.compute_buffer(self.cells) + self.margin(graph)

    def packing_swing(self, device: Device, run: range) -> int:
        graph = self.graph(device, run)
        if graph.is_empty and not run and not self.settings.mtp:  # an idle card costs the same at any context
            return 0
        return graph.largest_activation + ROUNDING_SWING

    def graph(self, card: Device, run: range, *, mtp: bool = False, image: bool = False) -> CardGraph:
        settings = self.settings
        drafted = 0 if mtp else settings.draft_tokens
        outputs = min(self.tokens, settings.slots * (1 + drafted))  # server_output_limits
        ubatch = Ubatch(
            tokens=self.tokens,
            outputs=self.tokens if settings.build.reserves_all_logits else outputs,
            sequences=settings.slots,
            streams=settings.batch,
            snapshots=self.snapshots,
            sliding_cells=0 if self.sliding_cells == self.cells else self.sliding_cells,
            cache_types=ggml_types(settings.mtp_cache if mtp else settings.cache),
            flash=self.flash,
            pipelined=self.pipelined,
            is_image=image,
            capability=card.capability,
            on_meta_device=settings.tensor_parallel,
            is_remote=card.ordinal in self.model.remote_cards,
        )
        return self._graphs.of_card(card.ordinal or 0, run, self.weights, ubatch, mtp=mtp)

    def _compute_buffer(self, card: Device, run: range, graph: CardGraph) -> int:
        sizes = [graph.compute_buffer(self.cells), self.shift_buffer(run, SHIFT_COPIES)]
        if graph.largest_copy and self._graphs.replays_whole_prompts:
            sizes.append(graph.largest_compute_buffer(self.cells))
        # Other models have the same graph for images. Embeddings that are made on another card are copied as they are.
        comes_embedded = self.settings.vision or self.weights.embeddings_card is not None
        if self.model.spec.declared.deepstack_layers and comes_embedded:
            sizes.append(self.graph(card, run, image=True).compute_buffer(self.cells))
        return max(sizes)

    def _converted_cache_bytes(self, run: range) -> int:
        """Of one layer's keys and values in FP16, which `launch_fattn` makes of a cache of another type."""
        if not self.flash or self.settings.cache == "fp16":
            return 0
        sizes = [0]
        for layer in self.model.spec.layers[run.start : run.stop]:
            cells = self.sliding_cells if layer.window else self.cells
            sizes.append(2 * 2 * key_width(layer) * cells * self.settings.batch)
        return max(sizes)

    def _embedding_bytes(self, card: Device) -> int:
        """Of the branches of `build_inp_embd`, on a card to which -ot has moved the embeddings."""
        if self.weights.embeddings_card != card.ordinal:
            return 0
        rows, deeper = 4 * self.tokens * self.model.spec.dimensions.hidden, self.model.spec.declared.deepstack_layers
        wide, indices = rows * (1 + deeper), (4 + 4 + 8) * self.tokens
        # The rows of text and of a mixed ubatch, the latter's input and its copy, and the rows again with padding.
        return indices + 2 * rows + 2 * wide + (2 * wide if deeper else 0)

    def margin(self, graph: CardGraph) -> int:
        """Room for one more hole in the compute buffer.

        Where llama.cpp packs it only once, our replay is exact but for the order of the small operations around
        attention, so the hole is one of their tensors. Otherwise it may be the largest activation, because a ubatch of
        another length packs differently. Where our graph is only close to the real one, it may even be that of weights
        that are copied in.
        """
        if self._graphs.is_approximate:
            return max(graph.largest_activation, graph.largest_copy)
        if self._is_packed_once and self.flash:
            return min(graph.largest_activation, 4 * self.tokens * self._graphs.widest_around_attention)
        return graph.largest_activation

    @property
    def _is_packed_once(self) -> bool:
        """It is packed again whenever the graph changes shape, as after each answer if weights are in system RAM."""
        settings, weights = self.settings, self.weights
        is_whole = not (weights.first_on_cards or weights.moved or weights.named_cards)
        has_other_graphs = settings.slots > 1 or settings.draft_tokens or settings.vision or settings.context_shift
        return is_whole and not has_other_graphs

    @property
    def last_states_bytes(self) -> int:
        """`h_nextn_dev_alloc`: the main model's last states for a whole batch, which the prediction layers read."""
        settings = self.settings
        return 4 * self.model.spec.dimensions.hidden * (max(settings.logical_batch, settings.chunk) + settings.slots)

    def _beside_mtp_graph(self, card: Device, graph: CardGraph, *, has_layers: bool) -> list[int]:
        """The prediction layers run in a context of their own, which shares no buffer with the main one."""
        dimensions, settings = self.model.spec.dimensions, self.settings
        logits = 4 * dimensions.vocabulary * settings.slots
        pool = max(graph.pool(self.cells), _SAMPLER_ARRAYS * 4 * dimensions.vocabulary)
        buffers = [graph.compute_buffer(self.cells) + logits, pool, cublas_workspace(card.capability)]
        return [*buffers, self.last_states_bytes] if has_layers else buffers
