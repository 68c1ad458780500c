"""A resumed run ends where an uninterrupted one ends."""

import os
import signal

import pytest
import torch
import torch.distributed as dist
import transformers as tf

from fsdp_compat import rig
from fsdp_compat.rig.launcher import Job
from fsdp_compat.scenarios import jobs, reference, saving, toys


class Kill(tf.TrainerCallback):
    """Ends every rank without warning, one step after the checkpoint."""

    def on_step_end(self, args, state, control, **_):
        if state.global_step == 3:
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)


def long_run(flags, folder="out"):
    """Three shuffled batches an epoch and a falling rate, so the place in the data and the schedule matter too."""
    options = {"max_steps": 5, "lr_scheduler_type": "linear", "save_strategy": "steps", "save_steps": 2}
    trainer = saving.trainer(flags, folder=folder, **options)
    trainer.train_dataset = toys.rows_of(toys.lm_batch(3 * saving.ROWS))
    return trainer


def until_killed(fsdp, flags):
    saving.launch(fsdp, flags)
    whole = long_run(flags, "uninterrupted")
    whole.train()
    weights = reference.weights(whole.model)
    saving.on_rank_0(lambda: torch.save(weights, rig.scratch() / "uninterrupted.pt"))
    trainer = long_run(flags)
    trainer.add_callback(Kill)
    trainer.train()


def after_the_kill(fsdp, flags):
    saving.launch(fsdp, flags)
    trainer, steps = long_run(flags), []
    trainer.add_callback(type("Count", (tf.TrainerCallback,), {"on_step_end": lambda *_, **__: steps.append(1)}))
    trainer.train(resume_from_checkpoint=True)
    assert len(steps) == 3
    return reference.max_diff(reference.weights(trainer.model), torch.load(rig.scratch() / "uninterrupted.pt"))


@pytest.fixture
def kill_and_resume(launcher, on_ranks, tmp_path):
    """The largest difference from the uninterrupted run. Each side is (FSDP version, flags, ranks)."""

    def on(ranks):
        return {"ranks": ranks, "nodes": 2 if ranks == 4 else 1, "scratch": str(tmp_path)}

    def run(before, after):
        killed = launcher.run(Job(until_killed, before[:2], **on(before[2])))
        assert f"died with status {-signal.SIGKILL}" in killed.detail, f"{killed}\n{killed.log}"
        return max(on_ranks(after_the_kill, *after[:2], **on(after[2])))

    return run


@pytest.mark.parametrize("tuning", ["all", "lora"])
@pytest.mark.parametrize("form", ["full", "sharded"])
@pytest.mark.parametrize("fsdp", [1, 2])
def test_killed_run_resumes_bit_for_bit(kill_and_resume, fsdp, form, tuning):
    side = (fsdp, f"{form}+{tuning}+dropout", 2)
    assert kill_and_resume(side, side) == 0


@pytest.mark.long
@pytest.mark.parametrize(
    ("before", "after"),
    [
        pytest.param((1, "sharded+tied", 2), (1, "sharded+tied", 3), marks=pytest.mark.stacks("v4.45")),
        pytest.param((2, "sharded+head", 3), (2, "sharded+head", 2), marks=pytest.mark.stacks("v4.57")),
        ((1, "sharded+flat", 3), (2, "full", 2)),
        ((1, "sharded+hybrid+head", 4), (1, "full+hybrid+head", 4)),
        ((2, "sharded+hybrid+tied", 4), (2, "sharded+hybrid+tied", 4)),
    ],
    ids=str,
)
def test_resumes_on_other_ranks_and_on_two_nodes(kill_and_resume, before, after):
    assert kill_and_resume(before, after) < 1e-5


@pytest.mark.parametrize(
    ("fsdp", "flags"),
    [
        pytest.param(1, "sharded+unused+checkpointing+compile", marks=pytest.mark.stacks("v4.44")),
        (1, "full+classifier+flat"),
        (1, "sharded+scalar"),
        (2, "sharded+scalar+unused"),
        (2, "full+norms+checkpointing+compile"),
    ],
)
def test_models_and_options(on_ranks, fsdp, flags):
    on_ranks(saving.resume, fsdp, flags)


