"""The index of a sharded model: its tensors, under the names and shapes that they have on one process."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.library_types import Module, Tensor
from fsdp_compat.fsdp.distributed_config import config_of, is_loaded_sharded, size_of, splits_into_dtensors
from fsdp_compat.fsdp.owners import units_around
from fsdp_compat.fsdp.param_groups import KEEP_EDITS
from fsdp_compat.fsdp.states import param_groups, state_of
from fsdp_compat.fsdp.tensors import is_dtensor
from fsdp_compat.fsdp.units import Holder, is_fsdp2, plain_name, units
from fsdp_compat.fsdp.weights import flat_parameters
from fsdp_compat.fsdp.weights.flat_parameters import FlatSlot
from fsdp_compat.fsdp.weights.parts import Part, part_of


@dataclass(eq=False)
class Weight:
    """A parameter or a persistent buffer. Tied parameters are one weight with several names."""

    tensor: Any  # what the model, and so an optimizer, holds for it
    dtype: Any
    slot: FlatSlot | None = None
    is_buffer: bool = False
    names: list[str] = field(default_factory=list)
    holders: list[Holder] = field(default_factory=list)
    compiled_name: str = ""  # the first name with torch.compile's prefix left in, as FSDP1 checkpoints have it

    def __post_init__(self) -> None:
        self.shape: tuple[int, ...] = self.slot.shape if self.slot else tuple(self.tensor.shape)

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def trainable(self) -> bool:
        return not self.is_buffer and self.tensor.requires_grad

    def part(self) -> Part:
        return self.slot.weight() if self.slot else part_of(self.tensor)

    def gradient(self) -> Part | None:
        """It is None too while FSDP1 holds it unreduced."""
        gradient = self.tensor.grad
        if gradient is None or gradient.shape != self.tensor.shape:
            return None
        return self.state(gradient)

    def state(self, tensor: Tensor) -> Part:
        """Find this weight's elements in a tensor that is shaped and sharded like `self.tensor`."""
        return self.slot.state(tensor) if self.slot else part_of(tensor)

    def cut(self, whole: Any) -> Any:
        """Make a tensor that is sharded like `self.tensor`, with this rank's elements of the whole one."""
        shard = torch.zeros_like(self.tensor, dtype=whole.dtype)
        part = self.state(shard)
        part.fill(part.box.cut(whole))
        return shard


