"""All that this package knows about one sharded model, from its first use on. Imports no torch.

Each of the model's states holds the `ShardedModel`, and each of its parameter groups a `GroupRecord`, under `RECORD`.
A table on the side would keep the model alive.
"""

import dataclasses
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from fsdp_compat.engine.dispatch import Demand
from fsdp_compat.engine.library_types import Module
from fsdp_compat.fsdp.states import ParamGroup, UnitState, fsdp_version, groups_under, modules_of, states_under

if TYPE_CHECKING:
    from fsdp_compat.fsdp.passes.flat_usage import Usage

RECORD = "_fsdp_compat"
EVENTS = (
    "before_forward",
    "forward_begun",
    "inputs_ready",
    "forward_output",
    "after_forward",
    "backward_begun",
    "before_backward_ends",
    "after_backward",
)
HAS_LISTENERS = {event: Demand() for event in EVENTS}
_models: "weakref.WeakSet[ShardedModel]" = weakref.WeakSet()
H = TypeVar("H", bound="Handler")


class Handler:
    """One patch's state for one model. A subclass overrides the methods of the events that it needs."""

    fsdp: ClassVar[int | None] = None  # limits it to FSDP1 or FSDP2

    def __init__(self, model: "ShardedModel") -> None:
        self.model, self.root = model, model.root
        self.events = set(self.own_events())

    @classmethod
    def start(cls, model: "ShardedModel") -> "Handler | None":
        """Runs at the model's first use, before any gather. It returns None if it has nothing to do for the model."""
        return cls(model)

    @classmethod
    def of(cls: type[H], owner: UnitState | ParamGroup) -> H | None:
        """The handler of this class that the model of a unit or a parameter group has."""
        record = vars(owner).get(RECORD)
        return record and record.handlers.get(cls)

    @classmethod
    def own_events(cls) -> list[str]:
        return [event for event in EVENTS if getattr(cls, event) is not getattr(Handler, event)]

    def stand_down(self) -> None:
        """Leave the model's lists for good."""
        self.events.clear()
        self.model.list_listeners()

    def close(self) -> None:
        """Take off whatever it has put on the model. Runs at `undo`, and if the root becomes part of another."""

    def before_forward(self, module: Module, args: Any, kwargs: Any) -> None:
        """Runs ahead of each call of the root but the first."""

    def forward_begun(self, module: Module, args: Any, kwargs: Any) -> None:
        """Runs in each call of the root, before the root gathers."""

    def inputs_ready(self, args: Any, kwargs: Any) -> None:
        """Runs next, with the inputs as FSDP has moved them to the device."""

    def forward_output(self, output: Any) -> Any:
        """Gets the root's output before FSDP hooks it, and returns what takes its place."""

    def after_forward(self) -> None:
        """Runs when FSDP has ended the root's forward pass."""

    def backward_begun(self) -> None:
        """Runs ahead of a backward pass's first gather."""

    def before_backward_ends(self) -> None:
        """Runs when autograd has finished, and FSDP has yet to tidy up."""

    def after_backward(self) -> None:
        """Runs when FSDP has started every reduction, and tidied up."""


@dataclasses.dataclass(eq=False)
class GroupRecord:
    """A copy of an FSDP1 handle shares the handle's."""

    handlers: dict[type[Handler], Any]  # the model's
    position: int  # among the model's groups, and the same on every rank
    # Under FSDP1:
    usage: "Usage | None" = None
    last_pass: tuple[Any, list[Any]] | None = None  # the autograd node and the views that a backward pass has dropped
    edits: int = 0  # of the original parameters, by that pass
    later_passes: list[tuple[Any, Any]] = dataclasses.field(default_factory=list)  # each one's node and hook
    views: list[tuple[Any, str, Any]] = dataclasses.field(default_factory=list)  # that a call of a part has left
    # Under FSDP2:
    owes_reduction: bool = False
    zeros: set[int] = dataclasses.field(default_factory=set)  # the positions whose gradients are made up


class ShardedModel:
    def __init__(self, root: UnitState, has_run: bool) -> None:
        self.root, self.fsdp, self.module = root, fsdp_version(root), modules_of(root)[0]
        self.states, self.groups = list(states_under(root)), list(groups_under(root))
        self.has_run = has_run
        self.handlers: dict[type[Handler], Any] = {}  # each under its own class and its bases
        self.listeners: dict[str, list[Callable[..., Any]]] = {event: [] for event in EVENTS}
        self.is_up_to_date = False  # every patch that is on has been offered the model
        self._started: dict[type[Handler], Handler | None] = {}
        self._order: list[type[Handler]] = []
        # A unit may be in the middle of a step, as a root of its own or in another FSDP1 model that shares it.
        records = [vars(group).get(RECORD) or GroupRecord({}, 0) for group in self.groups]
        for state in self.states:
            if (earlier := model_of(state)) and earlier.root is state:
                earlier.forget()
        for state in self.states:
            vars(state)[RECORD] = self
        for position, (group, record) in enumerate(zip(self.groups, records, strict=True)):
            vars(group)[RECORD] = dataclasses.replace(record, handlers=self.handlers, position=position)
        _models.add(self)

    def start(self, kind: type[Handler]) -> None:
        if kind not in self._started and kind.fsdp in (None, self.fsdp):
            self._started[kind] = handler = kind.start(self)
            if handler:
                self.handlers.update(dict.fromkeys(kind.__mro__[:-2], handler))

    def shared(self, kind: type[H]) -> H:
        """State that several patches and `gathered` share. It gets no events, and lasts as long as this record."""
        if kind not in self.handlers:
            self.handlers[kind] = kind(self)
        return self.handlers[kind]

    def keep_only(self, kinds: list[type[Handler]]) -> None:
        """Close the other patches' handlers, and put these in this order."""
        self._order = kinds
        for kind in [kind for kind in self._started if kind not in kinds]:
            if handler := self._started.pop(kind):
                handler.close()
                for base in kind.__mro__[:-2]:
                    del self.handlers[base]
        self.is_up_to_date = all(kind in self._started or kind.fsdp not in (None, self.fsdp) for kind in kinds)
        self.list_listeners()

    def list_listeners(self) -> None:
        """The innermost patch's handler runs last in a `before_` event and in `backward_begun`, and otherwise first."""
        handlers = [handler for kind in self._order if (handler := self._started.get(kind))]
        for event in EVENTS:
            ordered = handlers[::-1] if event.startswith(("before_", "backward_")) else handlers
            self.listeners[event] = [getattr(handler, event) for handler in ordered if event in handler.events]
            if self.listeners[event]:
                HAS_LISTENERS[event].turn_on()

    def forget(self) -> None:
        self.keep_only([])
        for handler in self.handlers.values():
            handler.close()
        for owner in (*self.states, *self.groups):
            vars(owner).pop(RECORD, None)
        _models.discard(self)


def model_of(state: UnitState) -> ShardedModel | None:
    """None before the first use."""
    return vars(state).get(RECORD)


def position_of(group: ParamGroup) -> int:
    return vars(group)[RECORD].position


def live_models() -> list[ShardedModel]:
    return list(_models)
