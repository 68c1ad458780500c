"""The import hooks, on modules that each test writes for itself."""

import copy
import importlib
import importlib.machinery
import importlib.resources
import importlib.util
import itertools
import runpy
import sys
import zipfile

import pytest
import wrapt

from fsdp_compat.hooks import after_import

_numbers = itertools.count()


@pytest.fixture
def name(tmp_path, monkeypatch):
    name = f"hooked{next(_numbers)}"
    (tmp_path / f"{name}.py").write_text("loader_seen = __loader__\nvalue = 1")
    monkeypatch.syspath_prepend(tmp_path)
    return name


@pytest.mark.parametrize("imported_first", [False, True])
def test_hooks_run_once_in_order_on_the_finished_module(name, imported_first):
    seen = []
    if imported_first:
        importlib.import_module(name)
    after_import(name, lambda module: seen.append(module.value))
    after_import(name, lambda module: seen.append("second"))
    importlib.reload(importlib.import_module(name))
    assert seen == [1, "second"]


def test_the_module_sees_and_keeps_its_real_loader(name):
    after_import(name, lambda module: None)
    module = importlib.import_module(name)
    loaders = (module.loader_seen, module.__loader__, module.__spec__.loader)
    assert {type(loader) for loader in loaders} == {importlib.machinery.SourceFileLoader}


def test_a_hook_outlives_an_import_that_fails(name, tmp_path):
    seen = []
    after_import(name, lambda module: seen.append(module.value))
    (tmp_path / f"{name}.py").write_text("raise OSError('not yet')")
    with pytest.raises(OSError, match="not yet"):
        importlib.import_module(name)
    (tmp_path / f"{name}.py").write_text("value = 2")
    importlib.import_module(name)
    assert seen == [2]


def test_a_missing_module_stays_missing(name):
    after_import(f"{name}_absent", lambda module: None)
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module(f"{name}_absent")


def test_looking_at_a_module_does_not_use_up_its_hook(name):
    seen = []
    after_import(name, seen.append)
    assert "value = 1" in copy.deepcopy(importlib.util.find_spec(name)).loader.get_source(name)
    assert runpy.run_module(name)["value"] == 1
    assert not seen
    assert seen == [importlib.import_module(name)]


def test_a_lazily_loaded_module_is_hooked_at_its_first_use(name):
    seen = []
    after_import(name, lambda module: seen.append(module.value))
    spec = importlib.util.find_spec(name)
    spec.loader = importlib.util.LazyLoader(spec.loader)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    assert not seen
    assert module.value == 1 and seen == [1]


def test_a_package_in_a_zip_is_hooked_and_keeps_its_files(name, tmp_path, monkeypatch):
    package, seen = f"{name}_zipped", []
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr(f"{package}/__init__.py", "value = 3")
        archive.writestr(f"{package}/data.txt", "kept")
    monkeypatch.syspath_prepend(tmp_path / "all.zip")
    after_import(package, lambda module: seen.append(module.value))
    assert (importlib.resources.files(package) / "data.txt").read_text() == "kept"
    assert seen == [3]


@pytest.mark.parametrize("wrapt_first", [False, True])
def test_the_hooks_of_wrapt_and_ours_both_run(name, wrapt_first, monkeypatch):
    seen = []
    after_import(name, lambda module: seen.append("ours"))
    wrapt.register_post_import_hook(lambda module: seen.append("wrapt"), name)
    places = {"wrapt.importer": 0 if wrapt_first else 2, "fsdp_compat.hooks": 1}
    monkeypatch.setattr(sys, "meta_path", sorted(sys.meta_path, key=lambda one: places.get(type(one).__module__, 3)))
    module = importlib.import_module(name)
    assert seen == (["ours", "wrapt"] if wrapt_first else ["wrapt", "ours"])
    assert type(module.__spec__.loader) is importlib.machinery.SourceFileLoader
