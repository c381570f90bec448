"""What to do about each cause of a failure, in the settings of the program that wrote the log."""

from __future__ import annotations

from autosplit.doctor.evidence import Setting
from autosplit.doctor.programs import KOBOLDCPP, LLAMA_CPP, LLAMA_CPP_PYTHON, LM_STUDIO, OLLAMA, TABBYAPI, VLLM
from autosplit.hardware.pinned import WAYS_OUT

ABOUT_FIT = ("split", "context", "vram")
_PLAN = "Add --model here for settings that fit."
_MORE_RAM = (
    "Close other programs, and enlarge the swap or Windows' page file. Under WSL2, raise memory= in .wslconfig; in a "
    "container, its memory limit."
)
_NO_IOMMU = "To cure it, boot with iommu=pt or turn the IOMMU off."
_NO_P2P = (
    "Unset GGML_CUDA_P2P if it is set: any value, even 0, turns direct copies on. Try one card to confirm, and "
    f"`autosplit doctor --probe` tests the copies. {_NO_IOMMU}"
)
_NOT_PINNED = "Set GGML_CUDA_NO_PINNED=1 to use ordinary RAM. `autosplit doctor --probe` finds how much can be pinned."
_ROOM_FOR_PROJECTOR = (
    "The context and the chunk do not size the projector. Leave room for it on its card: `autosplit plan MODEL "
    "--mmproj FILE` does."
)
_ROOM_FOR_SECOND_MODEL = (
    "Leave room for the second model on that card: `autosplit plan MODEL --reserve SIZE` gives a split that does, and "
    "--draft MODEL or --mtp plans a draft with it."
)

