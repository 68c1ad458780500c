"""Builds the model that one process would have, so that the libraries' own saving code can run on it unchanged."""

import copy
from collections.abc import Mapping
from typing import Any

import torch

from fsdp_compat.engine.library_types import Module
from fsdp_compat.fsdp.quantized import as_weight, has_scales, is_packed
from fsdp_compat.fsdp.tensors import is_shard
from fsdp_compat.fsdp.units import bare, is_fsdp2
from fsdp_compat.fsdp.user_hooks import home_of
from fsdp_compat.fsdp.weights.index import Layout, Weight

_WRAPPED = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod")
# These lead back to the sharded model, or mark it as one.
_DROPPED = ("forward", "_original_forward", "_compiled_call_impl", "_orig_mod", "_is_fsdp_managed_module")


class UnshardedCopy:
    """A copy of the module tree with no wrapper and no FSDP class. Weights without a value are on the meta device."""

    def __init__(self, layout: Layout, values: Mapping[Weight, Any] | None = None, borrows: bool = True) -> None:
        self._borrows = borrows  # it goes on sharing the modules' other attributes
        self._copies: dict[int, Any] = {}
        self._weights: dict[int, Weight] = {}
        self._originals: list[Any] = []
        self.model = self._copy(layout.model)
        self._follow_back_references(bare(layout.model))
        if layout.is_extended and layout.has_whole_shapes:
            self._forget_mesh()
        for weight in layout.weights:
            if id(weight.holders[0][0]) not in self._copies:  # a TorchScript module's
                self._weights[id(weight.tensor)] = weight
                continue
            value = (values or {}).get(weight)
            if value is None:
                value = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
            if is_packed(*weight.holders[0]) and has_scales(weight.holders[0][0]):
                value = as_weight(weight.holders[0][0], value)
            elif not weight.is_buffer:
                value = torch.nn.Parameter(value, weight.trainable and value.is_floating_point())
                for scales in {"quant_state", "SCB"} & vars(weight.tensor).keys():  # of a weight that FSDP ignores
                    setattr(value, scales, getattr(weight.tensor, scales))
            self._weights[id(value)] = weight
            for module, attribute in weight.holders:
                holder = self._copies[id(module)]
                vars(holder).pop(attribute, None)  # FSDP1 leaves views here
                (holder._buffers if weight.is_buffer else holder._parameters)[attribute] = value

    def pairs(self) -> list[tuple[Any, Any]]:
        """Pair each module of the model with its copy, wrappers aside."""
        return [(module, self._copies[id(module)]) for module in self._originals]

    def weight_of(self, value: Any) -> Weight | None:
        """Return the weight that a tensor of the unsharded copy stands for."""
        return self._weights.get(id(value))

    def _forget_mesh(self) -> None:
        """transformers would gather the copy again, and wait for ranks that have none."""
        for module in self.model.modules():
            if "distributed_config" in getattr(vars(module).get("config"), "__dict__", ()):
                module.config = copy.copy(module.config)
                del module.config.distributed_config
            for name in ("_device_mesh", "_tp_size", "_is_distributed_loading_by_transformers"):
                vars(module).pop(name, None)

    def _follow_back_references(self, model: Module) -> None:
        """A helper that points back at the model, as a model card does, would call the sharded one from one rank."""
        for name, helper in vars(model).items():
            if hasattr(type(helper), "__del__") or hasattr(type(helper), "__getattr__"):
                continue  # a copy would release what the helper holds, or recurse while it is still empty
            fields = {} if callable(helper) or name.startswith("_fsdp_compat") else getattr(helper, "__dict__", {})
            if back := [
                key for key, value in fields.items() if isinstance(value, torch.nn.Module) and bare(value) is model
            ]:
                vars(self.model)[name] = own = copy.copy(helper)
                vars(own).update(dict.fromkeys(back, self.model))

    def _copy(self, module: Module) -> Any:
        if isinstance(module, torch.jit.ScriptModule) and self._may_share(module):  # its tables cannot be copied
            return module
        if id(module) not in self._copies:
            inner = next((module._modules[name] for name in _WRAPPED if name in module._modules), None)
            self._copies[id(module)] = self._copy_plain(module) if inner is None else self._copy(inner)
        return self._copies[id(module)]

    def _may_share(self, module: Module) -> bool:
        return not any(map(is_shard, module.parameters())) if self._borrows else not module.state_dict()

    def _copy_plain(self, module: Module) -> Any:
        self._originals.append(module)
        kind = type(module)
        if is_fsdp2(module):
            kind = next(base for base in kind.__mro__ if not any(b.__name__ == "FSDPModule" for b in base.__mro__))
        if self._borrows and hasattr(kind, "__del__"):  # it would remove the real model's hooks, or close its files
            kind = type(kind.__name__, (kind,), {"__module__": kind.__module__, "__del__": lambda _: None})
        unsharded = object.__new__(kind)
        state = vars(unsharded)
        state.update({key: value for key, value in vars(module).items() if key not in _DROPPED})
        for table in ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks"):
            state[table] = copy.copy(state[table])
        # FSDP2's would reshard the real model, on this rank alone.
        hooks = module._state_dict_pre_hooks.items()
        unsharded._state_dict_pre_hooks = {
            key: hook for key, hook in hooks if not home_of(hook).startswith("torch.dist")
        }
        if is_fsdp2(module):
            unsharded._forward_hooks.clear()
            unsharded._forward_pre_hooks.clear()
        unsharded._parameters.pop("_flat_param", None)
        unsharded._modules.update(
            {name: self._copy(child) for name, child in module._modules.items() if child is not None}
        )
        return unsharded
