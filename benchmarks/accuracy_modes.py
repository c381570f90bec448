"""The loaders and modes of `benchmarks.accuracy`. Each draws a case from a seed, plans it, and runs it on the rig."""

import os
import random
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import autosplit
from autosplit.common.units import PAGE_TOKENS, round_up
from benchmarks import exllamav3_tensor
from support.checkpoints import write_folder
from support.checkpoints.gguf_files import model_named, tensors_of, write_gguf
from support.rig import llama_cases, llama_cpp, llama_rivals, llama_rpc, llama_tensor, random_cases, vllm_cases
from support.rig.exllamav3_tensor_cases import peak_mib
from support.rig.harness import CONTEXT_MIB, MIB

LONGEST_PROMPT = 32768  # in llama.cpp, where the rig's time grows with the square of a prompt
RPC_PROMPT = 2500  # every ubatch's mask crosses the loopback
HALVINGS = 5  # of the range from nothing to twice our context, which finds a rival's longest to 6% of ours
NOT_CALCULATED = ["qwen3.8-flash-next", "glm-5.3-flash", "deepseek-v4-flash"]
OWN_CHOICE = dict.fromkeys(["exllamav2", "exllamav3"], "The ExLlamas' own autosplit")
OWN_CHOICE |= dict.fromkeys(["transformers", "autogptq", "gptqmodel"], '`device_map="auto"`')


class Mode(NamedTuple):
    title: str
    run: Callable  # from a seed and a folder to a record
    rivals: Callable | None = None  # likewise, to each rival's longest context as a share of ours
    rivals_are_slow: bool = False


