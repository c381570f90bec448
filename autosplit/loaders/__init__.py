"""The table of loaders, and the choice among them.

Each loader's package has an `INFO`, and a module `loader` with a class `LOADER`. Only the chosen one's is imported.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from importlib import import_module

from autosplit.common.errors import AutosplitError, Unsupported, UnsupportedOption
from autosplit.common.text import close_match, listed
from autosplit.hardware.machine import CUDA, Card
from autosplit.loaders.contract.info import LoaderInfo
from autosplit.loaders.contract.loader import AnyLoader, CannotPlan
from autosplit.loaders.contract.settings import Target
from autosplit.profiler.model.spec import ModelSpec

_FOLDERS = {  # the preferred first, with the other names that people call each by
    "exllamav2": ("exllama2", "exl2"),
    "exllamav3": ("exllama3", "exl3"),
    "exllama": ("exllamav1", "exllama1"),
    "gptqmodel": (),
    "autogptq": (),
    "transformers": ("hf", "huggingface"),
    "llama_cpp": ("llamacpp", "llamaserver", "gguf"),
    "vllm": (),
}
_INFOS: dict[str, LoaderInfo] = {folder: import_module(f"{__name__}.{folder}").INFO for folder in _FOLDERS}
LOADERS = {info.name: info for info in _INFOS.values()}
# Of these we know which loaders read them. Of others, such as bitsandbytes, we only know what we can size.
_WELL_KNOWN_FORMATS = ("unquantized", "gptq", "awq", "exl2", "exl3", "gguf")


class _WrongCard(Unsupported):
    """The loader reads the model, but does not run on one of the cards. The message is a whole sentence."""

    def __init__(self, message: str, fixes: Sequence[str]) -> None:
        super().__init__(message)
        self.fixes = fixes


def loader_named(name: str) -> LoaderInfo:
    key = _key(name)
    for folder, info in _INFOS.items():
        names = (info.name, *_FOLDERS[folder])
        if key in names or (info.hf_variant is not None and key.removesuffix("hf") in names):
            return info
    raise AutosplitError(
        f"autosplit does not plan for {name!r}.{close_match(key, LOADERS)} --loader takes {listed(LOADERS, last='or')}."
    )


def is_hf_variant(name: str | None) -> bool:
    """Whether it names one of the web UI's variants that sample through transformers, such as ExLlamav2_HF."""
    return bool(name and _key(name).endswith("hf") and loader_named(name).hf_variant is not None)


def cards_of_programs(programs: Mapping[str, str]) -> list[Card]:
    """The cards that a loader's own program lists: the one in `programs`, by its option, or else the one on PATH."""
    from autosplit.loaders.llama_cpp import PROGRAM_OPTION
    from autosplit.loaders.llama_cpp.asking.listing import cards_of_program

    return cards_of_program(programs.get(PROGRAM_OPTION))


def _key(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())


def choose_loader(model: ModelSpec, name: str | None, target: Target, roles: Sequence[str] = ()) -> AnyLoader:
    """The one that is named, or else the best that can load `model` with companions in these `roles`."""
    wanted = loader_named(name) if name else None

    def rank(info: LoaderInfo) -> tuple[bool, ...]:
        # Unquantized weights are transformers' own format, and only a second one for the ExLlamas.
        native = model.format != "unquantized" or info.formats[0] == model.format
        installed = bool(target.software.release(info.package))
        has_mode = "tensor_parallel" in info.options or not target.tensor_parallel
        return info is wanted, model.format in info.formats, has_mode, not info.is_last_choice, installed, native

    refusals, able = [], []
    old_card: _WrongCard | None = None
    for info in sorted(LOADERS.values(), key=rank, reverse=True):
        try:
            loader = build_loader(info, model, target, roles)
        except CannotPlan:
            raise
        except _WrongCard as reason:
            if old_card is None and wanted in (None, info):
                old_card = reason
            continue
        except Unsupported as reason:
            refusals.append(_refusal(info, model, str(reason)))
            continue
        if wanted is None or info is wanted:
            return loader
        able.append(info.name)
    if old_card:
        fixes = [*old_card.fixes, f"use --loader {listed(able, last='or')}"] if able else old_card.fixes
        advice = ", or ".join(fixes) or "use a GGUF file of the model, with llama.cpp"
        raise Unsupported(f"{old_card} {advice[0].upper()}{advice[1:]}.")
    if able:
        raise UnsupportedOption(refusals[0], f"Use --loader {listed(able, last='or')}.")
    fix = "Try another quant" if model.format == "gguf" else "Plan a GGUF file of the model, or split this one by hand"
    raise Unsupported(
        f"{refusals[0]} autosplit plans it for no other loader. {fix}: `autosplit inspect` shows its sizes."
    )


def _refusal(info: LoaderInfo, model: ModelSpec, reason: str) -> str:
    """Only a reason that starts with "it" is a limit of the loader. Any other is ours, and the loader may do fine."""
    what = f"{model.name} ({model.format_label})"
    if reason.startswith("it "):
        return f"{info.title} cannot load {what}: {reason}."
    return f"autosplit cannot plan {what} for {info.title}: {reason}."


def build_loader(info: LoaderInfo, model: ModelSpec, target: Target, roles: Sequence[str] = ()) -> AnyLoader:
    """Raises Unsupported, with a reason that calls the loader "it"."""
    if model.format not in info.formats:
        formats = listed(name if name == "unquantized" else name.upper() for name in info.formats)
        if model.format in _WELL_KNOWN_FORMATS:
            raise Unsupported(f"it reads only {formats} weights")
        raise Unsupported(f"autosplit sizes only {formats} weights for it")
    if kinds := [kind.value for kind in model.unusual_mixers if kind not in info.mixers]:
        raise Unsupported(f"{model.architecture} uses {listed(kinds)}, which autosplit cannot size for it")
    for role in roles:
        if role not in info.options:
            raise Unsupported(f"autosplit does not plan --{role} for it")
    _check_cuda(info, target.cards)
    folder = next(folder for folder, each in _INFOS.items() if each is info)
    loader: AnyLoader = import_module(f"{__name__}.{folder}.loader").LOADER(model, target._replace(roles=roles))
    _check_cards(loader)
    return loader


def _check_cuda(info: LoaderInfo, cards: Sequence[Card]) -> None:
    others = [index for index, card in enumerate(cards) if card.backend != CUDA]
    if others and "rpc" not in info.options:  # the loader that has RPC is the one with other backends
        named = listed(f"GPU {index} ({cards[index].name})" for index in others)
        fixes = [f"leave GPU {listed(others)} out of --gpus"] if len(others) < len(cards) else []
        raise _WrongCard(f"autosplit plans {info.title} only on NVIDIA's cards, with CUDA, and not on {named}.", fixes)


def _check_cards(loader: AnyLoader) -> None:
    oldest, cards = loader.oldest_card, loader.target.cards
    if oldest is None or not (too_old := oldest.too_old(cards)):
        return
    named = listed(f"GPU {index} ({cards[index].name})" for index in too_old)
    major, minor = oldest.capability
    message = (
        f"{loader.info.title} does not run on {named}: {oldest.reason}, "
        f"so it needs compute capability {major}.{minor} or later."
    )
    has_other_cards = len(too_old) < len(cards)
    fixes = [f"leave GPU {listed(too_old)} out of CUDA_VISIBLE_DEVICES or --gpus"] if has_other_cards else []
    raise _WrongCard(message, fixes)
