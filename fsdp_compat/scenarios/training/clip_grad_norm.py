"""Clipping any list of parameters uses and returns the norm that one process finds."""

import copy
from typing import Any

import torch

from fsdp_compat import rig
from fsdp_compat.engine.versions import Range
from fsdp_compat.scenarios import jobs, reference, toys, uneven_use, variants
from fsdp_compat.scenarios.case import FSDP2, FSDP2_ACCELERATE, FSDP2_TRAINER, Case


def chosen(model: Any, which: str) -> list[Any]:
    params = list(model.parameters())
    if which == "reversed":
        return params[::-1]
    if which == "with-gradient":  # under FSDP1 one rank holds all of the last norm, and the others get an empty list
        return [p for name, p in model.named_parameters() if p.grad is not None and "model.norm" in name]
    return [param for param in params if param.requires_grad]


def clip(fsdp: int, route: str, which: str, *flags: str) -> str:
    if route == "accelerate":
        jobs.launch(fsdp)
    else:
        rig.start()
    model, batch = toys.llama(), toys.lm_batch(rig.world())
    model.model.embed_tokens.requires_grad_("flat" in flags)
    if "scalar" in flags:  # FSDP2 leaves it whole
        model.scale = torch.nn.Parameter(torch.tensor(2.0))
    alone, order = copy.deepcopy(model).to(rig.device()), "inf" if "inf" in flags else 2
    if route == "accelerate":
        accelerator, model, _ = jobs.prepare(model)
    else:
        model = jobs.shard(fsdp, model, **uneven_use.options(fsdp, flags))

    def step(model: Any, batch: toys.Batch, clipper: Any) -> float:
        getattr(clipper, "backward", torch.Tensor.backward)(model(**batch).loss * getattr(model, "scale", 1))
        norm = clipper.clip_grad_norm_(chosen(model, which), 1e-3, float(order))
        torch.optim.SGD(model.parameters(), lr=1.0, foreach=False).step()
        return norm.item()

    want = step(alone, toys.on_device(batch), torch.nn.utils)
    got = step(model, toys.mine(batch), accelerator if route == "accelerate" else torch.nn.utils)
    figure = rig.expect(
        abs(got / want - 1) < variants.tolerance(1e-4), f"the norm is {got:.4f}, and {want:.4f} on one process"
    )
    reference.expect_weights(model, alone, tolerance=1e-6)
    return figure


def offloaded_in_trainer() -> str:
    """Trainer's own arguments start no back end for the host."""
    rig.start()
    model, batch = toys.llama(use_cache=False), toys.lm_batch(2 * rig.world())
    alone = copy.deepcopy(model).to(rig.device())
    alone(**toys.on_device(batch)).loss.backward()
    torch.nn.utils.clip_grad_norm_(alone.parameters(), 0.1)
    torch.optim.SGD(alone.parameters(), lr=1.0).step()
    options: dict[str, Any] = {"optim": "sgd", "learning_rate": 1.0, "max_steps": 1, "max_grad_norm": 0.1}
    trainer = jobs.trainer(model, batch, fsdp="full_shard offload", **options)
    trainer.train()
    return reference.expect_weights(trainer.model, alone)


NORM, HYBRID = "the norm is", {"torch": Range("2.4")}
CASES = [
    Case(clip, (1, "accelerate", "trainable"), fails_with=NORM, proven_on=("latest", "v4.57", "oldest")),
    Case(clip, (2, "accelerate", "trainable"), fails_with=NORM, proven_on=("v4.57",), needs=FSDP2_ACCELERATE),
    Case(clip, (1, "accelerate", "reversed"), fails_with="must match|ambiguous", proven_on=("latest",)),
    Case(clip, (1, "raw", "with-gradient"), fails_with=NORM, proven_on=("latest",), ranks=3),
    Case(clip, (1, "raw", "trainable", "flat", "inf"), fails_with=NORM, proven_on=("v4.44",)),
    Case(clip, (1, "raw", "trainable", "hybrid"), fails_with=NORM, proven_on=("latest",), needs=HYBRID, ranks=4),
    Case(clip, (2, "raw", "trainable", "scalar"), fails_with=NORM, proven_on=("v4.57",), needs=FSDP2),
    Case(
        offloaded_in_trainer,
        fails_with="No backend type associated with device type cpu",
        proven_on=("latest",),
        needs=FSDP2_TRAINER,
        needs_device=True,
    ),
]
