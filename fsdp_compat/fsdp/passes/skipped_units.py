"""How a rank joins the collectives of a unit that it does not run, without disturbing its own pass."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.library_types import Tensor
from fsdp_compat.engine.messages import announce
from fsdp_compat.fsdp.offload import host_gradient
from fsdp_compat.fsdp.param_groups import is_resting, reshard
from fsdp_compat.fsdp.passes.fsdp2_gradients import complete_gradients
from fsdp_compat.fsdp.process_groups import fsdp1_peers
from fsdp_compat.fsdp.states import UnitState, stage_of

_CHANGE = "ranks run different units, and each joins the collectives of those that it skips"


class Fsdp2Shadow:
    def __init__(self, patch_id: str) -> None:
        self.patch_id = patch_id

    def check(self, group: Any) -> None:
        announce(self.patch_id, _CHANGE)
        if group._use_post_forward_mesh:
            raise FsdpCompatError(
                f"only some ranks run {group._module_fqn or 'the root'}, and with an integer reshard_after_forward the "
                "others cannot join its collectives. Set reshard_after_forward to True or False."
            )

    def gather(self, group: Any) -> None:
        needed = group.is_unsharded or group._all_gather_result is not None
        with _setting(group, _training_state=type(group._training_state).IDLE):
            self.release(group)
            group.unshard()
            group.wait_for_unshard()
            if not needed:
                reshard(group)

    def reduce(self, group: Any) -> None:
        # Reductions add up, so it is no harm if this rank has more gradients for the unit later.
        with _setting(group, _training_state=type(group._training_state).PRE_BACKWARD, reshard_after_backward=False):
            complete_gradients(group)
            group.post_backward()

    def release(self, group: Any) -> None:
        group.wait_for_unshard()
        reshard(group)


class Fsdp1Shadow:
    """A handle may be in any state when its turn comes, so a stand-in with tensors of its own runs the collective."""

    def __init__(self, patch_id: str, states: list[Any]) -> None:
        self.patch_id = patch_id
        self.states = {state._handle: state for state in states}
        self.received: dict[Any, Any] = {}  # handle -> this rank's shard of the other ranks' gradients

    def check(self, handle: Any) -> None:
        announce(self.patch_id, _CHANGE)

    def gather(self, handle: Any) -> None:
        shard = handle.flat_param._local_shard
        dtype = shard.dtype if handle._force_full_precision else handle._fwd_bwd_param_dtype
        with _undisturbed(self.states[handle]):
            shard = shard.to(handle.device, dtype)
            _stand_in(handle, shard)._all_gather_flat_param(shard.new_empty(shard.numel() * handle.world_size))

    def reduce(self, handle: Any) -> None:
        import torch

        state, flat_param = self.states[handle], handle.flat_param
        size = flat_param._unpadded_unsharded_size
        with _undisturbed(state):
            holder = torch.empty((), dtype=flat_param._local_shard.dtype, device=handle.device).expand(size)
            holder.grad = torch.zeros(size, dtype=holder.dtype, device=handle.device)
            if not handle.uses_sharded_strategy and flat_param.grad is not None:
                holder.grad.copy_(flat_param.grad)  # without shards, the average replaces all that a rank holds
            _reduce(state, _stand_in(handle, holder))
        if handle.uses_sharded_strategy:
            self.received[handle] = self.received.get(handle, 0) + holder._saved_grad_shard
        else:
            flat_param.grad = torch.empty_like(flat_param)
            flat_param.grad.data = holder.grad.to(flat_param.dtype)
            self.received[handle] = None

    def release(self, handle: Any) -> None:
        free([handle])

    def hand_over(self) -> None:
        """Add what was received to the gradients. Call it when this rank's own backward is over."""
        from torch.distributed.fsdp import _runtime_utils as runtime

        for handle, shard in self.received.items():
            state = self.states[handle]
            with _undisturbed(state):
                runtime._catch_all_reshard(state)
                if shard is None:
                    gradient = handle.flat_param.grad
                else:
                    if (earlier := host_gradient(handle)) is not None:
                        shard, handle.flat_param.grad = shard + earlier.to(shard.device), None
                    elif not handle._offload_params:  # or torch would demand that the unit is on the device
                        with _setting(handle, _training_state=type(handle._training_state).IDLE):
                            handle.prepare_gradient_for_backward()
                    gradient = runtime._accumulate_sharded_grad(state, handle, shard)
                _mark_reduced(handle)
                runtime._post_reduce_grad_callback(state, handle, gradient)
        self.received.clear()


def free(handles: list[Any]) -> None:
    """Free these FSDP1 units' gathered weights, unless they are in use."""
    for handle in filter(is_resting, handles):
        reshard(handle)


def will_gather(group: Any) -> bool:
    if group._all_gather_result is not None or group.is_unsharded:
        return False
    return getattr(group, "unshard_in_backward", True) or stage_of(group) != "PRE_BACKWARD"


def free_idle(root: UnitState, frozen_too: bool) -> None:
    free([handle for handle in root._all_handles if handle.flat_param.requires_grad or frozen_too])


def reset_unfinished(root: UnitState) -> None:
    """Without shards, FSDP1 takes a unit whose backward was begun and not finished for one that it has reset."""
    for handle in root._all_handles:
        if not handle.uses_sharded_strategy and (handle._prefetched or stage_of(handle) == "BACKWARD_PRE"):
            handle.reshard(False)


def with_leftovers(states: list[UnitState]) -> list[UnitState]:
    """Pick the FSDP1 units that this pass has skipped, and that hold a gradient from `no_sync`."""
    skipped = [state for state in states if state._handle and state._handle._training_state.name != "BACKWARD_POST"]
    # Only a pass that reduces resets `_post_backward_called`.
    flats = [(state, state._handle.flat_param) for state in skipped]
    return [state for state, flat in flats if flat._post_backward_called and flat.grad is not None]


def reduce_leftover(state: Any) -> None:
    """Reduce the whole gradient that an FSDP1 unit got under `no_sync`, when the pass after it skipped the unit."""
    from torch.distributed.fsdp import _runtime_utils as runtime

    with _undisturbed(state):
        runtime._catch_all_reshard(state)
        _mark_reduced(state._handle)
        _reduce(state, state._handle)


def _reduce(state: Any, handle: Any) -> None:
    from torch.distributed.fsdp import _runtime_utils as runtime

    if not runtime._low_precision_hook_enabled(state) and not handle._force_full_precision:
        handle.flat_param.grad.data = handle.flat_param.grad.to(handle._reduce_dtype)
    (runtime._reduce_grad if handle.uses_sharded_strategy else runtime._reduce_grad_no_shard)(state, handle)


def _mark_reduced(handle: Any) -> None:
    handle._training_state = type(handle._training_state).BACKWARD_POST
    handle.flat_param._post_backward_called = True


def _stand_in(handle: Any, tensor: Tensor) -> Any:
    stand_in = copy.copy(handle)
    stand_in.flat_param, stand_in._use_orig_params, stand_in._offload_params = tensor, False, False
    return stand_in


@contextlib.contextmanager
def _undisturbed(state: Any) -> Iterator[None]:
    """Run on the stream that FSDP1 reduces on, with nothing else in flight, so that no buffer is reused too early."""
    import torch

    peers = fsdp1_peers(state)
    peers.wait_for_device()
    with _setting(state, training_state=type(state.training_state).FORWARD_BACKWARD), torch.no_grad():
        with state._device_handle.stream(state._post_backward_stream):
            yield
    peers.wait_for_device()


@contextlib.contextmanager
def _setting(owner: Any, **values: Any) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(before)
