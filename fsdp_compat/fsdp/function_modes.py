"""What a `TorchFunctionMode` needs to know of torch. Imports no torch at the top."""

from typing import Any


def active_modes() -> list[Any]:
    """This thread's, the outermost first."""
    import torch

    return torch.overrides._get_current_function_mode_stack()
