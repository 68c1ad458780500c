"""Moves what this machine has written from its page cache to the disk, before an earlier checkpoint is given up."""

import errno
import os
from pathlib import Path

_LOST_WRITES = (errno.EIO, errno.ENOSPC, errno.EDQUOT)


def flush_folder(folder: Path) -> None:
    """Flush all that is in it, and its own name."""
    for parent, _, names in os.walk(folder):
        for name in names:
            if not name.endswith(".distcp"):  # torch has flushed these, and there is one for each rank
                flush(Path(parent, name))
        flush(Path(parent))
    flush(folder.parent)


def flush(path: Path) -> None:
    """Flush a file's contents, or a folder's names."""
    try:
        descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0))  # a pipe would wait for a writer
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:  # otherwise the mount cannot flush, or another machine has moved the file
        if error.errno in _LOST_WRITES:
            raise OSError(error.errno, error.strerror, str(path)) from error
