"""Lists the example studies, and copies them into a user's folder."""

from pathlib import Path

from otaflsim.core.errors import InputError
from otaflsim.core.files import replacing
from otaflsim.core.settings import suggest

_FOLDERS = ("channels", "learning", "waveforms")
# A wheel carries the folders inside the package, and a checkout has them beside it.
_PACKAGED = Path(__file__).parent / "studies"
_HOME = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[1]


def describe_examples() -> dict[str, str]:
    """Return the first line of each study, keyed by the study's path as the manual writes it."""
    return {path.as_posix(): _text(path).partition("\n")[0].strip('#" ') for path in _studies()}


def copy_example(name: str, out: Path) -> dict[Path, bool]:
    """Copy a study and the files that it names into ``out``, and return whether each is new."""
    contents = {out / path: (_HOME / path).read_bytes() for path in _with_companions(_named(name))}
    for target, content in contents.items():
        if target.exists() and not (target.is_file() and target.read_bytes() == content):
            raise InputError(
                f"{target} differs from the example, and is not overwritten; move it, or give "
                "another --out"
            )
    is_new = {target: not target.exists() for target in contents}
    for target in contents:
        if is_new[target]:
            with replacing(target) as scratch:
                scratch.write_bytes(contents[target])
    return is_new


def _studies() -> list[Path]:
    found = (path for folder in _FOLDERS for path in (_HOME / folder).glob("[!._]*"))
    return sorted(path.relative_to(_HOME) for path in found if path.is_file())


def _text(path: Path) -> str:
    return (_HOME / path).read_text(encoding="utf-8", errors="replace")


def _named(name: str) -> list[Path]:
    studies, wanted = _studies(), Path(name.lower()).as_posix()
    found = [p for p in studies if wanted in (p.as_posix(), p.name, p.stem, p.parent.name)]
    if not found:
        names = {*_FOLDERS, *(path.stem for path in studies)}
        raise InputError(f"there is no example {name!r}; {suggest(Path(name).stem, names)}")
    return found


def _with_companions(chosen: list[Path]) -> list[Path]:
    """Add the files in the same folder that the ``chosen`` files mention, recursively.

    A config's plug-in is such a file.
    """
    studies = _studies()
    for path in chosen:
        text, neighbours = _text(path), (p for p in studies if p.parent == path.parent)
        chosen += [other for other in neighbours if other.name in text and other not in chosen]
    return chosen
