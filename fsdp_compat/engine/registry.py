"""Picks patches by the installed versions, and applies each as its target modules are imported."""

import dataclasses
import functools
import importlib
import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any

import wrapt

from fsdp_compat.engine import aliases, marks, settings, slots, verified, versions
from fsdp_compat.engine.dispatch import Event
from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.locate import module_exists
from fsdp_compat.engine.messages import warn_once
from fsdp_compat.engine.record import JOBS, Patch, Supply, Target, Wrap
from fsdp_compat.engine.slots import MovedTarget, Slot
from fsdp_compat.engine.states import PatchStatus, State

_ON = (State.ACTIVE, State.PENDING)


def records(package: str = "fsdp_compat.patches") -> Iterator[tuple[ModuleType, str, Patch]]:
    """Each record as it is written, with its file's module and its name there."""
    for found in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
        module = importlib.import_module(found.name)
        for name, value in vars(module).items():
            if isinstance(value, Patch):
                yield module, name, value


def discover(package: str = "fsdp_compat.patches") -> list[Patch]:
    """The complete records, in order of job and id."""
    patches = [
        dataclasses.replace(
            patch,
            job=module.__name__.split(".")[-2],
            cause=inspect.cleandoc(patch.cause or module.__doc__ or ""),
            private_names=verified.load()["private_names"].get(patch.id, {}),
        )
        for module, _, patch in records(package)
    ]
    return sorted(patches, key=lambda patch: (JOBS.index(patch.job), patch.id))


@dataclasses.dataclass(eq=False)
class _Entry:
    patch: Patch
    depth: int  # on a shared target, a deeper patch's wrapper is further out
    state: State = State.DISABLED
    reason: str = "not applied"
    waiting: dict[str, list[Target]] = dataclasses.field(default_factory=dict)  # by module not yet imported
    wraps: list[tuple[Slot, Wrap]] = dataclasses.field(default_factory=list)
    supplies: list[Callable[[], None]] = dataclasses.field(default_factory=list)

    def stop(self, state: State, reason: str) -> None:
        self.state, self.reason, self.waiting, self.wraps = state, reason, {}, []
        while self.supplies:
            self.supplies.pop()()
        marks.undo(self.patch.id)


