"""Changes that a later torch might make give a working job and a clear state."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed.fsdp

import fsdp_compat
import stacks
from fsdp_compat.engine import verified
from fsdp_compat.rig.launcher import Job, Launcher
from fsdp_compat.scenarios import jobs, reference, toys

PLANTED = {
    "a new keyword": [
        (r"def _reduce_grad\(state: _FSDPState, handle: FlatParamHandle\)", "def _reduce_grad(state, handle, *, new)"),
        (r"    _reduce_grad\(state, handle\)", "    _reduce_grad(state, handle, new=True)"),
    ],
    "a renamed argument": [(r"\bunshard_fn\b", "gather_fn")],
    "a changed body": [(r"(def _materialize_meta_module\((?s:.*?)\):\n)", r"\1    changed = True\n")],
    "a moved private name": [(r"\b_post_backward_hook\b", "_after_backward")],
}
SHADOW_TORCH = """
import wrapt
wrapt.register_post_import_hook(lambda package: package.__path__.insert(0, {!r}), "torch.distributed")
"""


def train_and_report():
    model, batch = toys.llama(), toys.lm_batch(4)
    jobs.launch(1)
    want, trainer = reference.adam(model, batch), jobs.trainer(model, batch)
    trainer.train()
    reference.expect_weights(trainer.model_wrapped, want)
    return {one.id: (one.state.value, one.reason, one.changed) for one in fsdp_compat.status(load=True)}


@pytest.fixture(scope="module")
def later_torch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("later")
    shutil.copytree(Path(torch.distributed.fsdp.__file__).parent, folder / "fsdp")
    for pattern, new in (edit for edits in PLANTED.values() for edit in edits):
        edited = {path: re.subn(pattern, new, path.read_text()) for path in (folder / "fsdp").glob("*.py")}
        assert any(count for _, count in edited.values()), f"torch no longer has {pattern}"
        for path, (text, _) in edited.items():
            path.write_text(text)
    (folder / "sitecustomize.py").write_text(SHADOW_TORCH.format(str(folder)))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        with Launcher() as launcher:
            outcome = launcher.run(Job(train_and_report))
    assert outcome.right, f"{outcome}\n{outcome.log}"
    return outcome


@pytest.mark.long
@pytest.mark.parametrize(
    ("patch_id", "state", "words"),
    [
        pytest.param("unused-parameters-fsdp1", "active", "_reduce_grad", id="a new keyword"),
        pytest.param("frozen-unit-memory", "failed", "'gather_fn' in place of 'unshard_fn'", id="a renamed argument"),
        pytest.param("tied-meta-init", "active", "_materialize_meta_module", id="a changed body"),
        pytest.param("discarded-forward", "failed", "no longer has the name _post_backward_hook", id="a moved name"),
    ],
)
def test_a_planted_change_is_survived_and_shown(later_torch, patch_id, state, words):
    found, reason, changed = later_torch.values[0][patch_id]
    assert found == state
    assert words in (reason if state == "failed" else " ".join(changed))
    assert (f"not applied: {patch_id}" in later_torch.log) == (state == "failed")


def test_the_private_names_on_record_are_those_in_the_source():
    code = "import json, tests.upstream.fingerprints as f; print(json.dumps(f.private_names_by_patch()))"
    found = subprocess.check_output([sys.executable, "-c", code], cwd=stacks.ROOT)
    assert json.loads(found) == verified.load()["private_names"], "run `nox -s fingerprints`"