class Layout:
    """Lists the weights of a model, wrapped or unwrapped, in the same order on every rank. It needs no collective."""

    def __init__(self, model: Module) -> None:
        self.model = model
        self.fsdp1_units = flat_parameters.fsdp1_units(model)
        self._fsdp2_units = list(filter(is_fsdp2, (*units_around(model), *units(model))))
        self.weights = self._list_weights()
        self.group, self.device = self._find_ranks()
        if self.device.type != "cpu":  # FSDP's side streams may still be using the shards
            getattr(torch, self.device.type).synchronize(self.device)

    @property
    def is_leader(self) -> bool:
        return not dist.is_initialized() or dist.get_rank(self.group) == 0

    @property
    def is_sharded(self) -> bool:
        return any(weight.slot or is_dtensor(weight.tensor) for weight in self.weights)

    @property
    def is_summoned(self) -> bool:
        """Has the caller gathered every unit, with FSDP1's `summon_full_params`?"""
        slots = [weight.slot for weight in self.weights if weight.slot]
        return bool(slots) and all(flat_parameters.is_summoned(slot.unit) for slot in slots)

    @property
    def needs_gather(self) -> bool:
        """It is false if this rank holds every weight whole, so that it may save them alone."""
        return any(is_split(weight) for weight in self.weights)

    @property
    def is_extended(self) -> bool:
        """Is there tensor parallelism too, or sharding by transformers itself? Their owners know how to save those."""
        return config_of(self.model) is not None or self.splits_layers

    @property
    def splits_layers(self) -> bool:
        """Does a rank compute with a part of a layer even when FSDP has gathered it?"""
        if (getattr(self.model, "_tp_size", None) or 1) > 1 or size_of(config_of(self.model), "ep") > 1:
            return True
        return any(getattr(unit, "_fsdp_extension", None) for unit in self.fsdp1_units)

    @property
    def has_whole_shapes(self) -> bool:
        """Other kinds of tensor parallelism may hold a part of a weight in what looks like a whole tensor."""
        return not self.is_extended or is_loaded_sharded(self.model) or splits_into_dtensors(self.model)

    def reshard_fsdp2(self) -> None:
        """`state_dict` and `load_state_dict` do so, and a script may count on `parameters()` giving shards then."""
        for unit in self._fsdp2_units:
            unit.reshard()

    def prepare_to_load(self) -> None:
        self.reshard_fsdp2()
        for unit in self.fsdp1_units:
            if unit._handle is not None and not flat_parameters.is_summoned(unit):
                flat_parameters.keep_only_shard(unit)

    def _list_weights(self) -> list[Weight]:
        flattened: dict[int, dict[str, Weight]] = {}
        buffer_dtypes: dict[int, Any] = {}
        by_tensor: dict[int, Weight] = {}
        for unit in self.fsdp1_units:
            buffer_dtypes.update(_dtypes_before_mixed_precision(unit))
            for slot in flat_parameters.slots(unit):
                shard = getattr(slot.flat, "_local_shard", slot.flat)
                weight = Weight(slot.parameter, shard.dtype, slot)
                if slot.parameter is not slot.flat:  # a module outside the unit may hold it too
                    by_tensor[id(slot.parameter)] = weight
                for module, attribute in slot.holders:
                    flattened.setdefault(id(module), {})[attribute] = weight
        flats = {id(unit._handle.flat_param) for unit in self.fsdp1_units if unit._handle is not None}

        shards = _shards_behind_copies(self._fsdp2_units)
        found: dict[Weight, None] = {}
        for path, module in self.model.named_modules(remove_duplicate=False):
            own = flattened.get(id(module), {})
            held = {name: own[name] for name, _ in module._parameters.items() if name in own} | own
            for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is None or name in own or id(tensor) in flats or name in module._non_persistent_buffers_set:
                    continue
                is_shard = getattr(tensor, "_fsdp_flattened", False) and (name == "_flat_param" or tensor.dim() == 1)
                if is_shard and id(tensor) not in by_tensor:
                    raise FsdpCompatError(
                        f"{plain_name(f'{path}.{name}').lstrip('.')} is a shard whose FSDP wrapper cannot be found. "
                        "Keep a reference to the wrapped model, and save that."
                    )
                tensor = shards.get(id(tensor), tensor)
                dtype = buffer_dtypes.get(id(tensor), tensor.dtype)
                held[name] = by_tensor.setdefault(id(tensor), Weight(tensor, dtype, is_buffer=name in module._buffers))
            for name, weight in held.items():
                full_name = f"{path}.{name}".lstrip(".")
                weight.names.append(plain_name(full_name))
                weight.holders.append((module, name))
                weight.compiled_name = weight.compiled_name or plain_name(full_name, keep_compiled=True)
                found[weight] = None
        return list(found)

    def _find_ranks(self) -> tuple[Any, Any]:
        """Find the group that holds the model, or None for all ranks, and the device on which it communicates."""
        size, group, device = 0, None, torch.device("cpu")
        for weight in self.weights:
            if weight.slot:
                unit = weight.slot.unit
                replicas = getattr(unit, "_inter_node_pg", None)
                count = unit.world_size * (dist.get_world_size(replicas) if replicas else 1)
                if count > size:
                    size, group, device = count, unit.process_group, unit.compute_device
            elif is_dtensor(weight.tensor) and (mesh := weight.tensor.device_mesh).size() > size:
                size, group, device = mesh.size(), mesh.get_group(mesh.ndim - 1), torch.device(mesh.device_type)
        return (group if size and size < dist.get_world_size() else None), device


def is_split(weight: Weight) -> bool:
    if weight.slot:
        return weight.slot.unit._handle.uses_sharded_strategy and not flat_parameters.is_summoned(weight.slot.unit)
    return is_dtensor(weight.tensor)


@contextlib.contextmanager
def outside_autograd() -> Iterator[None]:
    """Tensors made inside stay usable even if the caller is in inference mode."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def _shards_behind_copies(fsdp2_units: list[Any]) -> dict[int, Any]:
    """A forward without a backward leaves FSDP2's gathered copies, perhaps in lower precision, in the shards' place.

    Resharding here would put one rank out of step with the others, if it is the only one that saves.
    """
    groups = [group for unit in fsdp2_units for group in param_groups(state_of(unit))]
    for group in groups:
        if keep_edits := vars(group).get(KEEP_EDITS):
            keep_edits()
    params = (param for group in groups for param in group.fsdp_params)
    return {
        id(getattr(param._module_info.module, param._module_info.param_name)): param.sharded_param
        for param in params
        if param.sharded_state.name != "SHARDED"
    }


def _dtypes_before_mixed_precision(unit: Any) -> dict[int, Any]:
    """FSDP1 casts buffers in place, and its root remembers what they were."""
    dtypes = getattr(unit, "_buffer_name_to_orig_dtype", None)
    if not dtypes or not unit._is_root:
        return {}
    named = ((plain_name(name, keep_compiled=True), buffer) for name, buffer in unit.module.named_buffers())
    return {id(buffer): dtypes[name] for name, buffer in named if name in dtypes}
