"""COMPATIBILITY.md says what was measured, and no more."""

import pytest
from packaging.version import Version

import stacks
from fsdp_compat.engine.registry import discover
from tests.matrix import render, results
from tests.matrix.edges import EDGES

pytestmark = pytest.mark.quick

PATCHES = discover()
PATCH = PATCHES[0]


def one_measurement(cases, state="active", versions=None):
    measurement = {"state": state, "date": "2000-01-01", "cases": dict(enumerate(cases))}
    return {"latest": {"versions": versions or {}, "backends": {"gloo": {PATCH.id: measurement}}}}


def newest_cell(found):
    return render.patch_row(found, PATCH)[1]


CLEAN = {"stock": "right", "patched": "right"}
FIXED = {"stock": "hang", "patched": "right", "without": "wrong"}


@pytest.mark.parametrize(
    ("cases", "cell"),
    [
        ([], "not run"),
        ([{"patched": "right"}], "right"),
        ([CLEAN], "not affected"),
        ([CLEAN, FIXED], "fixed"),
        ([FIXED | {"without": "right"}], "others"),
        ([FIXED, CLEAN | {"patched": "crash"}], "**broken**"),
    ],
)
def test_a_cell_follows_its_outcomes(cases, cell):
    assert newest_cell(one_measurement(cases)) == cell


def test_an_unmeasured_cell_and_one_from_other_versions_are_not_run():
    assert set(render.patch_row({}, PATCH)[1:]) == {"not run"}
    assert newest_cell(one_measurement([FIXED], versions={"torch": "2.0.0"})) == "not run"


def test_a_fault_that_has_gone_from_the_newest_stack_is_reported():
    assert render.closable(one_measurement([CLEAN]), PATCHES) == [PATCH.id]
    assert render.closable(one_measurement([CLEAN, FIXED]), PATCHES) == []
    assert render.closable(one_measurement([CLEAN], state="not needed"), PATCHES) == []


def test_a_stored_measurement_replaces_its_own_cell_only(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "PATH", tmp_path / "results.json")
    for backend, case in [("gloo", CLEAN), ("nccl", CLEAN), ("gloo", FIXED)]:
        results.store("latest", {}, backend, PATCH.id, {"cases": {"job": case}})
    assert newest_cell(results.load()) == "fixed"
    assert "| not affected |" in render.device_table(results.load(), [PATCH], "nccl")
    results.drop("latest", "nccl")
    assert (newest_cell(results.load()), render.device_table(results.load(), [PATCH], "nccl")) == ("fixed", None)


def test_compatibility_md_is_not_stale():
    assert render.PATH.read_text() == render.document(results.load(), PATCHES), "run `nox -s compatibility`"


@pytest.mark.parametrize("patch", PATCHES, ids=lambda patch: patch.id)
def test_each_closed_end_of_a_range_is_listed_among_the_edges(patch):
    pins = [pin for edge in EDGES if patch.id in edge.patch_ids for pin in edge.changes[:1]]
    for package, affected in patch.affects.items():
        tried = [Version(pin.partition("==")[2]) for pin in pins if pin.startswith(f"{package}==")]
        if affected.introduced or affected.fixed:
            assert any(version in affected for version in tried), f"tests/matrix/edges.txt lacks an affected {package}"
        if affected.fixed:
            assert Version(affected.fixed) in tried, f"tests/matrix/edges.txt lacks {package} {affected.fixed}"


def test_edges_name_known_patches_and_stacks():
    assert {patch_id for edge in EDGES for patch_id in edge.patch_ids} <= {patch.id for patch in PATCHES}
    assert {edge.stack for edge in EDGES} <= set(stacks.PINS)
