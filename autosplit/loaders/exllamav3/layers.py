"""What each kind of ExLlamaV3 layer keeps beside its weights: its cache, and buffers that a card's layers share."""

from __future__ import annotations

from dataclasses import dataclass

from autosplit.common.units import PAGE_TOKENS, round_up
from autosplit.loaders.base import Unsupported
from autosplit.loaders.exllamav3.architectures import Architecture, Release
from autosplit.loaders.shapes import Feed, LayerShape
from autosplit.profiler.model.config import number
from autosplit.profiler.model.spec import Attention, Dimensions, ModelSpec

DECODE_ROWS = 8  # MAX_BSZN: up to here, a step runs in buffers that were made at the load
_RING_SURPLUS = 2 * PAGE_TOKENS  # sliding_window_overp
_SCALE_GROUP = 32  # elements of a quantized cache that share an FP16 scale
_EXPERT_ROWS, _FUSED_ROWS = 32, 256  # TEMP_ROWS_GRAPH and FUSED_ROWS_WIDE in block_sparse_mlp.py
_MULTIPROCESSORS_PER_EXPERT = 8  # exl3_moe_max_concurrency
_ATTENTION_ROWS = 8 * 16  # MAX_R in bc_attn.py


@dataclass(frozen=True)
class Latent:
    rank: int
    rope: int
    keys: int  # per head, without the rotary part
    values: int


@dataclass(frozen=True)
class Delta:
    """A gated delta net."""

    heads: int  # of values
    keys: int  # all heads together
    values: int
    key_dim: int
    kernel: int

    @property
    def mixed(self) -> int:
        return 2 * self.keys + self.values

    @property
    def state(self) -> int:
        return self.values * self.key_dim


@dataclass(frozen=True)
class Model:
    dimensions: Dimensions
    architecture: Architecture
    release: Release
    window: int
    latent: Latent
    delta: Delta

    @staticmethod
    def of(checkpoint: ModelSpec, architecture: Architecture, release: Release) -> Model:
        def setting(key: str, default: int = 0) -> int:
            return number(checkpoint.config, key) or default

        latent = Latent(*map(setting, ("kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim")))
        if architecture.scheme is Attention.LATENT and not (latent.rank and latent.keys and latent.values):
            raise Unsupported("config.json does not give the sizes of its latent attention")
        heads, key_dim = setting("linear_num_value_heads", 32), setting("linear_key_head_dim", 128)
        keys, values = setting("linear_num_key_heads", 16) * key_dim, heads * setting("linear_value_head_dim", 128)
        delta = Delta(heads, keys, values, key_dim, setting("linear_conv_kernel_dim", 4))
        return Model(checkpoint.dimensions, architecture, release, setting("window"), latent, delta)

    def is_ring(self, shape: LayerShape) -> bool:
        return self.architecture.ring and shape.attention is Attention.SLIDING and self.window > 0

    def is_paged(self, shape: LayerShape) -> bool:
        return shape.attention.has_plain_cache and not self.is_ring(shape)

    def cache(self, shape: LayerShape, cache: str, tokens: int, slots: int, history: int) -> list[int]:
        """The `alloc` methods in cache/, sliding_attn.py and gated_delta_net.py."""
        key_bits, value_bits = cache_bits(cache)

        def packed(width: int, bits: int) -> list[int]:
            return (
                [2 * tokens * width] if bits == 16 else [tokens * width * bits // 8, 2 * tokens * width // _SCALE_GROUP]
            )

        if self.is_ring(shape):
            return [2 * slots * round_up(self.window + _RING_SURPLUS, PAGE_TOKENS) * shape.kv_width] * 2
        if self.is_paged(shape):
            return sorted(packed(shape.kv_width, key_bits) + packed(shape.kv_width, value_bits), reverse=True)
        if shape.attention is Attention.LATENT:
            return [*packed(self.latent.rank, key_bits), 2 * tokens * self.latent.rope]
        if shape.attention is Attention.RECURRENT:  # two FP16 states or one in FP32, and rows to take guesses back
            return [
                2 * slots * self.delta.mixed * (self.delta.kernel + history),
                4 * slots * self.delta.state,
                2 * slots * self.delta.mixed * (1 + history),
            ]
        return []

    def shared_buffers(self, shape: LayerShape, multiprocessors: int) -> dict[tuple[str, int], int]:
        """What `load_local` takes from g_tensor_cache, where layers of the same sizes share."""
        hidden, buffers = self.dimensions.hidden, {}
        if shape.mlp and shape.mlp.up.quantized:
            item = 4 if self.architecture.wide_mlp else 2
            buffers["mlp", shape.mlp.width] = (
                2 * DECODE_ROWS * ((hidden + shape.mlp.width) * item + 2 * shape.mlp.width)
            )
        if shape.expert:
            sizes = self._expert_buffers(shape.expert, multiprocessors)
            buffers |= {(f"experts {index}", shape.expert.width): size for index, size in enumerate(sizes)}
        return buffers

    def decode_buffers(self, shape: LayerShape, multiprocessors: int) -> int:
        """bc_attn.py and bc_mla.py: staged inputs, and a partial result for every block of split keys."""
        if shape.attention is Attention.NONE:
            return 0
        width = max(self.dimensions.hidden, shape["o"].inputs)
        head = self.latent.rank if shape.attention is Attention.LATENT else self.dimensions.head_dim
        partials = 4 * 2 * multiprocessors * 16 * head  # two waves of blocks, 16 rows each, in FP32
        if shape.attention is Attention.LATENT:  # autosplit_prepare sizes these for the most rows too
            partials += 3 * 2 * _ATTENTION_ROWS * self.dimensions.heads * head
        return 4 * _ATTENTION_ROWS * width + (1 << (partials - 1).bit_length())

    def _expert_buffers(self, expert: Feed, multiprocessors: int) -> list[int]:
        hidden, width = expert.up.inputs, expert.width
        rows = max(2 * _EXPERT_ROWS, DECODE_ROWS * self.dimensions.active_experts)
        sizes = [rows * 8 * (hidden + width)]  # moe1_*
        if expert.up.quantized:
            sizes.append(2 * hidden * width)  # dq_temp
        if expert.up.quantized and not expert.up.bias:  # moe2_*
            rows = multiprocessors // _MULTIPROCESSORS_PER_EXPERT * _FUSED_ROWS
            sizes += [2 * rows * hidden] * 2 + [2 * rows * width] * 2
        return sizes


def cache_bits(cache: str) -> tuple[int, int]:
    bits = [16] if cache == "fp16" else [int(word[1:]) for word in cache.split("_")]
    return bits[0], bits[-1]
