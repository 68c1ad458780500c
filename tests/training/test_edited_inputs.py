"""Under accelerate's bf16, an input's exact values follow what happens to the input."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs

pytestmark = pytest.mark.stacks("latest", "v4.57")


class Net(nn.Linear):
    def __init__(self, body):
        super().__init__(2, 2)
        self.body = body

    def forward(self, x):
        return self.body(self, x)


def prepared(body, **buffers):
    net = Net(body)
    for name, buffer in buffers.items():
        net.register_buffer(name, buffer)
    return jobs.prepare(net, mixed_precision="bf16")[1]


def clamped_and_reduced():
    def bounded(_, cosines):
        cosines[:, 0].clamp_(-1, 1)
        return cosines.float().tolist()

    def common_scale(_, x):
        dist.all_reduce(top := x.max(), dist.ReduceOp.MAX)
        return top.float().item()

    jobs.launch(2, auto_wrap_policy="NO_WRAP")
    got = prepared(bounded)(torch.tensor([[1.001, 0.999]], device=rig.device()))
    assert got == torch.tensor([[1, 0.999]]).tolist()
    assert prepared(common_scale)(torch.tensor([9.99 + 0.02 * rig.rank()], device=rig.device())) == 10


def test_a_clamp_and_an_all_reduce_hold(on_ranks):
    on_ranks(clamped_and_reduced)


def guarded_arithmetic():
    bodies = {
        "cutoff": lambda _, x: torch.where(x <= 1, (1 - x).sqrt(), 0),
        "pole": lambda _, x: torch.where(x < 1, torch.log1p(-x), 0),
        "bound": lambda _, x: (x <= x.max().item()) & (x >= x.min().item()),
        "quotient": lambda _, x: (x // 1).float() + (x % 1).float(),
        "gaps": lambda _, x: x[x.argsort()].float().diff().sqrt(),
    }
    jobs.launch(2, auto_wrap_policy="NO_WRAP")
    x = torch.tensor([1.001, 0.999, 0.7004, 0.7001], device=rig.device())
    for name, body in bodies.items():
        torch.testing.assert_close(prepared(body)(x).float(), body(None, x).float(), rtol=0.01, atol=0, msg=name)


def test_masks_orders_and_quotients_agree_with_the_arithmetic(on_ranks):
    on_ranks(guarded_arithmetic)


def offloaded(fsdp):
    def body(net, timesteps):
        def layer(hidden, timesteps):
            seen.append(timesteps.float().tolist())
            return (hidden * timesteps.float()).sin()

        hooks = torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.data.clone(), lambda saved: saved)
        for context in (contextlib.nullcontext(), hooks):
            for reenters in (False, True):
                with context:
                    yield checkpoint(layer, net.bias * 1, timesteps, use_reentrant=reenters).sum()

    jobs.launch(fsdp, auto_wrap_policy="NO_WRAP")
    seen = []
    prepared(lambda *args: sum(body(*args)))(torch.tensor([901.75], device=rig.device())).backward()
    assert seen == [[901.75]] * 8


@pytest.mark.parametrize("fsdp", [1, 2])
def test_an_offloaded_input_is_recomputed_with_the_same_values(on_ranks, fsdp):
    on_ranks(offloaded, fsdp)


def compiles_a_metric():
    def with_token(net, x):
        hidden = nn.functional.linear(x, net.weight)
        hidden[x[:, 0] > 0] = net.token
        return hidden.sum()

    jobs.launch(1, auto_wrap_policy="NO_WRAP")
    model = prepared(with_token, token=torch.tensor([0.1, 0.2]))
    for _ in range(3):
        (loss := model(torch.ones(2, 2, device=rig.device()))).backward()
        torch.compile(lambda loss: loss.exp(), backend="eager")(loss.detach())


def test_a_wide_buffer_still_works_once_something_else_is_compiled(on_ranks):
    on_ranks(compiles_a_metric)
