"""Reads tensors one at a time, and notes the faults that only their values show."""

from collections.abc import Iterable, Iterator
from typing import Any

from huggingface_hub.utils import tqdm

from fsdp_compat.tools.inspection.faults import Fault, Flaw, reading
from fsdp_compat.tools.inspection.folders import Save
from fsdp_compat.tools.inspection.report import printable
from fsdp_compat.tools.inspection.stored import StoredTensor, have_same_bits
from fsdp_compat.tools.inspection.weights import SavedWeights


class Reader:
    """Reads the tensors of one save, shows progress, and keeps one fault of each kind in `faults`."""

    def __init__(self, save: Save, faults: list[Fault]) -> None:
        self._save, self._faults = save, faults
        self._found: dict[tuple[Flaw, str], list[str]] = {}

    def weights(self, weights: SavedWeights) -> Iterator[tuple[str, Any]]:
        """Those of `weights.tensors` that can be read, in their order."""
        expected = weights.match.expected
        parameters = expected.shapes.keys() - expected.buffers if expected else set()
        for key, stored in self._shown(weights.tensors):
            if (tensor := self._read(key, stored)) is None:
                continue
            is_parameter = not expected or expected.name_of(key) in parameters
            self._check_finite(key, tensor, may_be_infinite=not is_parameter)  # a mask holds infinity on purpose
            for name, twin in weights.twins.get(key, {}).items():
                copy = self._read(name, twin) if twin.shape == stored.shape else None
                if copy is not None and not have_same_bits(tensor, copy.to(tensor.dtype)):
                    self._add(Flaw.TIE, "the config ties these, and they differ", key, name)
            yield key, tensor

    def others(self, tensors: dict[str, StoredTensor], must_be_finite: bool) -> None:
        for key, stored in self._shown(tensors):
            for part in stored.by_rank or [stored]:
                if (tensor := self._read(key, part)) is not None and must_be_finite:
                    self._check_finite(key, tensor, may_be_infinite=False)

    def _shown(self, tensors: dict[str, StoredTensor]) -> Iterable[tuple[str, StoredTensor]]:
        total = sum(stored.nbytes for stored in tensors.values())
        with tqdm(
            total=total, desc=printable(self._save.name), unit="B", unit_scale=True, delay=1, mininterval=1
        ) as bar:
            for key, stored in tensors.items():
                yield key, stored
                bar.update(stored.nbytes)

    def _read(self, key: str, stored: StoredTensor) -> Any:
        if stored.boxes is None:  # the check of shapes has flagged it
            return None
        try:
            with reading("a tensor"):
                return stored.read()
        except Fault as fault:
            self._add(fault.kind, fault.detail, key)
            return None

    def _check_finite(self, key: str, tensor: Any, may_be_infinite: bool) -> None:
        if not is_finite(tensor) and (not may_be_infinite or tensor.float().isnan().any()):
            self._add(Flaw.NOT_FINITE, "these hold some", key)

    def _add(self, kind: Flaw, detail: str, *keys: str) -> None:
        if (kind, detail) not in self._found:
            self._found[kind, detail] = []
            self._faults.append(Fault(kind, detail, self._found[kind, detail], self._save.name, self._save.role))
        self._found[kind, detail] += keys


def is_finite(tensor: Any) -> bool:
    """A finite sum settles it in one quick pass, and with no second tensor."""
    if not tensor.is_floating_point():
        return True
    tensor = tensor.float() if tensor.itemsize == 1 else tensor
    return bool(tensor.sum().isfinite() or tensor.isfinite().all())
