"""GKD takes the step that the divergence from the teacher, as a mean over all tokens, gives on one process."""

import copy
from typing import Any

import torch

from fsdp_compat import rig
from fsdp_compat.engine.versions import Range
from fsdp_compat.scenarios import jobs, reference, toys
from fsdp_compat.scenarios.case import Case


def own_mean(student_logits: Any, teacher_logits: Any, **_: Any) -> Any:
    ours, theirs = student_logits.log_softmax(-1), teacher_logits.log_softmax(-1)
    return (theirs.exp() * (theirs - ours)).sum(-1).mean()


def distill(fsdp: int, *flags: str) -> str:
    import datasets
    import transformers as tf
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    jobs.launch(fsdp)
    student, teacher = toys.llama(use_cache=False), toys.llama(use_cache=False, initializer_range=0.2).to(rig.device())
    batch, alone = toys.lm_batch(2 * rig.world()), copy.deepcopy(student).to(rig.device())
    ours, theirs = (one(batch["input_ids"].to(rig.device())).logits[:, :-1].log_softmax(-1) for one in (alone, teacher))
    (theirs.detach().exp() * (theirs.detach() - ours)).sum(-1).mean().backward()
    torch.optim.SGD(alone.parameters(), lr=0.1).step()
    options = jobs.arguments(2 * rig.world(), max_steps=1, optim="sgd", learning_rate=0.1, bf16=False)
    rows = {key: value.tolist() for key, value in (batch | {"attention_mask": batch["labels"] * 0 + 1}).items()}
    trainer = GKDTrainer(
        model=student,
        teacher_model=teacher,
        args=GKDConfig(**options, lmbda=0.0, beta=0.0, gradient_checkpointing=False),
        data_collator=tf.default_data_collator,
        train_dataset=datasets.Dataset.from_dict(rows),
        processing_class=toys.tokenizer(),
    )
    if "own-mean" in flags:
        trainer.generalized_jsd_loss = own_mean
    trainer.train()
    return reference.expect_weights(trainer.model, alone)


CASES = [Case(distill, (2,), fails_with="wrong: .*weights", proven_on=("latest",), needs={"trl": Range("1.0")})]
