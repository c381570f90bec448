"""Find the GPU split that loads a quantized language model the first time. Submodules are private."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from autosplit.api.choices import Choice
    from autosplit.api.comparing import Comparison, compare
    from autosplit.api.loading import Loaded, load
    from autosplit.api.planning import check, plan
    from autosplit.api.resolving import resolve_split
    from autosplit.api.result import DoesNotFit, DraftPlan, GpuPlan, Plan
    from autosplit.api.saving import load_profile, save_profile
    from autosplit.api.verification import GpuMeasurement, PeerCopy, Verification, verify
    from autosplit.common.errors import AutosplitError, Unsupported
    from autosplit.profiles.format import Profile
    from autosplit.solver.remedies import Remedy

__version__ = "0.1.0"
__all__ = [
    "AutosplitError",
    "Choice",
    "Comparison",
    "DoesNotFit",
    "DraftPlan",
    "GpuMeasurement",
    "GpuPlan",
    "Loaded",
    "PeerCopy",
    "Plan",
    "Profile",
    "Remedy",
    "Unsupported",
    "Verification",
    "check",
    "compare",
    "load",
    "load_profile",
    "plan",
    "resolve_split",
    "save_profile",
    "verify",
]
# A name is imported when it is first used, so that planning waits for nothing else.
_MODULES = {
    "common.errors": ("AutosplitError", "Unsupported"),
    "solver.remedies": ("Remedy",),
    "profiles.format": ("Profile",),
    "api.result": ("DoesNotFit", "DraftPlan", "GpuPlan", "Plan"),
    "api.planning": ("check", "plan"),
    "api.choices": ("Choice",),
    "api.comparing": ("Comparison", "compare"),
    "api.saving": ("load_profile", "save_profile"),
    "api.resolving": ("resolve_split",),
    "api.loading": ("Loaded", "load"),
    "api.verification": ("GpuMeasurement", "PeerCopy", "Verification", "verify"),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return globals().setdefault(name, getattr(import_module(f"autosplit.{module}"), name))
    raise AttributeError(f"module 'autosplit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
