"""What differs between llama.cpp's builds."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from autosplit.loaders.contract.versions import Version, with_changes
from autosplit.loaders.llama_cpp.families import ARCHITECTURES, OLDER_ARCHITECTURES


class Release(NamedTuple):
    checked_as: str  # the build whose arithmetic is used, in words
    architectures: Collection[str]  # those that we calculate
    # Masks are made in FP16, the server keeps logits for a few tokens, and a cache's FP16 copy is in the graph.
    # Drafts, projectors, overrides and most cache types are planned only for such builds.
    has_lean_graph: bool
    has_radix_top_k: bool = False  # otherwise top-k may sort whole rows, which takes far more scratch


_OLDEST = Release("build 7880", OLDER_ARCHITECTURES, has_lean_graph=False)
# The lean graph came with pull requests 23764 and 23861, of late May 2026, when builds were numbered about 9,400.
# Their exact builds are not known, and the older arithmetic asks for more, so it is kept up to a round number.
_FIRST_LEAN_BUILD = 10_000
_NEWEST_BUILD = (2**31,)
_CHANGES: dict[Version, dict[str, object]] = {
    (_FIRST_LEAN_BUILD,): {
        "checked_as": "release 1.0.0 (f5e6915c2)",
        "architectures": ARCHITECTURES,
        "has_lean_graph": True,
    },
    _NEWEST_BUILD: {"has_radix_top_k": True},  # the build that brought it is not known
}
_FIRST_GGUF_BUILD = 1000


def release_named(release: str | None, build: int) -> str | None:
    """From what --version prints. A build's number counts git's commits, so one made without them has 0 or 1."""
    if _FIRST_GGUF_BUILD <= build < _FIRST_LEAN_BUILD:
        return str(build)
    return release or (str(build) if build >= _FIRST_LEAN_BUILD else None)


def release_of(version: Version) -> Release:
    """Releases such as 1.0.0 came after all the builds that have only a number."""
    return with_changes(_OLDEST, _CHANGES, _NEWEST_BUILD if len(version) > 1 else version)
