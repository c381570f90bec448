"""The models that run together on the cards: the main one, and companions such as a draft or a vision tower."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any, NamedTuple

from autosplit.loaders.contract.loader import AnyLoader
from autosplit.loaders.contract.settings import Settings


class Member(NamedTuple):
    """One model of a deployment."""

    role: str  # main, draft or vision. A companion's role is also the name of an option that adds it
    loader: AnyLoader
    has_own_split: bool = True  # if not, it is a `Component` of the main model, and has that model's loader
    own_settings: Mapping[str, Any] = MappingProxyType({})  # where they differ from the main model's

    def settings(self, of_main: Settings) -> Settings:
        return replace(of_main, **self.own_settings) if self.own_settings else of_main


class Deployment(NamedTuple):
    main: Member
    companions: tuple[Member, ...] = ()  # in the order of loading. All load before the main model

    @property
    def with_own_split(self) -> list[Member]:
        """The main model first."""
        return [self.main, *(member for member in self.companions if member.has_own_split)]

    @property
    def components(self) -> list[Member]:
        return [member for member in self.companions if not member.has_own_split]

    def companion(self, role: str) -> Member | None:
        return next((member for member in self.companions if member.role == role), None)
