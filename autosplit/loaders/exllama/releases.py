"""Which attention kernel ExLlama runs. That depends on the release of PyTorch, and not on its own."""

from __future__ import annotations

from autosplit.loaders.software import Software

_FUSES_MASKED_ATTENTION = (2, 1)


def attention_kernels(software: Software) -> tuple[tuple[str, ...], str]:
    """The attention kernels that may run, and the assumption in words."""
    torch = software.version("torch")
    if not torch:
        return ("unfused", "sdpa"), (
            "The PyTorch release is unknown, so the split also holds for the unfused attention of torch 2.0. "
            "Give --python, or the release as in --assume torch=2.4, to free that memory."
        )
    if torch >= _FUSES_MASKED_ATTENTION:
        return ("sdpa",), f"{software.describe('torch')}, which runs fused attention."
    return ("unfused",), f"{software.describe('torch')}, which runs unfused attention."
