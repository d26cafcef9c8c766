"""Reads the files of a folder or an archive into memory. Nothing is ever extracted to disk."""

import gzip
import hashlib
import io
import os
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from otaflsim.core.errors import InputError
from otaflsim.data import limits

_TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_BLOCK_BYTES = 2**20

# A file's name, its size, and a function that opens it.
Entry = tuple[str, int, Callable[[], Any]]


def read_files(path: Path, wanted: Callable[[str], object]) -> dict[PurePosixPath, bytes]:
    """Read each file whose base name is ``wanted``, in sorted order. Decompress any .gz file."""
    found = {}
    listed = held = 0
    for count, (name, size, open_entry) in enumerate(_entries(path), 1):
        listed += size
        if count > limits.MAX_FILES or (listed > limits.MAX_ARCHIVE_BYTES and not path.is_dir()):
            raise InputError(
                f"holds over {limits.MAX_FILES:,} files or expands to over "
                f"{limits.MAX_ARCHIVE_BYTES / 2**30:g} GiB; keep only the data in it"
            )
        member = PurePosixPath(name.removesuffix(".gz"))
        if not any(map(_hidden, member.parts)) and wanted(member.name):
            room = min(limits.MAX_FILE_BYTES, 4 * limits.MAX_VALUES - held)
            _check_room(name, size, room)
            with open_entry() as file:
                found[member] = _read(file, name, room)
            held += len(found[member])
    return {member: found[member] for member in sorted(found, key=lambda member: member.parts)}


def by_name(files: dict[PurePosixPath, bytes]) -> dict[str, bytes]:
    """Index ``files`` by base name. Raise `InputError` if two different files share a name."""
    first: dict[str, PurePosixPath] = {}
    for member, content in files.items():
        if files[first.setdefault(member.name, member)] != content:
            raise InputError(
                f"holds both {first[member.name]} and {member}; set data.path to one's folder"
            )
    return {name: files[member] for name, member in first.items()}


def fingerprint(path: Path) -> str:
    """Return a hash that changes when any file at ``path`` is written, moved or removed."""
    digest = hashlib.sha256()
    files = _walk(path) if path.is_dir() else [("", path.stat())] if path.exists() else []
    for name, status in files:
        state = name, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        digest.update(ascii(state).encode())
    return digest.hexdigest()


def _entries(path: Path) -> Iterator[Entry]:
    if path.is_dir():
        for name, status in _walk(path):
            yield name, status.st_size, partial((path / name).open, "rb")
    elif path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as zipped:
            for info in zipped.infolist():
                if not info.is_dir():
                    name = info.filename.replace("\\", "/")  # as PowerShell writes it
                    yield name, info.file_size, partial(zipped.open, info)
    elif path.name.lower().endswith(_TAR_SUFFIXES):
        with tarfile.open(path) as tarred:
            for member in tarred:
                if member.issym() or member.islnk():
                    yield member.name, 0, partial(_refuse_link, member.name)
                elif member.isfile():
                    yield member.name, member.size, partial(tarred.extractfile, member)
    else:
        raise InputError(
            "is of no known format; give a .npz, .mat, .h5, .csv, .parquet, .xlsx or .json file, "
            "or a folder, .zip or .tar of images or IDX files, or read it with data.loader"
        )


def _walk(root: Path) -> Iterator[tuple[str, os.stat_result]]:
    """Yield the relative name and status of every visible file below ``root``, following links."""
    folders: list[tuple[str, str, tuple[str, ...]]] = [(str(root), "", ())]
    count = 0
    while folders:
        folder, prefix, ancestors = folders.pop()
        if (real := os.path.realpath(folder)) in ancestors:
            continue
        try:
            entries = [entry for entry in os.scandir(folder) if not _hidden(entry.name)]
        except OSError as error:
            raise InputError(
                f"{folder} cannot be listed ({error.strerror}); check that it exists and that you "
                "may read it"
            ) from None
        if (count := count + len(entries)) > limits.MAX_FILES:
            raise InputError(f"{root} holds over {limits.MAX_FILES:,} files; choose a subfolder")
        for entry in entries:
            if entry.is_dir():
                folders.append((entry.path, f"{prefix}{entry.name}/", (*ancestors, real)))
            elif entry.is_file():
                yield prefix + entry.name, entry.stat()
            elif entry.is_symlink():  # broken, which reading it will report
                yield prefix + entry.name, entry.stat(follow_symlinks=False)


def _hidden(name: str) -> bool:
    return (name.startswith(".") and name != "..") or name == "__MACOSX"


def _refuse_link(name: str) -> None:
    raise InputError(f"{name} is a link; put the file itself in the archive")


def _read(file: Any, name: str, room: int) -> bytes:
    if name.endswith(".gz"):
        file = gzip.GzipFile(fileobj=file)
    content = io.BytesIO()
    while block := file.read(_BLOCK_BYTES):
        _check_room(name, content.tell() + len(block), room)
        content.write(block)
    return content.getvalue()


def _check_room(name: str, size: int, room: int) -> None:
    if size > room:
        raise InputError(
            f"{name} expands past the limit of {limits.MAX_FILE_BYTES / 2**30:g} GiB a file and "
            f"{limits.MAX_VALUES * 4 / 2**30:g} GiB in all; use less data"
        )
