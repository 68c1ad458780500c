"""FSDP1 turns hybrid sharding with one rank in each replica into NO_SHARD, and then reduces over that one rank.

Each replica so trains on its own batches. Here NO_SHARD runs over the replicas. A script that adds the gradients up by
itself shows by gradients that have grown by the number of replicas, when it first unscales, clips or steps; it gets
them divided by that number, as on stock. Delete this patch when torch reduces over the replicas.
"""

import math
import weakref
from typing import Any

from fsdp_compat.engine.library_types import Optimizer
from fsdp_compat.engine.messages import announce, warn_once
from fsdp_compat.engine.record import Demand, Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.optimizers.step_hooks import TIDYING, StepWatch
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.optimizers import held_by
from fsdp_compat.fsdp.param_groups import shards_of
from fsdp_compat.fsdp.process_groups import fsdp1_peers
from fsdp_compat.fsdp.replicas import divide_reductions, reduce_over_replicas
from fsdp_compat.fsdp.sharded_model import Handler, ShardedModel
from fsdp_compat.fsdp.states import UnitState, groups_under, reduces_gradients, states_under
from fsdp_compat.fsdp.targets import FSDP1, FSDP1_INIT
from fsdp_compat.fsdp.tensors import is_compiling

HAS_ONE_SHARD = Demand()
_OWN_SUM = "Remove any all-reduce of the gradients that your script does for that"
_over_replicas: "weakref.WeakSet[UnitState]" = weakref.WeakSet()  # filled in the wrap, before there is a handler


def init_from_module(original: Original, state: Any, *args: Any, **kwargs: Any) -> Any:
    if getattr(state.sharding_strategy, "name", None) == "NO_SHARD" and reduce_over_replicas(state):
        announce(PATCH.id, f"with one rank in each replica, gradients are averaged over the replicas. {_OWN_SUM}")
        _over_replicas.add(state)
        HAS_ONE_SHARD.turn_on()
    return original(state, *args, **kwargs)


class FirstStep(Handler):
    fsdp = 1
    norm: Any  # of the gradients, as the backward pass, unscaling or clipping left them

    @classmethod
    def start(cls, model: ShardedModel) -> Handler | None:
        return cls(model) if model.root in _over_replicas else None

    def after_backward(self) -> None:
        if reduces_gradients(self.root)[0]:
            self.norm = norm_of(with_gradients(self.root))
            FIRST_STEPS.add(PATCH.id, self)

    def before_step(self, optimizer: Optimizer) -> None:
        is_its_step = not set(map(id, with_gradients(self.root))).isdisjoint(map(id, held_by(optimizer)))
        if is_its_step and math.isfinite(self.norm):  # an overflow shows nothing
            self.look_for_own_sum()
            self.finish()

    def look_for_own_sum(self) -> None:
        params, replicas = with_gradients(self.root), fsdp1_peers(self.root).size
        norm = float(self.norm)
        if 0 < norm < math.inf and math.isclose(float(norm_of(params)), replicas * norm, rel_tol=0.01):
            warn_once(f"the script adds up gradients that are averaged already, so they are divided again. {_OWN_SUM}")
            for param in params:
                param.grad.div_(replicas)
            for state in states_under(self.root):
                divide_reductions(state, replicas)
            self.finish()

    def finish(self) -> None:
        _over_replicas.discard(self.root)
        FIRST_STEPS.finish(self)
        self.stand_down()

    def close(self) -> None:
        FIRST_STEPS.remove(self)


def before_step(optimizer: Optimizer, *_: Any) -> None:
    for handler in FIRST_STEPS.owners():
        handler.before_step(optimizer)


def rescale(original: Original, *args: Any, **kwargs: Any) -> Any:
    """Clipping or unscaling would hide the sum from the first step."""
    if is_compiling():
        return original(*args, **kwargs)
    for handler in FIRST_STEPS.owners():
        handler.look_for_own_sum()
    result = original(*args, **kwargs)
    for handler in FIRST_STEPS.owners():
        handler.norm = norm_of(with_gradients(handler.root))
    return result


FIRST_STEPS = StepWatch[FirstStep](before_step)
RESCALING = (
    ("torch.nn.utils.clip_grad", "clip_grad_norm_"),
    ("torch.nn.utils.clip_grad", "clip_grad_value_"),
    (FSDP1, "FullyShardedDataParallel.clip_grad_norm_"),
    ("torch.distributed.fsdp.sharded_grad_scaler", "ShardedGradScaler._unscale_grads_"),
)


def with_gradients(root: UnitState) -> list[Any]:
    return [param for handle in groups_under(root) for param in shards_of(handle) if param.grad is not None]


def norm_of(params: list[Any]) -> Any:
    return sum(param.grad.norm().float().square().to(params[0].device) for param in params) ** 0.5


PATCH = Patch(
    id="hybrid-one-shard",
    fixes="hybrid sharding with one rank in each replica averages the gradients",
    symptom="After 'FSDP is switching to use `NO_SHARD`', the ranks' weights drift apart",
    signatures=(r"switching to use `NO_SHARD` instead of \S*HYBRID",),
    after=("hybrid-sync", "unused-parameters-fsdp1"),
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range()},
    upstream="https://github.com/pytorch/pytorch/issues/154888",
    collective="the all-reduce of the gradients that was missing",
    targets=(
        Wrap(FSDP1_INIT, "_init_param_handle_from_module", init_from_module),
        *events.each_model(FirstStep),
        *TIDYING,
        *(Wrap(module, name, rescale, demand=HAS_ONE_SHARD) for module, name in RESCALING),
    ),
)
