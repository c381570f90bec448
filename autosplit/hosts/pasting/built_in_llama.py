"""What the hosts share that have llama.cpp built in as a library, and so run no llama-server."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from autosplit.api.hosted import Hosted
from autosplit.api.request import Request
from autosplit.common.errors import Unsupported
from autosplit.hosts.pasting.host import Host, hosted_with
from autosplit.loaders.software import Software
from autosplit.options import Options, flag_of, value_of

INSTEAD = "use --for llama-server"
_UNPLANNED = ("draft", "mtp", "vision", "mmproj", "tensor_parallel", "rpc")
_ONLY_FOR_THE_SERVER = ("A projector lies beside the model", "Despite the file's RoPE scaling, llama-server")


class BuiltInLlama(Host):
    loaders, split_separator = ("llama.cpp",), " "

    def refusals(self, options: Options) -> Iterator[str]:
        unplanned = [name for name in _UNPLANNED if options.get(name)]
        if value_of(options, "batch") not in (None, 1):
            unplanned.append("batch")
        for name in unplanned:
            yield f"autosplit does not plan {flag_of(name)} for {self.title}. Leave it out, or {INSTEAD}."

    def check(self, request: Request) -> None:
        if request.loader.basis == "asked":
            raise Unsupported(
                f"autosplit does not calculate {request.loader.name}, and cannot ask the llama.cpp inside "
                f"{self.title} about it. Instead, {INSTEAD}."
            )
        for index, card in enumerate(request.machine.cards):
            if not card.is_local_cuda:
                raise Unsupported(
                    f"autosplit plans {self.title} only on this machine's NVIDIA cards, with CUDA, and not on "
                    f"GPU {index} ({card.name}). Leave that card out, or {INSTEAD}."
                )

    def reworded(self, warning: str) -> str | None:
        return None if warning.startswith(_ONLY_FOR_THE_SERVER) else warning


def without_prompt_cache(software: Software, **settings: Any) -> Hosted:
    """Only llama-server keeps earlier prompts in system RAM by default."""
    return hosted_with(software, {"prompt_cache": 0, "checkpoints": 0, **settings})
