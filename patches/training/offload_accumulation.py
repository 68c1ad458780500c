"""With CPU offload, FSDP1 copies each reduced gradient to the host, over the one that is there.

So a step of several backward passes outside `no_sync` trains on the last of them alone. The patch brings a gradient
that is not zero back to the device, where FSDP adds to it as without offload. Delete it when torch does so itself.
"""

from typing import Any

from fsdp_compat.engine.messages import announce
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.fsdp.offload import fetch_gradient, has_gradient_on_device, host_gradient, is_offloaded
from fsdp_compat.fsdp.states import stage_of
from fsdp_compat.fsdp.targets import FSDP1_HANDLE


def prepare_gradient(original: Original, handle: Any) -> None:
    if (earlier := host_gradient(handle)) is not None and earlier.any():
        announce(
            PATCH.id,
            "with CPU offload, a backward pass adds to the gradients and does not replace them. If your script adds up "
            "the passes' gradients itself, remove that",
        )
        fetch_gradient(handle)
    original(handle)


def sharded_grad(original: Original, handle: Any) -> Any:
    """A forward pass would give the parameters their last gradients again, although `zero_grad` has dropped them."""
    if is_offloaded(handle) and stage_of(handle) == "FORWARD" and not has_gradient_on_device(handle):
        return handle.flat_param.grad
    return original(handle)


PATCH = Patch(
    id="offload-accumulation",
    fixes="gradients accumulate under FSDP1 with CPU offload",
    symptom="With CPU offload, a step of several batches trains on the last batch alone",
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range()},
    upstream="https://github.com/pytorch/pytorch/issues/73784",
    needs=("unused-parameters-fsdp1",),  # or a unit that a pass has skipped holds an old gradient
    targets=(
        Wrap(FSDP1_HANDLE, "FlatParamHandle.prepare_gradient_for_backward", prepare_gradient),
        Wrap(FSDP1_HANDLE, "FlatParamHandle.sharded_grad", sharded_grad),
    ),
)
