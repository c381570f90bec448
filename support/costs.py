"""The costs behind a plan, for tests and benchmarks that look below the public functions."""

from autosplit.loaders.contract.layout import CPU, Device
from autosplit.solver.longest import longest_context


def cost_model(request, context):
    """For the first attention kernel."""
    return request.loader.cost_models(request.settings_at(context))[0]


def cost_of(request, context, start, stop, card=0):
    """Of the blocks from `start` to `stop` on one of the request's cards."""
    costs = request.planner.costs(request.settings_at(context))[0]
    return costs.card(Device.of(card, request.machine.cards[card]), range(start, stop))


def longest_context_of(request):
    return longest_context(request.planner, request.settings)


def compute_buffers(request, settings, split):
    """Our figure for the compute buffer that llama.cpp prints for each card."""
    (costs,), layout = request.loader.cost_models(settings), request.planner.judge(settings, split).shown.layout
    return [sum(costs.working(device, shards)[:2]) for device, shards in layout.items() if device != CPU]
