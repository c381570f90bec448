"""The options that several commands share, as a table."""

from __future__ import annotations

from typing import NamedTuple

from autosplit.common.text import listed
from autosplit.loaders import LOADERS


class Flag(NamedTuple):
    metavar: str | None  # None for a switch
    help: str  # none hides it
    spellings: tuple[str, ...] = ()  # if not just its name


SHARED = {
    "loader": Flag("NAME", f"{listed(LOADERS, last='or')}. By default, what reads the model and is installed."),
    "gpus": Flag("CARDS", "2x3090, 4090,3060, 24GB,12GB or a machine file. By default, this machine's."),
    "platform": Flag("NAME", "linux, windows or wsl2, for described cards."),
    "python": Flag("PATH", "The interpreter that runs the loader, to find its releases."),
    "assume": Flag("RELEASES", "Those releases outright: torch=2.0,flash-attn=none."),
    "flash_attn": Flag(None, "Whether the loader uses flash-attn. Detected.", ("--flash-attn/--no-flash-attn",)),
    "peer_fix": Flag(
        None,
        "Copy between cards through the host. By default, unless a test found direct copies good.",
        ("--peer-fix/--no-peer-fix",),
    ),
    "profile": Flag("NAME", "Start from a saved profile, by name or path. Other options override it."),
    "revision": Flag("BRANCH", "The branch, tag or commit of a hub id."),
    "context": Flag("TOKENS", "8192 or 32k. Never lowered."),
    "cache": Flag("TYPE", "fp16 (the default), fp8, q8, q6 or q4. ExLlamaV3: q2 to q8, or q8_q4."),
    "batch": Flag("N", "Simultaneous sequences. 1 by default."),
    "cache_tokens": Flag("TOKENS", "The cache's size, if not batch x context."),
    "chunk": Flag("TOKENS", "Tokens per forward pass. 2048 by default; llama.cpp's ubatch, 512."),
    "gpu_layers": Flag("N", "llama.cpp: layers on the cards, with the head as one. All by default."),
    "cpu_moe": Flag("N", "llama.cpp: layers whose experts stay on the host, or all."),
    "draft": Flag("MODEL", "A draft model, to plan together with the main one."),
    "vision": Flag(None, "Plan the model's vision tower too.", ("--vision",)),
    "tensor_parallel": Flag(None, "", ("--tensor-parallel", "--tensor_parallel", "--enable-tp", "--enable_tp")),
    "reserve": Flag("SIZES", "Memory to leave free: one size, or one per card (1GB,0)."),
    "reserve_last": Flag("SIZE", "More to leave free on the last card used."),
    "overhead": Flag("SIZES", "What CUDA takes per card outside PyTorch's allocator."),
    "pinned_limit": Flag("SIZE", "The most host memory that can be pinned. WSL2 limits it."),
    "strategy": Flag("NAME", "balanced (fewest cards, even room), speed (fastest first) or spread (all)."),
}
