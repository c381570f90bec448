"""The pool of CUDA temporaries of a projector, which has a backend of its own."""

from __future__ import annotations

from autosplit.common.units import round_up
from autosplit.hardware.generations import AMPERE, multiprocessors
from autosplit.hardware.machine import Capability
from autosplit.loaders.llama_cpp.pool import WITHOUT_FAST_FP16, WITHOUT_MMQ
from autosplit.loaders.llama_cpp.projector.graph import Pass, Product
from autosplit.loaders.llama_cpp.weights import ROW_PADDING
from autosplit.profiler.sources.gguf import TYPES

_TILE_HEAD_DIMS = (40, 72)  # these have no kernel for tensor cores
_VOLTA = (7, 0)
_MMQ_TILE = 128  # rows and columns of the partial sums that each multiprocessor keeps in a quantized product
_MMA_QUERIES, _TILE_QUERIES = 64, 32  # the most in a thread block, with tensor cores and without
_EFFICIENT_WAVES = 20  # with this many, even an empty last wave leaves launch_fattn its 95% efficiency


def pool_bytes(run: Pass, capability: Capability, flash_blocks: int) -> int:
    """The most that one operation takes. `flash_blocks` thread blocks of attention fit on a multiprocessor."""
    sizes = [_product(product, capability) for product in run.products]
    if run.flash and run.encoder.layers:
        sizes.append(_flash_attention(run, capability, flash_blocks))
    else:  # cuBLAS gets three pointers for each head
        sizes.append(3 * 8 * run.encoder.heads * run.batch.images)
    return max(sizes)


def _flash_attention(run: Pass, capability: Capability, blocks: int) -> int:
    """`launch_fattn` keeps partial results, each with two numbers for the softmax."""
    encoder = run.encoder
    result = 4 * (encoder.head_dim + 2)
    wave = multiprocessors(capability) * blocks  # the thread blocks that run at once
    if capability >= _VOLTA and encoder.head_dim not in _TILE_HEAD_DIMS:
        return wave * _MMA_QUERIES * result
    # The tile kernel splits the keys among the blocks, and further for a small image, until the waves are full.
    queries = run.positions * encoder.heads
    return result * max(blocks * queries, _EFFICIENT_WAVES * wave * _TILE_QUERIES)


def _product(product: Product, capability: Capability) -> int:
    dtype, inputs, outputs, rows, input_dtype = product
    quantized = TYPES[dtype].block > 1
    if quantized and capability not in WITHOUT_MMQ:  # ggml_cuda_mul_mat_q quantizes the input
        partial_sums = multiprocessors(capability) * 4 * _MMQ_TILE**2
        return TYPES["Q8_1"].nbytes((rows + _MMQ_TILE) * round_up(inputs, ROW_PADDING)) + partial_sums
    # ggml_cuda_mul_mat_cublas converts whatever does not have the type that it computes in.
    computed = "F16" if quantized else dtype
    if capability == WITHOUT_FAST_FP16 or (dtype == "BF16" and capability < AMPERE):
        computed = "F32"
    values = 0
    if dtype != computed:
        values += inputs * outputs
    if input_dtype != computed:
        values += rows * inputs
    if computed == "F16" and capability != _VOLTA:  # otherwise the output is written in FP32
        values += rows * outputs
    return TYPES[computed].nbytes(values)
