"""Projector (mmproj) files as llama.cpp's converter writes them, and inputs for them. The weights are a hole."""

import io
import math
import os
import struct
import wave
import zlib
from dataclasses import dataclass, field, replace

import gguf
import numpy


@dataclass(frozen=True)
class Projector:
    kind: str
    width: int
    mlp: int
    layers: int
    heads: int
    patch: int
    merge: int
    parts: str  # what each layer has, beside two norms and an MLP's up and down
    image_size: int = 224
    settings: dict = field(default_factory=dict)  # further keys under clip.vision
    deepstack: tuple = ()  # layers
    audio: str = ""  # the kind of its audio encoder
    quant: str = "F16"


_GEMMA4 = "gate qk_norms post_norms"
PROJECTORS = {
    "qwen3.5": Projector("qwen3vl_merger", 1152, 4304, 27, 16, 16, 2, "fused biases", 768),
    "qwen3-vl": Projector("qwen3vl_merger", 1152, 4304, 27, 16, 16, 2, "fused biases", 768, deepstack=(8, 16, 24)),
    "qwen2.5-vl": Projector("qwen2.5vl_merger", 1280, 3420, 32, 16, 14, 2, "gate biases", 560, {"n_wa_pattern": 8}),
    "gemma-3": Projector("gemma3", 1152, 4304, 27, 16, 14, 4, "biases", 896),
    "gemma-4": Projector("gemma4v", 1152, 4304, 27, 16, 16, 3, _GEMMA4),
    "gemma-4-e4b": Projector("gemma4v", 768, 3072, 16, 12, 16, 3, _GEMMA4, audio="gemma4a"),
    "gemma-4-12b": Projector("gemma4uv", 3840, 0, 0, 0, 16, 3, "", audio="gemma4ua"),
    "pixtral": Projector("pixtral", 1024, 4096, 24, 16, 16, 1, "gate", 1024),
    "mistral-small": Projector("pixtral", 1024, 4096, 24, 16, 14, 2, "gate", 1540, {"preproc_image_size": 1540}),
    "muse-glimmer": Projector("muse-glimmer", 1536, 8960, 50, 16, 14, 2, "biases", 448),
    "glm-4.6v": Projector("glm4v", 1536, 4096, 24, 12, 14, 2, "fused gate", 336),
    "glm-5": Projector(
        *("glm5v", 1024, 4096, 24, 16, 14, 2, "fused gate biases qk_norms", 448),
        settings={"swiglu_clamp": 10.0, "image_min_pixels": 16 * 28**2, "image_max_pixels": 8000 * 28**2},
    ),
    "llama-4": Projector("llama4", 1408, 5632, 34, 16, 14, 2, "biases", 336),
}
_AUDIO_WIDTH, _AUDIO_LAYERS, _AUDIO_HEADS, _MEL_BINS, _RAW_FRAME = 1024, 12, 8, 128, 640


def projector_named(name, **changes):
    """By its name in PROJECTORS, or the first of a kind."""
    found = PROJECTORS.get(name) or next(each for each in PROJECTORS.values() if each.kind == name)
    return replace(found, **changes)


def _weights(shapes, *, biases=False):
    tensors = {f"{name}.weight": shape for name, shape in shapes.items()}
    return tensors | {f"{name}.bias": shape[:1] for name, shape in shapes.items() if biases}


