"""Whatever an FSDP1 policy picks, the model must be sharded by block and train as it does on one process."""

import functools
from typing import Any

import torch
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import wrap

from fsdp_compat import rig
from fsdp_compat.engine.versions import Range
from fsdp_compat.scenarios import jobs, reference, toys, tricky
from fsdp_compat.scenarios.case import READS_SHARD, Case


def policy(name: str) -> Any:
    if name == "size":
        return functools.partial(wrap.size_based_auto_wrap_policy, min_num_params=1000)
    return wrap.ModuleWrapPolicy([tricky.Layer if name == "layer" else tricky.Block])


def raw(model_name: str, policy_name: str, *flags: str) -> str:
    rig.start()
    model = tricky.build(model_name)
    want = reference.sgd(model, tricky.batch(), steps=2)
    options = {"use_orig_params": "flat" not in flags, "device_id": rig.device()}
    if "meta" in flags:
        with torch.device("meta" if rig.rank() else "cpu"):
            model = tricky.build(model_name)
        options |= {
            "sync_module_states": True,
            "param_init_fn": lambda m: m.to_empty(device=rig.device(), recurse=False),
        }
    model = FSDP(model, auto_wrap_policy=policy(policy_name), **options)
    tricky.train(model)
    saved = reference.max_diff(model.state_dict(), reference.weights(want))
    figure = tricky.expect_sharded_and_right(model, want)
    rig.expect(saved < 1e-4, f"the state dict differs from one process by {saved:.1e}")
    return figure


def dora() -> str:
    """peft's policy makes a unit of `lora_A`, and DoRA reads that weight from outside."""
    jobs.launch(1)
    model, batch = toys.lora(toys.llama(tied=True), use_dora=True), toys.lm_batch(4)
    want = reference.adam(model, batch)
    trainer = jobs.trainer(model, batch)
    trainer.train()
    return tricky.expect_sharded_and_right(trainer.model_wrapped, want, blocks=2)


EVERYWHERE = ("latest", "v4.57", "oldest")
STOCK = ("split-tie-error",)  # it would stop the wraps that split a tie
CASES = [
    Case(raw, ("tied-head", "size", "flat"), fails_with="weights differ", proven_on=EVERYWHERE, also_without=STOCK),
    Case(raw, ("fused", "size"), fails_with="mat2|size mismatch|self must be", proven_on=EVERYWHERE),
    Case(raw, ("tied-blocks", "class"), fails_with=READS_SHARD, proven_on=("latest",), ranks=3, also_without=STOCK),
    Case(raw, ("tied-blocks", "class", "flat", "meta"), fails_with="one trainable parameter", proven_on=("latest",)),
    Case(raw, ("shared-module", "size"), fails_with=READS_SHARD, proven_on=("latest",)),
    Case(raw, ("bypass", "class"), fails_with=READS_SHARD, proven_on=("latest",)),
    Case(raw, ("class-test", "class"), fails_with="weights differ", proven_on=("latest", "v4.57")),
    Case(raw, ("two-dtypes", "layer", "flat"), fails_with="uniform dtype", proven_on=EVERYWHERE),
    Case(dora, fails_with="IndexError", proven_on=("latest",), needs={"peft": Range("0.12")}),
]
