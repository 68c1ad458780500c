"""What the released commit offered still works: its examples, names, patch ids and checkpoints."""

import json
import os
import subprocess
import sys

import pytest
import torch
import transformers as tf

import fsdp_compat
import stacks
from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, reference, saving, toys

RELEASE = "11e4cb5"
UPGRADE_STEPS = {
    "from fsdp_compat.scenarios import rig": "from fsdp_compat import rig",
    "from fsdp_compat.selftest import rig": "from fsdp_compat import rig",
    "fsdp_compat.toolkit.ranks": "fsdp_compat.ranks.agreement",
}
CHECKPOINTS = [(1, "tied"), (1, "sharded+lora"), (2, "lora"), (2, "sharded+tied")]
WRITER = """
import json, sys
from fsdp_compat.scenarios import saving
from fsdp_compat.scenarios.launcher import Job, Launcher

def write(fsdp, flags):
    saving.launch(fsdp, flags)
    saving.checkpointed(flags)

if __name__ == "__main__":
    with Launcher() as launcher:
        for fsdp, flags in json.loads(sys.argv[1]):
            outcome = launcher.run(Job("writer:write", (fsdp, flags), scratch=f"{fsdp}-{flags}"))
            assert outcome.right, outcome.log
"""


def python(*arguments, package):
    env = os.environ | {"PYTHONPATH": str(package), "OMP_NUM_THREADS": "1"}
    command = ["timeout", "600", sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=package, env=env, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def example(script, *arguments):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    return python(*torchrun, upgraded(script), *arguments, package=stacks.ROOT)


@pytest.fixture
def release(tmp_path):
    archive = subprocess.run(["git", "archive", RELEASE], cwd=stacks.ROOT, capture_output=True)
    assert archive.returncode == 0, f"this test needs a clone with its history: {archive.stderr}"
    subprocess.run(["tar", "-xC", tmp_path], input=archive.stdout, check=True)
    return tmp_path


def upgraded(script):
    """With the changelog's steps for imports."""
    text = script.read_text()
    for old, new in UPGRADE_STEPS.items():
        text = text.replace(old, new)
    script.write_text(text)
    return script


def test_its_finetune_example_runs(release):
    tokenizer = tf.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    for part in (tokenizer, toys.llama(tied=True, vocab_size=len(tokenizer))):
        part.save_pretrained(release / "small")
    printed = example(release / "examples/finetune.py", "--model", release / "small", "--out", release / "out")
    assert "the reloaded model gives the same loss and the same tokens" in printed


def test_its_mamba2_example_runs(release):
    assert "No findings." in example(release / "examples/mamba2.py")


def resume(fsdp, flags):
    saving.launch(fsdp, flags)
    return saving.expect_resumed(flags, rig.scratch() / "out" / "checkpoint-2")


def test_its_checkpoints_resume(release, on_ranks):
    (release / "writer.py").write_text(WRITER)
    python("writer.py", json.dumps(CHECKPOINTS), package=release)
    for fsdp, flags in CHECKPOINTS:
        on_ranks(resume, fsdp, flags, scratch=str(release / f"{fsdp}-{flags}"))


def test_its_names_and_patch_ids_remain(release):
    code = "import fsdp_compat as f, json; print(json.dumps([f.__all__, [one.id for one in f.status()]]))"
    names, ids = json.loads(python("-c", code, package=release))
    assert all(hasattr(fsdp_compat, name) for name in (*names, "explain", "gathered"))
    assert len(fsdp_compat.status(*ids)) == len(ids)


OPTIONS = {
    "adafactor": (1, {}, {"optim": "adafactor"}),
    "flat-decay": (1, {"use_orig_params": False}, {"weight_decay": 0.1}),
    "torchao": (2, {"state_dict_type": "SHARDED_STATE_DICT"}, {"optim": "adamw_torch_8bit"}),
}
OPTIMIZER_WRITER = """
import json, sys, torch
from fsdp_compat.scenarios import jobs, reference, rig, toys
from fsdp_compat.scenarios.launcher import Job, Launcher

def write(fsdp, settings, options):
    torch.compiler.set_stance("force_eager")
    jobs.launch(fsdp, **settings)
    model = toys.llama(width=128, layers=1)
    trainer = jobs.trainer(model, toys.lm_batch(4), save_strategy="steps", save_steps=3, **options)
    trainer.train()
    torch.save(reference.weights(trainer.model), rig.scratch() / f"want{rig.rank()}.pt")

if __name__ == "__main__":
    with Launcher() as launcher:
        outcome = launcher.run(Job("writer:write", json.loads(sys.argv[1]), scratch="run"))
        assert outcome.right, outcome.log
"""


def resume_optimizer(fsdp, settings, options):
    torch.compiler.set_stance("force_eager")
    jobs.launch(fsdp, **settings)
    folder, want = rig.scratch() / "out" / "checkpoint-3", torch.load(rig.scratch() / "want0.pt")
    trainer = jobs.trainer(toys.llama(width=128, layers=1), toys.lm_batch(4), "again", **options)
    trainer.train(resume_from_checkpoint=str(folder))
    assert {int(state["step"]) for state in trainer.optimizer.state.values() if state} == {4}
    return reference.max_diff(reference.weights(trainer.model), want)


@pytest.mark.parametrize(
    ("name", "limit"),
    [("adafactor", 0.1), ("flat-decay", 1e-5), pytest.param("torchao", 1e-5, marks=pytest.mark.stacks("clients"))],
)
def test_its_checkpoints_of_other_optimizers_resume(release, on_ranks, name, limit):
    """Adafactor goes on factored, so its next step differs."""
    (release / "writer.py").write_text(OPTIMIZER_WRITER)
    python("writer.py", json.dumps(OPTIONS[name]), package=release)
    assert on_ranks(resume_optimizer, *OPTIONS[name], scratch=str(release / "run"))[0] < limit
