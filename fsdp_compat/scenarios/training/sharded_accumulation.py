"""Between the batches of an accumulated step a rank holds only its share of the gradients."""

from typing import Any

import transformers as tf

from fsdp_compat import rig
from fsdp_compat.fsdp import units
from fsdp_compat.fsdp.states import param_groups
from fsdp_compat.scenarios import jobs, reference, toys
from fsdp_compat.scenarios.case import FSDP2_ACCELERATE, FSDP2_TRAINER, Case


def gradients_held(model: Any) -> int:
    """How many gradient values this rank holds."""
    found = units.units(model)
    held = [unit._flat_param.grad for unit in filter(units.is_fsdp1, found)]
    groups: set[Any] = {
        group for unit in filter(units.is_fsdp2, found) for group in param_groups(unit._get_fsdp_state())
    }
    for param in (param for group in groups for param in group.fsdp_params):
        shard = param.sharded_param.grad
        held += [param._unsharded_param.grad, None if shard is None else shard.to_local()]
    return sum(gradient.numel() for gradient in held if gradient is not None)


def accumulate(fsdp: int, route: str) -> str:
    jobs.launch(fsdp)
    model, batch = toys.llama(), toys.lm_batch(2 * rig.world())
    want, size, held = reference.sgd(model, batch), model.num_parameters(), []
    if route == "trainer":

        class Gauge(tf.TrainerCallback):
            def on_substep_end(self, *args: Any, **kwargs: Any) -> None:
                held.append(gradients_held(trainer.model_wrapped))

        options: dict[str, Any] = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
        trainer = jobs.trainer(model, batch, max_steps=1, optim="sgd", learning_rate=0.1, **options)
        trainer.add_callback(Gauge)
        trainer.train()
        model = trainer.model_wrapped
    else:
        accelerator, model, optimizer = jobs.prepare(model, gradient_accumulation_steps=2)
        for half in range(2):
            with accelerator.accumulate(model):
                accelerator.backward(model(**{key: rows[half, None] for key, rows in toys.mine(batch).items()}).loss)
                held.append(gradients_held(model))
                optimizer.step()
                optimizer.zero_grad()
    share = max(held) / size
    figure = rig.expect(0 < share < 1.05 / rig.world(), f"a rank holds {share:.0%} of the gradients")
    reference.expect_weights(model, want)
    return figure


WHOLE = "holds 100%"
CASES = [
    Case(accumulate, (1, "accelerate"), fails_with=WHOLE, proven_on=("latest", "oldest")),
    Case(accumulate, (1, "trainer"), fails_with=WHOLE, proven_on=("v4.57",)),
    Case(accumulate, (2, "accelerate"), fails_with=WHOLE, proven_on=("v4.57",), needs=FSDP2_ACCELERATE, ranks=3),
    Case(accumulate, (2, "trainer"), fails_with=WHOLE, proven_on=("latest",), needs=FSDP2_TRAINER),
]
