"""The kinds of damage, their usual causes and the patches that prevent them."""

import contextlib
import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field


class Role(enum.Enum):
    """What the libraries load from a file of this name."""

    MODEL = enum.auto()  # for from_pretrained
    ADAPTER = enum.auto()
    STATE = enum.auto()  # the weights that an FSDP run resumes from
    OPTIMIZER = enum.auto()
    PROGRESS = enum.auto()  # a scheduler, a random state and the like
    OWN = enum.auto()  # a name of the script's own


class Flaw(str, enum.Enum):
    FLAT = "flat or partial tensors"
    ONE_RANK = "some ranks' shards only"
    RANKS_DIFFER = "ranks disagree"
    MISSING_TENSORS = "missing tensors"
    SHAPE = "wrong shapes"
    MISSING_FILE = "missing file"
    TRUNCATED = "truncated or unreadable file"
    CHANGED = "changed bytes"
    ABSURD = "absurd sizes"
    PREFIX = "a wrapper's prefix"
    TIE = "a tie came apart"
    EMPTY_ADAPTER = "empty adapter"
    NO_OPTIMIZER = "missing optimizer state"
    RESTARTED = "restarted optimizer"
    NOT_FINITE = "NaN or infinity"
    UNFINISHED = "unfinished save"
    UNKNOWN = "cannot tell"


CAUSES = {
    Flaw.FLAT: "The model was saved while it was sharded, so the file got one rank's slices.",
    Flaw.ONE_RANK: "Shards were saved without a gather. If each rank wrote a file, name a folder that has them all.",
    Flaw.RANKS_DIFFER: "The files are from different saves, or the ranks trained different weights.",
    Flaw.MISSING_TENSORS: "The save left them out, or the config is another model's.",
    Flaw.SHAPE: "The config is not that of the trained model. Give the right one with --model.",
    Flaw.MISSING_FILE: "A save or a copy stopped early, or the file is on another machine's disk.",
    Flaw.TRUNCATED: "A save or a copy was killed, or the disk was full.",
    Flaw.CHANGED: "The file changed after it was written, on a disk or in a copy. Fetch it again.",
    Flaw.ABSURD: "The file is corrupt, or no library wrote it.",
    Flaw.PREFIX: "The state dict was taken from a compiled or wrapped model.",
    Flaw.TIE: "The two were trained apart. To keep both, give --model a config that has tie_word_embeddings false.",
    Flaw.EMPTY_ADAPTER: "peft picked the adapter out of a sharded or wrapped model, or it was never trained.",
    Flaw.NO_OPTIMIZER: "The save stopped early, or the optimizer that was saved is not the one that trained.",
    Flaw.RESTARTED: "An earlier resume loaded the weights and began the optimizer afresh.",
    Flaw.NOT_FINITE: "Training diverged or overflowed before the save. Go back to an earlier checkpoint.",
    Flaw.UNFINISHED: "The job was killed or failed while it saved.",
}
_PATCHES = {
    Flaw.RANKS_DIFFER: ["replicas-start-apart"],
    Flaw.MISSING_FILE: ["failed-save"],
    Flaw.TRUNCATED: ["failed-save"],
    Flaw.UNFINISHED: ["failed-save"],
    Flaw.NO_OPTIMIZER: ["failed-save", "early-optimizer"],
    Flaw.RESTARTED: ["resume-optimizer"],
    Flaw.TIE: ["split-tie-error", "tied-meta-init"],
}
_OF_THE_SAVER = (Flaw.FLAT, Flaw.ONE_RANK, Flaw.MISSING_TENSORS, Flaw.PREFIX, Flaw.EMPTY_ADAPTER)
_SAVERS = {
    Role.MODEL: ["save-pretrained", "trainer-save-model", "accelerate-state-dict"],
    Role.ADAPTER: ["peft-save-pretrained"],
    Role.STATE: ["checkpoint-weights"],
    Role.OPTIMIZER: ["checkpoint-optimizer"],
}


@dataclass
class Fault(Exception):
    """Something that is wrong with a file, or with Flaw.UNKNOWN something that could not be checked."""

    kind: Flaw
    detail: str
    tensors: Sequence[str] = field(default_factory=list)
    file: str = ""
    role: Role = Role.OWN
    is_mended: bool = False  # whether export gets the model from this very file all the same

    def __str__(self) -> str:
        which = f" ({self.tensors[0]}{', ...' * (len(self.tensors) > 1)})" if self.tensors else ""
        return f"{self.file}: {self.kind.value}: {self.detail}{which}"

    @property
    def patches(self) -> list[str]:
        if self.kind is Flaw.PREFIX and self.role is Role.MODEL:
            return ["trainer-save-model", "whole-state-dict"]
        return _SAVERS.get(self.role, []) if self.kind in _OF_THE_SAVER else _PATCHES.get(self.kind, [])


class Refusal(Exception):
    """The command cannot do what was asked. The message has the cause and the way out."""


@contextlib.contextmanager
def reading(what: str) -> Iterator[None]:
    """Turn an error in reading into a Fault. A damaged file can make a parser raise any type."""
    try:
        yield
    except Fault:
        raise
    except FileNotFoundError:
        raise Fault(Flaw.MISSING_FILE, f"{what} is not there") from None
    except NotImplementedError as error:
        raise Fault(Flaw.UNKNOWN, f"{what} holds {error}, which this command does not read") from None
    except (PermissionError, MemoryError) as error:
        raise Fault(Flaw.UNKNOWN, f"{what} cannot be read here: {type(error).__name__}") from None
    except Exception as error:
        raise Fault(Flaw.TRUNCATED, f"reading {what} gave {type(error).__name__}: {error!s:.120}") from None
