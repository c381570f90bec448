"""Routing GPU-to-GPU copies through system RAM, for a model that accelerate's hooks spread over several cards.

`--print python` prints the source of this function, so any edit to it changes that output.
"""

from __future__ import annotations

from typing import Any


def copy_through_host(model: Any) -> None:
    """Direct copies between cards are not known to work here. Only this model's hooks change."""
    from accelerate.hooks import AlignDevicesHook
    from accelerate.utils import find_device, recursively_apply

    def staged(data: Any, card: Any, skipped: Any) -> Any:
        def leave(tensor: Any) -> Any:
            return (
                tensor.cpu()
                if tensor.is_cuda and str(card) not in (str(tensor.device), str(tensor.device.index))
                else tensor
            )

        if not isinstance(data, dict):
            return recursively_apply(leave, data)
        skipped = [skipped] if isinstance(skipped, str) else skipped or []
        return type(data)(
            {key: value if key in skipped else recursively_apply(leave, value) for key, value in data.items()}
        )

    def pre_forward(hook: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        source, card = find_device([args, kwargs]), hook.execution_device
        if card is not None:
            args, kwargs = staged(args, card, None), staged(kwargs, card, hook.skip_keys)
        arguments = AlignDevicesHook.pre_forward(hook, module, *args, **kwargs)
        hook.input_device = source
        return arguments

    def post_forward(hook: Any, module: Any, output: Any) -> Any:
        if hook.io_same_device and hook.input_device is not None:
            output = staged(output, hook.input_device, hook.skip_keys)
        return AlignDevicesHook.post_forward(hook, module, output)

    through_host = type("ThroughHost", (AlignDevicesHook,), {"pre_forward": pre_forward, "post_forward": post_forward})
    for module in model.modules():
        attached = getattr(module, "_hf_hook", None)
        for hook in getattr(attached, "hooks", [attached]):
            if type(hook) is AlignDevicesHook:
                hook.__class__ = through_host
