"""With RAM-efficient loading under FSDP2, every rank must end up with rank 0's buffers and scalars."""

import torch

from fsdp_compat import rig
from fsdp_compat.engine.versions import Range
from fsdp_compat.scenarios import jobs, reference, tricky
from fsdp_compat.scenarios.case import FSDP2_ACCELERATE, Case


def load(model_name: str) -> str:
    model = tricky.build(model_name)
    jobs.launch(2, cpu_ram_efficient_loading=True, transformer_cls_to_wrap=type(model.layers[0]).__name__)
    want = reference.sgd(model, tricky.batch(), steps=2)
    if rig.rank():
        with torch.no_grad():
            for tensor in (*model.parameters(), *model.buffers()):
                tensor.zero_()
    _, model, optimizer = jobs.prepare(model)
    tricky.train(model, optimizer)
    return tricky.expect_sharded_and_right(model, want)


NEEDS = FSDP2_ACCELERATE | {"accelerate": Range("1.7")}
CASES = [
    Case(
        load,
        ("buffers",),
        fails_with="device_mesh|weights differ",
        proven_on=("latest", "v4.57", "v4.54"),
        needs=NEEDS,
        not_with={"fp16": "FSDP2 casts BatchNorm's weights and not its buffers, which torch refuses"},
    ),
    Case(load, ("scalar",), fails_with="device_mesh", proven_on=("v4.57",), needs=NEEDS),
]
