"""Times a training step with FSDP_COMPAT_GUARD off and on, in jobs that alternate.

    python tests/benchmarks/guard.py [--layers N] [--width N] [--ranks N] [--steps N] [--rounds N]

The guard costs a fixed time for each collective, so a tiny model shows that time and a wide one its share of a step.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2]))

from fsdp_compat.rig.launcher import Job, Launcher

WARM_UP_STEPS = 4


def step_seconds(fsdp: int, layers: int, width: int, steps: int) -> float:
    import torch

    from fsdp_compat import rig
    from fsdp_compat.scenarios import jobs, toys

    model = jobs.shard(fsdp, toys.llama(layers=layers, width=width))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    batch, seconds = toys.mine(toys.lm_batch(8 * rig.world())), []
    for _ in range(WARM_UP_STEPS + steps):
        start = time.perf_counter()
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        rig.synchronize()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[WARM_UP_STEPS:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--width", type=int, nargs="+", default=[32, 512])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    collectives = 3 * options.layers + 2  # two gathers and a reduction for a layer; the root is gathered once

    def measure(fsdp: int, width: int, guard: int) -> float:
        arguments, env = (fsdp, options.layers, width, options.steps), {"FSDP_COMPAT_GUARD": str(guard)}
        outcome = launcher.run(Job("guard:step_seconds", arguments, ranks=options.ranks, env=env, timeout=3600))
        if not outcome.right:
            sys.exit(f"{outcome.log}\n{outcome}")
        return 1000 * outcome.values[0]

    print(f"Llama, {options.layers} layers, {options.ranks} ranks, {collectives} collectives a step")
    print("FSDP  width    off ms     on ms   ratio   added ms a collective")
    with Launcher() as launcher:
        for fsdp in (1, 2):
            for width in options.width:
                pairs = [(measure(fsdp, width, 0), measure(fsdp, width, 1)) for _ in range(options.rounds)]
                off, on = map(statistics.median, zip(*pairs, strict=True))
                print(f"{fsdp:4}{width:7}{off:10.1f}{on:10.1f}{on / off:8.2f}{(on - off) / collectives:24.2f}")


if __name__ == "__main__":
    main()
