"""Between plans and profiles: saving one, and telling what has changed since."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from autosplit.api.options import Options, PathLike, count_of, peer_fix_from, size_words
from autosplit.api.result import DoesNotFit, Plan
from autosplit.common.errors import AutosplitError
from autosplit.common.text import listed
from autosplit.hardware import find_machine
from autosplit.hardware.catalogue import card_of_size
from autosplit.hardware.host import parse_platform
from autosplit.hardware.machine import Card, Machine
from autosplit.loaders import loader_named
from autosplit.loaders.rule import Placement, runs
from autosplit.loaders.software import find_interpreter
from autosplit.loaders.split_text import parse_split
from autosplit.profiler.model.spec import ModelSpec

if TYPE_CHECKING:
    from autosplit.api.job import Job
    from autosplit.profiles import Profile, SavedCard

_PER_CARD = ("reserve", "overhead")
_ABOUT_THE_CARDS = {*_PER_CARD, "reserve_last", "strategy", "peer_fix"}


def save_profile(name: str, plan: Plan) -> Path:
    """Keep `plan` under `name` in the user's config folder, replacing a profile of that name. Returns its file."""
    from autosplit import profiles

    if not isinstance(plan, Plan):
        raise TypeError("save_profile takes the name first, then the plan.")
    path = profiles.path_for(name)
    profiles.write_profile(path, profile_of(plan))
    return path


def load_profile(profile: PathLike) -> Profile:
    """Read a profile by name or path. To use it, pass `profile=` to plan, check, load or verify."""
    from autosplit import profiles

    return profiles.read_profile(profiles.locate(profile))


def profile_of(plan: Plan) -> Profile:
    from autosplit.profiles import Profile, SavedCard, SavedLoader, SavedModel, SavedSettings

    if not plan.fits or plan.split is None:
        raise DoesNotFit(plan)
    origin = plan._origin
    options, peer_fix = origin.options, peer_fix_from(origin.options)

    def saved(checkpoint: ModelSpec) -> SavedModel:
        headers = checkpoint.headers
        return SavedModel(
            name=headers.name, source=headers.source, revision=headers.revision, fingerprint=checkpoint.fingerprint
        )

    python, assume = options.get("python"), options.get("assume")
    sizes = {name: options.get(name) for name in (*_PER_CARD, "reserve_last", "pinned_limit")}
    settings = SavedSettings(
        context=plan.context,
        cache=plan.cache,
        batch=plan.batch,
        cache_tokens=origin.recipe.cache_tokens if options.get("cache_tokens") else None,
        chunk=count_of(options, "chunk"),
        gpu_layers=plan.gpu_layers if options.get("gpu_layers") is not None else None,
        cpu_moe=plan.cpu_moe or None,
        vision=options.get("vision") or None,
        flash_attn=options.get("flash_attn"),
        strategy=options.get("strategy") and plan.strategy,
        peer_fix="auto" if peer_fix is None else peer_fix,
        python=os.path.abspath(find_interpreter(python)) if python else None,  # noqa: PTH100 - keeps a venv's link
        assume=",".join(map("=".join, assume.items())) if isinstance(assume, Mapping) else assume,
        **{name: ",".join(size_words(cast(Any, size))) for name, size in sizes.items() if size is not None},
    )
    return Profile(
        split=plan.split,
        draft_split=plan.draft_split,
        verified=plan.verified,
        blocks=tuple(stop - start for start, stop in runs(origin.placement)) if plan.device_map else None,
        model=saved(origin.checkpoint),
        draft=saved(origin.draft) if origin.draft else None,
        loader=SavedLoader(name=plan.loader, release=origin.software.release(loader_named(plan.loader).package)),
        settings=settings,
        platform=origin.machine.platform,
        cards=tuple(SavedCard(name=c.name, total_bytes=c.total_bytes, uuid=c.uuid) for c in origin.machine.cards),
    )


