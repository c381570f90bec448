"""What differs between AutoGPTQ's releases."""

from __future__ import annotations

from autosplit.loaders.contract.versions import Version

_WITH_EXLLAMAV2_KERNEL = (0, 5)


def kernel_for(bits: int, version: Version) -> str:
    """dynamically_import_QuantLinear."""
    return "exllamav2" if bits == 4 and version >= _WITH_EXLLAMAV2_KERNEL else "cuda"
