"""What a projector needs on its card, at the largest input that llama-server accepts.

llama.cpp reserves a compute buffer for a smaller image, and replaces it when a larger one comes.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from autosplit.common.errors import AutosplitError, Unsupported
from autosplit.common.text import listed
from autosplit.common.units import round_up
from autosplit.hardware.generations import TURING
from autosplit.hardware.machine import Capability
from autosplit.loaders.contract.cost import Cost
from autosplit.loaders.llama_cpp.pool import FLASH_HEAD_DIMS, cublas_workspace
from autosplit.loaders.llama_cpp.projector.graph import Batch, Pass
from autosplit.loaders.llama_cpp.projector.kinds import AUDIO_KINDS, VISION_KINDS, VisionKind
from autosplit.loaders.llama_cpp.projector.pool import pool_bytes
from autosplit.loaders.llama_cpp.weights import padded_bytes
from autosplit.memory.allocator import GRANULE
from autosplit.profiler.model.projector import Encoder, ProjectorSpec
from autosplit.profiler.sources.gguf import TYPES
from autosplit.profiler.sources.safetensors import Tensor

BATCH_MAX_TOKENS = 1024  # the default of --mtmd-batch-max-tokens
# The thread blocks of flash attention that fit on a multiprocessor, each with partial results in the pool. Its kernels
# are compiled for two. The margin is for a third, which fits if the compiler gets by with a few registers less.
_USUAL_FLASH_BLOCKS, _MOST_FLASH_BLOCKS = 2, 3


def projector_cost(
    spec: ProjectorSpec,
    capability: Capability,
    *,
    flash: bool,
    ubatch: int,
    image_max_tokens: int | None = None,
    batch_max_tokens: int = BATCH_MAX_TOKENS,
) -> Cost:
    """Nothing is temporary, because llama.cpp never gives memory back.

    The encoders share one compute buffer and one pool (`mtmd_backends`), and each has a buffer for its weights.
    """
    _check_kinds(spec)
    passes: list[Pass] = []
    if vision := spec.vision:
        kind = VISION_KINDS[vision.kind]
        largest = _largest_image(vision, kind, ubatch, image_max_tokens)
        for batch in _batches(largest, kind, batch_max_tokens):
            passes += _vision_passes(vision, batch, capability, flash=flash)
    if audio := spec.audio:
        graph, frames, frames_per_token = AUDIO_KINDS[audio.kind]
        passes.append(Pass(audio, Batch(frames // frames_per_token, frames), 1, flash=False, fused_mlp=False))
        graph(passes[-1])

    def pool(flash_blocks: int) -> int:
        return round_up(max(pool_bytes(run, capability, flash_blocks) for run in passes), GRANULE)

    compute = round_up(max(run.peak for run in passes), GRANULE)
    usual_pool = pool(_USUAL_FLASH_BLOCKS)
    return Cost(
        weights=_weights(spec),
        persistent=compute + usual_pool + cublas_workspace(capability),
        margin=pool(_MOST_FLASH_BLOCKS) - usual_pool,
    )


def largest_image(spec: ProjectorSpec, *, ubatch: int, image_max_tokens: int | None = None) -> str:
    """Words for a report, such as "4,096 tokens (2048 x 2048 pixels)"."""
    _check_kinds(spec)
    if not (vision := spec.vision):
        return "none"
    kind = VISION_KINDS[vision.kind]
    tokens = _largest_image(vision, kind, ubatch, image_max_tokens).tokens
    side = math.isqrt(tokens) * _merge(vision) * vision.patch_size
    about = "" if math.isqrt(tokens) ** 2 == tokens else "about "
    return f"{tokens:,} tokens ({about}{side} x {side} pixels)"


def _check_kinds(spec: ProjectorSpec) -> None:
    for encoder, known in ((spec.vision, VISION_KINDS), (spec.audio, AUDIO_KINDS)):
        if encoder and encoder.kind not in known:
            raise Unsupported(
                f"{spec.name} is a projector of type {encoder.kind}, which autosplit cannot size. "
                f"It knows {listed([*VISION_KINDS, *AUDIO_KINDS], most=30)}."
            )
    if spec.vision and not (spec.vision.patch_size and spec.vision.width):
        raise AutosplitError(f"{spec.name} has a damaged header: it lacks its sizes. Download it again.")


def _weights(spec: ProjectorSpec) -> int:
    """`load_tensors` gives the audio encoder a copy of the images' patch embedding, which it never uses."""
    vision = spec.vision.tensors if spec.vision else {}
    total = _weights_buffer(vision.values())
    if spec.audio:
        copies = [tensor for name, tensor in vision.items() if name.startswith("v.patch_embd.")]
        total += _weights_buffer([*spec.audio.tensors.values(), *copies])
    return total


def _weights_buffer(tensors: Iterable[Tensor]) -> int:
    return round_up(sum(map(padded_bytes, tensors)), GRANULE)


def _merge(vision: Encoder) -> int:
    return vision.merge or VISION_KINDS[vision.kind].merge


def _largest_image(vision: Encoder, kind: VisionKind, ubatch: int, image_max_tokens: int | None) -> Batch:
    """`set_limit_image_tokens`, and the cap that the server's `load_model` puts on it."""
    merge = _merge(vision)
    token_side = merge * vision.patch_size
    if kind.max_tokens is None:
        tokens = (vision.image_size // token_side) ** 2
    elif image_max_tokens:
        tokens = image_max_tokens
    elif kind.reads_max_pixels and vision.max_pixels:
        tokens = vision.max_pixels // token_side**2
    else:
        tokens = kind.max_tokens
    rows = tokens
    if kind.reads_longest_edge and vision.longest_edge:
        rows = -(-vision.longest_edge // token_side)
        tokens = min(rows**2, image_max_tokens or rows**2)
    if kind.non_causal and vision.output_width not in kind.causal_widths:
        tokens = min(tokens, ubatch)
    tokens = max(1, tokens)
    return Batch(tokens, tokens * merge**2 + kind.class_tokens, rows=rows)


def _batches(largest: Batch, kind: VisionKind, batch_max_tokens: int) -> Iterator[Batch]:
    """`mtmd_batch_add_chunk`: as many of the largest images as fit in a batch, or one more of a smaller size."""
    if not kind.batches:
        yield largest
        return
    images = batch_max_tokens // largest.tokens
    yield largest._replace(images=max(1, images))
    if images and batch_max_tokens % largest.tokens:
        tokens = -(-batch_max_tokens // (images + 1))
        yield Batch(tokens, tokens * (largest.positions // largest.tokens), images + 1)


def _vision_passes(vision: Encoder, batch: Batch, capability: Capability, *, flash: bool) -> Iterator[Pass]:
    """Whether a quantized MLP is fused depends on details (`ggml_cuda_mul_mat_q_fusion_matches`), so both are tried."""
    gate = vision.tensors.get("v.blk.0.ffn_gate.weight")
    may_fuse = gate is not None and TYPES[gate.dtype].block > 1 and capability >= TURING
    for fused_mlp in (False, True) if may_fuse else (False,):
        run = Pass(
            vision, batch, _merge(vision), flash=flash and vision.head_dim in FLASH_HEAD_DIMS, fused_mlp=fused_mlp
        )
        VISION_KINDS[vision.kind].graph(run)
        yield run
