"""The pool of CUDA temporaries. It grows during the first prompt, and llama.cpp never prints its size."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from autosplit.common.units import round_up
from autosplit.hardware.generations import TURING, multiprocessors
from autosplit.hardware.machine import Capability
from autosplit.loaders.llama_cpp.build_7880.graph import Graph, LayerWork
from autosplit.loaders.llama_cpp.weights import ROW_PADDING
from autosplit.profiler.sources.gguf import TYPES

_MMQ_TILE = 4 * 128 * 128  # bytes of partial sums that each multiprocessor keeps in a quantized product
_FLASH_BLOCKS, _FLASH_QUERIES = 4, 64  # the most thread blocks on a multiprocessor, and the queries of each
_WITHOUT_MMQ = ((6, 0), (7, 0))
_WITHOUT_FAST_FP16 = (6, 1)


class WeightProduct(NamedTuple):
    """A multiplication by one weight matrix."""

    dtype: str
    inputs: int
    outputs: int  # of one expert
    active_experts: int  # 0 for a dense matrix
    in_fp32: bool


def pool_bytes(
    graph: Graph, work: Sequence[LayerWork], products: Iterable[WeightProduct], capability: Capability, *, cache: str
) -> int:
    """The most that any one operation takes from the pool."""
    partial_sums = multiprocessors(capability) * _MMQ_TILE
    attention = _flash_attention(graph, work, capability, cache) if graph.flash else partial_sums + _scores(graph, work)
    if capability < TURING:  # the tile kernel keeps whole partial results
        attention += 4 * graph.size(graph.heads * graph.head_dim)
    return max([attention, *(partial_sums + _product(graph.tokens, each, capability) for each in products)])


def _flash_attention(graph: Graph, work: Sequence[LayerWork], capability: Capability, cache: str) -> int:
    """launch_fattn keeps partial results, and turns one layer's quantized keys and values back into FP16."""
    partial_results = multiprocessors(capability) * _FLASH_BLOCKS * _FLASH_QUERIES * 4 * (graph.head_dim + 4)
    if cache == "fp16":
        return partial_results
    return partial_results + max((4 * each.kv_width * graph.cells(each) * graph.streams for each in work), default=0)


def _scores(graph: Graph, work: Sequence[LayerWork]) -> int:
    """Without flash attention, cuBLAS gets an FP16 copy of the scores and writes its output in FP16."""
    widths = (graph.heads * (graph.cells(each) + graph.head_dim) for each in work if each.kv_width)
    return graph.size(max(widths, default=0)) // 2


def _product(tokens: int, product: WeightProduct, capability: Capability) -> int:
    dtype, inputs, outputs, active_experts, in_fp32 = product
    rows, quantized = tokens * max(1, active_experts), TYPES[dtype].block > 1
    if quantized and dtype != "IQ1_M" and capability not in _WITHOUT_MMQ:  # ggml_cuda_should_use_mmq
        return TYPES["Q8_1"].nbytes(rows * round_up(inputs, ROW_PADDING)) + 8 * rows
    # ggml_cuda_op_mul_mat_cublas
    item = 4 if (in_fp32 or capability == _WITHOUT_FAST_FP16) and dtype != "BF16" else 2
    total = 0
    if quantized or TYPES[dtype].size < item:  # the matrix is converted
        total += item * inputs * outputs
    if dtype != "F32":  # and so are the input and the output
        total += item * tokens * (inputs + outputs)
    if active_experts:  # the rows are sorted by expert
        total += 4 * rows * (inputs + outputs + 2)
    return total
