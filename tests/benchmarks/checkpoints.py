"""Times accelerate's save_state and load_state on stock libraries and with the patches.

python tests/benchmarks/checkpoints.py [--layers N] [--width N] [--ranks N] [--repeats N]
"""

import argparse
import itertools
import shutil
import statistics
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2]))

import fsdp_compat
from fsdp_compat.rig.launcher import Job, Launcher


def measure(fsdp: int, form: str, layers: int, width: int, repeats: int) -> dict[str, list[list[float]]]:
    """The seconds of each call, stock and patched. The two take turns, so that a drifting machine hits both."""
    import torch
    import torch.distributed as dist
    from accelerate import Accelerator

    from fsdp_compat import rig
    from fsdp_compat.scenarios import jobs, toys

    jobs.launch(fsdp, state_dict_type=f"{form.upper()}_STATE_DICT")
    accelerator, model = Accelerator(), toys.llama(layers=layers, width=width)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    accelerator.backward(model(**toys.mine(toys.lm_batch(rig.world()))).loss)
    optimizer.step()  # a filled optimizer makes stock read its state too

    def seconds(call, name: str) -> float:
        dist.barrier()
        start = time.perf_counter()
        call(str(rig.scratch() / name))
        dist.barrier()
        return time.perf_counter() - start

    times: dict[str, list[list[float]]] = {"save": [[], []], "load": [[], []]}
    for number in range(repeats):
        for side in (0, 1)[:: 1 if number % 2 else -1]:
            fsdp_compat.apply() if side else fsdp_compat.undo()
            for name, sides in times.items():
                sides[side].append(seconds(getattr(accelerator, f"{name}_state"), f"{side}-{number}"))
            if rig.rank() == 0:
                shutil.rmtree(rig.scratch() / f"{side}-{number}")
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in (("layers", 8), ("width", 512), ("ranks", 2), ("repeats", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    with Launcher() as launcher:
        for fsdp, form in itertools.product((1, 2), ("full", "sharded")):
            arguments = fsdp, form, options.layers, options.width, options.repeats
            outcome = launcher.run(Job("checkpoints:measure", arguments, ranks=options.ranks, timeout=3600))
            if not outcome.right:
                sys.exit(f"{outcome.log}\n{outcome}")
            for call, sides in outcome.values[0].items():
                stock, patched = map(statistics.median, sides)
                print(
                    f"FSDP{fsdp} {form:8}{call}: stock {stock:.2f} s, patched {patched:.2f} s, x{patched / stock:.2f}"
                )


if __name__ == "__main__":
    main()
