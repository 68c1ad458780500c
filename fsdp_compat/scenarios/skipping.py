"""Jobs in which some ranks skip whole units, for FSDP1 and FSDP2 alike."""

import copy

import torch

from fsdp_compat import rig
from fsdp_compat.engine.versions import Range
from fsdp_compat.scenarios import jobs, reference, toys, uneven_use
from fsdp_compat.scenarios.case import COLLECTIVES_DIFFER

LLAVA = {"transformers": Range("4.45")}  # takes one placeholder for each patch of an image
APART = f"{COLLECTIVES_DIFFER}|differ from one process"  # units of one size pass for each other


def text_only_ranks(fsdp: int, *flags: str) -> str:
    model = uneven_use.llava()
    if "projector" in flags:  # a rank with no image then has nothing to train
        for name, param in model.named_parameters():
            param.requires_grad_("projector" in name)
    return uneven_use.train(fsdp, model, uneven_use.layers_of(model), uneven_use.llava_inputs, 10, *flags)


def experts_as_units(fsdp: int, *flags: str) -> str:
    blocks: set[type] = {uneven_use.Mixture, uneven_use.Expert}
    return uneven_use.train(fsdp, uneven_use.Routed(), blocks, uneven_use.routed_inputs, 8, *flags)


def text_only_evaluation(fsdp: int, *flags: str) -> str:
    """No backward pass follows, and the weights must still gather afterwards."""
    rig.start()
    alone = uneven_use.llava().to(rig.device()).eval()
    model = jobs.shard(fsdp, copy.deepcopy(alone), *uneven_use.layers_of(alone), **uneven_use.options(fsdp, flags))
    with torch.no_grad():
        batches = [toys.on_device(uneven_use.llava_inputs(number, rig.rank())) for number in range(9)]
        gap = max((model(**batch).logits - alone(**batch).logits).abs().max().item() for batch in batches)
    reference.expect_weights(model, alone)
    return rig.expect(gap < 1e-5, f"logits differ from one process by {gap:.1e}")
