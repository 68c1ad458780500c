"""Ties that FSDP would undo: between two units, between two models, or on only some ranks."""

import weakref
from typing import Any

from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.library_types import Module, Optimizer
from fsdp_compat.engine.messages import note
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.optimizers import pairing, table
from fsdp_compat.features.optimizers.step_hooks import TIDYING, StepWatch
from fsdp_compat.fsdp import events, tensor_table
from fsdp_compat.fsdp.optimizers import held_by
from fsdp_compat.fsdp.param_groups import holders_of, is_gathered, shards_of
from fsdp_compat.fsdp.process_groups import peers_of
from fsdp_compat.fsdp.sharded_model import Handler
from fsdp_compat.fsdp.states import NEEDS_NO_GATHER, UnitState, fsdp_version, param_groups, runs_on_copy
from fsdp_compat.fsdp.targets import FSDP1_INIT, FSDP2_GROUP, HAS_FSDP2
from fsdp_compat.fsdp.tensors import is_compiling
from fsdp_compat.fsdp.units import inner
from fsdp_compat.fsdp.weights.module_tree import ModuleTree
from fsdp_compat.ranks.agreement import from_every_rank
from fsdp_compat.ranks.votes import largest

WAYS_OUT = {1: "pass an auto_wrap_policy instead", 2: "pass their modules to one fully_shard call as a list"}


def init_fsdp1_unit(original: Original, state: Any, fully_sharded_module: Module, *args: Any, **kwargs: Any) -> Any:
    from fsdp_compat.features.wrapping import split_ties

    held = split_ties.own_parameters(fully_sharded_module)
    for holder, parameter in held.items():
        split_ties.check(parameter, holder)
    result = original(state, fully_sharded_module, *args, **kwargs)
    for group in param_groups(state):
        for holder in holders_of(group):
            if holder in held:
                split_ties.record_taken(held[holder], holder)
    return result


def get_param_module_infos(original: Original, params: Any, *args: Any, **kwargs: Any) -> Any:
    from fsdp_compat.features.wrapping import split_ties

    infos = original(params, *args, **kwargs)
    for parameter, info in zip(params, infos, strict=True):
        holders = [(info.module, info.param_name), *zip(info.shared_modules, info.shared_param_names, strict=True)]
        split_ties.check(parameter, holders[0])
        for holder in holders:
            split_ties.record_taken(parameter, holder)
    return infos


def check_ties(state: UnitState, module: Module) -> bool:
    """Returns False if this pass cannot train, so that a later one must be checked."""
    import torch

    may_train = torch.is_grad_enabled() and bool(inner(module).training or table.live_optimizers())
    if may_train:
        from fsdp_compat.features.wrapping import split_ties

        split_ties.refuse_splits(module, WAYS_OUT[fsdp_version(state)])
    return may_train


class LaterPasses(Handler):
    def before_forward(self, module: Module, *_: Any) -> None:
        if check_ties(self.root, module):
            self.stand_down()


class Trained(Handler):
    """A model that shares a parameter with another may be a teacher, until it has had a backward pass and a step."""

    def after_backward(self) -> None:
        from fsdp_compat.features.wrapping import split_ties

        self.stand_down()
        _trained[self] = None
        if split_ties.has_splits():
            FIRST_STEPS.add(SPLIT_TIE.id, self)

    def close(self) -> None:
        _trained.pop(self, None)
        FIRST_STEPS.remove(self)


def before_step(optimizer: Optimizer, *_: Any) -> None:
    if is_compiling():
        return
    from fsdp_compat.features.wrapping import split_ties

    own = set(held_by(optimizer))
    for waiting in FIRST_STEPS.owners():
        if any(shard in own for group in waiting.model.groups for shard in shards_of(group)):
            held = own.union(*map(held_by, table.live_optimizers()))
            split_ties.refuse_shared([trained.model for trained in _trained], held)
            FIRST_STEPS.finish(waiting)


