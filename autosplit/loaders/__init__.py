"""The table of loaders, and the choice among them. No loader is imported here, and nothing is read."""

from __future__ import annotations

import re

from autosplit.errors import AutosplitError
from autosplit.loaders.base import Loader, Unsupported
from autosplit.loaders.exllama import ExLlama
from autosplit.loaders.exllamav2 import ExLlamaV2
from autosplit.profiler.checkpoint import Checkpoint
from autosplit.software import Software
from autosplit.text import close_match, listed

LOADERS: dict[str, type[Loader]] = {loader.name: loader for loader in (ExLlamaV2, ExLlama)}  # the preferred first
_ALIASES = {"exllamav1": "exllama", "exllama1": "exllama", "exllama2": "exllamav2", "exl2": "exllamav2"}


def loader_named(name: str) -> type[Loader]:
    key = re.sub(r"[\s_-]", "", name.lower())
    if loader := LOADERS.get(_ALIASES.get(key, key)):
        return loader
    hint = " The web UI's _HF variants allocate more than the plain loaders." if key.endswith("hf") else ""
    hint = hint or ("" if key == "exllamav3" else close_match(key, LOADERS))
    raise AutosplitError(f"autosplit does not plan for {name!r}.{hint} --loader takes {listed(LOADERS, last='or')}.")


def choose_loader(checkpoint: Checkpoint, name: str | None, software: Software) -> tuple[Loader, str | None]:
    """The loader, and a sentence on why, if the choice was ours."""
    wanted = loader_named(name) if name else None
    if schemes := checkpoint.unsized_attention:
        raise AutosplitError(
            f"{checkpoint.name} ({checkpoint.architecture}) uses {listed(scheme.value for scheme in schemes)}. "
            f"autosplit cannot size that cache, and {listed(loader.title for loader in LOADERS.values())} "
            "cannot run it. `autosplit inspect` still shows the weights."
        )
    refusals = []
    for candidate in sorted(LOADERS.values(), key=lambda each: (each is not wanted, not software.release(each.name))):
        try:
            if checkpoint.format not in candidate.formats:
                formats = (name if name == "unquantized" else name.upper() for name in candidate.formats)
                raise Unsupported(f"it reads only {listed(formats)} weights")
            loader = candidate(checkpoint)
        except Unsupported as reason:
            refusals.append(f"{candidate.title} cannot load {checkpoint.name} ({checkpoint.format_label}): {reason}.")
            continue
        if wanted and candidate is not wanted:
            raise AutosplitError(f"{refusals[0]} Use --loader {candidate.name}.")
        why = "is installed and reads" if software.release(loader.name) else "reads"
        return loader, None if wanted else f"The loader is {loader.title}, which {why} this model. --loader sets it."
    raise AutosplitError(f"{refusals[0]} No loader that autosplit plans for can: use an EXL2 version if there is one.")
