"""Peak tensor memory on rank 0, and the share of the weights that is gathered at once."""

import gc
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten
from transformers import TrainerCallback

from fsdp_compat import rig
from fsdp_compat.rig.launcher import Launcher
from fsdp_compat.scenarios import jobs, toys
from fsdp_compat.scenarios.gauges import peak_gathered_share
from tests.benchmarks.cost import steps
from tests.benchmarks.cost.figure import SIDES, Figure, result_of

MB = 2**20


class Tensors(TorchDispatchMode):
    """Follows every storage that an operation returns, and adds up the live ones after each operation."""

    def __init__(self) -> None:
        super().__init__()
        self.storages: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.peak = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # it comes back as operations on the local tensors
        result = operation(*args, **kwargs or {})
        for tensor in tree_flatten(result)[0]:
            if type(tensor) is torch.Tensor and tensor.device == rig.device():
                self.storages[id(tensor.untyped_storage())] = tensor.untyped_storage()
        self.peak = max(self.peak, sum(storage.nbytes() for storage in list(self.storages.values())))
        return result


class StepPeaks(TrainerCallback):
    def __init__(self, tensors: Tensors) -> None:
        self.tensors, self.peaks = tensors, list[int]()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.peaks.append(self.tensors.peak)
        self.tensors.peak = 0


def trainer_peak(fsdp: int) -> int:
    with Tensors() as tensors:
        trainer, watch = steps.healthy_trainer(fsdp, steps=5), StepPeaks(tensors)
        trainer.add_callback(watch)
        trainer.train()
    return min(watch.peaks[1:])  # gloo's threads sometimes hold a finished collective's buffer a little longer


def sharded_lora_step(model: torch.nn.Module, ids: torch.Tensor, use_cache: bool) -> Callable[[], object]:
    from peft.utils.other import fsdp_auto_wrap_policy

    sharded, ids = jobs.shard(1, model, auto_wrap_policy=fsdp_auto_wrap_policy(model)), ids.to(rig.device())
    return lambda: sharded(input_ids=ids, labels=ids, use_cache=use_cache).loss.backward()


def lora_peak(use_cache: bool) -> int:
    peaks = []
    with Tensors() as tensors:
        step = sharded_lora_step(toys.lora(toys.llama(layers=16, width=512)), toys.tokens(1, 32), use_cache)
        for _ in range(3):
            gc.collect()
            tensors.peak = 0
            step()
            peaks.append(tensors.peak)
    return min(peaks[1:])


def t5_share() -> float:
    model = toys.lora(toys.t5(layers=12, width=64), r=2, task_type="SEQ_2_SEQ_LM")
    return peak_gathered_share(sharded_lora_step(model, toys.tokens(2), use_cache=False))


def healthy_step(backend: str | None = None) -> Iterator[Figure]:
    with Launcher(backend) as launcher:
        for fsdp in (1, 2):
            stock, patched = (result_of(launcher, trainer_peak, fsdp, env=env) for env in SIDES.values())
            detail = f"stock {stock / MB:.2f} MB, patched {patched / MB:.2f} MB"
            yield Figure(f"FSDP{fsdp} Llama step, patched / stock peak memory", patched / stock, 1.0, detail)


def lora_with_cache() -> Iterator[Figure]:
    with Launcher() as launcher:
        stock, patched = (result_of(launcher, lora_peak, True, env=env) for env in SIDES.values())
        off = result_of(launcher, lora_peak, False, env=SIDES["stock"])
    detail = f"cache on: stock {stock / MB:.2f} MB, patched {patched / MB:.2f} MB; cache off: stock {off / MB:.2f} MB"
    yield Figure("LoRA's peak memory, patched with the cache / stock without", patched / off, 1.0, detail)


def lora_on_t5(backend: str | None = None) -> Iterator[Figure]:
    with Launcher(backend) as launcher:
        stock, patched = (result_of(launcher, t5_share, env=env) for env in SIDES.values())
    yield Figure("LoRA on T5, share of the weights gathered at once", patched, 0.15, f"stock {stock:.3f}")