def _about(title, plan, capabilities):
    cards = [gpu.available_bytes // MIB for gpu in plan.gpus]
    return {"case": f"{title} on {cards}: {' '.join(plan.flags)}", "capabilities": sorted(set(capabilities))}


def _peaks(plan, measured):
    return [(gpu.peak_bytes, size) for gpu, size in zip(plan.gpus, measured, strict=False) if gpu.weights_bytes]


def _share_reached(runs, ours, most=None):
    """The first try is our own context."""
    low, high = 0, 2
    for _ in range(HALVINGS):
        share = (low + high) / 2
        context = ours if share == 1 else round_up(int(share * ours), PAGE_TOKENS)
        if context <= (most or context) and runs(context):
            low = share
        else:
            high = share
    return low


def in_pytorch(loader, seed, folder, **drawing):
    case, plan = random_cases.draw_case(seed, folder, loader, **drawing)
    ran, measured = random_cases.run_tightly(case, plan)
    record = _about(case.title, plan, case.capability) | {"ran": ran, "peaks": _peaks(plan, measured)}
    if not plan.cpu_moe:
        squeezed = random.Random(seed).choice([gpu.index for gpu in plan.gpus if gpu.contents])
        record["miss_failed"] = random_cases.a_miss_fails(case, plan, squeezed)
    return record


def rivals_in_pytorch(loader, seed, folder):
    case, plan = random_cases.draw_case(seed, folder, loader)
    splits = {OWN_CHOICE.get(loader): "auto", "The cards' sizes as the split": case.full_sizes}
    return {
        name: _share_reached(partial(case.runs_with, plan, split), plan.context, random_cases.LONGEST)
        for name, split in splits.items()
        if name
    }


def exllamav3_in_tensor_mode(seed, folder):
    draw = random.Random(seed)
    case = exllamav3_tensor.draw_case(draw)
    model = write_folder(case.recipe, Path(folder, "model"))
    os.environ["VGPU_BUSY_EXPERTS"] = draw.choice(["16", "-16", "1024"])
    case = case.with_cards(model)
    plan = case.longest(model)
    report = case.run_with_no_room(plan, model, prompt=700)
    peaks = _peaks(plan, [peak_mib(card) * MIB for card in report["devices"]])
    return _about(str(case), plan, ["8.6"]) | {"ran": report["status"] == "ok", "peaks": peaks}


def _any_architecture(seed, names):
    """The seeds of one mode are evenly spaced, so taking turns would leave some out."""
    return random.Random(f"architecture {seed}").choice(list(names))


def _draw_for_llama(seed, folder, **drawing):
    return llama_cases.draw_case(seed, folder, _any_architecture(seed, llama_cases.ARCHITECTURES), **drawing)


def _llama_record(case, plan, report, differences):
    record = _about(case.title, plan, case.capabilities) | {"ran": not differences, "differences": differences}
    return record | {"peaks": _peaks(plan, report.peaks)}


def llama_by_layers(seed, folder, **drawing):
    case, plan = _draw_for_llama(seed, folder, **drawing)
    report = case.run_tightly(plan, longest_prompt=LONGEST_PROMPT)
    return _llama_record(case, plan, report, llama_cases.differences(plan, report, case.options.get("mmproj")))


def rivals_in_llama(seed, folder):
    case, plan = _draw_for_llama(seed, folder, plain=True)

    def runs(context):
        return llama_rivals.run_with_fit(case, plan, context, only_on_cards=True).ok

    return {"llama.cpp's `--fit --fit-target 128`": _share_reached(runs, plan.context)}


def llama_in_tensor_mode(seed, folder):
    case, plan = llama_tensor.draw_case(seed, folder, _any_architecture(seed, llama_tensor.ARCHITECTURES))
    report = case.run_tightly(plan, longest_prompt=LONGEST_PROMPT)
    return _llama_record(case, plan, report, [] if report.ok else ["it failed"])


def llama_over_rpc(seed, folder):
    """The servers do not report their peaks."""
    cluster, plan = llama_rpc.draw_cluster(seed, folder, offload=random.Random(seed).random() < 1 / 3)
    report = cluster.run_tightly(plan, [301] * (plan.chunk * 3 // 4), min(plan.context - 8, RPC_PROMPT))
    return _llama_record(cluster.case, plan, report, cluster.differences(plan, report)) | {"peaks": []}


def llama_asked(seed, folder):
    """The programs that a plan starts see one virtual card, whichever cards it is for."""
    draw = random.Random(seed)
    name = draw.choice(NOT_CALCULATED)
    model = model_named(name, layers=draw.choice([4, 8]))
    file = write_gguf(model, Path(folder, "m.gguf"), words=True)
    size = sum(tensor.nbytes for tensor in tensors_of(model).values()) // MIB
    shares = [draw.uniform(1, 2) for _ in range(draw.choice([2, 2, 3]))]
    options = {"context": 1024 * draw.choice([4, 8, 16]), "cpu_moe": "auto", "ram": "512GB"}
    total = size * draw.uniform(0.6, 1.4)
    cards = [int(total * share / sum(shares)) + llama_cases.DRIVER_MIB + CONTEXT_MIB + 2500 for share in shares]
    case = llama_cases.Case(name, file, options, cards, [draw.choice(llama_cases.CAPABILITIES)] * len(cards))
    os.environ.update(llama_cpp.environment([8192], capability=case.capabilities[:1]))
    plan = autosplit.plan(file, llama_cpp=llama_cpp.SERVER, **case.machine())
    assert plan.basis == "asked"
    report = case.run_tightly(plan)
    return _llama_record(case, plan, report, [] if report.ok and not report.gave_up_pipelining else ["it failed"])


def in_vllm(seed, folder, **drawing):
    """vLLM fills the cards, so what is compared is the cache that was promised."""
    case, model, plan = vllm_cases.draw_case(seed, folder, **drawing)
    report = case.run(model, plan, *vllm_cases.stages_of(plan))
    ran = report["status"] == "ok" and report["read"] >= plan.context - 1
    record = _about(case.name, plan, case.capabilities) | {"peaks": [], "message": report.get("message")}
    caches = plan.cache_tokens, report.get("cache_tokens", 0)
    return record | {"ran": ran and caches[0] <= caches[1], "cache_tokens": caches}


def rivals_in_vllm(seed, folder):
    """The caches that vLLM finds with its own partition and with ours, on cards in the same order."""
    case, model, plan = vllm_cases.draw_case(seed, folder)
    order, ours = vllm_cases.stages_of(plan)
    reports = [case.run(model, plan, order, each, prompt=False, max_model_len=2048) for each in (None, ours)]
    return {"vLLM's even split": reports[0].get("cache_tokens", 0) / reports[1]["cache_tokens"]}


def _pytorch_mode(title, loader):
    return Mode(title, partial(in_pytorch, loader), partial(rivals_in_pytorch, loader), rivals_are_slow=True)


_LLAMA = "llama.cpp"
# By the seed's remainder.
MODES = [
    _pytorch_mode("ExLlama", "exllama"),
    *[_pytorch_mode("ExLlamaV2", "exllamav2")] * 2,
    *[_pytorch_mode("ExLlamaV3", "exllamav3")] * 2,
    Mode("ExLlamaV3, experts in RAM", partial(in_pytorch, "exllamav3", experts_in_ram=True)),
    Mode("ExLlamaV3, tensor parallel", exllamav3_in_tensor_mode),
    _pytorch_mode("transformers", "transformers"),
    _pytorch_mode("AutoGPTQ", "autogptq"),
    _pytorch_mode("GPTQModel", "gptqmodel"),
    *[Mode(_LLAMA, partial(llama_by_layers, plain=True), rivals_in_llama)] * 2,
    Mode(_LLAMA, llama_by_layers),
    *[Mode(f"{_LLAMA}, a part in RAM", partial(llama_by_layers, offload=True))] * 2,
    Mode(f"{_LLAMA}, asked", llama_asked),
    Mode(f"{_LLAMA}, tensor parallel", llama_in_tensor_mode),
    Mode(f"{_LLAMA}, RPC", llama_over_rpc),
    Mode("vLLM", in_vllm, rivals_in_vllm),
    Mode("vLLM, tensor parallel", partial(in_vllm, tensor_parallel=True)),
]


def mode_of(seed):
    return MODES[seed % len(MODES)]
