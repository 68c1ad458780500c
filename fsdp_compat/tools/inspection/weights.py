"""Compares the names and shapes of a state dict with its model's, and picks the tensors that an export would store."""

import dataclasses
import math
from collections.abc import Iterable

from fsdp_compat.fsdp.units import FLAT_PARAMETER, plain_name
from fsdp_compat.tools.inspection.configs import ADAPTER_CONFIG, CONFIG, Configs
from fsdp_compat.tools.inspection.expected import PEFT_PREFIX, Expected, adapter_names
from fsdp_compat.tools.inspection.faults import Fault, Flaw, Role
from fsdp_compat.tools.inspection.folders import Save
from fsdp_compat.tools.inspection.matching import NameMatch, match
from fsdp_compat.tools.inspection.optimizers import Trained
from fsdp_compat.tools.inspection.stored import StoredTensor


class SavedWeights:
    """One copy of a model in a checkpoint."""

    def __init__(self, save: Save, state: dict[str, StoredTensor], configs: Configs | None, trained: Trained) -> None:
        self.save, self.state = save, state
        self.faults: list[Fault] = []
        self.notes: list[str] = []
        self.left_out: list[str] = []  # trained tensors that this copy lacks
        self.tensors = {plain_name(key): stored for key, stored in state.items()}
        self.twins: dict[str, dict[str, StoredTensor]] = {}  # for a tied tensor, its copies under other names
        self.unused: dict[str, StoredTensor] = {}  # what else the state dict holds
        self.is_adapter = save.role is Role.ADAPTER or any(map(_is_of_peft, self.tensors))
        self._flat = {key: self.tensors.pop(key) for key in list(self.tensors) if key.endswith(FLAT_PARAMETER)}
        try:
            self.match = match(list(self.tensors), self.is_adapter, configs)
        except Fault as fault:
            self.match = NameMatch(why_not="the config is damaged; give --model a whole one")
            self.faults.append(dataclasses.replace(fault, file=ADAPTER_CONFIG if self.is_adapter else CONFIG))
        self._strip_prefix()
        if self.match.expected:
            self._check_against(self.match.expected, {name.removeprefix(self.match.prefix) for name in trained})
        else:
            self._check_alone(trained, needs_shapes=configs is not None)
        self._check_whole()
        self.unused |= self._flat | {key: stored for key, stored in self.tensors.items() if stored.by_rank}

    def add(self, kind: Flaw, detail: str, tensors: Iterable[str] = (), is_mended: bool = False) -> None:
        self.faults.append(Fault(kind, detail, list(tensors), self.save.name, self.save.role, is_mended))

    def _flag(self, kind: Flaw, detail: str, tensors: list[str], is_mended: bool = False) -> None:
        if tensors:
            self.add(kind, detail, tensors, is_mended)

    def _strip_prefix(self) -> None:
        self.tensors = {key.removeprefix(self.match.prefix): stored for key, stored in self.tensors.items()}
        role, prefix = self.save.role, self.match.prefix
        # A run resumes from the names that it saved, and a script may keep its model inside a module of its own.
        if role in (Role.MODEL, Role.ADAPTER) or (role is Role.OWN and not self.save.is_sharded):
            whole_prefix = (prefix and role is not Role.OWN) or (role is Role.MODEL and self.is_adapter)
            wrapped = [key for key in self.state if whole_prefix or key != plain_name(key).removeprefix("module.")]
            self._flag(Flaw.PREFIX, "a plain model has no such names, and would load none of them", wrapped, True)

    def _check_whole(self) -> None:
        if self.is_adapter and not any(stored.numel for stored in self.tensors.values()) and not self._flat:
            self.faults = [fault for fault in self.faults if fault.kind is Flaw.PREFIX]
            self.add(Flaw.EMPTY_ADAPTER, "it holds no numbers", self.tensors)
        copies = {key: stored for twins in self.twins.values() for key, stored in twins.items()}
        shares = [key for key, stored in (self.tensors | copies | self._flat).items() if stored.boxes is None]
        self._flag(Flaw.ONE_RANK, "the pieces that are here do not make up these tensors", shares)

    def _check_flat_parameters(self) -> None:
        """For flat parameters that stand in place of the model's own."""
        if all(stored.is_declared or stored.by_rank for stored in self._flat.values()):
            self.add(Flaw.UNKNOWN, "only a job with the same wrap knows what FSDP1's flat parameters hold", self._flat)
        else:
            self.add(Flaw.FLAT, "these are one rank's slices of FSDP1's flat parameters", self._flat)

    def _check_alone(self, trained: Trained, needs_shapes: bool) -> None:
        """Without a model, the optimizer's state may still tell the names and shapes."""
        single = {key: stored for key, stored in self.tensors.items() if not stored.by_rank}
        vectors = {key: stored for key, stored in single.items() if len(stored.shape) == 1}
        flat = [
            key
            for key, stored in vectors.items()
            if stored.numel < math.prod(trained.get(key) or ()) or key.endswith(("lora_A.weight", "lora_B.weight"))
        ]
        self._flag(Flaw.FLAT, "these are empty, or flat slices", flat)
        if self._flat:
            self._check_flat_parameters()
        lacking = sorted(trained.keys() - self.tensors.keys())
        if self.is_adapter:  # peft's files rename an adapter's own tensors
            adapters = {"default", *adapter_names(lacking)}
            lacking = [name for name in lacking if adapters.isdisjoint(name.split("."))]
        if len(lacking) < len(trained) and not self._flat and self.save.role in (Role.STATE, Role.ADAPTER):
            self._check_trained(lacking)
        unchecked = f"no model was compared with the tensors, since {self.match.why_not}"
        if needs_shapes and len(single) == len(self.tensors) and self._shows_whole_shapes(trained):
            self.notes.append(unchecked)
        elif needs_shapes and not self.faults:
            self.add(Flaw.UNKNOWN, unchecked)

    def _shows_whole_shapes(self, trained: Trained) -> bool:
        """The pieces of a sharded save do, and so does an optimizer whose state has the same shapes."""
        if any(stored.pieces[1:] for stored in self.tensors.values()):
            # A distributed checkpoint takes one rank's flat slice for a whole tensor, of one piece.
            lone = [key for key, one in self.tensors.items() if len(one.shape) == len(one.pieces) == 1 < one.numel]
            return not any(key in trained or not trained for key in lone)
        shapes = {stored.shape for stored in self.tensors.values()}
        return any(trained.values()) and shapes.issuperset(filter(None, trained.values()))

    def _check_trained(self, lacking: list[str]) -> None:
        self.left_out = lacking
        if self.save.role is not Role.ADAPTER:  # peft leaves them out of its own file on one process, too
            self._flag(Flaw.MISSING_TENSORS, "the optimizer trained these, and they were not saved", lacking)

    def _check_against(self, expected: Expected, trained: set[str]) -> None:
        trained = set(map(expected.name_of, trained))
        if self.is_adapter:
            self._pick_adapter(expected, trained)
        keys = {expected.name_of(key): key for key in self.tensors}
        self._fit(expected, {name: key for name, key in keys.items() if name in expected.shapes})
        there = set(keys).union(*(tie for tie in expected.ties if not keys.keys().isdisjoint(tie)))
        missing = [name for name in expected.shapes if name in expected.required and name not in there]
        unknown = expected.unknown(list(self.tensors))
        if missing and self._flat:
            self._check_flat_parameters()
        elif missing:
            self.add(Flaw.MISSING_TENSORS, f"{expected.architecture} needs these", missing)
        else:
            self._check_trained(sorted(trained.intersection(expected.shapes) - there))
        if unknown and self.match.is_own:
            self.notes.append(
                f"{expected.architecture} does not use {len(unknown)} of the tensors, such as {unknown[0]}"
            )
        elif unknown:
            self.add(Flaw.UNKNOWN, f"{self.match.config} has no place for these; is it the trained model's?", unknown)
        for tie in expected.ties:
            if copies := {keys[name]: self.tensors.pop(keys[name]) for name in tie if name in keys}:
                kept = keys.get(tie[0], tie[0])
                self.tensors[kept] = copies.pop(next(iter(copies)))
                self.twins[kept] = copies
                if tie[0] not in keys and self.save.role is Role.MODEL:
                    self.notes.append(f"transformers 4.57 leaves {kept} unloaded, as only its twin is here; export it")

    def _pick_adapter(self, expected: Expected, trained: set[str]) -> None:
        """Take peft's keys. From a whole peft model, drop the base weights that the optimizer shows to be frozen."""
        self.tensors = {expected.name_of(key): stored for key, stored in self.tensors.items()}
        base = expected.shapes.keys() - expected.required
        if trained and len(base & self.tensors.keys()) > len(base) / 2:
            shapes = {name: self.tensors[name].shape for name in base & self.tensors.keys()}
            resized = {
                name for name, got in shapes.items() if got != expected.shapes[name] and expected.fits(name, got)
            }
            wanted = expected.required | expected.buffers | trained | resized
            self.unused = {name: self.tensors.pop(name) for name in list(self.tensors) if name not in wanted}

    def _fit(self, expected: Expected, keys: dict[str, str]) -> None:
        """Give each tensor its model's shape if all its numbers are there, and flag it if not."""
        reshaped, flat, short, other = (list[str]() for _ in range(4))
        for name, key in keys.items():
            stored, shape = self.tensors[key], expected.shapes[name]
            if stored.by_rank and name not in expected.buffers:  # each rank may have its own running statistics
                stored = self.tensors[key] = stored.joined(shape)
            if expected.fits(name, stored.shape):
                continue
            text = f"{key} is {list(stored.shape)}, not {list(shape)}"
            if len(stored.shape) == 1 and stored.numel == math.prod(shape):
                self.tensors[key] = stored.reshaped(shape)
                reshaped.append(text)
            elif len(stored.shape) == 1 and (len(shape) != 1 or not stored.numel):
                flat.append(text)
            else:
                is_short = stored.shape[1:] == shape[1:] and stored.shape < shape and not stored.is_declared
                (short if is_short else other).append(text)
        # FSDP2 cuts the rows of every tensor. A few short ones alone come from another vocabulary or head.
        if flat or (len(short) > len(keys) / 2 and not other):
            kind = Flaw.ONE_RANK if "*" in self.save.name else Flaw.FLAT
            self.add(kind, "these lack some of their numbers", flat + short + other + reshaped)
            return
        if short or other:
            detail = f"these do not fit {self.match.config}"
            self.add(Flaw.SHAPE if self.match.is_own else Flaw.UNKNOWN, detail, short + other)
        self._flag(Flaw.FLAT, "these are whole, but flat", reshaped, is_mended=True)


def _is_of_peft(key: str) -> bool:
    return key.startswith((PEFT_PREFIX, "prompt_encoder.", "prompt_embeddings")) or ".lora_A." in key