def _layer(projector):
    has, width, mlp = projector.parts.split(), projector.width, projector.mlp
    shapes = {"attn_out": (width, width), "ffn_up": (mlp, width), "ffn_down": (width, mlp)}
    if "fused" in has:
        shapes["attn_qkv"] = (3 * width, width)
    else:
        shapes |= dict.fromkeys(["attn_q", "attn_k", "attn_v"], (width, width))
    if "gate" in has:
        shapes["ffn_gate"] = (mlp, width)
    norms = dict.fromkeys(["ln1", "ln2"], (width,))
    tensors = _weights(shapes, biases="biases" in has) | _weights(norms, biases="gate" not in has)
    if "qk_norms" in has:
        tensors |= _weights(dict.fromkeys(["attn_q_norm", "attn_k_norm"], (width // projector.heads,)))
    if "post_norms" in has:
        tensors |= _weights(dict.fromkeys(["attn_post_norm", "ffn_post_norm"], (width,)))
    return tensors


def _around_the_layers(projector, out):
    width, patch, merge = projector.width, projector.patch, projector.merge
    norm, merged, kernel = (width,), width * merge**2, (width, 3, patch, patch)
    patches, second_frame = {"v.patch_embd": kernel}, {"v.patch_embd.weight.1": kernel}
    positions = {"v.position_embd.weight": ((projector.image_size // patch) ** 2, width)}
    merger = {"mm.0": (merged, merged), "mm.2": (out, merged)}
    both_norms = _weights({"v.pre_ln": norm, "v.post_ln": norm}, biases=True)
    match projector.kind:
        case "qwen3vl_merger":
            shapes = patches | merger | {"v.post_ln": norm}
            for index in projector.deepstack:
                parts = {"norm": (merged,), "fc1": (merged, merged), "fc2": (out, merged)}
                shapes |= {f"v.deepstack.{index}.{name}": shape for name, shape in parts.items()}
            return _weights(shapes, biases=True) | second_frame | positions
        case "qwen2.5vl_merger":
            return _weights(patches | {"v.post_ln": norm}) | _weights(merger, biases=True) | second_frame
        case "gemma3":
            head = _weights({"mm.input_projection": (width, out), "mm.soft_emb_norm": norm})
            return _weights(patches | {"v.post_ln": norm}, biases=True) | positions | head
        case "gemma4v":
            return _weights(patches | {"v.position_embd": (2, 10240, width), "mm.input_projection": (out, width)})
        case "gemma4uv":
            pixels = 3 * (patch * merge) ** 2
            norms = {"v.patch_norm.1": (pixels,), "v.patch_norm.2": norm, "v.patch_norm.3": norm}
            others = _weights({"v.position_embd": (2, 1120, width), "mm.input_projection": (out, width)})
            return _weights(norms | {"v.patch_embd": (width, pixels)}, biases=True) | others
        case "pixtral":
            shapes = patches | {"v.pre_ln": norm, "mm.1": (out, width), "mm.2": (out, out)}
            if merge > 1:
                shapes |= {"mm.input_norm": norm, "mm.patch_merger": (width, merged)}
            return _weights(shapes) | {"v.token_embd.img_break": (out,)}
        case "muse-glimmer":
            head = {"mm.0": (4096, merged), "mm.1": (4096, 4096), "mm.2": (out, 4096)}
            return _weights(patches | head) | both_norms | positions
        case "glm4v" | "glm5v":
            wide = 13696 if projector.kind == "glm4v" else 10240
            head = {"mm.model.fc": (out, out), "mm.up": (wide, out), "mm.gate": (wide, out), "mm.down": (out, wide)}
            biased = patches | {"mm.patch_merger": (out, width, merge, merge), "mm.post_norm": (out,)}
            tensors = _weights(head | {"v.post_ln": norm}) | _weights(biased, biases=True) | second_frame
            return tensors | positions | {"v.norm_embd.weight": norm} if projector.kind == "glm4v" else tensors
        case "llama4":
            shapes = {"mm.model.mlp.1": (4096, merged), "mm.model.mlp.2": (4096, 4096), "mm.model.fc": (out, 4096)}
            shapes["v.patch_embd"] = (width, 3 * patch**2)
            shapes["v.position_embd"] = ((projector.image_size // patch) ** 2 + 1, width)
            return _weights(shapes) | both_norms | {"v.class_embd": norm}
    return {}


def _audio(kind, out):
    if kind == "gemma4ua":
        return _weights({"mm.a.input_projection": (out, _RAW_FRAME)})
    width = _AUDIO_WIDTH
    layer = dict.fromkeys(["attn_q", "attn_k", "attn_v", "attn_out", "attn_k_rel", "conv_pw2"], (width, width))
    layer |= dict.fromkeys(["ffn_up", "ffn_up_1"], (4 * width, width))
    layer |= dict.fromkeys(["ffn_down", "ffn_down_1"], (width, 4 * width))
    layer |= {"conv_pw1": (2 * width, width), "conv_dw": (width, 5), "per_dim_scale": (width // _AUDIO_HEADS,)}
    norms = "ffn_norm ffn_norm_1 ffn_post_norm ffn_post_norm_1 ln1 ln2 attn_post_norm conv_norm norm_conv"
    layer |= dict.fromkeys(norms.split(), (width,))
    shapes = {f"a.blk.{index}.{name}": shape for index in range(_AUDIO_LAYERS) for name, shape in layer.items()}
    shapes |= {"a.conv1d.0": (128, 1, 3, 3), "a.conv1d.0.norm": (128,)}
    shapes |= {"a.conv1d.1": (32, 128, 3, 3), "a.conv1d.1.norm": (32,), "a.input_projection": (width, 1024)}
    return _weights(shapes | {"a.pre_encode.out": (1536, width), "mm.a.input_projection": (out, 1536)})


def _type_of(projector, name, shape):
    """The converter's `tensor_force_quant`, and its fallback for rows that are no whole blocks."""
    if len(shape) == 1 or "position_embd" in name or "conv1d" in name or "conv_dw" in name:
        return "F32"
    if projector.kind == "gemma3" and "input_projection" in name:
        return "F16"
    if "patch_embd" in name or "patch_merger" in name:
        return "F16" if projector.quant == "F16" else "F32"
    block = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[projector.quant]][0]
    return "F16" if shape[-1] % block else projector.quant


def _settings(projector, out):
    common = {"projection_dim": out, "attention.layer_norm_epsilon": 1e-6}
    names = ("embedding_length", "feed_forward_length", "block_count", "attention.head_count")
    vision = dict(zip(names, (projector.width, projector.mlp, projector.layers, projector.heads), strict=True))
    vision |= {"image_size": projector.image_size, "patch_size": projector.patch}
    vision |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3} | projector.settings
    scaled = projector.kind.startswith(("gemma", "llama"))
    vision["projector.scale_factor" if scaled else "spatial_merge_size"] = projector.merge
    settings = {f"clip.vision.{key}": value for key, value in (common | vision).items()}
    settings |= {
        "clip.has_vision_encoder": True,
        "clip.use_silu" if "gate" in projector.parts else "clip.use_gelu": True,
    }
    if not projector.audio:
        return settings | {"clip.projector_type": projector.kind}
    sizes = (_AUDIO_WIDTH, 4 * _AUDIO_WIDTH, _AUDIO_LAYERS, _AUDIO_HEADS)
    audio = dict(zip(names, (_RAW_FRAME, 0, 0, 0) if projector.audio == "gemma4ua" else sizes, strict=True))
    audio |= common | {"num_mel_bins": _MEL_BINS, "projector_type": projector.audio}
    settings |= {"clip.has_audio_encoder": True, "clip.vision.projector_type": projector.kind}
    return settings | {f"clip.audio.{key}": value for key, value in audio.items()}


def write_projector(name, path, model_width, **changes):
    """`name` is one of PROJECTORS or a kind, and `changes` are fields of Projector."""
    projector = projector_named(name, **changes)
    shapes = _around_the_layers(projector, model_width)
    for index in range(projector.layers):
        shapes |= {f"v.blk.{index}.{part}": shape for part, shape in _layer(projector).items()}
    if projector.audio:
        shapes |= _audio(projector.audio, model_width)
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, "clip")
    add = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32}
    add |= {str: writer.add_string, list: writer.add_array}
    for key, value in _settings(projector, model_width).items():
        add[type(value)](key, value)
    sizes = []
    for tensor, shape in shapes.items():
        kind = gguf.GGMLQuantizationType[_type_of(projector, tensor, shape)]
        block, size = gguf.GGML_QUANT_SIZES[kind]
        sizes.append(math.prod(shape) // block * size)
        writer.add_tensor_info(tensor, shape, numpy.dtype("float32"), sizes[-1], raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, sum(size + -size % 32 for size in [path.stat().st_size, *sizes]))
    return path


def png(width, height, shade=0):
    """The bytes of an image in one shade of grey."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0)  # eight bits of grey
    rows = (b"\0" + bytes([shade]) * width) * height  # each starts with its filter: none
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def wav(seconds):
    """The bytes of a silence."""
    content, rate = io.BytesIO(), 16000
    with wave.open(content, "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes(bytes(2 * rate * seconds))
    return content.getvalue()
