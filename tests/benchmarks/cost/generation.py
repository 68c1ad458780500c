"""The time of an unedited `generate` under FSDP2, with `gather-for-generate` on and off."""

import statistics
import time
from collections.abc import Iterator
from unittest import mock

import fsdp_compat
from fsdp_compat.rig.launcher import Launcher
from tests.benchmarks.cost.figure import Figure, result_of

MODEL, TOKENS, PAIRS = "HuggingFaceTB/SmolLM2-135M-Instruct", 64, 3


def measure() -> dict[str, float]:
    import torch.distributed as dist
    import transformers as tf

    from fsdp_compat import rig
    from fsdp_compat.features.generate import memory_budget
    from fsdp_compat.fsdp import devices
    from fsdp_compat.scenarios import jobs

    def load():
        return tf.AutoModelForCausalLM.from_pretrained(MODEL).float().to(rig.device()).eval()

    def seconds(model, count: int = TOKENS) -> float:
        dist.barrier()
        start = time.perf_counter()
        tokens = model.generate(**prompt, do_sample=False, min_new_tokens=count, max_new_tokens=count).tolist()
        dist.barrier()
        rig.expect(tokens == wanted.setdefault(count, tokens), "the tokens differ from the unsharded model's")
        return time.perf_counter() - start

    rig.start()
    prompt = tf.AutoTokenizer.from_pretrained(MODEL)("Write a long story.", return_tensors="pt").to(rig.device())
    fsdp_compat.apply(memory_budget.ID)
    whole, sharded, wanted = load(), jobs.shard(2, load()), {}
    seconds(whole, 2), seconds(sharded, 2)
    unsharded, on = map(
        statistics.median, zip(*[(seconds(whole), seconds(sharded)) for _ in range(PAIRS)], strict=True)
    )
    with mock.patch.object(devices, "free_bytes", lambda _: 4 * whole.num_parameters() / 2 / memory_budget.SAFE_SHARE):
        half = seconds(sharded)
    fsdp_compat.undo(memory_budget.ID)
    off = seconds(sharded)
    fsdp_compat.undo()
    stock = jobs.shard(2, load())
    seconds(stock, 2)
    return {"unsharded": unsharded, "on": on, "half": half, "off": off, "stock": seconds(stock)}


def figures() -> Iterator[Figure]:
    with Launcher() as launcher:
        took = result_of(launcher, measure)
    for run, against, at_most in (("on", "unsharded", 1.25), ("half", "stock", 0.65), ("off", "stock", 1.05)):
        detail = f"{took[run]:.1f} s and {took[against]:.1f} s"
        yield Figure(f"generate, {run} / {against}", took[run] / took[against], at_most, detail)
