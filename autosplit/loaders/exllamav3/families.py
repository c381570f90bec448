"""The families that autosplit plans for ExLlamaV3, and what its architecture/ folder decides about each."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple

from autosplit.common.errors import Unsupported
from autosplit.loaders.contract.versions import Version
from autosplit.profiler.model.layers import MixerKind
from autosplit.profiler.model.spec import ModelSpec


class Intermediates(Enum):
    """An MLP's interm_dtype."""

    IN_PLACE = "FP16, and the activation overwrites one of them"
    COPIED = "FP16, with a new tensor for the activation"
    FP32 = "FP32, with a new tensor in FP16 for the activation"


class V3Family(NamedTuple):
    mlp: Intermediates = Intermediates.IN_PLACE
    shared_expert: Intermediates | None = None  # where it differs from the dense MLP
    fp32_experts: bool = False
    experts_beside_mlp: bool = False  # they have norms of their own, before and after
    fp32_router: bool = False
    post_norms: bool = False  # the outputs of attention and of the MLP are normed into the state at once
    fp16_attention_output: bool = False  # most families write it in FP32
    fp16_mlp_output: bool = False
    deals_fp16_attention: bool = False  # tensor parallelism's estimate takes that output for FP16 in these too
    has_tensor_parallelism: bool = True  # supports_tp
    value_norm: bool = False
    gated_residuals: bool = False  # Qwen4's way to mix its streams
    drafts_by_dspark: bool = False  # its MTP head reads the outputs of several layers
    ring_cache: bool = False  # sliding layers keep only their window. In other families they keep the whole context
    unusual_mixers: tuple[MixerKind, ...] = ()
    checked_from: Version = ()  # the oldest release in which it was run on the virtual cards
    mtp_from: Version | None = None  # the same with its prediction head, if autosplit plans that


def _named(family: V3Family, causal: str, conditional: str = "") -> dict[str, V3Family]:
    names = [f"{x}ForCausalLM" for x in causal.split()] + [f"{x}ForConditionalGeneration" for x in conditional.split()]
    return dict.fromkeys(names, family)


