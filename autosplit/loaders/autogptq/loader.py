"""AutoGPTQ as a `Loader`."""

from __future__ import annotations

from autosplit.common.errors import Unsupported
from autosplit.loaders.autogptq import INFO
from autosplit.loaders.autogptq.releases import kernel_for
from autosplit.loaders.hf.loader import DeviceMapLoader
from autosplit.loaders.hf.matmul import MatmulKernel, quantized_bits
from autosplit.loaders.hf.weights import Reader

# SUPPORTED_MODELS in modeling/_const.py, without those that need the model's own code.
MODEL_TYPES = ("llama", "mistral", "mixtral", "qwen2", "gemma", "opt", "gpt_neox", "gptj", "gpt_bigcode", "falcon")


class AutoGPTQ(DeviceMapLoader):
    info, usual_transformers = INFO, "4.38.2"
    reader = Reader(is_transformers=False, always_biased=True, converted_on_card=("F32", "BF16"))
    can_use_flash_attn = False

    def _choose_matmul(self) -> MatmulKernel:
        if (model_type := self.model.declared.model_type) not in MODEL_TYPES:
            raise Unsupported(f"autosplit does not know the model type {model_type}")
        if self._release.quantizes_through_gptqmodel:
            raise Unsupported("it does not import beside transformers 5")
        scaling = self.model.headers.config.get("rope_scaling")
        # Old releases accept only a rope_scaling of exactly a type and a factor.
        if (
            not self._release.reads_rope_type
            and isinstance(scaling, dict)
            and "rope_type" in scaling
            and len(scaling) > 2
        ):
            raise Unsupported("transformers before 4.43 rejects this model's rope_scaling")
        bits = quantized_bits(self.model)
        return MatmulKernel(kernel_for(bits, self.version), bits)

    def _runs_in_fp16(self) -> bool:
        return True  # from_quantized ignores the config's dtype

    def _flags(self, split: str) -> list[str]:
        """It has no command line. These are the flags of the web UI's releases that had it."""
        return ["--gpu-memory", *(f"{round(float(number) * 1024)}MiB" for number in split.split(","))]


LOADER = AutoGPTQ