_trained: "weakref.WeakKeyDictionary[Trained, None]" = weakref.WeakKeyDictionary()
FIRST_STEPS = StepWatch[Trained](before_step)

SPLIT_TIE = Patch(
    id="split-tie-error",
    fixes="a hand-made wrap that splits a trainable tie stops with an error that names both parameters",
    symptom="The head and the embedding were tied, and differ after training with hand-made units",
    after=(
        "hybrid-sync",
        "stale-after-eval",
    ),
    cause="""
        Two hand-made units that hold one parameter each shard a copy of it, so the tie is lost and the copies train
        apart. The units exist already and cannot be corrected, so the first pass that may train stops with an error.
        If the units lie in two models, it stops when both are about to be stepped. Delete this patch when FSDP1 and
        FSDP2 refuse such a wrap and name both parameters.
    """,
    kind=Kind.STOP,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range()},
    upstream="https://github.com/pytorch/pytorch/issues/83052",
    collective="only where two FSDP2 models train a parameter that they shared: one small all-reduce in the first step",
    targets=(
        Wrap(FSDP1_INIT, "_init_param_handle_from_module", init_fsdp1_unit),
        Wrap(FSDP2_GROUP, "_get_param_module_infos", get_param_module_infos, when=HAS_FSDP2),
        *events.before_first_pass(check_ties),
        *events.each_model(LaterPasses),
        *events.each_model(Trained),
        *TIDYING,
        pairing.recording(),
        tensor_table.SWAPS,
    ),
)


class UnevenTies(Handler):
    """The ranks compare as the root is about to gather for the first time. Until then, one may act alone."""

    fsdp = 2

    def forward_begun(self, *_: Any) -> None:
        if is_compiling() or runs_on_copy(self.root) or vars(self.root).get(NEEDS_NO_GATHER):
            return
        self.stand_down()
        groups, peers = self.model.groups, peers_of(self.root)
        will_gather = param_groups(self.root) and not any(map(is_gathered, groups))
        if not will_gather or not peers or not peers.can_talk() or peers.groups[0].size() == 1:
            return
        places, shards = (sum(len(listed(group)) for group in groups) for listed in (holders_of, shards_of))
        most = largest(peers.within_replica(), [places, -places, shards, -shards])
        if most[0] == -most[1] and most[2] != -most[3]:
            self.refuse(peers)

    def refuse(self, peers: Any) -> None:
        tree = ModuleTree(self.model.module)
        own = {" and ".join(map(tree.name, tie)) for tie in tree.ties()}
        ties = from_every_rank(own, peers.groups[0], peers.device)
        names = min(set.union(*ties) - set.intersection(*ties), default="Some weights")
        note(UNEVEN_TIES.id, "the ranks' ties differ")
        raise FsdpCompatError(
            f"{names} are one parameter on only some ranks, so FSDP2 cannot gather them. `init_empty_weights` and "
            "`to_empty` undo ties. Tie them again on every rank before `fully_shard`, as with `model.tie_weights()`. "
            f"If the ranks are meant to differ, set FSDP_COMPAT_DISABLE={UNEVEN_TIES.id}."
        )


UNEVEN_TIES = Patch(
    id="uneven-ties-error",
    fixes="FSDP2 stops with an error that names the tie which only some ranks have",
    symptom="With tied embeddings and init_empty_weights on the other ranks, FSDP2's first forward pass hangs",
    cause="""
        accelerate's `init_empty_weights` unties a model, and rank 0, which loaded the weights, keeps its ties. The
        ranks then shard different lists of parameters, and their first all-gather hangs. By then an optimizer holds
        those lists, so the job stops. Delete this patch when FSDP2 compares the ranks' parameters.
    """,
    kind=Kind.STOP,
    harm=Harm.HANG,
    affects={"torch": Range("2.4")},
    collective="one small all-reduce in a model's first forward pass",
    upstream="https://github.com/verl-project/verl/issues/7834",
    targets=events.each_model(UnevenTies),
)
