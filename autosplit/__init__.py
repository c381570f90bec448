"""Find the GPU split that loads a quantized language model the first time. Submodules are private."""

from autosplit.api.planning import check, plan
from autosplit.api.result import DoesNotFit, GpuPlan, Plan
from autosplit.errors import AutosplitError
from autosplit.solver.remedies import Remedy

__version__ = "0.1.0"
__all__ = ["AutosplitError", "DoesNotFit", "GpuPlan", "Plan", "Remedy", "check", "plan"]
