"""Locks between processes, which may be on several machines."""

import logging
import time
from contextlib import AbstractContextManager
from pathlib import Path

from otaflsim.core.errors import InputError

_FIRST_NOTICE_SECONDS = 10.0
_LATER_NOTICE_SECONDS = 600.0


def acquire(path: Path, folder: Path, *, wait: bool) -> AbstractContextManager[object]:
    """Take the lock ``path`` that guards ``folder``. Leaving the returned context releases it.

    A lock ends with its process, except on a disk without flock. There the file itself is the lock,
    and no other host can tell that its holder has died, so the user is told how to remove it.
    """
    import filelock

    lock, started = filelock.FileLock(path), time.monotonic()
    way_out = f"if none is running on any machine, delete {path}"
    timeout = _FIRST_NOTICE_SECONDS if wait else 0
    while True:
        try:
            return lock.acquire(timeout=timeout)
        except filelock.Timeout:
            if not wait:
                raise InputError(
                    f"another process is writing to {folder}; wait, or end it; {way_out}"
                ) from None
        # Not a warning: a sweep holds those back until the point ends.
        logging.getLogger(__name__).warning(
            "waited %.0f s so far for another process that is writing to %s; %s",
            *(time.monotonic() - started, folder, way_out),
        )
        timeout = _LATER_NOTICE_SECONDS
