"""What `generate` allocates on one card: a prompt in a single pass, and then one step.

The cache grows among far larger temporaries and pins their segments, which can waste a third of the memory. How much
depends on every allocation and on their order, so the whole pass is traced, layer by layer.
"""

from __future__ import annotations

from typing import NamedTuple

from autosplit.loaders.hf.attention import SMALLEST_TRACED, LayerStates
from autosplit.loaders.hf.families import HfFamily
from autosplit.loaders.hf.gemma4 import Gemma4Layers
from autosplit.loaders.hf.layer import LayerOperations
from autosplit.loaders.hf.model import HfLayer, HfModel
from autosplit.loaders.hf.operations import Operations, Runtime
from autosplit.loaders.hf.qwen3_5 import POSITION_BYTES, Qwen35Layers
from autosplit.memory.trace import NO_TENSOR, Trace

_LAYERS_TRACED = 3  # of equal ones in a row. The first has steps of its own, and the second frees the first's output
_SOFTCAP_STEPS = 3  # divide, tanh, multiply
_LAYER_OPERATIONS = {HfFamily.USUAL: LayerOperations, HfFamily.QWEN3_5: Qwen35Layers, HfFamily.GEMMA4: Gemma4Layers}


class CardShare(NamedTuple):
    """One card's part of the model."""

    layers: tuple[HfLayer, ...]
    is_first: bool  # it has the embeddings
    is_last: bool
    has_final_norm: bool
    later_layers: tuple[HfLayer, ...] = ()  # on the first card, the layers of the other cards
    received_keys: tuple[HfLayer, ...] = ()  # earlier cards' layers whose keys and values are copied here


def generation_trace(model: HfModel, runtime: Runtime, share: CardShare, prompt: int) -> Trace:
    trace, states = Trace(smallest=SMALLEST_TRACED, blas_workspace=runtime.blas_workspace), LayerStates()
    prompt_logits = _HfPass(Operations(model, runtime, trace, tokens=prompt, keys=prompt), states, share).run()
    _HfPass(Operations(model, runtime, trace, tokens=1, keys=prompt + 1), states, share).run()
    trace.free(prompt_logits)
    return trace


class _HfPass:
    def __init__(self, operations: Operations, states: LayerStates, share: CardShare) -> None:
        self._ops, self._states, self._share = operations, states, share
        self._model, self._trace = operations.model, operations.trace
        self._layer = _LAYER_OPERATIONS[self._model.family](operations, states, on_first_card=share.is_first)
        self._attention = self._layer.attention

    def run(self) -> int:
        """Returns the logits, if they stay on this card."""
        ops, trace, model, share = self._ops, self._trace, self._model, self._share
        inputs = self._embed() if share.is_first else []  # they live until the end of the pass
        hidden = self._layers(inputs)
        if share.has_final_norm:
            hidden = trace.allocate(ops.state) if hidden == NO_TENSOR else hidden
            hidden = ops.reassign(hidden, ops.norm(model.dimensions.hidden))
        elif model.round_trip and share.is_first:
            # Each later layer's output comes back here. The last to do so decides which segment stays pinned.
            for index, layer in enumerate(share.later_layers, len(share.layers)):
                hidden = trace.replace(hidden, ops.state)
                if model.cache_on_first_card:
                    self._attention.extend_cache(index, layer, [NO_TENSOR, NO_TENSOR])
            hidden = trace.replace(hidden, ops.state)
        ends_here = share.is_first if model.round_trip else share.has_final_norm
        if not ends_here:
            hidden = ops.reassign(hidden, NO_TENSOR)
        trace.free(*inputs)
        return self._logits(hidden)

    def _embed(self) -> list[int]:
        trace, state = self._trace, self._ops.state
        if self._model.family is HfFamily.QWEN3_5:  # `generate` keeps these
            trace.allocate(POSITION_BYTES * self._ops.runtime.batch * self._ops.keys)
        inputs = [trace.allocate(state)]
        if self._model.spec.family.gemma_scaling:
            inputs = [trace.replace(inputs[0], state)]
        if not self._model.rotary:  # the position embeddings, and their sum with the tokens'
            inputs += [trace.allocate(state), trace.allocate(state)]
        return inputs + self._attention.shared_inputs([*self._share.layers, *self._share.later_layers])

    def _layers(self, inputs: list[int]) -> int:
        """Returns the hidden state, and adds the tensors that live until the end of the pass to `inputs`.

        Equal layers repeat a prompt's steps, and copying those is faster than tracing.
        """
        ops, trace, share = self._ops, self._trace, self._share
        hidden, steps_per_layer = NO_TENSOR, 0
        for index, layer in enumerate(share.layers):
            if ops.is_prompt and share.layers[max(0, index - _LAYERS_TRACED) : index].count(layer) == _LAYERS_TRACED:
                trace.repeat(steps_per_layer)
                hidden = _moved_by(steps_per_layer, hidden)
                for kept in (self._states.caches, self._states.rotary_tables):
                    if index - 1 in kept:
                        kept[index] = [_moved_by(steps_per_layer, handle) for handle in kept[index - 1]]
                continue
            steps_before, copies = len(trace.steps), []
            if not share.is_first:  # accelerate's hook copies every argument to the card, for each layer again
                hidden = trace.allocate(ops.state) if hidden == NO_TENSOR else hidden
                if index == 0:
                    sizes = [self._attention.cached_keys_bytes(each) for each in share.received_keys]
                    inputs += [trace.allocate(size) for size in sizes for _ in ("keys", "values")]
                copies = [trace.allocate(size) for size in self._attention.shared_input_sizes(layer)]
            if ops.is_prompt:
                hidden = self._layer.forward(index, layer, hidden)
            else:
                self._layer.step(index, layer)
            trace.free(*copies)
            if self._model.round_trip and not share.is_first:
                hidden = ops.reassign(hidden, NO_TENSOR)
            steps_per_layer = len(trace.steps) - steps_before
        return hidden

    def _logits(self, hidden: int) -> int:
        trace, model, share = self._trace, self._model, self._share
        keeps_all = model.release.keeps_all_logits
        rows = self._ops.rows if keeps_all else self._ops.runtime.batch
        size, logits = model.item * rows * model.dimensions.vocabulary, NO_TENSOR
        has_head = share.is_first if model.has_tied_head else share.is_last
        if has_head:
            hidden = trace.allocate(model.item * rows * model.dimensions.hidden) if hidden == NO_TENSOR else hidden
            logits = trace.allocate(size)
            trace.matmul()
            for _ in range(_SOFTCAP_STEPS if model.caps_logits else 0):
                logits = trace.replace(logits, size)
        elif share.is_first:  # they come back to the card that has the input
            logits = trace.allocate(size)
        if share.is_first or (share.is_last and keeps_all and not model.round_trip):
            logits = trace.replace(logits, 4 * rows * model.dimensions.vocabulary)
        trace.free(hidden)
        return logits if share.is_first else self._ops.reassign(logits, NO_TENSOR)


def _moved_by(steps: int, handle: int) -> int:
    return NO_TENSOR if handle == NO_TENSOR else handle + steps
