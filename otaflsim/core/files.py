"""Atomic writes, which leave either the old file or the whole new one, and file checksums."""

from __future__ import annotations

import hashlib
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from otaflsim.core.lazy import np

_SCRATCH = ".partial-"
_PAUSES_SECONDS = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path with the same suffix, and move it onto ``path`` once it is written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f"{_SCRATCH}{secrets.token_hex(4)}-{path.name}")
    try:
        yield scratch
        with scratch.open("r+b") as file:
            os.fsync(file.fileno())
        _move(scratch, path)
    except OSError as error:
        if error.errno and error.filename in (None, str(scratch)):  # a full disk names no file
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        scratch.unlink(missing_ok=True)


def _move(scratch: Path, path: Path) -> None:
    """Move ``scratch`` onto ``path``, and retry for a few seconds if that is refused.

    Windows refuses while any process has either file open, as a sweep's monitor briefly does.
    """
    for pause in (*_PAUSES_SECONDS, None):
        try:
            scratch.replace(path)
            return
        except PermissionError as error:
            if pause is None:
                problem = f"{error.strerror}; close any program that has it open"
                raise PermissionError(error.errno, problem, str(path)) from error
            time.sleep(pause)


def remove_leftovers(folder: Path) -> None:
    """Delete the scratch files of killed writers. Lock the folder against live writers first."""
    for leftover in folder.glob(f"{_SCRATCH}*"):
        leftover.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Replace ``path`` atomically with UTF-8 text."""
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="\n")


def write_array(path: Path, array: np.ndarray) -> None:
    """Replace a .npy file atomically."""
    with replacing(path) as scratch:
        np.save(scratch, array)


def sha256(path: Path) -> str:
    """Return the hexadecimal SHA-256 of a file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