class Registry:
    def __init__(self, patches: Iterable[Patch], base: Patch | None = None) -> None:
        """`base` is no fix and has no status. It lies under the patches for as long as any of them is on."""
        by_id = {patch.id: patch for patch in patches}

        def depth(patch: Patch) -> int:
            return max((depth(by_id[earlier]) + 1 for earlier in patch.after), default=0)

        self._entries = {patch.id: _Entry(patch, depth(patch)) for patch in by_id.values()}
        self._base = [_Entry(base, -1)] if base else []
        self._tools: dict[str, _Entry] = {}
        self._slots: dict[tuple[Any, str], Slot] = {}
        self._events: list[Event] = []
        self._is_applying = False

    def status(self, *ids: str, load: bool = False) -> list[PatchStatus]:
        entries = self._named(ids)
        if load:
            for module in dict.fromkeys(name for entry in entries for name in entry.waiting):
                self._load(module)
        suspects = _suspects(slot for entry in entries for slot, _ in entry.wraps)
        return [self._status(entry, suspects, load) for entry in entries]

    def is_on(self, patch_id: str) -> bool:
        return self._entries[patch_id].state in _ON

    def targets(self) -> list[Slot]:
        """Those that are wrapped now."""
        return [slot for slot in self._slots.values() if slot.wrappers]

    def apply(self, *ids: str) -> list[PatchStatus]:
        disabled, enabled = self._listed(settings.DISABLE), self._listed(settings.ENABLE)
        only = self._listed(settings.ONLY)
        named = [*settings.listed_ids(settings.ONLY), *map(settings.canonical, ids)]
        wanted = self.with_needs(enabled.union(self._expand(named))) if only else self._entries
        enabled.update(named)  # as written: there, "all" and a job's name turn no opt-in patch on
        entries = [entry for entry in self._named(ids) if entry.state not in _ON]
        for entry in entries:
            if entry.patch.id in disabled:
                entry.stop(State.DISABLED, f"turned off by {settings.DISABLE}")
            elif entry.patch.id not in wanted:
                entry.stop(State.DISABLED, f"left out of {settings.ONLY}")
            else:
                _plan(entry, asked_for=entry.patch.id in enabled)
        if any(entry.state in _ON for entry in entries):
            for base in [base for base in self._base if base.state not in _ON]:
                _plan(base, asked_for=True)
                entries.append(base)
        self._start(entries)
        return self.status(*ids)

    def add_tool(self, tool: Patch) -> None:
        """Its wrappers lie under all others, and FSDP_COMPAT_DISABLE and `undo` leave them on."""
        if tool.id not in self._tools:
            self._tools[tool.id] = entry = _Entry(tool, -2)
            _plan(entry, asked_for=True)
            self._start([entry])

    def undo(self, *ids: str) -> list[PatchStatus]:
        for entry in self._named(ids):
            if entry.state in _ON:
                entry.stop(State.DISABLED, "turned off by undo()")
        if not any(map(self.is_on, self._entries)):
            for base in self._base:
                base.stop(State.DISABLED, "")
        self._rebuild()
        return self.status(*ids)

    def warn_of_gaps(self) -> None:
        """Name the patches that are on and may not do their work."""
        by_gap: dict[str, list[str]] = {}
        suspects = _suspects(self.targets())
        for entry in self._entries.values():
            for gap in filter(None, (_displacement(entry, suspects), self._lack(entry))):
                by_gap.setdefault(gap, []).append(entry.patch.id)
        for gap, ids in by_gap.items():
            warn_once(f"{','.join(ids)} may not work: {gap}. See `python -m fsdp_compat status {ids[0]}`.")

    def with_needs(self, ids: set[str]) -> set[str]:
        needed = {need for name in ids & self._entries.keys() for need in self._entries[name].patch.needs}
        return ids if needed <= ids else self.with_needs(ids | needed)

    def _status(self, entry: _Entry, suspects: list[ModuleType], compare: bool) -> PatchStatus:
        state, reason = entry.state, entry.reason
        if displacement := _displacement(entry, suspects):
            state, reason = State.DISPLACED, displacement
        elif state is State.PENDING:
            reason = f"waits for the import of {next(iter(entry.waiting))}"
        if lack := self._lack(entry):
            reason += f"; {lack}"
        changed = {slot.label for slot, _ in entry.wraps if compare and verified.has_changed(slot.label, slot.original)}
        return PatchStatus(entry.patch, state, reason, tuple(sorted(changed)))

    def _lack(self, entry: _Entry) -> str | None:
        needed = sorted(self.with_needs({entry.patch.id})) if entry.state in _ON else []
        off = [name for name in needed if self._entries[name].state in (State.DISABLED, State.FAILED)]
        return f"it needs {','.join(off)}, which is off" if off else None

    def _named(self, ids: Iterable[str]) -> list[_Entry]:
        names = self._expand([settings.canonical(patch_id) for patch_id in ids] or ["all"])
        for name in names:
            if name not in self._entries:
                raise ValueError(settings.unknown_id(name, self._entries))
        return [self._entries[name] for name in names]

    def _listed(self, variable: str) -> set[str]:
        names = self._expand(settings.listed_ids(variable))
        for name in names:
            if name not in self._entries:
                warn_once(f"{variable}: {settings.unknown_id(name, self._entries)}")
        return set(names)

    def _expand(self, names: list[str]) -> list[str]:
        """Replace "all" and each job's name with the ids of their patches."""
        ids = []
        for name in names:
            if name == "all" or name in JOBS:
                ids += [patch_id for patch_id, entry in self._entries.items() if name in ("all", entry.patch.job)]
            else:
                ids.append(name)
        return list(dict.fromkeys(ids))

    def _all(self) -> list[_Entry]:
        return [*self._tools.values(), *self._base, *self._entries.values()]

    def _start(self, entries: list[_Entry]) -> None:
        self._is_applying = True  # one search for aliases then serves all the modules that are loaded already
        try:
            for module in dict.fromkeys(name for entry in entries for name in entry.waiting):
                wrapt.register_post_import_hook(functools.partial(self._install, module), module)
        finally:
            self._is_applying = False
            self._rebuild()
        _report([entry for entry in entries if entry.state is State.FAILED])

    def _install(self, name: str, module: ModuleType) -> None:
        """Runs inside the user's import of `module`, so it raises only in strict mode."""
        module = sys.modules.get(name, module)  # transformers swaps its packages for lazy ones as it imports them
        entries = [entry for entry in self._all() if name in entry.waiting]
        for entry in entries:
            try:
                self._resolve(entry, module, entry.waiting.pop(name))
            except Exception as error:
                entry.stop(State.FAILED, str(error) if isinstance(error, MovedTarget) else repr(error))
                continue
            if entry.wraps or entry.supplies:
                entry.state = State.ACTIVE
            elif not entry.waiting:
                entry.stop(State.NOT_NEEDED, "the installed code has nothing for it to change")
        if entries and not self._is_applying:
            self._rebuild()
            _report([entry for entry in entries if entry.state is State.FAILED])

    def _resolve(self, entry: _Entry, module: ModuleType, targets: list[Target]) -> None:
        for name in _private_names(entry.patch).get(module.__name__, "").split():
            if name not in verified.names_in(module.__name__):
                raise MovedTarget(f"{module.__name__} no longer has the name {name}")
        for target in targets:
            if isinstance(target, Supply):
                entry.supplies += filter(None, [slots.supply(module, target)])
            elif isinstance(target, Wrap) and (place := slots.resolve(module, target)):
                fresh = Slot(*place, f"{module.__name__}.{target.attribute}", target.only_here)
                entry.wraps.append((self._slots.setdefault(place, fresh), target))

    def _rebuild(self) -> None:
        """Give each target the wrappers of the patches that are on, in an order that their history has no part in."""
        wanted: dict[Slot, list[Wrap]] = {slot: [] for slot in self._slots.values()}
        handlers: dict[Event, list[Any]] = {event: [] for event in self._events}
        for entry in sorted(self._all(), key=lambda entry: (entry.depth, entry.patch.id)):
            for slot, wrap in entry.wraps:
                wanted[slot].append(wrap)
                if wrap.subscribes:
                    event, handler = wrap.subscribes
                    handlers.setdefault(event, []).append(handler)
        changing = [slot for slot, wraps in wanted.items() if wraps != slot.wrappers]
        suspects = _suspects(changing)
        for slot in changing:
            slot.set_wrappers(wanted[slot], suspects)
        self._events = list(handlers)
        for event, subscribed in handlers.items():
            event.set_handlers(slots.last_of_each(subscribed))

    def _load(self, name: str) -> None:
        entries = [entry for entry in self._entries.values() if name in entry.waiting]
        try:
            if entries:
                importlib.import_module(name)
        except FsdpCompatError:
            raise
        except Exception as error:
            for entry in entries:
                entry.stop(State.FAILED, f"cannot import {name}: {error!r}")
            self._rebuild()
            _report(entries)


