"""The libraries' classes, for annotations only. At run time each is `Any`, so that naming one imports nothing."""

from typing import TYPE_CHECKING, Any

__all__ = ["Accelerator", "DType", "Device", "FsdpPlugin", "Module", "Optimizer", "Tensor", "Trainer"]

if TYPE_CHECKING:
    from accelerate import Accelerator
    from accelerate import FullyShardedDataParallelPlugin as FsdpPlugin
    from torch import Tensor
    from torch import device as Device
    from torch import dtype as DType
    from torch.nn import Module
    from torch.optim import Optimizer
    from transformers import Trainer
else:
    Accelerator = DType = Device = FsdpPlugin = Module = Optimizer = Tensor = Trainer = Any
