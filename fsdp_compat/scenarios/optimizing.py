"""Trains, saves and resumes with a given optimizer, beside the same on one process."""

import contextlib
import importlib
from typing import Any

import torch
import transformers as tf
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, reference, toys


class Lamb(torch.optim.Optimizer):
    """One of the user's own, which scales each update by a ratio of norms and counts its steps in the group."""

    def __init__(self, params: Any, lr: float, clips: bool = False) -> None:
        super().__init__(params, {"lr": lr, "count": 0})
        self.clips = clips
        self.needs_whole_parameters = None if clips else "values"

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:
        trained = [(group, p) for group in self.param_groups for p in group["params"] if p.grad is not None]
        overall = sum(p.grad.square().sum() for _, p in trained) ** 0.5 if self.clips else 1.0
        for group in self.param_groups:
            group["count"] += 1
        for group, parameter in trained:
            state = self.state[parameter]
            moment = state.setdefault("moment", torch.zeros_like(parameter)).lerp_(parameter.grad / overall, 0.5)
            parameter.sub_(self.direction(parameter, moment) * group["lr"] / group["count"])

    def direction(self, parameter: Any, moment: Any) -> Any:
        return moment * (parameter.norm() / (moment.norm() + 1e-2))


class LambOfNumbers(Lamb):
    def direction(self, parameter: Any, moment: Any) -> Any:
        return moment * (parameter.norm().item() / moment.norm().item())


class LambInPlace(Lamb):
    def direction(self, parameter: Any, moment: Any) -> Any:
        return moment * parameter.norm() / moment.norm().clamp_(min=0.05)


_OWN = {"own-lamb": Lamb, "own-numbers": LambOfNumbers, "own-in-place": LambInPlace}
_ELSEWHERE: dict[str, tuple[str, str, dict[str, Any]]] = {
    "adagrad": ("torch.optim", "Adagrad", {"initial_accumulator_value": 0.1}),
    "momentum": ("torch.optim", "SGD", {"momentum": 0.9}),
    "torch-adafactor": ("torch.optim", "Adafactor", {}),
    "muon": ("torch.optim", "Muon", {}),
    "bnb-adamw": ("bitsandbytes.optim", "AdamW8bit", {"eps": 1e-4, "min_8bit_size": 512}),
    "bnb-paged": ("bitsandbytes.optim", "PagedAdamW32bit", {"eps": 1e-4}),
    "bnb-ademamix": ("bitsandbytes.optim", "AdEMAMix8bit", {"eps": 1e-4}),
    "bnb-lamb": ("bitsandbytes.optim", "LAMB", {"eps": 1e-4}),
    "torchao-8bit": ("torchao.optim", "AdamW8bit", {"eps": 1e-4}),
    "torchao-4bit": ("torchao.optim", "AdamW4bit", {"eps": 1e-4}),
    "schedule-free": ("schedulefree", "AdamWScheduleFree", {"eps": 1e-4}),
}
# Muon computes in bf16, and a quantized moment's blocks fall elsewhere in a shard.
_ROUNDING = {"muon": 0.05, "bnb-adamw": 0.05, "bnb-ademamix": 0.05, "torchao-8bit": 0.05, "torchao-4bit": 0.25}


def make(kind: str, parameters: Any, lr: float = 1e-3) -> Any:
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    if kind == "adafactor":
        return tf.Adafactor(trained, lr=lr, scale_parameter=False, relative_step=False, beta1=0.5)
    if own := _OWN.get(kind.removeprefix("clipping-")):
        return own(trained, 10 * lr, clips=kind.startswith("clipping-"))
    home, name, options = _ELSEWHERE[kind]
    lr *= 30 if kind == "schedule-free" else 1  # or its two sets of weights hardly differ
    if home.startswith("torchao"):
        torch.compiler.set_stance("force_eager")  # it would compile its step for every shape
    return getattr(importlib.import_module(home), name)(trained, lr=lr, **options)


def build(kind: str) -> Any:
    model = toys.llama(width=96 if kind.startswith(("bnb", "torchao")) else 32, layers=1, use_cache=False)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(kind != "muon" or "_proj" in name)
    return model


def train(model: Any, optimizer: Any, batch: toys.Batch, steps: int = 2) -> None:
    """A schedule-free optimizer is put to rest for a pass that has no backward pass."""
    switches = "train_mode" in optimizer.defaults
    if switches:
        optimizer.train()
    for _ in range(steps):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    if switches:
        optimizer.eval()
        model(**batch)


def vector(model: Any) -> torch.Tensor:
    return torch.cat([value.flatten() for _, value in sorted(reference.weights(model).items())])


def job(fsdp: int, kind: str, *flags: str) -> str:
    """Flags: raw (no accelerate), late (made after the wrap), flat, sharded (files), resume."""
    files = "SHARDED_STATE_DICT" if "sharded" in flags else "FULL_STATE_DICT"
    if "raw" in flags:
        rig.start()
    else:
        jobs.launch(fsdp, use_orig_params="flat" not in flags, state_dict_type=files)
    batch, alone = toys.lm_batch(2 * rig.world()), build(kind).to(rig.device())
    start, optimizer = vector(alone), make(kind, alone.parameters())
    for _ in range(2):
        train(alone, optimizer, toys.on_device(batch))
    accelerator, model, optimizer = begin(fsdp, kind, flags)
    train(model, optimizer, toys.mine(batch))
    saved = _save(accelerator, model, optimizer) if "resume" in flags else None
    train(model, optimizer, toys.mine(batch))
    got, want = vector(model), vector(alone)
    error = (got - want).norm() / (want - start).norm()
    rig.expect(error < _ROUNDING.get(kind, 2e-3), f"the update is off by {error:.1%}")
    if saved:
        accelerator, model, optimizer = begin(fsdp, kind, flags)
        _load(accelerator, model, optimizer, saved)
        train(model, optimizer, toys.mine(batch))
        drift = (vector(model) - got).norm() / (want - start).norm()
        rig.expect(drift < 1e-3, f"resuming moves the update by {drift:.1%}")
    return f"the update is off by {error:.1%}"


def begin(fsdp: int, kind: str, flags: tuple[str, ...]) -> tuple[Any, Any, Any]:
    from accelerate import Accelerator

    model = build(kind)
    early = None if "late" in flags else make(kind, model.parameters())
    if "raw" in flags:
        model = jobs.shard(fsdp, model, **({"use_orig_params": "flat" not in flags} if fsdp == 1 else {}))
        return None, model, early or make(kind, model.parameters())
    accelerator = Accelerator()
    if early:
        return accelerator, *accelerator.prepare(model, early)
    model = accelerator.prepare(model)
    return accelerator, model, accelerator.prepare(make(kind, model.parameters()))


def _save(accelerator: Any, model: Any, optimizer: Any) -> Any:
    if accelerator:
        return accelerator.save_state(str(rig.scratch() / "state")) or str(rig.scratch() / "state")
    with _on_every_rank(model):
        return {name: value.clone() for name, value in model.state_dict().items()}, FSDP.optim_state_dict(
            model, optimizer
        )


def _load(accelerator: Any, model: Any, optimizer: Any, saved: Any) -> None:
    if accelerator:
        return accelerator.load_state(str(saved))
    with _on_every_rank(model):
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(FSDP.optim_state_dict_to_load(model, optimizer, saved[1]))


def _on_every_rank(model: Any) -> contextlib.AbstractContextManager[Any]:
    return FSDP.state_dict_type(model, torch.distributed.fsdp.StateDictType.FULL_STATE_DICT)
