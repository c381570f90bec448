"""What `plan` and `check` return."""

from __future__ import annotations

from dataclasses import asdict, dataclass, fields
from typing import Any

from autosplit.errors import AutosplitError
from autosplit.solver.remedies import Remedy

SCHEMA_VERSION = 1


@dataclass(frozen=True)
class GpuPlan:
    """One card at the worst moment, in bytes."""

    index: int
    uuid: str | None
    name: str
    layers: int  # attention blocks
    contents: str  # for people, as in "41-79, head"
    available_bytes: int
    weights_bytes: int
    cache_bytes: int
    working_bytes: int
    overhead_bytes: int
    peak_bytes: int  # the four above
    reserve_bytes: int
    headroom_bytes: int  # negative when short


@dataclass(frozen=True)
class Plan:
    fits: bool
    problem: str | None  # why not
    model: str
    format: str
    loader: str
    context: int
    cache: str
    batch: int
    cache_tokens: int
    chunk: int
    strategy: str
    split: str | None
    flags: list[str]
    env: dict[str, str]
    max_context: int
    model_max_context: int | None
    memory_max_context: int | None
    cache_bytes_per_token: int
    host_bytes: int
    gpus: list[GpuPlan]
    remedies: list[Remedy]
    assumptions: list[str]
    warnings: list[str]

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {
            "schema_version": SCHEMA_VERSION,
            **values,
            "draft_split": None,
            "gpus": [asdict(gpu) for gpu in self.gpus],
            "remedies": [{"description": each.description, "flags": list(each.flags)} for each in self.remedies],
        }


class DoesNotFit(AutosplitError):
    """No split runs the model with these settings. `plan` shows the placement that comes closest."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.plan = plan
        self.remedies = plan.remedies

    def __str__(self) -> str:
        lines = (f"- {each.description}" + f": {' '.join(each.flags)}" * bool(each.flags) for each in self.remedies)
        return "\n".join([f"{self.plan.model} does not fit. {self.plan.problem}", *lines])
