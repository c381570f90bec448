"""What the doctor has found."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    cause: str
    summary: str
    fix: str
    evidence: tuple[str, ...] = ()
    severity: Literal["fault", "note"] = "fault"  # a note leaves the exit status at 0
