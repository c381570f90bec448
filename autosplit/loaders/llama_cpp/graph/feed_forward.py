"""The graphs of an MLP and of a mixture of experts: `build_ffn` and `build_moe_ffn`."""

from __future__ import annotations

from autosplit.hardware.generations import TURING
from autosplit.loaders.llama_cpp.families import Graph
from autosplit.loaders.llama_cpp.graph.recording import Recorder, Size, Tensor, Where
from autosplit.profiler.model.spec import Declared
from autosplit.profiler.sources.gguf import TYPES

# ggml_cuda_mul_mat_q_fusion_matches: gate and up are one kernel in these types, if their rows fill its tiles.
_FUSED_TYPES, _FUSED_ROWS = ("Q4_K", "Q5_K", "Q6_K", "Q8_0", "IQ4_XS", "NVFP4"), 128


def mlp(graph: Recorder, normed: Tensor, suffix: str = "") -> Tensor:
    return graph.matmul(f"ffn_down{suffix}", _activations(graph, normed, suffix))


def experts_and_shared(graph: Recorder, normed: Tensor, declared: Declared, family: Graph) -> Tensor:
    modules = graph.modules
    is_latent = "ffn_latent_down" in modules
    chosen, weights = _route(graph, graph.matmul("ffn_gate_inp", normed), declared, family, keeps_longer=is_latent)
    routed = graph.matmul("ffn_latent_down", normed) if is_latent else normed
    if family.weighs_before_experts:
        routed = graph.elementwise(graph.new(routed.size.times(graph.active_experts), routed), weights)
    first = len(graph.operations)
    activations, early = _activations(graph, graph.view(routed), "_exps", chosen), None
    if routed is normed and graph.ubatch.is_optimized and _runs_with_experts(graph):
        early = _activations(graph, normed, "_shexp")
        graph.fuse_since(first, normed, chosen)
    factors = None
    if family.rescales_activations:
        magnitudes = graph.new(activations.size, activations)
        factors = graph.new(graph.values(graph.active_experts), magnitudes)
        activations = graph.elementwise(activations, factors)
    output = _sum_of_experts(graph, activations, chosen, None if family.weighs_before_experts else weights, factors)
    if "ffn_latent_up" in modules:
        output = graph.matmul("ffn_latent_up", output)
    if "ffn_down_shexp" not in modules:
        return output
    shared = graph.matmul("ffn_down_shexp", early or _activations(graph, normed, "_shexp"))
    if "ffn_gate_inp_shexp" in modules:
        shared = graph.elementwise(shared, graph.matmul("ffn_gate_inp_shexp", normed))
    return graph.elementwise(output, shared)


def experts_beside_mlp(graph: Recorder, state: Tensor, declared: Declared, family: Graph) -> Tensor:
    """Gemma 4: the router, the experts and the MLP each have their own norm of the state."""
    scaled = graph.with_part(graph.elementwise(state), "ffn_gate_inp", "scale")
    logits = graph.new(graph.values(graph.modules["ffn_gate_inp"].outputs), graph.weight("ffn_gate_inp"), scaled)
    chosen, weights = _route(graph, logits, declared, family, keeps_longer=True)
    activations = _activations(graph, graph.view(graph.norm(state, "pre_ffw_norm_2")), "_exps", chosen)
    routed = _sum_of_experts(graph, activations, chosen, weights)
    dense = graph.norm(mlp(graph, graph.norm(state, "ffn_norm")), "post_ffw_norm_1")
    return graph.elementwise(dense, graph.norm(routed, "post_ffw_norm_2"))


def _route(
    graph: Recorder, logits: Tensor, declared: Declared, family: Graph, *, keeps_longer: bool
) -> tuple[Tensor, Tensor]:
    """The chosen experts, as a view of the order of all, and their weights.

    The fused router keeps its tensors until the graph's next node, which is a view unless it `keeps_longer`.
    """
    first = len(graph.operations)
    probabilities = scores = graph.elementwise(logits)
    if "exp_probs_b" in graph.modules:
        scores = graph.with_part(probabilities, "exp_probs_b", "bias")
    if declared.expert_groups > 1:
        scores = _within_best_groups(graph, graph.view(scores), declared)
    chosen = graph.view(graph.new(logits.size, scores))
    weights = graph.new(graph.values(graph.active_experts), probabilities, chosen)
    if family.normalizes_routing or declared.normalized_routing:
        total = graph.elementwise(graph.new(graph.values(1), weights))
        weights = graph.elementwise(graph.view(weights), total)
    if declared.scaled_routing:
        weights = graph.elementwise(graph.view(weights))
    if declared.expert_groups <= 1:
        graph.fuse_since(first, through_next=keeps_longer)
    return chosen, graph.view(weights)


