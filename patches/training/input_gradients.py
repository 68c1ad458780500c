"""FSDP takes every backward pass for the last use of the weights, and for one that ends in their gradients.

That of `autograd.grad` is neither. With `create_graph=True` it builds a graph that holds the weights, and FSDP frees
them. FSDP1 also drops the gradients that earlier passes have summed up, or, inside `forward`, hides them from
`zero_grad`. Here those gradients stay, and a pass that enters the new graph gathers the units again. That graph visits
them in no fixed order, so they are reduced at the end. Delete this patch when FSDP supports `autograd.grad`.
"""

import collections
import contextlib
import functools
from typing import Any

from fsdp_compat.engine.messages import announce, note
from fsdp_compat.engine.overriding import overriding
from fsdp_compat.engine.record import Demand, Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.owners import states_around
from fsdp_compat.fsdp.param_groups import keeps_original_parameters
from fsdp_compat.fsdp.passes import input_gradients as passes
from fsdp_compat.fsdp.passes import late_hooks
from fsdp_compat.fsdp.passes.unfinished import is_in_forward
from fsdp_compat.fsdp.sharded_model import Handler, ShardedModel
from fsdp_compat.fsdp.states import ParamGroup, UnitState, modules_of, param_groups, stage_of
from fsdp_compat.fsdp.targets import FSDP1_RUNTIME, FSDP2_GROUP, FSDP2_STATE, HAS_FSDP2
from fsdp_compat.fsdp.tensors import backward_pass_id

ID = "input-gradients"
REACHES = "zero_grad reaches the gradients that there were before a call of autograd.grad"
HAS_NEW_GRAPHS = Demand()


class InputGradients(Handler):
    def __init__(self, model: ShardedModel) -> None:
        super().__init__(model)
        self.events &= {"backward_begun" if model.fsdp == 2 else "before_backward_ends"}  # the others once needed
        self.graph: passes.NewGraph | None = None
        self.made_in: int | None = None  # the pass that builds that graph
        self.visited: set[UnitState] = set()  # by that pass
        self.entered: set[tuple[int, int]] = set()  # each running pass, with the pass whose graph it has entered

    def listen(self, event: str) -> None:
        if event not in self.events:
            self.events.add(event)
            self.model.list_listeners()

    def watch(self, states: list[UnitState]) -> None:
        """The running pass builds a graph, and has come to these units."""
        if self.graph is None or self.made_in != backward_pass_id():
            self.made_in, self.visited = backward_pass_id(), set()
            self.graph = passes.NewGraph(functools.partial(self.on_entry, self.made_in, self.visited))
        self.visited.update(states)
        self.graph.watch_from_here()

    def on_entry(self, made_in: int, visited: set[UnitState], gradients: Any) -> None:
        if InputGradients.of(self.root) is not self:  # the patch has been undone
            return
        if (backward_pass_id(), made_in) not in self.entered:
            self.entered.add((backward_pass_id(), made_in))
            note(ID, "a second derivative gathers the weights that the first has freed")
            self.hold([state for state in self.model.states if state in visited], gradients)
        if passes.makes_graph():
            self.watch(list(visited))

    def hold(self, states: list[UnitState], gradients: Any) -> None:
        """Begin these units' backward passes, outermost first, and keep them gathered until this one ends."""
        raise NotImplementedError


class Fsdp2InputGradients(InputGradients):
    fsdp = 2

    def __init__(self, model: ShardedModel) -> None:
        super().__init__(model)
        self.held: set[ParamGroup] = set()

    def backward_begun(self) -> None:
        import torch

        if torch.is_grad_enabled() and passes.makes_graph():
            HAS_NEW_GRAPHS.turn_on()
            self.watch([state for state in self.model.states if stage_of(state) != "IDLE"])

    def hold(self, states: list[UnitState], gradients: Any) -> None:
        self.listen("before_backward_ends")
        for state in states:
            late_hooks.begin(state, ID, gradients)
            self.held.update(param_groups(state))

    def before_backward_ends(self) -> None:
        self.held, self.entered = set(), set()  # FSDP2 now reduces every unit that is left


def fsdp2_unit_begins(original: Original, state: Any) -> None:
    original(state)
    if passes.makes_graph() and (handler := InputGradients.of(state)):
        handler.watch(states_around(modules_of(state)[0]))


def post_backward(original: Original, group: Any, *args: Any, **kwargs: Any) -> None:
    handler = Fsdp2InputGradients.of(group)
    if not handler or group not in handler.held:
        original(group, *args, **kwargs)


