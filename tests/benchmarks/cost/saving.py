"""The host memory and the time that loading, saving and resuming take."""

import contextlib
import ctypes
import gc
import itertools
import threading
from collections.abc import Iterator

import psutil

from fsdp_compat.rig.launcher import Launcher
from tests.benchmarks import checkpoints
from tests.benchmarks.cost.figure import SIDES, Figure, from_pairs, result_of

TARGETS = {"sharded save": 0.25, "sharded resume": 0.25, "save_pretrained in tenths": 0.3, "save_model in tenths": 0.3}


def added_memory(fsdp: int, is_patched: bool) -> dict[str, float]:
    """On rank 0, over the model's size. Pages of files do not count, since the system can drop them."""
    import torch
    from accelerate import Accelerator

    from fsdp_compat import rig
    from fsdp_compat.scenarios import jobs, toys

    def own() -> int:
        held = psutil.Process().memory_info()
        return held.rss - held.shared

    @contextlib.contextmanager
    def watching(stage: str) -> Iterator[None]:
        def watch() -> None:
            while not done.wait(0.002):
                peaks[stage] = max(peaks.get(stage, 0), (own() - before) / size)

        gc.collect()
        before, done = own(), threading.Event()
        threading.Thread(target=watch, daemon=True).start()
        yield
        done.set()

    ctypes.CDLL(None).mallopt(-3, 1 << 17)  # a freed tensor goes back to the system at once
    jobs.launch(fsdp, state_dict_type="SHARDED_STATE_DICT")
    accelerator, model, peaks = Accelerator(), toys.llama(layers=12, width=768, use_cache=False), {}
    size, folder = 4 * model.num_parameters(), str(rig.scratch() / "state")
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    model(**toys.mine(toys.lm_batch(rig.world()))).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    with watching("sharded save"):
        accelerator.save_state(folder)
    with watching("sharded resume"):
        accelerator.load_state(folder)
    with watching("save_pretrained in tenths"):
        state = None if is_patched else accelerator.get_state_dict(model)
        options = {"state_dict": state, "max_shard_size": size // 10, "is_main_process": accelerator.is_main_process}
        accelerator.unwrap_model(model).save_pretrained(rig.scratch() / "final", **options)
    del state, options
    with watching("save_model in tenths"):
        accelerator.save_model(model, rig.scratch() / "model", max_shard_size=size // 10)
    return peaks


def host_memory() -> Iterator[Figure]:
    with Launcher() as launcher:
        for fsdp in (1, 2):
            stock, patched = (result_of(launcher, added_memory, fsdp, not env, env=env) for env in SIDES.values())
            for stage, at_most in TARGETS.items():
                yield Figure(f"FSDP{fsdp} {stage}, added / model", patched[stage], at_most, f"stock {stock[stage]:.2f}")


def times() -> Iterator[Figure]:
    with Launcher() as launcher:
        for fsdp, form in itertools.product((1, 2), ("full", "sharded")):
            for call, sides in result_of(launcher, checkpoints.measure, fsdp, form, 8, 512, 11).items():
                yield from_pairs(f"FSDP{fsdp} {form} {call}_state, patched / stock", *sides, 1.05)
