"""ExLlamaV2."""

from autosplit.loaders.contract.cards import FP16_KERNELS
from autosplit.loaders.contract.info import CacheTypes, LoaderInfo
from autosplit.loaders.contract.speed import DeviceSpeed, SpeedModel
from autosplit.loaders.exllama_shared import ROUND_CONTEXTS

INFO = LoaderInfo(
    name="exllamav2",
    title="ExLlamaV2",
    package="exllamav2",
    checked_releases=("0.3.2",),
    formats=("exl2", "gptq", "unquantized"),
    options=frozenset({"chunk", "cache_tokens", "draft", "vision"}),
    caches=CacheTypes(("fp16", "q8", "fp8", "q6", "q4")),
    opens_first_card=True,  # stloader.py synchronizes the current device after every tensor
    round_contexts=ROUND_CONTEXTS,
    speed=SpeedModel(card=DeviceSpeed(0.88, 36e-6)),
    smaller_format="an EXL2 quantization",
    oldest_card=FP16_KERNELS,
    hf_variant={},
)
