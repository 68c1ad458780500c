"""Sorts a model's weights into its units, with their sizes. It gathers nothing and starts no lazy initialisation."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.fsdp.param_groups import holders_of
from fsdp_compat.fsdp.states import modules_of, param_groups, runs_on_copy, state_of
from fsdp_compat.fsdp.tensors import local_part
from fsdp_compat.fsdp.units import Holder, class_name, is_fsdp1, is_unit, plain_name, units
from fsdp_compat.fsdp.weights.index import Layout, Weight


@dataclass(eq=False)
class Unit:
    """What is gathered in one go. The default values describe parameters that FSDP does not manage."""

    path: str
    kind: str
    weights: dict[Weight, Any]  # each with the dtype that it is gathered as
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
        return sum(weight.numel for weight in self.weights)


class UnitTree:
    def __init__(self, model: Any) -> None:
        if any(runs_on_copy(state_of(unit)) for unit in units(model)):
            raise FsdpCompatError("explain cannot see the shards inside generate or gathered. Call it before or after.")
        self.weights = [weight for weight in Layout(model).weights if not weight.is_buffer]
        self.by_holder = {holder: weight for weight in self.weights for holder in weight.holders}
        self.paths: dict[Any, str] = {}
        self.units: list[Unit] = []  # children before their parent, as forward passes end
        self.around: dict[Any, Unit | None] = {}  # for each module, the innermost unit that is gathered when it runs
        self._by_state: dict[int, list[Unit]] = {}
        self._visit(model, "", None, root=True)
        self.outside = self._outside_units()

    def name(self, holder: Holder) -> str:
        return f"{self.paths.get(holder[0], '')}.{holder[1]}".lstrip(".")

    def _visit(self, module: Any, path: str, around: Unit | None, root: bool) -> None:
        self.paths[module], new = plain_name(path), []
        if is_unit(module):
            state = id(state_of(module))  # FSDP2 modules that were sharded as one list share it
            if state not in self._by_state:
                new = self._by_state[state] = self._units_of(module, root)
            for unit in new:
                unit.parent, around = around, unit
            around, root = next(reversed(self._by_state[state]), around), False
        self.around[module] = around
        for name, child in module.named_children():
            if child not in self.paths:
                self._visit(child, f"{path}.{name}".lstrip("."), around, root)
        self.units += reversed(new)

    def _units_of(self, module: Any, root: bool) -> list[Unit]:
        describe = _fsdp1_unit if is_fsdp1(module) else _fsdp2_unit
        groups = filter(holders_of, param_groups(state_of(module)))
        return [describe(self, module, group, root) for group in groups]

    def _outside_units(self) -> Unit:
        managed = {weight for unit in self.units for weight in unit.weights}
        weights = {weight: weight.dtype for weight in self.weights if weight not in managed}
        sizes = [(own_bytes(weight), weight.trainable) for weight in weights]
        return Unit("", "", weights, sum(size for size, _ in sizes), sum(size for size, trains in sizes if trains))


def with_parents(unit: Unit | None) -> Iterator[Unit]:
    while unit:
        yield unit
        unit = unit.parent


def own_elements(weight: Weight) -> tuple[Any, int]:
    """Return this rank's elements, flat, and where they begin, as far as that lines up two weights of one shape."""
    if weight.slot:
        part = weight.slot.in_own_shard()
        return part.local.detach(), part.start
    return local_part(weight.tensor).detach().flatten(), 0


def own_bytes(weight: Weight) -> int:
    return local_bytes(own_elements(weight)[0])


def whole_bytes(weight: Weight) -> int:
    return weight.numel * weight.dtype.itemsize


def local_bytes(tensor: Any) -> int:
    return local_part(tensor).numel() * tensor.element_size()


def _fsdp1_unit(tree: UnitTree, module: Any, handle: Any, root: bool) -> Unit:
    flat, precision = handle.flat_param, module.mixed_precision
    shard = getattr(flat, "_local_shard", flat).detach()
    shards = handle.world_size if handle.uses_sharded_strategy else 1
    compute = precision.param_dtype if handle._low_prec_param_dtype_specified else shard.dtype
    gradient = compute if precision.keep_low_precision_grads else shard.dtype
    copied = shards > 1 or compute != shard.dtype or handle._offload_params
    unreduced = shards > 1 and flat.grad is not None and flat.grad.numel() > shard.numel()
    return Unit(
        tree.paths[module],
        class_name(module),
        {tree.by_holder[holder]: compute for holder in holders_of(handle) if holder in tree.by_holder},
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


def _fsdp2_unit(tree: UnitTree, module: Any, group: Any, root: bool) -> Unit:
    state: Any = state_of(module)
    shards, policy = getattr(group.mesh_info, "shard_mesh_size", 1), state._mp_policy
    weights, dtypes, stored, gradients, gathered, unreduced = {}, [], 0, 0, 0, 0
    for param in group.fsdp_params:
        # Loading may replace a sharded parameter, and FSDP2 learns of it only at the first forward pass.
        weight = tree.by_holder.get((param._module_info.module, param._module_info.param_name))
        tensor = weight.tensor if weight else param.sharded_param
        planned = policy.param_dtype if tensor.is_floating_point() else None
        compute = getattr(param, "param_dtype", planned) or tensor.dtype
        if weight:
            weights[weight] = compute
        dtypes.append(tensor.dtype)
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
        tree.paths[module],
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
            **_dtypes(dtypes[0], policy),
            "cpu_offload": str(group.fsdp_params[0].offload_to_cpu),
        },
    )


def _dtypes(stored: Any, policy: Any) -> dict[str, str]:
    compute = policy.param_dtype or stored
    dtypes = {"stored": stored, "compute": compute, "reduce": policy.reduce_dtype or compute}
    return {f"{use}_dtype": str(dtype).removeprefix("torch.") for use, dtype in dtypes.items()}
