"""Under Trainer, the router loss weighs what it weighs on one process."""

from fsdp_compat import rig
from fsdp_compat.engine.versions import Range
from fsdp_compat.scenarios import jobs, reference, toys
from fsdp_compat.scenarios.case import FSDP2_TRAINER, Case
from fsdp_compat.scenarios.training.recorded_outputs import mixture


def train(fsdp: int) -> str:
    jobs.launch(fsdp)
    model = mixture("mixtral", output_router_logits=True, router_aux_loss_coef=1.0)
    # The router loss is not a sum over rows, so every rank gets the same one.
    batch = {key: row.repeat(rig.world(), 1) for key, row in toys.lm_batch(1).items()}
    want = reference.sgd(model, batch)
    trainer = jobs.trainer(
        model, batch, max_steps=1, optim="sgd", learning_rate=0.1, average_tokens_across_devices=True
    )
    trainer.train()
    return reference.expect_weights(trainer.model_wrapped, want)


CASES = [
    Case(train, (1,), fails_with="weights differ", proven_on=("v4.57",), needs={"transformers": Range("4.49")}),
    Case(train, (2,), fails_with="weights differ", proven_on=("latest",), needs=FSDP2_TRAINER),
]
