"""Where there is no overlay, sends a script's writes to a mirror of the file system, where it also reads them back.

The mirror starts as a folder of links to the root's entries. Before a write, each linked folder on the way becomes a
folder of links, and a linked file becomes a copy. The script runs in the mirror of its working folder, whose small
files are copies from the start, so native code can write there too. Landlock refuses whatever gets past.
"""

import builtins
import contextlib
import enum
import fcntl
import functools
import io
import os
import pathlib
import shutil
import tempfile
import threading
from collections.abc import Iterator
from typing import Any

import huggingface_hub.file_download
import wrapt

from fsdp_compat.engine.overriding import intercept
from fsdp_compat.engine.record import Original
from fsdp_compat.tools.verify.plan import Plan
from fsdp_compat.tools.verify.seal import caches
from fsdp_compat.tools.verify.seal.nearby import small_entries

Use = enum.Enum("Use", "READ ENTRY EDIT REPLACE")  # ENTRY makes or removes a name, and leaves what it names alone
_OURS = "/."  # the start of our links' targets, which tells them from the script's
_OS: dict[str, dict[str, Use | None]] = {
    "stat lstat listdir scandir access readlink chdir statvfs listxattr getxattr": {"path": Use.READ},
    "mkdir remove unlink mkfifo": {"path": Use.ENTRY},
    "rmdir chmod chown utime truncate setxattr chflags": {"path": Use.EDIT},
    "rename replace": {"src": Use.ENTRY, "dst": Use.REPLACE},
    "link": {"src": Use.EDIT, "dst": Use.ENTRY},
    "symlink": {"src": None, "dst": Use.ENTRY},
}
# These open files in native code.
_NATIVE: dict[tuple[str, str], dict[str, Use | None]] = {
    ("torch", "save"): {"obj": None, "f": Use.REPLACE},
    ("torch", "load"): {"f": Use.READ},
    ("safetensors", "safe_open"): {"filename": Use.READ},
    ("safetensors", "serialize_file"): {"tensor_dict": None, "filename": Use.REPLACE},
    ("tokenizers", "Tokenizer.save"): {"self": None, "path": Use.REPLACE},
    ("tokenizers", "Tokenizer.from_file"): {"path": Use.READ},
    ("pyarrow", "memory_map"): {"path": Use.READ},
}
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


def enter(plan: Plan, direct: list[str]) -> None:
    """Writes to the folders `direct` are real."""
    mirror = Mirror(str(plan.files), direct)
    for path in (plan.directory, *(entry.path for entry in small_entries(plan.directory, direct))):
        mirror.place(path, Use.EDIT)
    caches.bring(plan, functools.partial(mirror.place, use=Use.ENTRY))
    mirror.enable()
    os.chdir(plan.directory)


