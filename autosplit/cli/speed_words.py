"""An estimate of the speed as a rounded range, so that it does not look more exact than it is."""

from __future__ import annotations

_SPREAD, _SPREAD_WITH_RAM = 0.2, 0.3  # about the error that nine in ten published runs stay within
_STEPS = ((3, 0.5), (30, 1), (100, 5))  # below so many tokens a second, the step to round to
_LARGEST_STEP = 10


def bounds_of(tokens_per_second: float, *, uses_ram: bool) -> tuple[float, float]:
    spread = _SPREAD_WITH_RAM if uses_ram else _SPREAD
    step = next((step for limit, step in _STEPS if tokens_per_second < limit), _LARGEST_STEP)
    low, high = (step * round(tokens_per_second * factor / step) for factor in (1 - spread, 1 + spread))
    return low, max(high, low + step)


def speed_range(tokens_per_second: float, *, uses_ram: bool) -> str:
    low, high = bounds_of(tokens_per_second, uses_ram=uses_ram)
    return f"{low:g}-{high:g}"
