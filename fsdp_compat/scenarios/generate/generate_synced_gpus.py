"""Ranks that stop at different lengths must each get the tokens that one process gets."""

import contextlib
import functools
from typing import Any

import torch
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

from fsdp_compat import rig
from fsdp_compat.engine.versions import Range
from fsdp_compat.scenarios import jobs, toys
from fsdp_compat.scenarios.case import COLLECTIVES_DIFFER, FSDP2, Case

MODES: list[dict[str, Any]] = [{}, {"do_sample": True}, {"num_beams": 3}]


def uneven(fsdp: int, synced: str) -> str:
    rig.start()
    ids = toys.tokens(2, seed=rig.rank()).to(rig.device())
    ids[0, :3] = 0  # a left-padded batch
    options = {"attention_mask": (ids != 0).long(), "max_new_tokens": 3 + 4 * rig.rank(), "eos_token_id": None}

    def tokens(model: Any, **more: Any) -> list[Any]:
        torch.manual_seed(rig.rank())
        return [model.generate(ids, **options, **mode, **more).tolist() for mode in MODES]

    want = tokens(toys.llama().to(rig.device()).eval())
    model = jobs.shard(fsdp, toys.llama().eval())
    with torch.no_grad():
        model(input_ids=ids)
    with FSDP.summon_full_params(model, recurse=False) if fsdp == 1 else contextlib.nullcontext():
        got = tokens(model, **({"synced_gpus": True} if synced == "explicit" else {}))
    return rig.expect(got == want, f"greedy, sampling and beams give one process's tokens: {got == want}")


def seq2seq_trainer() -> str:
    jobs.launch(1)
    batch = {"input_ids": toys.tokens(4), "labels": toys.tokens(4, 8, seed=3)}
    length = 3 + 4 * rig.rank()
    options = {"max_new_tokens": length, "min_new_tokens": length}
    want = toys.llama().to(rig.device()).eval().generate(toys.mine(batch)["input_ids"], **options)
    training = toys.lm_batch(4)
    trainer = jobs.trainer(
        toys.llama(), training, seq2seq=True, max_steps=1, learning_rate=0, predict_with_generate=True
    )
    trainer.train()
    inputs = {"input_ids": toys.mine(batch)["input_ids"], "attention_mask": torch.ones_like(want[:, :12])}
    with FSDP.summon_full_params(trainer.model_wrapped.eval(), recurse=False, writeback=False):
        got = trainer.prediction_step(trainer.model_wrapped, inputs, prediction_loss_only=False, **options)[1]
    same = torch.equal(got[:, : want.shape[1]], want)
    return rig.expect(same, f"one process's tokens: {same}")


GATHERS_NOTHING = {"transformers": Range(fixed="4.46.0")}  # later trainers summon the weights themselves
OUT_OF_STEP = f"{COLLECTIVES_DIFFER}|must match the size"
case = functools.partial(Case, also_without=("sharded-generate", "predict-with-generate"))
CASES = [
    case(uneven, (1, "default"), fails_with=OUT_OF_STEP, proven_on=("v4.45", "v4.44"), hangs=True),
    case(uneven, (2, "default"), fails_with=OUT_OF_STEP, proven_on=("v4.45",), hangs=True, needs=FSDP2),
    case(uneven, (1, "explicit"), fails_with="must match the size", proven_on=("v4.45",), ranks=3),
    case(seq2seq_trainer, fails_with=OUT_OF_STEP, proven_on=("v4.45",), hangs=True, needs=GATHERS_NOTHING),
]
