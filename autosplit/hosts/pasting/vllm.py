"""`vllm serve`, for which a plan's flags are written already."""

from __future__ import annotations

from autosplit.api.result import Plan
from autosplit.hosts.pasting import VLLM, weights
from autosplit.hosts.pasting.host import Host, Spelling
from autosplit.loaders import LOADERS
from autosplit.profiler.model.spec import ModelSpec


class Vllm(Host):
    name, title, loaders, is_loaders_own = VLLM, "vLLM", ("vllm",), True

    def spell(self, plan: Plan) -> Spelling:
        headers, program = plan._origin.model.headers, list(LOADERS[plan.loader].command)
        spelling = Spelling("linux", program, list(plan.flags), dict(plan.env), is_linux_only=True)
        repository = weights.repository(headers)
        if repository is None or headers.hub_folder:  # it reads only the top of a repository
            spelling.model = [str(weights.local_path(headers, spelling.model_notes))]
        elif headers.revision == "main":
            spelling.model = [repository]
        else:
            spelling.model = [repository, "--revision", str(headers.revision)]
        return spelling

    def wrong_format(self, model: ModelSpec) -> str:
        return f"autosplit does not plan {model.name} ({model.format_label}) for vLLM. Leave --for out."


HOST = Vllm
