"""The families that autosplit plans for ExLlamaV3, and what its architecture/ folder decides about each."""

from __future__ import annotations

from typing import NamedTuple

from autosplit.common.errors import Unsupported
from autosplit.loaders.contract.versions import Version
from autosplit.profiler.model.layers import MixerKind
from autosplit.profiler.model.spec import ModelSpec


class V3Family(NamedTuple):
    fp32_mlp: bool = False  # the MLP's intermediates are FP32
    copying_mlp: bool = False  # they are FP16, but the activation does not work in place
    fp32_experts: bool = False
    ring_cache: bool = False  # sliding layers keep only their window. In other families they keep the whole context
    unusual_mixer: MixerKind | None = None
    checked_from: Version = ()  # the oldest release in which it was run on the virtual cards


def _named(family: V3Family, causal: str, conditional: str = "") -> dict[str, V3Family]:
    names = [f"{x}ForCausalLM" for x in causal.split()] + [f"{x}ForConditionalGeneration" for x in conditional.split()]
    return dict.fromkeys(names, family)


_FAMILIES = {
    **_named(
        V3Family(fp32_mlp=True), "Llama Mistral Qwen2 MiMo SeedOss IQuestCoder Cohere Cohere2 Apertus", "Qwen2_5_VL"
    ),
    **_named(
        V3Family(),
        "Qwen3 Qwen3Moe Mixtral Glm4 Glm4Moe SolarOpen Dots1 Ernie4_5_ Exaone4 "
        "MiniMaxM2 Olmo3 SmolLM3 HyperCLOVAX Arcee",
        "Qwen3VL Qwen3VLMoe Glm4v Glm4vMoe",
    ),
    **_named(V3Family(copying_mlp=True), "Gemma2 Gemma3 Phi3 Ministral3", "Gemma3 Mistral3"),
    **_named(V3Family(checked_from=(1, 4)), "HYV3"),
    **_named(V3Family(fp32_experts=True), "Ernie4_5_Moe"),
    **_named(V3Family(copying_mlp=True, unusual_mixer=MixerKind.NONE), "DeciLM"),
    **_named(V3Family(ring_cache=True, checked_from=(1, 4)), "GptOss Afmoe Step3p5", "Gemma4 Step3p7"),
    **_named(V3Family(unusual_mixer=MixerKind.LATENT, checked_from=(1, 6)), "DeepseekV3 Glm4MoeLite"),
    **_named(
        V3Family(unusual_mixer=MixerKind.RECURRENT, checked_from=(1, 6)),
        "Qwen3Next Qwen3_5 Qwen3_5Moe",
        "Qwen3_5 Qwen3_5Moe",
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


def family_for(model: ModelSpec, version: Version) -> V3Family:
    """Raises Unsupported for a model that cannot be planned."""
    name = model.architecture
    for what, starts in _UNSIZED.items():
        if name.startswith(starts):
            raise Unsupported(f"autosplit cannot size {what} ({name})")
    if (family := _FAMILIES.get(name)) is None:
        raise Unsupported(f"autosplit does not know the architecture {name} in it")
    if version < family.checked_from:
        first = ".".join(map(str, family.checked_from))
        raise Unsupported(f"autosplit sizes {name} in it only from release {first} on")
    for kind in model.unusual_mixers:
        if kind is not family.unusual_mixer:
            raise Unsupported(f"{name} has no {kind.value} in it")
    if model.declared.experts_beside_mlp or model.declared.per_layer_inputs:
        raise Unsupported(f"autosplit sizes only the dense {name}, without inputs for each layer")
    if model.norm is None or (model.dimensions.experts and not model.dimensions.active_experts):
        raise Unsupported("the final norm, or the number of experts that a token uses, is missing")
    for module in (*model.matrices(), model.head or model.embedding):
        if module.format not in ("exl3", "unquantized"):
            raise Unsupported(f"it cannot read the packing of {module.name}")
        if module.role in ("qkv", "gate_up"):
            raise Unsupported(f"autosplit sizes fused matrices such as {module.name} in it only as EXL3")
    return family
