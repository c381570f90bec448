"""What the web UI calls the parts of an ExLlama's plan. Its settings file and its flags have the same names."""

from __future__ import annotations

from autosplit.api.result import Plan

EXLLAMAS = {"exllama": "ExLlama", "exllamav2": "ExLlamav2", "exllamav3": "ExLlamav3"}
EXLLAMA_CHUNK = 2048  # it has no setting for another


def kernel_switches(plan: Plan) -> dict[str, bool]:
    """Those that hold ExLlamaV2 to the attention kernels of the plan."""
    kernels = plan._origin.recipe.kernels
    switches = {"no_flash_attn": "flash" not in kernels, "no_xformers": "xformers" not in kernels}
    if "--no_sdpa" in plan.flags:
        switches["no_sdpa"] = True
    return switches
