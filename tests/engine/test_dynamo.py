"""torch.compile sees a sharded model as it does without the patches."""

import pytest
import torch

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 4)

    def forward(self, x):
        return self.linear(x).tanh()


def graphs_and_loss():
    rig.start()
    torch.manual_seed(0)
    model = jobs.shard(1, torch.nn.Sequential(torch.nn.Linear(4, 4), Block(), Block()), Block, use_orig_params=True)
    graphs, x = [], torch.ones(2, 4, device=rig.device())
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        compiled(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            loss = compiled(x).sum().item()
    return len(graphs), loss


@pytest.mark.stacks("latest", "v4.57")
def test_the_patches_change_no_graph(on_ranks):
    stock = on_ranks(graphs_and_loss, env={"FSDP_COMPAT_DISABLE": "all"})
    assert stock[0][0] > 0
    assert on_ranks(graphs_and_loss) == stock
