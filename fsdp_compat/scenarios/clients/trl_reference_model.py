"""A reference model that trl has sharded must give one process's logits, one layer at a time."""

import torch
import transformers as tf

from fsdp_compat import rig
from fsdp_compat.engine.versions import Range
from fsdp_compat.scenarios import jobs, sampling, toys, variants
from fsdp_compat.scenarios.case import FSDP2_TRAINER, Case


def reference_logits(loading: str) -> str:
    from accelerate import Accelerator
    from trl.models import prepare_fsdp

    jobs.launch(2, cpu_ram_efficient_loading=loading == "ram")
    accelerator, ids = Accelerator(), toys.tokens(2, seed=rig.rank()).to(rig.device())
    model = prepare_fsdp(tf.LlamaForCausalLM.from_pretrained(jobs.on_disk(toys.llama(tied=True))), accelerator)
    with torch.no_grad(), sampling.watching_shares(model) as shares:
        gap = (model(input_ids=ids).logits - sampling.build("llama")(input_ids=ids).logits).abs().max().item()
    rig.expect(gap < variants.tolerance(1e-5) and not model.training, f"logits differ from one process by {gap:.1e}")
    return rig.expect(max(shares) < 1, f"{max(shares):.0%} of the layers were gathered at once")


NEEDS = FSDP2_TRAINER | {"trl": Range("0.18")}
CASES = [
    Case(reference_logits, ("ram",), fails_with="KeyError: True", proven_on=("v4.57",), needs=NEEDS),
    Case(reference_logits, ("plain",), fails_with="100% of the layers", proven_on=("latest",), needs=NEEDS),
]
