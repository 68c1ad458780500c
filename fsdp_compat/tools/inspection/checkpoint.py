"""Lists one checkpoint: its copies of the weights, its optimizers and its other files."""

import collections
import dataclasses
import os
from pathlib import Path

from fsdp_compat.features.checkpoints.folders import unfinished_mark
from fsdp_compat.tools.inspection import folders
from fsdp_compat.tools.inspection.configs import ADAPTER_CONFIG, CONFIG, Configs
from fsdp_compat.tools.inspection.faults import Fault, Flaw, Refusal, Role
from fsdp_compat.tools.inspection.folders import Save
from fsdp_compat.tools.inspection.formats import Contents, Key
from fsdp_compat.tools.inspection.optimizers import Optimizer
from fsdp_compat.tools.inspection.stored import StoredTensor
from fsdp_compat.tools.inspection.weights import SavedWeights

_OF_WEIGHTS = (Role.MODEL, Role.ADAPTER, Role.STATE)
_USUAL_KEYS = ("model", "state_dict", "model_state_dict", "module")


class Checkpoint:
    """A folder, or one save in it. Only descriptions of tensors are read here."""

    def __init__(self, path: Path, given: Path | None) -> None:
        self.path = path = Path(os.path.abspath(path))  # "." has no name and no parent
        self.is_folder = path.is_dir() and not folders.is_distributed(path)
        has_config = any((path / name).is_file() for name in (CONFIG, ADAPTER_CONFIG))
        self.configs = Configs(path if self.is_folder or has_config else path.parent, given)
        self.saves = folders.saves_in(path) if self.is_folder else [folders.save_at(path)]
        self.faults: list[Fault] = []  # but for those of `weights`
        self.optimizers: list[Optimizer] = []
        self.rest: dict[Save, Contents] = {}  # what is neither an optimizer nor weights
        self._mark = unfinished_mark(self.configs.beside)
        if self._mark:
            self.faults.append(Fault(Flaw.UNFINISHED, "the folder may mix two checkpoints", file=self._mark))
        for save in self.saves:
            self._list(save)
        self._trained = next((optimizer.trained for optimizer in self.optimizers or self._beside()), {})
        self._has_named_weights = any(save.role in _OF_WEIGHTS for save in self.saves)
        self.weights = [found for save in self.rest if (found := self._weights_in(save))]

    def faults_of(self, save: Save) -> list[Fault]:
        """The mark of an unfinished save counts for every file."""
        return [fault for fault in self.all_faults() if fault.file and fault.file in (self._mark, save.name)]

    def all_faults(self) -> list[Fault]:
        faults = self.faults + [fault for weights in self.weights for fault in weights.faults]
        return [fault for at, fault in enumerate(faults) if fault not in faults[:at]]  # two copies share a config

    def first(self, *roles: Role) -> Save | None:
        return next((save for role in roles for save in self.saves if save.role is role), None)

    def add(self, save: Save, fault: Fault) -> None:
        self.faults.append(dataclasses.replace(fault, file=save.name, role=save.role))

    def source(self) -> SavedWeights:
        """The best copy of the model for an export to start from. Raises a Refusal if none is whole."""
        if self._has_named_weights:
            saves = [save for save in self.saves if save.role is Role.STATE]
            published = list(filter(None, (self.first(Role.MODEL), self.first(Role.ADAPTER))))
            is_ambiguous, saves = len(saves) > 1 or len(published) > 1, saves + published
        else:
            saves = [weights.save for weights in self.weights]
            is_ambiguous = len(saves) > 1
        if is_ambiguous:
            raise Refusal(f"there are several models here; name one of {', '.join(save.name for save in saves)}")
        copies = [weights for save in saves for weights in self.weights if weights.save == save]
        if whole := next((weights for weights in copies if not self.obstacles(weights)), None):
            return whole
        reasons = [self.obstacles(weights)[0] for weights in copies] or list(map(str, self.faults))
        raise Refusal(reasons[0] if reasons else "there are no weights here")

    def obstacles(self, weights: SavedWeights) -> list[str]:
        """What keeps an export from storing this copy."""
        # Another copy may hold just one of two tensors that came apart, and look whole.
        ties = [fault for fault in self.all_faults() if fault.kind is Flaw.TIE and fault.role is Role.STATE]
        faults = sorted(self.faults_of(weights.save) + ties, key=lambda fault: fault.kind is Flaw.UNKNOWN)
        found = [str(fault) for fault in faults if not fault.is_mended]
        if weights.left_out:
            found.append(f"{weights.save.name} lacks {weights.left_out[0]}, which was trained")
        return found

    def _list(self, save: Save) -> None:
        try:
            self.rest[save] = save.contents()
        except Fault as fault:
            self.add(save, fault)
            return
        self.optimizers += Optimizer.take_from(save, self.rest[save])
        if save.lacks_index:
            self.add(save, Fault(Flaw.MISSING_FILE, "the index is not there, but its files are", is_mended=True))

    def _beside(self) -> list[Optimizer]:
        """If only the weights of a checkpoint were named, its optimizer still tells which of them were trained."""
        if self.is_folder or self.saves[0].role not in _OF_WEIGHTS:
            return []
        saves = [save for save in folders.saves_in(self.path.parent) if save.role is Role.OPTIMIZER]
        return Checkpoint(saves[0].files[0], None).optimizers if saves else []

    def _weights_in(self, save: Save) -> SavedWeights | None:
        if save.role in (Role.OPTIMIZER, Role.PROGRESS):
            return None
        rest = self.rest[save]
        dicts: dict[Key, dict[str, StoredTensor]] = collections.defaultdict(dict)
        for key, value in rest.items():
            if isinstance(value, StoredTensor) and key:
                dicts[key[:-1]][key[-1]] = value
        places = [
            at for at, state in dicts.items() if any(s.shape and s.dtype.is_floating_point for s in state.values())
        ]
        if not places and save.role is Role.OWN:
            return None
        place = min(places, key=lambda at: (bool(at) and at[-1] not in _USUAL_KEYS, -len(dicts[at])), default=())
        for name in dicts[place]:
            rest.pop((*place, name))
        # Beside the libraries' own files, one with another name holds a second model or something else.
        is_main = save.role is not Role.OWN or not self._has_named_weights
        weights = SavedWeights(save, dicts[place], self.configs if is_main else None, self._trained if is_main else {})
        if not dicts[place] and not weights.is_adapter:
            is_adapter = self.configs.file(ADAPTER_CONFIG)
            weights.faults.clear()
            weights.add(Flaw.EMPTY_ADAPTER if is_adapter else Flaw.MISSING_TENSORS, "it holds no tensors")
        if len(places) > 1:
            weights.notes.append(f"{save.name} has several dicts of tensors, and {list(place)} counts as the model")
        return weights
