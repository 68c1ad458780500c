"""The memory and the time of `export` on sharded checkpoints, against `accelerate merge-weights`."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from fsdp_compat.rig.launcher import Launcher
from tests.benchmarks.cost.figure import Figure, from_pairs, result_of

MODELS = {"tiny": (1, 32), "400 MB": (3, 1536), "4 GB": (42, 1536)}  # layers and width
PAIRS = 5
_QUIET = os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}


def write(layers: int, width: int) -> int:
    """Save a Llama's shards as accelerate does, and return its bytes."""
    import torch
    import torch.distributed.checkpoint as dcp

    from fsdp_compat import rig
    from fsdp_compat.scenarios import jobs, toys

    with torch.device("meta"):
        model = toys.llama(layers=layers, width=width, vocab_size=9216)
    if rig.rank() == 0:
        model.config.architectures = [type(model).__name__]
        model.config.save_pretrained(rig.scratch())
    state = jobs.shard(2, model).to_empty(device=rig.device()).state_dict()
    for tensor in state.values():
        tensor.to_local().uniform_()
    dcp.save({"model": state}, checkpoint_id=rig.scratch() / "pytorch_model_fsdp_0")
    return sum(4 * tensor.numel() for tensor in state.values())


def run(words: list[str], checkpoint: Path) -> tuple[float, int]:
    """The seconds and the peak resident bytes of a fresh process, pages of mapped files included."""
    out, peak = checkpoint.with_name("out"), 0
    os.sync()  # or it would pay for the writes of the one before
    start = time.perf_counter()
    process = psutil.Popen(
        [sys.executable, "-m", *words, checkpoint / "pytorch_model_fsdp_0", out], stdout=subprocess.DEVNULL, env=_QUIET
    )
    while process.poll() is None:
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.005)
    seconds = time.perf_counter() - start
    if process.returncode:
        sys.exit(f"{' '.join(words)} failed")
    shutil.rmtree(out)
    return seconds, peak


def figures() -> Iterator[Figure]:
    ours, theirs = ["fsdp_compat", "export"], ["accelerate.commands.accelerate_cli", "merge-weights"]
    with tempfile.TemporaryDirectory() as scratch:
        folders = {name: Path(scratch, name) for name in MODELS}
        with Launcher() as launcher:
            sizes = {name: result_of(launcher, write, *MODELS[name], scratch=str(folders[name])) for name in MODELS}
        floor, small = (run(ours, folders[name])[1] for name in ("tiny", "400 MB"))
        merged, exported = zip(
            *([run(words, folders["4 GB"]) for words in (theirs, ours)] for _ in range(PAIRS)), strict=True
        )
    large, merging = (max(peak for _, peak in runs) for runs in (exported, merged))
    peaks = (
        f"peaks of {floor / 1e6:.0f}, {small / 1e6:.0f} and {large / 1e6:.0f} MB; merge-weights {merging / 1e6:.0f} MB"
    )
    yield Figure("export, added memory / 4 GB checkpoint", (large - floor) / sizes["4 GB"], 0.25, peaks)
    yield Figure("export, peak at 4 GB / peak at 400 MB", large / small, 1.1, f"checkpoints of {sizes} bytes")
    yield from_pairs(
        "export / merge-weights, time", *([seconds for seconds, _ in runs] for runs in (merged, exported)), 1
    )
