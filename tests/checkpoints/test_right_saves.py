"""Saves and loads that work on stock libraries work with the import. Each runs both ways."""

import datetime
import errno
import os
import shutil
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers as tf
from accelerate.utils import save_fsdp_model
from torch import nn

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, reference, saving, toys, tricky, uneven_use


def slow_disk(call):
    """Rank 0's last write outlasts the timeout of a collective."""
    saving.launch(1, "")
    trainer, done, save = saving.trainer("", max_steps=1), rig.scratch() / "done", torch.save
    trainer.train()
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=3))

    def slowly(value, file, *args, **kwargs):
        time.sleep(5 * (rig.rank() == 0 and str(file).endswith(("training_args.bin", "optimizer.bin"))))
        save(value, file, *args, **kwargs)

    with mock.patch("torch.save", slowly):
        (trainer.save_model if call == "model" else trainer.accelerator.save_state)(str(rig.scratch() / "final"))
    if rig.rank() == 0:
        done.touch()
    while not done.exists():
        time.sleep(0.1)


def passing_error(call):
    """One rank's nth `makedirs` fails once. The job catches the OSError and saves again."""
    saving.launch(2, "")
    loop, folder, calls, makedirs = saving.Loop(""), str(rig.scratch() / "state"), [], os.makedirs
    loop.train(1)

    def failing(*args, **kwargs):
        calls.append(args)
        if rig.rank() == 1 and len(calls) == call:
            raise OSError(errno.EIO, "Input/output error")
        makedirs(*args, **kwargs)

    with mock.patch("os.makedirs", failing):
        try:
            loop.accelerator.save_state(folder)
        except OSError as error:
            assert error.errno == errno.EIO
            loop.accelerator.save_state(folder)
    dist.barrier()
    loop.train(1)
    loop.accelerator.load_state(folder)
    loop.expect_steps(1)


def missing_checkpoint():
    saving.launch(1, "")
    with pytest.raises(FileNotFoundError):
        saving.Loop("").accelerator.load_state(str(rig.scratch()))


def nearly_full_disk():
    saving.launch(1, "")
    loop, folder, save = saving.Loop(""), rig.scratch() / "state", torch.save

    def in_place_only(value, file, *args, **kwargs):
        assert ".unfinished" not in str(file), "there is no room for a second copy"
        save(value, file, *args, **kwargs)

    with mock.patch("torch.save", in_place_only), mock.patch.object(shutil, "disk_usage", lambda _: mock.Mock(free=9)):
        for _ in range(2):
            loop.train(1)
            loop.accelerator.save_state(str(folder))
            dist.barrier()
    loop.accelerator.load_state(str(folder))
    loop.expect_steps(2)


def state_dict_hook_on_every_rank(fsdp):
    saving.launch(fsdp, "")
    trainer, calls = saving.trainer("", max_steps=1), []
    trainer.model.register_state_dict_pre_hook(lambda *_: calls.append(dist.barrier()))
    trainer.train()
    trainer.save_model(str(rig.scratch() / "final"))
    trainer.accelerator.save_state(str(rig.scratch() / "state"))
    assert len(calls) == 2
    saving.expect_saved(rig.scratch() / "final", reference.adam(saving.build(""), saving.batch(""), 1))


def hooks_on_rank_0_alone():
    saving.launch(2, "")
    loop, calls, folder = saving.Loop(""), [], str(rig.scratch() / "state")
    if rig.rank() == 0:
        loop.accelerator.register_save_state_pre_hook(lambda models, weights, given: calls.append(given))
        loop.model.register_state_dict_pre_hook(lambda *_: None)
    for _ in range(2):
        loop.train(1)
        loop.accelerator.save_state(folder)
        loop.accelerator.get_state_dict(loop.model)
    assert calls == [folder] * 2 * (rig.rank() == 0)
    loop.accelerator.load_state(folder)
    loop.expect_steps(2)


def load_hook_edits_the_weights():
    def halve(state, prefix, *_):
        state[f"{prefix}weight"] = state[f"{prefix}weight"] / 2

    saving.launch(1, "")
    loop, want = saving.Loop(""), reference.adam(saving.build(""), saving.batch(""), 1)
    loop.train(1)
    loop.accelerator.save_state(str(rig.scratch() / "state"))
    dist.barrier()
    loop.model.lm_head._register_load_state_dict_pre_hook(halve)
    loop.accelerator.load_state(str(rig.scratch() / "state"))
    want.lm_head.weight.data /= 2
    reference.expect_weights(loop.model, want)


class OwnFiles(tf.Trainer):
    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, state_dict)
        dist.barrier()  # this release calls it on every rank

    def _save_optimizer_and_scheduler(self, output_dir):
        save_fsdp_model(self.accelerator.state.fsdp_plugin, self.accelerator, self.model, output_dir)
        torch.save(self.optimizer.state_dict(), f"{output_dir}/mine-{rig.rank()}.pt")

    def _load_optimizer_and_scheduler(self, checkpoint):
        if checkpoint:
            self.optimizer.load_state_dict(torch.load(f"{checkpoint}/mine-{rig.rank()}.pt"))


