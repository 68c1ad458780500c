"""The import and `status` in fresh interpreters, on the really installed libraries."""

import json
import os
import re
import subprocess
import sys

import pytest

import fsdp_compat
import stacks
from fsdp_compat.engine.record import JOBS
from fsdp_compat.scenarios.case import scenario_modules

PATCHES = [status.patch for status in fsdp_compat.status()]


def python(*args, **env):
    return subprocess.run(
        [sys.executable, *args], env=os.environ | env, cwd=stacks.ROOT, text=True, capture_output=True
    )


def test_the_import_loads_no_patched_library():
    code = "import fsdp_compat, sys; print(*{'torch', 'transformers', 'accelerate', 'peft'} & set(sys.modules))"
    done = python("-W", "error", "-c", code)
    assert (done.returncode, done.stdout.strip(), done.stderr) == (0, "", "")


ORDERS = """
import sys
if sys.argv[1] == "between":
    from transformers import Trainer
if sys.argv[1] != "last":
    import fsdp_compat
import transformers.trainer_seq2seq, torch.distributed.fsdp, accelerate, peft
import fsdp_compat

def wrapped_places():
    libraries = ("torch.", "transformers", "accelerate", "peft")
    modules = [m for name, m in list(sys.modules.items()) if name.startswith(libraries)]
    spaces = [(m.__name__, vars(m)) for m in modules if isinstance(m, type(sys))]
    spaces += [(c.__qualname__, vars(c)) for _, space in spaces[:] for c in list(space.values()) if type(c) is type]
    ours = sys.modules["fsdp_compat.engine.slots"].__file__
    is_ours = lambda value: type(value) is type(wrapped_places) and value.__code__.co_filename == ours
    return {(owner, name) for owner, space in spaces for name, value in space.items() if is_ours(value)}

print(sorted((s.id, s.state.value) for s in fsdp_compat.status(load=True)))
print(sorted(wrapped_places()))
fsdp_compat.undo()
print(sorted(wrapped_places()))
"""


@pytest.mark.long
@pytest.mark.stacks("latest", "v4.45")
def test_import_order_makes_no_difference_and_undo_leaves_no_wrapper():
    runs = [python("-c", ORDERS, order, FSDP_COMPAT_STRICT="1") for order in ("first", "between", "last")]
    assert [run.stderr for run in runs if run.returncode] == []
    assert runs[0].stdout == runs[1].stdout == runs[2].stdout
    _, patched, undone = runs[0].stdout.splitlines()
    assert "_materialize_meta_module" in patched
    assert undone == "[]"


@pytest.mark.stacks("v4.45")
def test_is_fsdp_managed_module_is_supplied_where_later_releases_have_it():
    import torch
    from transformers.integrations import is_fsdp_managed_module as exported
    from transformers.integrations.fsdp import is_fsdp_managed_module

    assert exported is is_fsdp_managed_module
    assert not is_fsdp_managed_module(torch.nn.Linear(1, 1))


def test_status_is_one_screen_with_a_line_for_each_job_and_what_needs_attention():
    done = python("-m", "fsdp_compat", "status", FSDP_COMPAT_DISABLE="Checkpoints,unused-parameters")
    lines = done.stdout.splitlines()
    assert done.returncode == 0, done.stderr
    assert len(lines) <= 24 and max(map(len, lines)) <= 80
    assert all(re.search(rf"^{job} +\d+ ", done.stdout, re.MULTILINE) for job in JOBS)
    assert re.search(rf"checkpoints +{sum(patch.job == 'checkpoints' for patch in PATCHES)} disabled\n", done.stdout)
    attention = " ".join(done.stdout.partition("Needs attention:")[2].split())
    assert "turned off by FSDP_COMPAT_DISABLE" in attention
    assert re.search("skipped-units[^:]*: may not work", attention)


def test_status_of_a_job_lists_its_patches_and_no_other():
    shown = python("-m", "fsdp_compat", "status", "Loading", FSDP_COMPAT_DISABLE="all").stdout
    listed = re.findall(r"^([a-z]\S+) +disabled", shown, re.MULTILINE)
    assert listed == [patch.id for patch in PATCHES if patch.job == "loading"]


def test_no_id_is_a_jobs_name():
    assert not {patch.id for patch in PATCHES} & {*JOBS, "all"}


def test_status_all_fits_a_terminal_and_lists_every_patch():
    done = python("-m", "fsdp_compat", "status", "--all", FSDP_COMPAT_DISABLE="Tied_Meta_Init")
    assert done.returncode == 0, done.stderr
    assert max(map(len, done.stdout.splitlines())) <= 80
    assert all(re.search(f"^{patch.id} ", done.stdout, re.MULTILINE) for patch in PATCHES)
    assert re.search("tied-meta-init +disabled", done.stdout)
    assert re.search("cache-pytree +active", done.stdout)


def test_status_of_one_patch_and_of_a_mistyped_one():
    shown = python("-m", "fsdp_compat", "status", "accelerate_state_dict").stdout
    assert all(text in shown for text in ("KeyError: None", "strips the FSDP1 wrapper", "accelerate >=0.34.0"))
    mistyped = python("-m", "fsdp_compat", "status", "tied-meta")
    assert mistyped.returncode == 2
    assert "'tied-meta-init'" in mistyped.stderr


def test_status_json_reports_a_failed_patch_and_exits_non_zero(tmp_path):
    (tmp_path / "torch-x.dist-info").mkdir()
    (tmp_path / "torch-x.dist-info" / "METADATA").write_text("Name: torch\nVersion: in-house build\n")
    done = python("-m", "fsdp_compat", "status", "--json", "tied-meta-init", PYTHONPATH=str(tmp_path))
    report = json.loads(done.stdout)
    assert (done.returncode, report["versions"]["torch"]) == (1, "in-house build")
    assert report["patches"][0]["state"] == "failed"
    assert done.stderr.count("FsdpCompatWarning") == 1
    screen = python("-m", "fsdp_compat", "status", PYTHONPATH=str(tmp_path), FSDP_COMPAT_ONLY="tied-meta-init")
    assert screen.returncode == 1
    assert "- tied-meta-init: failed: " in screen.stdout


def test_records_are_complete_and_each_has_a_scenario_in_its_jobs_folder():
    scenarios = [(name, module.split(".")[-2]) for name, module in scenario_modules().items()]
    assert sorted((patch.id, patch.job) for patch in PATCHES) == sorted(scenarios)
    for patch in PATCHES:
        assert all((patch.fixes, patch.symptom, patch.cause, patch.affects, patch.targets)), patch.id
        assert all(map(re.compile, patch.signatures))


def test_a_wrapper_on_torchs_gather_does_not_displace_the_patch_on_accelerates():
    code = (
        "import fsdp_compat, accelerate, torch.distributed as dist; dist.gather = lambda: None;"
        "print(fsdp_compat.status('uneven-validation')[0].state.value)"
    )
    assert python("-c", code).stdout.strip() in ("active", "pending")
