"""Picks patches by the installed versions, and applies each as its target modules are imported."""

import dataclasses
import functools
import importlib
import pkgutil
import sys
from collections.abc import Iterable
from types import ModuleType

from fsdp_compat import settings, versions
from fsdp_compat.aliases import AliasSearch
from fsdp_compat.hooks import after_import
from fsdp_compat.install import Install, MovedTarget
from fsdp_compat.locate import module_exists
from fsdp_compat.problems import FsdpCompatError, warn_once
from fsdp_compat.record import Patch, Target, Wrap
from fsdp_compat.states import PatchStatus, State


def discover(package: str = "fsdp_compat.patches") -> list[Patch]:
    """The record of every patch file, in order of group and name."""
    patches = []
    for found in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
        if not found.ispkg:
            module = importlib.import_module(found.name)
            patches.append(dataclasses.replace(module.PATCH, cause=(module.__doc__ or "").strip()))
    return patches


@dataclasses.dataclass
class _Entry:
    patch: Patch
    state: State = State.DISABLED
    reason: str = "not applied"
    waiting: dict[str, list[Target]] = dataclasses.field(default_factory=dict)  # by module not yet imported
    installs: list[Install] = dataclasses.field(default_factory=list)

    def stop(self, state: State, reason: str) -> None:
        self.state, self.reason = state, reason
        self.waiting.clear()
        while self.installs:
            self.installs.pop().take_out()

    def status(self) -> PatchStatus:
        displaced = next((install for install in self.installs if install.is_displaced()), None)
        if displaced:
            return PatchStatus(self.patch, State.DISPLACED, f"other code has overwritten {displaced.label}")
        if self.state is State.PENDING:
            return PatchStatus(self.patch, self.state, f"waits for the import of {next(iter(self.waiting))}")
        return PatchStatus(self.patch, self.state, self.reason)


class Registry:
    def __init__(self, patches: Iterable[Patch]) -> None:
        self._entries = {patch.id: _Entry(patch) for patch in patches}
        self._aliases: AliasSearch | None = None  # shared by the modules that `apply` finds already imported

    def status(self, *ids: str, load: bool = False) -> list[PatchStatus]:
        entries = self._named(ids)
        if load:
            for module in dict.fromkeys(name for entry in entries for name in entry.waiting):
                self._load(module)
        return [entry.status() for entry in entries]

    def apply(self, *ids: str) -> list[PatchStatus]:
        disabled, enabled = self._listed(settings.DISABLE), self._listed(settings.ENABLE)
        only = self._listed(settings.ONLY)
        enabled |= set(settings.listed_ids(settings.ONLY))  # as written: its "all" turns no opt-in patch on
        enabled |= {settings.canonical(patch_id) for patch_id in ids}
        wanted = self._with_needs(enabled) if only and "all" not in enabled else self._entries
        entries = [entry for entry in self._named(ids) if entry.state not in (State.ACTIVE, State.PENDING)]
        for entry in entries:
            if entry.patch.id in disabled:
                entry.stop(State.DISABLED, f"turned off by {settings.DISABLE}")
            elif entry.patch.id not in wanted:
                entry.stop(State.DISABLED, f"left out of {settings.ONLY}")
            else:
                _plan(entry, asked_for=entry.patch.id in enabled)
        failed = [entry for entry in entries if entry.state is State.FAILED]
        modules = dict.fromkeys(name for entry in entries for name in entry.waiting)
        self._aliases = self._alias_search(*modules)
        try:
            for module in modules:
                after_import(module, functools.partial(self._install, module))
        finally:
            self._aliases = None
        _report(failed)
        return self.status(*ids)

    def undo(self, *ids: str) -> list[PatchStatus]:
        for entry in reversed(self._named(ids)):
            if entry.state in (State.ACTIVE, State.PENDING):
                entry.stop(State.DISABLED, "turned off by undo()")
        return self.status(*ids)

    def _named(self, ids: Iterable[str]) -> list[_Entry]:
        names = [settings.canonical(patch_id) for patch_id in ids]
        if not names or "all" in names:
            return list(self._entries.values())
        for name in names:
            if name not in self._entries:
                raise ValueError(settings.unknown_id(name, self._entries))
        return [self._entries[name] for name in dict.fromkeys(names)]

    def _listed(self, variable: str) -> set[str]:
        names = settings.listed_ids(variable)
        for name in names:
            if name != "all" and name not in self._entries:
                warn_once(f"{variable}: {settings.unknown_id(name, self._entries)}")
        return set(self._entries if "all" in names else names)

    def _with_needs(self, ids: set[str]) -> set[str]:
        needed = {need for name in ids & self._entries.keys() for need in self._entries[name].patch.needs}
        return ids if needed <= ids else self._with_needs(ids | needed)

    def _alias_search(self, *modules: str, importing: str | None = None) -> AliasSearch:
        waiting = (entry.waiting.get(module, ()) for entry in self._entries.values() for module in modules)
        return AliasSearch((target.attribute for targets in waiting for target in targets), importing)

    def _install(self, name: str, module: ModuleType) -> None:
        """Runs inside the user's import of `module`, so it raises only in strict mode."""
        module = sys.modules.get(name, module)  # transformers swaps its packages for lazy ones as it imports them
        failed, aliases = [], self._aliases or self._alias_search(name, importing=name)
        for entry in self._entries.values():
            if name not in entry.waiting:
                continue
            try:
                resolved = [Install(module, target) for target in entry.waiting.pop(name)]
                for install in resolved:
                    if install.wanted:
                        install.put_in(aliases)
                        entry.installs.append(install)
            except Exception as error:
                entry.stop(State.FAILED, str(error) if isinstance(error, MovedTarget) else repr(error))
                failed.append(entry)
                continue
            if entry.installs:
                entry.state = State.ACTIVE
            elif not entry.waiting:
                entry.stop(State.NOT_NEEDED, "the installed code has nothing for it to change")
        _report(failed)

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
            _report(entries)


def _plan(entry: _Entry, asked_for: bool) -> None:
    """Decide, with no import, whether the patch is needed and which modules it waits for."""
    patch = entry.patch
    try:
        unmet = versions.mismatch(patch.affects)
        targets = [] if unmet else [target for target in patch.targets if versions.matches(**target.when)]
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
