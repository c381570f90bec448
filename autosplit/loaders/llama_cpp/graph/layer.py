"""The graph of one block: a layer with its norms and residual sums, or the head."""

from __future__ import annotations

from autosplit.loaders.llama_cpp.families import Graph
from autosplit.loaders.llama_cpp.graph import attention, feed_forward, recurrent
from autosplit.loaders.llama_cpp.graph.recording import Recorder, Size, Tensor, Where
from autosplit.profiler.model.layers import Attention, Latent, LayerSpec, Recurrent, ShortConvolution, StateSpace
from autosplit.profiler.model.spec import ModelSpec

_DEEPSTACK, _PER_LAYER = "embeddings with an image's deeper features", "embeddings for each layer"
_OUTPUT_PROJECTIONS = ("attn_output", "ssm_out", "shortconv.out_proj")


def record_layer(graph: Recorder, state: Tensor, layer: LayerSpec, model: ModelSpec, family: Graph) -> Tensor:
    """Returns the new state."""
    modules = graph.modules
    if "nextn.eh_proj" in modules:
        state = _with_next_token(graph, state)
    elif layer.index == 0:
        state = _embedded(graph, state, model)
    embedded = state
    if model.family.parallel_block and isinstance(layer.mixer, Attention):
        state = _in_parallel(graph, state, layer.mixer, model, family)
    else:
        state = _in_series(graph, state, layer, model, family)
    if "inp_gate" in modules:
        state = _with_own_embeddings(graph, state, embedded, layer, model)
    if layer.index < model.declared.deepstack_layers:
        state = _with_deeper_features(graph, state, layer, model)
    return graph.with_part(state, "layer_output_scale")


def record_head(graph: Recorder, state: Tensor) -> Tensor:
    """In llama-server only a few tokens get logits, and so few are multiplied even by weights in system RAM."""
    rows = graph.ubatch.outputs
    normed = graph.with_part(graph.elementwise(state), "output_norm")
    if graph.home_of("output") is Where.RAM and rows < graph.ubatch.tokens:
        return graph.new(Size(), normed, device=Where.RAM)
    return graph.matmul("output", normed, rows=rows)


def _in_series(graph: Recorder, state: Tensor, layer: LayerSpec, model: ModelSpec, family: Graph) -> Tensor:
    modules, normed = graph.modules, graph.norm(state, "attn_norm")
    # Where a family has attn_norm and no ffn_norm, post_attention_norm plays that part.
    has_post_norm = "ffn_norm" in modules or "attn_norm" not in modules
    if projection := next((name for name in _OUTPUT_PROJECTIONS if name in modules), None):
        output = graph.matmul(projection, _mixer(graph, normed, layer, model, family))
        state = _added(graph, graph.norm(output, "post_attention_norm") if has_post_norm else output, state, family)
    if layer.feed_forward is None:
        return state
    if family.experts_beside_mlp and "ffn_gate_inp" in modules:
        output = feed_forward.experts_beside_mlp(graph, state, model.declared, family)
    else:
        if projection or "ffn_norm" in modules:  # Nemotron's layers have one block each, and so one norm
            normed = graph.norm(state, "ffn_norm" if has_post_norm else "post_attention_norm")
        output = _feed_forward(graph, normed, model, family)
    return _added(graph, graph.norm(output, "post_ffw_norm"), state, family)


def _in_parallel(graph: Recorder, state: Tensor, mixer: Attention, model: ModelSpec, family: Graph) -> Tensor:
    """Attention and the MLP read the same norm of the state."""
    normed, sums = graph.norm(state, "attn_norm"), []

    def run_mlp() -> None:
        sums.append(graph.elementwise(feed_forward.mlp(graph, normed), state))

    attended = graph.matmul("attn_output", attention.attention(graph, normed, mixer, model, family, run_mlp))
    return graph.elementwise(sums[0], attended)


