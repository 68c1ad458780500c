"""Where the checks go in FSDP2."""

from typing import Any

from fsdp_compat.engine.record import Original, Wrap
from fsdp_compat.fsdp.passes.fsdp2_gradients import parameter_name
from fsdp_compat.fsdp.states import stage_of
from fsdp_compat.fsdp.targets import FSDP2_COLLECTIVES, FSDP2_GROUP
from fsdp_compat.fsdp.units import plain_name
from fsdp_compat.tools.guard import names, running, wrapping
from fsdp_compat.tools.guard.groups import channels


def prepare(original: Original, accelerator: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    names.learn(model)
    return original(accelerator, model, *args, **kwargs)


def shard(original: Original, group: Any, params: list[Any], modules: Any, mesh: Any, /, *args: Any, **kw: Any) -> Any:
    peers = channels(*_groups(mesh))
    holders = modules if isinstance(modules, tuple) else (modules,)
    key = wrapping.compare_unit(peers, holders, params)
    wrapping.compare_values(peers, holders, params)
    original(group, params, modules, mesh, *args, **kw)
    # The collectives are handed parameters, and no parameter knows its group.
    for param in group.fsdp_params:
        param._guard_unit = key, group, holders[0]


@running.eager
def gather(original: Original, params: list[Any], process_group: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not params or not hasattr(params[0], "_guard_unit"):
        return original(params, process_group, *args, **kwargs)
    key, group, module = params[0]._guard_unit
    step = running.gathering(key, module, stage_of(group))
    return running.checked(channels(process_group), step, original, params, process_group, *args, **kwargs)


@running.eager
def reduce(original: Original, params: list[Any], /, *args: Any, **kwargs: Any) -> Any:
    if not params or not hasattr(params[0], "_guard_unit"):
        return original(params, *args, **kwargs)
    key, group, module = params[0]._guard_unit
    reduced = set(map(id, params))
    left_out = [p for p in group.fsdp_params if id(p) not in reduced and p.sharded_param.requires_grad]
    step = running.reducing(key, module, [plain_name(parameter_name(p)) for p in left_out])
    shards, replicas = _groups(group.mesh_info)
    peers = channels(shards, replicas if group.all_reduce_grads else None)
    return running.checked(peers, step, original, params, *args, **kwargs)


def _groups(mesh_info: Any) -> tuple[Any, Any]:
    return getattr(mesh_info, "shard_process_group", None), getattr(mesh_info, "replicate_process_group", None)


TARGETS = (
    Wrap("accelerate.utils.fsdp_utils", "fsdp2_prepare_model", prepare, optional=True),
    Wrap(FSDP2_GROUP, "FSDPParamGroup.__init__", shard),
    Wrap(FSDP2_COLLECTIVES, "foreach_all_gather", gather),
    Wrap(FSDP2_COLLECTIVES, "foreach_reduce", reduce),
)
