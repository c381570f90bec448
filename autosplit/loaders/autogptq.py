"""AutoGPTQ."""

from __future__ import annotations

from autosplit.loaders.base import Settings, Unsupported
from autosplit.loaders.hf import MapLoader
from autosplit.loaders.hf.kernels import Kernel

# SUPPORTED_MODELS in modeling/_const.py, without those that need the model's own code.
_FAMILIES = ("llama", "mistral", "mixtral", "qwen2", "gemma", "opt", "gpt_neox", "gptj", "gpt_bigcode", "falcon")


class AutoGPTQ(MapLoader):
    name, package = "autogptq", "auto-gptq"
    title = "AutoGPTQ"
    checked_releases = ("0.7.1",)
    round_trip = always_biased = True
    converted_on_card = ("F32", "BF16")
    usual_transformers = "4.38.2"

    def _choose_kernel(self) -> Kernel:
        """dynamically_import_QuantLinear. The ExLlamaV2 kernel came with release 0.5."""
        config = self.checkpoint.headers.config
        if config.get("model_type") not in _FAMILIES:
            raise Unsupported(f"it does not know the model type {config.get('model_type')}")
        if self._transformers >= (5,):
            raise Unsupported("it does not import beside transformers 5")
        scaling = config.get("rope_scaling")
        if self._transformers < (4, 43) and isinstance(scaling, dict) and "rope_type" in scaling and len(scaling) > 2:
            raise Unsupported("transformers before 4.43 rejects this model's rope_scaling")
        bits = next(matrix.packed_bits for matrix in self.checkpoint.matrices() if matrix.quantized)
        return Kernel("exllamav2" if bits == 4 and self.version >= (0, 5) else "cuda", bits)

    @property
    def _is_half(self) -> bool:
        return True  # from_quantized takes no notice of the config

    def flags(self, settings: Settings, split: str) -> list[str]:
        """It has no command line. These are the words of the web UI that had it."""
        return ["--gpu-memory", *(f"{round(float(number) * 1024)}MiB" for number in split.split(","))]