class Mirror:
    def __init__(self, root: str, direct: list[str]) -> None:
        self._root = root
        self._direct = tuple(f"{folder}/" for folder in (*direct, "/proc"))
        self._lock_file = os.open(f"{self._root}.lock", os.O_CREAT | os.O_RDWR)
        self._mutex, self._thread = threading.Lock(), threading.local()
        _fill_with_links(self._root, "/")

    def enable(self) -> None:
        os.register_at_fork(after_in_child=self._forget_other_threads)
        for names, uses in _OS.items():
            for name in filter(functools.partial(hasattr, os), names.split()):
                intercept(os, name, functools.partial(self._redirect, uses), with_aliases=False)
        intercept(os, "open", self._open_descriptor, with_aliases=False)
        intercept(io, "open", self._open, with_aliases=False)
        builtins.open = io.open
        intercept(shutil, "rmtree", self._remove_tree)
        if accessor := getattr(pathlib, "_NormalAccessor", None):  # Python 3.10 keeps the functions that it found
            for name in filter(str.isalpha, vars(accessor).keys() & vars(os).keys()):
                setattr(accessor, name, staticmethod(io.open if name == "open" else getattr(os, name)))
        for (module, path), uses in _NATIVE.items():
            wrapt.register_post_import_hook(functools.partial(self._redirect_native, path, uses), module)
        wrapt.register_post_import_hook(lambda found: intercept(found.Model, "save", _save_apart), "tokenizers.models")
        intercept(huggingface_hub.file_download, "hf_hub_download", self._download)

    def _download(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        return self.place(original(*args, **kwargs), Use.READ)

    def _forget_other_threads(self) -> None:
        self._mutex = threading.Lock()

    def _redirect_native(self, path: str, uses: dict[str, Use | None], module: Any) -> None:
        owner, name, _ = wrapt.resolve_path(module, path)
        intercept(owner, name, functools.partial(self._redirect, uses))

    def _redirect(self, uses: dict[str, Use | None], original: Original, /, *args: Any, **kwargs: Any) -> Any:
        if any(value is not None for key, value in kwargs.items() if key.endswith("dir_fd")):
            return original(*args, **kwargs)
        given = list(args)
        for position, (name, use) in enumerate(uses.items()):
            if use and position < len(given):
                given[position] = self.place(given[position], use)
            elif use and name in kwargs:
                kwargs[name] = self.place(kwargs[name], use)
        return original(*given, **kwargs)

    def _open(self, original: Original, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        uses = {"x": Use.ENTRY, "w": Use.REPLACE, "a": Use.EDIT, "+": Use.EDIT}
        use = next((use for letter, use in uses.items() if letter in mode), Use.READ)
        return original(file if kwargs.get("opener") else self.place(file, use), mode, *args, **kwargs)

    def _open_descriptor(self, original: Original, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        use = Use.REPLACE if flags & os.O_TRUNC else Use.EDIT if flags & _WRITES else Use.READ
        return self._redirect({"path": use}, original, path, flags, *args, **kwargs)

    def _remove_tree(self, original: Original, path: Any, *args: Any, **kwargs: Any) -> None:
        place = self.place(path, Use.ENTRY)
        with self._as_it_is():
            if os.path.islink(place):
                os.unlink(place)
            else:
                original(place, *args, **kwargs)

    def place(self, path: Any, use: Use) -> Any:
        """Where this path really is. One that the script has not written to stays as it was spelled."""
        if not isinstance(path, (str, bytes, os.PathLike)) or not os.fspath(path) or vars(self._thread):
            return path
        seen = os.path.abspath(os.fsdecode(path))
        if f"{seen}/".startswith(f"{self._root}/"):
            seen = seen.removeprefix(self._root) or "/"
        elif f"{seen}/".startswith(self._direct) or (seen.startswith("/dev/") and not seen.startswith("/dev/shm/")):
            return path
        with self._alone():
            found = self._walk(seen, use)
        return path if found == seen == os.path.abspath(os.fsdecode(path)) else found

    def _walk(self, seen: str, use: Use) -> str:
        names, here = seen.split("/")[1:], self._root
        while names:
            here = os.path.join(here, names.pop(0))
            if not os.path.islink(here) or (use is Use.ENTRY and not names):
                continue
            target = os.readlink(here)
            if not target.startswith(f"{_OURS}/"):
                linked = os.path.normpath(os.path.join(os.path.dirname(here), target, *names))
                return self._walk(linked.removeprefix(self._root), use)
            if use is Use.READ:
                return os.path.normpath(os.path.join(target, *names))
            os.unlink(here)
            if os.path.isdir(target):
                _fill_with_links(here, os.path.normpath(target))
            elif use is Use.EDIT and os.path.isfile(target):
                shutil.copy2(target, here)
        return here

    @contextlib.contextmanager
    def _as_it_is(self) -> Iterator[None]:
        self._thread.is_inside = True
        try:
            yield
        finally:
            vars(self._thread).clear()

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """The ranks share the mirror."""
        with self._as_it_is(), self._mutex:
            fcntl.lockf(self._lock_file, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.lockf(self._lock_file, fcntl.LOCK_UN)


def _save_apart(original: Original, model: Any, folder: str, *args: Any, **kwargs: Any) -> list[str]:
    """A vocabulary's files get their names in native code, so they are made elsewhere and moved."""
    made = original(model, tempfile.mkdtemp(), *args, **kwargs)
    return [shutil.move(path, os.path.join(folder, os.path.basename(path))) for path in made]


def _fill_with_links(folder: str, real: str) -> None:
    os.mkdir(folder)
    for name in os.listdir(real):
        os.symlink(_OURS + os.path.join(real, name), os.path.join(folder, name))
