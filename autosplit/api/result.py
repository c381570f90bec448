"""What `plan` and `check` return."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any

from autosplit.adapters.recipe import Recipe
from autosplit.api.origin import Origin, adapter_for, log
from autosplit.common.errors import AutosplitError
from autosplit.common.shell import command_line
from autosplit.solver.remedies import Remedy

if TYPE_CHECKING:
    from autosplit.adapters.base import Adapter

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
    share: float | None = None  # of each layer, under tensor parallelism


class _Applies(ABC):
    """The methods with which a program applies a plan to a model that it builds itself."""

    @property
    def load_kwargs(self) -> dict[str, Any]:
        """For the call that loads the weights. ExLlama v1 has none, and takes the split from its config."""
        return adapter_for(self._recipe()).load_kwargs()

    @property
    def cache_kwargs(self) -> dict[str, Any]:
        """For the loader's cache class. `make_cache` also picks the class."""
        return adapter_for(self._recipe()).cache_kwargs()

    def configure(self, config: Any) -> None:
        """Set `env`, and everything on the loader's config that the split depends on. May test peer copies."""
        self._adapter().configure(config)

    def finish(self, model: Any) -> None:
        """Check that the loaded model lies where it was planned, and see that it has the peer fix if it needs it."""
        self._adapter().finish(model)

    def make_cache(self, model: Any) -> Any:
        """ExLlamaV3 needs it before the load, the others after. None where `generate` makes its own."""
        return adapter_for(self._recipe()).make_cache(model)

    @abstractmethod
    def _recipe(self) -> Recipe: ...

    @abstractmethod
    def _adapter(self) -> Adapter: ...


@dataclass(frozen=True)
class DraftPlan(_Applies):
    split: str
    _origin: Origin = field(repr=False, compare=False)

    def _recipe(self) -> Recipe:
        return self._origin.recipe

    def _adapter(self) -> Adapter:
        return self._origin.adapter


@dataclass(frozen=True)
class Plan(_Applies):
    fits: bool
    problem: str | None  # why it does not fit
    model: str
    format: str
    loader: str
    context: int
    cache: str
    batch: int
    cache_tokens: int
    chunk: int | None  # None where a prompt is read in one pass
    gpu_layers: int | None  # these two are None unless the loader can leave a part in system RAM
    cpu_moe: int | None
    strategy: str
    vision: bool
    split: str | None  # for a loader that takes a map, the closest max_memory in GiB
    device_map: dict[str, int] | None
    max_memory: dict[int, str] | None
    draft_model: str | None
    draft_split: str | None
    flags: list[str]
    env: dict[str, str]
    peer_fix: bool  # whether the flags and the snippet carry it
    max_context: int
    model_max_context: int | None
    memory_max_context: int | None
    cache_bytes_per_token: int
    host_bytes: int
    gpus: list[GpuPlan]
    remedies: list[Remedy]
    assumptions: list[str]
    warnings: list[str]
    _origin: Origin = field(repr=False, compare=False)
    _from_profile: bool = field(default=False, repr=False)  # the split is the saved one, unchanged
    verified: bool = False
    mtp: bool = False
    override_tensor: str | None = None  # the tensors that do not go with their layer, as llama.cpp's -ot
    basis: str = "calculated"  # or "asked", where the loader's own program gave the figures
    tensor_parallel: bool = False
    tokens_per_second: float | None = None  # an estimate with an empty context, or None where it is unknown
    tokens_per_second_full: float | None = None  # likewise with a full one
    max_context_split: str | None = None
    faster: Remedy | None = None  # a clearly faster plan for the same context
    _uses_ram: bool = field(default=False, repr=False)  # for weights that every token reads
    _assumed_in_brief: Sequence[str] = field(default=(), repr=False, compare=False)

    @property
    def draft(self) -> DraftPlan | None:
        """To build the draft model from. Load that one first."""
        recipe = self._recipe().draft_recipe
        return (
            DraftPlan(self.draft_split, replace(self._origin, recipe=recipe)) if recipe and self.draft_split else None
        )

    def to_python(self) -> str:
        """A program that loads the model with this plan, without autosplit."""
        return adapter_for(self._recipe()).snippet()

    def _recipe(self) -> Recipe:
        if not self.fits:
            raise DoesNotFit(self)
        return self._origin.recipe

    def _adapter(self) -> Adapter:
        self._recipe()
        if "adapter" not in vars(self._origin):  # the warnings are logged only at the first use
            for warning in self.warnings:
                log().warning(warning)
        return self._origin.adapter

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        values = {each.name: getattr(self, each.name) for each in fields(self) if not each.name.startswith("_")}
        return {
            "schema_version": SCHEMA_VERSION,
            **values,
            "max_memory": self.max_memory and {str(card): size for card, size in self.max_memory.items()},
            "gpus": [asdict(gpu) for gpu in self.gpus],
            "remedies": [each.to_dict() for each in self.remedies],
            "faster": self.faster and self.faster.to_dict(),
        }


def remedy_in_one_line(remedy: Remedy) -> str:
    return f"{remedy.description}: {command_line(remedy.flags)}" if remedy.flags else remedy.description


class DoesNotFit(AutosplitError):
    """No split runs the model with these settings. `plan` shows the placement that comes closest."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.plan = plan
        self.remedies = plan.remedies

    def __str__(self) -> str:
        lines = (f"- {remedy_in_one_line(remedy)}" for remedy in self.remedies)
        return "\n".join([f"{self.plan.model} does not fit. {self.plan.problem}", *lines])
