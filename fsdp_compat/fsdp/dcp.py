"""The private helpers of torch's own checkpoint code that ours builds on."""

from torch.distributed.checkpoint._nested_dict import unflatten_state_dict
from torch.distributed.checkpoint.planner_helpers import _create_read_items as create_read_items
from torch.nn.modules.batchnorm import _NormBase as RunningNorm
from torch.nn.modules.module import _IncompatibleKeys as IncompatibleKeys

from fsdp_compat.engine.library_types import Optimizer

__all__ = ["IncompatibleKeys", "RunningNorm", "create_read_items", "init_optimizer_state", "unflatten_state_dict"]


def init_optimizer_state(optimizer: Optimizer) -> None:
    from torch.distributed.checkpoint.state_dict import _init_optim_state

    _init_optim_state(optimizer)


# The lists in the state of torch's schedulers that have an entry for each parameter group.
SCHEDULED_BY_GROUP = ("base_lrs", "_last_lr", "lr_lambdas", "min_lrs")
