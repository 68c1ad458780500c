"""The state dict of the model inside FSDP1's wrapper must be whole, and load back into that model."""

import torch

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, reference, toys
from fsdp_compat.scenarios.case import Case


def state_dict(parameters: str) -> str:
    model = jobs.shard(1, toys.llama(use_cache=False), use_orig_params=parameters == "original")
    batch, optimizer = toys.lm_batch(2 * rig.world()), torch.optim.SGD(model.parameters(), lr=0.1)
    want, states = reference.weights(reference.sgd(toys.llama(), batch)), []
    for _ in range(2):
        model(**toys.mine(batch)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        states.append(model.module.state_dict())
    wrong = [name for name in want if reference.max_diff(states[0], {name: want[name]}) > 1e-2]
    rig.expect(not wrong, f"{len(wrong)} of {len(want)} tensors missing or wrong {wrong[:3]}")
    model.module.load_state_dict(states[0])
    return reference.expect_weights(model, want, "the weights that were loaded back")


CASES = [
    Case(state_dict, ("original",), fails_with="missing or wrong", proven_on=("latest", "v4.44")),
    Case(state_dict, ("flat",), fails_with="missing or wrong", proven_on=("latest", "v4.57")),
]
