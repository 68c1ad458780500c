"""A whole copy of an FSDP1 unit's weights: views of one gathered flat parameter."""

import contextlib
from typing import Any

import torch
from torch.distributed.fsdp import _runtime_utils

from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.overriding import overriding
from fsdp_compat.fsdp.containers import CastHooks
from fsdp_compat.fsdp.gathered.base import Piece, Size, UnitCopy, Weights
from fsdp_compat.fsdp.units import bare, is_fsdp1


class Fsdp1Copy(UnitCopy):
    def __init__(self, unit: Any, mixed_precision: bool, is_left_gathered: bool, is_edited: bool) -> None:
        """With `is_left_gathered`, an evaluation has left the unit whole and its shards have not changed since."""
        super().__init__(unit)
        self.handle = handle = unit._handle
        self._is_cast, self._is_edited = mixed_precision, is_edited
        self.device = unit.compute_device
        mixed = mixed_precision and (unit.training or not unit._use_full_prec_in_eval)
        self.dtype = unit.mixed_precision.param_dtype if mixed else None
        self.input_dtype = self.dtype if unit.mixed_precision.cast_root_forward_inputs else None
        # A linear layer takes only its weight's dtype. peft goes by the shard's, and `generate` has no autocast.
        casts = unit.mixed_precision.cast_forward_inputs or type(bare(unit)) is torch.nn.Linear
        self.own_input_dtype = self.dtype if handle and casts else None
        self.shard_groups, self.replica_groups, self.stays, self.trains = [], [], True, False
        self.has_own_parts = bool(unit._ignored_params)
        if handle is None:
            return

        flat = handle.flat_param
        self.dtype = self.dtype if handle._low_prec_param_dtype_specified else None  # quantized weights are not cast
        self.trains = any(parameter.requires_grad for parameter in flat._params or [flat])
        self.entangled = any(extension is not None for extension in flat._param_extensions)
        in_use = handle._training_state.name in ("SUMMON_FULL_PARAMS", "FORWARD")
        self.whole = in_use and flat.size() == flat._unpadded_unsharded_size
        if unit.training_state.name == "SUMMON_FULL_PARAMS" and not self.whole:
            raise FsdpCompatError(
                "Inside summon_full_params(rank0_only=True) only rank 0 has the weights. "
                "Run the model on rank 0 alone, or drop rank0_only."
            )
        self._reuses = is_left_gathered and flat._full_param_padded.dtype == (self.dtype or flat._local_shard.dtype)
        if self._reuses:
            return
        if handle.uses_sharded_strategy and not self.whole:
            self.shard_groups = [handle.process_group]
            self.replica_groups = [group for group in [getattr(unit, "_inter_node_pg", None)] if group]
            self.stays = handle._sharding_strategy not in _runtime_utils.RESHARD_AFTER_FORWARD_HANDLE_STRATEGIES
        else:
            self.stays = flat.device == self.device and self.dtype in (None, flat.dtype)  # it costs no memory
            self.keeps_edits = self.stays

    def start(self) -> None:
        unit, handle = self.state, self.handle
        if unit._is_root is None:
            _initialize(unit)
        if handle and handle._use_orig_params and not self.whole and not handle._skipped_use_sharded_views:
            # As a forward pass would, take in parameters that the user has given new data.
            handle._reset_flat_param_grad_info_if_needed()
            handle._writeback_orig_params()

    def step_in(self, stack: contextlib.ExitStack) -> None:
        unit, (module,) = self.state, self.modules
        changes = {"_handle": None, "training_state": unit.training_state}
        if not self._is_cast and unit.training_state.name != "SUMMON_FULL_PARAMS":
            changes["mixed_precision"] = type(unit.mixed_precision)()
        self._bypassed = not unit._is_root and "forward" not in vars(unit)
        if self._bypassed:
            changes["forward"] = module.__call__  # with no handle, a child's own forward only takes time
        stack.enter_context(overriding(unit, changes))
        if "_flat_param" in module._parameters:  # or `model.dtype` and `model.device` would describe the shard
            others = {name: value for name, value in module._parameters.items() if name != "_flat_param"}
            stack.enter_context(overriding(module, {"_parameters": others}))
        if self.own_input_dtype:

            def cast(args: Any, kwargs: Any) -> Any:
                return _runtime_utils._cast_forward_inputs(self.own_input_dtype, *args, **kwargs)

            casting = CastHooks(cast)
            stack.enter_context(module.register_forward_pre_hook(casting.before, prepend=True, with_kwargs=True))
            stack.enter_context(module.register_forward_hook(casting.after))

    def mute(self, stack: contextlib.ExitStack) -> bool:
        return self._bypassed

    def pieces(self) -> list[Piece]:
        if not self.shard_groups:
            return []
        flat = self.handle.flat_param
        shard = getattr(flat, "_local_shard", flat.data)  # absent until the start
        return [Piece(shard, self.dtype or shard.dtype, self.device, self.handle.process_group)]

    def bytes_needed(self) -> Size:
        if self.shard_groups or self.stays:
            return super().bytes_needed()
        flat = self.handle.flat_param  # whole already, but in another dtype or on another device
        return Size(flat.numel() * (self.dtype or flat.dtype).itemsize, 0)

    def _weights(self, stack: contextlib.ExitStack) -> Weights:
        if self.handle is None:
            return
        flat = self.handle.flat_param
        places = {(module, name): [(module, name)] for name, module, _ in flat._param_infos}
        for name, module, _, first_name, first_module, _ in flat._shared_param_infos:
            places[first_module, first_name].append((module, name))
        if self.whole:  # with any edit that the user has made there
            tensors = [getattr(module, name) for module, name in places]
        else:
            at_hand = flat._full_param_padded if self._reuses else flat._local_shard
            source = self._filled_buffers()[0] if self.shard_groups else at_hand
            tensors = self.handle._get_unflat_views(source[: flat._unpadded_unsharded_size.numel()])
        for at, (holders, tensor) in enumerate(zip(places.values(), tensors, strict=True)):
            trains = (flat._params[at] if flat._params else flat).requires_grad
            spares_shard = self._is_edited and not self.whole and not self.shard_groups
            yield holders, tensor.to(self.device, self.dtype, copy=spares_shard).detach().requires_grad_(trains)


def _initialize(root: Any) -> None:
    """torch's lazy init briefly allocates each whole unit and cannot be run again, so try the largest one first."""
    handles = [unit._handle for unit in root.modules() if is_fsdp1(unit) and unit._handle]
    sizes = [handle.flat_param.nbytes * handle.world_size for handle in handles if handle.uses_sharded_strategy]
    torch.empty(max(sizes, default=0), dtype=torch.uint8, device=root.compute_device)
    _runtime_utils._lazy_init(root, root)
    for handle in handles:
        if handle._offload_params:  # the init has moved the shard to pinned memory
            handle._use_sharded_flat_param()
