"""Saves on a cluster's disks: shared, separate, slow or under a quota, and with little memory."""

import datetime
import errno
import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate.utils import ProjectConfiguration

from fsdp_compat import rig
from fsdp_compat.engine.errors import FsdpCompatWarning
from fsdp_compat.features.checkpoints import folders, host_memory, spilling
from fsdp_compat.ranks.agreement import from_every_rank
from fsdp_compat.scenarios import reference, saving


def numbered_or_not(flags, run):
    project = ProjectConfiguration(str(run), automatic_checkpoint_naming="numbered" in flags, total_limit=1)
    return saving.Loop(flags, project_config=project), None if "numbered" in flags else str(run / "last")


def own_disk():
    (disk := rig.scratch() / f"node{rig.rank()}").mkdir()
    os.chdir(disk)


def shared_disk():
    """Whenever rank 1 has seen the mark, rank 0 gets time to remove it."""
    saving.launch(2, "")
    socket.gethostname, stat = lambda: f"node{rig.rank()}", os.stat

    def slowly(path, *args, **kwargs):
        is_mark = str(path).endswith(folders.MARKER)
        time.sleep(0.02 * (is_mark and rig.rank() == 0))
        found = stat(path, *args, **kwargs)
        time.sleep(0.15 * (is_mark and rig.rank() == 1))
        return found

    loop, folder = numbered_or_not("", rig.scratch())
    with mock.patch("os.stat", slowly):
        for _ in range(2):
            loop.train(1)
            loop.accelerator.save_state(folder)
    assert not [name for name in os.listdir(folder) if "unfinished" in name.lower()]
    loop.accelerator.load_state(folder)
    loop.expect_steps(2)


def test_machines_share_a_disk(on_ranks):
    on_ranks(shared_disk, nodes=2)


def one_name_for_two_machines():
    saving.launch(2, "")
    own_disk()
    loop = saving.Loop("")
    with mock.patch(
        "os.path.abspath", lambda path, real=os.path.abspath: "/last" if str(path) == "last" else real(path)
    ):
        for _ in range(2):
            loop.train(1)
            loop.accelerator.save_state("last")
            states = Path(f"last/random_states_{rig.rank()}.pkl")
            assert states.stat().st_size > 3, "the earlier save's file is still there"
            states.write_text("old")


def test_machines_with_one_host_name_and_separate_disks(on_ranks):
    on_ranks(one_name_for_two_machines, nodes=2)


def ended_on_one_machine():
    saving.launch(2, "")
    own_disk()
    options = {"output_dir": "out", "save_on_each_node": True}
    saving.checkpointed("", save_steps=1, **options)
    if rig.rank():
        Path("out/checkpoint-2/trainer_state.json").unlink()
    trainer = saving.trainer("", **options)
    with pytest.warns(FsdpCompatWarning, match="Resuming from out/checkpoint-1"):
        trainer.train(resume_from_checkpoint=True)
    reference.expect_weights(trainer.model, reference.adam(saving.build(""), saving.batch("")))


def test_a_resume_takes_what_every_machine_has_ended(on_ranks):
    on_ranks(ended_on_one_machine, nodes=2)


