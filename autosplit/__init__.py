"""Find the GPU split that loads a quantized language model the first time. Submodules are private."""

from typing import TYPE_CHECKING, Any

from autosplit.api.loading import Loaded, load
from autosplit.api.planning import check, plan
from autosplit.api.resolving import resolve_split
from autosplit.api.result import DoesNotFit, GpuPlan, Plan
from autosplit.api.saving import load_profile, save_profile
from autosplit.api.verification import GpuMeasurement, PeerCopy, Verification, verify
from autosplit.errors import AutosplitError
from autosplit.solver.remedies import Remedy

if TYPE_CHECKING:
    from autosplit.profiles import Profile

__version__ = "0.1.0"
__all__ = [
    "AutosplitError",
    "DoesNotFit",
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


def __getattr__(name: str) -> Any:
    if name == "Profile":  # on demand, because it brings pydantic with it
        from autosplit.profiles import Profile

        return Profile
    raise AttributeError(f"module 'autosplit' has no attribute {name!r}")
