"""evaluate and predict before train must be right, and leave training as it would have been."""

from typing import Any

import torch

from fsdp_compat import rig
from fsdp_compat.fsdp.units import is_unit
from fsdp_compat.scenarios import jobs, reference, sampling, toys, variants
from fsdp_compat.scenarios.case import FSDP2_TRAINER, PEFT, READS_SHARD, Case


def evaluate_then_train(fsdp: int, kind: str) -> str:
    # Without original parameters, a frozen base needs peft's wrap policy.
    jobs.launch(fsdp, use_orig_params=kind != "lora", activation_checkpointing=kind == "checkpointing")
    name = "lora" if kind == "lora" else "llama"
    batch = toys.lm_batch(2 * rig.world())
    with torch.no_grad():
        alone = sampling.build(name)(**toys.on_device(batch))
    model = sampling.build(name)
    model.config.use_cache = False
    torch._dynamo.config.disable = True  # the wrapper matters here, and tracing is slow
    compiled: dict[str, Any] = {"torch_compile": True, "torch_compile_backend": "eager"} if kind == "compile" else {}
    trainer = jobs.trainer(model, batch, **compiled)
    loss = trainer.evaluate()["eval_loss"]
    rig.expect(
        abs(loss - alone.loss) < variants.tolerance(1e-4), f"the loss is {loss}, and {alone.loss} on one process"
    )
    logits = torch.as_tensor(trainer.predict(toys.rows_of(batch)).predictions)
    rig.expect(
        torch.allclose(logits.float(), alone.logits.cpu(), atol=variants.tolerance(1e-4)), "predict gives other logits"
    )
    trainer.train()
    known = trainer.accelerator._models
    rig.expect(len(known) == 1 and is_unit(known[0]), "accelerate no longer knows the model, and cannot clip")
    return reference.expect_weights(known[0], reference.adam(sampling.build(name), batch))


UNPREPARED = f"no attribute 'param_groups'|{READS_SHARD}"
CASES = [
    Case(evaluate_then_train, (1, "llama"), fails_with=f"{UNPREPARED}|no longer knows", proven_on=("latest", "v4.57")),
    Case(evaluate_then_train, (1, "compile"), fails_with="no longer knows", proven_on=("v4.57",)),
    Case(evaluate_then_train, (1, "lora"), fails_with=UNPREPARED, proven_on=("latest",), needs=PEFT),
    Case(evaluate_then_train, (2, "llama"), fails_with="optimizer", proven_on=("v4.57", "v4.54"), needs=FSDP2_TRAINER),
    Case(
        evaluate_then_train,
        (2, "checkpointing"),
        fails_with="optimizer",
        proven_on=("v4.57",),
        needs=FSDP2_TRAINER,
        ranks=3,
    ),
]
