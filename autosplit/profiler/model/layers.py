"""The kinds of layer. A layer has a mixer, which lets tokens see each other, and a feed-forward block."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import NamedTuple

from autosplit.common.errors import Unsupported
from autosplit.profiler.model.modules import Module


class MixerKind(Enum):
    """`inspect` prints the names, and messages use the values."""

    FULL = "full attention"
    SLIDING = "sliding-window attention"
    LATENT = "multi-head latent attention (MLA)"
    INDEXED = "sparse attention with an indexer"
    RECURRENT = "linear attention or recurrent (state-space) layers"
    CROSS = "cross-attention"
    NONE = "layers with no attention"
    UNKNOWN = "an attention scheme that autosplit does not recognise"


class Matrix(NamedTuple):
    inputs: int
    outputs: int
    quantized: bool = False
    bias: bool = False

    @staticmethod
    def of(module: Module) -> Matrix:
        return Matrix(module.inputs, module.outputs, module.quantized, "bias" in module.parts)


class Projections(NamedTuple):
    """A mixer's matrices, by their role (q, k, v, o or qkv) or else by their module's name."""

    entries: tuple[tuple[str, Matrix], ...]

    @staticmethod
    def of(modules: Mapping[str, Module]) -> Projections:
        """Without those of an indexer or a compressor, whose names repeat the mixer's own."""
        matrices = {
            module.role or name.rpartition(".")[2]: Matrix.of(module)
            for name, module in modules.items()
            if module.in_attention and module.format and ".indexer." not in name and ".compressor." not in name
        }
        return Projections(tuple(sorted(matrices.items())))

    def find(self, name: str) -> Matrix | None:
        for each, matrix in self.entries:
            if each == name:
                return matrix
        return None

    def require(self, name: str) -> Matrix:
        if matrix := self.find(name):
            return matrix
        raise Unsupported(f"autosplit cannot find the projection {name} in its attention")


class Indexer(NamedTuple):
    """It scores the cached tokens with small keys of its own, so that attention reads only the best of them."""

    heads: int
    head_dim: int
    top_k: int  # how many entries of the cache it chooses
    pool: int  # tokens that share one of its keys


class Attention(NamedTuple):
    """Attention that caches a key and a value for each token."""

    projections: Projections
    kv_width: int  # elements in one token's keys, over all key heads. Its values have as many
    window: int = 0  # how many recent tokens it sees, or 0 for the whole context
    head_norms: bool = False  # each head's queries and keys are normalized
    head_dim: int = 0  # 0 if every layer has the model's
    shares_cache_with: int | None = None  # an earlier layer whose keys and values it reads, keeping none itself
    indexer: Indexer | None = None

    @property
    def kind(self) -> MixerKind:
        if self.indexer:
            return MixerKind.INDEXED
        return MixerKind.SLIDING if self.window else MixerKind.FULL


class Latent(NamedTuple):
    """Multi-head latent attention, which caches one compressed vector and one rotary key for each token."""

    projections: Projections
    rank: int  # of the compressed vector
    rope_dim: int
    key_dim: int  # for one head, without the rotary part
    value_dim: int
    indexer: Indexer | None = None

    @property
    def kind(self) -> MixerKind:
        return MixerKind.INDEXED if self.indexer else MixerKind.LATENT


class Compressed(NamedTuple):
    """DeepSeek V4's attention. All heads share one key, which is also the value.

    It sees a short window token by token, and the whole context as one compressed entry for every `ratio` tokens.
    """

    projections: Projections
    head_dim: int
    rope_dim: int
    window: int
    ratio: int  # 0 in a layer that has only the window
    indexer: Indexer | None

    @property
    def kind(self) -> MixerKind:
        return MixerKind.INDEXED


class Recurrent(NamedTuple):
    """A gated delta net, or Kimi's variant of it. It keeps a state of a fixed size for each sequence."""

    projections: Projections
    value_heads: int
    key_width: int  # over all heads
    value_width: int
    key_dim: int
    conv_kernel: int

    @property
    def kind(self) -> MixerKind:
        return MixerKind.RECURRENT

    @property
    def conv_width(self) -> int:
        """The convolution runs over the queries, the keys and the values."""
        return 2 * self.key_width + self.value_width

    @property
    def state_elements(self) -> int:
        return self.value_width * self.key_dim

    @property
    def has_decay_for_each_channel(self) -> bool:
        """Kimi's variant has. The others have one decay for each head."""
        return self.projections.find("f_b_proj") is not None


class StateSpace(NamedTuple):
    """Mamba 2, which also keeps a state of a fixed size."""

    heads: int
    inner_width: int  # over all heads
    groups: int
    state_dim: int
    conv_kernel: int
    projections: Projections = Projections(())

    @property
    def kind(self) -> MixerKind:
        return MixerKind.RECURRENT

    @property
    def conv_width(self) -> int:
        return self.inner_width + 2 * self.groups * self.state_dim

    @property
    def state_elements(self) -> int:
        return self.inner_width * self.state_dim


