"""Right loops that pass through the watch of a first step, or of unsharded embeddings."""

import pytest
import torch
import torch.distributed as dist

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, reference, toys


class Plain(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.sub_(parameter.grad, alpha=0.1)


class Counting:
    def __init__(self, inner):
        vars(self).update(vars(inner))
        self.inner, self.steps = inner, 0

    def step(self):
        self.steps += 1
        self.inner.step()


def wrapper_copies_attributes():
    rig.start()
    model = jobs.shard(2, toys.llama(use_cache=False))
    optimizer = Counting(Plain(model.parameters()))
    model(**toys.mine(toys.lm_batch(2))).loss.backward()
    optimizer.step()
    assert optimizer.steps == 1


def test_a_wrapper_may_copy_its_optimizers_attributes(on_ranks):
    on_ranks(wrapper_copies_attributes)


def adversarial_embeddings():
    rig.start()
    batch, alone = toys.mine(toys.lm_batch(4)), toys.llama(use_cache=False).to(rig.device())
    model = toys.llama(use_cache=False).to(rig.device())
    for block in model.model.layers:
        jobs.shard(2, block)
    for each in (alone, model):
        optimizer, table = torch.optim.SGD(each.parameters(), lr=0.1, foreach=False), each.get_input_embeddings().weight
        for _ in range(2):
            each(**batch).loss.backward()
            kept = table.data.clone()
            table.data += 0.01 * table.grad / table.grad.norm()
            each(**batch).loss.backward()
            table.data.copy_(kept)
            for parameter in each.parameters():
                if not hasattr(parameter, "placements"):
                    dist.all_reduce(parameter.grad.div_(rig.world()))
            optimizer.step()
            optimizer.zero_grad()
    reference.expect_weights(model, alone)


@pytest.mark.long
def test_each_rank_may_move_unsharded_embeddings_for_a_second_pass(on_ranks):
    on_ranks(adversarial_embeddings)
