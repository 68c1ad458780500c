"""The engine, on a small library that each test installs for itself."""

import copy
import functools
import importlib
import inspect
import itertools
import pickle
import sys
import warnings

import pytest

from fsdp_compat import FsdpCompatError, FsdpCompatWarning, State
from fsdp_compat.engine import locate, marks, messages, settings, versions
from fsdp_compat.engine.dispatch import Event
from fsdp_compat.engine.overriding import intercept
from fsdp_compat.engine.record import Demand, Harm, Kind, Patch, Range, Supply, Wrap
from fsdp_compat.engine.registry import Registry

pytestmark = pytest.mark.quick

CORE = """
def greet():
    return "hello"

def shout(word, times=1, *, end=""):
    return word * times + end

class Base:
    def inherited(self):
        return "inherited"

class Thing(Base):
    def method(self, word="method"):
        return word

    @classmethod
    def of_class(cls):
        return cls.__name__

    @staticmethod
    def static():
        return "static"

    @property
    def size(self):
        return "size"
"""
_numbers = itertools.count()


class Library:
    def __init__(self, folder):
        self.folder, self.name = folder, f"toylib{next(_numbers)}"
        (folder / self.name).mkdir()
        files = {"__init__": "", "core": CORE, "user": "from .core import greet", "broken": "raise OSError('no')"}
        for name, source in files.items():
            (folder / self.name / f"{name}.py").write_text(source)
        self.release("1.5")

    def release(self, version):
        info = self.folder / f"{self.name}-1.dist-info"
        info.mkdir(exist_ok=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {self.name}\nVersion: {version}\n")
        importlib.invalidate_caches()

    def load(self, module="core"):
        return importlib.import_module(f"{self.name}.{module}")

    def wrap(self, attribute="greet", mark="!", module="core", **options):
        return Wrap(f"{self.name}.{module}", attribute, lambda call, *a, **k: call(*a, **k) + mark, **options)

    def patch(self, *targets, id="loud-greeting", **options):
        record = {"fixes": "", "symptom": "", "harm": Harm.CRASH, "affects": {self.name: Range("1.0", "2.0")}}
        return Patch(id=id, kind=Kind.RESCUE, targets=targets or (self.wrap(),), **record | options)


@pytest.fixture
def lib(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(messages, "_said", set())
    for variable in ("DISABLE", "ENABLE", "ONLY", "STRICT"):
        monkeypatch.delenv(f"FSDP_COMPAT_{variable}", raising=False)
    locate._spec.cache_clear()
    with warnings.catch_warnings():
        warnings.simplefilter("error", FsdpCompatWarning)
        yield Library(tmp_path)


def applied(*patches):
    registry = Registry(patches)
    registry.apply()
    return registry


def state(registry):
    return registry.status()[0].state


def test_a_patch_waits_for_its_module_and_imports_nothing(lib):
    registry = applied(lib.patch())
    assert state(registry) is State.PENDING
    assert lib.name not in sys.modules
    assert lib.load("user").greet() == "hello!"
    assert state(registry) is State.ACTIVE


@pytest.mark.parametrize("imported_first", [True, False])
def test_applying_twice_is_harmless_and_undo_restores_the_same_objects(lib, imported_first):
    if imported_first:
        lib.load("user")
    registry = applied(lib.patch())
    registry.apply()
    core, user = lib.load(), lib.load("user")
    stale, original = core.greet, inspect.unwrap(core.greet)
    assert core.greet() == user.greet() == "hello!"
    registry.undo()
    registry.undo()
    assert core.greet is user.greet is original
    assert stale() == "hello"
    registry.apply()
    assert user.greet() == stale() == "hello!"


def test_a_wrapper_on_demand_is_skipped_until_then(lib):
    demand = Demand()
    applied(lib.patch(lib.wrap(mark="?", demand=demand), lib.wrap()))
    assert lib.load().greet() == "hello!"
    demand.turn_on()
    assert lib.load().greet() == "hello?!"


def test_patches_share_an_events_wrapper_and_each_leaves_alone(lib):
    event = Event()

    def dispatch(original):
        return original() + "".join(event.handlers)

    def subscriber(name, **options):
        return lib.patch(Wrap(f"{lib.name}.core", "greet", dispatch, subscribes=(event, name)), id=name, **options)

    registry = applied(subscriber("a", after=("b",)), subscriber("b"))
    assert lib.load().greet() == "helloba"
    registry.undo("b")
    assert lib.load().greet() == "helloa"


def test_undo_takes_off_only_that_patchs_marks(lib):
    registry, thing = applied(lib.patch(id="a"), lib.patch(id="b")), lib.load().Thing()
    for name in "ab":
        marks.mark(name, thing, f"of_{name}")
    registry.undo("a")
    assert vars(thing) == {"of_b": True}


def test_undo_before_the_import_cancels_the_patch(lib):
    applied(lib.patch()).undo()
    assert lib.load().greet() == "hello"


def test_every_kind_of_method_is_wrapped_and_restored(lib):
    core = lib.load()
    before = dict(vars(core.Thing))
    names = ("method", "of_class", "static", "size", "inherited")
    registry = applied(lib.patch(*(lib.wrap(f"Thing.{name}") for name in names)))
    thing = core.Thing()
    got = [thing.method(word="word"), core.Thing.of_class(), thing.static(), thing.size, thing.inherited()]
    assert got == ["word!", "Thing!", "static!", "size!", "inherited!"]
    assert core.Base().inherited() == "inherited"
    registry.undo()
    assert dict(vars(core.Thing)) == before


def test_a_patched_function_keeps_its_signature_and_can_be_copied(lib):
    applied(lib.patch(lib.wrap(), lib.wrap("Thing.method")))
    core = lib.load()
    assert list(inspect.signature(core.Thing.method).parameters) == ["self", "word"]
    assert pickle.loads(pickle.dumps(core.greet)) is core.greet
    assert copy.deepcopy(core.Thing().method)() == "method!"


@pytest.mark.parametrize("order", list(itertools.permutations("abc")))
def test_patches_on_one_target_come_out_in_any_order(lib, order):
    core = lib.load()
    original, left = core.greet, "abc"
    registry = applied(*(lib.patch(lib.wrap(mark=name), id=name) for name in left))
    for name in order:
        assert core.greet() == "hello" + left
        assert [status.id for status in registry.status() if status.state is State.ACTIVE] == list(left)
        registry.undo(name)
        left = left.replace(name, "")
    assert core.greet is original


@pytest.mark.parametrize("order", list(itertools.permutations("abc")))
def test_the_order_is_as_declared_whatever_was_undone(lib, order):
    core, after = lib.load(), {"a": ("c",), "b": ("a",), "c": ()}
    registry = applied(*(lib.patch(lib.wrap(mark=name), id=name, after=after[name]) for name in order))
    for name in order:
        registry.undo(name)
        registry.apply(name)
        assert core.greet() == "hellocab"


def test_a_wrapper_passes_on_the_arguments_that_it_does_not_know(lib):
    applied(lib.patch(Wrap(f"{lib.name}.core", "shout", lambda original, word: original(word.upper()))))
    shout = lib.load().shout
    assert [shout("a"), shout("a", 2, end="!"), shout(word="a", times=3)] == ["A", "AA!", "AAA"]


@pytest.mark.parametrize(
    ("wrapper", "options", "reason"),
    [
        (lambda original, text: text, {}, "'word' in place of 'text'"),
        (lambda original, word, times, end: word, {}, "no argument 'end'"),
        (lambda original, *args, **kwargs: args, {"arguments": ("sep",)}, "no argument 'sep'"),
    ],
)
def test_a_signature_that_does_not_fit_fails_the_patch(lib, wrapper, options, reason):
    registry = applied(lib.patch(Wrap(f"{lib.name}.core", "shout", wrapper, **options)))
    with pytest.warns(FsdpCompatWarning, match=reason):
        assert lib.load().shout("a") == "a"
    assert state(registry) is State.FAILED


def test_a_need_that_is_off_is_said(lib):
    registry = applied(lib.patch(needs=("other",)), lib.patch(id="other"))
    registry.warn_of_gaps()
    registry.undo("other")
    assert "it needs other, which is off" in registry.status()[0].reason
    with pytest.warns(FsdpCompatWarning, match="loud-greeting may not work: it needs other"):
        registry.warn_of_gaps()


def test_a_replacement_is_left_in_charge_and_said(lib):
    registry, core = applied(lib.patch()), lib.load()
    core.greet = theirs = functools.wraps(core.greet)(lambda: "theirs")
    assert (core.greet(), state(registry)) == ("theirs", State.DISPLACED)
    with pytest.warns(FsdpCompatWarning, match="other code has overwritten .*core.greet"):
        registry.warn_of_gaps()
    registry.undo()
    assert core.greet is theirs


def test_only_here_leaves_the_defining_module_alone(lib):
    applied(lib.patch(lib.wrap(module="user", only_here=True)))
    assert (lib.load("user").greet(), lib.load().greet()) == ("hello!", "hello")


def test_supply_adds_only_what_is_missing(lib):
    registry = applied(lib.patch(Supply(f"{lib.name}.core", "extra", 1), Supply(f"{lib.name}.core", "greet", 2)))
    core = lib.load()
    assert (core.extra, core.greet()) == (1, "hello")
    registry.undo()
    assert not hasattr(core, "extra")


def test_a_replacement_that_came_before_the_import_is_patched(lib):
    core = lib.load()
    core.greet = lambda: "theirs"
    assert (state(applied(lib.patch())), core.greet()) == (State.ACTIVE, "theirs!")


def test_only_the_packages_own_wrappers_are_known_to_call_the_patch(lib):
    registry, core = applied(lib.patch()), lib.load()
    intercept(core, "greet", lambda original: original() + "?")
    assert (core.greet(), state(registry)) == ("hello!?", State.ACTIVE)
    ours = core.greet
    core.greet = lambda calls=False: ours() if calls else "theirs"
    assert state(registry) is State.DISPLACED


@pytest.mark.parametrize(("version", "expected"), [("0.9", State.NOT_NEEDED), ("2.0rc1", State.ACTIVE)])
def test_the_installed_version_decides(lib, version, expected):
    lib.release(version)
    assert applied(lib.patch()).status(load=True)[0].state is expected


def test_an_absent_package_and_a_newer_one_are_reported(lib, monkeypatch):
    monkeypatch.setitem(versions.NEWEST_VERIFIED, lib.name, "1.4")
    absent, newer = applied(lib.patch(id="a", affects={"no_such_package": Range()}), lib.patch()).status(load=True)
    assert absent.state is State.ABSENT
    assert newer.state is State.ACTIVE
    assert "newer than verified" in newer.reason


def test_an_unparsable_version_warns_once_for_all_patches(lib):
    lib.release("nightly-build")
    with pytest.warns(FsdpCompatWarning, match="nightly-build.*first,second") as caught:
        registry = applied(lib.patch(id="first"), lib.patch(id="second"))
        registry.apply()
    assert len(caught) == 1
    assert state(registry) is State.FAILED
    assert lib.load().greet() == "hello"


@pytest.mark.parametrize("moved", [{"attribute": "gone"}, {"attribute": "Gone.method"}, {"module": "gone"}])
def test_a_moved_target_warns_once_and_installs_nothing(lib, moved):
    with pytest.warns(FsdpCompatWarning, match="(?i)gone.*loud-greeting") as caught:
        registry = applied(lib.patch(lib.wrap(), lib.wrap(**moved)))
        assert lib.load().greet() == "hello"
    assert len(caught) == 1
    assert state(registry) is State.FAILED


def test_a_target_missing_from_a_later_module_takes_the_whole_patch_out(lib):
    applied(lib.patch(lib.wrap(), lib.wrap("gone", module="user")))
    assert lib.load().greet() == "hello!"
    with pytest.warns(FsdpCompatWarning):
        assert lib.load("user").greet() == lib.load().greet() == "hello"


def test_optional_and_version_bound_targets_are_skipped(lib):
    skipped = lib.wrap("gone", optional=True), lib.wrap("gone", when={lib.name: Range("1.6")})
    assert applied(lib.patch(lib.wrap(), *skipped)).status(load=True)[0].state is State.ACTIVE


def test_a_module_that_cannot_be_imported_fails_its_patch(lib):
    with pytest.warns(FsdpCompatWarning, match="cannot import"):
        assert applied(lib.patch(lib.wrap(module="broken"))).status(load=True)[0].state is State.FAILED


def test_strict_mode_raises(lib, monkeypatch):
    monkeypatch.setenv("FSDP_COMPAT_STRICT", "1")
    applied(lib.patch(lib.wrap("gone")))
    with pytest.raises(FsdpCompatError, match="gone"):
        lib.load()


@pytest.mark.parametrize("value", ["all", " ALL ", "Loud_Greeting", "other , loud-greeting,", '"other loud-greeting"'])
def test_disable_is_forgiving_and_beats_apply(lib, monkeypatch, value):
    monkeypatch.setenv("FSDP_COMPAT_DISABLE", value)
    registry = applied(lib.patch(), lib.patch(lib.wrap("Thing.method"), id="other"))
    assert registry.apply("loud-greeting")[0].state is State.DISABLED
    assert lib.load().greet() == "hello"


@pytest.mark.parametrize(
    ("variables", "on"),
    [
        ({"ONLY": "a"}, "abc"),
        ({"ONLY": '"B, opt"'}, "bco"),
        ({"ONLY": "a", "DISABLE": "b"}, "ac"),
        ({"ONLY": "c", "ENABLE": "opt"}, "co"),
        ({"ONLY": "all"}, "abcd"),
        ({"ONLY": ""}, "abcd"),
        ({"ONLY": "training"}, "bc"),
        ({"ONLY": "training,opt"}, "bco"),
        ({"ENABLE": "Training"}, "abcdo"),
        ({"DISABLE": "training", "ENABLE": "opt"}, "acd"),
    ],
)
def test_only_applies_the_named_patches_and_what_they_need(lib, monkeypatch, variables, on):
    for name, value in variables.items():
        monkeypatch.setenv(f"FSDP_COMPAT_{name}", value)
    needs = {"a": ("b",), "b": ("c",), "c": (), "d": ()}
    jobs = {"a": "loading", "b": "training", "c": "loading", "d": "loading"}
    patches = [lib.patch(lib.wrap(mark=name), id=name, needs=needs[name], job=jobs[name]) for name in needs]
    applied(*patches, lib.patch(lib.wrap(mark="o"), id="opt", opt_in=True, job="training"))
    assert lib.load().greet() == f"hello{on}"


def test_a_jobs_name_stands_for_its_patches_and_turns_no_opt_in_patch_on(lib):
    registry = applied(
        lib.patch(lib.wrap(mark="a"), id="a", job="loading"),
        lib.patch(lib.wrap(mark="b"), id="b", job="training"),
        lib.patch(lib.wrap(mark="o"), id="opt", opt_in=True, job="training"),
    )
    assert [status.id for status in registry.undo("training")] == ["b", "opt"]
    assert lib.load().greet() == "helloa"
    registry.apply("training")
    assert lib.load().greet() == "helloab"
    with pytest.raises(ValueError, match="the nearest is 'training'"):
        registry.status("trainng")


def test_only_with_a_mistyped_id_applies_nothing_and_says_so(lib, monkeypatch):
    monkeypatch.setenv("FSDP_COMPAT_ONLY", "lowd-greeting")
    with pytest.warns(FsdpCompatWarning, match="FSDP_COMPAT_ONLY.*'loud-greeting'"):
        registry = applied(lib.patch())
    assert registry.status()[0].reason == "left out of FSDP_COMPAT_ONLY"
    assert registry.apply("loud-greeting")[0].state is State.PENDING


@pytest.mark.parametrize(("value", "on"), [('"0"', False), (" 'off' ", False), ("N", False), ('"1"\r', True)])
def test_a_switch_may_be_quoted(lib, monkeypatch, value, on):
    monkeypatch.setenv("FSDP_COMPAT_GUARD", value)
    assert settings.flag("FSDP_COMPAT_GUARD") is on


def test_a_switch_that_is_neither_on_nor_off_warns(lib, monkeypatch):
    monkeypatch.setenv("FSDP_COMPAT_GUARD", "maybe")
    with pytest.warns(FsdpCompatWarning, match="FSDP_COMPAT_GUARD='maybe' is neither on nor off"):
        settings.flag("FSDP_COMPAT_GUARD")


def test_an_unknown_id_names_the_nearest(lib, monkeypatch):
    monkeypatch.setenv("FSDP_COMPAT_DISABLE", "lowd-greting")
    with pytest.warns(FsdpCompatWarning, match="'lowd-greting'.*'loud-greeting'"):
        registry = applied(lib.patch(), lib.patch(id="other"))
    assert state(registry) is State.PENDING
    with pytest.raises(ValueError, match="'other'"):
        registry.undo("othre")


def test_an_opt_in_patch_needs_asking(lib, monkeypatch):
    registry = applied(lib.patch(opt_in=True))
    assert state(registry) is State.OFF
    assert registry.apply("loud-greeting")[0].state is State.PENDING
    monkeypatch.setenv("FSDP_COMPAT_ENABLE", "loud-greeting")
    assert state(applied(lib.patch(opt_in=True))) is State.PENDING


def test_an_alias_made_in_a_circular_import_is_patched(lib):
    (lib.folder / lib.name / "core.py").write_text(f"{CORE}\nfrom . import user\n")
    Registry([lib.patch()]).apply()
    lib.load()
    assert lib.load("user").greet() == "hello!"
