"""What outlives a run: new downloads from the Hub for good, and prepared data sets until the next run."""

import contextlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import torch
from huggingface_hub import constants

from fsdp_compat.tools.verify.plan import Plan

_REPOSITORIES = ("models--", "datasets--", "spaces--")


def folders() -> list[str]:
    return [os.path.realpath(constants.HF_HUB_CACHE), *_costly()]


def _costly() -> list[str]:
    datasets = os.environ.get("HF_DATASETS_CACHE") or os.path.join(constants.HF_HOME, "datasets")
    return [os.path.realpath(os.path.expanduser(folder)) for folder in (datasets, torch.hub.get_dir())]


def _kept(plan: Plan, number: int) -> Path:
    return Path(plan.folder).with_name(f"cache{number}")


def bring(plan: Plan, place: Callable[[str], str]) -> None:
    """Before a run. `place` says where a real path lies in the run's layer."""
    for number, real in enumerate(_costly()):
        if _kept(plan, number).exists():
            target = Path(place(real))
            target.parent.mkdir(parents=True, exist_ok=True)
            if target.is_symlink():
                target.unlink()
            else:
                shutil.rmtree(target, ignore_errors=True)
            _kept(plan, number).rename(target)


def keep(plan: Plan) -> None:
    """After a run."""
    for number, real in enumerate(_costly()):
        written = f"{plan.files}{real}"
        if os.path.isdir(written) and os.path.realpath(written) == written:  # else it is the mirror's link
            os.rename(written, _kept(plan, number))
    for folder, inside, _ in os.walk(plan.files):
        if os.path.basename(folder).startswith(_REPOSITORIES) and "blobs" in inside:
            with contextlib.suppress(OSError):  # a cache that is full or read-only stays as it is
                _add_downloads(Path(folder), Path(folder.removeprefix(str(plan.files))))
            shutil.rmtree(folder)
            inside.clear()


def _add_downloads(written: Path, real: Path) -> None:
    """A download is a blob, a link to it in a snapshot, and a branch's name. Nothing that exists is replaced."""
    for part in ("blobs", "snapshots", "refs", ".no_exist"):
        for folder, _, names in os.walk(written / part):
            for path in (Path(folder, name) for name in names):
                target = real / path.relative_to(written)
                if os.path.lexists(target) or path.suffix == ".incomplete":
                    continue
                if part == "snapshots" and path.is_symlink():
                    target.parent.mkdir(parents=True, exist_ok=True)
                    target.symlink_to(os.readlink(path))
                elif part != "snapshots" and path.is_file():
                    target.parent.mkdir(parents=True, exist_ok=True)
                    shutil.move(path, draft := target.with_name(f"{target.name}.{os.getpid()}.incomplete"))
                    draft.rename(target)
