"""The table of options. It gives the library's keywords, the command's flags, a profile's keys and a remedy's flags."""

import os
from collections.abc import Callable, Mapping, Sequence
from numbers import Number
from typing import Annotated, Any, Literal, NamedTuple, TypedDict

from autosplit.common.progress import Progress
from autosplit.common.text import listed
from autosplit.hardware.rpc_addresses import parse_servers
from autosplit.loaders import LOADERS
from autosplit.options import values
from autosplit.options.values import Size

PathLike = str | os.PathLike[str]


class ValueKind(NamedTuple):
    metavar: str | None  # None for a switch
    accepts: tuple[type, ...] = (str, os.PathLike)  # from Python. Anything else is a TypeError
    parse: Callable[[Any, str], Any] | None = None  # None leaves the value as it is
    stored_as: Any = str  # its type in a profile


class Option(NamedTuple):
    kind: ValueKind
    help: str  # empty hides the option
    spellings: tuple[str, ...] = ()  # on the command line, if not just its name
    saved: bool = False  # a profile keeps it among its settings
    role: str | None = None  # of the member that it adds to the deployment
    repeats: bool = False  # on the command line it may be given several times, and its values add up
    about_cards: bool = False  # it is not about the model, so it also applies where a host sets that up
    is_program: bool = False  # it names a loader's own program


_NUMBERS = (str, Number)
_SWITCH = ValueKind(None, (int,), values.switch, bool)
_TOKENS = ValueKind("TOKENS", _NUMBERS, values.count, int | str)
_COUNT = _TOKENS._replace(metavar="N")
_LAYERS = _COUNT._replace(parse=values.layers_or_auto)
SIZE = ValueKind("SIZE", _NUMBERS, values.size, str | float)
SIZES = ValueKind("SIZES", (Sequence, Number, os.PathLike), None, str | float)  # one, or one for each card


