"""Under mixed precision the model gets the exact number of tokens in the batch."""

import dataclasses

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, toys
from fsdp_compat.scenarios.case import FSDP2_TRAINER, Case


def count(fsdp: int) -> str:
    jobs.launch(fsdp)
    model, labels, seen = toys.llama(layers=1), toys.tokens(2, length=131), []
    labels[:, 0] = labels[0, 1] = -100  # leaves 259 tokens, which bf16 cannot hold

    def note_count(module: object, args: object, kwargs: dict[str, int]) -> None:
        seen.append(int(kwargs["num_items_in_batch"]))

    model.model.register_forward_pre_hook(note_count, with_kwargs=True)
    batch = {"input_ids": toys.tokens(2, length=131), "labels": labels}
    trainer = jobs.trainer(model, batch, max_steps=1, bf16=True, average_tokens_across_devices=True)
    plugin = trainer.accelerator.state.fsdp_plugin
    plugin.mixed_precision_policy = dataclasses.replace(plugin.mixed_precision_policy)  # the user's own rounds inputs
    trainer.train()
    got = seen[0]
    return rig.expect(got == 259, f"the loss is divided by {got} for 259 tokens")


CASES = [
    Case(
        count,
        (fsdp,),
        fails_with="divided by 260",
        proven_on=("latest",),
        needs=FSDP2_TRAINER,
        not_with={"fp16": "it is in bf16"},
    )
    for fsdp in (1, 2)
]
