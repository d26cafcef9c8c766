"""Builds a C file for this processor, once, and loads it."""

import ctypes
import functools
import hashlib
import os
import shlex
import subprocess
import sys
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_cache_path

from otaflsim.core.files import replacing, sha256

# Where a source is vectorised by hand, GCC's own attempts on top made it three times slower.
_FLAGS = ("-O2", "-fno-tree-vectorize", "-march=native", "-ffp-contract=fast", "-fPIC")
_building = threading.Lock()
_reported: set[str] = set()


@dataclass(frozen=True)
class Unavailable:
    """The reason why a C library could not be built or loaded, and the remedy."""

    reason: str
    remedy: str

    def report(self, work: str, alternative: str = "") -> None:
        """Print a note, once for each ``work``.

        It is not a warning, because the results differ only in rounding.
        """
        with _building:
            if work in _reported:
                return
            _reported.add(work)
        print(
            f"note: the {work} kernel is unavailable ({self.reason}), so torch computes it, "
            f"which is slower; {self.remedy}{alternative}",
            file=sys.stderr,
        )


class _CompilerError(Exception):
    pass


def load(source: Path, *flags: str, **macros: int) -> ctypes.CDLL | Unavailable:
    """Return the library that is built from the C file ``source``, with any further ``flags``."""
    with _building:
        return _load(source, (*flags, *(f"-D{macro}={value}" for macro, value in macros.items())))


@functools.cache
def _load(source: Path, flags: tuple[str, ...]) -> ctypes.CDLL | Unavailable:
    cache = user_cache_path("otaflsim") / "kernels"
    try:
        library = _built(source, [*_FLAGS, *flags], cache)
        return ctypes.CDLL(str(library))
    except _CompilerError as error:
        return Unavailable(str(error), "install a C compiler or name one in CC")
    except OSError as error:
        reason = f"{error.filename or cache}: {error.strerror}" if error.strerror else str(error)
        return Unavailable(reason, "choose another cache folder with XDG_CACHE_HOME")


def _built(source: Path, flags: list[str], cache: Path) -> Path:
    """Return the cached library, and build it first if needed.

    Its name ends in its checksum, because loading a damaged library kills the process.
    """
    compiler = [*_compiler(), *flags]
    # The predefined macros name the compiler's version and the processor's instructions.
    target = sorted(_run([*compiler, "-dM", "-E", "-x", "c", os.devnull]).splitlines())
    digest = hashlib.sha256(repr((compiler, target, source.read_bytes())).encode()).hexdigest()

    def place(library: Path) -> Path:
        return cache / f"{source.stem}-{digest[:24]}-{sha256(library)[:16]}.so"

    for library in cache.glob(f"{source.stem}-{digest[:24]}-*.so"):
        if library == place(library):
            return library
    with tempfile.TemporaryDirectory() as folder:
        fresh = Path(folder, "kernel.so")
        _run([*compiler, "-shared", str(source), "-o", str(fresh)])
        if not fresh.exists():
            raise _CompilerError(f"{compiler[0]} wrote no library")
        with replacing(library := place(fresh)) as scratch:
            scratch.write_bytes(fresh.read_bytes())
    return library


def _compiler() -> list[str]:
    command = os.environ.get("CC", "cc")
    try:
        words = shlex.split(command)
    except ValueError:
        words = []
    if not words:
        raise _CompilerError(f"CC={command!r} is not a command")
    return words


def _run(command: list[str]) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise _CompilerError(f"{command[0]}: {error.strerror}") from None
    if done.returncode:
        lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        first_error = next((line for line in lines if "error" in line), lines[0])
        raise _CompilerError(f"{command[0]} failed: {first_error}")
    return done.stdout