def _embedded(graph: Recorder, tokens: Tensor, model: ModelSpec) -> Tensor:
    """`build_inp_embd` has a branch for text, one for images and one for both. All take memory, whichever runs."""
    size = tokens.size.times(1 + model.declared.deepstack_layers)
    images, text = Tensor(size, Where.RAM), Tensor(tokens.size, Where.RAM)
    if model.declared.deepstack_layers:
        padded, text = graph.new(size, tokens), graph.new(size, text)
        if graph.ubatch.is_image:
            graph.held.append(padded)
        else:
            graph.share(padded, _DEEPSTACK)
        tokens = graph.view(padded, model.dimensions.hidden)
    mixed = graph.new(size, images)
    graph.new(Size(), mixed, text, Tensor(graph.values(2), Where.RAM))
    graph.held.append(mixed)
    if model.family.gemma_scaling:  # text is scaled, and images are not
        return graph.elementwise(tokens, Tensor(graph.values(1), Where.RAM))
    return tokens


def _with_deeper_features(graph: Recorder, state: Tensor, layer: LayerSpec, model: ModelSpec) -> Tensor:
    """Qwen3-VL's first layers each add their part of the embeddings. A copy of a part is as large as the whole."""
    size = state.size.times(1 + model.declared.deepstack_layers)
    if not graph.ubatch.is_image:
        return graph.elementwise(state, graph.view(graph.shared(_DEEPSTACK, size, graph.place.first_layer)))
    # An image's are in system RAM, so every part is copied. The first layer's own input is such a part too.
    parts = [Tensor(size, Where.RAM) for _ in range(2 if layer.index == 0 else 1)]
    return graph.elementwise(state, *parts)


def _with_next_token(graph: Recorder, state: Tensor) -> Tensor:
    """An MTP layer reads the main model's last state together with the next token's embedding."""
    embedding = graph.norm(Tensor(state.size, Where.RAM), "nextn.enorm")
    return graph.matmul("nextn.eh_proj", graph.new(state.size.times(2), embedding, graph.norm(state, "nextn.hnorm")))


def _mixer(graph: Recorder, normed: Tensor, layer: LayerSpec, model: ModelSpec, family: Graph) -> Tensor:
    mixer = layer.mixer
    if isinstance(mixer, Attention):
        return attention.attention(graph, normed, mixer, model, family, lambda: None)
    if isinstance(mixer, Latent):
        return attention.latent_attention(graph, normed, mixer, model, family)
    if isinstance(mixer, Recurrent):
        record = recurrent.kimi_delta_attention if "ssm_f_a" in graph.modules else recurrent.delta_net
        return record(graph, normed, mixer)
    if isinstance(mixer, StateSpace):
        return recurrent.state_space(graph, normed, mixer)
    if isinstance(mixer, ShortConvolution):
        return recurrent.short_convolution(graph, normed, mixer)
    return normed  # some of Deci's layers have only the projection


def _feed_forward(graph: Recorder, normed: Tensor, model: ModelSpec, family: Graph) -> Tensor:
    if "ffn_gate_inp" not in graph.modules:
        return feed_forward.mlp(graph, normed)
    return feed_forward.experts_and_shared(graph, normed, model.declared, family)


def _added(graph: Recorder, output: Tensor, state: Tensor, family: Graph) -> Tensor:
    """The sum takes the place of its first term."""
    return graph.elementwise(state, output) if family.sums_in_state else graph.elementwise(output, state)


def _with_own_embeddings(
    graph: Recorder, state: Tensor, embedded: Tensor, layer: LayerSpec, model: ModelSpec
) -> Tensor:
    """The small Gemma 4 models. The first layer makes these for all, and each reads its own part."""
    gate = graph.elementwise(graph.matmul("inp_gate", state))
    size = gate.size.times(len(model.layers))
    if layer.index == 0:
        projected = graph.new(size, graph.matmul("per_layer_model_proj", embedded))
        graph.share(graph.elementwise(projected, Tensor(size, Where.RAM)), _PER_LAYER)
    # A copy of one layer's part to another card is as large as the whole, because its rows keep their distance.
    own = graph.view(graph.shared(_PER_LAYER, size, graph.place.first_layer))
    return graph.elementwise(state, graph.norm(graph.matmul("proj", graph.elementwise(gate, own)), "post_norm"))
