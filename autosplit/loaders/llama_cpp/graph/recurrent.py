"""The graphs of the mixers that keep a state of a fixed size, up to the output's projection."""

from __future__ import annotations

from autosplit.loaders.llama_cpp.caches import history_elements
from autosplit.loaders.llama_cpp.graph.recording import Recorder, Size, Tensor
from autosplit.loaders.llama_cpp.pool import state_space_scan_bytes
from autosplit.profiler.model.layers import Recurrent, ShortConvolution, Stateful, StateSpace


def delta_net(graph: Recorder, normed: Tensor, mixer: Recurrent) -> Tensor:
    """As in qwen35.cpp and qwen3next.cpp."""
    modules = graph.modules
    history = _read_state(graph, history_elements(mixer))
    if "attn_qkv" in modules:
        projected, gates = graph.matmul("attn_qkv", normed), None
    elif "attn_qkv_gate" in modules:  # the output's gates are in the same matrix
        gates = graph.matmul("attn_qkv_gate", normed)
        projected = graph.view(gates, mixer.conv_width)
    else:  # in Qwen3-Next's older files too, but each head's rows lie together
        gates = graph.matmul("ssm_in", normed)
        parts = [graph.new(graph.values(width), gates) for width in (mixer.key_width, mixer.key_width)]
        joined = graph.new(graph.values(2 * mixer.key_width), *parts)
        projected = graph.new(graph.values(mixer.conv_width), joined, graph.new(graph.values(mixer.value_width), gates))
    window = _after_history(graph, history, projected, mixer)
    state = _read_state(graph, mixer.state_elements)
    convolved = graph.elementwise(graph.new(projected.size, window, graph.weight("ssm_conv1d")))

    def normalized() -> Tensor:
        tensor = graph.elementwise(graph.view(convolved, mixer.key_width))
        is_repeated = "ssm_ba" in modules and mixer.key_width != mixer.value_heads * mixer.key_dim
        return graph.new(graph.values(mixer.value_heads * mixer.key_dim), tensor) if is_repeated else tensor

    queries, keys = normalized(), normalized()
    both = next((graph.matmul(name, normed) for name in ("ssm_ba", "ssm_beta_alpha") if name in modules), None)
    decay = graph.new(graph.values(mixer.value_heads), both or graph.matmul("ssm_alpha", normed))
    decay = graph.with_part(graph.with_part(decay, "ssm_dt", "bias"), "ssm_a", "ssm_a")
    beta = graph.new(decay.size, both or graph.matmul("ssm_beta", normed))
    output = _recur(graph, mixer, queries, keys, graph.view(convolved), decay, beta, state)
    output = graph.norm(output, "ssm_norm")
    gate = graph.new(output.size, gates or graph.matmul("attn_gate", normed))
    return graph.elementwise(output, gate)


