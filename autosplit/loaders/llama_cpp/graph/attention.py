"""The graphs of the mixers that cache keys (`build_attn` and what comes around it), up to the output's projection."""

from __future__ import annotations

from collections.abc import Callable

from autosplit.loaders.llama_cpp.caches import rotation_bytes
from autosplit.loaders.llama_cpp.families import Graph
from autosplit.loaders.llama_cpp.graph.recording import Recorder, Size, Tensor, Where
from autosplit.loaders.llama_cpp.pool import flash_attention_bytes
from autosplit.profiler.model.layers import Attention, Latent
from autosplit.profiler.model.spec import ModelSpec
from autosplit.profiler.sources.gguf import TYPES


def attention(
    graph: Recorder, normed: Tensor, mixer: Attention, model: ModelSpec, family: Graph, meanwhile: Callable[[], None]
) -> Tensor:
    """`meanwhile` records what runs right after the attention kernel."""
    modules, width, kv_width = graph.modules, graph.modules["attn_output"].inputs, mixer.kv_width
    key_type, value_type = graph.ubatch.cache_types
    fused = graph.matmul("attn_qkv", normed) if "attn_qkv" in modules else None

    # In Qwen3.5, half of the queries' projection is a gate for the output.
    query_width = graph.width(fused) - 2 * kv_width if fused else modules["attn_q"].outputs

    def project(name: str, outputs: int) -> Tensor:
        if fused is None:
            return graph.matmul(name, normed)
        is_copied = query_width > width or (TYPES[key_type].block > 1 and (name == "attn_v" or not family.rope))
        return graph.new(graph.values(outputs), fused) if is_copied else graph.view(fused, outputs)

    def positioned(projected: Tensor, norm: str, outputs: int) -> Tensor:
        if norm in modules and modules[norm].parts["weight"].shape == (outputs,) != (mixer.head_dim,):
            heads = graph.view(graph.norm(projected, norm))  # the norm is over all heads
        else:
            heads = graph.norm(graph.view(projected, outputs), norm)
        return _rope(graph, heads, model) if family.rope else heads

    def rotated(tensor: Tensor, *, of_keys: bool) -> Tensor:
        cache_type = key_type if of_keys else value_type
        if not (size := rotation_bytes(mixer.head_dim, cache_type, of_keys=of_keys)):
            return tensor
        matrix = Tensor(Size(size), graph.place.shared_cache)
        matrix.is_weight = True
        return graph.view(graph.new(tensor.size, matrix, tensor))

    projected = project("attn_q", query_width)
    queries = rotated(positioned(projected, "attn_q_norm", width), of_keys=True)
    if mixer.shares_cache_with is None:
        if family.keys_before_values:  # Gemma 4's full layers may take their values from the keys' projection
            raw_keys = project("attn_k", kv_width)
            keys = rotated(positioned(raw_keys, "attn_k_norm", kv_width), of_keys=True)
            raw_values = project("attn_v", kv_width) if fused or "attn_v" in modules else raw_keys
            values = rotated(
                graph.elementwise(graph.view(raw_values)) if family.normalizes_values else raw_values, of_keys=False
            )
        else:
            values = rotated(project("attn_v", kv_width), of_keys=False)
            keys = rotated(positioned(project("attn_k", kv_width), "attn_k_norm", kv_width), of_keys=True)
        _store(graph, keys, "keys", mixer.window)
        _store(graph, values, "values", mixer.window)

    heads = _attend(graph, queries, width // mixer.head_dim, kv_width, kv_width, mixer)
    graph.reached("mixer")
    meanwhile()
    heads = rotated(heads, of_keys=False)
    if "attn_gate" in modules:
        gate = graph.elementwise(graph.matmul("attn_gate", normed))
        heads = graph.elementwise(heads, gate)
    elif query_width > width:
        heads = graph.elementwise(heads, graph.elementwise(graph.new(heads.size, graph.view(projected))))
    return heads


def latent_attention(graph: Recorder, normed: Tensor, mixer: Latent, model: ModelSpec, family: Graph) -> Tensor:
    """The keys' projection is absorbed into the queries, so that all heads attend over the compressed vectors."""
    heads, key_width = graph.modules["attn_k_b"].parts["weight"].shape[0], mixer.rank + mixer.rope_dim

    def joined(compressed: Tensor, rotary: Tensor, count: int) -> Tensor:
        rotary = graph.view(rotary, count * mixer.rope_dim)
        rotary = _rope(graph, rotary, model) if family.rope else rotary
        return graph.new(graph.values(count * key_width), compressed, rotary)

    if "attn_q_a" in graph.modules:
        projected = graph.matmul("attn_q_b", graph.norm(graph.matmul("attn_q_a", normed), "attn_q_a_norm"))
    else:
        projected = graph.matmul("attn_q", normed)
    queries = joined(graph.matmul("attn_k_b", graph.view(projected)), projected, heads)
    compressed = graph.matmul("attn_kv_a_mqa", normed)
    _store(graph, joined(graph.norm(graph.view(compressed, mixer.rank), "attn_kv_a_norm"), compressed, 1), "keys", 0)
    expanded = graph.matmul("attn_v_b", _attend(graph, queries, heads, key_width, 0, mixer))
    return graph.new(expanded.size, expanded)


def _rope(graph: Recorder, heads: Tensor, model: ModelSpec) -> Tensor:
    return graph.elementwise(heads, graph.shared("positions", graph.values(model.declared.position_axes)))


def _store(graph: Recorder, tensor: Tensor, name: str, window: int) -> None:
    """Each token has an int64 index. Without flash attention the values are transposed, so each element has one."""
    size = tensor.size.times(2) if name == "values" and not graph.ubatch.flash else graph.values(2)
    graph.write_to_cache(graph.view(tensor), graph.shared(f"indices of {name} in window {window}", size))


def _attend(
    graph: Recorder, queries: Tensor, heads: int, key_width: int, value_width: int, mixer: Attention | Latent
) -> Tensor:
    """`build_attn_mha`. Latent attention has no `value_width`: its values are a part of its keys."""
    ubatch = graph.ubatch
    if isinstance(mixer, Latent):
        window, value_dim, home = 0, mixer.rank, graph.place.layer
    else:
        window, value_dim, home = mixer.window, mixer.head_dim, graph.place.shared_cache
    cells, output = ubatch.cells(window), graph.values(heads * value_dim)
    key_type, value_type = ubatch.cache_types

    def cached(bytes_per_token: int) -> Size:
        return cells.times(ubatch.streams * bytes_per_token)

    keys = Tensor(cached(TYPES[key_type].nbytes(key_width)), home)
    values = Tensor(cached(TYPES[value_type].nbytes(value_width or key_width)), home)
    mask = graph.shared(f"mask of window {window}", cells.times(ubatch.tokens * (2 if ubatch.flash else 4)))
    # The kernel follows gpt-oss's sinks, if -ot has put them on another card.
    follows_sinks = "attn_sinks" in graph.modules and graph.home_of("attn_sinks") is not Where.RAM
    device = graph.home_of("attn_sinks") if follows_sinks else None
    if ubatch.flash:
        # ggml_cuda_flash_attn_ext_get_alloc_size: FP16 copies of the cache lie behind the output.
        # An RPC server is not told that latent attention's values are a view of its keys, so it makes room for both.
        own_values = value_dim if ubatch.is_remote and not value_width else value_width
        to_convert = sum(width for width, kind in ((key_width, key_type), (own_values, value_type)) if kind != "F16")
        pool = Size(flash_attention_bytes(value_dim, output.fixed, ubatch.capability))
        result = graph.new(output.plus(cached(2 * to_convert)), queries, keys, values, mask, pool=pool, device=device)
        return graph.view(result, heads * value_dim)
    if not value_width:
        values = graph.new(cached(TYPES[key_type].nbytes(value_dim)), values)  # transposed
    # cuBLAS multiplies an FP32 copy of the keys, and then an FP16 copy of the scores.
    score_count = cells.times(ubatch.tokens * heads)
    scores = graph.new(score_count.times(4), keys, queries, pool=cached(4 * key_width).plus(queries.size))
    pool = score_count.times(2).plus(output).plus(cached(4 * value_width))
    mixed = graph.new(output, values, graph.elementwise(scores, mask, device=device), pool=pool)
    return mixed if isinstance(mixer, Latent) else graph.new(output, mixed)
