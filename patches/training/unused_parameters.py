"""Parameters that some or all ranks do not use in a pass."""

import contextlib
import inspect
from collections.abc import Mapping
from typing import Any

from fsdp_compat.engine.messages import announce
from fsdp_compat.engine.record import Demand, Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.optimizers.pairing import unwrapped
from fsdp_compat.features.training.uneven_ranks.lockstep import Lockstep
from fsdp_compat.features.training.uneven_ranks.turns import Collective
from fsdp_compat.features.training.uneven_ranks.unused_parameters import Ledger, Unused
from fsdp_compat.features.training.uneven_ranks.unused_spans import UnusedSpans
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.offload import is_offloaded
from fsdp_compat.fsdp.param_groups import flat_shards, keeps_original_parameters, shards_of
from fsdp_compat.fsdp.passes.flat_usage import Usage, spans_in_shard, track_usage, usage_of, watch_views
from fsdp_compat.fsdp.passes.fsdp2_gradients import (
    fills_own_gaps,
    give_zeros,
    has_partial_sum,
    has_run,
    missing_gradients,
    reduces_across_replicas,
    take_back_zeros,
    trained_sizes,
)
from fsdp_compat.fsdp.passes.gradient_hooks import holding_hooks, run_hooks
from fsdp_compat.fsdp.process_groups import Peers, fsdp1_peers, fsdp2_peers
from fsdp_compat.fsdp.sharded_model import Handler, ShardedModel
from fsdp_compat.fsdp.states import ParamGroup, param_groups, reduces_gradients
from fsdp_compat.fsdp.targets import FSDP1_HANDLE, FSDP1_OPTIM, FSDP1_RUNTIME, FSDP2_GROUP, FSDP2_PARAM, FSDP2_STATE
from fsdp_compat.fsdp.tensors import backward_pass_id
from fsdp_compat.fsdp.units import is_fsdp1, units

_ADDS_ZEROS = "a rank that did not use a parameter adds zeros to the other ranks' gradients for it"


class Ledgers(Handler):
    """Units that are sharded over the same ranks share a ledger."""

    def __init__(
        self, model: ShardedModel, peers: Mapping[ParamGroup, Peers | None], counts: dict[ParamGroup, int]
    ) -> None:
        super().__init__(model)
        by_peers = {ranks: Ledger(ranks, counts) for ranks in dict.fromkeys(peers.values()) if ranks}
        self.ledgers = list(by_peers.values())
        self.ledger_of = {group: by_peers[ranks] for group, ranks in peers.items() if ranks}

    def settle(self) -> list[Unused]:
        lockstep = Lockstep.of(self.root)
        have_met = bool(lockstep and lockstep.trail.is_compared)
        found = []
        for ledger in self.ledgers:
            found += ledger.settle(have_met)
        return found


class Fsdp2Ledgers(Ledgers):
    fsdp = 2

    def __init__(self, model: ShardedModel) -> None:
        counts = {group: len(trained_sizes(group)) for group in model.groups}
        super().__init__(model, {group: fsdp2_peers(group) for group in model.groups}, counts)
        self.owed_hooks: dict[int, Any] = {}  # by id, the shards whose hooks have been held back

    def after_backward(self) -> None:
        owed, self.owed_hooks = self.owed_hooks, {}
        for group, unused, empty in self.settle():
            self.ledger_of[group].weigh(group, trained_sizes(group), unused)
            shards = shards_of(group)
            for position in unused:
                owed.pop(id(shards[position]), None)
            for position in empty:
                shards[position].grad = None
        for ledger in self.ledgers:
            if ledger.have_differed:
                announce(FSDP2_UNUSED.id, _ADDS_ZEROS)
        run_hooks(owed.values())


def post_backward(original: Original, group: Any, *args: Any, **kwargs: Any) -> Any:
    handler = Fsdp2Ledgers.of(group)
    if not handler or group not in handler.ledger_of or fills_own_gaps(group):
        return original(group, *args, **kwargs)
    take_back_zeros(group)
    if (idle := missing_gradients(group)) is None:
        return original(group, *args, **kwargs)
    with contextlib.ExitStack() as stack:
        if lockstep := Lockstep.of(group):
            lockstep.wait_for_turn(group, Collective.REDUCE)
            stack.enter_context(lockstep.in_turn())  # or the wrapper inside this one would wait again
        ledger, unused = handler.ledger_of[group], None
        is_partial = len(ledger.peers.groups) > 1 and not reduces_across_replicas(group)
        if not is_partial and ledger.compares_ahead(group):
            unused = ledger.compare_ahead(group, trained_sizes(group), idle, has_partial_sum(group))
        give_zeros(group, idle - (unused or set()))
        unsure = {}  # the shards that get zeros here, and perhaps on every rank
        if idle and unused is None:
            unsure = {position: shard for position, shard in enumerate(shards_of(group)) if position in idle}
        empty = {position for position, shard in unsure.items() if shard.grad is None}
        ledger.record(group, set(unsure), empty)
        ledger.partial = is_partial
        if unsure and not is_partial:
            stack.enter_context(holding_hooks(list(unsure.values()), handler.owed_hooks))
        return original(group, *args, **kwargs)


