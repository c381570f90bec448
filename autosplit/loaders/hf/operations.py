"""One forward pass of a transformers model on one card: its sizes, its norms, its matmuls and its MLPs."""

from __future__ import annotations

import math
from typing import NamedTuple

from autosplit.hardware.generations import multiprocessors
from autosplit.hardware.machine import Capability
from autosplit.loaders.hf.families import HfFamily
from autosplit.loaders.hf.model import HfModel
from autosplit.loaders.hf.sdpa import FusedKernels
from autosplit.memory.trace import NO_TENSOR, Trace
from autosplit.profiler.model.layers import Dense, Matrix

_EXPERTS_TRACED = 3  # later ones reuse the same places
_FEWER_THREADS = ((8, 6), (8, 9), (12, 0))  # 1536 on a multiprocessor, and not 2048


class Runtime(NamedTuple):
    """How the model is run."""

    attention: str  # sdpa, flash or unfused
    capability: Capability
    blas_workspace: int
    fused: FusedKernels  # among which PyTorch's own SDPA chooses
    batch: int
    is_fp16: bool  # surely. Otherwise it is costed as BF16, whose softmax takes one more copy
    wide_tables_first: bool = False  # Gemma 4 makes its rotary tables in the order of a set, which varies between runs


class Operations:
    """Each method adds an operation's tensors to the trace, and returns its output."""

    def __init__(self, model: HfModel, runtime: Runtime, trace: Trace, *, tokens: int, keys: int) -> None:
        """The pass reads `tokens` new tokens of each sequence, which then has `keys` in all."""
        self.model, self.runtime, self.trace, self.tokens, self.keys = model, runtime, trace, tokens, keys
        self.rows = runtime.batch * tokens
        self.is_prompt = tokens == keys
        self.state = self.size(model.dimensions.hidden)

    def size(self, width: int) -> int:
        """Bytes of a tensor with `width` elements in each row."""
        return self.model.item * self.rows * width

    def reassign(self, old: int, new: int) -> int:
        """`x = f(x)`, where `new` is f's output and is already allocated."""
        self.trace.free(old)
        return new

    def linear(self, matrix: Matrix) -> int:
        matmul = self.model.matmul
        if matrix.quantized:
            output = matmul.multiply(self.trace, matrix, self.rows, multiprocessors(self.runtime.capability))
        else:
            output = self.trace.allocate(self.size(matrix.outputs))
        if not (matrix.quantized and matmul.name == "marlin"):  # the only kernel that never calls cuBLAS
            self.trace.matmul()
        return output

    def norm(self, width: int, heads: int = 0, *, weighted: bool = True) -> int:
        """RMSNorm works on copies in FP32. Its means are large enough to record only if there is one for each head."""
        trace, size, in_fp32, per_head = self.trace, self.size(width), 4 * self.rows * width, 4 * self.rows * heads
        if self.model.has_layer_norm:
            return trace.allocate(size)
        if self.model.family is not HfFamily.USUAL:
            scaled = self.normalized_in_fp32(trace.allocate(in_fp32), in_fp32, per_head)
            return trace.replace(trace.replace(scaled, in_fp32) if weighted else scaled, size)
        upcast, squares = trace.allocate(in_fp32), trace.allocate(in_fp32)
        means = trace.replace(squares, per_head)
        roots = trace.replace(trace.allocate(per_head), per_head)
        scaled = trace.replace(upcast, in_fp32)
        trace.free(roots)
        if self.model.spec.family.gemma_scaling:
            return self.reassign(means, trace.replace(trace.replace(scaled, in_fp32), size))
        output = trace.replace(trace.allocate(size), size)
        trace.free(scaled, means)
        return output

    def normalized_in_fp32(self, tensor: int, size: int, per_head: int) -> int:
        """x * rsqrt(mean(x * x) + epsilon), which takes the place of `tensor`."""
        trace = self.trace
        means = trace.replace(trace.replace(trace.allocate(size), per_head), per_head)
        factors = trace.allocate(per_head)
        if self.model.family is not HfFamily.GEMMA4:  # whose norm holds them in a variable
            means = self.reassign(means, NO_TENSOR)
        normalized = trace.replace(factors, size)
        trace.free(tensor, means)
        return normalized

    def mlp(self, mlp: Dense) -> int:
        trace, wide = self.trace, self.size(mlp.width)
        first = self.linear(mlp.gate or mlp.up)
        if mlp.gate:
            activated = trace.replace(first, wide)
            up = self.linear(mlp.up)
            held = [trace.allocate(wide)]
            trace.free(activated, up)
        elif mlp.up.outputs > mlp.width:  # the gate is a part of it
            held = [first, trace.replace(trace.allocate(wide), wide)]
        else:
            held = [trace.replace(first, wide)]
        output = self.linear(mlp.down)
        trace.free(*held)
        return output

    def experts(self, expert: Dense) -> int:
        routing = self.route()
        output = self.routed_experts(expert, fp32_weights=self.model.model_type == "mixtral")
        self.trace.free(*routing)
        return output

    def router_logits(self) -> int:
        return self.linear(Matrix(self.model.dimensions.hidden, self.model.dimensions.experts))

    def route(self) -> list[int]:
        """Returns the router's logits and its choices."""
        trace, model, dimensions = self.trace, self.model, self.model.dimensions
        choices, scores = self.rows * dimensions.active_experts, 4 * self.rows * dimensions.experts
        logits = self.router_logits()
        softmax_reads_fp16 = self.runtime.is_fp16 and model.model_type in ("qwen3_moe", "qwen3_5_moe")
        upcast = NO_TENSOR if softmax_reads_fp16 else trace.allocate(scores)
        return [logits, trace.replace(trace.replace(upcast, scores), 8 * choices)]  # softmax, then top-k

    def routed_experts(self, expert: Dense, *, fp32_weights: bool = False) -> int:
        """Where the router gives `fp32_weights`, the weighted sum is in FP32 too."""
        if self.model.release.joins_experts and not expert.up.quantized:
            return self._all_experts_at_once(expert, fp32_weights)
        if self.model.loops_over_copies:
            return self._one_expert_at_a_time_on_copies(expert)
        return self._one_expert_at_a_time(expert)

    def _all_experts_at_once(self, expert: Dense, fp32_weights: bool) -> int:
        """grouped_mm_experts_forward, which copies each token for every expert that it chose."""
        trace, active = self.trace, self.model.dimensions.active_experts
        indices, copies, wide = 8 * self.rows * active, self.state * active, self.size(expert.width) * active
        held = [trace.allocate(indices), trace.allocate(indices)]  # the choices, sorted by expert, and their order
        trace.free(trace.allocate(indices), trace.allocate(2 * indices))  # the sort's own
        held.append(trace.replace(trace.allocate(indices), copies))
        gate_and_up = trace.allocate(2 * wide)
        product = trace.replace(trace.allocate(wide), wide)
        trace.free(gate_and_up)
        by_expert, inverse_order = trace.replace(product, copies), trace.allocate(indices)
        trace.free(trace.allocate(indices))
        held.append(self.reassign(by_expert, trace.replace(inverse_order, copies)))
        if fp32_weights:
            output = trace.replace(trace.replace(trace.allocate(2 * copies), 2 * self.state), self.state)
        else:
            output = trace.replace(trace.allocate(copies), self.state)
        trace.free(*held)
        return output

    def _one_expert_at_a_time_on_copies(self, expert: Dense) -> int:
        """linear_loop_experts_forward in GPTQModel's defuser, with the worst routing: each expert gets every token."""
        trace, active, wide = self.trace, self.model.dimensions.active_experts, self.size(expert.width)
        held = [trace.allocate(8 * self.rows * active), trace.allocate(self.state * active)]
        results = trace.allocate(self.state * active)
        tokens = gate = up = product = result = NO_TENSOR  # each lives until the next expert's is made
        for _ in range(min(_EXPERTS_TRACED, active)):
            tokens = trace.replace(tokens, self.state)
            gate = self.reassign(gate, self.linear(expert.gate or expert.up))
            up = self.reassign(up, self.linear(expert.up))
            joined = trace.allocate(2 * wide)
            product = self.reassign(product, trace.replace(trace.allocate(wide), wide))
            trace.free(joined)
            result = self.reassign(result, self.linear(expert.down))
        output = trace.replace(trace.replace(results, self.state * active), self.state)
        trace.free(*held, tokens, gate, up, product, result)
        return output

    def _one_expert_at_a_time(self, expert: Dense) -> int:
        """Traces the worst routing, in which each expert gets every token."""
        trace, dimensions = self.trace, self.model.dimensions
        choices = self.rows * dimensions.active_experts
        output, one_hot = trace.allocate(self.state), trace.allocate(8 * choices * dimensions.experts)
        trace.free(trace.allocate(_partial_column_sums(choices, dimensions.experts, self.runtime.capability)))
        tokens = result = NO_TENSOR  # each lives until the next expert's is made
        for _ in range(min(_EXPERTS_TRACED, dimensions.active_experts)):
            tokens = trace.replace(tokens, self.state)
            result = self.reassign(result, trace.replace(self.mlp(expert), self.state))
        trace.free(one_hot, tokens, result)
        return output


def _partial_column_sums(rows: int, columns: int, capability: Capability) -> int:
    """Where thread blocks leave their parts of a long sum of int64 (setReduceConfig in ATen's Reduce.cuh)."""
    block_threads, columns_per_thread, least_rows_per_thread, most_rows_per_thread = 128, 4, 16, 256
    block_width = min(32, 1 << max(1, columns // columns_per_thread).bit_length() - 1)
    rows_per_thread = math.ceil(rows * block_width / block_threads)
    if rows_per_thread < most_rows_per_thread:  # one block sums whole columns
        return 0
    threads_per_multiprocessor = 1536 if capability in _FEWER_THREADS else 2048
    resident_blocks = multiprocessors(capability) * threads_per_multiprocessor // block_threads
    to_fill_the_card = math.ceil(resident_blocks / math.ceil(columns / columns_per_thread / block_width))
    blocks = min(to_fill_the_card, math.ceil(rows_per_thread / least_rows_per_thread))
    blocks = max(blocks, math.ceil(rows_per_thread / most_rows_per_thread))
    return 8 * columns * blocks * block_width * columns_per_thread
