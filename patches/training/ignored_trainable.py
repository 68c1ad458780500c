"""FSDP reduces no gradient of a parameter that it ignores, so each rank trains its own copy on its own batches.

Here those that accelerate was told to ignore are averaged. A script that calls FSDP itself may mean them to differ, as
experts do, so it only gets a warning. Delete this patch when accelerate reduces them.
"""

from typing import Any

from fsdp_compat.engine.messages import announce, warn_once
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.param_groups import holders_of
from fsdp_compat.fsdp.peers import peers_of
from fsdp_compat.fsdp.states import UnitState, groups_under, modules_of, reduces_gradients, shared_by_model, state_of
from fsdp_compat.fsdp.tensors import is_shard
from fsdp_compat.fsdp.units import is_sharded, plain_name, units

ASKED, AVERAGED = "_fsdp_compat_ignored_by_plugin", "_fsdp_compat_ignored"


def prepare(original: Original, accelerator: Any, *objects: Any, **kwargs: Any) -> Any:
    result = original(accelerator, *objects, **kwargs)
    if accelerator.distributed_type == "FSDP" and getattr(accelerator.state.fsdp_plugin, "ignored_modules", None):
        for model in filter(is_sharded, result if len(objects) > 1 else [result]):
            for unit in units(model)[:1]:
                vars(state_of(unit))[ASKED] = True
    return result


def first_use(root: UnitState) -> None:
    peers, managed = peers_of(root), {holder for group in groups_under(root) for holder in holders_of(group)}
    ignored = {
        (module, name): plain_name(f"{path}.{name}").lstrip(".")
        for path, module in modules_of(root)[0].named_modules()
        for name, p in module._parameters.items()
        if p is not None and p.requires_grad and not is_shard(p) and (module, name) not in managed
        if name not in vars(module).get("_fsdp_compat_scalars", ())  # their own patch averages these
    }
    if not ignored or not peers or peers.size == 1 or not peers.can_talk():
        return
    if ASKED not in vars(root):
        return warn_once(
            f"FSDP ignores {next(iter(ignored.values()))}, so it averages no gradient of it. If all ranks are to train "
            "one copy, all-reduce the gradient yourself or let FSDP shard it"
        )
    from fsdp_compat.features.replicated import Replicated

    announce(PATCH.id, "the gradients of ignored_modules are averaged over the ranks")
    shared_by_model(root)[AVERAGED] = Replicated(list(ignored), list(peers.groups), peers.device)


def forward_begun(root: UnitState, *_: Any) -> None:
    import torch

    if (ignored := shared_by_model(root).get(AVERAGED)) and torch.is_grad_enabled():
        ignored.broadcast()


def after_backward(state: UnitState) -> None:
    if (ignored := shared_by_model(state).get(AVERAGED)) and any(reduces_gradients(state)):
        ignored.average_gradients()


PATCH = Patch(
    id="ignored-trainable",
    fixes="a trainable module in accelerate's ignored_modules gets the gradient of the whole batch",
    symptom="A module in ignored_modules has other weights on each rank",
    after=("skipped-units", "skipped-units-fsdp1", "unused-parameters", "unused-parameters-fsdp1"),
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range()},
    collective="only with trainable ignored_modules: one all-reduce of their gradients in each reducing backward",
    targets=(
        Wrap("accelerate.accelerator", "Accelerator.prepare", prepare, when={"accelerate": Range()}),
        *events.first_use(first_use),
        *events.forward_begun(forward_begun),
        *events.after_backward(after_backward),
    ),
)
