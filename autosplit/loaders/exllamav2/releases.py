"""Which attention kernels ExLlamaV2 may run. That depends on the libraries beside it, and not on its own release."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from autosplit.hardware.generations import AMPERE
from autosplit.loaders.contract.settings import Target
from autosplit.loaders.exllamav2 import INFO

FULL_CHUNK_KERNELS = ("flash", "xformers")  # with the others, model.forward shortens chunks as the past grows
_TORCH_WITH_SDPA = (2, 2)  # the first whose SDPA ExLlamaV2 uses. Its release 0.3 requires no older one


class KernelChoice(NamedTuple):
    kernels: tuple[str, ...]
    assumptions: tuple[str, ...]
    warnings: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()  # which hold the loader to these kernels
    env: Mapping[str, str] = MappingProxyType({})  # and the variables that do


def choose_kernels(target: Target, flash_attn: bool | None, *, softcap: bool, windowed: bool) -> KernelChoice:
    software = target.software
    has_flash = software.has("flash-attn", beside=INFO.package) if flash_attn is None else flash_attn
    too_old = [card.name for card in target.cards if card.capability and card.capability < AMPERE]
    if has_flash and not too_old:
        source = "flash-attn is used, as you said" if flash_attn else f"{software.describe('flash-attn')} is used"
        return KernelChoice(("flash",), (f"{source}. Without it this split does not hold.",))

    fallback = _without_flash_attn(target, softcap=softcap, windowed=windowed)
    if has_flash is None and not too_old:
        assumption = (
            "Whether flash-attn is installed is unknown, so the split holds either way. "
            "--flash-attn or --no-flash-attn gives a longer context."
        )
        return KernelChoice((*fallback.kernels, "flash"), (assumption, *fallback.assumptions), flags=fallback.flags)
    warnings = fallback.warnings
    if has_flash:
        warnings += (
            f"flash-attn cannot run on the {too_old[0]}, so this plan is without it. Turn it off in the loader.",
        )
    assumptions = ("flash-attn is not used. With it this split does not hold.", *fallback.assumptions)
    return KernelChoice(fallback.kernels, assumptions, warnings, ("--no_flash_attn", *fallback.flags), fallback.env)


def _without_flash_attn(target: Target, *, softcap: bool, windowed: bool) -> KernelChoice:
    choice = _by_software(target, softcap=softcap, windowed=windowed)
    if "sdpa" not in choice.kernels or not _sdpa_fails(target):
        return choice
    warning = (
        "With cards from before and after Ampere, PyTorch picks an attention kernel that the older ones cannot run. "
        "So the plan is for unfused attention, and the loader has to run with EXLLAMA_NO_SDPA=1."
    )
    kernels = tuple("unfused" if kernel == "sdpa" else kernel for kernel in choice.kernels)
    flags = (*choice.flags, "--no_sdpa")
    return choice._replace(kernels=kernels, warnings=(warning,), flags=flags, env={"EXLLAMA_NO_SDPA": "1"})


def _sdpa_fails(target: Target) -> bool:
    """PyTorch picks its flash kernel by the current device: GPU 0 at first, and after an answer the head's card."""
    is_old = {(card.capability or AMPERE) < AMPERE for card in target.cards}
    return len(is_old) > 1 and target.platform != "windows"  # where it has no such kernel


def _by_software(target: Target, *, softcap: bool, windowed: bool) -> KernelChoice:
    software = target.software
    sdpa_is_off = software.is_switched_off("sdpa")
    torch_is_old = (software.version("torch") or _TORCH_WITH_SDPA) < _TORCH_WITH_SDPA
    in_torch = "unfused" if softcap or sdpa_is_off or torch_is_old else "sdpa"
    has_xformers = software.has("xformers", beside=INFO.package)
    if has_xformers:
        # arch_compat_overrides turns xformers off for these models, but not every program calls that.
        kernels = (in_torch, "xformers") if softcap or windowed else ("xformers",)
        return KernelChoice(kernels, (f"{software.describe('xformers')}, which is used where flash-attn is not.",))
    assumptions: tuple[str, ...] = ()
    if has_xformers is None:
        assumptions = ("xformers is taken to be absent. If it is there, add its release to --assume.",)
    return KernelChoice((in_torch,), assumptions, flags=("--no_xformers",))
