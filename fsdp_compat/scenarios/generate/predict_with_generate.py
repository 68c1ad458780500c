"""Seq2SeqTrainer.predict must give one process's tokens, keep the weights and gather only what it uses."""

import torch

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, reference, sampling, toys
from fsdp_compat.scenarios.case import Case


def predict(fsdp: int) -> str:
    jobs.launch(fsdp)
    batch = {"input_ids": toys.tokens(4), "labels": toys.tokens(4, 8, seed=3)}
    alone = sampling.build("t5")
    trainer = jobs.trainer(toys.t5(), batch, seq2seq=True, max_steps=1, learning_rate=0, predict_with_generate=True)
    trainer.train()
    options = {"max_length": 6, "min_length": 6, "num_beams": 2, "no_repeat_ngram_size": 1}
    with sampling.watching_shares(trainer.model) as shares:
        result = trainer.predict(toys.rows_of(batch), **options)
    want = alone.generate(batch["input_ids"].to(rig.device()), **options)
    sampling.expect_same(result.predictions[:, :6].tolist(), want.tolist())
    with torch.no_grad():
        got, loss = result.metrics["test_loss"], alone(**toys.on_device(batch)).loss
    rig.expect(abs(got - loss) < 1e-3, f"the loss is {got}, and {loss} on one process")
    reference.expect_weights(trainer.model, alone, tolerance=1e-9)
    return rig.expect(max(shares) < 0.5, f"{max(shares):.0%} of the layers were gathered at once")


CASES = [Case(predict, (1,), fails_with="100% of the layers", proven_on=("latest", "v4.57"))]
