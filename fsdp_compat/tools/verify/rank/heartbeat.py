"""Keeps a file that says where this rank is, so that the command can show progress and tell a hang."""

import json
import linecache
import os
import sys
import threading
import time
import traceback
from pathlib import Path
from types import FrameType

from fsdp_compat import rig
from fsdp_compat.rig.callers import is_scripts, script_line
from fsdp_compat.tools.verify.plan import Plan
from fsdp_compat.tools.verify.rank.watcher import Watcher

Stack = list[tuple[FrameType, int]]  # innermost first

_WAITING_FILES = ("distributed_c10d.py", "_functional_collectives.py", "ranks/rendezvous.py", "guard/channel.py")
_WAITING_CALLS = (".wait(", ".synchronize(")
_BETWEEN = ("wrapper", "patched", "decorate_context", "inner", "no_grad", "handle_torch_function")


def start(plan: Plan, watcher: Watcher) -> None:
    path = Path(plan.folder, f"rank{rig.rank()}.beat")
    threading.Thread(target=_beat, args=(path, watcher, threading.get_ident()), daemon=True).start()


def describe(stack: Stack) -> str:
    """The script's line, and the libraries' public calls from there on: `train.py:41, in save_model > barrier`."""
    names: list[str] = []
    for frame, _ in stack:
        if is_scripts(frame):
            break
        name, module = frame.f_code.co_name, frame.f_globals.get("__name__", "")
        if name[0].isalpha() and name not in (*_BETWEEN, *names) and not module.startswith("fsdp_compat"):
            names.insert(0, name)
    calls = " > ".join(names if len(names) < 4 else [names[0], "...", *names[-2:]])
    return ", in ".join(filter(None, (script_line(stack), calls)))


def _beat(path: Path, watcher: Watcher, thread: int) -> None:
    waiting, since = None, time.monotonic()
    while True:
        stack = list(traceback.walk_stack(sys._current_frames()[thread]))
        if (found := _wait_in(stack)) is None or found != waiting:
            waiting, since = found, time.monotonic()
        beat = {"pid": os.getpid(), "steps": watcher.steps, "ended": watcher.has_ended}
        beat |= {"waited": time.monotonic() - since, "where": describe(stack)}  # type: ignore[dict-item]
        path.with_suffix(".draft").write_text(json.dumps(beat))
        path.with_suffix(".draft").replace(path)
        del stack
        time.sleep(0.25)


def _wait_in(stack: Stack) -> FrameType | None:
    """The frame that waits for other ranks. Each call has a frame of its own, so a busy loop is no wait."""
    inside = [frame for frame, _ in stack if frame.f_code.co_filename.endswith(_WAITING_FILES)]
    if inside:
        return inside[-1]
    frame, line = stack[0]
    text = linecache.getline(frame.f_code.co_filename, line or 0)
    is_thread = frame.f_globals.get("__name__", "").partition(".")[0] in sys.stdlib_module_names
    return frame if any(call in text for call in _WAITING_CALLS) and not is_thread else None
