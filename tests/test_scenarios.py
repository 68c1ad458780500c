"""Every patch's scenario fails in the expected way without the patch, and is right with it."""

import dataclasses
import logging
import re

import pytest

import fsdp_compat
import stacks
from fsdp_compat.scenarios.case import cases_of, scenario_modules


def marked_cases(patch_id):
    """CI has time for two cases of a patch on each stack, and for one that `latest` proves too."""
    here, cases = stacks.current() or "latest", cases_of(patch_id)
    proven = [case for case in cases if here in case.proven_on]
    repeated = [case for case in proven if here != "latest" and "latest" in case.proven_on]
    short = [case for case in proven if case not in repeated[1:]][:2]
    for case in cases:
        marks = [pytest.mark.stacks(*case.proven_on), *([] if case in short else [pytest.mark.long])]
        yield pytest.param(patch_id, case, id=f"{patch_id}:{case.name}", marks=marks)


CASES = [case for patch_id in scenario_modules() for case in marked_cases(patch_id)]


@pytest.mark.parametrize(("patch_id", "case"), CASES)
def test_fails_without_and_passes_with(request, launcher, patch_id, case):
    if case.needs_device:
        request.getfixturevalue("device")
    if stacks.current():
        assert case.runnable, f"the case names this stack, which lacks {case.needs}"
        broken = launcher.run(case.without(patch_id))
        assert not broken.right, f"the case is right without its patch: {broken}"
        assert re.search(case.fails_with, str(broken)), f"another failure than expected: {broken}\n{broken.log}"
    elif not case.runnable:
        pytest.skip(f"needs {case.needs}")
    fixed = launcher.run(case.patched(patch_id))
    assert fixed.right, f"{fixed}\n{fixed.log}"


@pytest.mark.parametrize("patch_id", [status.id for status in fsdp_compat.status()])
def test_every_patch_is_proven_on_some_stack(patch_id):
    cases = cases_of(patch_id)
    assert any(case.proven_on for case in cases)
    assert len({case.name for case in cases}) == len(cases)
    for case in cases:
        assert not re.search(case.fails_with, "crash: NameError: x"), f"{case.name} accepts any crash"


def logged(patch_id, name):
    logging.getLogger("fsdp_compat").addHandler(logging.StreamHandler())
    logging.getLogger("fsdp_compat").setLevel(logging.INFO)
    case = next(case for case in cases_of(patch_id) if case.name == name)
    return case.job(*case.args)


@pytest.mark.quick
@pytest.mark.parametrize(("patch_id", "case"), {case.values[0]: case for case in reversed(CASES)}.values())
def test_a_patch_works_with_only_what_it_needs_and_logs_that_it_acts(request, launcher, patch_id, case):
    if case.needs_device:
        request.getfixturevalue("device")
    job = case.patched(patch_id)
    env = {**job.env, "FSDP_COMPAT_ONLY": patch_id}
    outcome = launcher.run(dataclasses.replace(job, function=logged, args=(patch_id, case.name), env=env))
    assert outcome.right, f"{outcome}\n{outcome.log}"
    assert f"fsdp_compat {patch_id}: " in outcome.log


def test_what_a_patch_needs_exists():
    patches = [status.patch for status in fsdp_compat.status()]
    assert {need for patch in patches for need in (*patch.needs, *patch.after)} <= {patch.id for patch in patches}


@pytest.mark.stacks(*stacks.PINS)
def test_every_needed_patch_installs():
    statuses = fsdp_compat.status(load=True)
    states = {status.id: status.state.value for status in statuses}
    assert not stacks.current() or not any(status.changed for status in statuses), "run `nox -s fingerprints`"
    assert {name: state for name, state in states.items() if state in ("failed", "displaced", "pending")} == {}