class Fsdp1InputGradients(InputGradients):
    fsdp = 1

    def __init__(self, model: ShardedModel) -> None:
        super().__init__(model)
        self.held: list[UnitState] = []
        self.overrides = contextlib.ExitStack()
        # FSDP1 forgets its forward passes at the end of any backward pass. An evaluation may make any number of them.
        self.forgotten: collections.deque[dict[ParamGroup, list[Any]]] = collections.deque(maxlen=64)

    def unit_begins(self, state: UnitState) -> None:
        """In a pass that builds a graph, or that has not come through the root's outputs."""
        if state is not self.root and not passes.has_begun_backward(self.root):
            if is_in_forward(self.root):
                self.listen("forward_output")
            elif passes.awaits_backward(self.root):  # the loss comes from a feature that the model has kept
                late_hooks.begin_if_idle([self.root], ID, (None,))
        if passes.makes_graph():
            self.watch(states_around(modules_of(state)[0]))

    def hold(self, states: list[UnitState], gradients: Any) -> None:
        for state in states:
            passes.reopen(state)
            late_hooks.begin(state, ID, gradients)
        if passes.has_begun_backward(self.root):  # inside `forward`, nothing would reduce them later
            for state in states:
                self.reduce_at_end(state)

    def reduce_at_end(self, state: UnitState) -> None:
        if state not in self.held:
            self.held.append(state)
        for handle in param_groups(state):
            passes.unhook_reduction(handle)

    def backward_begun(self) -> None:
        for state in self.model.states:
            for handle in param_groups(state):
                earlier = [node for nodes in self.forgotten for node in nodes.get(handle, ())]
                if passes.would_reduce_too_soon(handle, earlier):
                    self.reduce_at_end(state)

    def forward_output(self, output: Any) -> Any:
        """Ends the passes that ran inside `forward`, which FSDP1 leaves open."""
        import torch

        self.entered.clear()
        if not passes.has_reached_weights(self.model.groups):
            for state in self.model.states:
                is_open = state is not self.root and stage_of(state) == "FORWARD_BACKWARD"
                if is_open and passes.back_to_forward(state, frees=not torch.is_grad_enabled()):
                    announce(ID, REACHES)
        return output

    def before_backward_ends(self) -> None:
        self.entered.clear()
        while self.held:
            passes.reduce_now(self.held.pop())
        if self.forgotten and passes.has_reached_weights(self.model.groups):
            self.forgotten.clear()
        if not (unreached := passes.unreached(self.model.groups)):
            return
        for handle in unreached:
            if passes.keep_earlier_gradient(handle) and not keeps_original_parameters(handle):
                announce(ID, "a backward pass that does not reach a unit's weights leaves their gradients as they are")
        if not passes.has_reached_weights(self.model.groups):
            self.listen("after_backward")
            self.listen("backward_begun")
            self.forgotten.append({handle: passes.hooked_nodes(handle) for handle in unreached})
            self.overrides.callback(self.hand_back, unreached)
            for handle in self.model.groups:
                finish = functools.partial(passes.finish_unless_whole, handle)
                self.overrides.enter_context(overriding(handle, {"prepare_gradient_for_optim": finish}))

    def hand_back(self, handles: list[ParamGroup]) -> None:
        for handle in handles:
            if passes.hand_back_gradient(handle):
                announce(ID, REACHES)

    def after_backward(self) -> None:
        self.overrides.close()

    close = after_backward


PATCH = Patch(
    id=ID,
    fixes="autograd.grad may run through a sharded model, as for a gradient penalty or for forces from an energy",
    symptom="After autograd.grad(create_graph=True), in backward: setStorage: ... out of bounds for storage of size 0",
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range()},
    needs=("second-backward",),
    after=("second-backward", "skipped-units", "skipped-units-fsdp1", "unused-parameters", "unused-parameters-fsdp1"),
    collective="a pass through the graph of an earlier one gathers that pass's units again",
    upstream="https://github.com/pytorch/pytorch/issues/172543",
    targets=(
        *events.each_model(Fsdp1InputGradients),
        *events.each_model(Fsdp2InputGradients),
        Wrap(FSDP1_RUNTIME, "_pre_backward_hook", functools.partial(passes.see_unusual_pass, Fsdp1InputGradients)),
        Wrap(FSDP2_GROUP, "FSDPParamGroup.post_backward", post_backward, demand=HAS_NEW_GRAPHS, when=HAS_FSDP2),
        Wrap(
            FSDP2_STATE,
            "FSDPState._register_root_post_backward_final_callback",
            fsdp2_unit_begins,
            demand=HAS_NEW_GRAPHS,
            when=HAS_FSDP2,
        ),
    ),
)
