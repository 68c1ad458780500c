"""COMPATIBILITY.md says what was measured, and no more."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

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
    return render.tested(found, PATCH).removeprefix("2000-01-01: ").removesuffix(" on latest")


CLEAN = {"stock": "right", "patched": "right"}
FIXED = {"stock": "hang", "patched": "right", "without": "wrong"}


@pytest.mark.parametrize(
    ("cases", "cell"),
    [
        ([], "not run"),
        ([{"patched": "right"}], "right"),
        ([CLEAN], "not affected"),
        ([CLEAN, {"patched": "right"}], "right"),
        ([CLEAN, FIXED], "fixed"),
        ([FIXED | {"without": "right"}], "fixed by others"),
        ([FIXED, CLEAN | {"patched": "crash"}], "**broken**"),
    ],
)
def test_a_cell_follows_its_outcomes(cases, cell):
    assert newest_cell(one_measurement(cases)) == cell


def test_an_unmeasured_cell_and_one_from_other_versions_are_not_run():
    assert newest_cell({}) == "not run"
    assert newest_cell(one_measurement([FIXED], versions={"torch": "2.0.0"})) == "not run"


def test_a_fault_that_has_gone_from_the_newest_stack_is_reported():
    assert render.closable(one_measurement([CLEAN]), PATCHES) == [PATCH.id]
    assert render.closable(one_measurement([CLEAN, FIXED]), PATCHES) == []
    assert render.closable(one_measurement([CLEAN], state="not needed"), PATCHES) == []


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "PATH", tmp_path / "results.json")
    results.PATH.write_text("{}")

    def add(column, cases, date="2000-01-01", patch=PATCH, versions=None):
        return results.store("latest", versions or {}, column, patch.id, {"date": date, "cases": cases})

    return add


def test_a_stored_measurement_replaces_its_own_cell_only(store):
    for column, case in [("gloo", CLEAN), ("nccl", CLEAN), ("gloo", FIXED)]:
        store(column, {"job": case})
    assert render.tested(results.load(), PATCH) == "2000-01-01: fixed on latest; not affected on latest (GPU)"
    results.drop("latest", "nccl")
    assert newest_cell(results.load()) == "fixed"


def test_a_row_gives_each_cells_day_and_names_a_variant_only_if_it_is_broken(store):
    store("gloo", {"job": FIXED}, "2000-02-02")
    store("sim+meta", {"job": {"patched": "right"}})
    store("sim+fp16", {"job": {"patched": "hang"}})
    lines = render.tested(results.load(), PATCH).split("<br>")
    assert lines == ["2000-02-02: fixed on latest", "2000-01-01: **broken** on latest (simulated, fp16)"]


def test_the_patched_half_alone_keeps_the_stock_half_and_its_day(store):
    store("gloo", {"job": FIXED, "deleted": CLEAN})
    store("gloo", {"job": {"patched": "right"}}, "2000-02-02")
    stored = store("gloo", {"job": {"patched": "crash"}, "new": {"patched": "right"}}, "2000-03-03")
    assert stored["cases"] == {"job": FIXED | {"patched": "crash"}, "new": {"patched": "right"}}
    row = next(render.run_rows(results.load(), PATCHES))
    assert row == ["latest", "CPU", "0", "1", "0", str(len(PATCHES) - 1), "2000-03-03", "2000-01-01"]
    assert results.stock_date(store("gloo", {"job": CLEAN}, "2000-04-04")) == "2000-04-04"
    assert results.stock_date(store("gloo", {"job": {"patched": "right"}}, versions={"torch": "9"})) is None


def test_workers_lose_none_of_each_others_measurements(store):
    with ThreadPoolExecutor(4) as workers:
        list(workers.map(lambda patch: store("gloo", {"job": CLEAN}, patch=patch), PATCHES))
    assert len(results.load()["latest"]["backends"]["gloo"]) == len(PATCHES)


def test_a_symptom_stays_in_its_cell_and_is_not_read_as_markup():
    row = render.patch_row({}, dataclasses.replace(PATCH, symptom="<class 'a_b'>\nin _forward(*args)"))
    assert row[1] == r"\<class 'a_b'><br>in \_forward(\*args)"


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
