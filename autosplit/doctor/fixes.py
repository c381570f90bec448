"""What to do about each cause of a failure."""

from autosplit.hardware.pinned import WAYS_OUT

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
        "`autosplit doctor --probe` tests the copies. Send them through the host: `autosplit run`, ExLlama's "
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
}
