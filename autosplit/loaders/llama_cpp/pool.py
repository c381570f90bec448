"""The pool of CUDA temporaries, which grows during the first prompt and is in none of llama.cpp's printed figures."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from autosplit.common.units import round_up
from autosplit.hardware.machine import Capability
from autosplit.loaders.attention import multiprocessors
from autosplit.loaders.llama_cpp.graph import Graph
from autosplit.profiler.sources.gguf import TYPES

ROW_PADDING = 512  # values
_TILE = 4 * 128 * 128  # each multiprocessor's partial sums in MMQ
_BLOCKS, _COLUMNS = 4, 64  # the most that flash attention runs at once on a multiprocessor, and their queries


class Matrix(NamedTuple):
    kind: str
    inputs: int
    outputs: int  # of one expert
    active: int  # experts per token; none in a dense one
    precise: bool  # the graph asks for FP32


def pool_bytes(graph: Graph, matrices: Iterable[Matrix], attention: int, capability: Capability) -> int:
    """`attention` is what that step takes beyond its partial sums."""
    count = multiprocessors(capability)
    attention += count * _BLOCKS * _COLUMNS * 4 * (graph.head_dim + 4) * graph.flash  # launch_fattn
    if capability < (7, 5):  # the tile kernel keeps whole partial results
        attention += 4 * graph.size(graph.heads * graph.head_dim)
    products = (count * _TILE + _product(graph.tokens, matrix, capability) for matrix in matrices)
    return max([attention + count * _TILE * (not graph.flash), *products])


def _product(tokens: int, matrix: Matrix, capability: Capability) -> int:
    kind, inputs, outputs, active, precise = matrix
    rows, quantized = tokens * max(1, active), TYPES[kind].block > 1
    if quantized and kind != "IQ1_M" and capability not in ((6, 0), (7, 0)):  # ggml_cuda_should_use_mmq
        return TYPES["Q8_1"].nbytes(rows * round_up(inputs, ROW_PADDING)) + 8 * rows
    item = 4 if (precise or capability == (6, 1)) and kind != "BF16" else 2  # ggml_cuda_op_mul_mat_cublas
    unpacked = item * inputs * outputs * (quantized or TYPES[kind].size < item)
    sorted_by_expert = 4 * rows * (inputs + outputs + 2) * bool(active)
    return unpacked + item * tokens * (inputs + outputs) * (kind != "F32") + sorted_by_expert
