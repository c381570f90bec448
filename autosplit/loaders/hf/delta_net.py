"""Qwen3.5's recurrent mixer, as transformers runs it in plain PyTorch (Qwen3_5GatedDeltaNet in modeling_qwen3_5.py).

With flash-linear-attention installed, a kernel that works in 16 bits takes the place of the delta rule's FP32 tensors.
"""

from __future__ import annotations

from autosplit.common.units import round_up
from autosplit.loaders.hf.attention import SMALLEST_TRACED
from autosplit.loaders.hf.model import DELTA_NET_PROJECTIONS
from autosplit.loaders.hf.operations import Operations
from autosplit.memory.trace import NO_TENSOR
from autosplit.profiler.model.layers import Recurrent

CHUNK = 64  # tokens that the delta rule takes at a time
_CHUNKS_TRACED = 2  # later ones allocate the same, but not in the same places. The plan's margin allows for that


def state_sizes(mixer: Recurrent, item: int, batch: int) -> tuple[int, int]:
    """What a layer keeps between passes: the convolution's last inputs, and the recurrent state in FP32."""
    return item * batch * mixer.conv_width * mixer.conv_kernel, 4 * batch * mixer.state_elements


class DeltaNet:
    def __init__(self, operations: Operations, mixer: Recurrent) -> None:
        self._ops, self._trace, self._mixer = operations, operations.trace, mixer
        self._conv_state, self._state = state_sizes(mixer, operations.model.item, operations.runtime.batch)
        self._key_width = mixer.value_heads * mixer.key_dim  # with a copy of the keys for every value head

    def forward(self, normed: int) -> tuple[int, list[int]]:
        """For a prompt. Frees `normed`. Returns the output, and the states that stay."""
        ops, trace, mixer = self._ops, self._trace, self._mixer
        masked = trace.allocate(ops.state) if ops.runtime.batch > 1 else NO_TENSOR  # apply_mask_to_padding_states
        mixed, *held = (ops.linear(mixer.projections.require(name)) for name in DELTA_NET_PROJECTIONS)
        conv_state = trace.allocate(max(SMALLEST_TRACED, self._conv_state))
        held.append(ops.reassign(mixed, self._convolve()))

        held.append(trace.allocate(ops.size(mixer.value_heads)))  # beta
        decay = NO_TENSOR
        for _ in ("float", "add", "softplus", "multiply"):
            decay = trace.replace(decay, self._in_fp32(mixer.value_heads))
        attended, last_state = self._delta_rule()
        joined = trace.allocate(ops.size(mixer.value_width))
        state = trace.allocate(max(SMALLEST_TRACED, self._state))
        gated = ops.reassign(joined, self._gated_norm())
        output = ops.linear(mixer.projections.require("o"))
        trace.free(*held, gated, decay, attended, last_state, masked, normed)
        return output, [conv_state, state]

    def step(self) -> None:
        """torch_recurrent_gated_delta_rule, for one token."""
        trace = self._trace
        decayed = trace.allocate(self._state)
        trace.free(trace.allocate(self._state))
        updated = self._ops.reassign(decayed, trace.replace(trace.allocate(self._state), self._state))
        trace.free(trace.allocate(self._state), updated)

    def _in_fp32(self, width: int) -> int:
        return 4 * self._ops.rows * width

    def _convolve(self) -> int:
        """causal_conv1d_fn: a contiguous copy, the padded convolution, and its activation."""
        ops, trace, mixer = self._ops, self._trace, self._mixer
        size = ops.size(mixer.conv_width)
        padded = size // ops.tokens * (ops.tokens + mixer.conv_kernel - 1)
        return trace.replace(trace.replace(trace.allocate(size), padded), size)

    def _delta_rule(self) -> tuple[int, int]:
        """torch_chunk_gated_delta_rule. Returns the output and the last state."""
        ops, trace, mixer = self._ops, self._trace, self._mixer
        chunks = round_up(ops.tokens, CHUNK) // CHUNK
        per_width = 4 * ops.runtime.batch * chunks * CHUNK  # from here on, tensors are padded to whole chunks
        key_size, value_size = per_width * self._key_width, per_width * mixer.value_width
        per_head, pair_size = per_width * mixer.value_heads, per_width * mixer.value_heads * CHUNK

        queries, keys, *held = self._inputs_in_fp32(key_size, value_size, per_head)
        held += [trace.allocate(size) for size in (value_size, key_size, per_head)]  # v_beta, k_beta and cum_decay
        held.append(trace.replace(trace.replace(trace.allocate(pair_size), pair_size), pair_size))  # pairwise_decay
        trace.matmul()
        for _ in ("ut_system", "intra_chunk_attn"):
            held.append(trace.replace(trace.allocate(pair_size), pair_size))
        held.append(trace.replace(trace.allocate(per_head), key_size))  # decayed_k_beta
        held += [trace.allocate(value_size), trace.allocate(key_size)]  # the two triangular solves
        state, output = trace.allocate(self._state), trace.allocate(value_size)
        held.append(ops.reassign(queries, trace.replace(trace.allocate(per_head), key_size)))
        held.append(ops.reassign(keys, trace.replace(trace.replace(trace.allocate(per_head), per_head), key_size)))

        state = self._scan(state, chunks, value_size // chunks, held)
        if chunks > 1:  # the chunks are joined by a copy
            output = trace.replace(output, value_size)
        output = trace.replace(output, ops.size(mixer.value_width))
        trace.free(*held)
        return output, state

    def _inputs_in_fp32(self, padded_keys: int, padded_values: int, padded_per_head: int) -> list[int]:
        """Returns the normalized queries and keys, the values, beta and the decay, all padded."""
        ops, trace, mixer = self._ops, self._trace, self._mixer
        size, per_head = self._in_fp32(self._key_width), self._in_fp32(mixer.value_heads)
        repeated = []
        if self._key_width > mixer.key_width:
            repeated = [trace.allocate(ops.size(self._key_width)) for _ in ("queries", "keys")]
        queries, keys = trace.allocate(size), trace.allocate(size)
        values, beta = trace.allocate(self._in_fp32(mixer.value_width)), trace.allocate(per_head)
        trace.free(*repeated)
        queries, keys = (ops.normalized_in_fp32(each, size, per_head) for each in (queries, keys))
        queries = trace.replace(queries, size)
        padded = [trace.allocate(each) for each in (padded_keys, padded_keys, padded_values)]
        trace.free(queries, keys, values)
        padded += [trace.allocate(padded_per_head), trace.allocate(padded_per_head)]
        trace.free(beta)
        return padded

    def _scan(self, state: int, chunks: int, chunk_size: int, held: list[int]) -> int:
        """The loop over the chunks. Returns the last state, and adds what the last turn leaves to `held`."""
        ops, trace = self._ops, self._trace
        new_values = from_state = NO_TENSOR
        for _ in range(min(chunks, _CHUNKS_TRACED)):
            new_values = ops.reassign(new_values, trace.replace(trace.allocate(chunk_size), chunk_size))
            from_state = trace.replace(from_state, chunk_size)
            trace.free(trace.replace(trace.allocate(chunk_size), chunk_size))
            decayed, update, total = (trace.allocate(self._state) for _ in range(3))
            trace.free(decayed, update, state)
            state = total
        held += [new_values, from_state]
        return state

    def _gated_norm(self) -> int:
        """Qwen3_5RMSNormGated.forward."""
        ops, trace, mixer = self._ops, self._trace, self._mixer
        size, in_fp32 = ops.size(mixer.value_width), self._in_fp32(mixer.value_width)
        per_head = self._in_fp32(mixer.value_heads)
        upcast = trace.allocate(in_fp32)
        variance = trace.replace(trace.allocate(in_fp32), per_head)
        scaled = ops.reassign(upcast, trace.replace(trace.replace(trace.allocate(per_head), per_head), in_fp32))
        weighted = ops.reassign(scaled, trace.replace(trace.allocate(size), size))
        gated = ops.reassign(weighted, trace.replace(trace.replace(trace.allocate(in_fp32), in_fp32), in_fp32))
        return ops.reassign(variance, trace.replace(gated, size))
