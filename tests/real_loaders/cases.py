"""What the tests of fit share."""

from dataclasses import dataclass, field

import pytest

import autosplit
from autosplit.api.request import read_request
from support.costs import longest_context_of
from support.rig.harness import hidden_mib, machine_options, run_plan

HUGE_MIB = 400_000


@dataclass
class Case:
    recipe: str
    cards: list
    options: dict = field(default_factory=dict)  # for autosplit
    loader: str = "exllamav2"
    rig: dict = field(default_factory=dict)

    def __str__(self):
        settings = (f"{name}={value}" for name, value in (self.options | self.rig).items())
        return "-".join([self.loader, *self.recipe.split()[:2], f"{len(self.cards)}cards", *settings])

    def request(self, model, **more):
        return read_request(model, {"loader": self.loader, "flash_attn": False} | self.options | more)

    def longest(self, model, **more):
        options = {"loader": self.loader, "flash_attn": False} | self.options | more
        return autosplit.plan(model, context=longest_context_of(self.request(model, **more)), **options)

    def machine(self, **more):
        release = {"assume": f"{self.loader}={self.rig['release']}"} if "release" in self.rig else {}
        return machine_options(self.cards, loader=self.loader, **more) | release

    def run(self, plan, model, **rig):
        rig = (
            {"flash_attn": self.options.get("flash_attn"), "driver_mib": hidden_mib(plan, self.cards)} | self.rig | rig
        )
        return run_plan(plan, model, rig.pop("cards", self.cards), **rig)


def sample(cases, *in_ci):
    """CI runs the cases at these positions, and `run.py test-rig-all` runs them all."""
    rows = (case if isinstance(case, tuple) else (case,) for case in cases)
    return [pytest.param(*row, marks=() if i in in_ci else pytest.mark.thorough) for i, row in enumerate(rows)]
