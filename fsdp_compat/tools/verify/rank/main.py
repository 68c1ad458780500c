"""The life of one rank: stand in for what is missing or must not happen, watch, and run the script."""

import contextlib
import logging
import os
import pkgutil
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers as tf

from fsdp_compat import rig
from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.messages import logger
from fsdp_compat.engine.overriding import intercept
from fsdp_compat.engine.record import Original
from fsdp_compat.fsdp import dynamo
from fsdp_compat.rig import cpu_for_cuda, gpu_ranks
from fsdp_compat.tools.script import HOME, run_as_main
from fsdp_compat.tools.verify.plan import Plan
from fsdp_compat.tools.verify.rank import (
    blank_memory,
    float32,
    generation,
    heartbeat,
    isolation,
    loops,
    one_loss,
    perturbation,
    resuming,
    saving,
    script_code,
    shrinking,
    split_layers,
)
from fsdp_compat.tools.verify.rank.following import Follower
from fsdp_compat.tools.verify.rank.leading import Leader
from fsdp_compat.tools.verify.rank.watcher import Enough, Watcher
from fsdp_compat.tools.verify.records import Writer

_OWN_CODE = ("fsdp_compat.tools.verify", "fsdp_compat.rig", "fsdp_compat.scenarios")


def run(fields: dict[str, Any]) -> None:
    plan = Plan(**fields)
    writer = Writer(plan.folder, rig.rank())
    stood_in = cpu_for_cuda.stood_in
    _start_as_torchrun_would(plan)
    watcher = (Leader if plan.is_sharded else Follower)(plan, writer)
    generation.watch(watcher)
    saving.watch(watcher)
    blank_memory.enable()
    split_layers.leave_out_dropout(stood_in)
    resuming.arrange(watcher)
    isolation.enable(plan, writer, stood_in)
    if isinstance(watcher, Follower):
        one_loss.enable(watcher)
        if plan.perturbed:
            perturbation.enable(watcher.rounding, plan.perturbed)
    if plan.shrink:
        shrinking.enable(plan, stood_in)
    if plan.in_float32:
        float32.enable()
    script_code.enable(plan.is_sharded, keeps_assertions=bool(watcher.leader.merged("failed")))
    _note_patches(watcher)
    heartbeat.start(plan, watcher)
    _forget_hidden_packages(os.getcwd() if plan.words[0] == "-m" else os.path.dirname(os.path.realpath(plan.words[0])))
    try:
        _run_script(watcher)
    finally:
        writer.write("stood in", stood_in)
        writer.write("ended early", dict.fromkeys(loops.progress.ended_early))
        watcher.has_ended = True


def _run_script(watcher: Watcher) -> None:
    try:
        with contextlib.suppress(Enough):
            run_as_main(watcher.plan.words)
    except BaseException as raised:
        if isinstance(raised, SystemExit) and not raised.code:
            return
        # Launchers such as hydra turn an error into an exit status.
        error = (isinstance(raised, SystemExit) and raised.__context__) or raised
        stack = list(traceback.walk_tb(error.__traceback__))[::-1]
        watcher.writer.write("failed", {rig.rank(): heartbeat.describe(stack)})
        # The stand-in for CUDA is the innermost frame of any error that an operation of torch raises.
        frame, line = next(entry for entry in stack if entry[0].f_code.co_name != "__torch_function__")
        module = frame.f_globals.get("__name__", "")
        if module.startswith(_OWN_CODE) and module != loops.__name__ and not isinstance(error, FsdpCompatError):
            watcher.writer.write("facts", {"raised by verify": f"{module}:{line}"})
        raise error from None


def _start_as_torchrun_would(plan: Plan) -> None:
    os.environ.update(MASTER_PORT="29500", TMPDIR=str(Path(plan.folder, "tmp")), NCCL_SOCKET_IFNAME="lo")
    os.environ.update(GROUP_RANK="0", ROLE_RANK=os.environ["RANK"])
    tempfile.tempdir = None
    sys.path.insert(0, os.getcwd())
    (gpu_ranks if rig.has_gpu() else cpu_for_cuda).enable()
    dynamo.run_eagerly()
    tf.set_seed(1000 + rig.rank())  # processes that set no seed differ, and must do so alike in each run
    _keep_one_process_group()
    for name in ("spawn", "start_processes"):
        intercept(torch.multiprocessing, name, _spawn)


def _forget_hidden_packages(folder: str) -> None:
    """The script's own `datasets` comes before an installed one, which is imported here already."""
    own = {found.name for found in pkgutil.iter_modules([folder])} - {"fsdp_compat", *sys.stdlib_module_names}
    for name in [name for name in sys.modules if name.partition(".")[0] in own and folder != HOME]:
        del sys.modules[name]


def _keep_one_process_group() -> None:
    """It is never destroyed, since a rank may end before its peers."""
    destroyed: list[None] = []

    def init(original: Original, backend: Any = None, *args: Any, **kwargs: Any) -> None:
        if not destroyed or not dist.is_initialized():
            original(backend, **rig.rendezvous())

    intercept(dist, "init_process_group", init)
    intercept(dist, "destroy_process_group", lambda *args, **kwargs: destroyed.append(None))


def _spawn(original: Original, fn: Any, args: Any = (), nprocs: int = 1, *others: Any, **options: Any) -> None:
    """The ranks are there already, so each takes its own part."""
    if nprocs != rig.world():
        raise FsdpCompatError(f"the script spawns {nprocs} processes. Verify it with --ranks {nprocs}.")
    fn(rig.rank(), *args)


def _note_patches(watcher: Watcher) -> None:
    def note(record: Any) -> bool:
        if record.levelno == logging.INFO:
            watcher.writer.write("patches", dict([record.args]))
            watcher.writer.write("acted after", {record.args[0]: watcher.steps})
        return record.levelno > logging.INFO

    logger.setLevel(logging.INFO)
    logger.addFilter(note)
