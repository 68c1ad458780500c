"""Weight decay reaches the matrices and spares the norms, as on one process."""

import copy
from typing import Any

import torch

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, optimizing, reference, toys
from fsdp_compat.scenarios.case import Case


def by_dimensions(model: Any) -> Any:
    matrices = [parameter for parameter in model.parameters() if parameter.dim() >= 2]
    vectors = [parameter for parameter in model.parameters() if parameter.ndim < 2]
    return torch.optim.AdamW([{"params": matrices, "weight_decay": 0.5}, {"params": vectors}], **reference.ADAM)


def decay(route: str) -> str:
    jobs.launch(1, use_orig_params=False)
    model, batch = toys.llama(use_cache=False), toys.lm_batch(2 * rig.world())
    alone = copy.deepcopy(model).to(rig.device())
    optimizing.train(alone, by_dimensions(alone), toys.on_device(batch), 4)
    if route == "flat-loop":
        from accelerate import Accelerator

        model, optimizer = Accelerator().prepare(model, by_dimensions(model))
        optimizing.train(model, optimizer, toys.mine(batch), 4)
    else:
        trainer = jobs.trainer(model, batch, weight_decay=0.5)
        trainer.train()
        model = trainer.model
    return reference.expect_weights(model, alone)


WRONG, ALL = "wrong: .*weights differ", ("latest", "v4.57", "oldest")
CASES = [
    Case(decay, ("flat-trainer",), fails_with=WRONG, proven_on=ALL),
    Case(decay, ("flat-loop",), fails_with="does not hold them in one group", proven_on=("latest",)),
]
