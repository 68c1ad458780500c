"""A pass without gradients, at any stage of a step, must leave training as it was."""

from typing import Any

import torch

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, reference, sampling, toys
from fsdp_compat.scenarios.case import FSDP2, Case


def evaluate_between(fsdp: int, variant: str) -> str:
    def evaluate(model: Any) -> None:
        with torch.no_grad():
            model(**toys.mine(toys.lm_batch(4)))

    rig.start()
    options = sampling.bf16(fsdp) if variant == "bf16" else {}
    if variant == "zero2":
        options = sampling.kept_after_forward(fsdp)
    return sampling.expect_training_unchanged(fsdp, evaluate, **options)


def _train_on_listed(model: Any, rows: toys.Batch) -> Any:
    @torch.no_grad()
    def evaluated() -> Any:
        model(**rows)
        return model

    optimizer = torch.optim.SGD(evaluated().parameters(), lr=0.1)
    for _ in range(2):
        model(**rows).loss.backward()
        evaluated().zero_grad()
        model(**rows).loss.backward()
        torch.nn.utils.clip_grad_norm_(evaluated().parameters(), 0.1)
        optimizer.step()
    return model


def list_after() -> str:
    """A new optimizer, `zero_grad` and clipping all list the parameters just after an evaluation."""
    rig.start()
    batch = toys.lm_batch(2 * rig.world())
    alone = _train_on_listed(toys.llama(use_cache=False).to(rig.device()), toys.on_device(batch))
    return reference.expect_weights(
        _train_on_listed(jobs.shard(2, toys.llama(use_cache=False)), toys.mine(batch)), alone
    )


def optimizer_on_copies(when: str) -> str:
    """The optimizer is given what `parameters()` lists while FSDP2 has something else in the shards' place."""
    rig.start()
    batch = toys.lm_batch(2 * rig.world())
    want, rows = reference.sgd(toys.llama(use_cache=False), batch, steps=2), toys.mine(batch)
    model = jobs.shard(2, toys.llama(use_cache=False), **({"reshard_after_forward": 2} if when == "subgroup" else {}))
    if when == "unshard":
        model.unshard()
    else:
        loss = model(**rows).loss
    parameters = list(model.parameters())
    if when == "freed":
        loss.backward()
    optimizer = torch.optim.SGD(parameters, lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        model(**rows).loss.backward()
        optimizer.step()
    return reference.expect_weights(model, want)


def _teacher_logits(teacher: Any, rows: toys.Batch, how: str) -> torch.Tensor:
    parameters = list(teacher.parameters())
    with torch.no_grad():
        for _ in range(2):
            teacher(**rows)
            for parameter in parameters:
                if how == "assigned":
                    parameter.data = parameter.data * 1.5
                else:
                    parameter.data.mul_(1.5)
        return teacher(**rows).logits


def teacher_update(fsdp: int, how: str) -> str:
    """A moving average is usually written through `.data`, between passes that no backward pass follows."""
    rig.start()
    rows = toys.mine(toys.lm_batch(2 * rig.world()))
    want = _teacher_logits(toys.llama(use_cache=False).to(rig.device()), rows, how)
    options = {"use_orig_params": how != "flat"} if fsdp == 1 else {"reshard_after_forward": False}
    gap = (_teacher_logits(jobs.shard(fsdp, toys.llama(use_cache=False), **options), rows, how) - want).abs().max()
    return rig.expect(gap < 1e-4, f"after an update of its weights the teacher's logits are off by {gap:.1e}")


MOVED = "differ from an undisturbed run"
CASES = [
    Case(evaluate_between, (1, "fp32"), fails_with=MOVED, proven_on=("latest", "v4.57", "oldest")),
    Case(evaluate_between, (2, "bf16"), fails_with=MOVED, proven_on=("latest", "v4.57"), needs=FSDP2),
    Case(evaluate_between, (1, "zero2"), fails_with=MOVED, proven_on=("latest",)),
    Case(evaluate_between, (2, "zero2"), fails_with=MOVED, proven_on=("latest",), needs=FSDP2),
    Case(list_after, fails_with="wrong: .*weights", proven_on=("latest", "v4.57"), needs=FSDP2),
    *(
        Case(
            optimizer_on_copies, (when,), fails_with="wrong: .*weights", proven_on=("latest",), needs=FSDP2, ranks=ranks
        )
        for when, ranks in {"unshard": 2, "freed": 2, "subgroup": 4}.items()
    ),
    *(
        Case(teacher_update, (1, how), fails_with="wrong: .*teacher", proven_on=("latest", "v4.57"))
        for how in ("in-place", "flat", "assigned")
    ),
    Case(teacher_update, (2, "in-place"), fails_with="wrong: .*teacher", proven_on=("latest", "v4.57"), needs=FSDP2),
]
