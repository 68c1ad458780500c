"""Times healthy steps with the patches for unused parameters and skipped units off and on, in turns within one job.

    python tests/benchmarks/unused_parameters.py [--layers N] [--width N] [--tokens N] [--ranks N] [--steps N]

Every rank does the same here, so that the stock step works too. Each model stands for one level of cost.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[2]))

import fsdp_compat
from fsdp_compat.rig.launcher import Job, Launcher

PATCHES = ("unused-parameters", "unused-parameters-fsdp1", "skipped-units", "skipped-units-fsdp1")
MODELS = {
    "plain": "a Llama that uses every parameter",
    "unused": "with a head that no rank uses",
    "towers": "with a second tower, which every rank runs",
    "routed": "declared to skip units at any time",
}
WARM_UP_STEPS = 4


def build(kind: str, layers: int, width: int) -> Any:
    from torch import nn

    from fsdp_compat.scenarios import toys

    model = toys.llama(layers=layers, width=width, use_cache=False)
    if kind == "unused":
        model.spare_head = nn.Linear(width, 2)
    if kind == "towers":
        model.tower = nn.Sequential(nn.Sequential(nn.Linear(width, width)))
        model.model.embed_tokens.register_forward_hook(lambda module, args, output: model.tower(output))
    model.fsdp_skips_units = kind == "routed"
    return model


def compare(fsdp: int, kind: str, layers: int, width: int, tokens: int, steps: int) -> tuple[float, float, int]:
    """The seconds of a step with the patches off, the ratio of on to off, and the all-reduces that a step gains."""
    import torch
    import torch.distributed as dist

    from fsdp_compat import rig
    from fsdp_compat.scenarios import jobs, toys

    model = build(kind, layers, width)
    model = jobs.shard(fsdp, model, *toys.blocks(model), torch.nn.Sequential)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    ids, all_reduce, calls = toys.tokens(1, tokens).to(rig.device()), dist.all_reduce, []

    def counted(*args: Any, **kwargs: Any) -> Any:
        calls.append(args)
        return all_reduce(*args, **kwargs)

    def step(on: bool) -> tuple[float, int]:
        (fsdp_compat.apply if on else fsdp_compat.undo)(*PATCHES)
        calls.clear()
        dist.barrier()
        start = time.perf_counter()
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        rig.synchronize()
        return time.perf_counter() - start, len(calls)

    dist.all_reduce = counted
    for _ in range(WARM_UP_STEPS):
        step(on=True)
    turns = [{on: step(on) for on in (number % 2 == 0, number % 2 == 1)} for number in range(steps)]
    ratio = statistics.median(turn[True][0] / turn[False][0] for turn in turns)
    return statistics.median(turn[False][0] for turn in turns), ratio, turns[-1][True][1] - turns[-1][False][1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"layers": 8, "width": 512, "tokens": 256, "ranks": 2, "steps": 20}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    print("FSDP    off ms   on / off   added all-reduces   model")
    with Launcher() as launcher:
        for fsdp in (1, 2):
            for kind, description in MODELS.items():
                arguments = (fsdp, kind, options.layers, options.width, options.tokens, options.steps)
                outcome = launcher.run(Job("unused_parameters:compare", arguments, ranks=options.ranks, timeout=3600))
                if not outcome.right:
                    sys.exit(f"{outcome.log}\n{outcome}")
                seconds, ratio, added = outcome.values[0]
                print(f"{fsdp:4}{1000 * seconds:10.1f}{ratio:11.3f}{added:20}   {description}", flush=True)


if __name__ == "__main__":
    main()
