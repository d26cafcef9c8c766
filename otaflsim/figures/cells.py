"""CSV files and DataFrames as cells of text, and those cells as numbers or settings."""

import math
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

import pandas as pd

from otaflsim.core.errors import InputError
from otaflsim.core.files import write_text
from otaflsim.core.sheets import FRACTION, GROUPED, Sheet

Source: TypeAlias = str | Path | pd.DataFrame

_FREE_TEXT = ("source", "experiment", "label", "note")
_TEXT_COLUMNS = ("point", "row", "column", *_FREE_TEXT)
_SPACE = r"[^\S\n\r\v\f\x1c-\x1e\x85\u2028\u2029]"  # but no line break
_PADDING = re.compile(rf"\A{_SPACE}+|{_SPACE}+\Z")
_QUOTED_OR_ROW_END = re.compile(r'("[^"]*")|\r(\n)')
# A spreadsheet takes these for formulas, unless an apostrophe stands before them.
_FORMULA = re.compile(r"'*\s*[-+=@]")


def read_cells(source: Source, names: Collection[str]) -> pd.DataFrame:
    """Every cell as text, empty where missing. The index names each row's place, for errors.

    ``names`` are columns, in lower case, by which the header is known. If it spells one of them
    otherwise, all its columns are put in lower case.
    """
    if isinstance(source, pd.DataFrame):
        name = "the DataFrame"
        cells = source.astype(object).where(source.notna(), "")
        cells = cells.set_axis([f"{name}, row {row}" for row in range(len(cells))])
    else:
        name, cells = str(source), _read_file(Path(source), names).map(_unquoted)
    header = [str(column).strip() for column in cells.columns]
    if any(word.lower() in names and word not in names for word in header):
        header = [word.lower() for word in header]
    trimmed = [
        [_trimmed(str(cell), column) for cell, column in zip(row, header, strict=True)]
        for row in cells.to_numpy()
    ]
    cells = pd.DataFrame(trimmed, cells.index, header, dtype=object)
    cells = cells.loc[(cells != "").any(axis="columns"), cells.columns != ""]
    if cells.columns.has_duplicates:
        repeated = cells.columns[cells.columns.duplicated()][0]
        raise InputError(f"{name}: two columns are named {repeated!r}; keep one")
    if cells.empty:
        raise InputError(f"{name} has no rows under a header; run the experiment first")
    return cells


def write_cells(table: pd.DataFrame, path: Path) -> None:
    """Write ``table`` atomically, as a CSV in which no text is a formula to a spreadsheet."""
    text = table.select_dtypes(exclude="number")
    table = table.assign(**{name: text[name].astype(object).map(_quoted) for name in text})
    # The writer quotes only the line breaks that its rows end in, so it is given both.
    rows = table.to_csv(index=False, lineterminator="\r\n")
    write_text(path, _QUOTED_OR_ROW_END.sub(r"\1\2", rows))


def has_column(source: Source, name: str) -> bool:
    """Whether a table has a column of this lower-case name, in any letter case."""
    if isinstance(source, pd.DataFrame):
        return name in [str(column).lower() for column in source.columns]
    with _blaming(Path(source)):
        return _find(Path(source), [name]) is not None


def _trimmed(cell: str, column: str) -> str:
    """A label or a key's value keeps a line break at its end, as a non-raw "\\rho" has one."""
    return _PADDING.sub("", cell) if column in _FREE_TEXT or "." in column else cell.strip()


def _quoted(cell: object) -> object:
    is_formula = isinstance(cell, str) and _FORMULA.match(cell) and number(cell) is None
    return f"'{cell}" if is_formula else cell


def _unquoted(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (OSError, EOFError) as error:
        raise InputError(f"{path}: cannot be read ({error}); give a CSV file") from None


def _find(path: Path, names: Collection[str]) -> Sheet | None:
    return Sheet.find(path, lambda header: len({word.lower() for word in header} & set(names)))


def _read_file(path: Path, names: Collection[str]) -> pd.DataFrame:
    with _blaming(path):
        sheet = _find(path, names)
        if sheet is None:
            raise InputError(
                f"no header names such columns as {', '.join(list(names)[:4])}; add one, parted "
                "by commas, semicolons or tabs"
            )
        rows = dict(sheet.rows())
        numeric = [at for at, word in enumerate(sheet.header) if word.lower() not in _TEXT_COLUMNS]
        if sheet.decimal_mark(numeric, "save the file with commas between its cells") == ",":
            for line, cells in rows.items():
                for at in numeric:
                    cells[at] = _with_point(cells[at], line)
    places = [f"{path}: line {line}" for line in rows]
    return pd.DataFrame(rows.values(), places, sheet.header, dtype=object)


def _with_point(cell: str, line: int) -> str:
    """A cell of a file that has decimal commas."""
    bare = cell.strip()
    if "." in bare and GROUPED.fullmatch(bare):
        raise InputError(
            f"line {line}: {bare!r} stands among decimal commas; remove thousands separators"
        )
    return bare.replace(",", ".") if FRACTION.fullmatch(bare) else cell


def number(text: str) -> float | None:
    """The number that a cell holds: NaN if it is empty, None if it is other text."""
    try:
        return None if "_" in text else float(text or "nan")
    except ValueError:
        return None


def numbers(column: pd.Series) -> pd.Series:
    """A column of cells as floats."""
    values = [number(cell) for cell in column]
    if None in values:
        row = values.index(None)
        raise InputError(
            f"{column.index[row]}: {column.name} is {column.iloc[row]!r}; "
            "write a number such as 0.75, or leave the cell empty"
        )
    return pd.Series(values, index=column.index, name=column.name, dtype=float)


def setting(value: object) -> str:
    """One spelling for each setting, so that 1e-3 matches 0.001, 1.0 matches 1 and True true."""
    text = str(value)
    parsed = number(text)
    if text.lower() in ("true", "false"):
        return text.lower()
    if parsed is None or not math.isfinite(parsed):
        return text
    if text.isdecimal():
        return str(int(text))
    return repr(parsed + 0.0).removesuffix(".0")


def is_numeric(column: pd.Series) -> bool:
    """Whether a column of settings holds finite numbers, and otherwise only empty cells."""
    values = [number(cell) for cell in column.unique() if cell]
    return bool(values) and all(value is not None and math.isfinite(value) for value in values)


def ordered(column: pd.Series) -> list[str]:
    """The distinct settings: numbers ascending, then text as it first appears, then the empty."""

    def rank(text: str) -> tuple[int, float]:
        value = number(text)
        return (2, 0) if not text else (1, 0) if value is None else (0, value)

    return sorted(column.unique(), key=rank)