def own_files():
    saving.launch(1, "")
    with mock.patch.object(tf, "Trainer", OwnFiles):
        saving.expect_resumed("", saving.checkpointed(""))


def override_gets_the_real_folder():
    """So a checkpoint that Trainer replaces cannot be written under another name first."""
    seen = []

    class Recording(tf.Trainer):
        def _save_optimizer_and_scheduler(self, output_dir):
            seen.append(output_dir)
            super()._save_optimizer_and_scheduler(output_dir)

    saving.launch(1, "")
    with mock.patch.object(tf, "Trainer", Recording):
        saving.checkpointed("")
        checkpoint = saving.checkpointed("")
    assert set(seen) == {str(checkpoint)}


def open_log_beside_the_state():
    """So the folder that `save_state` replaces cannot wait under another name."""
    saving.launch(1, "")
    loop, folder = saving.Loop(""), rig.scratch() / "run"
    folder.mkdir(exist_ok=True)
    with (folder / f"log{rig.rank()}").open("w", buffering=1) as log:
        for step in range(3):
            loop.train(1)
            loop.accelerator.save_state(str(folder))
            print(step, file=log)
    assert (folder / f"log{rig.rank()}").read_text().split() == ["0", "1", "2"]


def rank_0_saves_alone():
    rig.start()
    model = jobs.shard(1, toys.llama(), **uneven_use.options(1, ("no-shard",)))
    if rig.rank() == 0:
        model.module.save_pretrained(rig.scratch() / "final")
    saving.expect_saved(rig.scratch() / "final", toys.llama())


def inner_model():
    jobs.launch(2, transformer_cls_to_wrap="Block")
    outer = nn.Sequential(toys.llama(), tricky.Block())
    accelerator, model, _ = jobs.prepare(outer)
    state = {name[2:]: value for name, value in accelerator.get_state_dict(model).items() if name.startswith("0.")}
    if rig.rank() == 0:
        outer[0].save_pretrained(rig.scratch() / "final", state_dict=state)
    saving.expect_saved(rig.scratch() / "final", toys.llama())


def linked_part(name):
    """A part of the checkpoint is a link to another disk, and each save writes through it."""
    saving.launch(2, "" if name.endswith(".bin") else "sharded")
    loop, folder, elsewhere = saving.Loop(""), rig.scratch() / "state", rig.scratch() / "elsewhere"
    if rig.rank() == 0:
        folder.mkdir()
        (folder / name).symlink_to(elsewhere)
        if not name.endswith(".bin"):
            elsewhere.mkdir()
    replace = Path.replace

    def within_a_disk(file, target):
        if target.parent.resolve() == elsewhere.resolve():
            raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
        return replace(file, target)

    for _ in range(2):
        loop.train(1)
        with mock.patch.object(Path, "replace", within_a_disk):
            loop.accelerator.save_state(str(folder))
        dist.barrier()
    assert (folder / name).is_symlink() and elsewhere.exists()
    loop.train(1)
    loop.accelerator.load_state(str(folder))
    loop.expect_steps(2)


def trainer_saves_over_a_link():
    saving.launch(2, "")
    file = saving.checkpointed("") / "optimizer.bin"
    if rig.rank() == 0:
        file.symlink_to(file.rename(rig.scratch() / "elsewhere"))
    dist.barrier()
    saving.checkpointed("")
    assert file.is_symlink()


def no_new_threads():
    """Python 3.12 starts none in an atexit handler."""
    saving.launch(2, "")
    loop, folder = saving.Loop(""), str(rig.scratch() / "state")
    loop.train(1)
    with mock.patch("threading.Thread.start", side_effect=RuntimeError("can't create new thread")):
        loop.accelerator.save_state(folder)
    dist.barrier()
    loop.train(1)
    loop.accelerator.load_state(folder)
    loop.expect_steps(1)


JOBS = [
    (slow_disk, "model"),
    (slow_disk, "state"),
    (passing_error, 1),
    (passing_error, 2),
    (missing_checkpoint,),
    (nearly_full_disk,),
    (state_dict_hook_on_every_rank, 1),
    (hooks_on_rank_0_alone,),
    (load_hook_edits_the_weights,),
    (own_files,),
    (override_gets_the_real_folder,),
    (open_log_beside_the_state,),
    (rank_0_saves_alone,),
    (inner_model,),
    (linked_part, "optimizer.bin"),
    (linked_part, "optimizer_0"),
    (trainer_saves_over_a_link,),
    (no_new_threads,),
]


@pytest.mark.parametrize("job", JOBS, ids=lambda job: "-".join([job[0].__name__, *map(str, job[1:])]))
def test_it_stays_right(on_ranks, job):
    for disabled in ("all", ""):
        on_ranks(*job, env={"FSDP_COMPAT_DISABLE": disabled}, collective_timeout=20)
