"""The options that several commands share."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from typer import Argument, Option

from autosplit.loaders import LOADERS
from autosplit.text import listed

Model = Annotated[str, Argument(metavar="MODEL", help="A folder, a weights file, a hub id or a header snapshot.")]
OptionalModel = Annotated[
    str | None,
    Argument(
        metavar="MODEL", help="A folder, a weights file, a hub id or a header snapshot. By default, the profile's."
    ),
]
Save = Annotated[str | None, Option(metavar="NAME", help="Save the plan as a profile, for --profile.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object and nothing else.")]

_MACHINE, _SETTINGS, _MEMORY = "Machine and software", "Model settings", "Memory"


def _text(metavar: str, panel: str, text: str) -> Any:
    return Annotated[str | None, Option(metavar=metavar, rich_help_panel=panel, help=text, show_default=False)]


SHARED: dict[str, Any] = {
    "loader": _text(
        "NAME", _MACHINE, f"{listed(LOADERS, last='or')}. By default, what reads the model and is installed."
    ),
    "gpus": _text("CARDS", _MACHINE, "2x3090, 4090,3060, 24GB,12GB or a machine file. By default, this machine's."),
    "platform": _text("NAME", _MACHINE, "linux, windows or wsl2, for described cards."),
    "python": _text("PATH", _MACHINE, "The interpreter that runs the loader, to find its releases."),
    "assume": _text("RELEASES", _MACHINE, "Those releases outright: torch=2.0,flash-attn=none."),
    "flash_attn": Annotated[
        bool | None,
        Option(rich_help_panel=_MACHINE, help="Whether the loader uses flash-attn. Detected.", show_default=False),
    ],
    "peer_fix": Annotated[
        bool | None,
        Option(
            rich_help_panel=_MACHINE,
            help="Copy between cards through the host. By default, unless a test found direct copies good.",
            show_default=False,
        ),
    ],
    "profile": _text("NAME", _SETTINGS, "Start from a saved profile, by name or path. Other options override it."),
    "revision": _text("BRANCH", _SETTINGS, "The branch, tag or commit of a hub id."),
    "context": _text("TOKENS", _SETTINGS, "8192 or 32k. Never lowered."),
    "cache": _text("TYPE", _SETTINGS, "fp16 (the default), fp8, q8, q6 or q4. ExLlamaV3: q2 to q8, or q8_q4."),
    "batch": _text("N", _SETTINGS, "Simultaneous sequences. 1 by default."),
    "cache_tokens": _text("TOKENS", _SETTINGS, "The cache's size, if not batch x context."),
    "chunk": _text("TOKENS", _SETTINGS, "Tokens per forward pass. 2048 by default; llama.cpp's ubatch, 512."),
    "gpu_layers": _text("N", _SETTINGS, "llama.cpp: layers on the cards, with the head as one. All by default."),
    "cpu_moe": _text("N", _SETTINGS, "llama.cpp: layers whose experts stay on the host, or all."),
    "draft": _text("MODEL", _SETTINGS, "A draft model, to plan together with the main one."),
    "vision": Annotated[
        bool | None, Option("--vision", rich_help_panel=_SETTINGS, help="Plan the model's vision tower too.")
    ],
    "tensor_parallel": Annotated[
        bool | None, Option("--tensor-parallel", "--tensor_parallel", "--enable-tp", "--enable_tp", hidden=True)
    ],
    "reserve": _text("SIZES", _MEMORY, "Memory to leave free: one size, or one per card (1GB,0)."),
    "reserve_last": _text("SIZE", _MEMORY, "More to leave free on the last card used."),
    "overhead": _text("SIZES", _MEMORY, "What CUDA takes per card outside PyTorch's allocator."),
    "pinned_limit": _text("SIZE", _MEMORY, "The most host memory that can be pinned. WSL2 limits it."),
    "strategy": _text("NAME", _MEMORY, "balanced (fewest cards, even room), speed (fastest first) or spread (all)."),
}

Command = Callable[..., None]


def with_options(*names: str) -> Callable[[Command], Command]:
    """Give a command the shared options (all, or those named), gathered in its `options` argument."""
    names = names or tuple(SHARED)

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gathered(**arguments: Any) -> None:
            options = {name: value for name in names if (value := arguments.pop(name)) is not None}
            command(options=options, **arguments)

        own = [p for p in inspect.signature(command, eval_str=True).parameters.values() if p.name != "options"]
        keyword = inspect.Parameter.KEYWORD_ONLY
        parameters = [*own, *(inspect.Parameter(n, keyword, default=None, annotation=SHARED[n]) for n in names)]
        gathered.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        gathered.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return gathered

    return decorate
