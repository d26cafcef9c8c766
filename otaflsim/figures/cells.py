"""Reads files and DataFrames as tables of cells, and converts the cells to numbers or settings."""

import math
import re
from collections.abc import Collection
from pathlib import Path
from typing import TypeAlias

import pandas as pd
from pandas.api.types import is_any_real_numeric_dtype

from otaflsim.core.errors import InputError, reading
from otaflsim.core.files import write_text
from otaflsim.core.sheets import Sheet, number, texts

Source: TypeAlias = str | Path | pd.DataFrame

_FREE_TEXT = ("source", "experiment", "label", "note")
_TEXT_COLUMNS = ("point", "row", "column", "tuned", *_FREE_TEXT)
_SPACE = r"[^\S\n\r\v\f\x1c-\x1e\x85\u2028\u2029]"  # any white space except a line break
_PADDING = re.compile(rf"\A{_SPACE}+|{_SPACE}+\Z")
_QUOTED_OR_ROW_END = re.compile(r'("[^"]*")|\r(\n)')
# A spreadsheet reads these as formulas, unless they start with an apostrophe.
_FORMULA = re.compile(r"'*\s*[-+=@]")
_APOSTROPHE = re.compile(rf"\A'(?={_FORMULA.pattern})")
# This matches a negative number as accountants write it, or the error value of a formula.
_SPREADSHEET_NUMBER = r"\(\d+([.,]\d+)?\)|\d+([.,]\d+)?-|#N/A|#[A-Z/0]+[!?]"


def read_cells(source: Source, names: Collection[str]) -> pd.DataFrame:
    """Read a table as cells of text, which are empty where a value is missing.

    A DataFrame's numeric columns stay numeric. The index names each row's place, for error
    messages.

    ``names`` are lower-case column names by which the header is recognised. If the header has one
    of them only in another letter case, all its columns are put in lower case.
    """
    if isinstance(source, pd.DataFrame):
        name = "the DataFrame"
        cells = source.set_axis([f"{name}, row {row}" for row in range(len(source))])
    else:
        name, cells = str(source), _read_file(Path(source), names)
    header = [str(column).strip() for column in cells.columns]
    if any(word.lower() in names and word.lower() not in header for word in header):
        header = [word.lower() for word in header]
    cells = cells.set_axis(header, axis="columns").apply(_trimmed)
    cells = cells.loc[(cells.notna() & cells.ne("")).any(axis="columns"), cells.columns != ""]
    if cells.columns.has_duplicates:
        repeated = cells.columns[cells.columns.duplicated()][0]
        raise InputError(f"{name}: two columns are named {repeated!r}; keep one")
    if cells.empty:
        raise InputError(f"{name} has no rows under a header; run the experiment first")
    return cells


def write_cells(table: pd.DataFrame, path: Path) -> None:
    """Write ``table`` atomically as a CSV, escaping text that looks like a formula."""
    text = table.select_dtypes(exclude="number")
    table = table.assign(**{name: text[name].astype(object).map(_quoted) for name in text})
    table = table.rename(columns=_quoted)
    # The writer quotes only the line breaks that its rows end in, so it is given both.
    rows = table.to_csv(index=False, lineterminator="\r\n")
    write_text(path, _QUOTED_OR_ROW_END.sub(r"\1\2", rows))


def has_column(source: Source, name: str) -> bool:
    """Return whether a table has a column with this lower-case name, in any letter case."""
    if isinstance(source, pd.DataFrame):
        return name in [str(column).lower() for column in source.columns]
    with reading(Path(source)):
        return _find(Path(source), [name]) is not None


def _trimmed(column: pd.Series) -> pd.Series:
    """Strip the white space around a column's text.

    A label or a key's value keeps a line break at either end, because a non-raw "\\rho" starts with
    one.
    """
    if is_any_real_numeric_dtype(column):
        return column
    if column.name in _FREE_TEXT or "." in column.name:
        return texts(column).str.replace(_PADDING, "", regex=True)
    return texts(column).str.strip()


def _quoted(cell: object) -> object:
    is_formula = isinstance(cell, str) and _FORMULA.match(cell) and number(cell) is None
    return f"'{cell}" if is_formula else cell


def _find(path: Path, names: Collection[str]) -> Sheet | None:
    return Sheet.find(path, lambda header: len({word.lower() for word in header} & set(names)))


def _read_file(path: Path, names: Collection[str]) -> pd.DataFrame:
    with reading(path):
        sheet = _find(path, names)
        if sheet is None:
            raise InputError(
                f"no header names such columns as {', '.join(list(names)[:4])}; add one, separated "
                "by commas, semicolons or tabs"
            )
        numeric = [at for at, word in enumerate(sheet.header) if word.lower() not in _TEXT_COLUMNS]
        blocks = list(sheet.blocks(numeric, "save the file with commas between its cells"))
    cells = pd.concat(blocks) if blocks else pd.DataFrame(columns=sheet.header)
    cells = cells.apply(lambda column: texts(column).str.replace(_APOSTROPHE, "", regex=True))
    header = [_APOSTROPHE.sub("", word) for word in sheet.header]
    return cells.set_axis(header, axis="columns").add_prefix(f"{path}: ", axis="index")


def numbers(column: pd.Series) -> pd.Series:
    """Convert a column of cells to floats, and raise `InputError` for a cell that is no number."""
    if not is_any_real_numeric_dtype(column):
        for place, cell in column[[number(cell) is None for cell in column]].items():
            raise InputError(
                f"{place}: {column.name} is {cell!r}; "
                "write a number such as 0.75, or leave the cell empty"
            )
        column = column.map(number)
    return column.astype(float)  # unlike to_numeric, this keeps the last digit


def setting(value: object) -> str:
    """Return a setting's standard spelling, so that 1e-3 matches 0.001 and 1.0 matches 1."""
    text = str(value)
    parsed = number(text)
    if text.lower() in ("true", "false"):
        return text.lower()
    if parsed is None or not math.isfinite(parsed):
        return text
    if text.isdecimal():
        return str(int(text))
    return repr(parsed + 0.0).removesuffix(".0")


def check_settings(cells: pd.Series) -> None:
    """Refuse a spreadsheet's spelling of a number, which would become a category of its own."""
    for place, cell in cells[cells.str.fullmatch(_SPREADSHEET_NUMBER)].items():
        raise InputError(f"{place}: {cells.name} is {cell!r}; write a number such as -0.75")


def is_numeric(column: pd.Series) -> bool:
    """Return whether a column of settings holds finite numbers, and otherwise only empty cells."""
    values = [number(cell) for cell in column.unique() if cell]
    return bool(values) and all(value is not None and math.isfinite(value) for value in values)


def ordered(column: pd.Series) -> list[str]:
    """Sort the distinct settings: numbers ascending, then text as it appears, then ""."""

    def rank(text: str) -> tuple[int, float]:
        value = number(text)
        return (2, 0) if not text else (1, 0) if value is None else (0, value)

    return sorted(column.unique(), key=rank)
