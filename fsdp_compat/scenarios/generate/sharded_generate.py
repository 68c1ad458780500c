"""generate on a sharded model must return one process's tokens, by any route, and leave training alone."""

import dataclasses
from typing import Any
from unittest import mock

import torch
import transformers as tf

from fsdp_compat import rig
from fsdp_compat.engine.versions import Range
from fsdp_compat.scenarios import jobs, reference, sampling, toys
from fsdp_compat.scenarios.case import BF16, COLLECTIVES_DIFFER, FSDP2, FSDP2_TRAINER, PEFT, READS_SHARD, Case


def raw(fsdp: int, kind: str) -> str:
    """Before any forward pass, with ranks that stop at different lengths."""
    rig.start()
    model = sampling.build(kind).requires_grad_()
    jobs.shard(fsdp, model)  # FSDP1's wrapper is dropped, as in `FSDP(model).generate(...)`
    return sampling.expect_same(sampling.samples(model, kind), sampling.samples(sampling.build(kind), kind))


def unwrapped(fsdp: int, kind: str) -> str:
    jobs.launch(fsdp)
    want = sampling.samples(reference.sgd(sampling.build(kind), toys.lm_batch(4)))
    accelerator, model, optimizer = jobs.prepare(sampling.build(kind))
    accelerator.backward(model(**toys.mine(toys.lm_batch(4))).loss)
    optimizer.step()
    return sampling.expect_same(sampling.samples(accelerator.unwrap_model(model)), want)


def in_callback(fsdp: int) -> str:
    """Between the backward pass and the step, where a copy left behind would be stale at once."""
    jobs.launch(fsdp)
    batch, seen = toys.lm_batch(4), []

    class Sample(tf.TrainerCallback):
        def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
            if state.global_step == 2:
                seen.extend(sampling.samples(model))

    trainer = jobs.trainer(sampling.build("llama"), batch)
    trainer.add_callback(Sample())
    trainer.train()
    sampling.expect_same(seen, sampling.samples(reference.adam(sampling.build("llama"), batch, 2)))
    return reference.expect_weights(trainer.model, reference.adam(sampling.build("llama"), batch))


def last_position(fsdp: int) -> str:
    """Rank 0 finishes on the model's last position, so it cannot go on running with the others."""
    rig.start()
    torch.manual_seed(0)
    config = tf.GPT2Config(vocab_size=toys.VOCAB, n_embd=32, n_layer=2, n_head=4, n_positions=16, eos_token_id=None)
    model = tf.GPT2LMHeadModel(config).to(rig.device()).eval()
    ids = toys.tokens(2, 2 if rig.rank() else 14).to(rig.device())
    want = model.generate(ids, max_length=16, pad_token_id=0).tolist()
    return sampling.expect_same(jobs.shard(fsdp, model).generate(ids, max_length=16, pad_token_id=0).tolist(), want)


def long_audio(fsdp: int) -> str:
    """Whisper generates once for each window, and the ranks' recordings differ in length."""
    rig.start()
    model = sampling.build("whisper")
    model.generation_config.no_timestamps_token_id = toys.VOCAB - 2
    model.generation_config._from_model_config = False
    audio = torch.cat([toys.speech(1) + window for window in range(2 + 2 * rig.rank())], dim=-1).to(rig.device())
    options = {"return_timestamps": True, "max_new_tokens": 4}
    want = model.generate(audio, **options).tolist()
    return sampling.expect_same(jobs.shard(fsdp, model).generate(audio, **options).tolist(), want)


def interrupted(fsdp: int) -> str:
    """Under bf16 and inference mode, rank 1 fails inside a layer at every stage of a step."""

    def generate(model: Any) -> None:
        failed, mlp = False, model.model.layers[1].mlp
        # A hook of the user's might hold a collective, and would keep the ranks in step as on stock.
        forward = KeyError("a fault of the user's") if rig.rank() == 1 else mlp.forward
        with mock.patch.object(mlp, "forward", side_effect=forward), torch.inference_mode():
            try:
                model.generate(**sampling.prompt())
            except KeyError:
                failed = True
        rig.expect(failed == (rig.rank() == 1), "the error must reach rank 1 alone")

    rig.start()
    return sampling.expect_training_unchanged(fsdp, generate, **sampling.bf16(fsdp))


FLAT = f"{READS_SHARD}|died with status -11"  # older torch reads freed memory
VISION = {"transformers": Range("4.47")}
CASES = [
    Case(raw, (1, "llama"), fails_with=FLAT, proven_on=("latest", "v4.57", "v4.45", "oldest")),
    Case(raw, (2, "t5"), fails_with=FLAT, proven_on=("latest", "v4.57", "v4.45"), needs=FSDP2),
    Case(raw, (1, "t5"), fails_with=FLAT, proven_on=("latest", "v4.44"), ranks=3),
    Case(raw, (1, "whisper"), fails_with=FLAT, proven_on=("latest", "v4.45")),
    Case(
        raw,
        (2, "llava"),
        fails_with=COLLECTIVES_DIFFER,
        proven_on=("latest", "v4.57"),
        needs=FSDP2 | VISION,
        also_without=("skipped-units",),
        hangs=True,
    ),
    Case(unwrapped, (1, "lora"), fails_with=FLAT, proven_on=("latest", "v4.45"), needs=PEFT),
    Case(unwrapped, (2, "lora"), fails_with=FLAT, proven_on=("latest", "v4.57"), needs=FSDP2_TRAINER | PEFT),
    Case(
        in_callback,
        (1,),
        fails_with=FLAT,
        proven_on=("latest",),
        needs={"transformers": Range("4.45")},
        not_with={"fp16": "rounding changes the tokens"},
    ),
    Case(last_position, (2,), fails_with="IndexError", proven_on=("latest",), needs=FSDP2),
    Case(long_audio, (2,), fails_with=FLAT, proven_on=("latest", "v4.57"), needs=FSDP2),
    Case(interrupted, (1,), fails_with=FLAT, proven_on=("latest", "v4.44"), needs=BF16, hangs=True),
    Case(interrupted, (2,), fails_with=COLLECTIVES_DIFFER, proven_on=("latest", "v4.57"), needs=FSDP2, hangs=True),
]
# call-a-part would gather for each module that generate calls.
CASES = [dataclasses.replace(case, also_without=(*case.also_without, "call-a-part")) for case in CASES]