def kimi_delta_attention(graph: Recorder, normed: Tensor, mixer: Recurrent) -> Tensor:
    """As in kimi-linear.cpp. The queries, keys and values each have a convolution of their own."""
    size, history = graph.values(mixer.value_width), _read_state(graph, history_elements(mixer))
    third = Size(history.size.fixed // 3)
    windows, fused = [], graph.matmul("attn_qkv", normed) if "attn_qkv" in graph.modules else None
    for name in "qkv":
        projected = graph.new(size, fused) if fused else graph.matmul(f"attn_{name}", normed)
        windows.append(graph.new(size.plus(third), graph.view(history), projected))
        graph.write_to_cache(graph.view(windows[-1]))
    state, convolved = _read_state(graph, mixer.state_elements), []
    for name, window in zip("qkv", windows, strict=True):
        tensor = graph.new(size, graph.new(size, window, graph.weight(f"ssm_conv1d_{name}")))
        convolved.append(tensor if name == "v" else graph.new(size, tensor))
    decay = graph.with_part(graph.matmul("ssm_f_b", graph.matmul("ssm_f_a", normed)), "ssm_dt", "bias")
    decay = graph.new(size, decay)
    beta = graph.elementwise(graph.view(graph.matmul("ssm_beta", normed)))
    output = graph.norm(graph.view(graph.new(size, _recur(graph, mixer, *convolved, decay, beta, state))), "ssm_norm")
    gate = graph.new(size, graph.matmul("ssm_g_b", graph.matmul("ssm_g_a", normed)))
    return graph.new(size, graph.elementwise(output, gate))


def state_space(graph: Recorder, normed: Tensor, mixer: StateSpace) -> Tensor:
    """`build_mamba2_layer`."""
    ubatch, inner = graph.ubatch, graph.values(mixer.inner_width)
    history = graph.history or _read_state(graph, history_elements(mixer))
    projected = graph.matmul("ssm_in", normed)
    window = _after_history(graph, history, graph.view(projected, mixer.conv_width), mixer)
    convolved = graph.new(graph.values(mixer.conv_width), window, graph.weight("ssm_conv1d"))
    convolved = graph.elementwise(graph.with_part(convolved, "ssm_conv1d", "bias"))
    steps = graph.with_part(graph.new(graph.values(mixer.heads), projected), "ssm_dt", "bias")
    states = Size(4 * mixer.state_elements * ubatch.sequences)
    stored = Tensor(states.times(ubatch.snapshots), graph.place.layer)
    sources = (stored, graph.view(convolved), steps, graph.weight("ssm_a", "ssm_a"))
    pool = Size(state_space_scan_bytes(mixer, ubatch.tokens, ubatch.sequences))
    scanned = graph.new(inner.plus(states.times(ubatch.snapshots)), *sources, pool=pool)
    if ubatch.sequences > 1:  # the states of the sequences that are not in the ubatch are moved along
        others = Size(4 * mixer.state_elements * (ubatch.sequences - 1))
        graph.write_to_cache(graph.new(others, device=graph.place.layer))
    graph.write_to_cache(Tensor(states.times(ubatch.snapshots), base=scanned))
    graph.reached("mixer")
    gate = graph.new(inner, projected)
    skipped = graph.new(inner, graph.view(convolved), graph.weight("ssm_d", "ssm_d"))
    output = graph.new(inner, gate, graph.elementwise(graph.view(scanned, mixer.inner_width), skipped))
    return graph.norm(graph.view(output), "ssm_norm")


def short_convolution(graph: Recorder, normed: Tensor, mixer: ShortConvolution) -> Tensor:
    """As in lfm2.cpp."""
    history = graph.history or _read_state(graph, history_elements(mixer))
    projected = graph.matmul("shortconv.in_proj", normed)
    window = _after_history(graph, history, graph.new(normed.size, projected), mixer)
    graph.reached("mixer")
    convolved = graph.new(normed.size, window, graph.weight("shortconv.conv"))
    return graph.elementwise(graph.view(projected, mixer.conv_width), convolved)


def _read_state(graph: Recorder, elements: int) -> Tensor:
    """`build_rs` gathers each sequence's state, on the device that keeps it."""
    order = graph.shared("order of the states", Size(4 * graph.ubatch.sequences))
    return graph.new(Size(4 * elements * graph.ubatch.sequences), order, device=graph.place.layer)


def _after_history(graph: Recorder, history: Tensor, tokens: Tensor, mixer: Stateful) -> Tensor:
    """The convolution's input: the last few tokens of the ubatch before, and then these."""
    window = graph.new(graph.values(mixer.conv_width).plus(history.size), history, tokens)
    graph.write_to_cache(graph.view(window))
    return window


def _recur(graph: Recorder, mixer: Recurrent, *sources: Tensor) -> Tensor:
    """`ggml_gated_delta_net` returns the new states behind its output."""
    states = Size(4 * mixer.state_elements * graph.ubatch.sequences * graph.ubatch.snapshots)
    result = graph.new(graph.values(mixer.value_width).plus(states), *sources)
    graph.write_to_cache(Tensor(states, base=result))
    return graph.view(result, mixer.value_width)
