"""llama.cpp's own server, for which a plan's flags are written already."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from autosplit.api.result import Plan
from autosplit.hosts.pasting import LLAMA_SERVER, weights
from autosplit.hosts.pasting.host import Host, Spelling


class LlamaServer(Host):
    name, title, loaders, is_loaders_own = LLAMA_SERVER, "llama-server", ("llama.cpp",), True

    def spell(self, plan: Plan) -> Spelling:
        headers, options = plan._origin.model.headers, plan._origin.recipe.options
        program = [str(options[name]) for name in ("server", "subcommand") if name in options]  # from --llama-cpp
        spelling = Spelling(plan._origin.machine.platform, program or [self.title], list(plan.flags), dict(plan.env))
        spelling.warnings += companions_without_files(plan)
        if (repository := weights.repository(headers)) is None:
            spelling.model = ["-m", str(weights.local_path(headers, spelling.model_notes))]
        elif headers.revision != "main":  # -hf knows no other branch
            spelling.model = ["-mu", weights.address(headers)]
        else:
            spelling.model = ["-hf", repository, "-hff", weights.first_file(headers)]
            if not plan.vision:  # or the server loads the repository's projector, for which there is no room
                spelling.model.append("--no-mmproj")
        return spelling


def companions_without_files(plan: Plan) -> Iterator[str]:
    """Warnings for a draft or a projector that was planned from a snapshot, which knows only its file's name."""
    for flag, what in (("-md", "draft"), ("--mmproj", "projector")):
        if flag in plan.flags and not Path(file := plan.flags[plan.flags.index(flag) + 1]).is_absolute():
            yield f"The {what}'s weights are not on this machine. Put the place of their file where {file!r} stands."


HOST = LlamaServer
