import gc
import os
import sys

from modules import shared

if shared.ERA == 2023 and os.environ.get("REAL"):
    import torch  # noqa: F401 - later eras wait for the first load


def load_model(model_name, loader=None):
    shared.model_name = model_name
    functions = {name.removesuffix("_loader").lower(): each for name, each in globals().items()}
    functions["llama.cpp"] = functions.get("llama_cpp_server")
    shared.args.loader = loader = loader or shared.args.loader
    if os.environ.get("REAL"):
        import torch  # noqa: F401
    model = functions[loader.lower()](model_name)
    if loader.lower().startswith("exllama"):
        shared.settings["truncation_length"] = getattr(shared.args, shared.CONTEXT)
    return model, None


def unload_model(keep_model_name=False):
    if shared.model is None:
        return
    getattr(shared.model, "unload", lambda: None)()
    shared.model = None
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
    shared.model_name = shared.model_name if keep_model_name else "None"


def _dispatch(kind):
    def load(model_name):
        args = shared.args
        split = [float(number) for number in args.gpu_split.split(",")] if args.gpu_split else None
        context = getattr(args, shared.CONTEXT)
        shared.report(load=model_name, split=args.gpu_split, context=context, torch="torch" in sys.modules)
        if getattr(args, "no_sdpa", False):
            shared.report(step="no_sdpa")
        if not os.environ.get("REAL"):
            return model_name
        from modules import backends

        return getattr(backends, kind.lower().removesuffix("_hf"))(model_name, split, context, kind.endswith("_HF"))

    return load


def llama_cpp_server_loader(model_name):
    from modules.llama_cpp_server import last_flags

    args = shared.args
    shared.report(load=model_name, split=args.tensor_split, context=args.ctx_size, gpu_layers=args.gpu_layers)
    shared.report(step="server", flags=last_flags(args))
    return model_name


_KINDS = {
    2023: ["ExLlama", "ExLlama_HF", "AutoGPTQ"],
    2025: ["ExLlamav2", "ExLlamav2_HF", "transformers"],
    2026: ["ExLlamav3", "ExLlamav3_HF", "transformers"],
}
globals().update({f"{kind}_loader": _dispatch(kind) for kind in [*_KINDS[shared.ERA], "TensorRT_LLM"]})
