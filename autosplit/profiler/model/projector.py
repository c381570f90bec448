"""A GGUF projector (an mmproj file): the encoders that turn images and sound into a model's input."""

from __future__ import annotations

from dataclasses import dataclass, field

from autosplit.common.errors import AutosplitError
from autosplit.profiler.sources.headers import Headers
from autosplit.profiler.sources.safetensors import Tensor

_AUDIO_PREFIXES = ("a.", "mm.a.")
_MOST_LAYERS = 1024


@dataclass(frozen=True)
class Encoder:
    """One of a projector's encoders. A size that the file does not state is 0."""

    kind: str  # llama.cpp's projector type, such as qwen3vl_merger
    output_width: int
    width: int
    layers: int
    heads: int
    head_dim: int
    full_attention_every: int  # layers, where the others attend within windows
    patch_size: int  # pixels along the side of a patch
    merge: int  # patches along the side of a token
    image_size: int  # pixels along the side, for the kinds that scale every image to one square
    longest_edge: int  # pixels
    max_pixels: int
    mel_bins: int  # values in a frame of sound
    tensors: dict[str, Tensor] = field(repr=False)


@dataclass(frozen=True)
class ProjectorSpec:
    name: str
    headers: Headers = field(repr=False)
    vision: Encoder | None
    audio: Encoder | None

    @property
    def encoders(self) -> tuple[Encoder, ...]:
        return tuple(encoder for encoder in (self.vision, self.audio) if encoder)

    @property
    def kinds(self) -> tuple[str, ...]:
        return tuple(encoder.kind for encoder in self.encoders)

    def has_width(self, width: int) -> bool:
        """Whether its output may be so wide. llama.cpp goes by the tensors, since not every file's header is right."""
        return any(width in tensor.shape for encoder in self.encoders for tensor in encoder.tensors.values())


def describe_projector(headers: Headers) -> ProjectorSpec:
    if headers.config.get("general.architecture") != "clip":
        raise AutosplitError(f"{headers.name} is not a projector. Give the model's GGUF file with mmproj in its name.")
    vision, audio = _encoder(headers, "vision"), _encoder(headers, "audio")
    if not (vision or audio):
        raise AutosplitError(f"{headers.name} has no encoder for images or sound. Give another mmproj file.")
    return ProjectorSpec(headers.name, headers, vision, audio)


def _encoder(headers: Headers, modality: str) -> Encoder | None:
    config = headers.config
    if not config.get(f"clip.has_{modality}_encoder"):
        return None

    def size(key: str, most: int = 2**31) -> int:
        value = config.get(f"clip.{modality}.{key}", 0)
        if type(value) is not int or not 0 <= value <= most:
            raise AutosplitError(f"{headers.name} has a damaged header: its {key} is {value!r}. Download it again.")
        return value

    width, heads = size("embedding_length"), size("attention.head_count")
    is_audio = modality == "audio"
    return Encoder(
        kind=str(config.get("clip.projector_type") or config.get(f"clip.{modality}.projector_type") or "unnamed"),
        output_width=size("projection_dim"),
        width=width,
        layers=size("block_count", _MOST_LAYERS),
        heads=heads,
        head_dim=size("attention.head_dim") or (width // heads if heads else 0),
        full_attention_every=size("n_wa_pattern"),
        patch_size=size("patch_size"),
        merge=size("spatial_merge_size") or size("projector.scale_factor"),
        image_size=size("image_size"),
        longest_edge=size("preproc_image_size"),
        max_pixels=size("image_max_pixels"),
        mel_bins=size("num_mel_bins"),
        tensors={
            name: tensor
            for tensors in headers.files.values()
            for name, tensor in tensors.items()
            if name.startswith(_AUDIO_PREFIXES) == is_audio
        },
    )
