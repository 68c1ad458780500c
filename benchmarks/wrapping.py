"""Times the choice of blocks and units on models of 2,000 and 20,000 modules.

    python benchmarks/wrapping.py

Exits 1 if a module of the large model costs over three times as much as one of the small. Quadratic work gives ten.
"""

import gc
import sys
import time
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).resolve().parents[1]))

from fsdp_compat.scenarios import tricky
from fsdp_compat.toolkit.wrapping.blocks import block_classes
from fsdp_compat.toolkit.wrapping.fsdp1 import Picks
from fsdp_compat.toolkit.wrapping.plan import WrapPlan

SIZES, REPEATS, LIMIT = (2_000, 20_000), 3, 3.0


def seconds(modules: int) -> float:
    """The worst case: every block reads a child's weight, all blocks share another, and every module is offered."""
    with torch.device("meta"):
        model = tricky.Net()
        model.layers = torch.nn.ModuleList(tricky.Fused() for _ in range(modules // 4))
    for layer in model.layers:
        layer.down.weight = model.layers[0].down.weight
    start = time.process_time()
    block_classes(model)
    picks = Picks(WrapPlan(model, wrappers=True), {})
    offer = picks.recorder()
    for module in picks.plan.tree.bottom_up[:-1]:
        offer(module)
    picks.units()
    return time.process_time() - start


def main() -> int:
    gc.disable()  # as timeit does
    costs = []
    for modules in SIZES:
        best = min(seconds(modules) for _ in range(REPEATS))
        costs.append(best / modules)
        print(f"{modules:6} modules: {best:.2f} s, {1e6 * costs[-1]:.0f} us each")
    print(f"cost a module, large over small: {costs[1] / costs[0]:.2f} (limit {LIMIT})")
    return int(costs[1] > LIMIT * costs[0])


if __name__ == "__main__":
    sys.exit(main())
