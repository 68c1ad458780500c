"""Faults that no fact tells from a right job. The import leaves them alone, and `verify` names the parameter."""

import re

import pytest

pytestmark = pytest.mark.long

SCRIPT = """
import torch, torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP, fully_shard

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.body = nn.Embedding(16, 8, sparse={sparse}), nn.Linear(8, 32)
        self.norm, self.head = nn.LayerNorm(32), nn.Linear(32, 4)

    def forward(self, ids, step):
        hidden = self.body(self.table(ids))
        return self.head(self.norm(hidden) if step >= {norm_from} else hidden).square().mean()

class Own(torch.optim.Optimizer):
    def __init__(self, parameters, direction):
        super().__init__(parameters, dict(lr=0.1))
        self.direction, self.steps = direction, 0

    @torch.no_grad()
    def step(self, closure=None):
        self.steps += 1
        for p in self.param_groups[0]["params"]:
            if p.grad is not None:
                p.sub_(self.direction(p.grad, self.steps), alpha=0.1)

def grouped(is_apart, apart, **settings):
    groups = [dict(params=[]), dict(params=[], **apart)]
    for name, p in model.named_parameters():
        groups[is_apart(name, p)]["params"].append(p)
    return torch.optim.SGD(groups, lr=0.1, **settings)

dist.init_process_group("nccl")
torch.cuda.set_device(dist.get_rank())
torch.manual_seed(0)
model = Net().cuda()
model = {wrap}
optimizer = {optimizer}
torch.manual_seed(1 + dist.get_rank())
for step in range(4):
    (model(torch.randint(16, (6,)).cuda(), step) + {penalty}).backward()
    {clip}
    optimizer.step()
    optimizer.zero_grad()
"""
PLAIN = {
    "sparse": False,
    "norm_from": 0,
    "wrap": "FSDP(model, use_orig_params=True)",
    "optimizer": "torch.optim.SGD(model.parameters(), lr=0.1)",
    "penalty": "0",
    "clip": "pass",
}
# What each script has in place of the plain one's parts, and a parameter that goes wrong.
FAULTS = {
    "groups by flat names": (
        {"wrap": "FSDP(model)", "optimizer": "grouped(lambda n, p: 'norm' in n, dict(weight_decay=0), weight_decay=1)"},
        r"norm\.weight",
    ),
    "rates by dimensions": (
        {"optimizer": "grouped(lambda n, p: p.ndim > 1, dict(lr=0.3))"},
        r"(table|body|head)\.weight",
    ),
    "a small model's decay by dimensions": (
        {"optimizer": "grouped(lambda n, p: p.ndim > 1, dict(weight_decay=1))"},
        r"(table|body|head)\.weight",
    ),
    "an ignored head": ({"wrap": "fully_shard(model, ignored_params={model.head.weight})"}, r"head\.weight"),
    "only a block sharded": ({"wrap": "fully_shard(model.body) and model"}, r"(table|norm|head)\.(weight|bias)"),
    "an ignored sparse table": (
        {"sparse": True, "wrap": "FSDP(model, ignored_modules=[model.table])"},
        r"table\.weight",
    ),
    "clipping each tensor": (
        {"clip": "[nn.utils.clip_grad_norm_(p, 0.01) for p in model.parameters()]"},
        r"body\.weight",
    ),
    "scaling by a measured norm": (
        {"clip": "optimizer.param_groups[0]['lr'] = 0.1 / nn.utils.clip_grad_norm_(model.parameters(), 1e9).item()"},
        r"(table|body|norm|head)\.(weight|bias)",
    ),
    "a flat step count outside Adam's family": (
        {"wrap": "FSDP(model)", "norm_from": 2, "optimizer": "torch.optim.Adagrad(model.parameters(), lr_decay=1)"},
        r"norm\.(weight|bias)",
    ),
    "an update by shape": (
        {"optimizer": "Own(model.parameters(), lambda g, n: g.sign() if g.ndim == 2 else g)"},
        r"(table|body|head)\.weight",
    ),
    "a norm in later steps": (
        {"optimizer": "Own(model.parameters(), lambda g, n: g / g.norm() if n > 1 else g)"},
        r"body\.weight",
    ),
    "a norm of the only parameter": (
        {"optimizer": "Own([model.body.weight], lambda g, n: g / g.norm())"},
        r"body\.weight",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_it_is_flagged_with_the_parameters_name(verify, script, fault):
    parts, name = FAULTS[fault]
    report = verify(script(SCRIPT.format(**PLAIN | parts)))
    assert report.status == 1 and re.search(name, str(report))


def test_a_penalty_of_norms_is_flagged_in_the_first_loss(verify, script):
    report = verify(script(SCRIPT.format(**PLAIN | {"penalty": "0.1 * sum(p.norm() for p in model.parameters())"})))
    assert report.status == 1 and "step 1, in 2 of 2 losses" in str(report)
    assert re.search(r"gradients differ too, most of all \w+\.(weight|bias)", str(report))


@pytest.mark.stacks("v4.57")
def test_a_number_that_each_rank_adds_to_its_norm_is_flagged(verify, script):
    parts = {"wrap": "fully_shard(model)", "optimizer": "Own([model.body.weight], lambda g, n: g / (g.norm() + 0.5))"}
    report = verify(script(SCRIPT.format(**PLAIN | parts)))
    assert report.status == 1 and "body.weight" in str(report)


def test_the_plain_script_is_not_flagged(verify, script):
    assert verify(script(SCRIPT.format(**PLAIN))).status == 0
