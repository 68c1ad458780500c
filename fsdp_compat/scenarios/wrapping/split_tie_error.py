"""A hand-made wrap that splits a trainable tie must stop, and name both parameters. One that keeps it must train."""

import copy
from typing import Any

import torch
from torch import nn

from fsdp_compat import rig
from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.scenarios import jobs, reference, toys, tricky
from fsdp_compat.scenarios.case import FSDP2, READS_SHARD, Case


def by_hand(fsdp: int, *flags: str) -> str:
    rig.start()
    options: dict[str, Any] = {"use_orig_params": "flat" not in flags} if fsdp == 1 else {}
    model = tricky.build("tied-head")
    want = reference.sgd(model, tricky.batch(), steps=2)
    for index, layer in enumerate(model.layers):
        model.layers[index] = jobs.shard(fsdp, layer, **options)
    model = jobs.shard(fsdp, model, **options)
    tricky.train(model)
    tricky.expect_sharded_and_right(model, want)

    model = tricky.build("tied-head")
    model.embedding = jobs.shard(fsdp, model.embedding, **options)
    if "both" in flags:
        model.head = jobs.shard(fsdp, model.head, **options)
    try:
        model = jobs.shard(fsdp, model, **options)
        tricky.train(model)
    except FsdpCompatError as error:
        return rig.expect("embedding.weight and head.weight" in str(error), f"refused: {error}")
    return reference.expect_weights(model, want)


def two_models(fsdp: int, *flags: str) -> str:
    def train(models: Any, batch: toys.Batch) -> None:
        optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in models]
        for model, optimizer in zip(models, optimizers, strict=True):
            model(**batch)["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()

    rig.start()
    pair = nn.ModuleList(tricky.build("plain") for _ in range(2))
    pair[1].embedding.weight = pair[0].embedding.weight
    train(want := copy.deepcopy(pair).to(rig.device()), toys.on_device(tricky.batch()))
    models = [
        jobs.shard(fsdp, model, **{"use_orig_params": "flat" not in flags} if fsdp == 1 else {}) for model in pair
    ]
    try:
        train(models, toys.mine(tricky.batch()))
    except FsdpCompatError as error:
        return rig.expect("embedding.weight of another" in str(error), f"refused: {error}")
    return reference.expect_weights(models[0], want[0])


CASES = [
    Case(by_hand, (1, "flat"), fails_with="weights differ", proven_on=("latest", "oldest")),
    Case(
        by_hand,
        (1, "both"),
        fails_with=READS_SHARD,
        proven_on=("latest",),
        not_with={"meta": "one weight is given twice"},
    ),
    Case(by_hand, (2, "both"), fails_with="weights differ|is shared with", proven_on=("latest", "v4.57"), needs=FSDP2),
    Case(two_models, (1, "flat"), fails_with="weights differ", proven_on=("latest",)),
    Case(two_models, (2,), fails_with="weights differ", proven_on=("latest", "v4.57"), needs=FSDP2),
]
