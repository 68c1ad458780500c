import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from packaging.version import Version

import stacks
from fsdp_compat.engine.versions import NEWEST_VERIFIED, Range

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("version", "affected"),
    [
        ("2.5.1", False),
        ("2.5.1+cu124", False),
        ("2.5.1.post3", False),
        ("2.6.0.dev20241112+cu121", True),
        ("2.6.0a0+df5bbc09d1.nv24.12", True),
        ("2.6.0rc1", True),
        ("2.6.0", True),
        ("2.7.1+cu126", True),
        ("2.8.0.dev0", True),
        ("2.8.0a0+5228986c39.nv25.06", True),
        ("2.8.0", False),
        ("2.8.0+cpu", False),
        ("2.10.0", False),
    ],
)
def test_builds_of_an_edge_release(version, affected):
    assert (Version(version) in Range("2.6", "2.8.0")) is affected


releases = st.tuples(*[st.integers(0, 12)] * 3)


def text(release):
    return ".".join(map(str, release))


@settings(derandomize=True, database=None, deadline=None)
@given(releases, releases, releases, st.sampled_from(["", "+cpu", "+rocm6.2", ".post1"]))
def test_a_final_release_is_inside_exactly_the_half_open_range(introduced, fixed, release, suffix):
    inside = Version(text(release) + suffix) in Range(text(introduced), text(fixed))
    assert inside == (introduced <= release < fixed)


def test_the_newest_verified_releases_are_those_of_the_newest_stack():
    assert {f"{package}=={version}" for package, version in NEWEST_VERIFIED.items()} <= set(stacks.PINS["latest"])
