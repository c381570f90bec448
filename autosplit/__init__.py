"""Find the GPU split that loads a quantized language model the first time. Submodules are private."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from autosplit.api.loading import Loaded, load
    from autosplit.api.planning import check, plan
    from autosplit.api.resolving import resolve_split
    from autosplit.api.result import DoesNotFit, DraftPlan, GpuPlan, Plan
    from autosplit.api.saving import load_profile, save_profile
    from autosplit.api.verification import GpuMeasurement, PeerCopy, Verification, verify
    from autosplit.common.errors import AutosplitError
    from autosplit.profiles import Profile
    from autosplit.solver.remedies import Remedy

__version__ = "0.1.0"
__all__ = [
    "AutosplitError",
    "DoesNotFit",
    "DraftPlan",
    "GpuMeasurement",
    "GpuPlan",
    "Loaded",
    "PeerCopy",
    "Plan",
    "Profile",
    "Remedy",
    "Verification",
    "check",
    "load",
    "load_profile",
    "plan",
    "resolve_split",
    "save_profile",
    "verify",
]
# The lightest first. A name is imported when it is first used, so that planning waits for nothing else.
_HOMES = (
    "common.errors",
    "api.result",
    "api.planning",
    "api.saving",
    "api.resolving",
    "api.loading",
    "api.verification",
)


def __getattr__(name: str) -> Any:
    for home in (*_HOMES, "profiles") if name in __all__ else ():
        if hasattr(module := import_module(f"autosplit.{home}"), name):
            return globals().setdefault(name, getattr(module, name))
    raise AttributeError(f"module 'autosplit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
