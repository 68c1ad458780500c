"""Times `generate` on stock FSDP2, inside `fsdp_compat.gathered` and on the unsharded model, in one job.

    python tests/benchmarks/gathered.py [--model NAME] [--tokens N] [--ranks N] [--repeats N]

Exits 1 unless `gathered`, counting its gather, is 6 times as fast as stock and within 1.2 times the unsharded time.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[2]))

import fsdp_compat
from fsdp_compat.rig.launcher import Job, Launcher

PROMPT = "Write a long story about a lighthouse keeper."
SPEEDUP, OVERHEAD = 6, 1.2


def measure(name: str, tokens: int, repeats: int) -> dict[str, float]:
    import torch.distributed as dist
    import transformers as tf

    from fsdp_compat import rig
    from fsdp_compat.scenarios import jobs

    def load() -> Any:
        return tf.AutoModelForCausalLM.from_pretrained(name).float().to(rig.device()).eval()

    def generate(model: Any, count: int = tokens) -> list[Any]:
        return model.generate(**prompt, do_sample=False, min_new_tokens=count, max_new_tokens=count).tolist()

    def generate_gathered() -> list[Any]:
        with fsdp_compat.gathered(sharded):
            return generate(sharded)

    def timed(run: Callable[[], list[Any]]) -> float:
        dist.barrier()
        start = time.perf_counter()
        output = run()
        rig.synchronize()
        dist.barrier()
        rig.expect(output == want, "the tokens differ from the unsharded model's")
        return time.perf_counter() - start

    rig.start()
    prompt = tf.AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt").to(rig.device())
    whole, sharded = load(), jobs.shard(2, load())
    want = generate(whole)
    generate(sharded, 2)
    pairs = [(timed(generate_gathered), timed(lambda: generate(whole))) for _ in range(repeats)]

    fsdp_compat.undo()
    stock = jobs.shard(2, load())
    generate(stock, 2)
    gathered, unsharded = map(statistics.median, zip(*pairs, strict=True))
    return {"stock FSDP2": timed(lambda: generate(stock)), "gathered": gathered, "unsharded": unsharded}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=5, help="of the two fast runs, which alternate")
    options = parser.parse_args()
    arguments = (options.model, options.tokens, options.repeats)
    with Launcher() as launcher:
        job = Job("gathered:measure", arguments, ranks=options.ranks, timeout=3600, collective_timeout=600)
        outcome = launcher.run(job)
    if not outcome.right:
        sys.exit(f"{outcome.log}\n{outcome}")

    seconds = outcome.values[0]
    print(f"{options.model}, {options.ranks} ranks on {outcome.backend}, {options.tokens} new tokens")
    for run, value in seconds.items():
        print(f"{run:12}{value:8.2f} s")
    speedup, overhead = seconds["stock FSDP2"] / seconds["gathered"], seconds["gathered"] / seconds["unsharded"]
    print(f"gathered is {speedup:.1f} times as fast as stock (target: at least {SPEEDUP})")
    print(f"gathered takes {overhead:.2f} times the unsharded time (target: at most {OVERHEAD})")
    return int(speedup < SPEEDUP or overhead > OVERHEAD)


if __name__ == "__main__":
    sys.exit(main())
