"""The dimensions of a GGUF model."""

from dataclasses import dataclass, field

# The letters of a pattern.
FULL, WINDOW, RECURRENT, MLP_ONLY = "AWRM"


@dataclass(frozen=True)
class Model:
    architecture: str
    layers: int
    hidden: int
    width: int  # of the MLP, or of one expert
    heads: int
    kv_heads: int
    vocabulary: int
    context: int = 131072
    head_dim: int = 128
    tied: bool = False
    experts: int = 0
    active: int = 0
    shared: int = 0  # the width of a shared expert
    dense_first: int = 0  # layers without experts
    window: int = 0
    predicting: int = 0  # further layers, which llama.cpp skips
    quant: str = "Q4_K_M"
    uneven: dict = field(default_factory=dict)  # layer to (KV heads, MLP width). No heads: one linear; None: nothing


@dataclass(frozen=True)
class RecentModel(Model):
    """A model of an architecture in `gguf_recent`. Each architecture reads only the fields that apply to it."""

    context: int = 262144
    pattern: str = FULL  # a letter for each layer, repeated as often as needed
    dense_width: int = 0  # of the plain MLPs in a model with experts
    rope_dim: int = 0  # the part of a head that rotates, where it is not all of it

    # Layers with a window, where they differ from the full ones.
    window_heads: int = 0
    window_kv_heads: int = 0
    window_head_dim: int = 0

    # Recurrent layers.
    state_heads: int = 0
    state_groups: int = 0  # in a delta net, the key heads
    state_head_dim: int = 128
    state_size: int = 128
    convolution: int = 4

    # Latent attention. `head_dim` is then the size of a query.
    query_rank: int = 0
    latent_rank: int = 0
    value_dim: int = 0

    # Experts.
    expert_latent: int = 0  # the size of their input, where it is projected down first
    expert_step: int = 1  # Llama 4 has them in every so many layers
    expert_groups: int = 0  # of which half are chosen for a token
    router_bias: bool = True  # a choice in deepseek2 only

    # Gemma 4.
    values_from_keys: bool = False  # full layers have no V projection
    shared_caches: int = 0  # the last layers, which read the cache of an earlier one
    spare_projections: bool = True  # those layers store K and V projections all the same
    per_layer_input: int = 0

    # Forms of the file.
    fused_qkv: bool = False
    fused_experts: bool = False  # ffn_gate_up_exps
    fused_inputs: bool = False  # attn_qkv_gate and ssm_beta_alpha, in qwen35 and qwen4exp
    qk_norms: bool = False  # a choice in glm4moe only
    predicting_tables: bool = False  # an MTP layer has its own embedding and head

    @property
    def blocks(self):
        return range(self.layers + self.predicting)

    def kind(self, index):
        if index >= self.layers:
            return WINDOW if self.architecture == "step35" else FULL
        return self.pattern[index % len(self.pattern)]

    def attention(self, index):
        """The heads, KV heads and head size of a layer."""
        if self.kind(index) != WINDOW:
            return self.heads, self.kv_heads, self.head_dim
        return (
            self.window_heads or self.heads,
            self.window_kv_heads or self.kv_heads,
            self.window_head_dim or self.head_dim,
        )
