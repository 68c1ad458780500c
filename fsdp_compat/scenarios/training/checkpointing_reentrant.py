"""Reentrant gradient checkpointing must train as on one process where the layers' weights lie in an outer unit."""

import transformers as tf

from fsdp_compat.engine.versions import Range
from fsdp_compat.scenarios import jobs, reference, toys
from fsdp_compat.scenarios.case import FSDP2_TRAINER, READS_SHARD, Case


def under_trainer(policy: str, *flags: str) -> str:
    jobs.launch(1, auto_wrap_policy=policy, min_num_params=1500)
    model, batch = toys.llama(use_cache=False), toys.lm_batch(4)
    want = reference.adam(model, batch)
    reentrant = {"use_reentrant": True}
    trainer = jobs.trainer(model, batch, gradient_checkpointing=True, gradient_checkpointing_kwargs=reentrant)
    if "evaluated" in flags:  # Trainer turns checkpointing on in train(), after FSDP's first forward pass
        trainer.evaluate()
    trainer.train()
    return reference.expect_weights(trainer.model_wrapped, want)


def deberta(fsdp: int) -> str:
    jobs.launch(fsdp)
    tf.set_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    still = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    relative = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8}
    config = tf.DebertaV2Config(vocab_size=toys.VOCAB, pooler_hidden_size=32, **shape, **still, **relative)
    model, ids = tf.DebertaV2ForSequenceClassification(config), toys.tokens(4)
    batch, reentrant = {"input_ids": ids, "labels": ids[:, 0] % 2}, {"use_reentrant": True}
    want = reference.adam(model, batch)
    trainer = jobs.trainer(model, batch, gradient_checkpointing=True, gradient_checkpointing_kwargs=reentrant)
    trainer.train()
    return reference.expect_weights(trainer.model_wrapped, want)


BY_KEYWORD = {"transformers": Range("4.53")}
CASES = [
    Case(
        under_trainer, ("SIZE_BASED_WRAP",), fails_with="must match the size", proven_on=("latest", "v4.57", "oldest")
    ),
    Case(deberta, (1,), fails_with="storage of size 0", proven_on=("latest", "v4.57"), needs=BY_KEYWORD),
    Case(deberta, (2,), fails_with="graph a second time", proven_on=("latest",), needs=FSDP2_TRAINER | BY_KEYWORD),
    Case(under_trainer, ("NO_WRAP", "evaluated"), fails_with=READS_SHARD, proven_on=("latest", "v4.45")),
]
