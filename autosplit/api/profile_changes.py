"""What has changed since a profile was saved."""

from __future__ import annotations

import os
from collections.abc import Iterator

from autosplit.api.budgets import policy_from
from autosplit.api.profile_in_use import ProfileInUse
from autosplit.api.request import Request
from autosplit.common.split_words import AUTO
from autosplit.common.text import listed
from autosplit.loaders import is_hf_variant, loader_named
from autosplit.options import SETTINGS, Options, flag_of, free_offloads, settings_from, sizes_of, value_of


def changes_since(saved: ProfileInUse, request: Request) -> Iterator[str]:
    """Each is a clause."""
    profile, model, info = saved.profile, request.loader.model, request.loader.info
    if model.fingerprint != profile.model.fingerprint:
        now = f"{model.name}, {model.format_label}"
        yield f"the model has changed (it was {profile.model.name}; it is {now}, with other tensors)"
    draft = request.planner.deployment.companion("draft")
    if (draft and draft.loader.model.fingerprint) != (profile.draft and profile.draft.fingerprint):
        yield "the draft model has changed" if profile.draft else "a draft model was added (--draft)"
    positions, saved_order = saved.positions_of(request.machine.cards), list(range(len(profile.cards)))
    if positions != saved_order:
        what = "the order of the cards has" if set(positions) == set(saved_order) else "the cards have"
        before, after = (", ".join(card.name for card in cards) for cards in (profile.cards, request.machine.cards))
        marks = "UUIDs" if request.machine == request.machine.local else "UUIDs or servers"
        how_we_know = f", by their {marks}" if before == after else ""
        yield f"{what} changed (from {before} to {after}{how_we_know})"
    release = request.software.release(info.package)
    named = request.options.get("loader")
    if loader_named(profile.loader.name) is not info:
        yield f"the loader is {info.name}, not {profile.loader.name}"
    elif not request.hosted and is_hf_variant(named) != is_hf_variant(profile.loader.name):
        yield f"the loader is {named}, not {profile.loader.name}"
    elif release and profile.loader.release and release != profile.loader.release:
        yield f"{info.name} has changed from {profile.loader.release} to {release}"
    if not request.hosted:
        ours, theirs = _meaning(request.options, request), _meaning(saved.options(request.machine), request)
        if overridden := [flag_of(name) for name in ours if ours[name] != theirs[name]]:
            yield f"you set {listed(overridden)} differently"


def is_still_verified(saved: ProfileInUse, request: Request) -> bool:
    """For an unchanged split. The mark belongs to real cards, and to the software and the peer fix that were tried."""
    machine, options = request.machine, saved.options(request.machine)
    same = all(value_of(options, name) == value_of(request.options, name) for name in ("peer_fix", "assume"))
    real = all(card.uuid or card.is_reported for card in machine.cards) and machine.platform == saved.profile.platform
    return saved.profile.verified and same and real


def _meaning(options: Options, request: Request) -> dict[str, object]:
    """The options that a split depends on, so that two spellings of one value compare equal."""
    info, cards = loader_named(options.get("loader") or request.loader.info.name), len(request.machine.cards)
    settings = settings_from(options, info, value_of(options, "context") or 0)
    # A draft changes the default strategy, and is reported by itself.
    policy = policy_from({**options, "draft": request.options.get("draft")}, cards_differ=True)
    return {
        **{name: getattr(settings, name) for name in SETTINGS},
        **dict.fromkeys(free_offloads(options), AUTO),
        "mmproj": os.fspath(options.get("mmproj") or ""),
        "reserve": sizes_of(options, "reserve", cards) or [0] * cards,
        "overhead": sizes_of(options, "overhead", cards),
        "only_gpu": value_of(options, "only_gpu"),
        "reserve_last": policy.reserve_last,
        "strategy": policy.strategy,
    }
