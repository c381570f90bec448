"""The table of loaders, and the choice among them. Nothing is read."""

from __future__ import annotations

import re
from importlib import import_module
from typing import NamedTuple, cast

from autosplit.common.errors import AutosplitError, OptionError
from autosplit.common.text import close_match, listed
from autosplit.loaders.base import Loader, Target, Unsupported
from autosplit.profiler.model.spec import ModelSpec


class Row(NamedTuple):
    """Enough to choose a loader, so that only the chosen one is imported."""

    module: str
    class_name: str
    package: str
    formats: tuple[str, ...]  # its own first

    @property
    def loader(self) -> type[Loader]:
        return cast(type[Loader], getattr(import_module(f"{__name__}.{self.module}"), self.class_name))


LOADERS = {  # the preferred first
    "exllamav2": Row("exllamav2", "ExLlamaV2", "exllamav2", ("exl2", "gptq", "unquantized")),
    "exllamav3": Row("exllamav3", "ExLlamaV3", "exllamav3", ("exl3", "unquantized")),
    "exllama": Row("exllama", "ExLlama", "exllama", ("gptq",)),
    "gptqmodel": Row("gptqmodel", "GPTQModel", "gptqmodel", ("gptq", "awq")),
    "autogptq": Row("autogptq", "AutoGPTQ", "auto-gptq", ("gptq",)),
    "transformers": Row("transformers", "Transformers", "transformers", ("unquantized", "gptq", "awq")),
    "llama.cpp": Row("llama_cpp", "LlamaCpp", "llama-cpp", ("gguf",)),
}
_ALIASES = {
    **dict.fromkeys(["exllamav1", "exllama1"], "exllama"),
    **dict.fromkeys(["exllama2", "exl2"], "exllamav2"),
    **dict.fromkeys(["exllama3", "exl3"], "exllamav3"),
    **dict.fromkeys(["hf", "huggingface"], "transformers"),
    **dict.fromkeys(["llamacpp", "llamaserver", "gguf"], "llama.cpp"),
}


def loader_named(name: str) -> type[Loader]:
    key = re.sub(r"[\s_-]", "", name.lower())
    if row := LOADERS.get(_ALIASES.get(key, key)):
        return row.loader
    hint = " `autosplit run` does plan for the web UI's _HF variants." if key.endswith("hf") else ""
    hint = hint or close_match(key, LOADERS)
    raise AutosplitError(f"autosplit does not plan for {name!r}.{hint} --loader takes {listed(LOADERS, last='or')}.")


def choose_loader(checkpoint: ModelSpec, name: str | None, target: Target, *needs: str) -> tuple[Loader, str | None]:
    """The loader, and a sentence on why, if the choice was ours. `needs` are "draft" and "vision"."""
    wanted, software = loader_named(name) if name else None, target.software

    def rank(each: Row) -> tuple[bool, ...]:
        # Plain weights are transformers' own format, and the ExLlamas' only by the way.
        native = checkpoint.format != "unquantized" or each.formats[0] == checkpoint.format
        other = wanted is None or each is not LOADERS[wanted.name]
        return other, checkpoint.format not in each.formats, not software.release(each.package), not native

    refusals, able = [], []
    for row in sorted(LOADERS.values(), key=rank):
        try:
            loader = _build(row, checkpoint, target, needs)
        except Unsupported as reason:
            refusals.append(f"{row.loader.title} cannot load {checkpoint.name} ({checkpoint.format_label}): {reason}.")
            continue
        if wanted is None or row.loader is wanted:
            why = "is installed and reads" if software.release(loader.package) else "reads"
            return (
                loader,
                None if wanted else f"The loader is {loader.title}, which {why} this model. --loader sets it.",
            )
        able.append(loader.name)
    if able:
        raise OptionError(refusals[0], f"Use --loader {listed(able, last='or')}.")
    raise AutosplitError(
        f"{refusals[0]} No loader that autosplit plans for can. `autosplit inspect` shows the weights."
    )


def _build(row: Row, checkpoint: ModelSpec, target: Target, needs: tuple[str, ...]) -> Loader:
    loader = row.loader
    if checkpoint.format not in row.formats:
        formats = (name if name == "unquantized" else name.upper() for name in row.formats)
        raise Unsupported(f"it reads only {listed(formats)} weights")
    if schemes := [scheme.value for scheme in checkpoint.unsized_attention if scheme not in loader.schemes]:
        raise Unsupported(f"{checkpoint.architecture} uses {listed(schemes)}, which autosplit cannot size for it")
    for need in needs:
        if not getattr(loader, f"takes_{need}"):
            raise Unsupported(f"autosplit does not plan --{need} for it")
    return loader(checkpoint, target)
