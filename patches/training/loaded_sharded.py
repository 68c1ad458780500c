"""Trainer's set-up of a model that `from_pretrained` has sharded, through `DistributedConfig`."""

import functools
import weakref
from typing import Any

from fsdp_compat.engine import marks, versions
from fsdp_compat.engine.library_types import Module, Tensor, Trainer
from fsdp_compat.engine.messages import announce, note
from fsdp_compat.engine.overriding import overriding
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.fsdp.distributed_config import shards_without_accelerate
from fsdp_compat.fsdp.process_groups import fsdp2_peers
from fsdp_compat.fsdp.states import param_groups, state_of
from fsdp_compat.fsdp.tensors import is_dtensor, local_part
from fsdp_compat.fsdp.units import is_managed, units

_hooks: "weakref.WeakKeyDictionary[Module, list[Any]]" = weakref.WeakKeyDictionary()


def prepare_without_ddp(original: Original, trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
    if not shards_without_accelerate(trainer):
        return original(trainer, *args, **kwargs)
    note(TRAINER.id, "a model that from_pretrained has sharded is not wrapped in DDP")
    for unit in units(trainer.model):  # an evaluation leaves gathered copies, which the optimizer must not get
        unit.reshard()
    prepare_model = trainer.accelerator.prepare_model

    def prepare_unwrapped(model: Module, *args: Any, **options: Any) -> Any:
        if model is not trainer.model:
            return prepare_model(model, *args, **options)
        return prepare_model(model, device_placement=False, evaluation_mode=True)

    with overriding(trainer.accelerator, {"prepare_model": prepare_unwrapped}):
        return original(trainer, *args, **kwargs)


TRAINER = Patch(
    id="loaded-sharded-trainer",
    fixes="an older Trainer trains a model that DistributedConfig has sharded",
    symptom="ValueError: Your model contains `DTensor` parameters, which is incompatible with DDP",
    needs=("loaded-sharded-adapters", "loaded-sharded-resume"),  # or the job would go wrong without a word
    cause="""
        Before transformers 5.19, Trainer has accelerate wrap a model that `from_pretrained` has sharded in DDP, which
        refuses it. Here accelerate sets up autocast and compiling only, as later releases have it do. Delete this
        patch when those releases are no longer supported.
    """,
    kind=Kind.RESCUE,
    harm=Harm.CRASH,
    affects={"transformers": Range("5.15.0", "5.19.0")},
    upstream="https://github.com/huggingface/transformers/issues/48210",
    targets=(Wrap("transformers.trainer", "Trainer._prepare_for_training", prepare_without_ddp),),
)


def prepare_adapters(original: Original, trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
    result = original(trainer, *args, **kwargs)
    if not shards_without_accelerate(trainer):
        return result
    import torch.distributed as dist

    remove_hooks(trainer.model)
    hooks = []
    for parameter, groups in unaveraged(trainer.model).items():
        announce(ADAPTERS.id, "parameters that were added after sharding are averaged over the data-parallel ranks")
        for group in groups:
            dist.broadcast(local_part(parameter).detach(), dist.get_global_rank(group, 0), group=group)
        average = functools.partial(average_gradient, trainer.accelerator.gradient_state, groups)
        hooks.append(parameter.register_post_accumulate_grad_hook(average))
    if hooks:
        _hooks[trainer.model] = hooks
        marks.on_undo(ADAPTERS.id, trainer.model, remove_hooks)
    return result


def unaveraged(model: Module) -> dict[Any, list[Any]]:
    """Map each trainable parameter that neither FSDP nor Trainer reduces to the groups of ranks that have copies."""
    import torch.distributed as dist

    of_each_unit = (fsdp2_peers(group) for unit in units(model) for group in param_groups(state_of(unit)))
    outermost = next(filter(None, of_each_unit))  # experts lie deeper, and on other groups
    groups = [group for group in outermost.groups if group.size() > 1]
    others = {rank for group in groups for rank in dist.get_process_group_ranks(group)} - {dist.get_rank()}
    trainer_averages_plain = versions.matches(transformers=Range("5.19.0"))
    found = {}
    for parameter in model.parameters():
        if not parameter.requires_grad:
            continue
        if is_dtensor(parameter) and others.isdisjoint(parameter.device_mesh.mesh.flatten().tolist()):
            found[parameter] = groups
        elif not is_dtensor(parameter) and not trainer_averages_plain:
            found[parameter] = [dist.group.WORLD]
    return found


def average_gradient(gradient_state: Any, groups: list[Any], parameter: Tensor) -> None:
    import torch.distributed as dist

    if gradient_state.sync_gradients:  # the last pass of an accumulated step
        for group in groups:
            dist.all_reduce(local_part(parameter.grad).div_(group.size()), group=group)


def remove_hooks(model: Module) -> None:
    for hook in _hooks.pop(model, ()):
        hook.remove()


ADAPTERS = Patch(
    id="loaded-sharded-adapters",
    fixes="under Trainer, an adapter on a model that DistributedConfig has sharded gets the whole batch's gradient",
    symptom="With LoRA, fsdp_size and tp_size, each group of ranks trains its own adapter on its part of the data",
    needs=("loaded-sharded-trainer", "loaded-sharded-adapter-shapes"),  # on older releases, to train at all
    after=("loaded-sharded-trainer",),
    cause="""
        FSDP knows nothing of parameters that are added after `from_pretrained` has sharded the model. Trainer averages
        the plain ones since transformers 5.19. With tensor parallelism peft makes one factor of each adapter a DTensor
        on the tensor-parallel ranks alone, and Trainer takes that for one of FSDP's. This patch gives such parameters
        one start and one gradient. Delete it when Trainer looks at a DTensor's mesh.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"transformers": Range("5.15.0")},
    upstream="https://github.com/huggingface/transformers/pull/48873",
    collective="only for such parameters: a broadcast of each at the start, and an all-reduce of each in a step",
    targets=(Wrap("transformers.trainer", "Trainer._prepare_for_training", prepare_adapters),),
)


def features_of(original: Original, module: Module) -> Any:
    import torch

    is_sharded = isinstance(module, torch.nn.Linear) and is_dtensor(module.weight) and is_managed(module)
    if not is_sharded or module.weight.device_mesh.mesh_dim_names != ("fsdp",):  # DistributedConfig's, for FSDP alone
        return original(module)
    note(ADAPTER_SHAPES.id, "an adapter is sized for its whole layer")
    return module.in_features, module.out_features


ADAPTER_SHAPES = Patch(
    id="loaded-sharded-adapter-shapes",
    fixes="an older peft sizes an adapter for the whole layer of a model that DistributedConfig has sharded",
    symptom="With LoRA and fsdp_size: The size of tensor a (4096) must match the size of tensor b (2048)",
    needs=("loaded-sharded-adapters", "loaded-sharded-trainer", "call-a-part"),  # these releases bypass the root too
    cause="""
        Before 0.21, peft takes every DTensor for a tensor-parallel weight, and sizes an adapter for this rank's part.
        FSDP gathers the layer before it runs, so the adapter's output is too narrow. Delete this patch when those
        releases are no longer supported.
    """,
    kind=Kind.REPAIR,
    harm=Harm.CRASH,
    affects={"peft": Range("0.18.0", "0.21.0"), "transformers": Range("5.15.0")},
    upstream="https://github.com/huggingface/peft/pull/3578",
    targets=(Wrap("peft.tuners.tuners_utils", "_get_in_out_features", features_of),),
)
