"""One unit's part in a loan: it takes FSDP out of the forward pass and puts whole, disposable weights in its place.

Nothing here writes to a shard or moves FSDP's state on, so training resumes as it was, however the loan ends.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from fsdp_compat.problems import FsdpCompatError
from fsdp_compat.toolkit.overriding import overriding
from fsdp_compat.toolkit.owners import inner, param_groups, state_of
from fsdp_compat.toolkit.units import is_fsdp1

Places = list[tuple[Any, str]]  # the modules and names under which one parameter is registered
Weights = Iterable[tuple[Places, torch.Tensor]]


class Piece(NamedTuple):
    """A flat shard, padded to the same length on every rank of its group."""

    shard: torch.Tensor
    dtype: torch.dtype
    device: torch.device
    group: Any

    @property
    def whole_bytes(self) -> int:
        return self.shard.numel() * self.group.size() * self.dtype.itemsize

    def allocate(self) -> torch.Tensor:
        return torch.empty(self.shard.numel() * self.group.size(), dtype=self.dtype, device=self.device)

    def gather_into(self, whole: torch.Tensor) -> list[Any]:
        """Starts a collective that needs no other buffer, and returns what to wait for."""
        whole.view(self.group.size(), self.shard.numel())[self.group.rank()].copy_(self.shard)
        rows = whole.view(torch.uint8).view(self.group.size(), self.shard.numel() * self.dtype.itemsize)
        if whole.is_cpu:  # gloo's all-gather goes through a second copy of the result
            sources = [dist.get_global_rank(self.group, rank) for rank in range(len(rows))]
            return [dist.broadcast(rows[at], source, self.group, async_op=True) for at, source in enumerate(sources)]
        all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        return [all_gather(rows.view(-1), rows[self.group.rank()], group=self.group, async_op=True)]


class Size(NamedTuple):
    whole: int  # the bytes that a unit holds once gathered
    passing: int  # what more it needs while gathering


def refuse_backward(*_: Any) -> None:
    raise FsdpCompatError(
        "This result was computed on a gathered copy of the weights (in generate, summon_full_params or "
        "fsdp_compat.gathered), so its gradients cannot reach the shards. Run the forward pass outside that block."
    )


class Lender:
    device: torch.device
    input_dtype: torch.dtype | None  # what FSDP casts a root's inputs to
    shard_groups: list[Any]  # the process groups over which it must gather; none if it is whole already
    replica_groups: list[Any]
    stays: bool  # once gathered, keep it to the end of the loan
    entangled = False  # also split by tensor or expert parallelism, so its forward has collectives of its own
    trains: bool

    def __init__(self, unit: Any) -> None:
        self.state = state_of(unit)
        self.modules = [inner(unit)]
        self.lent: list[torch.Tensor] = []
        self._buffers: list[torch.Tensor] = []
        self._held: contextlib.ExitStack | None = None

    def step_in(self, stack: contextlib.ExitStack) -> None:
        """Until the stack closes, FSDP sees a unit with no parameters."""
        raise NotImplementedError

    def pieces(self) -> list[Piece]:
        raise NotImplementedError

    def _weights(self, stack: contextlib.ExitStack) -> Weights:
        raise NotImplementedError

    @property
    def held(self) -> bool:
        return self._held is not None

    def bytes_needed(self) -> Size:
        return Size(sum(piece.whole_bytes for piece in self.pieces()), 0)

    def reserve(self) -> int:
        """Allocate ahead what can be, and say how many bytes that is."""
        self._buffers = [piece.allocate() for piece in self.pieces()]
        return sum(whole.nbytes for whole in self._buffers)

    def gather(self) -> None:
        with contextlib.ExitStack() as stack:
            tables: dict[Any, dict[str, Any]] = {}
            for places, tensor in self._weights(stack):
                weight = torch.nn.Parameter(tensor.detach(), tensor.requires_grad)
                if weight.requires_grad:
                    weight.register_hook(refuse_backward)
                self.lent.append(weight)
                for module, name in places:
                    tables.setdefault(module, {})[name] = weight
            for module, table in tables.items():
                shadows = {name: weight for name, weight in table.items() if name in vars(module)}  # FSDP1 sets both
                stack.enter_context(overriding(module, {"_parameters": {**module._parameters, **table}, **shadows}))
            self._held = stack.pop_all()

    def release(self) -> None:
        held, self._held, self._buffers, self.lent = self._held, None, [], []
        if held:
            held.close()

    def _filled_buffers(self) -> list[torch.Tensor]:
        if not self._buffers:
            self.reserve()
        pairs = zip(self.pieces(), self._buffers, strict=True)
        for work in [work for piece, whole in pairs if whole.numel() for work in piece.gather_into(whole)]:
            work.wait()
        return self._buffers


class Fsdp1Lender(Lender):
    def __init__(self, unit: Any, mixed_precision: bool) -> None:
        from torch.distributed.fsdp import _runtime_utils

        fresh = unit._is_root is None
        _runtime_utils._lazy_init(unit, unit)
        if fresh:
            for handle in unit._all_handles:
                if handle._offload_params:  # the init has moved the shard to pinned memory
                    handle._use_sharded_flat_param()
        super().__init__(unit)
        self.handle = handle = unit._handle
        self.device = unit.compute_device
        mixed = mixed_precision and (unit.training or not unit._use_full_prec_in_eval)
        self.dtype = unit.mixed_precision.param_dtype if mixed else None
        self.input_dtype = self.dtype if unit.mixed_precision.cast_root_forward_inputs else None
        self.shard_groups, self.replica_groups, self.stays, self.trains = [], [], True, False
        if handle is None:
            return

        flat = handle.flat_param
        self.trains = any(parameter.requires_grad for parameter in flat._params or [flat])
        self.entangled = any(extension is not None for extension in flat._param_extensions)
        in_use = handle._training_state.name in ("SUMMON_FULL_PARAMS", "FORWARD")
        self.whole = in_use and flat.size() == flat._unpadded_unsharded_size
        if unit.training_state.name == "SUMMON_FULL_PARAMS" and not self.whole:
            raise FsdpCompatError(
                "Inside summon_full_params(rank0_only=True) only rank 0 has the weights. "
                "Run the model on rank 0 alone, or drop rank0_only."
            )
        if handle._use_orig_params and not self.whole and not handle._skipped_use_sharded_views:
            # As a forward pass would, take in parameters that the user has given new data.
            handle._reset_flat_param_grad_info_if_needed()
            handle._writeback_orig_params()
        if handle.uses_sharded_strategy and not self.whole:
            self.shard_groups = [handle.process_group]
            self.replica_groups = [group for group in [getattr(unit, "_inter_node_pg", None)] if group]
            self.stays = handle._sharding_strategy not in _runtime_utils.RESHARD_AFTER_FORWARD_HANDLE_STRATEGIES
        else:
            self.stays = flat.device == self.device and self.dtype in (None, flat.dtype)  # it costs no memory

    def step_in(self, stack: contextlib.ExitStack) -> None:
        from torch.distributed.utils import _cast_forward_inputs

        unit, (module,) = self.state, self.modules
        changes = {"_handle": None, "training_state": unit.training_state}
        if not unit._is_root and "forward" not in vars(unit):
            changes["forward"] = module.__call__  # with no handle, a child's own forward only takes time
        stack.enter_context(overriding(unit, changes))
        if "_flat_param" in module._parameters:  # or `model.dtype` and `model.device` would describe the shard
            others = {name: value for name, value in module._parameters.items() if name != "_flat_param"}
            stack.enter_context(overriding(module, {"_parameters": others}))
        if self.handle and self.dtype and unit.mixed_precision.cast_forward_inputs:

            def cast(_: Any, args: Any, kwargs: Any) -> Any:
                return _cast_forward_inputs(self.dtype, *args, **kwargs)

            stack.enter_context(module.register_forward_pre_hook(cast, prepend=True, with_kwargs=True))

    def pieces(self) -> list[Piece]:
        if not self.shard_groups:
            return []
        shard = self.handle.flat_param._local_shard
        return [Piece(shard, self.dtype or shard.dtype, self.device, self.handle.process_group)]

    def bytes_needed(self) -> Size:
        if self.shard_groups or self.stays:
            return super().bytes_needed()
        flat = self.handle.flat_param  # whole already, but in another dtype or on another device
        return Size(flat.numel() * (self.dtype or flat.dtype).itemsize, 0)

    def _weights(self, stack: contextlib.ExitStack) -> Weights:
        if self.handle is None:
            return
        flat = self.handle.flat_param
        places = {(module, name): [(module, name)] for name, module, _ in flat._param_infos}
        for name, module, _, first_name, first_module, _ in flat._shared_param_infos:
            places[first_module, first_name].append((module, name))
        if self.whole:  # with any edit that the user has made there
            tensors = [getattr(module, name) for module, name in places]
        else:
            source = self._filled_buffers()[0] if self.shard_groups else flat._local_shard
            tensors = self.handle._get_unflat_views(source[: flat._unpadded_unsharded_size.numel()])
        for at, (holders, tensor) in enumerate(zip(places.values(), tensors, strict=True)):
            trains = (flat._params[at] if flat._params else flat).requires_grad
            yield holders, tensor.to(self.device, self.dtype).detach().requires_grad_(trains)


class Fsdp2Lender(Lender):
    def __init__(self, unit: Any) -> None:
        super().__init__(unit)
        state = self.state
        state._lazy_init()
        self.modules = list(getattr(state, "_modules", [unit]))
        self.groups = param_groups(state)
        self.sharded = [group for group in self.groups if not group.is_unsharded]
        self.device = state._device
        self.input_dtype = state._mp_policy.param_dtype if state._mp_policy.cast_forward_inputs else None
        meshes = [group.mesh_info for group in self.sharded]
        self.shard_groups = _groups_named(meshes, "shard_process_group")
        self.replica_groups = _groups_named(meshes, "replicate_process_group")
        self.stays = not any(group._reshard_after_forward for group in self.sharded)
        parameters = [parameter for group in self.groups for parameter in group.fsdp_params]
        self.trains = any(parameter.sharded_param.requires_grad for parameter in parameters)
        self.entangled = any(parameter.is_dtensor for parameter in parameters)

    def step_in(self, stack: contextlib.ExitStack) -> None:
        state = self.state
        changes: dict[str, Any] = {"_states_to_forward_prefetch": [], "_training_state": state._training_state}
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

    def pieces(self) -> list[Piece]:
        return [
            Piece(
                p._sharded_param_data, p.param_dtype or p.orig_dtype, self.device, group.mesh_info.shard_process_group
            )
            for group in filter(_is_plain, self.sharded)
            for p in group.fsdp_params
        ]

    def bytes_needed(self) -> Size:
        others = [p for group in self.sharded if not _is_plain(group) for p in group.fsdp_params]
        size = sum(p._orig_size.numel() * (p.param_dtype or p.orig_dtype).itemsize for p in others)
        return Size(super().bytes_needed().whole + size, size)

    def _weights(self, stack: contextlib.ExitStack) -> Weights:
        # Reserved buffers are filled in place. Otherwise FSDP's own gather is better: one collective for the unit.
        buffers: Iterator[torch.Tensor] | None = iter(self._filled_buffers()) if self._buffers else None
        for group in self.groups:
            direct = buffers if group in self.sharded and _is_plain(group) else None
            if group in self.sharded and not direct:
                stack.callback(group._to_sharded)
                group.unshard()
                group.wait_for_unshard()
            for p in group.fsdp_params:
                info = p._module_info
                tensor = next(direct)[: p._orig_size.numel()].view(p._orig_size) if direct else p._unsharded_param
                shared = zip(info.shared_modules, info.shared_param_names, strict=True)
                places = [(info.module, info.param_name), *shared]
                yield places, tensor.detach().requires_grad_(p.sharded_param.requires_grad)


def _groups_named(meshes: list[Any], name: str) -> list[Any]:
    return [group for mesh in meshes if (group := getattr(mesh, name, None)) and group.size() > 1]


def _is_plain(group: Any) -> bool:
    """Is each parameter just its shards laid end to end?"""
    return hasattr(group.mesh_info, "shard_process_group") and all(
        type(p.sharded_param._local_tensor) is torch.Tensor
        and not p.is_dtensor
        and getattr(getattr(p, "fsdp_placement", None), "dim", 0) == 0
        for p in group.fsdp_params
    )


def lender_for(unit: Any, mixed_precision: bool = True) -> Lender:
    return Fsdp1Lender(unit, mixed_precision) if is_fsdp1(unit) else Fsdp2Lender(unit)
