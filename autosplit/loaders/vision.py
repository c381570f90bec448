"""What a vision tower allocates while it reads one picture."""

from __future__ import annotations

from autosplit.memory.trace import Trace
from autosplit.profiler.model.vision import VisionTower


def picture_trace(tower: VisionTower) -> Trace:
    """One encoder layer with fused attention, as large as in any of the loaders: FP32 states and a gated MLP."""
    trace = Trace()
    pixels, state, mlp = 2 * 3 * tower.side**2, 4 * tower.patches * tower.hidden, 2 * tower.patches * tower.mlp_width
    held = [trace.allocate(size) for size in (pixels, state, state, state)]
    trace.free(*[trace.allocate(state) for _ in ("queries", "keys", "values", "output")])
    trace.free(*[trace.allocate(size) for size in (mlp, mlp, mlp, state)], *held)
    return trace
