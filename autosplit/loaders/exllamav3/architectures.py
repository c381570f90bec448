"""What an ExLlamaV3 release and its architecture/ folder decide about a model, where it changes memory."""

from __future__ import annotations

from dataclasses import dataclass

from autosplit.common.units import MIB
from autosplit.loaders.base import Unsupported
from autosplit.profiler.model.spec import Attention, ModelSpec

_MOST_STAGED_TOKENS = 65536  # _qc_staging_pages in triton_paged.py
Version = tuple[int, ...]


@dataclass(frozen=True)
class Release:
    version: Version

    @property
    def caps_each_load(self) -> bool:
        """Before, a number capped the whole process, with any model that it already held."""
        return self.version >= (1, 4, 5)

    @property
    def slab_limit(self) -> int:
        """Tensors up to this size are packed into slabs (ARENA_MAX_TENSOR in safetensors.py)."""
        return 0 if self.version < (1, 4, 5) else 64 * MIB if self.version < (1, 4, 6) else 16 * MIB

    @property
    def returns_slabs(self) -> bool:
        """Those of a module that runs out while it loads (abort_deferred_load). Once it has loaded, they stay."""
        return self.version >= (1, 5, 3)

    @property
    def expands_segments(self) -> bool:
        return self.version >= (1, 4, 8)

    @property
    def margin(self) -> int:
        """What _load_autosplit keeps free beyond the largest pass that it has measured, experts at their worst."""
        return 256 * MIB * (self.version >= (1, 5))

    @property
    def rotates_inputs(self) -> bool:
        """Into a copy, whatever the number of rows. Later, long inputs meet a rotated matrix instead."""
        return self.version < (1, 4)

    @property
    def bounds_staging(self) -> bool:
        return self.version >= (1, 6, 5)

    def staged_tokens(self, context: int, cached: int) -> int:
        """How much of a quantized cache's layer is turned back into FP16 at once."""
        if self.bounds_staging:
            return min(context, _MOST_STAGED_TOKENS)
        return max(cached, 1 << (context - 1).bit_length()) if (1, 4, 2) <= self.version < (1, 6) else cached

    @property
    def trial_staged_tokens(self) -> int:
        return _MOST_STAGED_TOKENS * self.bounds_staging


@dataclass(frozen=True)
class Architecture:
    wide_mlp: bool = False  # FP32 intermediates
    copying_mlp: bool = False  # FP16 ones, but not in place
    wide_experts: bool = False
    ring: bool = False  # sliding layers keep only their window
    scheme: Attention | None = None  # the unusual kind of layer that it has
    since: Version = ()


def _family(architecture: Architecture, causal: str, conditional: str = "") -> dict[str, Architecture]:
    names = [f"{x}ForCausalLM" for x in causal.split()] + [f"{x}ForConditionalGeneration" for x in conditional.split()]
    return dict.fromkeys(names, architecture)


_ARCHITECTURES = {
    **_family(
        Architecture(wide_mlp=True),
        "Llama Mistral Qwen2 MiMo SeedOss IQuestCoder Cohere Cohere2 Apertus",
        "Qwen2_5_VL",
    ),
    **_family(
        Architecture(),
        "Qwen3 Qwen3Moe Mixtral Glm4 Glm4Moe SolarOpen Dots1 Ernie4_5_ Exaone4 "
        "MiniMaxM2 Olmo3 SmolLM3 HyperCLOVAX Arcee",
        "Qwen3VL Qwen3VLMoe Glm4v Glm4vMoe",
    ),
    **_family(Architecture(copying_mlp=True), "Gemma2 Gemma3 Phi3 Ministral3", "Gemma3 Mistral3"),
    **_family(Architecture(since=(1, 4)), "HYV3"),
    **_family(Architecture(wide_experts=True), "Ernie4_5_Moe"),
    **_family(Architecture(copying_mlp=True, scheme=Attention.NONE), "DeciLM"),
    **_family(Architecture(ring=True, since=(1, 4)), "GptOss Afmoe Step3p5", "Gemma4 Step3p7"),
    **_family(Architecture(scheme=Attention.LATENT, since=(1, 6)), "DeepseekV3 Glm4MoeLite"),
    **_family(
        Architecture(scheme=Attention.RECURRENT, since=(1, 6)), "Qwen3Next Qwen3_5 Qwen3_5Moe", "Qwen3_5 Qwen3_5Moe"
    ),
}
# ExLlamaV3 runs these, but the virtual cards cannot yet, so their costs would be guesses.
_UNSIZED = {
    "sparse attention with an indexer": ("GlmMoeDsa", "DeepseekV4", "Glm5Next", "Qwen4Exp"),
    "Mamba2 layers": ("NemotronH",),
    "short convolutions": ("Lfm2",),
    "Kimi delta attention": ("KimiLinear", "BailingMoeV3"),
    "a drafter that reads the main model's states": ("DFlash", "Gemma4Assistant", "MuseGlimmerAssistant"),
}


def architecture_for(checkpoint: ModelSpec, release: Release) -> Architecture:
    name = checkpoint.architecture
    if scheme := next((scheme for scheme, starts in _UNSIZED.items() if name.startswith(starts)), None):
        raise Unsupported(f"autosplit cannot size {scheme} ({name})")
    if (architecture := _ARCHITECTURES.get(name)) is None:
        raise Unsupported(f"autosplit does not know the architecture {name} in it")
    if release.version < architecture.since:
        first = ".".join(map(str, architecture.since))
        raise Unsupported(f"autosplit sizes {name} in it only from release {first} on")
    for scheme_found in checkpoint.unsized_attention:
        if scheme_found is not architecture.scheme:
            raise Unsupported(f"{name} has no {scheme_found.value} in it")
    if checkpoint.config.get("enable_moe_block") or checkpoint.config.get("hidden_size_per_layer_input"):
        raise Unsupported(f"autosplit sizes only the dense {name}, without inputs for each layer")
    if checkpoint.norm is None or (checkpoint.dimensions.experts and not checkpoint.dimensions.active_experts):
        raise Unsupported("the final norm, or the number of experts that a token uses, is missing")
    for module in (*checkpoint.matrices(), checkpoint.head or checkpoint.embedding):
        if module.format not in ("exl3", "unquantized"):
            raise Unsupported(f"it cannot read the packing of {module.name}")
        if module.role in ("qkv", "gate_up"):
            raise Unsupported(f"autosplit sizes fused matrices such as {module.name} in it only as EXL3")
    return architecture
