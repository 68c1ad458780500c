"""Lets the real FSDP1, FSDP2, accelerate and Trainer code run on CPU ranks, for scenarios and examples.

It lifts checks that demand a GPU and evens out gloo; no sharding logic is replaced. No patch uses it.
"""

import contextlib
import functools
import inspect
import os
from typing import Any

import torch
import torch.distributed as dist

from fsdp_compat.engine import versions
from fsdp_compat.engine.overriding import intercept

CPU = torch.device("cpu")


@functools.cache
def enable() -> None:
    _lift_fsdp1_checks()
    _complete_cpu_streams()
    _keep_versions_while_gathering()
    _give_gloo_flat_collectives()
    _make_gloo_average()
    _pass_ranks_off_as_gpus()
    give_plugin_an_init_device(CPU)


def _lift_fsdp1_checks() -> None:
    from torch.distributed.fsdp import _init_utils, _optim_utils

    _init_utils._check_module_states_for_sync_module_states = lambda states: None
    # Older torch "moves" a CPU tensor to CPU and then frees it, which ends in a segfault.
    _init_utils.FlatParamHandle.to_cpu = lambda self: contextlib.nullcontext()

    # Saving optimizer state counts on `.cpu()` to copy out of a reused buffer; on CPU, ask for the clone instead.
    unflatten = getattr(_optim_utils, "_unflatten_orig_param_states", None)
    if unflatten and "cpu_offload" in inspect.signature(unflatten).parameters:
        _optim_utils._unflatten_orig_param_states = lambda *args: unflatten(*args[:-1], False)


def _complete_cpu_streams() -> None:
    """Early torch.cpu lacks parts of the stream interface. On CPU there is nothing to wait for."""

    class HostEvent:
        record = wait = synchronize = lambda self, stream=None: None

        def query(self) -> bool:
            return True

    if "priority" not in inspect.signature(torch.cpu.Stream).parameters:
        torch.cpu.Stream.__init__ = lambda self, priority=-1: None
    if not hasattr(torch.cpu.Stream, "wait_stream"):
        torch.cpu.Stream.wait_stream = lambda self, stream: None
    if not hasattr(torch.cpu.Stream, "wait_event"):
        torch.cpu.Stream.wait_event = lambda self, event: None
    if versions.matches(torch=versions.Range(fixed="2.8")):  # absent, or None where hybrid FSDP2 demands an event
        torch.cpu.Stream.record_event = lambda self, event=None: HostEvent()
        if hasattr(torch, "accelerator"):  # FSDP2 waits for such an event on its stream, which would start CUDA
            torch.accelerator.current_stream = torch.cpu.current_stream
    if not hasattr(torch.cpu, "Event"):
        torch.cpu.Event = HostEvent
    if not hasattr(torch.cpu, "current_device"):
        torch.cpu.current_device = lambda: "cpu"


def _keep_versions_while_gathering() -> None:
    """In torch 2.6 the CPU kernel that unpacks FSDP2's gather counts as an in-place edit, and the GPU one does not."""
    if not versions.matches(torch=versions.Range("2.6", "2.7")):
        return
    from torch.distributed.fsdp._fully_shard import _fsdp_param_group

    copy_out = _fsdp_param_group.foreach_all_gather_copy_out

    def quiet_copy_out(result: Any, params: list[Any], group: Any) -> None:
        with contextlib.ExitStack() as stack:
            for output in (output for param in params for output in param.all_gather_outputs):
                if not output.is_inference():
                    stack.enter_context(torch.autograd._unsafe_preserve_version_counter(output))
            copy_out(result, params, group)

    _fsdp_param_group.foreach_all_gather_copy_out = quiet_copy_out


def _give_gloo_flat_collectives() -> None:
    """torch 2.1's gloo lacks the two collectives that FSDP lives on; build them from those that it has."""
    if not versions.matches(torch=versions.Range(fixed="2.2")):
        return

    def all_gather(output: Any, input: Any, group: Any = None, async_op: bool = False) -> Any:
        parts = list(output.view(-1).chunk(dist.get_world_size(group)))
        return dist.all_gather(parts, input.reshape(-1), group=group, async_op=async_op)

    def reduce_scatter(output: Any, input: Any, op: Any = dist.ReduceOp.SUM, group: Any = None, **_: Any) -> None:
        total = input.clone()
        dist.all_reduce(total, op=op, group=group)
        output.copy_(total.chunk(dist.get_world_size(group))[dist.get_rank(group)])

    dist.all_gather_into_tensor, dist.reduce_scatter_tensor = all_gather, reduce_scatter


def _make_gloo_average() -> None:
    """Older gloo silently sums when asked to average, which multiplies FSDP2's gradients."""
    reduce_scatter = dist.reduce_scatter_tensor

    def averaging(
        output: Any, input: Any, op: Any = dist.ReduceOp.SUM, group: Any = None, async_op: bool = False
    ) -> Any:
        if op == dist.ReduceOp.AVG:
            input, op = input / dist.get_world_size(group), dist.ReduceOp.SUM
        return reduce_scatter(output, input, op=op, group=group, async_op=async_op)

    dist.reduce_scatter_tensor = averaging
    if versions.matches(torch=versions.Range("2.4", "2.8")):  # it refuses to average between replicas
        all_reduce = dist.all_reduce

        def all_average(tensor: Any, op: Any = dist.ReduceOp.SUM, group: Any = None, async_op: bool = False) -> Any:
            if op == dist.ReduceOp.AVG:
                tensor, op = tensor.div_(dist.get_world_size(group)), dist.ReduceOp.SUM
            return all_reduce(tensor, op=op, group=group, async_op=async_op)

        dist.all_reduce = all_average


def _pass_ranks_off_as_gpus() -> None:
    from accelerate import state
    from accelerate.utils import DistributedType

    # FSDP1's hybrid sharding makes one replica of each machine's devices.
    torch.cpu.device_count = lambda: int(os.environ.get("LOCAL_WORLD_SIZE") or dist.get_world_size())
    os.environ["ACCELERATE_USE_CPU"] = "true"
    os.environ["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"  # else DDP is given a GPU's number
    # Trainer loads an optimizer onto "cpu:1", which torch.load does not know.
    torch.serialization.register_package(11, lambda _: None, lambda data, to: data if to.startswith("cpu:") else None)
    state_init = state.AcceleratorState.__init__

    def init_state(self: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("_from_accelerator"):
            state.PartialState(cpu=True)
            shared = state.PartialState._shared_state
            if shared["distributed_type"] == DistributedType.MULTI_CPU:
                shared.update(distributed_type=DistributedType.MULTI_GPU, device=CPU)
        state_init(self, *args, **kwargs)

    state.AcceleratorState.__init__ = init_state


def give_plugin_an_init_device(device: torch.device) -> None:
    from accelerate.utils import FullyShardedDataParallelPlugin as Plugin

    def init_plugin(plugin_init: Any, self: Any) -> None:
        try:
            plugin_init(self)
        except RuntimeError as error:  # its last step picks a GPU for `param_init_fn`
            if not self.sync_module_states or not ("available devices" in str(error) or "on cpu" in str(error)):
                raise
            self.param_init_fn = lambda module: module.to_empty(device=device, recurse=False)

    intercept(Plugin, "__post_init__", init_plugin)
