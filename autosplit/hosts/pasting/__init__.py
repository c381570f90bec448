"""`plan --for HOST`: a plan that is made for what a host does, and spelled in its words.

Each host has a module with a class `HOST`. Only the chosen one's is imported.
"""

from __future__ import annotations

import re
from importlib import import_module

from autosplit.common.errors import AutosplitError
from autosplit.common.text import close_match, listed
from autosplit.hosts.pasting.host import Host

WEBUI, TABBYAPI, LLAMA_SERVER, KOBOLDCPP = "webui", "tabbyapi", "llama-server", "koboldcpp"
LLAMA_CPP_PYTHON, VLLM = "llama-cpp-python", "vllm"
_SPELLINGS = {  # in lower case, and with only letters
    WEBUI: ("webui", "textgenerationwebui", "textgenwebui", "textgen", "tgw", "oobabooga", "ooba"),
    TABBYAPI: ("tabbyapi", "tabby"),
    LLAMA_SERVER: ("llamaserver", "llamacpp", "llamacppserver", "llamaserve"),
    KOBOLDCPP: ("koboldcpp", "kobold", "kcpp"),
    LLAMA_CPP_PYTHON: ("llamacpppython", "llamacpppy"),
    VLLM: ("vllm", "vllmserve"),
}
_WITHOUT_SPLIT = {"ollama": "Ollama", "lmstudio": "LM Studio"}


def host_named(given: str) -> Host:
    key = re.sub(r"[\s._-]", "", given.lower())
    for name, spellings in _SPELLINGS.items():
        if key in spellings:
            host: Host = import_module(f"{__name__}.{name.replace('-', '_')}").HOST()
            return host
    if key in _WITHOUT_SPLIT:
        raise AutosplitError(
            f"{_WITHOUT_SPLIT[key]} takes no split that autosplit could print. Plan without --for: "
            "docs/settings.md says which of the settings carry over, and where to enter them."
        )
    raise AutosplitError(
        f"autosplit knows no host {given!r}.{close_match(given, _SPELLINGS)} "
        f"--for takes {listed(_SPELLINGS, last='or')}."
    )
