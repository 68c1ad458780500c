"""What the released commits offered still works: their examples, names, patch ids, checkpoints and unfinished saves."""

import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers as tf
from accelerate.utils import ProjectConfiguration

import fsdp_compat
import stacks
from fsdp_compat import FsdpCompatError, rig
from fsdp_compat.scenarios import jobs, reference, saving, toys

FIRST, SECOND = "11e4cb5", "04c864c"
UPGRADE_STEPS = {
    "from fsdp_compat.scenarios import rig": "from fsdp_compat import rig",
    "from fsdp_compat.selftest import rig": "from fsdp_compat import rig",
    "fsdp_compat.toolkit.ranks": "fsdp_compat.ranks.agreement",
}
LONG = pytest.mark.long


def environment(package):
    return os.environ | {"PYTHONPATH": str(package), "OMP_NUM_THREADS": "1"}


def python(*arguments, package):
    command = ["timeout", "600", sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=package, env=environment(package), text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def example(script, *arguments):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    return python(*torchrun, upgraded(script), *arguments, package=stacks.ROOT)


class Release:
    """A checkout of a released commit. Its ranks start on first use, and run the jobs of released_writer.py."""

    def __init__(self, commit, folder):
        self.commit, self.folder, self._writer = commit, folder, None
        archive = subprocess.run(["git", "archive", commit], cwd=stacks.ROOT, capture_output=True)
        assert archive.returncode == 0, f"this test needs a clone with its history: {archive.stderr}"
        subprocess.run(["tar", "-xC", folder], input=archive.stdout, check=True)
        shutil.copy(Path(__file__).with_name("released_writer.py"), folder)

    def write(self, scratch, job, *arguments, is_killed=False):
        if self._writer is None:
            command, pipes = (
                [sys.executable, "released_writer.py"],
                {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE},
            )
            self._writer = subprocess.Popen(command, cwd=self.folder, env=environment(self.folder), text=True, **pipes)
        print(json.dumps([job, arguments, str(scratch)]), file=self._writer.stdin, flush=True)
        is_right, detail, log = json.loads(self._writer.stdout.readline())
        assert "status -9" in detail if is_killed else is_right, f"{detail}\n{log}"

    def close(self):
        if self._writer is not None:
            self._writer.communicate(timeout=60)


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    found = {commit: Release(commit, tmp_path_factory.mktemp(commit)) for commit in (FIRST, SECOND)}
    yield found
    for one in found.values():
        one.close()


@pytest.fixture(params=[FIRST, SECOND])
def release(releases, request):
    return releases[request.param]


def upgraded(script):
    """Take the changelog's steps for imports."""
    text = script.read_text()
    for old, new in UPGRADE_STEPS.items():
        text = text.replace(old, new)
    script.write_text(text)
    return script


@pytest.mark.parametrize("release", [pytest.param(FIRST, marks=LONG), SECOND], indirect=True)
def test_its_finetune_example_runs(release, tmp_path):
    tokenizer = tf.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    for part in (tokenizer, toys.llama(tied=True, vocab_size=len(tokenizer))):
        part.save_pretrained(tmp_path / "small")
    printed = example(release.folder / "examples/finetune.py", "--model", tmp_path / "small", "--out", tmp_path / "out")
    assert "the reloaded model gives the same loss and the same tokens" in printed


@pytest.mark.parametrize("release", [FIRST, pytest.param(SECOND, marks=LONG)], indirect=True)
def test_its_mamba2_example_runs(release):
    assert "No findings." in example(release.folder / "examples/mamba2.py")


@LONG
@pytest.mark.stacks("clients")
def test_its_qlora_example_runs(releases, tmp_path):
    tokenizer = tf.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    for part in (tokenizer, toys.llama(width=64, tied=True, vocab_size=len(tokenizer))):
        part.save_pretrained(tmp_path / "small")
    script = releases[SECOND].folder / "examples/qlora.py"
    assert "merged on one process" in example(script, "--model", tmp_path / "small", "--out", tmp_path / "out")


def test_its_names_and_patch_ids_remain(release):
    code = "import fsdp_compat as f, json; print(json.dumps([f.__all__, [one.id for one in f.status()]]))"
    names, ids = json.loads(python("-c", code, package=release.folder))
    assert all(hasattr(fsdp_compat, name) for name in (*names, "explain", "gathered"))
    assert {one.id for one in fsdp_compat.status(*ids)} >= set(ids)


def resume(fsdp, flags):
    saving.launch(fsdp, flags)
    return saving.expect_resumed(flags, rig.scratch() / "out" / "checkpoint-2")


@pytest.mark.parametrize(("fsdp", "flags"), [(1, "tied"), (1, "sharded+lora"), (2, "lora"), (2, "sharded+tied")])
def test_its_checkpoints_resume(release, on_ranks, tmp_path, fsdp, flags):
    release.write(tmp_path, "checkpoint", fsdp, flags)
    on_ranks(resume, fsdp, flags, scratch=str(tmp_path))


def formats(quick):
    """Give each FSDP version in each format, and mark all but one as long."""
    every = [(1, "full"), (1, "sharded"), (2, "full"), (2, "sharded")]
    return pytest.mark.parametrize(
        ("fsdp", "flags"), [one if one == quick else pytest.param(*one, marks=LONG) for one in every]
    )


def marks_in(folder):
    return {path.name for path in folder.iterdir() if "unfinished" in path.name.lower() or "earlier" in path.name}


def load_the_earlier_state(fsdp, flags):
    saving.launch(fsdp, flags)
    loop, folder = saving.Loop(flags), str(rig.scratch() / "last")
    loop.accelerator.load_state(folder)
    loop.train(2)
    loop.expect_steps(3)
    loop.accelerator.save_state(folder)


@formats(quick=(2, "sharded"))
def test_a_save_killed_while_it_was_staged_leaves_the_earlier_one(release, on_ranks, tmp_path, fsdp, flags):
    release.write(tmp_path, "killed_while_writing", fsdp, flags, False, is_killed=True)
    assert marks_in(tmp_path / "last") == {".unfinished-save"}
    on_ranks(load_the_earlier_state, fsdp, flags, scratch=str(tmp_path))
    assert not marks_in(tmp_path / "last")


def refuse_until_saved_again(fsdp, flags):
    saving.launch(fsdp, flags)
    loop, folder = saving.Loop(flags), str(rig.scratch() / "last")
    loop.train(1)
    with pytest.raises(FsdpCompatError, match="never finished"):
        loop.accelerator.load_state(folder)
    with (
        mock.patch("torch.save", side_effect=OSError(errno.EIO, "Input/output error")),
        pytest.raises(BaseException, match="Input/output"),
    ):
        loop.accelerator.save_state(folder)
    with pytest.raises(FsdpCompatError, match="never finished"):
        loop.accelerator.load_state(folder)
    loop.accelerator.save_state(folder)
    loop.train(1)
    loop.accelerator.load_state(folder)
    loop.expect_steps(1)


@formats(quick=(1, "full"))
def test_a_save_killed_while_it_moved_in_is_refused(release, on_ranks, tmp_path, fsdp, flags):
    release.write(tmp_path, "killed_while_moving", fsdp, flags, is_killed=True)
    assert ("UNFINISHED.txt" in marks_in(tmp_path / "last")) == (release.commit == SECOND)
    on_ranks(refuse_until_saved_again, fsdp, flags, scratch=str(tmp_path))
    assert not marks_in(tmp_path / "last")


def load_the_newest_whole(fsdp, flags, is_marked):
    saving.launch(fsdp, flags)
    loop = saving.Loop(flags, project_config=ProjectConfiguration(str(rig.scratch()), automatic_checkpoint_naming=True))
    if is_marked:
        loop.accelerator.load_state()
    else:
        with pytest.raises(FsdpCompatError, match="checkpoint_1"):
            loop.accelerator.load_state()
        loop.accelerator.load_state(str(rig.scratch() / "checkpoints" / "checkpoint_0"))
    loop.train(2)
    loop.expect_steps(3)


@formats(quick=(2, "full"))
def test_a_killed_numbered_save_leaves_the_one_before(release, on_ranks, tmp_path, fsdp, flags):
    """The first release did not mark such a folder, so it is refused and not passed over."""
    release.write(tmp_path, "killed_while_writing", fsdp, flags, True, is_killed=True)
    on_ranks(load_the_newest_whole, fsdp, flags, release.commit == SECOND, scratch=str(tmp_path))


def resume_what_was_set_aside(fsdp, flags):
    saving.launch(fsdp, flags)
    saving.expect_resumed(flags, True)
    saving.expect_resumed(flags, saving.checkpointed(flags))


@formats(quick=(1, "sharded"))
def test_a_checkpoint_that_trainer_had_set_aside_resumes(release, on_ranks, tmp_path, fsdp, flags):
    release.write(tmp_path, "killed_while_replacing", fsdp, flags, is_killed=True)
    assert marks_in(tmp_path / "out") == {".earlier-checkpoint-2"}
    on_ranks(resume_what_was_set_aside, fsdp, flags, scratch=str(tmp_path))
    assert not marks_in(tmp_path / "out")
    assert (tmp_path / "out/checkpoint-2/notes.txt").read_text() == "mine"


OPTIONS = {
    "adafactor": (1, {}, {"optim": "adafactor"}),
    "flat-decay": (1, {"use_orig_params": False}, {"weight_decay": 0.1}),
    "torchao": (2, {"state_dict_type": "SHARDED_STATE_DICT"}, {"optim": "adamw_torch_8bit"}),
}


def resume_optimizer(fsdp, settings, options):
    torch.compiler.set_stance("force_eager")
    jobs.launch(fsdp, **settings)
    folder, want = rig.scratch() / "out" / "checkpoint-3", torch.load(rig.scratch() / "want0.pt")
    trainer = jobs.trainer(toys.llama(width=128, layers=1), toys.lm_batch(4), "again", **options)
    trainer.train(resume_from_checkpoint=str(folder))
    assert {int(state["step"]) for state in trainer.optimizer.state.values() if state} == {4}
    return reference.max_diff(reference.weights(trainer.model), want)


@pytest.mark.parametrize("release", [FIRST, pytest.param(SECOND, marks=LONG)], indirect=True)
@pytest.mark.parametrize(
    "name", ["adafactor", "flat-decay", pytest.param("torchao", marks=pytest.mark.stacks("clients"))]
)
def test_its_checkpoints_of_other_optimizers_resume(release, on_ranks, tmp_path, name):
    """The first release's Adafactor goes on factored, so its next step differs."""
    release.write(tmp_path, "other_optimizer", *OPTIONS[name])
    limit = 0.1 if (release.commit, name) == (FIRST, "adafactor") else 1e-5
    assert on_ranks(resume_optimizer, *OPTIONS[name], scratch=str(tmp_path))[0] < limit
