"""The folder where profiles and measurements are kept."""

from __future__ import annotations

import os
from pathlib import Path

from autosplit.common.files import user_path


def home() -> Path:
    if chosen := os.environ.get("AUTOSPLIT_HOME", "").strip():
        return user_path(chosen)
    from platformdirs import user_config_path

    return user_config_path("autosplit", appauthor=False)