@dataclass(frozen=True)
class Saved:
    """A profile in use."""

    path: Path
    profile: Profile

    @staticmethod
    def open(name: PathLike) -> Saved:
        from autosplit import profiles

        path = profiles.locate(name)
        return Saved(path, profiles.read_profile(path))

    def model(self) -> tuple[PathLike, str | None]:
        """Its source and revision. A hub id always has one."""
        model = self.profile.model
        return (model.source, model.revision) if model.revision else (self.path.parent / model.source, None)

    def machine(self, options: Options) -> Machine:
        """This machine or the one given. A profile for described cards also works where there is no driver."""
        try:
            return find_machine(options.get("gpus"), options.get("platform"))
        except AutosplitError:
            if options.get("gpus") is not None or any(card.uuid for card in self.profile.cards):
                raise
        warning = "This machine's cards cannot be read, so the profile's described cards are used."
        return replace(self.described_machine(options.get("platform")), warnings=(warning,))

    def described_machine(self, platform: str | None = None) -> Machine:
        cards = tuple(card_of_size(card.name, card.total_bytes) for card in self.profile.cards)
        return Machine(cards, parse_platform(platform or self.profile.platform))

    def options(self, machine: Machine, *, hosted: bool = False) -> Options:
        """A host brings its own loader and model settings."""
        settings = self.profile.settings.model_dump(exclude_none=True, include=_ABOUT_THE_CARDS if hosted else None)
        for name in _PER_CARD:  # sizes follow their cards, and a new card gets the first
            if len(sizes := size_words(settings.get(name, []))) == len(self.profile.cards) > 1:
                positions = _positions(self.profile.cards, machine.cards)
                settings[name] = [sizes[position or 0] for position in positions]
        if (draft := self.profile.draft) and not hosted:
            settings["draft"] = (
                f"{draft.source}:{draft.revision}" if draft.revision else self.path.parent / draft.source
            )
        return cast(Options, {"loader": self.profile.loader.name, **settings})

    def placement(self, job: Job) -> Placement | None:
        """Of a saved device map, if it is one for this model and as many cards."""
        blocks = self.profile.blocks or ()
        usable = len(blocks) == len(job.machine.cards) and sum(blocks) == len(job.planner.loader.blocks)
        return tuple(accumulate(blocks)) if usable and job.planner.loader.takes_map else None

    def draft_split(self, job: Job) -> str | None:
        text = self.profile.draft_split
        return text and parse_split(text, len(job.machine.cards)).text

    def changes(self, job: Job) -> Iterator[str]:
        profile, loader = self.profile, job.planner.loader
        if loader.checkpoint.fingerprint != profile.model.fingerprint:
            now = f"{loader.checkpoint.name}, {loader.checkpoint.format_label}"
            yield f"the model has changed (it was {profile.model.name}; it is {now}, with other tensors)"
        if [each.checkpoint.fingerprint for each in job.loaders[1:]] != [d.fingerprint for d in [profile.draft] if d]:
            yield "the draft model has changed"
        positions = _positions(profile.cards, job.machine.cards)
        if positions != list(range(len(profile.cards))):
            what = (
                "the order of the cards has" if set(positions) == set(range(len(profile.cards))) else "the cards have"
            )
            before, after = (", ".join(card.name for card in cards) for cards in (profile.cards, job.machine.cards))
            yield f"{what} changed (from {before} to {after}{', by their UUIDs' * (before == after)})"
        release = job.software.release(loader.package)
        if loader_named(profile.loader.name).name != loader.name:
            yield f"the loader is {loader.name}, not {profile.loader.name}"
        elif release and profile.loader.release and release != profile.loader.release:
            yield f"{loader.name} has changed from {profile.loader.release} to {release}"
        if not job.hosted and (overridden := job.differing_options(self.options(job.machine))):
            yield f"you set {listed(overridden)} differently"

    def still_verified(self, job: Job) -> bool:
        """For an unchanged split. The mark belongs to real cards, and to the software and peer fix that were tried."""
        saved = self.options(job.machine)
        same = peer_fix_from(saved) == peer_fix_from(job.options) and saved.get("assume") == job.options.get("assume")
        real = all(card.uuid for card in job.machine.cards) and job.machine.platform == self.profile.platform
        return self.profile.verified and same and real

    def mark_verified(self, verified: bool) -> None:
        """Only if nobody has saved another plan there in the meantime."""
        from autosplit import profiles

        if self.profile.verified != verified and profiles.read_profile(self.path) == self.profile:
            profiles.write_profile(self.path, self.profile.model_copy(update={"verified": verified}))


def _positions(saved: Sequence[SavedCard], cards: Sequence[Card]) -> list[int | None]:
    """Where each card stood in the profile. A described card matches any of its size and name."""

    def same(old: SavedCard, new: Card) -> bool:
        if old.uuid and new.uuid:
            return old.uuid == new.uuid
        return old.total_bytes == new.total_bytes and (old.name == new.name or "GB card" in old.name + new.name)

    positions: list[int | None] = []
    for card in cards:
        positions.append(next((i for i, old in enumerate(saved) if i not in positions and same(old, card)), None))
    return positions