def _suspects(found: Iterable[Slot]) -> list[ModuleType]:
    return aliases.modules_naming(slot.name for slot in found if slot.has_aliases)


def _displacement(entry: _Entry, suspects: list[ModuleType]) -> str | None:
    for slot, _ in entry.wraps:
        if slot.is_displaced(suspects):
            return (
                f"other code has overwritten {slot.label}. Unless that code calls what it replaced, "
                "import fsdp_compat after it"
            )
    return None


def _private_names(patch: Patch) -> dict[str, str]:
    """They are those of the newest verified release, so they say nothing of an earlier one."""
    newest = {package: versions.Range(release) for package, release in versions.NEWEST_VERIFIED.items()}
    tops = {package: package.partition(".")[0] for package in patch.private_names}
    return {name: patch.private_names[name] for name, top in tops.items() if versions.matches(**{top: newest[top]})}


def _plan(entry: _Entry, asked_for: bool) -> None:
    """Decide, with no import, whether the patch is needed and which modules it waits for."""
    patch = entry.patch
    try:
        unmet = versions.mismatch(patch.affects)
        targets = [] if unmet else [target for target in patch.targets if versions.matches(**target.when)]
        packages = [] if unmet else list(_private_names(patch))
    except versions.UnreadableVersion as error:
        return entry.stop(State.FAILED, str(error))
    if unmet and versions.version_text(unmet) is None:
        return entry.stop(State.ABSENT, f"{unmet} is not installed")
    if unmet:
        return entry.stop(State.NOT_NEEDED, f"{_installed([unmet])} is outside {patch.affects[unmet]}")
    if patch.opt_in and not asked_for:
        return entry.stop(State.OFF, f"opt-in: set {settings.ENABLE}={patch.id}")
    for target in targets:
        module = next(filter(module_exists, target.modules), None)
        if module:
            entry.waiting.setdefault(module, []).append(target)
        elif not (isinstance(target, Wrap) and target.optional):
            return entry.stop(State.FAILED, f"the module {target.modules[0]} is gone")
    if not entry.waiting:
        return entry.stop(State.NOT_NEEDED, "none of its targets is affected in these versions")
    for package in packages:
        entry.waiting.setdefault(package, [])
    entry.state, entry.reason = State.PENDING, f"affects {_installed(patch.affects) or 'every version'}"


def _installed(packages: Iterable[str]) -> str:
    flag = {True: " (newer than verified)", False: ""}
    return ", ".join(f"{name} {versions.version_text(name)}{flag[versions.is_unverified(name)]}" for name in packages)


def _report(failed: list[_Entry]) -> None:
    """One warning for each cause, however many patches it stopped."""
    for reason in dict.fromkeys(entry.reason for entry in failed):
        ids = ",".join(entry.patch.id for entry in failed if entry.reason == reason)
        message = (
            f"{reason}, so this is not applied: {ids}. The job runs without it. See `python -m fsdp_compat status`; "
            f"use library releases that this package knows, or list the ids in {settings.DISABLE}."
        )
        if settings.flag(settings.STRICT):
            raise FsdpCompatError(message.replace("The job runs without it.", f"{settings.STRICT} forbids that."))
        warn_once(message)
