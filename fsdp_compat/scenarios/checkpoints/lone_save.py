"""Rank 0 alone saves its shards. It must raise by the next backward pass, or as the job ends."""

from typing import Any

import torch
import torch.distributed as dist

from fsdp_compat import rig
from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.scenarios import jobs, reference, toys
from fsdp_compat.scenarios.case import FSDP2, Case


def sharded_model(fsdp: int) -> Any:
    return jobs.shard(fsdp, toys.llama(use_cache=False), **{"use_orig_params": True} if fsdp == 1 else {})


def copies_of_shards(model: Any) -> dict[str, Any]:
    return {name: parameter.detach().cpu().clone() for name, parameter in model.named_parameters()}


def live_shards(model: Any) -> dict[str, Any]:
    return {name: parameter.detach() for name, parameter in model.named_parameters()}


def expect_stop_on_rank_0(call: Any) -> str:
    message = ""
    try:
        call()
    except FsdpCompatError as error:
        message = str(error)
    if rig.rank():
        return rig.expect(not message, message)
    return rig.expect("model.pt holds only rank 0's shards" in message, message or "the lone save was not reported")


def in_training(fsdp: int) -> str:
    model, batch = sharded_model(fsdp), toys.lm_batch(2 * rig.world())
    if rig.rank() == 0:
        torch.save(model.state_dict() if fsdp == 2 else live_shards(model), rig.scratch() / "model.pt")
    expect_stop_on_rank_0(model(**toys.mine(batch)).loss.backward)
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return reference.expect_weights(model, reference.sgd(toys.llama(), batch), "after the stop, the weights")


def unwrapped(parameters: str) -> str:
    """The blocks are gathered, and the embedding and the head are not."""
    jobs.launch(1, use_orig_params=parameters == "original")
    accelerator, model, _ = jobs.prepare(toys.llama(use_cache=False))
    batch = toys.mine(toys.lm_batch(2 * rig.world()))
    model(**batch).loss.backward()
    accelerator.save(accelerator.unwrap_model(model).state_dict(), rig.scratch() / "model.pt")
    return expect_stop_on_rank_0(model(**batch).loss.backward)


def at_the_end(fsdp: int) -> str:
    model = sharded_model(fsdp)
    if rig.rank() == 0:
        torch.save(copies_of_shards(model), rig.scratch() / "model.pt")
    ended = dist.FileStore(str(rig.scratch() / "ended"), rig.world())
    if rig.rank() == 0:  # the last rank to end reports it
        ended.wait([str(rank) for rank in range(1, rig.world())])
    try:
        return expect_stop_on_rank_0(dist.destroy_process_group)
    finally:
        ended.set(str(rig.rank()), "")


FAULT = "not reported"
CASES = [
    Case(in_training, (2,), fails_with=FAULT, proven_on=("latest", "v4.57"), needs=FSDP2),
    Case(in_training, (1,), fails_with=FAULT, proven_on=("latest", "v4.44")),
    Case(unwrapped, ("original",), fails_with=FAULT, proven_on=("latest",)),
    Case(unwrapped, ("flat",), fails_with=FAULT, proven_on=("v4.57",)),
    Case(at_the_end, (1,), fails_with=FAULT, proven_on=("latest",)),
]
