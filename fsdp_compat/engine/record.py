"""What a patch file declares: the record and its targets."""

import enum
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from fsdp_compat.engine.dispatch import Demand, Event
from fsdp_compat.engine.versions import Range, Ranges

__all__ = ["Demand", "Harm", "Kind", "Original", "Patch", "Range", "Supply", "Target", "Wrap"]

Original = Callable[..., Any]
# The folders of patches/, in the order in which a run meets them.
JOBS = ("wrapping", "loading", "training", "optimizers", "generate", "weights", "checkpoints", "clients")


class Kind(str, enum.Enum):
    """When a patch may act. docs/writing-a-patch.md has the test for each."""

    REPAIR = "repair"  # in a library function that does not do what it says
    RESCUE = "rescue"  # only in a call that would end with an error or a hang
    STOP = "stop"  # where a fact shows that the job is going wrong, and only the user knows what was meant


class Harm(str, enum.Enum):
    SILENTLY_WRONG = "silently wrong"
    HANG = "hang"
    CRASH = "crash"
    MEMORY = "memory"
    TIME = "time"


@dataclass(frozen=True)
class Target:
    """An attribute of a library, such as "function" or "Class.method", in the module that defines it."""

    module: str | tuple[str, ...]  # of several names, the first that exists is used
    attribute: str
    _: KW_ONLY
    when: Ranges = field(default_factory=dict)  # the target is used only with these versions

    @property
    def modules(self) -> tuple[str, ...]:
        return (self.module,) if isinstance(self.module, str) else self.module


@dataclass(frozen=True)
class Wrap(Target):
    """Send every call of the attribute to `wrapper(original, *args, **kwargs)`.

    The wrapper names the leading arguments that it needs, as upstream names them; only `self` and those before a `/`
    may differ. Arguments that it has no place for go straight to `original`. A wrapper that several patches list for
    one attribute runs once, where the outermost of them would have it.
    """

    wrapper: Callable[..., Any]
    _: KW_ONLY
    arguments: tuple[str, ...] = ()  # further ones that the wrapper looks up by name
    optional: bool = False  # some affected releases lack the attribute, and need no wrapper there
    only_here: bool = False  # wrap this module's use of a function that it imports, and nobody else's
    demand: Demand | None = None  # skip the wrapper until this is turned on
    subscribes: tuple[Event, Any] | None = None  # the wrapper dispatches this event, and this is the patch's handler


@dataclass(frozen=True)
class Supply(Target):
    """Add an attribute, or a submodule, that this release lacks. One that is already there is left alone."""

    value: Any


@dataclass(frozen=True, kw_only=True)
class Patch:
    id: str
    fixes: str  # one line
    symptom: str  # as a user would describe or paste it
    kind: Kind
    harm: Harm
    affects: Ranges  # every package must be installed and in its range
    targets: tuple[Target, ...]
    signatures: tuple[str, ...] = ()  # regular expressions for what a log shows of the fault, but no scenario's error
    upstream: str | None = None
    opt_in: bool = False
    needs: tuple[str, ...] = ()  # the patches that this one leans on
    after: tuple[str, ...] = ()  # on a target that they share, this patch's wrapper goes around theirs
    collective: str | None = None  # the communication that the patch adds, and when
    cause: str = ""  # what goes wrong, and when to delete the patch; by default the file's docstring
    job: str = ""  # filled in from the file's folder
    private_names: Mapping[str, str] = field(default_factory=dict)  # filled in from verified.json