def widen_gradient(original: Original, param: Any) -> None:
    if has_run(param):  # older torch forgets that a unit may never have run
        original(param)


def finalize_backward(original: Original, state: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(state, *args, **kwargs)
    if handler := Fsdp2Ledgers.of(state):
        handler.after_backward()
    return result


FSDP2_UNUSED = Patch(
    id="unused-parameters",
    fixes="FSDP2 ranks may use different parameters of a unit, and one that no rank used gets no update",
    symptom="A mixture of experts hangs in backward under FSDP2, or its experts get each other's gradients",
    signatures=(r"FSDP reduce-scatter expects uniform gradient dtype",),
    after=("skipped-units",),
    cause="""
        FSDP2 packs the gradients that exist on a rank into one buffer and reduces it. Ranks that used different
        parameters of a unit, such as different experts, pack different lists: with equal sizes the gradients are
        mixed up, and with unequal ones the job hangs. Zeros fill the gaps, and a parameter that no rank used gets its
        `None` back so that the optimizer leaves it alone. Delete this patch when torch does both by default.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range("2.4")},
    collective=(
        "one small all-reduce for each unit in the first step; later only meetings in the store, if parameters go "
        "unused. Without a TCP store, all-reduces take their place, and there is one in each reducing backward"
    ),
    upstream="https://github.com/pytorch/pytorch/issues/158719",
    targets=(
        Wrap(FSDP2_GROUP, "FSDPParamGroup.post_backward", post_backward),
        Wrap(FSDP2_PARAM, "FSDPParam.to_accumulated_grad_if_needed", widen_gradient, optional=True),
        *events.each_model(Fsdp2Ledgers),
        Wrap(FSDP2_STATE, "FSDPState.finalize_backward", finalize_backward, optional=True),
    ),
)


_DROPS_GRADIENT = "a parameter that no rank used gets no gradient, so no weight decay or momentum moves it"
HAS_DROPPED = Demand()


class Fsdp1Ledgers(Ledgers):
    fsdp = 1

    def __init__(self, model: ShardedModel) -> None:
        usages = [track_usage(handle) for handle in model.groups]
        counts = {usage.handle: len(usage.pieces) for usage in usages}
        peers = {handle: fsdp1_peers(unit) for unit in model.states for handle in param_groups(unit)}
        super().__init__(model, peers, counts)
        self.offloaded = [usage for usage in usages if is_offloaded(usage.handle)]
        self.without_gradient: list[ParamGroup] = []  # offloaded units, to which torch will hand an old one
        self.outer_pass: int | None = None
        self.spans = UnusedSpans()

    def close(self) -> None:
        self.spans.close()

    def backward_begun(self) -> None:
        if self.outer_pass is None:
            self.outer_pass = backward_pass_id()

    def before_reduction(self, handle: ParamGroup) -> None:
        """A rank that skipped the unit reduces zeros, through a stand-in for its handle."""
        usage = usage_of(handle)
        if usage.dropped:
            self.spans.leave_unchanged(usage, [])
        idle, empty = usage.take(shadow=handle is not usage.handle)
        if idle and handle is usage.handle and backward_pass_id() != self.outer_pass:
            idle, empty = set(), set()  # reentrant checkpointing, whose later passes may reach the other weights
        self.ledger_of[usage.handle].record(usage.handle, idle, empty)

    def before_backward_ends(self) -> None:
        self.without_gradient = []
        if self.offloaded and reduces_gradients(self.root)[0]:
            self.without_gradient = [usage.handle for usage in self.offloaded if not usage.has_gradient()]

    def after_backward(self) -> None:
        self.outer_pass = None
        for handle in self.without_gradient:
            if handle not in self.ledger_of[handle].entries:
                for param in flat_shards(handle):
                    if param.grad is not None:
                        announce(FSDP1_UNUSED.id, _DROPS_GRADIENT)
                        param.grad = None
        for unused in self.settle():
            if unused.empty:
                drop_gradients(usage_of(unused.unit), unused.empty, self.spans)


def reduce_grad(original: Original, state: Any, handle: Any) -> None:
    if handler := Fsdp1Ledgers.of(handle):
        handler.before_reduction(handle)
    original(state, handle)


def write_back(original: Original, handle: Any) -> bool:
    """torch zeroes a dropped gradient's place on a side stream, and waits for that stream only if told of a write."""
    if not Fsdp1Ledgers.of(handle) or not usage_of(handle).dropped:
        return original(handle)
    usage_of(handle).keep_assigned_gradients()
    original(handle)
    return True


def drop_gradients(usage: Usage, positions: set[int], spans: UnusedSpans) -> None:
    announce(FSDP1_UNUSED.id, _DROPS_GRADIENT)
    usage.dropped = positions
    if keeps_original_parameters(usage.handle):
        HAS_DROPPED.turn_on()
        for position in positions:
            usage.drop_gradient(position)
    else:  # the optimizer sees only the flat parameter
        spans.leave_unchanged(usage, spans_in_shard(usage.handle, positions))


def ever_dropped(handle: ParamGroup) -> set[int]:
    return usage_of(handle).ever_dropped if Fsdp1Ledgers.of(handle) else set()


def optim_state_dict(original: Original, *args: Any, **kwargs: Any) -> Any:
    """On stock the zeros gave such a parameter Adam's state, and torch's loaders want some. It starts at zero."""
    from fsdp_compat.features.optimizers.first_state import state_before_first_step

    call = inspect.signature(original).bind(*args, **kwargs)
    optimizer, saved = call.arguments["optim"], call.arguments["optim_state_dict"]
    if call.arguments.get("use_orig_params"):
        handles = [handle for unit in filter(is_fsdp1, units(call.arguments["model"])) for handle in param_groups(unit)]
        dropped = {id(shards_of(handle)[position]) for handle in handles for position in ever_dropped(handle)}
        state = dict(saved["state"])
        for group, keys in zip(optimizer.param_groups, saved["param_groups"], strict=True):
            for param, key in zip(group["params"], keys["params"], strict=True):
                is_unused = id(param) in dropped and param.numel() and not state.get(key)
                if is_unused and (zeros := state_before_first_step(unwrapped(optimizer), group, param)):
                    state[key] = zeros
        call.arguments["optim_state_dict"] = saved | {"state": state}
    return original(*call.args, **call.kwargs)


def convert_state(original: Original, keys: Any, key_of: Any, infos: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Under other optimizers it has none, which torch allows only for a frozen parameter."""
    with_state = {key.unflat_param_names[0] for key in keys}
    for name, info in infos.items():
        if name not in with_state and info.param_indices[name] in ever_dropped(info.handle):
            info.param_requires_grad[info.param_indices[name]] = False
    return original(keys, key_of, infos, *args, **kwargs)


FSDP1_UNUSED = Patch(
    id="unused-parameters-fsdp1",
    fixes="under FSDP1, a parameter that no rank used gets no update",
    symptom="Idle experts or an unused head drift under FSDP1 with AdamW, and stay put on one process",
    after=("skipped-units-fsdp1",),
    cause="""
        FSDP1 gives a unit one flat gradient, with zeros for the parameters that were not used. One process gives
        those no gradient, so its optimizer skips them. Under FSDP1 weight decay shrinks them and momentum moves them
        on. With `use_orig_params=False` Adam also counts that step for them. With CPU offload, a unit that no rank ran
        even gets its last gradient again. Delete this patch when FSDP1 is no longer supported.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range()},
    collective=(
        "one small all-reduce in the first step; later only meetings in the store, if parameters go unused. Without a "
        "TCP store, all-reduces take their place, and there is one in each reducing backward"
    ),
    targets=(
        Wrap(FSDP1_HANDLE, "FlatParamHandle._use_unsharded_views", watch_views),
        Wrap(FSDP1_HANDLE, "FlatParamHandle._writeback_orig_params", write_back, demand=HAS_DROPPED),
        *events.each_model(Fsdp1Ledgers),
        Wrap(FSDP1_RUNTIME, "_reduce_grad", reduce_grad),
        Wrap(FSDP1_RUNTIME, "_reduce_grad_no_shard", reduce_grad),
        Wrap(FSDP1_OPTIM, "_optim_state_dict", optim_state_dict, arguments=("model", "optim", "optim_state_dict")),
        Wrap(FSDP1_OPTIM, "_convert_state_with_orig_params", convert_state, optional=True),
    ),
)