class ShortConvolution(NamedTuple):
    """LFM2's gated convolution. It keeps nothing but the last few tokens."""

    conv_width: int
    conv_kernel: int
    state_elements: int = 0

    @property
    def kind(self) -> MixerKind:
        return MixerKind.RECURRENT


class UnsizedMixer(NamedTuple):
    """A mixer whose sizes autosplit does not read. `inspect` names it, and no loader plans it."""

    kind: MixerKind


Stateful = Recurrent | StateSpace | ShortConvolution
Mixer = Attention | Latent | Compressed | Stateful | UnsizedMixer | None


class Dense(NamedTuple):
    """An MLP."""

    gate: Matrix | None
    up: Matrix  # it includes the gate if it has twice as many outputs as `down` has inputs
    down: Matrix

    @property
    def width(self) -> int:
        return self.down.inputs


class Experts(NamedTuple):
    """A mixture of experts. `Dimensions` has their number."""

    expert: Dense  # any one of them
    shared: Dense | None  # the expert that every token uses


class UnknownFeedForward:
    """A feed-forward block whose matrices have names that autosplit does not know."""


FeedForward = Dense | Experts | UnknownFeedForward | None


class LayerShape(NamedTuple):
    """A layer without its tensors. Layers that allocate alike compare equal, so their costs are worked out once."""

    mixer: Attention | Latent | Recurrent | None
    mlp: Dense | None  # the dense MLP, or the shared expert
    expert: Dense | None


@dataclass(frozen=True)
class LayerSpec:
    index: int
    modules: Mapping[str, Module]  # by their names within the layer
    mixer: Mixer
    feed_forward: FeedForward

    @property
    def kind(self) -> MixerKind:
        return self.mixer.kind if self.mixer else MixerKind.NONE

    @property
    def kv_width(self) -> int:
        """0 for a layer that does not cache keys and values."""
        if isinstance(self.mixer, Attention) and self.mixer.shares_cache_with is None:
            return self.mixer.kv_width
        return 0

    @property
    def window(self) -> int:
        return self.mixer.window if isinstance(self.mixer, Attention) else 0

    @property
    def shape(self) -> LayerShape:
        """Raises Unsupported if a part of the layer is not understood."""
        if isinstance(self.mixer, UnsizedMixer | Compressed | StateSpace | ShortConvolution):
            raise Unsupported(f"autosplit cannot read the sizes of the {self.kind.value} in layer {self.index}")
        if isinstance(self.feed_forward, UnknownFeedForward):
            raise Unsupported(f"autosplit cannot find the MLP of layer {self.index} under the names that it knows")
        if isinstance(self.feed_forward, Experts):
            return LayerShape(self.mixer, self.feed_forward.shared, self.feed_forward.expert)
        return LayerShape(self.mixer, self.feed_forward, None)

    @cached_property
    def nbytes(self) -> int:
        return sum(module.nbytes for module in self.modules.values())

    @property
    def attention_bytes(self) -> int:
        return sum(module.nbytes for module in self.modules.values() if module.in_attention)

    @cached_property
    def matrices(self) -> list[Module]:
        """The projections that a quantizer works on."""
        return [module for module in self.modules.values() if module.role not in (None, "router")]

    @property
    def matrix_parameters(self) -> int:
        return sum(matrix.inputs * matrix.outputs for matrix in self.matrices)


def feed_forward_of(
    modules: Mapping[str, Module], is_expert: Callable[[str], bool], matrix_of: Callable[[Module], Matrix] = Matrix.of
) -> FeedForward:
    dense: dict[str, Matrix] = {}
    expert: dict[str, Matrix] = {}
    for name, module in modules.items():
        if module.format and module.role and module.role != "router" and not module.in_attention:
            matrices = expert if is_expert(name) else dense
            if module.role not in matrices:
                matrices[module.role] = matrix_of(module)
        elif not module.format and (stacked := module.parts.get("gate_up_proj")) and len(stacked.shape) == 3:
            _, outputs, inputs = stacked.shape  # one tensor holds all the experts
            expert.update(gate_up=Matrix(inputs, outputs), down=Matrix(outputs // 2, inputs))
    mlp, one_expert = _mlp(dense), _mlp(expert)
    if (dense and not mlp) or (expert and not one_expert):
        return UnknownFeedForward()
    return Experts(one_expert, mlp) if one_expert else mlp


def _mlp(matrices: Mapping[str, Matrix]) -> Dense | None:
    up, down = matrices.get("up") or matrices.get("gate_up"), matrices.get("down")
    return Dense(matrices.get("gate"), up, down) if up and down else None
