"""What is taken from a card before a model gets any of it."""

from autosplit.api.hosted import Hosted
from autosplit.api.request import read_request
from autosplit.common.units import MIB
from autosplit.loaders.contract.cost import Cost
from autosplit.loaders.software import Software

OPTIONS = {"loader": "exllamav2", "gpus": "2x3090", "platform": "linux", "overhead": "500MB", "context": 8192}


def taken(budget):
    return (budget.card.free_bytes - budget.available) / MIB


def budgets(model, *, samples=False, allocator=None, **options):
    hosted = Hosted(Software(allocator=allocator), samples, settings={}, companion_settings={}, has_settings=True)
    return read_request(model, OPTIONS | options, hosted=hosted).planner.budgets


def test_each_term_takes_its_share(snapshot):
    model = snapshot("llama-3.1-8b@4 exl2")
    assert [taken(each) for each in budgets(model)] == [500, 500]
    assert [taken(each) for each in budgets(model, reserve="100MB,30MB")] == [600, 530]
    assert [taken(each) for each in budgets(model, samples=True)] == [528, 500]
    assert [taken(each) for each in budgets(model, allocator="backend:cudaMallocAsync")] == [756, 756]


def test_an_earlier_model_keeps_all_but_its_temporary_memory(snapshot):
    budget = budgets(snapshot("llama-3.1-8b@4 exl2"))[0]
    assert taken(budget._replace(earlier_models=Cost(1 * MIB, 2 * MIB, 4 * MIB, 8 * MIB, 16 * MIB))) == 523


def test_the_first_card_needs_room_even_if_it_gets_no_layers(snapshot):
    model = snapshot("llama-3.1-8b@4 exl2")
    assert [each.need_when_empty / MIB for each in budgets(model)] == [500, 0]
    assert [each.need_when_empty / MIB for each in budgets(model, samples=True)] == [528, 0]
