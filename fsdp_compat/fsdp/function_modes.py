"""What a `TorchFunctionMode` needs to know of torch. Imports no torch at the top."""

from typing import Any

from fsdp_compat.fsdp.units import compiled_module


def active_modes() -> list[Any]:
    """This thread's, the outermost first."""
    import torch

    return torch.overrides._get_current_function_mode_stack()


def called_while_tracing(function: Any) -> Any:
    """torch.compile calls it for real, and leaves it out of the graph. Unlike the public way, it imports no dynamo."""
    function._dynamo_marked_constant = True
    return function


def is_compiled(module: Any) -> bool:
    """By `torch.compile(module)` or `module.compile()`."""
    call = vars(module).get("_compiled_call_impl")
    return compiled_module(module) is not None or hasattr(call, "_torchdynamo_orig_callable")
