"""What ExLlama's forward passes allocate."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from autosplit.hardware.machine import Capability
from autosplit.loaders.contract.settings import Settings
from autosplit.loaders.exllama_shared import attention, prompt
from autosplit.loaders.exllama_shared.attention import ChunkSizes
from autosplit.loaders.exllama_shared.prompt import Chunk, Workload
from autosplit.memory import kernels
from autosplit.memory.trace import Trace
from autosplit.profiler.model.spec import Dimensions

SDPA_ROWS = 8  # `sdp_thd`: shorter chunks use plain matmuls
_ANSWER_TOKENS = 200  # what the web UI of 2023 keeps free after a prompt (its default max_new_tokens)
_LAYERS_TRACED = 4  # after the first layer, the hidden state rotates through three places


class ExLlamaPasses(NamedTuple):
    dimensions: Dimensions
    mlp_width: int
    settings: Settings
    kernel: str  # sdpa, or unfused for torch 2.0
    capability: Capability
    has_flash: bool  # PyTorch may choose its flash kernel
    blas_workspace: int
    has_layers: bool
    has_head: bool

    def workload(self) -> Workload:
        settings = self.settings
        may_fragment = self._has_odd_heads and self.kernel == "sdpa"  # which then works in FP32, on large temporaries
        most = prompt.MOST_FRAGMENTING_CHUNKS if may_fragment else prompt.MOST_CHUNKS
        chunks, abridged = prompt.full_prompt(settings.context, settings.chunk, shrinking=True, most=most)
        if self.kernel == "unfused" and not self._has_odd_heads and settings.context > _ANSWER_TOKENS + 1:
            # A first prompt begins without a mask, which torch 2.0 can fuse. One that reuses cached tokens has a mask.
            length = min(prompt.longest_chunk(1, settings.chunk), settings.context - _ANSWER_TOKENS - 1)
            chunks = [Chunk(1, length), *chunks]
        return Workload(self.trace(chunks), abridged=abridged and self.has_layers, may_fragment=may_fragment)

    def trace(self, chunks: Sequence[Chunk]) -> Trace:
        """`_forward`, for each chunk."""
        trace = Trace(blas_workspace=self.blas_workspace)
        for chunk in chunks if self.has_layers else chunks[-1:]:
            sizes = ChunkSizes(self.dimensions, self.settings, chunk)
            mask = attention.build_mask(trace, sizes)
            hidden = trace.allocate(sizes.hidden)
            for _ in range(_LAYERS_TRACED if self.has_layers else 0):
                residual = trace.replace(self._attention(trace, sizes), sizes.hidden)
                output = trace.replace(self._mlp(trace, sizes), sizes.hidden)
                trace.free(residual, hidden)
                hidden = output
            trace.free(hidden, mask)
        if self.has_head:  # one row of logits for each sequence, in FP16 and again in FP32
            trace.matmul()
            logits = 2 * self.settings.batch * self.dimensions.vocabulary
            trace.replace(trace.allocate(logits), 2 * logits)
        return trace

    @property
    def _has_odd_heads(self) -> bool:
        return self.dimensions.head_dim % kernels.ALIGNMENT != 0

    def _attention(self, trace: Trace, sizes: ChunkSizes) -> int:
        """`ExLlamaAttention.forward`. Returns its output."""
        masked = sizes.chunk.past > 0 or self.settings.batch > 1
        normed, queries = trace.allocate(sizes.hidden), trace.allocate(sizes.queries)
        trace.matmul()
        trace.free(trace.allocate(sizes.new_keys), trace.allocate(sizes.new_keys))  # they are copied into the cache
        keys, values = trace.allocate(sizes.repeated_keys), trace.allocate(sizes.repeated_keys)
        if sizes.chunk.length < SDPA_ROWS:
            output = trace.replace(trace.replace(trace.allocate(sizes.scores), sizes.scores), sizes.queries)
        elif self.kernel == "unfused" and (masked or self._has_odd_heads):
            output = kernels.half_math_attention(trace, sizes.queries, sizes.all_keys, sizes.scores)
        else:
            output = attention.sdpa(trace, sizes, self.capability, masked=masked, has_flash=self.has_flash)
        projected = trace.replace(output, sizes.hidden)
        trace.free(queries, keys, values, normed)
        return projected

    def _mlp(self, trace: Trace, sizes: ChunkSizes) -> int:
        """`ExLlamaMLP.forward`. Returns its output."""
        wide = 2 * sizes.rows * self.mlp_width
        normed = trace.allocate(sizes.hidden)
        activated = trace.replace(trace.allocate(wide), wide)
        trace.free(trace.allocate(wide))  # up_proj, which is multiplied in place
        output = trace.replace(activated, sizes.hidden)
        trace.free(normed)
        return output
