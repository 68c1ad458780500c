"""An optimizer that is given FSDP2's gathered copies, after a forward pass."""

import pytest
import torch

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, reference, toys


def adds_what_it_lacks(has_gradients):
    model, batch = jobs.shard(2, toys.llama(use_cache=False)), toys.lm_batch(2 * rig.world())
    optimizer = torch.optim.SGD([p for name, p in model.named_parameters() if "layers.0" not in name], lr=0.1)
    with torch.set_grad_enabled(has_gradients):
        model(**toys.mine(batch))
    known = set(optimizer.param_groups[0]["params"])
    optimizer.add_param_group({"params": [p for p in model.parameters() if p not in known]})
    model(**toys.mine(batch)).loss.backward()
    optimizer.step()
    reference.expect_weights(model, reference.sgd(toys.llama(), batch))


@pytest.mark.parametrize("has_gradients", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_shard_that_the_optimizer_has_already_is_stepped_once(on_ranks, has_gradients):
    on_ranks(adds_what_it_lacks, has_gradients)
