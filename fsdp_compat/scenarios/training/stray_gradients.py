"""A step is refused when its gradients lie on the root's gathered weights, where no optimizer sees them."""

from typing import Any

import torch

from fsdp_compat import rig
from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.scenarios import jobs, toys
from fsdp_compat.scenarios.case import FSDP2, Case
from fsdp_compat.scenarios.training.unhooked_outputs import Mixer, OutputNet


class KeepsFeatures(OutputNet):
    def forward(self, input_ids: torch.Tensor) -> Any:
        self.features = [self.embedding(input_ids)]
        for block in self.blocks:
            self.features.append(block(self.features[-1]) + self.features[-1])
        return self.features[-1].sum()


def train() -> str:
    rig.start()
    model = jobs.shard(2, KeepsFeatures("plain"), Mixer)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(toys.mine(toys.lm_batch(2 * rig.world()))["input_ids"])
    model.features[0].square().mean().backward()
    try:
        optimizer.step()
    except FsdpCompatError as error:
        return rig.expect("embedding.weight" in str(error), "the step is refused, and the weight is named")
    return rig.expect(False, "the step has gone by without the embedding's gradient")


CASES = [Case(train, fails_with="wrong: .*gone by", proven_on=("latest", "v4.57"), needs=FSDP2)]
