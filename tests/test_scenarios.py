"""Every patch's scenario fails in the expected way without the patch, and is right with it."""

import dataclasses
import logging
import re

import pytest
from packaging.version import Version

import fsdp_compat
import stacks
from fsdp_compat.scenarios.case import cases_of, scenario_modules

CASES = [(patch_id, case) for patch_id in scenario_modules() for case in cases_of(patch_id)]


def on(names, patch_id, case):
    return pytest.param(patch_id, case, id=f"{patch_id}:{case.name}", marks=pytest.mark.stacks(*names))


def stacks_that_run(case):
    """`clients` has the versions of `latest`, so it adds only the cases that need its packages."""
    if case.needs_device:
        return case.proven_on
    return [name for name in stacks.PINS if name in case.proven_on or (name != "clients" and meets(name, case.needs))]


def meets(stack, needs):
    pinned = dict(pin.split("==") for pin in stacks.PINS[stack] if "==" in pin)
    return all(package in pinned and Version(pinned[package]) in needed for package, needed in needs.items())


@pytest.fixture
def runnable(request, case):
    if case.needs_device:
        request.getfixturevalue("device")
    if not case.runnable:
        (pytest.fail if stacks.current() else pytest.skip)(f"the case needs {case.needs}")


@pytest.mark.parametrize(("patch_id", "case"), [on(stacks_that_run(case), patch_id, case) for patch_id, case in CASES])
def test_it_is_right_with_its_patch(launcher, runnable, patch_id, case):
    fixed = launcher.run(case.patched(patch_id))
    assert fixed.right, f"{fixed}\n{fixed.log}"


@pytest.mark.long
@pytest.mark.skipif(not stacks.current(), reason="other versions may not have the fault")
@pytest.mark.parametrize(("patch_id", "case"), [on(case.proven_on, patch_id, case) for patch_id, case in CASES])
def test_it_fails_without_its_patch(launcher, runnable, patch_id, case):
    broken = launcher.run(case.without(patch_id))
    assert not broken.right, f"the case is right without its patch: {broken}"
    assert re.search(case.fails_with, str(broken)), f"another failure than expected: {broken}\n{broken.log}"


def test_a_push_runs_every_case():
    left_out = [(patch_id, case) for patch_id, case in CASES if set(stacks.ON_PUSH).isdisjoint(stacks_that_run(case))]
    assert left_out == []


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


FIRST_CASES = {patch_id: cases_of(patch_id)[0] for patch_id in scenario_modules()}


@pytest.mark.quick
@pytest.mark.parametrize(("patch_id", "case"), [on(case.proven_on, name, case) for name, case in FIRST_CASES.items()])
def test_a_patch_works_with_only_what_it_needs_and_logs_that_it_acts(launcher, runnable, patch_id, case):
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