class Options(TypedDict, total=False):
    """Keyword arguments that mirror the command's options. None is the same as leaving one out."""

    loader: Annotated[
        str | None,
        Option(ValueKind("NAME"), f"{listed(LOADERS, last='or')}. By default, what reads the model and is installed."),
    ]
    gpus: Annotated[
        PathLike | Sequence[str] | None,
        Option(
            ValueKind("CARDS", (Sequence, Number, os.PathLike)),
            "2x3090, 4090,3060, 24GB,12GB or a machine file. By default, this machine's.",
        ),
    ]
    rpc: Annotated[
        str | Sequence[str] | None,
        Option(
            ValueKind("HOST:PORT", (Sequence,), parse_servers),
            "llama.cpp: an RPC server to ask for its cards, or HOST:PORT=CARDS to describe them. Repeatable.",
            repeats=True,
            about_cards=True,  # a profile keeps the servers with its cards, and never has us contact them
        ),
    ]
    platform: Annotated[str | None, Option(ValueKind("NAME"), "linux, windows or wsl2, for described cards.")]
    python: Annotated[
        PathLike | None,
        Option(ValueKind("PATH"), "The interpreter that runs the loader, to find its releases.", saved=True),
    ]
    llama_cpp: Annotated[
        PathLike | None,
        Option(
            ValueKind("PATH"),
            "Your llama.cpp, to ask for its buffers: its folder or a program. By default, on PATH if it is needed.",
            about_cards=True,
            is_program=True,  # not saved: a profile may be someone else's, and must not make us run a program
        ),
    ]
    assume: Annotated[
        str | Mapping[str, str] | None,
        Option(
            ValueKind("RELEASES", (str, Mapping)), "Those releases outright: torch=2.0,flash-attn=none.", saved=True
        ),
    ]
    flash_attn: Annotated[
        bool | None,
        Option(_SWITCH, "Whether the loader uses flash-attn. Detected.", ("--flash-attn/--no-flash-attn",), saved=True),
    ]
    peer_fix: Annotated[
        bool | Literal["auto"] | None,
        Option(
            ValueKind(None, _NUMBERS, values.peer_fix, bool | Literal["auto"]),
            "Copy between cards through system RAM. By default, unless a test found direct copies good.",
            ("--peer-fix/--no-peer-fix",),
            saved=True,
            about_cards=True,
        ),
    ]
    profile: Annotated[
        PathLike | None,
        Option(ValueKind("NAME"), "Start from a saved profile, by name or path. Other options override it."),
    ]
    revision: Annotated[str | None, Option(ValueKind("BRANCH"), "The branch, tag or commit of a hub id.")]
    quant: Annotated[
        str | None, Option(ValueKind("NAME", (str,)), "One of the quants in a folder or a repository, such as Q4_K_M.")
    ]
    context: Annotated[int | str | None, Option(_TOKENS, "8192 or 32k. Never lowered.", saved=True)]
    cache: Annotated[
        str | None,
        Option(
            ValueKind("TYPE", _NUMBERS),
            "fp16 (the default), fp8, q8, q6 or q4. ExLlamaV3: q2 to q8, or q8_q4. llama.cpp: also q8_0/q4_0.",
            saved=True,
        ),
    ]
    batch: Annotated[int | str | None, Option(_COUNT, "Simultaneous sequences. 1 by default.", saved=True)]
    cache_tokens: Annotated[int | str | None, Option(_TOKENS, "The cache's size, if not batch x context.", saved=True)]
    chunk: Annotated[
        int | str | None,
        Option(_TOKENS, "Tokens per forward pass. 2048 by default; llama.cpp's ubatch, 512.", saved=True),
    ]
    max_num_seqs: Annotated[
        int | str | None,
        Option(_COUNT, "vLLM: requests at once, however short. 256 by default; 32 with recurrent layers.", saved=True),
    ]
    enforce_eager: Annotated[
        bool | None, Option(_SWITCH, "vLLM: no compilation and no CUDA graphs.", ("--enforce-eager",), saved=True)
    ]
    gpu_layers: Annotated[
        int | str | None,
        Option(
            _LAYERS._replace(parse=values.layers_or_all),
            "llama.cpp: layers on the cards, with the head as one, or auto. All by default.",
            saved=True,
        ),
    ]
    cpu_moe: Annotated[
        int | str | bool | None,
        Option(
            _LAYERS, "llama.cpp, ExLlamaV3: layers whose experts stay in RAM, all, or auto for the fewest.", saved=True
        ),
    ]
    override_tensor: Annotated[
        str | None,
        Option(ValueKind("PATTERNS", (str,)), "llama.cpp: its -ot, as in exps=CPU.", saved=True),
    ]
    ram: Annotated[
        Size | None, Option(SIZE, "System RAM that is available. Detected on this machine.", about_cards=True)
    ]
    ram_bandwidth: Annotated[
        float | str | None,
        Option(
            ValueKind("GB/S", _NUMBERS, values.bandwidth),
            "Of system RAM, for the speed. 70 by default.",
        ),
    ]
    draft: Annotated[
        PathLike | None,
        Option(ValueKind("MODEL"), "A draft model, to plan together with the main one.", role="draft"),
    ]
    mtp: Annotated[
        bool | None, Option(_SWITCH, "Draft with the model's own prediction layers.", ("--mtp",), saved=True)
    ]
    vision: Annotated[
        bool | None,
        Option(_SWITCH, "Plan the model's vision tower or projector too.", ("--vision",), saved=True, role="vision"),
    ]
    mmproj: Annotated[
        PathLike | None,
        Option(
            ValueKind("FILE"), "llama.cpp: the projector, if not the one beside the model.", saved=True, role="vision"
        ),
    ]
    tensor_parallel: Annotated[
        bool | None,
        Option(
            _SWITCH,
            "llama.cpp, ExLlamaV3, vLLM: every card holds a share of every layer.",
            ("--tensor-parallel/--no-tensor-parallel", "--enable-tp", "--enable_tp"),
            saved=True,
        ),
    ]
    reserve: Annotated[
        Size | Sequence[Size] | None,
        Option(SIZES, "Memory to leave free: one size, or one per card (1GB,0).", saved=True, about_cards=True),
    ]
    reserve_last: Annotated[
        Size | None, Option(SIZE, "More to leave free on the last card used.", saved=True, about_cards=True)
    ]
    overhead: Annotated[
        Size | Sequence[Size] | None,
        Option(SIZES, "What CUDA takes per card outside PyTorch's allocator.", saved=True, about_cards=True),
    ]
    pinned_limit: Annotated[
        Size | None, Option(SIZE, "The most system RAM that can be pinned. WSL2 limits it.", saved=True)
    ]
    strategy: Annotated[
        str | None,
        Option(
            ValueKind("NAME", parse=values.strategy),
            "balanced (fewest cards, even room), speed (fastest first) or spread (all).",
            saved=True,
            about_cards=True,
        ),
    ]
    only_gpu: Annotated[
        int | str | None,
        Option(_COUNT._replace(parse=values.card_number), "Put no layers on any card but this one.", saved=True),
    ]
    progress: Progress | None  # only the library has this


OPTIONS: dict[str, Option] = {
    name: hint.__metadata__[0] for name, hint in Options.__annotations__.items() if hasattr(hint, "__metadata__")
}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")
