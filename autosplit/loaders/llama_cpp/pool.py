"""What operations take from the pool of CUDA temporaries. It grows during the first prompt, and is never printed."""

from __future__ import annotations

from typing import NamedTuple

from autosplit.common.units import MIB, round_up
from autosplit.hardware.generations import AMPERE, TURING, multiprocessors
from autosplit.hardware.machine import Capability
from autosplit.loaders.llama_cpp.weights import ROW_PADDING
from autosplit.profiler.model.layers import StateSpace
from autosplit.profiler.sources.gguf import TYPES

_HOPPER = (9, 0)
_MMQ_TILE = 4 * 128 * 128  # bytes of partial sums that each multiprocessor keeps in a quantized product
WITHOUT_MMQ = ((6, 0), (7, 0))
_TYPES_WITHOUT_MMQ = ("IQ1_M", "F8_E4M3")
WITHOUT_FAST_FP16 = (6, 1)
_MOST_VECTOR_ROWS = 8  # MMVQ_MAX_BATCH_SIZE: up to so many rows are multiplied with no copy of the matrix
_LARGEST_CONVERSION = 512 * MIB  # max_src0_convert_size: a larger FP32 copy of a matrix is made in parts
FLASH_HEAD_DIMS = (40, 64, 72, 80, 96, 112, 128, 256)  # ggml_cuda_get_best_fattn_kernel
_FLASH_QUERIES = 64  # in one thread block
_SCAN_CHUNK = 256  # SSM_SSD_CHUNK_SIZE


class WeightProduct(NamedTuple):
    """A multiplication by one weight matrix."""

    dtype: str
    inputs: int
    outputs: int  # of one expert or head
    rows: int
    heads: int = 1  # each has its own matrix and input
    active_experts: int = 0  # 0 for a dense matrix
    in_fp32: bool = False


def cublas_workspace(capability: Capability) -> int:
    """`ggml_backend_cuda_context::cublas_handle` allocates it beside the pool, at the first use of cuBLAS."""
    return (32 if capability >= _HOPPER else 4) * MIB


def product_bytes(product: WeightProduct, capability: Capability) -> int:
    dtype, inputs, outputs, tokens, heads, active_experts, in_fp32 = product
    rows, is_quantized = tokens * heads * max(1, active_experts), TYPES[dtype].block > 1
    quantized_input = TYPES["Q8_1"].nbytes(rows * round_up(inputs, ROW_PADDING))
    if tokens <= _MOST_VECTOR_ROWS and not active_experts:
        return quantized_input
    # ggml_cuda_should_use_mmq
    if is_quantized and dtype not in _TYPES_WITHOUT_MMQ and (active_experts or capability not in WITHOUT_MMQ):
        return quantized_input + 12 * rows + multiprocessors(capability) * _MMQ_TILE
    # ggml_cuda_mul_mat_cublas
    is_slow_in_16_bits = capability < AMPERE if dtype == "BF16" else capability == WITHOUT_FAST_FP16
    item, total = 4 if in_fp32 or is_slow_in_16_bits or dtype == "F32" else 2, 0
    if is_quantized or TYPES[dtype].size < item:  # the matrix is converted
        matrix = item * inputs * outputs * heads
        total += matrix if is_quantized else min(matrix, _LARGEST_CONVERSION)
    if dtype != "F32":  # and so are the input and the output, unless the card works in FP32
        total += 2 * tokens * heads * (inputs + outputs)
    if active_experts:  # the rows are sorted by expert
        total += 4 * rows * (inputs + outputs + 2)
    return total


def flash_attention_bytes(value_dim: int, output_bytes: int, capability: Capability) -> int:
    """`launch_fattn` keeps each thread block's partial results."""
    blocks = 4 if value_dim <= 128 else 2  # the most on one multiprocessor, which wide heads fill sooner
    partial_results = multiprocessors(capability) * blocks * _FLASH_QUERIES * 4 * (value_dim + 4)
    if capability < TURING:  # the tile kernel keeps whole partial outputs
        return partial_results + 4 * output_bytes
    return partial_results


def state_space_scan_bytes(mixer: StateSpace, tokens: int, sequences: int) -> int:
    """`ssm_scan_ssd_f32_cuda` works through each sequence in chunks, with matrix products in FP16."""
    for_each_head = 2 * _SCAN_CHUNK + (2 + 4) * mixer.state_dim
    for_each_token = 4 * _SCAN_CHUNK * mixer.groups + 2 * mixer.inner_width + mixer.heads * for_each_head
    return 2 * 4 * tokens * mixer.heads + sequences * _SCAN_CHUNK * for_each_token