# By cause. The last two are not causes of their own, but kinds of `split`.
FIXES = {
    "split": "`autosplit plan MODEL --context N` gives the split that works. Or add --model here.",
    "context": (
        "Shorten the context, or use a Q8 or Q4 cache or a smaller chunk. `autosplit plan MODEL` gives the longest "
        "that fits. Or add --model here."
    ),
    "vram": (
        "Use a smaller quantization, a shorter context or another card. `autosplit plan MODEL` says what would fit. "
        "Or add --model here."
    ),
    "pinned-memory": (
        "No split or smaller context helps, and nor does a higher memory= in .wslconfig or ulimit -l. Pin less: "
        "`autosplit offload` has the way for FlexGen and mixtral-offloading, and llama.cpp has GGML_CUDA_NO_PINNED=1. "
        f"Or {WAYS_OUT[0].lower()}{WAYS_OUT[1:]}. `autosplit doctor --probe` finds your limit."
    ),
    "host-memory": (
        "Close other programs, and enlarge the swap or Windows' page file to at least the model's size. Under WSL2, "
        "raise memory= and swap= in .wslconfig; in a container, its memory limit. Changing the split will not help."
    ),
    "fragmentation": (
        "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True before the program starts. On Windows, which lacks "
        "that, try max_split_size_mb:512, or leave room with `autosplit plan --reserve`."
    ),
    "busy-gpu": (
        "Close what holds the card, often an earlier copy of the same program: `autosplit gpus` names it. "
        "`autosplit plan` plans for the memory that is free."
    ),
    "peer-copy": (
        "`autosplit doctor --probe` tests the copies. Send them through RAM: `autosplit run`, ExLlama's "
        "--gpu_peer_fix, EXLLAMA_NO_P2P_COPY=1 in ExLlamaV3, or no GGML_CUDA_P2P in llama.cpp. To cure it, boot with "
        "iommu=pt or turn the IOMMU off."
    ),
    "bad-download": (
        "`autosplit inspect MODEL` names the file. Download it again, or run `git lfs pull` in a cloned folder."
    ),
    "sysmem-fallback": (
        "The model and context are too large for the card: `autosplit plan MODEL` says what fits. To get an error "
        "instead of a crawl, set 'CUDA - Sysmem Fallback Policy' to 'Prefer No Sysmem Fallback' in NVIDIA's "
        "control panel."
    ),
    "unknown": (
        "Give the whole log, from the command to the last line of the error. `autosplit doctor` checks this machine, "
        "and `autosplit check MODEL --gpu-split ...` judges a split."
    ),
    "projector": _ROOM_FOR_PROJECTOR,
    "second model": _ROOM_FOR_SECOND_MODEL,
}
_GGUF_FIXES = {"peer-copy": _NO_P2P, "pinned-memory": _NOT_PINNED}
_PROGRAM_FIXES = {
    LLAMA_CPP.name: {
        "split": f"Give that card a smaller share in -ts, or leave -ts and -ngl out, so that --fit chooses. {_PLAN}",
        "context": f"Lower -c or -ub, or quantize the cache with -ctk q8_0 -ctv q8_0 and -fa on. {_PLAN}",
        "vram": f"Lower -ngl, keep experts in system RAM with -ncmoe, or use a smaller quantization. {_PLAN}",
        "host-memory": (
            "Use a smaller quantization, lower -c, or put more layers on the cards with -ngl. Leave out --no-mmap and "
            f"--mlock, which hold the weights in RAM. {_MORE_RAM}"
        ),
        "projector": f"{_ROOM_FOR_PROJECTOR} Or keep it in system RAM with --no-mmproj-offload.",
    },
    OLLAMA.name: {
        "split": (
            "Ollama chooses the split itself. Make it leave room with OLLAMA_GPU_OVERHEAD (bytes on each card), lower "
            "num_gpu, or hide a small card with CUDA_VISIBLE_DEVICES."
        ),
        "context": (
            "Lower num_ctx (or OLLAMA_CONTEXT_LENGTH), num_batch or OLLAMA_NUM_PARALLEL, or set "
            "OLLAMA_FLASH_ATTENTION=1 and OLLAMA_KV_CACHE_TYPE=q8_0. OLLAMA_GPU_OVERHEAD makes Ollama leave more room."
        ),
        "vram": (
            "Lower num_gpu, or unset it so that Ollama chooses. If it is not set, make Ollama leave room with "
            "OLLAMA_GPU_OVERHEAD (bytes on each card), lower num_ctx, or pull a smaller quantization."
        ),
        "host-memory": f"Pull a smaller quantization, or lower num_ctx or OLLAMA_NUM_PARALLEL. {_MORE_RAM}",
        "busy-gpu": (
            "Close what holds the card: `autosplit gpus` names it, and `ollama ps` and `ollama stop` show and unload "
            "Ollama's own models. Or hide that card with CUDA_VISIBLE_DEVICES."
        ),
        "bad-download": (
            "Run `ollama rm` and `ollama pull` again. Before you import a GGUF in several parts, join them with "
            "`llama-gguf-split --merge`."
        ),
        "projector": (
            "The context does not size the projector. Make Ollama leave room for it with OLLAMA_GPU_OVERHEAD (bytes "
            "on each card), or lower num_gpu."
        ),
        "second model": (
            "Unload the first model with `ollama stop`, or set OLLAMA_MAX_LOADED_MODELS=1. To keep both, leave room "
            "with OLLAMA_GPU_OVERHEAD (bytes on each card)."
        ),
        "unknown": (
            "Give the server's log, which has the runner's own error: `journalctl -u ollama`, or server.log on Windows "
            "and macOS. OLLAMA_DEBUG=1 adds detail."
        ),
    },
    KOBOLDCPP.name: {
        "split": f"Give that card a smaller share in --tensor_split, or lower --gpulayers. {_PLAN}",
        "context": f"Lower --contextsize or --batchsize, or quantize the cache with --quantkv. {_PLAN}",
        "vram": f"Lower --gpulayers, keep experts in system RAM with --moecpu, or use a smaller quantization. {_PLAN}",
        "host-memory": (
            f"Use a smaller quantization, lower --contextsize, or add --usemmap and leave out --usemlock. {_MORE_RAM}"
        ),
        "projector": f"{_ROOM_FOR_PROJECTOR} Or keep it in system RAM with --mmprojcpu.",
    },
    LM_STUDIO.name: {
        "split": "Lower GPU Offload in the model's load settings, or turn the smallest card off under Hardware.",
        "context": (
            "In the model's load settings, lower Context Length or Evaluation Batch Size, or turn on Flash Attention "
            "and K and V Cache Quantization."
        ),
        "vram": "Lower GPU Offload in the model's load settings, or use a smaller quantization.",
        "host-memory": (
            f"Use a smaller quantization, lower Context Length, or turn off Keep Model in Memory. {_MORE_RAM}"
        ),
        "unknown": "Give LM Studio's developer log, which has llama.cpp's own error.",
    },
    LLAMA_CPP_PYTHON.name: {
        "split": f"Give that card a smaller share in tensor_split. {_PLAN}",
        "context": f"Lower n_ctx or n_ubatch, or set flash_attn=True and a quantized type_k and type_v. {_PLAN}",
        "vram": f"Lower n_gpu_layers, or use a smaller quantization. {_PLAN}",
        "unknown": "Load with verbose=True, and give the whole log: llama.cpp's own error comes before Python's.",
    },
    VLLM.name: {
        "split": (
            "--tensor-parallel-size times --pipeline-parallel-size must not exceed the visible cards, and the first "
            "must divide the model's heads. For three cards, or unequal ones, use --pipeline-parallel-size with a "
            "VLLM_PP_LAYER_PARTITION that has one number for each card and adds up to the model's layers."
        ),
        "context": (
            "Lower --max-model-len, --max-num-batched-tokens or --max-num-seqs. If vLLM had already made its cache, "
            "lower --gpu-memory-utilization to leave more room beside it, or add --enforce-eager."
        ),
        "vram": (
            "Use a quantized model, more cards with --tensor-parallel-size or --pipeline-parallel-size, or "
            "--cpu-offload-gb. If it only just misses, raise --gpu-memory-utilization, lower --max-num-batched-tokens "
            "or add --enforce-eager."
        ),
        "busy-gpu": (
            "Close what holds the card, often an earlier vLLM's workers: `autosplit gpus` names it. To share the card, "
            "lower --gpu-memory-utilization."
        ),
        "fragmentation": (
            "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True before vLLM starts, or lower "
            "--gpu-memory-utilization or --max-num-batched-tokens."
        ),
        "peer-copy": (
            "Set NCCL_P2P_DISABLE=1 and add --disable-custom-all-reduce. `autosplit doctor --probe` tests the copies. "
            f"{_NO_IOMMU}"
        ),
        "pinned-memory": "Lower --cpu-offload-gb. `autosplit doctor --probe` finds how much can be pinned.",
        "unknown": "Give the whole log. vLLM prints a worker's own error far above its last line.",
    },
    TABBYAPI.name: {
        "split": f"Change gpu_split in config.yml, or raise autosplit_reserve if TabbyAPI splits by itself. {_PLAN}",
        "context": (
            f"In config.yml, lower max_seq_len and cache_size, or chunk_size, or set cache_mode to Q8 or Q4. {_PLAN}"
        ),
    },
}
_ASYNC_ALLOCATOR = "The error is from PyTorch's cudaMallocAsync allocator, which can fail where the usual one fits."


def fix_for(cause: str, setting: Setting) -> str:
    fixes = FIXES
    if setting.program and setting.program.runs_gguf:
        fixes = fixes | _GGUF_FIXES
    if setting.program:
        fixes = fixes | _PROGRAM_FIXES[setting.program.name]
    return with_allocator_advice(fixes[cause], setting) if cause in ABOUT_FIT else fixes[cause]


def without_model_advice(fix: str) -> str:
    """For a user who has given the model already."""
    return fix.replace(f" {_PLAN}", "").replace(" Or add --model here.", "")


def with_allocator_advice(fix: str, setting: Setting) -> str:
    if not setting.allocates_asynchronously:
        return fix
    switch = "`cuda_malloc_async: false` in config.yml"
    if setting.program is not TABBYAPI:
        switch = f"PYTORCH_CUDA_ALLOC_CONF=backend:native (in TabbyAPI, {switch})"
    return f"{_ASYNC_ALLOCATOR} First set {switch}. If it still fails: {fix}"
