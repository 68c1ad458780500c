"""A whole copy of an FSDP2 unit's weights."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.overriding import overriding
from fsdp_compat.fsdp.containers import CastHooks
from fsdp_compat.fsdp.gathered.base import Piece, Size, UnitCopy, Weights, eager
from fsdp_compat.fsdp.owners import own_modules
from fsdp_compat.fsdp.param_groups import holders_of, reshard
from fsdp_compat.fsdp.states import UnitState, param_groups
from fsdp_compat.fsdp.units import is_unit


class Fsdp2Copy(UnitCopy):
    def __init__(self, unit: Any, as_stock: bool, refresh: Callable[[UnitState], None], mixed_precision: bool) -> None:
        """With `as_stock`, what FSDP would leave gathered after a pass is left gathered afterwards.

        `refresh` gets a root before anything is read from it, to free what is stale.
        """
        super().__init__(unit)
        state, self._as_stock = self.state, as_stock
        state._lazy_init()
        if state._is_root:
            refresh(state)
        self._is_cast = mixed_precision
        self.modules = list(getattr(state, "_modules", [unit]))
        self.groups = param_groups(state)
        self.sharded = [group for group in self.groups if not group.is_unsharded]
        self.device = state._device
        self._policy = state._mp_policy if mixed_precision else type(state._mp_policy)()
        self.input_dtype = self._policy.param_dtype if self._policy.cast_forward_inputs else None
        meshes = [group.mesh_info for group in self.sharded]
        if not mixed_precision and any(p.param_dtype and not _is_plain(g) for g in self.groups for p in g.fsdp_params):
            raise FsdpCompatError(
                "These shards can be gathered only in lower precision, so they cannot be edited whole."
            )
        self.shard_groups = _groups_named(meshes, "shard_process_group")
        self.replica_groups = _groups_named(meshes, "replicate_process_group")
        self.stays = not any(group._reshard_after_forward for group in self.sharded)
        parameters = [parameter for group in self.groups for parameter in group.fsdp_params]
        self.trains = any(parameter.sharded_param.requires_grad for parameter in parameters)
        ignored = _ignored(unit, self.groups)
        is_split = any(placement.is_shard() for p in ignored for placement in getattr(p, "placements", ()))
        self.entangled = is_split or any(parameter.is_dtensor for parameter in parameters)
        alone = any(getattr(group.mesh_info, "shard_mesh_size", 1) == 1 for group in self.groups)
        self.has_own_parts = alone or any(parameter.dim() for parameter in ignored)  # scalars are replicas

    def step_in(self, stack: contextlib.ExitStack) -> None:
        state = self.state
        changes: dict[str, Any] = {"_states_to_forward_prefetch": [], "_training_state": state._training_state}
        changes["_mp_policy"] = self._policy
        if "_fsdp_param_groups" in vars(state):
            changes["_fsdp_param_groups"] = []
        else:
            changes["_fsdp_param_group"] = None
        stack.enter_context(overriding(state, changes))
        # An exception would leave these saying that a forward pass is under way.
        stack.enter_context(overriding(state._state_ctx, {"iter_forward_root": state._state_ctx.iter_forward_root}))
        waiting: set[Any] = getattr(state, "_modules_to_run_forward", set())
        stack.callback(waiting.update, set(waiting))
        stack.callback(waiting.clear)

    def mute(self, stack: contextlib.ExitStack) -> bool:
        state = self.state
        cast = getattr(state, "_cast_forward_inputs", None)  # older torch casts in the hook itself
        if state._is_root or len(self.modules) > 1 or state._mp_policy.output_dtype or (self.input_dtype and not cast):
            return False
        (module,) = self.modules
        before: Callable[..., Any] = _do_nothing
        after: Callable[..., Any] = _do_nothing
        if self.input_dtype and cast:
            casting = CastHooks(cast)
            before, after = casting.before, casting.after
        stand_ins = (
            (module._forward_pre_hooks, state._pre_forward_hook_handle, before),
            (module._forward_hooks, state._post_forward_hook_handle, after),
        )
        for hooks, handle, stand_in in stand_ins:  # replaced in place, which keeps the order of the hooks
            stack.callback(hooks.__setitem__, handle.id, hooks[handle.id])
            hooks[handle.id] = eager(stand_in)
        return True

    def pieces(self) -> list[Piece]:
        return [
            Piece(
                p._sharded_param_data,
                (self._is_cast and p.param_dtype) or p.orig_dtype,
                self.device,
                group.mesh_info.shard_process_group,
            )
            for group in filter(_is_plain, self.sharded)
            for p in group.fsdp_params
        ]

    def bytes_needed(self) -> Size:
        others = [p for group in self.sharded if not _is_plain(group) for p in group.fsdp_params]
        size = sum(p._orig_size.numel() * (p.param_dtype or p.orig_dtype).itemsize for p in others)
        return Size(super().bytes_needed().whole + size, size)

    def serve(self) -> None:
        for group in self.sharded:  # the weights in use are views of the storage that this fills again
            with contextlib.ExitStack() as stack:
                for module in {module for module, _ in holders_of(group)}:  # which must keep those weights
                    stack.enter_context(overriding(module, {"_parameters": dict(module._parameters)}))
                reshard(group)
                group.unshard()
                group.wait_for_unshard()

    def _weights(self, stack: contextlib.ExitStack) -> Weights:
        # Reserved buffers are filled in place. Otherwise FSDP's own gather is better: one collective for the unit.
        buffers: Iterator[torch.Tensor] | None = iter(self._filled_buffers()) if self._buffers else None
        for group in self.groups:
            direct = buffers if group in self.sharded and _is_plain(group) else None
            if group in self.sharded and not direct:
                if not self._as_stock or group._reshard_after_forward:
                    stack.callback(reshard, group)
                group.unshard()
                group.wait_for_unshard()
            for p in group.fsdp_params:
                info = p._module_info
                tensor = next(direct)[: p._orig_size.numel()].view(p._orig_size) if direct else p._unsharded_param
                shared = zip(info.shared_modules, info.shared_param_names, strict=True)
                places = [(info.module, info.param_name), *shared]
                yield places, tensor.detach().requires_grad_(p.sharded_param.requires_grad)


def _do_nothing(*_: Any) -> None:
    pass


def _groups_named(meshes: list[Any], name: str) -> list[Any]:
    return [group for mesh in meshes if (group := getattr(mesh, name, None)) and group.size() > 1]


def _ignored(unit: Any, groups: list[Any]) -> list[Any]:
    managed = {holder for group in groups for holder in holders_of(group)}
    modules = [module for module in own_modules(unit) if module is unit or not is_unit(module)]
    held = {(module, name): parameter for module in modules for name, parameter in module._parameters.items()}
    return [parameter for holder, parameter in held.items() if parameter is not None and holder not in managed]


def _is_plain(group: Any) -> bool:
    """Is each parameter just its shards laid end to end?"""
    return hasattr(group.mesh_info, "shard_process_group") and all(
        type(p.sharded_param._local_tensor) is torch.Tensor
        and not p.is_dtensor
        and getattr(getattr(p, "fsdp_placement", None), "dim", 0) == 0
        for p in group.fsdp_params
    )
