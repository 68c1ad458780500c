"""A validation loop in which one rank has a batch more gives one process's loss, and training goes on."""

import torch

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, reference, toys
from fsdp_compat.scenarios.case import COLLECTIVES_DIFFER, FSDP2_ACCELERATE, Case


def validate(fsdp: int) -> str:
    from accelerate import DataLoaderConfiguration

    jobs.launch(fsdp)
    model, held_out, batch = toys.llama(), toys.lm_batch(2 * rig.world() + 1), toys.lm_batch(2 * rig.world())
    want, trained = model(**held_out).loss.item(), reference.sgd(model, batch)
    accelerator, model, optimizer = jobs.prepare(model, dataloader_config=DataLoaderConfiguration(even_batches=False))
    loader = accelerator.prepare(torch.utils.data.DataLoader(toys.rows_of(held_out), batch_size=1))
    for _ in range(2):
        with torch.no_grad():
            total = sum(model.eval()(**rows).loss for rows in loader)
        gap = abs(accelerator.reduce(total, "sum").item() / len(held_out["labels"]) - want)
        rig.expect(gap < 1e-2, f"the loss is off by {gap:.1e}")
    accelerator.backward(model.train()(**toys.mine(batch)).loss)
    optimizer.step()
    return reference.expect_weights(model, trained)


MAIN = ("latest", "v4.57")
CASES = [
    Case(validate, (1,), fails_with=COLLECTIVES_DIFFER, proven_on=(*MAIN, "oldest"), hangs=True, ranks=3),
    Case(validate, (2,), fails_with=COLLECTIVES_DIFFER, proven_on=("latest",), hangs=True, needs=FSDP2_ACCELERATE),
]
