"""FSDP2 sends no weights from one replica to the others, nor does FSDP1 without `sync_module_states`.

Replicas that drew different initial weights keep them, and get the same averaged gradients. Where accelerate wraps a
model that trains, all take the first replica's weights, as under DDP. A script that wraps by hand may mean its replicas
to differ, so it is stopped only when it first steps such weights by averaged gradients. Delete this patch when FSDP
sends the weights.
"""

from typing import Any

from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.library_types import Accelerator, Module, Optimizer
from fsdp_compat.engine.messages import announce
from fsdp_compat.engine.record import Demand, Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.loading.checksums import checksum, differ_beyond_rounding, replicas_differ
from fsdp_compat.features.optimizers.step_hooks import TIDYING, StepWatch
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.optimizers import held_by
from fsdp_compat.fsdp.passes.fsdp2_gradients import will_reduce
from fsdp_compat.fsdp.process_groups import Peers
from fsdp_compat.fsdp.replicas import (
    averages_replicas,
    fresh_shards,
    has_own_reduction,
    replicated_over,
    stepped_values,
    trained_shards,
)
from fsdp_compat.fsdp.sharded_model import Handler, ShardedModel
from fsdp_compat.fsdp.states import ParamGroup, param_groups, state_of
from fsdp_compat.fsdp.targets import FSDP1_RUNTIME, FSDP2_GROUP, HAS_FSDP2
from fsdp_compat.fsdp.tensors import is_compiling, is_in_backward, is_shard
from fsdp_compat.fsdp.units import is_sharded, units
from fsdp_compat.ranks.votes import largest

HAS_REPLICAS = Demand()


def prepare_model(original: Original, accelerator: Accelerator, model: Module, *args: Any, **kwargs: Any) -> Any:
    wraps = accelerator.distributed_type == "FSDP" and not is_sharded(model)
    model = original(accelerator, model, *args, **kwargs)
    if wraps:
        send_first_replica(model)
    return model


def prepare_fsdp2(original: Original, accelerator: Accelerator, *objects: Any) -> Any:
    were_sharded = list(map(is_sharded, objects))
    results = original(accelerator, *objects)
    for result, was_sharded in zip(results, were_sharded, strict=True):
        if not was_sharded and is_sharded(result):
            send_first_replica(result)
    return results


def send_first_replica(model: Module) -> None:
    import torch
    import torch.distributed as dist

    if not any(param.requires_grad for param in model.parameters()):
        return
    shards: dict[Peers, list[Any]] = {}
    for state in map(state_of, units(model)):
        for group in param_groups(state):
            if peers := replicated_over(state, group):
                shards.setdefault(peers, []).extend(fresh_shards(state, group))
    for peers, own in shards.items():
        replicas, is_loaded = peers.groups[-1], not largest(peers, [any(shard.is_meta for shard in own)])[0]
        if is_loaded and replicas_differ(peers, checksum(own)):
            announce(PATCH.id, "the replicas began with different weights, and all take the first one's")
            for shard in filter(lambda shard: shard.numel(), own):
                sent = shard.to(peers.device).contiguous()
                dist.broadcast(sent.view(-1).view(torch.uint8), dist.get_global_rank(replicas, 0), group=replicas)
                shard.copy_(sent)


class Replicas(Handler):
    """Weights that come apart only after the first pass, as in a sharpness-aware step, were moved on purpose."""

    def __init__(self, model: ShardedModel) -> None:
        super().__init__(model)
        self.at_start: dict[ParamGroup, tuple[Peers, int]] = {}  # the checksums of units that await their reduction
        self.averaged: dict[ParamGroup, tuple[Peers, int]] = {}  # and of those that await a step

    def forward_begun(self, *_: Any) -> None:
        import torch

        if not torch.is_grad_enabled():
            return
        self.stand_down()
        for state in self.model.states:
            for group in param_groups(state):
                if peers := replicated_over(state, group):
                    self.at_start[group] = peers, checksum(trained_shards(group))
                    HAS_REPLICAS.turn_on()

    def await_step(self, group: ParamGroup) -> None:
        self.averaged[group] = self.at_start.pop(group)
        FIRST_STEPS.add(PATCH.id, self)

    def compare(self) -> None:
        """By now a checkpoint may have been loaded. What has no gradient, such as an unused head, may differ."""
        for group in list(self.averaged):
            peers, at_start = self.averaged.pop(group)
            if replicas_differ(peers, at_start) and differ_beyond_rounding(peers, stepped_values(group)):
                raise FsdpCompatError(
                    "The replicas began with different weights, and FSDP has averaged their gradients as if they were "
                    "one model. Give every rank the same seed until the model is built, or pass FSDP1 "
                    f"sync_module_states=True. If the weights are meant to differ, set FSDP_COMPAT_DISABLE={PATCH.id}."
                )
        FIRST_STEPS.finish(self)

    def close(self) -> None:
        FIRST_STEPS.remove(self)


def reduce_grad(original: Original, state: Any, handle: Any) -> None:
    replicas, (own,) = Replicas.of(state), param_groups(state)  # the handle may be a stand-in
    if replicas and own in replicas.at_start and not has_own_reduction(state):
        replicas.await_step(own)
    original(state, handle)


def post_backward(original: Original, group: Any, *args: Any) -> None:
    replicas = Replicas.of(group)
    if replicas and group in replicas.at_start and averages_replicas(group) and will_reduce(group):
        replicas.await_step(group)
    original(group, *args)


def before_step(optimizer: Optimizer, *_: Any) -> None:
    if not is_compiling() and not is_in_backward() and any(map(is_shard, held_by(optimizer))):
        for replicas in FIRST_STEPS.owners():
            replicas.compare()


FIRST_STEPS = StepWatch[Replicas](before_step)

PATCH = Patch(
    id="replicas-start-apart",
    fixes="replicas that drew different initial weights train one model under accelerate, and are stopped elsewhere",
    symptom="With replicas and a seed for each rank, the saved model is worse than the training loss says",
    after=("ram-efficient-ties", "checkpointing-dropout"),
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range()},
    upstream="https://github.com/pytorch/torchtitan/issues/166",
    collective=(
        "only with replicas: small all-reduces in accelerate's wrap and for each unit in the first step, and one "
        "broadcast of each shard if they differ in that wrap"
    ),
    targets=(
        Wrap("accelerate.accelerator", "Accelerator.prepare_model", prepare_model, when={"accelerate": Range()}),
        Wrap(
            "accelerate.accelerator",
            "Accelerator._prepare_fsdp2",
            prepare_fsdp2,
            when={"accelerate": Range()},
            optional=True,
        ),
        *events.each_model(Replicas),
        *TIDYING,
        Wrap(FSDP1_RUNTIME, "_reduce_grad", reduce_grad, demand=HAS_REPLICAS),
        Wrap(FSDP1_RUNTIME, "_reduce_grad_no_shard", reduce_grad, demand=HAS_REPLICAS),
        Wrap(FSDP2_GROUP, "FSDPParamGroup.post_backward", post_backward, when=HAS_FSDP2, demand=HAS_REPLICAS),
    ),
)
