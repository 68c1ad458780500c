"""Stands in for FSDP with whole copies of the model, whose gradients are averaged as one process's would be.

It is not DDP, which has faults and demands of its own.
"""

import contextlib
import functools
import inspect
import sys
import weakref
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.utils import DistributedType
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from transformers import modeling_utils

from fsdp_compat import rig
from fsdp_compat.engine.overriding import intercept
from fsdp_compat.engine.record import Original
from fsdp_compat.fsdp.targets import FSDP2
from fsdp_compat.fsdp.tensors import is_dtensor
from fsdp_compat.ranks.agreement import from_every_rank
from fsdp_compat.rig.callers import is_called_by_script
from fsdp_compat.tools.verify.rank import disguise, split_layers
from fsdp_compat.tools.verify.records import Writer


class FsdpAsReplicas:
    def __init__(self, wrapped: list[Any], writer: Writer) -> None:
        self._wrapped, self._writer = wrapped, writer
        self._syncs, self._is_averaged, self._divisor = True, True, float(rig.world())
        self._precisions: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._loaded: weakref.WeakSet[Any] = weakref.WeakSet()  # what `from_pretrained` would have sharded
        intercept(torch.nn.Module, "__call__", self._call)
        self._replace_fsdp1()
        self._replace_fsdp2()
        split_layers.load_whole(self._take_loaded)
        self._replace_in_accelerate()

    @torch.no_grad()
    def average(self, models: list[Any], stepped: list[Any] | None, in_backward: bool) -> None:
        """After a backward pass that syncs, and in any case before a step. Averaging twice changes nothing."""
        if stepped is None:
            self._is_averaged = False
        if not in_backward and (self._is_averaged or (stepped is None and not self._syncs)):
            return
        self._is_averaged = True
        held = (parameter for model in (*self._wrapped, *models) for parameter in model.parameters())
        parameters = [p for p in dict.fromkeys(stepped if in_backward else held) if p.requires_grad]  # type: ignore[arg-type]
        if not parameters:
            return
        used = torch.tensor([float(p.grad is not None) for p in parameters], device=rig.device())
        dist.all_reduce(used)
        for parameter in (p for p, count in zip(parameters, used.tolist(), strict=True) if count):
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            dist.all_reduce(parameter.grad)
            parameter.grad /= self._divisor

    def _call(self, original: Original, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (dtype := self._precisions.get(module)) not in (torch.bfloat16, torch.float16):
            return original(module, *args, **kwargs)
        with torch.autocast(rig.device().type, dtype):
            return original(module, *args, **kwargs)

    def _take_loaded(self, model: Any, in_bf16: bool) -> None:
        self._pass_off_as_fsdp2(model)
        self._take(model, SimpleNamespace(param_dtype=torch.bfloat16 if in_bf16 else None))
        self._loaded.add(model)

    def _take(self, module: Any, policy: Any) -> None:
        if any(map(is_dtensor, module.parameters())):
            self._writer.write("facts", {"tensor parallel": True})
        self._wrapped.append(module)
        self._precisions[module] = getattr(policy, "param_dtype", None)

    @contextlib.contextmanager
    def _no_sync(self, *ignored: Any) -> Iterator[None]:
        before, self._syncs = self._syncs, False
        try:
            yield
        finally:
            self._syncs = before

    def _replace_fsdp1(self) -> None:
        """The wrapper stays, with all its methods, and is given no parameter to manage."""

        def init(original: Original, wrapper: Any, module: Any, *args: Any, **kwargs: Any) -> None:
            given = inspect.signature(original).bind(wrapper, module, *args, **kwargs).arguments
            _fill(module, given.get("param_init_fn"), from_rank_0=given.get("sync_module_states", False))
            original(wrapper, module, ignored_states=list(module.parameters()) or None, device_id=rig.device())
            self._take(wrapper, given.get("mixed_precision"))

        def state_dict_type(original: Original, module: Any, *args: Any, **kwargs: Any) -> Any:
            """What accelerate prepares has no wrapper here."""
            return original(module, *args, **kwargs) if FSDP.fsdp_modules(module) else contextlib.nullcontext()

        intercept(FSDP, "__init__", init)
        intercept(FSDP, "state_dict_type", state_dict_type)
        intercept(FSDP, "no_sync", self._no_sync)
        intercept(FSDP, "clip_grad_norm_", _clip)

    def _replace_fsdp2(self) -> None:
        if not (home := _fsdp2_home()):
            return

        def fully_shard(original: Original, module: Any, **options: Any) -> Any:
            for one in module if isinstance(module, list) else [module]:
                if not any(parameter.is_meta for parameter in one.parameters()):
                    one.to(rig.device())
                self._pass_off_as_fsdp2(one)
                self._take(one, options.get("mp_policy"))
            return module

        intercept(home, "fully_shard", fully_shard)
        disguise.pass_tensors_off()

    def _pass_off_as_fsdp2(self, module: Any) -> None:
        kind = disguise.passes_for[module] = _fsdp2_home().FSDPModule
        methods: dict[str, Any] = {name: _nothing for name in vars(kind) if name[0] != "_"}
        methods["set_requires_gradient_sync"] = lambda requires_gradient_sync, **_: setattr(
            self, "_syncs", requires_gradient_sync
        )
        for name in ("set_gradient_divide_factor", "set_reduce_scatter_divide_factor"):
            methods[name] = lambda factor: setattr(self, "_divisor", factor)
        vars(module).update(methods)

    def _replace_in_accelerate(self) -> None:
        """The libraries see a job without FSDP, so that none of their code for it runs. The script keeps its plugin."""

        def init_state(original: Original, state: Any, *args: Any, **kwargs: Any) -> None:
            original(state, *args, **kwargs)
            if vars(state).get("distributed_type") == DistributedType.FSDP:
                state.distributed_type = DistributedType.MULTI_GPU

        def prepare_model(original: Original, accelerator: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
            plugin = vars(accelerator.state).get("fsdp_plugin")
            if plugin is not None and model not in self._wrapped:
                _fill(model, plugin.param_init_fn, from_rank_0=True)
                vars(model)["no_sync"] = self._no_sync
                if getattr(plugin, "fsdp_version", 1) == 2:
                    self._pass_off_as_fsdp2(model)
                else:
                    vars(model)["clip_grad_norm_"] = functools.partial(_clip, None, model)
                own_policy = accelerator.mixed_precision == "no" and plugin.mixed_precision_policy
                self._take(model, own_policy)
            is_loaded = any(module in self._loaded for module in model.modules())
            if is_loaded:  # an adapter may have been added since
                _fill(model, None, from_rank_0=True)
            if plugin is not None or is_loaded:  # else it would be wrapped in DDP
                args, kwargs = args[:1], kwargs | {"evaluation_mode": True}
            return original(accelerator, model, *args, **kwargs)

        def accelerator_init(original: Original, accelerator: Any, *args: Any, **kwargs: Any) -> None:
            original(accelerator, *args, **kwargs)
            if getattr(getattr(accelerator, "parallelism_config", None), "non_data_parallel_size", 1) > 1:
                self._writer.write("facts", {"tensor parallel": True})

        AcceleratorState.fsdp_plugin = property(
            lambda state: vars(state).get("fsdp_plugin") if is_called_by_script() else None,
            lambda state, plugin: vars(state).update(fsdp_plugin=plugin),
        )
        intercept(AcceleratorState, "__init__", init_state)
        intercept(Accelerator, "__init__", accelerator_init)
        intercept(Accelerator, "prepare_model", prepare_model)
        intercept(modeling_utils, "is_fsdp_enabled", lambda original: False)


def _fsdp2_home() -> Any:
    return next((sys.modules[name] for name in FSDP2 if name in sys.modules), None)


def _clip(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    return torch.nn.utils.clip_grad_norm_(model.parameters(), *args, **kwargs)


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


@torch.no_grad()
def _fill(model: Any, initialize: Any, from_rank_0: bool) -> None:
    """Give values to what is on the meta device, keep ties, and move the model to this rank's device."""
    names = dict(model.named_parameters(remove_duplicate=False))
    firsts = {parameter: name for name, parameter in reversed(names.items())}
    ties = {name: firsts[parameter] for name, parameter in names.items() if firsts[parameter] != name}
    for module in list(model.modules()):
        if any(tensor.is_meta for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False))):
            (initialize or functools.partial(_reset, draws=not from_rank_0))(module)
    model.to(rig.device())
    for name, first in (from_every_rank(ties)[0] if from_rank_0 else ties).items():
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, model.get_parameter(first))
    if from_rank_0:
        for tensor in (*model.parameters(), *model.buffers()):
            dist.broadcast(tensor.data, 0)


def _reset(module: Any, draws: bool) -> None:
    module.to_empty(device=rig.device(), recurse=False)
    if draws or hasattr(module, "reset_parameters"):
        module.reset_parameters()
