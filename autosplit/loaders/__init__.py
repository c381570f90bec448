"""The table of loaders, and the choice among them. No loader is imported here, and nothing is read."""

from __future__ import annotations

import re

from autosplit.errors import AutosplitError
from autosplit.loaders.autogptq import AutoGPTQ
from autosplit.loaders.base import Loader, Target, Unsupported
from autosplit.loaders.exllama import ExLlama
from autosplit.loaders.exllamav2 import ExLlamaV2
from autosplit.loaders.exllamav3 import ExLlamaV3
from autosplit.loaders.gptqmodel import GPTQModel
from autosplit.loaders.llama_cpp import LlamaCpp
from autosplit.loaders.transformers import Transformers
from autosplit.profiler.checkpoint import Checkpoint
from autosplit.text import close_match, listed

_PREFERRED_FIRST = (ExLlamaV2, ExLlamaV3, ExLlama, GPTQModel, AutoGPTQ, Transformers, LlamaCpp)
LOADERS: dict[str, type[Loader]] = {loader.name: loader for loader in _PREFERRED_FIRST}
_ALIASES = {
    **dict.fromkeys(["exllamav1", "exllama1"], "exllama"),
    **dict.fromkeys(["exllama2", "exl2"], "exllamav2"),
    **dict.fromkeys(["exllama3", "exl3"], "exllamav3"),
    **dict.fromkeys(["hf", "huggingface"], "transformers"),
    **dict.fromkeys(["llamacpp", "llamaserver", "gguf"], "llama.cpp"),
}


def loader_named(name: str) -> type[Loader]:
    key = re.sub(r"[\s_-]", "", name.lower())
    if loader := LOADERS.get(_ALIASES.get(key, key)):
        return loader
    hint = " `autosplit run` does plan for the web UI's _HF variants." if key.endswith("hf") else ""
    hint = hint or close_match(key, LOADERS)
    raise AutosplitError(f"autosplit does not plan for {name!r}.{hint} --loader takes {listed(LOADERS, last='or')}.")


def choose_loader(checkpoint: Checkpoint, name: str | None, target: Target, *needs: str) -> tuple[Loader, str | None]:
    """The loader, and a sentence on why, if the choice was ours. `needs` are "draft" and "vision"."""
    wanted, software = loader_named(name) if name else None, target.software

    def rank(each: type[Loader]) -> tuple[bool, ...]:
        # Plain weights are transformers' own format, and the ExLlamas' only by the way.
        native = checkpoint.format != "unquantized" or each.formats[0] == checkpoint.format
        return each is not wanted, checkpoint.format not in each.formats, not software.release(each.package), not native

    refusals, able = [], []
    for candidate in sorted(LOADERS.values(), key=rank):
        try:
            loader = _build(candidate, checkpoint, target, needs)
        except Unsupported as reason:
            refusals.append(f"{candidate.title} cannot load {checkpoint.name} ({checkpoint.format_label}): {reason}.")
            continue
        if wanted is None or candidate is wanted:
            why = "is installed and reads" if software.release(loader.package) else "reads"
            return (
                loader,
                None if wanted else f"The loader is {loader.title}, which {why} this model. --loader sets it.",
            )
        able.append(candidate.name)
    if able:
        raise AutosplitError(f"{refusals[0]} Use --loader {listed(able, last='or')}.")
    raise AutosplitError(
        f"{refusals[0]} No loader that autosplit plans for can. `autosplit inspect` shows the weights."
    )


def _build(loader: type[Loader], checkpoint: Checkpoint, target: Target, needs: tuple[str, ...]) -> Loader:
    if checkpoint.format not in loader.formats:
        formats = (name if name == "unquantized" else name.upper() for name in loader.formats)
        raise Unsupported(f"it reads only {listed(formats)} weights")
    if schemes := [scheme.value for scheme in checkpoint.unsized_attention if scheme not in loader.schemes]:
        raise Unsupported(f"{checkpoint.architecture} uses {listed(schemes)}, which autosplit cannot size for it")
    for need in needs:
        if not getattr(loader, f"takes_{need}"):
            raise Unsupported(f"autosplit does not plan --{need} for it")
    return loader(checkpoint, target)