def on_separate_disks(fsdp):
    saving.launch(fsdp, "")
    disk = rig.scratch() / f"node{rig.rank()}"
    disk.mkdir()
    os.chdir(disk)
    options = {"output_dir": "out", "save_on_each_node": True}
    saving.checkpointed("", **options)
    trainer = saving.trainer("", **options)
    trainer.train(resume_from_checkpoint=True)
    want = reference.adam(saving.build(""), saving.batch(""))
    reference.expect_weights(trainer.model, want)
    trainer.save_model("final")
    with jobs.alone():
        reference.expect_weights(tf.AutoModelForCausalLM.from_pretrained("final"), want)


@pytest.mark.parametrize("fsdp", [pytest.param(1, marks=pytest.mark.stacks("v4.57")), 2])
def test_nodes_that_share_no_disk(on_ranks, fsdp):
    on_ranks(on_separate_disks, fsdp, nodes=2)


def best_model(fsdp, flags):
    saving.launch(fsdp, flags)
    every_step = {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps", "eval_steps": 1}
    # The loss falls, so asking for the greatest makes the first step the best.
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    trainer = saving.trainer(flags, max_steps=3, save_total_limit=1, **every_step, **best)
    trainer.train()
    want = reference.adam(saving.build(flags), saving.batch(flags), 1)
    loss = want(**toys.on_device(saving.batch(flags))).loss.item()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(loss, abs=1e-4)
    trainer.save_model(str(rig.scratch() / "final"))
    saving.expect_saved(rig.scratch() / "final", want)


@pytest.mark.parametrize(
    ("fsdp", "flags"), [(1, "sharded+head"), pytest.param(2, "full+lora", marks=pytest.mark.stacks("v4.57"))]
)
def test_best_model_is_loaded(on_ranks, fsdp, flags):
    on_ranks(best_model, fsdp, flags)


def ranks_that_disagree_on_the_best(fsdp):
    saving.launch(fsdp, "sharded")
    every_step = {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps", "eval_steps": 1}
    trainer = saving.trainer("sharded", max_steps=3, metric_for_best_model="score", **every_step)
    trainer.preprocess_logits_for_metrics = lambda logits, labels: labels
    trainer.compute_metrics = lambda _: {"score": trainer.state.global_step * (-1 if rig.rank() else 1)}
    trainer.train()
    reference.expect_weights(trainer.model, reference.adam(saving.build("sharded"), saving.batch("sharded"), 3))
    return trainer.state.best_global_step


@pytest.mark.parametrize("fsdp", [1, 2])
def test_ranks_whose_metrics_differ_still_save_together(on_ranks, fsdp):
    assert on_ranks(ranks_that_disagree_on_the_best, fsdp) == [3, 1]


def rolled_back(fsdp, flags, settings):
    saving.launch(fsdp, flags, **settings)
    loop, folders = saving.Loop(flags), [str(rig.scratch() / name) for name in ("start", "middle")]
    for folder in folders:
        loop.accelerator.save_state(folder)
        loop.train(2)
    want = reference.weights(loop.model)
    for folder, steps, context in zip(folders, (4, 2), (torch.no_grad, torch.enable_grad), strict=True):
        with context():  # a forward without a backward leaves gathered weights behind
            loop.model(**toys.mine(saving.batch(flags)))
        loop.accelerator.load_state(folder)
        loop.train(steps)
        assert reference.max_diff(reference.weights(loop.model), want) == 0


@pytest.mark.parametrize(
    ("fsdp", "flags", "settings"),
    [
        pytest.param(1, "sharded+tied", {}, marks=pytest.mark.stacks("oldest")),
        (1, "full", {"reshard_after_forward": "SHARD_GRAD_OP", "sharding_strategy": "SHARD_GRAD_OP"}),
        (2, "sharded+bf16", {"reshard_after_forward": False}),
    ],
    ids=str,
)
def test_load_state_rolls_a_run_back(on_ranks, fsdp, flags, settings):
    on_ranks(rolled_back, fsdp, flags, settings, ranks=3)