_COPYING = V3Family(mlp=Intermediates.COPIED)
_RINGS = V3Family(ring_cache=True, checked_from=(1, 4))
_GEMMA = _COPYING._replace(post_norms=True, fp16_attention_output=True, fp16_mlp_output=True)
_GEMMA_4 = _RINGS._replace(
    post_norms=True, fp16_attention_output=True, value_norm=True, fp32_experts=True, experts_beside_mlp=True
)
_LATENT = V3Family(unusual_mixers=(MixerKind.LATENT,), checked_from=(1, 6))
_DELTA_NET = V3Family(unusual_mixers=(MixerKind.RECURRENT,), checked_from=(1, 4, 2))
_INDEXED = V3Family(unusual_mixers=(MixerKind.RECURRENT, MixerKind.INDEXED), checked_from=(1, 6, 5), mtp_from=(1, 6, 5))
_QWEN_4 = _INDEXED._replace(gated_residuals=True, fp32_router=True)
FAMILIES = {
    **_named(
        V3Family(mlp=Intermediates.FP32),
        "Llama Mistral Qwen2 MiMo SeedOss IQuestCoder Cohere Cohere2 Apertus",
        "Qwen2_5_VL",
    ),
    **_named(
        V3Family(),
        "Qwen3 Qwen3Moe Mixtral Glm4 Glm4Moe SolarOpen Dots1 Ernie4_5_ MiniMaxM2 SmolLM3 HyperCLOVAX Arcee",
        "Qwen3VL Qwen3VLMoe Glm4v Glm4vMoe",
    ),
    **_named(V3Family(deals_fp16_attention=True), "Exaone4"),
    **_named(V3Family(has_tensor_parallelism=False), "Olmo3"),
    **_named(_COPYING, "Phi3 Ministral3", "Mistral3"),
    **_named(_GEMMA, "Gemma2 Gemma3", "Gemma3"),
    **_named(_GEMMA_4, "", "Gemma4 Gemma4Unified"),
    **_named(V3Family(checked_from=(1, 4)), "HYV3"),
    **_named(V3Family(fp32_experts=True), "Ernie4_5_Moe"),
    **_named(_COPYING._replace(fp16_mlp_output=True, unusual_mixers=(MixerKind.NONE,)), "DeciLM"),
    **_named(_RINGS, "GptOss Step3p5", "Step3p7"),
    **_named(_RINGS._replace(has_tensor_parallelism=False), "Afmoe"),
    **_named(
        _RINGS._replace(shared_expert=Intermediates.FP32, deals_fp16_attention=True, checked_from=(1, 4, 2)), "Laguna"
    ),
    **_named(_RINGS._replace(post_norms=True, has_tensor_parallelism=False, checked_from=(1, 4, 2)), "", "MuseGlimmer"),
    **_named(_LATENT, "DeepseekV3"),
    **_named(_LATENT._replace(has_tensor_parallelism=False, mtp_from=(1, 6, 5)), "Glm4MoeLite"),
    **_named(_DELTA_NET._replace(has_tensor_parallelism=False), "Qwen3Next"),
    **_named(_DELTA_NET, "Qwen3_5 Qwen3_5Moe"),
    **_named(_DELTA_NET._replace(mtp_from=(1, 4, 2)), "", "Qwen3_5 Qwen3_5Moe"),
    **_named(
        V3Family(unusual_mixers=(MixerKind.RECURRENT, MixerKind.NONE), checked_from=(1, 4, 2), mtp_from=(1, 6, 5)),
        "NemotronH",
    ),
    **_named(_QWEN_4, "", "Qwen4Exp"),
    **_named(_QWEN_4._replace(checked_from=(1, 7), mtp_from=(1, 7)), "", "Qwen4Moe"),
    **_named(_INDEXED, "", "Glm5Next"),
    **_named(
        _COPYING._replace(
            drafts_by_dspark=True, unusual_mixers=(MixerKind.INDEXED,), checked_from=(1, 4, 2), mtp_from=(1, 4, 2)
        ),
        "DeepseekV4",
    ),
}
# ExLlamaV3 runs these, but they have not been run on the virtual cards, so their costs would be guesses.
UNSIZED = {
    "an indexer that several layers share": ("GlmMoeDsa", "DeepseekV41"),
    "short convolutions": ("Lfm2", "Lfm3"),
    "this family's Kimi delta attention": ("KimiLinear", "BailingMoeV3"),
    "a drafter that reads the main model's states": ("DFlash", "Gemma4Assistant", "MuseGlimmerAssistant"),
}


def family_for(model: ModelSpec, version: Version) -> V3Family:
    """Raises Unsupported for a model that cannot be planned."""
    name = model.architecture
    for what, starts in UNSIZED.items():
        if name.startswith(starts):
            raise Unsupported(f"autosplit cannot size {what} ({name})")
    if (family := FAMILIES.get(name)) is None:
        raise Unsupported(f"autosplit does not know the architecture {name}")
    if version < family.checked_from:
        raise Unsupported(f"autosplit sizes {name} in it only from release {dotted(family.checked_from)} on")
    for kind in model.unusual_mixers:
        if kind not in family.unusual_mixers:
            raise Unsupported(f"autosplit knows {name} only without {kind.value}")
    if model.declared.per_layer_inputs:
        raise Unsupported(f"it has no embeddings for each layer, which this {name} needs")
    has_final_norm = model.norm is not None or family.gated_residuals
    if not has_final_norm or (model.dimensions.experts and not model.dimensions.active_experts):
        raise Unsupported("the final norm, or the number of experts that a token uses, is missing")
    if "trellis" in model.embedding.parts:
        raise Unsupported("autosplit cannot size quantized token embeddings")
    for module in (*model.matrices(), model.head or model.embedding):
        if module.format not in ("exl3", "unquantized"):
            raise Unsupported(f"it cannot read the packing of {module.name}")
        is_of_delta_net = module.format == "exl3" and MixerKind.RECURRENT in family.unusual_mixers
        if module.role in ("qkv", "gate_up") and not is_of_delta_net:
            raise Unsupported(f"autosplit sizes fused matrices such as {module.name} in it only as EXL3")
    return family


def dotted(version: Version) -> str:
    return ".".join(map(str, version))
