"""trl's trainers train, save and resume under FSDP as they do unsharded."""

import pytest

from fsdp_compat.rig.launcher import Launcher
from tests.matrix.trl_jobs import sharded, unsharded_job

pytestmark = [pytest.mark.long, pytest.mark.stacks("latest", "v4.57")]
KINDS = ["SFT", "DPO", "GRPO"]


@pytest.fixture(scope="module")
def launcher():
    with Launcher(preload=[f"trl.trainer.{kind.lower()}_trainer" for kind in KINDS]) as launcher:
        yield launcher


RUNS = [(kind, lora) for kind in KINDS for lora in ("", "lora")]


@pytest.fixture(scope="module", params=RUNS, ids="-".join)
def unsharded_run(request, launcher, tmp_path_factory):
    scratch = str(tmp_path_factory.mktemp("trl"))
    outcome = launcher.run(unsharded_job(*request.param, scratch))
    assert outcome.right, outcome.log
    return request.param, scratch


@pytest.mark.parametrize("fsdp", [1, 2])
def test_train_save_and_resume(on_ranks, unsharded_run, fsdp):
    variant, scratch = unsharded_run
    on_ranks(sharded, *variant, fsdp, scratch=scratch)
