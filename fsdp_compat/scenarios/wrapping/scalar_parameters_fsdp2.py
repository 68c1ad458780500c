"""A model with scalar parameters must train under FSDP2 as on one process, with any optimizer kernel and mesh."""

import torch

from fsdp_compat import rig
from fsdp_compat.engine.versions import Range
from fsdp_compat.scenarios import jobs, reference, toys, tricky
from fsdp_compat.scenarios.case import FSDP2, Case


def adam(kernel: str, replicas: int = 1) -> str:
    rig.start()
    model = tricky.build("scalar")
    model.unused = torch.nn.Parameter(torch.tensor(2.0))
    want = reference.adam(model, tricky.batch())
    model.layers[0].scale.data += rig.rank()  # rank 0's value counts
    mesh = rig.mesh(replicas, rig.world() // replicas) if replicas > 1 else rig.mesh()
    model = jobs.shard(2, model, tricky.Scaled, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), **reference.ADAM, **{kernel: True})
    mine = toys.mine(tricky.batch())
    for _ in range(4):
        for row in toys.rows_of(mine):  # accumulated
            (model(**row)["loss"] / len(mine["labels"])).backward()
        rig.expect(model.unused.grad is None, "a scalar that no rank used has a gradient")
        optimizer.step()
        optimizer.zero_grad()
    return tricky.expect_sharded_and_right(model, want)


def scaled_gradients() -> str:
    """A gradient scaler skips the step in which only the scalar's gradient overflows, and on one rank."""
    rig.start()
    model = tricky.build("scalar")
    want = reference.sgd(model, tricky.batch(), steps=2)
    model = jobs.shard(2, model, tricky.Scaled)
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.1), torch.amp.GradScaler(rig.device().type, 256)
    for overflows in (False, rig.rank() == 1, False):
        with model.layers[0].scale.register_hook(lambda gradient, by=torch.inf if overflows else 1: gradient * by):
            scaler.scale(model(**toys.mine(tricky.batch()))["loss"]).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return tricky.expect_sharded_and_right(model, want)


HYBRID = {"torch": Range("2.16")}  # older gloo cannot average across replicas
ON_HOST = {"offload": "torch's scaler reduces its flag beside the gradients, which needs a CPU back end"}
CASES = [
    Case(adam, ("foreach",), fails_with="sc?alar parameters", proven_on=("latest", "v4.57", "v4.45"), needs=FSDP2),
    Case(adam, ("fused",), fails_with="scalar parameters", proven_on=("latest", "v4.57"), needs=FSDP2),
    Case(adam, ("foreach", 2), fails_with="scalar parameters", proven_on=("latest",), needs=HYBRID, ranks=4),
    Case(
        scaled_gradients, fails_with="scalar parameters", proven_on=("latest", "v4.57"), needs=FSDP2, not_with=ON_HOST
    ),
]
