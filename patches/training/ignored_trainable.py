"""FSDP reduces no gradient of a parameter that it ignores, so each rank trains its own copy on its own batches.

Trainer saves one rank's weights for all, so under Trainer such a module is averaged, if it starts equal on all ranks.
Elsewhere it may be meant to be each rank's own, as experts and task heads are, and is left alone. Delete this patch
when Trainer reduces them.
"""

from typing import Any

from fsdp_compat.engine import marks
from fsdp_compat.engine.library_types import Accelerator, FsdpPlugin, Optimizer, Trainer
from fsdp_compat.engine.messages import announce
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.loading.checksums import checksum
from fsdp_compat.features.optimizers import kinds, pairing
from fsdp_compat.features.optimizers.step_hooks import take_over_step
from fsdp_compat.features.training.averaging import Averaging, average_with, averaged_with
from fsdp_compat.features.wrapping.scalars import kept_whole
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.param_groups import holders_of
from fsdp_compat.fsdp.process_groups import Peers, peers_of
from fsdp_compat.fsdp.sharded_model import Handler, live_models
from fsdp_compat.fsdp.states import UnitState, groups_under, modules_of, state_of
from fsdp_compat.fsdp.tensors import is_shard
from fsdp_compat.fsdp.units import is_sharded, units
from fsdp_compat.ranks.votes import largest

ASKED = "_fsdp_compat_ignored_by_plugin"
TRAINER = "transformers.trainer"
Slots = list[tuple[Any, str]]


def make_accelerator(original: Original, trainer: Trainer) -> None:
    original(trainer)
    if trainer.is_fsdp_enabled:
        marks.mark(PATCH.id, trainer.accelerator, ASKED)


def prepare(original: Original, accelerator: Accelerator, *objects: Any, **kwargs: Any) -> Any:
    result = original(accelerator, *objects, **kwargs)
    if vars(accelerator).get(ASKED) and getattr(accelerator.state.fsdp_plugin, "ignored_modules", None):
        prepared = result if len(objects) > 1 else [result]
        for model in filter(is_sharded, prepared):
            for unit in units(model)[:1]:
                marks.mark(PATCH.id, state_of(unit), ASKED, accelerator.state.fsdp_plugin)
    return result


def ignored_modules(root: UnitState) -> dict[str, Slots]:
    """Group ignored parameters by the outermost module of which FSDP holds nothing, or else each on its own."""
    managed = {holder for group in groups_under(root) for holder in holders_of(group)}
    modules = dict(modules_of(root)[0].named_modules())
    holders = {module for module, _ in managed}
    mixed = {outer for path, module in modules.items() if module in holders for outer in paths_down_to(path)}
    found: dict[str, Slots] = {}
    for path, module in modules.items():
        for name, p in module._parameters.items():
            is_ignored = p is not None and p.requires_grad and not is_shard(p) and (module, name) not in managed
            if is_ignored and name not in kept_whole.get(module, ()):  # their own patch averages scalars
                outermost = next((outer for outer in paths_down_to(path) if outer not in mixed), f"{path}.{name}")
                found.setdefault(outermost, []).append((module, name))
    return found


def paths_down_to(path: str) -> list[str]:
    parts = path.split(".")
    return [".".join(parts[:count]) for count in range(len(parts) + 1)]


class FirstTrainingPass(Handler):
    def forward_begun(self, *_: Any) -> None:
        import torch

        if torch.is_grad_enabled():
            self.stand_down()
            average_replicas(self.root)


def average_replicas(root: UnitState) -> None:
    if ASKED not in vars(root) or not (peers := peers_of(root)) or peers.size == 1 or not peers.can_talk():
        return
    replicas = find_replicas(ignored_modules(root), peers, vars(root)[ASKED])
    if slots := [slot for slots in replicas.values() for slot in slots]:
        from fsdp_compat.features.training.unsharded_parameters import Replicated

        announce(
            PATCH.id,
            "the gradients of ignored_modules that start equal on all ranks are averaged over them. That is wrong if "
            "each rank is to train its own, or if your script reduces them in another way",
        )
        average_with(root, PATCH.id, Replicated(slots, list(peers.groups), peers.device))


def find_replicas(ignored: dict[str, Slots], peers: Peers, plugin: FsdpPlugin) -> dict[str, Slots]:
    """This is a collective."""
    from fsdp_compat.features.training.unsharded_parameters import Replicated, is_sparse

    dense = {path: slots for path, slots in ignored.items() if not any(is_sparse(module) for module, _ in slots)}
    most, fewest = largest(peers, [len(dense), -len(dense)])
    if not most or most != -fewest:
        return {}
    if getattr(plugin, "cpu_ram_efficient_loading", False):  # only rank 0 has read any weights
        Replicated([slot for slots in dense.values() for slot in slots], list(peers.groups), peers.device).broadcast()
        return dense
    sums = [checksum([module._parameters[name] for module, name in slots]) for slots in dense.values()]
    highest = largest(peers, [*sums, *(-one for one in sums)])
    return {path: dense[path] for at, path in enumerate(dense) if highest[at] == -highest[at + most]}


def paired(optimizer: Optimizer) -> None:
    if any(model.fsdp == 2 and ASKED in vars(model.root) for model in live_models()):
        from fsdp_compat.features.optimizers.mixed_groups import plan_split_step, steps_by_element

        if steps_by_element(optimizer):
            kind = kinds.updating_class(optimizer)
            take_over_step(PATCH.id, optimizer, kind, lambda optimizer: plan_split_step(optimizer, averaged()))


def averaged() -> set[Any]:
    models = filter(None, (averaged_with(model.root).get(PATCH.id) for model in live_models()))
    return {parameter for ignored in models for parameter in ignored.parameters()}


PATCH = Patch(
    id="ignored-trainable",
    fixes="under Trainer, a trainable module in ignored_modules gets the gradient of the whole batch",
    symptom="A module in ignored_modules has other weights on each rank",
    after=("skipped-units", "skipped-units-fsdp1", "unused-parameters", "unused-parameters-fsdp1"),
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range()},
    upstream="https://github.com/pytorch/pytorch/issues/98281",
    collective="only with ignored_modules: a comparison in the first pass, and an all-reduce in each reducing backward",
    targets=(
        Wrap("accelerate.accelerator", "Accelerator.prepare", prepare, when={"accelerate": Range()}),
        Wrap(TRAINER, "Trainer.create_accelerator_and_postprocess", make_accelerator, when={"transformers": Range()}),
        *pairing.when_paired(paired),
        *events.each_model(FirstTrainingPass),
        *events.each_model(Averaging),
    ),
)
