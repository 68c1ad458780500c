"""A patch that changes a job's numbers says so once, on rank 0. A healthy job prints nothing."""

import re

import pytest
import torch

from fsdp_compat import rig
from fsdp_compat.rig.launcher import Job
from fsdp_compat.scenarios import jobs, saving, toys
from fsdp_compat.scenarios.case import cases_of

LINE = r"^fsdp_compat: .+\. To turn this off: FSDP_COMPAT_DISABLE=(.+)$"
ANNOUNCED = [
    *("buffer-precision", "checkpointing-dropout", "clip-grad-norm", "discarded-forward", "label-smoothing"),
    *("loss-times-ranks", "router-loss-times-ranks", "token-count-precision", "unused-parameters"),
    *("unused-parameters-fsdp1", "skipped-units", "stale-after-eval", "stale-after-step", "forward-in-summon"),
    *("fsdp-config-keys", "implied-wrap-policy", "custom-policy-fsdp2", "default-blocks", "best-checkpoint"),
    *("resume-optimizer", "resume-weights", "declared-fp32"),
    *("tied-shards", "frozen-optimizer-state"),
]


@pytest.mark.long
@pytest.mark.parametrize("patch_id", ANNOUNCED)
def test_a_patch_says_what_it_changes(launcher, patch_id):
    case = next(case for case in cases_of(patch_id) if "latest" in case.proven_on and case.name != "advice")
    first, _, others = launcher.run(case.patched(patch_id)).log.partition("--- rank1")
    assert re.findall(LINE, first, re.MULTILINE).count(patch_id) == 1
    assert "To turn this off" not in others


def own_reduction():
    model = jobs.shard(1, toys.llama(), use_orig_params=True)
    model(**toys.mine(toys.lm_batch(4))).loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)


@pytest.mark.parametrize(("quiet", "lines"), [("", ["clip-grad-norm"]), ("1", []), ('"0"', ["clip-grad-norm"])])
def test_quiet(launcher, quiet, lines):
    outcome = launcher.run(Job(own_reduction, env={"FSDP_COMPAT_QUIET": quiet}))
    assert outcome.right and re.findall(LINE, outcome.log, re.MULTILINE) == lines


def healthy(fsdp, route):
    clips = fsdp == 1 or torch.__version__ >= "2.16"  # older FSDP2 reports one rank's part of the norm
    options = {"max_grad_norm": float(clips), "eval_strategy": "steps", "eval_steps": 1}
    if route == "launcher":
        saving.launch(fsdp, "checkpointing")
    else:
        rig.start()
        config = {"transformer_layer_cls_to_wrap": ["LlamaDecoderLayer"]}
        options |= {"fsdp": "full_shard auto_wrap", "fsdp_config": config}
    trainer = saving.trainer("tied", **options)
    trainer.train(resume_from_checkpoint=str(saving.checkpointed("tied", **options)))
    trainer.save_model(str(rig.scratch() / "final"))
    trainer.model.generate(toys.tokens(1), max_new_tokens=2)


@pytest.mark.stacks("latest", "v4.57")
@pytest.mark.parametrize(("fsdp", "route"), [(1, "launcher"), (2, "launcher"), (None, "config")])
def test_a_healthy_job_prints_nothing(launcher, fsdp, route):
    outcome = launcher.run(Job(healthy, (fsdp, route)))
    assert outcome.right, outcome.log
    assert re.findall(r"fsdp_compat: .*", outcome.log) == []
