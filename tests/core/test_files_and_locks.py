import errno
import logging
import os
import re
import time
from pathlib import Path

import pytest

from otaflsim.core import files, locks
from otaflsim.core.errors import InputError
from otaflsim.experiments.store.folder import Folder


@pytest.fixture
def refusals(monkeypatch):
    """A list of errors that the next replacements raise, as Windows does for an open file."""
    errors, replace = [], Path.replace

    def refuse(source, target):
        if errors:
            raise PermissionError(errno.EACCES, errors.pop(), str(source), None, str(target))
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", refuse)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    return errors


def test_a_file_that_is_open_for_a_moment_is_replaced(tmp_path, refusals):
    refusals += ["Access is denied"] * 3
    files.write_text(tmp_path / "a.csv", "new")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a.csv": "new"}


def test_a_file_that_stays_open_is_named_and_kept(tmp_path, refusals):
    files.write_text(tmp_path / "a.csv", "old")
    refusals += ["Access is denied"] * 100
    with pytest.raises(PermissionError, match=r"close .* open") as caught:
        files.write_text(tmp_path / "a.csv", "new")
    assert caught.value.filename == str(tmp_path / "a.csv")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a.csv": "old"}


@pytest.fixture
def notices(monkeypatch):
    """Calls a function with the text of each notice of a wait, which come without delay."""
    monkeypatch.setattr(locks, "_FIRST_NOTICE_SECONDS", 0)
    monkeypatch.setattr(locks, "_LATER_NOTICE_SECONDS", 0)
    handler, logger = logging.Handler(), logging.getLogger("otaflsim")
    logger.addHandler(handler)
    yield lambda react: setattr(handler, "emit", lambda record: react(record.getMessage()))
    logger.removeHandler(handler)


def test_a_wait_is_said_again_and_again_until_the_holder_lets_go(tmp_path, notices):
    said, holder = [], locks.acquire(tmp_path / ".lock", tmp_path, wait=True)

    def let_go_at_the_third(text):
        said.append(text)
        if len(said) == 3:
            holder.__exit__(None, None, None)

    notices(let_go_at_the_third)
    with Folder(tmp_path).locked(wait=True):
        assert len(said) == 3 and f"another process that is writing to {tmp_path};" in said[0]
    with Folder(tmp_path).locked(wait=True):
        assert len(said) == 3


@pytest.mark.filterwarnings("ignore:flock not supported")
def test_without_flock_the_marker_of_a_dead_host_has_a_way_out(tmp_path, monkeypatch, notices):
    def missing(*arguments):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", missing)
    marker, folder = tmp_path / ".lock", Folder(tmp_path)
    marker.write_text("12345\nanother-host\n")
    with pytest.raises(InputError, match=f"delete {re.escape(str(marker))}$"), folder.locked():
        pass
    notices(lambda text: Path(text.partition("delete ")[2]).unlink())
    with folder.locked(wait=True):
        assert marker.read_text().split()[0] == str(os.getpid())
    assert not marker.exists()
