"""The package works outside the checkout, from a wheel and from a git URL."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

import fsdp_compat
import stacks

UV = [sys.executable, "-m", "uv", "--quiet"]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), text=True, capture_output=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packaging") / "source"
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    shutil.copytree(stacks.ROOT, folder, symlinks=True, ignore=ignored)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for step in (["init"], ["add", "."], ["commit", "--message", "Copy"]):
        run(*git, *step)
    return folder


@pytest.fixture(scope="module")
def wheel(repository):
    run(*UV, "build", repository, "--out-dir", repository.parent / "dist")  # by way of the sdist
    return next((repository.parent / "dist").glob("*.whl"))


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_has_every_patch_and_one_top_level_package(repository, wheel, tmp_path, source):
    requirement = wheel if source == "wheel" else f"git+{repository.as_uri()}"
    run(*UV, "pip", "install", "--python", sys.executable, "--no-deps", "--target", tmp_path / "site", requirement)
    assert {path.name for path in (tmp_path / "site").iterdir() if "." not in path.name} == {"bin", "fsdp_compat"}
    code = "import fsdp_compat as f; print(f.__file__, len(f.status()))"
    found = run(sys.executable, "-c", code, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")})
    assert found.split() == [str(tmp_path / "site/fsdp_compat/__init__.py"), str(len(fsdp_compat.status()))]


def test_no_requirement_has_an_upper_bound(wheel):
    archive = zipfile.ZipFile(wheel)
    metadata = archive.read(next(name for name in archive.namelist() if name.endswith("/METADATA"))).decode()
    requirements = [line.partition(";")[0] for line in metadata.splitlines() if line.startswith("Requires-Dist")]
    assert "Requires-Dist: torch>=2.1" in requirements
    assert not [line for line in requirements if any(sign in line for sign in ("<", "==", "~="))]
    assert f"Version: {fsdp_compat.__version__}" in metadata


def test_the_console_script(wheel, tmp_path):
    run(*UV, "pip", "install", "--python", sys.executable, "--no-deps", "--target", tmp_path, wheel)
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    assert "tied-meta-init" in run(tmp_path / "bin/fsdp-compat", "status", "--all", cwd="/", env=env)
    code = "import sys; print(sys.modules['fsdp_compat'].__file__)"
    found = run(tmp_path / "bin/fsdp-compat", "run", "--", sys.executable, "-c", code, cwd="/", env=env)
    assert found.startswith(str(tmp_path))
