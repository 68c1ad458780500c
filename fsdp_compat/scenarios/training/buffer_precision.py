"""accelerate's mixed precision rounds no frequency, noise schedule or running average under FSDP1."""

import copy

import torch
from torch import nn

from fsdp_compat import rig
from fsdp_compat.fsdp.units import plain_name
from fsdp_compat.scenarios import jobs, toys
from fsdp_compat.scenarios.case import BF16, Case


def rotary_frequencies() -> str:
    jobs.launch(1)
    model = toys.llama()
    want = {name: buffer.clone() for name, buffer in model.named_buffers() if "inv_freq" in name}
    accelerator, model, _ = jobs.prepare(model, mixed_precision="bf16")
    accelerator.backward(model(**toys.mine(toys.lm_batch(2))).loss)
    got = {plain_name(name): buffer.cpu() for name, buffer in model.named_buffers()}
    drift = 4096 * max((got[name] - want[name]).abs().max().item() for name in want)
    return rig.expect(drift == 0, f"the angles at position 4096 are off by up to {drift:.2f}")


class ScaledByBuffer(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
        self.register_buffer("sigmas", torch.full((4,), 1.001))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (super().forward(x) @ self.sigmas).sum()


def saved_buffer_and_batch_norm() -> str:
    jobs.launch(1, auto_wrap_policy="NO_WRAP")
    accelerator, model, _ = jobs.prepare(ScaledByBuffer(), mixed_precision="bf16")
    accelerator.backward(model(torch.randn(3, 4, device=rig.device())))
    drift = (accelerator.get_state_dict(model).get("sigmas", model.sigmas).float() - 1.001).abs().max().item()
    return rig.expect(drift == 0, f"the buffer is off by {drift:.0e}")


class Counting(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.Linear(4, 4), nn.BatchNorm1d(4, momentum=1e-3))
        self.register_buffer("scale", torch.ones(4))
        self.register_buffer("rows", torch.zeros(()), persistent=False)
        self.register_buffer("moments", torch.zeros(1, 4))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        hidden = super().forward(x)
        self.scale.data.mul_(0.999)
        self.rows += 257
        self.moments.lerp_(torch.full_like(hidden[:1], 3.0), 0.3)
        return (hidden / self.scale.clone()).sum()


def running_values() -> str:
    jobs.launch(1, auto_wrap_policy="NO_WRAP")
    torch.manual_seed(0)
    net, x = Counting(), torch.randn(4, 4).to(rig.device())
    alone = copy.deepcopy(net).to(rig.device())
    accelerator, model, _ = jobs.prepare(net, mixed_precision="bf16")
    for _ in range(4):
        alone(x)
        accelerator.backward(model(x))
    drift = max((got - want).abs().max() for got, want in zip(net.buffers(), alone.buffers(), strict=True))
    return rig.expect(drift < 1e-4, f"a buffer is off by {drift:.0e}")


CASES = [
    Case(rotary_frequencies, fails_with="angles", proven_on=("latest", "v4.57", "v4.44"), needs=BF16),
    Case(saved_buffer_and_batch_norm, fails_with="buffer is off", proven_on=("latest",), needs=BF16),
    Case(running_values, fails_with="buffer is off", proven_on=("latest", "v4.57"), needs=BF16),
]