def used(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def saver(flags, run):
    """A call that trains a step and saves over the last save, and one that checks the save after so many steps."""
    if "trainer" in flags:
        options = {"output_dir": str(run), "max_steps": 1, "save_steps": 1, "save_strategy": "steps"}
        return lambda: saving.trainer(flags, **options).train(), lambda _: saving.expect_resumed(
            flags, run / "checkpoint-1"
        )
    loop, folder = numbered_or_not(flags, run)
    write = {  # in pieces, since safetensors itself needs room for a second copy of one file
        "pretrained": lambda: loop.model.save_pretrained(folder, max_shard_size="32KB"),
        "spilled": lambda: loop.model.save_pretrained(folder, max_shard_size="10KB"),
        "model": lambda: loop.accelerator.save_model(loop.model, folder, max_shard_size="32KB"),
    }.get(flags, lambda: loop.accelerator.save_state(folder))

    def check(steps):
        if flags in ("pretrained", "spilled", "model"):
            want = reference.adam(saving.build(""), saving.batch(""), steps).state_dict()
            assert reference.max_diff(saving.tensors_in(Path(folder)), want) < 1e-4
        else:
            loop.train(1)
            loop.accelerator.load_state(folder)
            loop.expect_steps(steps)

    return lambda: (loop.train(1), write()), check


def quota_by_errno():
    saving.launch(1, "")
    run, save, written = rig.scratch() / "run", torch.save, []
    step, check = saver("", run)
    step()
    quota = 1.5 * used(run)

    def within_quota(value, file, *args, **kwargs):
        save(value, file, *args, **kwargs)
        written.append(Path(file).name)
        if rig.rank() == 0 and used(run) > quota:
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    with mock.patch("torch.save", within_quota):
        with pytest.warns(FsdpCompatWarning, match="no room for a second copy"):
            step()
        written.clear()
        step()
    assert len(written) == len(set(written)), "a later save was written twice"
    check(3)


def test_a_quota(on_ranks):
    on_ranks(quota_by_errno)


def hidden_limit(flags, disk):
    """The writers' own errors, from a disk that holds one and a half saves and reports more."""
    saving.launch(2, flags)
    run = Path(disk, "run")
    step, check = saver(flags, run)
    step()
    saving.on_rank_0(lambda: os.posix_fallocate(*filler(disk, shutil.disk_usage(disk).free - used(run) // 2)))
    with mock.patch("shutil.disk_usage", lambda _: mock.Mock(free=2**40)):
        with pytest.warns(FsdpCompatWarning, match="no room for a second copy"):
            step()
    check(2)


def filler(disk, size):
    return os.open(f"{disk}/filler", os.O_WRONLY | os.O_CREAT), 0, size


@pytest.fixture
def small_disk(tmp_path):
    """A tmpfs in a mount namespace of its own, reached through the process that holds it."""
    script = f"mount -t tmpfs -o size=16m none {tmp_path} && echo mounted && cat"
    if not shutil.which("unshare"):
        pytest.skip("no unshare")
    with subprocess.Popen(["unshare", "-Urm", "sh", "-c", script], stdin=-1, stdout=-1) as holder:
        if not holder.stdout.readline():
            pytest.skip("no mount namespace can be made here")
        yield f"/proc/{holder.pid}/root{tmp_path}"


@pytest.mark.parametrize(
    "flags",
    [
        "sharded",
        *(
            pytest.param(flags, marks=pytest.mark.long)
            for flags in ("full", "numbered", "trainer", "pretrained", "spilled", "model")
        ),
    ],
)
def test_a_limit_that_the_disk_does_not_report(on_ranks, small_disk, flags):
    on_ranks(hidden_limit, flags, small_disk)


def flushed_first(flags):
    """When the earlier weights go, each file of the new save has been flushed, whichever machine wrote it."""
    saving.launch(1, flags)
    run, log = rig.scratch() / "run", rig.scratch() / "log"
    step, _ = saver(flags, run)
    step()
    dist.barrier()
    old = {file.stat().st_ino for file in run.rglob("*") if file.suffix in (".bin", ".safetensors")}
    held = [os.open(file, os.O_RDONLY) for file in run.rglob("*")]  # so that no inode's number is used again
    dist.barrier()

    def fsync(descriptor, real=os.fsync):
        time.sleep(0.01 * rig.rank())
        real(descriptor)
        if old <= {os.fstat(one).st_ino for one in held if os.fstat(one).st_nlink}:
            with log.open("a") as lines:
                print(json.dumps([rig.rank(), os.fstat(descriptor).st_ino]), file=lines)

    with mock.patch("os.fsync", fsync):
        if "rotation" in flags:
            options = {"output_dir": str(run), "save_total_limit": 1}
            saving.checkpointed(flags, **options)
        else:
            step()
    dist.barrier()
    flushed = [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []
    files = [file for file in run.rglob("*") if file.is_file()]
    assert files and not old & {file.stat().st_ino for file in files}
    if rig.rank() == 0 or flags != "pretrained":
        assert not [file for file in files if [rig.rank(), file.stat().st_ino] not in flushed]


@pytest.mark.parametrize(
    "flags",
    [
        "full",
        "trainer+rotation",
        *(pytest.param(flags, marks=pytest.mark.long) for flags in ("numbered", "trainer", "pretrained")),
    ],
)
def test_the_new_checkpoint_is_flushed_before_an_old_one_goes(on_ranks, flags):
    on_ranks(flushed_first, flags, nodes=2)


def slow_write(what):
    saving.launch(2, "sharded")
    step, check = saver("spilled" if what == "spill" else "sharded", rig.scratch() / "run")
    owner, name = (spilling, "as_bytes") if what == "spill" else (dcp.FileSystemWriter, what)
    real, delays = getattr(owner, name), [8 * (rig.rank() == 0)]

    def slowly(*args, **kwargs):
        time.sleep(delays.pop() if delays else 0)
        return real(*args, **kwargs)

    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=3))
    with mock.patch.object(owner, name, slowly):
        step()
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=60))
    assert rig.rank() or not delays
    check(1)


@pytest.mark.long
@pytest.mark.parametrize("what", ["spill", "write_data", "finish"])
def test_no_collective_waits_for_a_slow_write(on_ranks, what):
    on_ranks(slow_write, what)


def cgroups(folder, version, limit):
    """A job's step with no limit of its own, in a job that has one. It has used 3000 bytes, 1000 of them as cache."""
    files = {
        1: ("4:memory:/job/step\n0::/\n", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_", 2**63),
        2: ("0::/job/step\n", "", "memory.max", "memory.current", "", "max"),
    }
    membership, mount, limit_file, usage_file, prefix, unlimited = files[version]
    for group, value in (("job/step", unlimited), ("job", limit)):
        (place := folder / mount / group).mkdir(parents=True, exist_ok=True)
        (place / limit_file).write_text(f"{value}\n")
        (place / usage_file).write_text("3000\n")
        (place / "memory.stat").write_text(f"{prefix}active_file 400\n{prefix}inactive_file 600\nshmem 7\n")
    (folder / "cgroup").write_text(membership)
    return mock.patch.multiple(host_memory, MEMBERSHIP=folder / "cgroup", CGROUPS=folder)


@pytest.mark.parametrize("version", [1, 2])
def test_a_containers_limit_counts(tmp_path, version):
    with cgroups(tmp_path, version, 10_000):
        assert host_memory.available() == 8000


def in_a_small_container(fsdp):
    saving.launch(fsdp, "")
    step, check = saver("tied+scalar", rig.scratch() / "run")
    with cgroups(Path(tempfile.mkdtemp(dir=rig.scratch())), 2, 10_000):
        with mock.patch.object(spilling, "as_bytes", wraps=spilling.as_bytes) as spilled:
            step()
    count = len(list(saving.build("tied+scalar").parameters()))
    assert from_every_rank(spilled.call_count >= 3 * count - 2) == [True, False]  # the weights and two moments
    check(1)


@pytest.mark.parametrize("fsdp", [1, pytest.param(2, marks=pytest.mark.long)])
def test_a_full_checkpoint_beyond_the_memory_limit_waits_on_the_disk(on_ranks, fsdp):
    on_ranks(in_a_small_container, fsdp)


def test_a_spill_may_be_larger_than_memory_and_swap(tmp_path):
    with spilling.Spill(tmp_path, size=1000, file_size=10) as spill:
        spill._file.seek(2 * (psutil.virtual_memory().total + psutil.swap_memory().total))  # a hole takes no room
        spill.put("last", torch.arange(5))
        assert spill.tensors()["last"].tolist() == [0, 1, 2, 3, 4]
