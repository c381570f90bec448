"""The solver against brute force."""

import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autosplit.loaders.contract.layout import runs
from autosplit.solver.placement import Packer
from autosplit.solver.search import last_true, last_true_learning


class Problem:
    """Weights add up, scratch is a maximum, and each card has a fixed cost of its own."""

    def __init__(self, blocks, cards, skew):
        self.blocks, self.budgets, self.speeds = blocks, [card[0] for card in cards], [card[2] for card in cards]
        self.fixed = [card[1] for card in cards]
        misleading = skew and (lambda card, start, stop: (stop - start) * skew)
        self.packer = Packer(len(blocks), self.need, misleading, self.weights if skew else None)
        stops = itertools.combinations_with_replacement(range(len(blocks) + 1), len(cards) - 1)
        self.placements = [(*each, len(blocks)) for each in stops]
        self.fitting = [placement for placement in self.placements if self.room(placement) >= 0]

    def need(self, card, start, stop):
        run = self.blocks[start:stop]
        return self.fixed[card] + sum(weights for weights, _ in run) + max(scratch for _, scratch in run)

    def weights(self, card, start, stop):
        return sum(weights for weights, _ in self.blocks[start:stop])

    def needs(self, placement):
        return {card: self.need(card, run.start, run.stop) for card, run in enumerate(runs(placement)) if run}

    def room(self, placement):
        return min(self.budgets[card] - need for card, need in self.needs(placement).items())

    def assert_best(self, found, candidates, score):
        assert (found is None) == (not candidates)
        if candidates:
            assert found in candidates and score(found) == max(map(score, candidates))


problems = st.builds(
    Problem,
    st.lists(st.tuples(st.integers(1, 20), st.integers(0, 15)), min_size=1, max_size=9),
    st.lists(st.tuples(st.integers(-5, 90), st.integers(0, 5), st.integers(0, 3)), min_size=1, max_size=5),
    st.none() | st.integers(1, 30),
)
thorough = settings(max_examples=400)


@thorough
@given(problems)
def test_balanced_takes_the_fewest_cards_and_then_the_most_room(problem):
    found = problem.packer.balanced(problem.budgets)
    problem.assert_best(found, problem.fitting, lambda each: (-len(problem.needs(each)), problem.room(each)))


@thorough
@given(problems)
def test_spread_takes_every_card_that_it_can(problem):
    found = problem.packer.spread(problem.budgets, lambda start: start + 1)
    everywhere = [each for each in problem.fitting if len(problem.needs(each)) == len(problem.budgets)]
    problem.assert_best(found, everywhere or problem.fitting, problem.room)


@pytest.mark.slow
@thorough
@given(problems)
def test_speed_puts_the_least_on_the_slowest(problem):
    slowest_first = sorted(range(len(problem.speeds)), key=lambda card: (problem.speeds[card], -card))
    found = problem.packer.fastest_first(problem.budgets, problem.speeds)
    problem.assert_best(found, problem.fitting, lambda each: [-problem.needs(each).get(c, 0) for c in slowest_first])


@pytest.mark.slow
@thorough
@given(problems)
def test_closest_misses_by_the_least(problem):
    problem.assert_best(problem.packer.closest(problem.budgets), problem.placements, problem.room)
    assert (problem.packer.fill(problem.budgets) is not None) == bool(problem.fitting)

    def holds(placement):
        spans = [(run.start, run.stop) for run in runs(placement)]
        return all(problem.packer.holds(card, *spans[card], problem.budgets[card]) for card in problem.needs(placement))

    assert [each for each in problem.placements if holds(each)] == problem.fitting


@given(st.integers(0, 200), st.integers(0, 200), st.none() | st.integers(-50, 250))
def test_a_guess_never_changes_a_search(edge, high, guess):
    assert last_true(lambda value: value <= edge, 0, high, guess) == min(edge, high)


@given(st.integers(0, 200), st.integers(0, 50), st.integers(0, 150), st.integers(-50, 250))
def test_a_misleading_guide_never_changes_a_search(edge, low, span, seeming):
    found = last_true_learning(lambda value: value <= edge, lambda value: value <= seeming, low, low + span)
    assert found == min(max(edge, low), low + span)


@pytest.mark.parametrize("seed", range(60))
def test_fill_is_exact_where_a_part_of_a_run_can_need_more_than_the_whole(seed):
    draw, blocks, cards, swing = random.Random(seed), 9, 3, 25
    noise = {run: draw.randint(0, swing) for run in itertools.combinations(range(blocks + 1), 2)}
    limits = [draw.randint(25, 55) for _ in range(cards)]

    def need(card, start, stop):
        return 10 * (stop - start) + noise[start, stop]

    def fits(placement):
        return all(need(card, run.start, run.stop) <= limits[card] for card, run in enumerate(runs(placement)) if run)

    placements = [(*stops, blocks) for stops in itertools.combinations_with_replacement(range(blocks + 1), cards - 1)]
    packer = Packer(blocks, need, lambda card, start, stop: draw.randint(0, 60), swing=lambda: swing)
    assert packer.fill(limits) == max(filter(fits, placements), default=None)
