"""Reads FSDP1's and FSDP2's bookkeeping into one form. It gathers nothing and starts no lazy initialisation."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.fsdp.states import is_root, modules_of, param_groups, runs_on_copy, state_of
from fsdp_compat.fsdp.tensors import local_part
from fsdp_compat.fsdp.units import class_name, is_fsdp1, is_unit, plain_name

Slot = tuple[Any, str]  # a module, and a parameter's name in it


@dataclass(eq=False)
class Weight:
    """One parameter of the unsharded model."""

    slots: list[Slot]
    shape: Any
    trains: bool
    local: Any  # this rank's part of it, flat
    start: int = 0  # where that part begins, as far as it is needed to line up two weights of one shape
    handed_out: Any = None  # what an optimizer is given for it
    gathered_as: Any = None  # the dtype, if it is in a unit

    @property
    def whole_bytes(self) -> int:
        return self.shape.numel() * self.local.element_size()


@dataclass(eq=False)
class Unit:
    """What is gathered in one go. The default values describe parameters that FSDP does not manage."""

    path: str
    kind: str
    weights: list[Weight]
    shard_bytes: int
    gradient_bytes: int
    fsdp: int | None = None
    shards: int = 1
    gathered_bytes: int = 0
    stays_gathered: bool = False  # from its forward pass to its backward pass
    prefetches: bool = False
    unreduced_bytes: int = 0  # whole gradients that are held now
    skips_reduction: bool = False  # now
    settings: dict[str, str] = field(default_factory=dict)
    parent: "Unit | None" = None

    @property
    def parameters(self) -> int:
        return sum(weight.shape.numel() for weight in self.weights)


class Layout:
    def __init__(self, model: Any) -> None:
        self.paths: dict[Any, str] = {}
        self.units: list[Unit] = []  # children before their parent, as forward passes end
        self.around: dict[Any, Unit | None] = {}  # module -> the innermost unit that is gathered when it runs
        self._by_state: dict[int, list[Unit]] = {}
        self._visit(model, "", None, root=True)
        managed = [weight for unit in self.units for weight in unit.weights]
        self.outside = _unmanaged(self.paths, managed)
        self.weights = managed + self.outside.weights
        self.by_slot = {slot: weight for weight in self.weights for slot in weight.slots}

    @property
    def has_run(self) -> bool:
        return any(is_root(state_of(module)) for module in self.paths if is_unit(module))

    def name(self, slot: Slot) -> str:
        return f"{self.paths.get(slot[0], '')}.{slot[1]}".lstrip(".")

    def _visit(self, module: Any, path: str, around: Unit | None, root: bool) -> None:
        self.paths[module], new = plain_name(path), []
        if is_unit(module):
            state = id(state_of(module))  # FSDP2 modules that were sharded as one list share it
            if state not in self._by_state:
                new = self._by_state[state] = _units_of(module, self.paths[module], root)
            for unit in new:
                unit.parent, around = around, unit
            around, root = next(reversed(self._by_state[state]), around), False
        self.around[module] = around
        for name, child in module.named_children():
            if child not in self.paths:
                self._visit(child, f"{path}.{name}".lstrip("."), around, root)
        self.units += reversed(new)


def with_parents(unit: Unit | None) -> Iterator[Unit]:
    while unit:
        yield unit
        unit = unit.parent


def local_bytes(tensor: Any) -> int:
    return local_part(tensor).numel() * tensor.element_size()


def _units_of(module: Any, path: str, root: bool) -> list[Unit]:
    if runs_on_copy(state_of(module)):
        raise FsdpCompatError("explain cannot see the shards inside generate or gathered. Call it before or after.")
    if is_fsdp1(module):
        return [_fsdp1_unit(module, path, root)] if module._handle else []
    state = state_of(module)
    return [_fsdp2_unit(state, group, module, path, root) for group in param_groups(state) if group.fsdp_params]


def _unmanaged(modules: dict[Any, str], managed: list[Weight]) -> Unit:
    taken = {slot for weight in managed for slot in weight.slots}
    known = {id(weight.handed_out): weight for weight in managed}
    weights = []
    for module in modules:
        for name, tensor in module._parameters.items():
            if tensor is None or (module, name) in taken or name == "_flat_param":
                continue
            if id(tensor) not in known:
                known[id(tensor)] = _weight([], tensor)
                weights.append(known[id(tensor)])
            known[id(tensor)].slots.append((module, name))
    sizes = [(local_bytes(weight.local), weight.trains) for weight in weights]
    return Unit("", "", weights, sum(size for size, _ in sizes), sum(size for size, trains in sizes if trains))


def _weight(slots: list[Slot], tensor: Any) -> Weight:
    return Weight(slots, tensor.shape, tensor.requires_grad, local_part(tensor).detach().flatten(), handed_out=tensor)


def _fsdp1_unit(module: Any, path: str, root: bool) -> Unit:
    handle, precision = module._handle, module.mixed_precision
    flat = handle.flat_param
    shard = getattr(flat, "_local_shard", flat).detach()
    shards = handle.world_size if handle.uses_sharded_strategy else 1
    compute = precision.param_dtype if handle._low_prec_param_dtype_specified else shard.dtype
    gradient = compute if precision.keep_low_precision_grads else shard.dtype
    copied = shards > 1 or compute != shard.dtype or handle._offload_params
    unreduced = shards > 1 and flat.grad is not None and flat.grad.numel() > shard.numel()
    return Unit(
        path,
        class_name(module),
        list(_flat_weights(flat, shard, compute)),
        shard_bytes=local_bytes(shard),
        gradient_bytes=flat.requires_grad * shard.numel() * gradient.itemsize,
        fsdp=1,
        shards=shards,
        gathered_bytes=copied * shards * shard.numel() * compute.itemsize,
        stays_gathered=root or module.sharding_strategy.name in ("SHARD_GRAD_OP", "_HYBRID_SHARD_ZERO2"),
        prefetches=module.forward_prefetch or getattr(module.backward_prefetch, "name", "") == "BACKWARD_PRE",
        unreduced_bytes=local_bytes(flat.grad) if unreduced else 0,
        skips_reduction=not getattr(module, "_sync_gradients", True),
        settings={
            "strategy": module.sharding_strategy.name,
            **_dtypes(shard.dtype, precision),
            "cpu_offload": str(handle._offload_params),
            "use_orig_params": str(handle._use_orig_params),
        },
    )


def _flat_weights(flat: Any, shard: Any, compute: Any) -> Iterator[Weight]:
    slots = {(module, name): [(module, name)] for name, module, _ in flat._param_infos}
    for name, module, _, first_name, first_module, _ in flat._shared_param_infos:
        slots[first_module, first_name].append((module, name))
    tensors = flat._params or [flat] * len(slots)
    for places, shape, tensor, part in zip(slots.values(), flat._shapes, tensors, flat._shard_param_infos, strict=True):
        local = shard[part.offset_in_shard or 0 :][: part.numel_in_shard or 0]
        yield Weight(places, shape, tensor.requires_grad, local, part.intra_param_start_idx or 0, tensor, compute)


def _fsdp2_unit(state: Any, group: Any, module: Any, path: str, root: bool) -> Unit:
    weights, stored, gradients, gathered, unreduced = [], 0, 0, 0, 0
    shards, policy = getattr(group.mesh_info, "shard_mesh_size", 1), state._mp_policy
    for param in group.fsdp_params:
        info = param._module_info
        slots = [(info.module, info.param_name), *zip(info.shared_modules, info.shared_param_names, strict=True)]
        # Loading may replace a sharded parameter, and FSDP2 learns of it only at the first forward pass.
        current = [vars(holder)["_parameters"].get(name) for holder, name in slots]
        tensor = current[0] if group.is_sharded and current[0] is not None else param.sharded_param
        slots = [slot for slot, held in zip(slots, current, strict=True) if held is current[0]]
        weights.append(_weight(slots, tensor))
        planned = policy.param_dtype if tensor.is_floating_point() else None
        weights[-1].gathered_as = compute = getattr(param, "param_dtype", planned) or tensor.dtype
        padded = param.padded_sharded_param_size.numel()
        stored += padded * tensor.element_size()
        gradients += tensor.requires_grad * padded * tensor.element_size()
        gathered += padded * shards * compute.itemsize
        whole = getattr(param, "unsharded_accumulated_grad", None)
        whole = getattr(getattr(param, "_unsharded_param", None), "grad", None) if whole is None else whole
        unreduced += 0 if whole is None or shards == 1 else local_bytes(whole)
    reshards = group.post_forward_mesh_info is not None
    replicas = getattr(group.mesh_info, "replicate_mesh_size", 1)
    return Unit(
        path,
        class_name(module) + (f" +{others}" if (others := len(modules_of(state)) - 1) else ""),
        weights,
        shard_bytes=stored,
        gradient_bytes=gradients,
        fsdp=2,
        shards=shards,
        gathered_bytes=gathered,
        stays_gathered=root or not reshards,
        prefetches=True,
        unreduced_bytes=unreduced,
        skips_reduction=not group.reduce_grads,
        settings={
            **({"replicas": str(replicas)} if replicas > 1 else {}),
            **({} if root else {"reshard_after_forward": str(reshards)}),
            **_dtypes(weights[0].local.dtype, policy),
            "cpu_offload": str(group.fsdp_params[0].offload_to_cpu),
        },
    )


def _dtypes(stored: Any, policy: Any) -> dict[str, str]:
    compute = policy.param_dtype or stored
    dtypes = {"stored": stored, "compute": compute, "reduce": policy.reduce_dtype or compute}
    return {f"{use}_dtype": str(dtype).removeprefix("torch.") for use, dtype in dtypes.items()}
