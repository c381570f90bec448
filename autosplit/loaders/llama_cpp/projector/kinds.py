"""The projector types that are covered. Each graph mirrors the `build` of its file in tools/mtmd/models/."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from autosplit.loaders.llama_cpp.graph.allocator import Span
from autosplit.loaders.llama_cpp.projector.graph import COLOURS, Layers, Pass, Product

_PATCHES = "v.patch_embd"
_MROPE_SECTIONS = 4  # positions for each patch
_MUSE_FULL_ATTENTION_EVERY = 4  # muse_glimmer_sparse_factor. The last layer has it too
_PAST_FRAMES = 12  # mtmd_graph_gemma4a::max_past


def _patches(run: Pass, pixels: Span) -> Span:
    """`build_inp`."""
    return run.copy(run.convolution(_PATCHES, run.positions, pixels))


def _patches_of_two_frames(run: Pass, pixels: Span) -> Span:
    """`build_inp_temporal_merge`, and the reordering that brings the patches of a token together."""
    total = run.convolution(_PATCHES, run.positions)
    run.free(run.convolution(_PATCHES, run.positions, pixels))
    return run.copy(total, times=2)


def _add_learned_positions(run: Pass, copies: int) -> None:
    """`resize_position_embeddings`, and then some reordering."""
    if run.has("v.position_embd"):
        run.free(run.copy(run.new(run.state_size), copies))


def _pool(run: Pass, state: Span) -> Span:
    """Averages the patches of each token, between two transpositions."""
    return run.copy(run.new(state[1] // run.merge**2, run.copy(state)))


def _last_masked(layers: int, full_attention_every: int) -> int:
    """The last of these layers that attends within windows."""
    return layers - 2 if full_attention_every and layers % full_attention_every == 0 else layers - 1


def _qwen2vl(run: Pass) -> None:
    pixels, order = run.pixels(), run.new(4 * run.tokens)
    rope, mask = run.indices(_MROPE_SECTIONS), run.mask()
    layers = Layers((rope,), mask, _last_masked(run.encoder.layers, run.encoder.full_attention_every))
    run.new(4 * run.tokens)  # the order in which to put the tokens back
    state = run.new(run.state_size, _patches_of_two_frames(run, pixels), order)
    run.copy(run.project(run.transformer(state, layers), "mm.0", "mm.2"))


def _qwen3vl(run: Pass) -> None:
    pixels, rope = run.pixels(), (run.indices(_MROPE_SECTIONS),)
    state = _patches_of_two_frames(run, pixels)
    _add_learned_positions(run, copies=3)
    state = run.transformer(state, Layers(rope))
    normed = run.new(state[1]) if run.encoder.layers - 1 in run.deepstack else run.copy(state)
    output = run.project(normed, "mm.0", "mm.2")
    stacked = None
    for index, kept in run.deepstack.items():
        features = run.project(run.copy(kept), f"v.deepstack.{index}.fc1", f"v.deepstack.{index}.fc2")
        stacked = run.new(stacked[1] + features[1], stacked, features) if stacked else features
    if stacked:
        run.new(output[1] + stacked[1])


def _glm4v(run: Pass) -> None:
    pixels, rope = run.pixels(), (run.indices(_MROPE_SECTIONS),)
    state = _patches_of_two_frames(run, pixels)
    _add_learned_positions(run, copies=3)
    state = run.copy(run.transformer(state, Layers(rope)))
    merged = run.copy(run.convolution("mm.patch_merger", run.tokens, state))
    run.mlp("mm.", run.copy(run.project(merged, "mm.model.fc")), run.tokens)


def _gemma3(run: Pass) -> None:
    """siglip.cpp. The last matrix is stored transposed, so the graph makes a copy of it."""
    matrix = run.weight("mm.input_projection")
    layers = Layers(early_bytes=matrix.nbytes)
    pooled = _pool(run, run.copy(run.transformer(_patches(run, run.pixels()), layers)))
    run.products.add(Product(matrix.dtype, matrix.shape[0], matrix.shape[-1], run.tokens))
    run.new(4 * run.tokens * matrix.shape[-1], pooled)


def _gemma4v(run: Pass) -> None:
    pixels, rope = run.pixels(), (run.indices(), run.indices())
    state = _patches(run, pixels)
    run.free(run.new(run.state_size // run.batch.images))  # the embeddings of the positions
    run.project(_pool(run, run.transformer(state, Layers(rope, clamped=True))), "mm.input_projection")


def _gemma4uv(run: Pass) -> None:
    """It has no layers, and one patch for each token."""
    token_pixels = 4 * COLOURS * (run.encoder.patch_size * run.merge) ** 2
    run.new(token_pixels)  # a dummy kernel
    pixels = run.new(token_pixels * run.tokens)
    run.new(2 * 4 * run.tokens)  # the x and y of each
    state = run.copy(run.project(run.copy(pixels, times=2), _PATCHES))
    run.free(run.new(state[1]))  # the embeddings of the positions
    run.project(run.copy(state), "mm.input_projection")


def _pixtral(run: Pass) -> None:
    row_ends = run.new(4 * run.batch.rows * run.weight("mm.2").shape[0])  # an [IMG_BREAK] for each row
    pixels, rope = run.pixels(), (run.indices(), run.indices())
    state = run.transformer(_patches(run, pixels), Layers(rope))
    if run.has("mm.patch_merger"):
        state = run.project(run.copy(state, times=2), "mm.patch_merger")
    run.new(run.project(state, "mm.1", "mm.2")[1] + row_ends[1])


def _muse_glimmer(run: Pass) -> None:
    pixels, order = run.pixels(), run.indices()
    rope, mask = (run.indices(), run.indices()), run.mask()
    layers = Layers(rope, mask, _last_masked(run.encoder.layers - 1, _MUSE_FULL_ATTENTION_EVERY))
    later_orders = run.indices(), run.indices()  # to put the patches back, and to merge them
    state = _patches(run, pixels)
    _add_learned_positions(run, copies=1)
    state = run.transformer(run.new(run.state_size, state, order), layers)
    state = run.copy(state)
    for order in later_orders:
        state = run.new(run.state_size, state, order)
    run.project(run.copy(state), "mm.0", "mm.1", "mm.2")


def _llama4(run: Pass) -> None:
    patches = run.positions - 1  # the last position is the class token
    pixels, rope = run.new(4 * COLOURS * run.encoder.patch_size**2 * patches), (run.indices(), run.indices())
    embedded = run.product(_PATCHES, patches, run.copy(pixels))
    normed = run.copy(run.transformer(run.new(run.state_size, embedded), Layers(rope)))
    state = run.copy(run.new(embedded[1], normed))
    run.project(state, "mm.model.mlp.1", "mm.model.mlp.2", "mm.model.fc")


def _gemma4a(run: Pass) -> None:
    """The peak is in the two convolutions. They leave a quarter of the frames, so the layers need far less."""
    encoder, frames, bins = run.encoder, run.positions, run.encoder.mel_bins
    # Each layer's past keys, values and convolution inputs, which come in and go out.
    run.new(2 * 3 * encoder.layers * 4 * _PAST_FRAMES * encoder.width)
    state = run.copy(run.new(4 * frames * bins))
    for name in ("a.conv1d.0", "a.conv1d.1"):
        frame = state[1] // max(1, frames)
        for _ in ("before", "after"):  # a frame of padding
            state = run.new(state[1] + frame, state)
        frames, bins = -(-frames // 2), -(-bins // 2)
        state = run.copy(run.convolution(name, frames * bins, state), times=3)
    run.project(state, "a.input_projection", "a.blk.0.ffn_up", "a.blk.0.ffn_down", "mm.a.input_projection")


def _gemma4ua(run: Pass) -> None:
    frame = run.weight("mm.a.input_projection").shape[-1]
    run.project(run.copy(run.new(4 * frame * run.tokens)), "mm.a.input_projection")


class VisionKind(NamedTuple):
    """The limits are those of `load_hparams` in mtmd-model.cpp."""

    graph: Callable[[Pass], None]
    merge: int  # patches along the side of a token, unless the file says otherwise
    max_tokens: int | None  # of an image. None where every image or tile is scaled to the file's image_size
    reads_max_pixels: bool = False  # the file's image_max_pixels replaces max_tokens
    reads_longest_edge: bool = False  # and so does its preproc_image_size
    class_tokens: int = 0  # positions beside the patches
    batches: bool = False  # support_batch: images of one size are encoded together
    non_causal: bool = False  # mtmd_decode_use_non_causal: an image has to fit in one ubatch
    causal_widths: tuple[int, ...] = ()  # but not for models of these widths


class AudioKind(NamedTuple):
    graph: Callable[[Pass], None]
    frames: int  # the most in one pass
    frames_per_token: int


VISION_KINDS = {
    "qwen2.5vl_merger": VisionKind(_qwen2vl, 2, 4096, reads_max_pixels=True),
    "qwen3vl_merger": VisionKind(_qwen3vl, 2, 4096, reads_max_pixels=True),
    "glm4v": VisionKind(_glm4v, 2, 4096),
    "glm5v": VisionKind(_glm4v, 2, 4096, reads_max_pixels=True),
    "gemma3": VisionKind(_gemma3, 4, None),
    "gemma4v": VisionKind(_gemma4v, 3, 1120, batches=True, non_causal=True, causal_widths=(1536, 2560)),
    "gemma4uv": VisionKind(_gemma4uv, 3, 1120, non_causal=True),
    "pixtral": VisionKind(_pixtral, 1, 1024, reads_longest_edge=True),
    "muse-glimmer": VisionKind(_muse_glimmer, 2, 4096),
    "llama4": VisionKind(_llama4, 2, None, class_tokens=1),
}
AUDIO_KINDS = {
    # mtmd_audio_preprocessor_gemma4a cuts sound into pieces of 30 seconds.
    "gemma4a": AudioKind(_gemma4a, 3000, 4),
    # Sound is not cut, so there is no largest input. This is warmup_audio_size, which is two minutes.
    "gemma4ua": AudioKind(_gemma4ua, 3000, 1),
}