def _within_best_groups(graph: Recorder, scores: Tensor, declared: Declared) -> Tensor:
    """A group counts by its two best experts. The scores of the groups that lose are masked."""
    groups = declared.expert_groups
    best_two = graph.new(graph.values(2 * groups), scores, graph.new(scores.size, scores))
    order = graph.new(graph.values(groups), graph.new(graph.values(groups), best_two))
    kept = graph.new(graph.values(graph.width(scores) // groups * declared.active_expert_groups), scores, order)
    masked = graph.new(scores.size, scores)
    graph.new(Size(), masked, kept, order)  # writes the kept scores into it
    return graph.view(masked)


def _activations(graph: Recorder, normed: Tensor, suffix: str, chosen: Tensor | None = None) -> Tensor:
    """What goes into the down projection."""
    modules, first = graph.modules, len(graph.operations)

    def project(name: str) -> Tensor:
        if chosen is None:
            return graph.matmul(name + suffix, normed)
        return _scaled(graph, graph.expert_matmul(name + suffix, normed, chosen), name + suffix, chosen)[0]

    if f"ffn_gate{suffix}" in modules:
        gate, up = project("ffn_gate"), project("ffn_up")
        output = graph.new(up.size, gate, up)
        if _is_one_kernel(graph, suffix):
            graph.fuse_since(first)
        return output
    up = project("ffn_gate_up" if f"ffn_gate_up{suffix}" in modules else "ffn_up")
    size = graph.values(modules[f"ffn_down{suffix}"].inputs * (1 if chosen is None else graph.active_experts))
    return graph.elementwise(up) if size == up.size else graph.new(size, up)  # with no gate, or with one in `up`


def _scaled(graph: Recorder, output: Tensor, module: str, chosen: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Some files have a scale for each expert. Returns the result, and the scales if there are any."""
    if "scale" not in graph.modules[module].parts:
        return output, []
    scales = graph.new(
        graph.values(graph.active_experts), graph.new(chosen.size, graph.view(graph.weight(module, "scale"))), chosen
    )
    return graph.elementwise(output, scales), [scales]


def _sum_of_experts(
    graph: Recorder, activations: Tensor, chosen: Tensor, weights: Tensor | None, factors: Tensor | None = None
) -> Tensor:
    each = graph.expert_matmul("ffn_down_exps", activations, chosen)
    width = graph.width(each) // graph.active_experts
    weighted, scales = _scaled(graph, each, "ffn_down_exps", chosen)
    if factors is not None:
        weighted, scales = graph.elementwise(weighted, factors), [*scales, factors]
    first = len(graph.operations)
    if weights is not None:
        weighted = graph.elementwise(weighted, weights)
    total = graph.new(graph.values(width), graph.view(weighted))
    if weights is not None and graph.active_experts > 1:
        graph.fuse_since(first, each, weights, *scales)  # ggml_cuda_match_moe_weighted_reduction
    graph.reached("experts")
    return total


def _is_one_kernel(graph: Recorder, suffix: str) -> bool:
    gate, up = graph.modules[f"ffn_gate{suffix}"].parts, graph.modules[f"ffn_up{suffix}"].parts
    dtype, shape, _ = up["weight"]
    is_supported = dtype in _FUSED_TYPES and shape[-2] % _FUSED_ROWS == 0 and graph.ubatch.capability >= TURING
    return is_supported and gate["weight"] == up["weight"] and "bias" not in up


def _runs_with_experts(graph: Recorder) -> bool:
    """`ggml_cuda_match_shared_expert`: a shared expert of the routed ones' shape and type moves up next to them."""
    names = [f"ffn_{matrix}{suffix}" for suffix in ("_exps", "_shexp") for matrix in ("gate", "up")]
    if not all(name in graph.modules and len(graph.modules[name].parts) == 1 for name in names):
        return False
    weights = [graph.modules[name].parts["weight"] for name in names]
    homes = {graph.home_of(name) for name in (*names, "ffn_down_exps")}
    are_alike = len({(each.dtype, each.shape[-2:]) for each in weights}) == 1 and TYPES[weights[0].dtype].block > 1
    return are_alike and len(homes) == 1 and Where.RAM not in homes
