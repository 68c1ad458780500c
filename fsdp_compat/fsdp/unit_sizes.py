"""Reads a unit's sizes and settings from FSDP1's or FSDP2's bookkeeping, for `explain`. It gathers nothing."""

from dataclasses import dataclass, field
from typing import Any

from fsdp_compat.engine.library_types import Module, Tensor
from fsdp_compat.fsdp.param_groups import holders_of
from fsdp_compat.fsdp.states import modules_of, param_groups, state_of
from fsdp_compat.fsdp.tensors import local_part
from fsdp_compat.fsdp.units import Holder, class_name, is_fsdp1
from fsdp_compat.fsdp.weights.index import Weight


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


def describe(by_holder: dict[Holder, Weight], path: str, module: Module, root: bool) -> list[Unit]:
    """Describe each group of parameters that this FSDP module gathers."""
    read = _fsdp1_unit if is_fsdp1(module) else _fsdp2_unit
    return [read(by_holder, path, module, group, root) for group in param_groups(state_of(module)) if holders_of(group)]


def local_bytes(tensor: Tensor) -> int:
    return local_part(tensor).numel() * tensor.element_size()


def _fsdp1_unit(by_holder: dict[Holder, Weight], path: str, module: Module, handle: Any, root: bool) -> Unit:
    flat, precision = handle.flat_param, module.mixed_precision
    shard = getattr(flat, "_local_shard", flat).detach()
    shards = handle.world_size if handle.uses_sharded_strategy else 1
    compute = precision.param_dtype if handle._low_prec_param_dtype_specified else shard.dtype
    gradient = compute if precision.keep_low_precision_grads else shard.dtype
    copied = shards > 1 or compute != shard.dtype or handle._offload_params
    unreduced = shards > 1 and flat.grad is not None and flat.grad.numel() > shard.numel()
    return Unit(
        path,
        class_name(module),
        {by_holder[holder]: compute for holder in holders_of(handle) if holder in by_holder},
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


def _fsdp2_unit(by_holder: dict[Holder, Weight], path: str, module: Module, group: Any, root: bool) -> Unit:
    state: Any = state_of(module)
    shards, policy = getattr(group.mesh_info, "shard_mesh_size", 1), state._mp_policy
    weights, dtypes, stored, gradients, gathered, unreduced = {}, [], 0, 0, 0, 0
    for param in group.fsdp_params:
        # Loading may replace a sharded parameter, and FSDP2 learns of it only at the first forward pass.
        weight = by_holder.get((param._module_info.module, param._module_info.param_name))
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
            **_dtypes(dtypes[0], policy),
            "cpu_offload": str(group.fsdp_params[0].offload_to_cpu),
        },
    )


def _dtypes(stored: Any, policy: Any) -> dict[str, str]:
    compute = policy.param_dtype or stored
    dtypes = {"stored": stored, "compute": compute, "reduce": policy.reduce_dtype or compute}
    return {f"{use}_dtype": str(dtype).removeprefix("torch.") for use, dtype in dtypes.items()}
