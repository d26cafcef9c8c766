"""Reads tables from text, Parquet and workbooks. The errors leave the file's name to the caller."""

from __future__ import annotations

import csv
import gzip
import re
import warnings
import zipfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import filterfalse, islice, product
from pathlib import Path
from typing import Any

import pandas as pd

from otaflsim.core.errors import InputError
from otaflsim.core.settings import suggest
from otaflsim.core.spelling import ASCII_MINUS, MINUS_SIGNS
from otaflsim.core.suffixes import PARQUET, WORKBOOKS

MAX_LINE_CHARACTERS = 2**24
MAX_PARQUET_CELLS = 2**31

_SIGN = f"[-+{MINUS_SIGNS}]?"
_FRACTION = re.compile(rf"\s*{_SIGN}\d*([.,])\d+([eE]{_SIGN}\d+)?\s*")
# In such a number, the mark could be a decimal mark or a thousands separator.
_GROUPED = re.compile(rf"\s*{_SIGN}[1-9]\d{{0,2}}[.,]\d{{3}}\s*")
_ASCII_MARKS = ASCII_MINUS | {0xFF0E: "."}  # a full-width point; Python reads such digits
_XLSX_FORMULA = re.compile(rb"[<:]f[\s/>]")
_DELIMITERS = "\t;|,"
_TITLE_LINES = 50
_BLOCK_CELLS = 2**20

Rate = Callable[[list[str]], int]


@dataclass(frozen=True)
class Sheet:
    """A file's table. Text is UTF-8, and may be gzipped."""

    path: Path
    header: list[str]
    skipped: int
    """How many lines lie above the rows."""
    delimiter: str = ""
    grid: pd.DataFrame | None = None
    """The cells of a file that is not text, in their stored types."""
    dropped: tuple[int, ...] = ()
    """The stored columns that are left out of the header and the rows."""

    @classmethod
    def find(
        cls, path: Path, rate: Rate, name: str | None = None, *, alone: bool = False
    ) -> Sheet | None:
        """Find the table whose header line ``rate`` scores highest, or None if all score zero.

        ``name`` chooses one of a workbook's sheets. Without it, only visible sheets are searched,
        and ``alone`` refuses a table on a second one even if its header scores zero.
        """
        if path.suffix.lower() in WORKBOOKS:
            return _in_workbook(path, rate, name, alone)
        is_parquet = path.suffix.lower() in PARQUET
        return _best(iter([_in_parquet(path)]) if is_parquet else _in_text(path), rate)

    def without_empty_columns(self) -> Sheet:
        """Drop the columns that have neither a name nor a cell, whatever stands above them."""
        empty = [at for at, name in enumerate(self.header) if not name]
        blocks = self._stored_blocks()
        while empty and (cells := next(blocks, None)) is not None:
            empty = [at for at in empty if texts(cells[at]).str.strip().eq("").all()]
        header = [name for at, name in enumerate(self.header) if at not in empty]
        return replace(self, header=header, dropped=tuple(empty))

    def blocks(
        self,
        numeric: Sequence[int],
        remedy: str,
        decimal: str | None = None,
        unused: Collection[int] = (),
    ) -> Iterator[pd.DataFrame]:
        """Yield the non-empty rows in blocks, indexed by their line's name and column number.

        The ``numeric`` columns are converted to decimal points. Their stored mark is ``decimal``,
        or else that of their first unambiguous number. ``remedy`` tells the user what to do if
        every number is ambiguous. Only ``unused`` columns may hold nested values, such as lists.
        """
        for stored in self._stored_blocks():
            cells = stored.drop(columns=list(self.dropped))
            cells.columns = range(len(self.header))
            if self.path.suffix.lower() in PARQUET:
                self._refuse_nested(cells.drop(columns=list(unused)))
            decimal = decimal or self._decimal_mark(cells[list(numeric)], remedy)
            if decimal == ",":
                cells[list(numeric)] = _with_points(cells[list(numeric)])
            yield cells

    def _refuse_nested(self, cells: pd.DataFrame) -> None:
        for at, column in cells.select_dtypes(exclude=["number", "bool"]).items():
            place = column.first_valid_index()  # a Parquet column has one type
            if place is not None and pd.api.types.is_list_like(column[place]):
                raise InputError(
                    f"{place}: column {self.header[at]!r} holds a list or another nested value; "
                    "store one number or name in each cell"
                )

    def _stored_blocks(self) -> Iterator[pd.DataFrame]:
        width = len(self.header) + len(self.dropped)
        if self.grid is None:
            return self._text_blocks(width)
        return self._grid_blocks(self.grid, width)

    def _text_blocks(self, width: int) -> Iterator[pd.DataFrame]:
        rows = self._text_rows(width)
        while block := dict(islice(rows, _BLOCK_CELLS // width + 1)):
            yield pd.DataFrame(block.values(), list(block), dtype=object)

    def _text_rows(self, width: int) -> Iterator[tuple[str, list[str]]]:
        # Not pandas.read_csv, which pads a short row and may take a long one's start for an index.
        lines = islice(_lines(self.path), self.skipped, None)
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, strict=True)
        try:
            for cells in (cells for cells in reader if "".join(cells).strip()):
                line = f"line {self.skipped + reader.line_num}"
                if len(cells) < width or "".join(cells[width:]).strip():
                    raise InputError(
                        f"{line}: has {len(cells)} cells instead of {width}; correct or remove it"
                    )
                yield line, cells[:width]
        except csv.Error as error:
            line = f"line {self.skipped + reader.line_num}"
            raise InputError(f"{line}: {error}; correct its quotes") from None

    def _grid_blocks(self, grid: pd.DataFrame, width: int) -> Iterator[pd.DataFrame]:
        step = _BLOCK_CELLS // width + 1
        for start in range(self.skipped, len(grid), step):
            cells = grid.iloc[start : start + step].rename(index=lambda row: f"row {row + 1}")
            is_filled = cells.notna()
            for row in cells.index[is_filled.iloc[:, width:].any(axis="columns")]:
                raise InputError(f"{row}: has a cell beyond the header's last; name or clear it")
            if is_filled.any(axis=None):
                yield cells.loc[is_filled.any(axis="columns")].iloc[:, :width]

    def _decimal_mark(self, cells: pd.DataFrame, remedy: str) -> str | None:
        """Return the decimal mark of ``cells``, or None if they show none.

        A number such as 1.234 may be a fraction or thousands. It is read as a fraction in text with
        another delimiter than the semicolon. Elsewhere it is refused, unless another number shows
        the mark.
        """
        doubt = None
        for cell in filterfalse(str.isdigit, strings(cells)):
            if fraction := _FRACTION.fullmatch(cell):
                if not _GROUPED.fullmatch(cell):
                    return fraction[1]
                doubt = doubt or cell
        if doubt and self.delimiter in (";", ""):
            place = _place(cells, doubt)
            raise InputError(f"{place}: {doubt!r} may be a fraction or thousands; {remedy}")
        return "." if doubt else None


def strings(cells: pd.DataFrame) -> list[str]:
    """Return the cells that are text, row by row."""
    mixed = cells.select_dtypes(exclude=["number", "bool"]).to_numpy()
    return [cell for cell in mixed.ravel().tolist() if isinstance(cell, str)]


def texts(column: pd.Series) -> pd.Series:
    """Return a column of cells as text, with an empty string for each missing cell."""
    return column.astype(object).where(column.notna(), "").map(str).astype(object)


def number(text: str) -> float | None:
    """Return the number that a cell holds: NaN if it is empty, and None if it is other text."""
    try:
        return None if "_" in text else float(text.translate(_ASCII_MARKS) or "nan")
    except ValueError:
        return None


def _with_points(cells: pd.DataFrame) -> pd.DataFrame:
    def with_point(cell: object) -> object:
        if not isinstance(cell, str):
            return cell
        if "." in cell and _GROUPED.fullmatch(cell):
            problem = f"{cell!r} stands among decimal commas; remove thousands separators"
            raise InputError(f"{_place(cells, cell)}: {problem}")
        return cell.replace(",", ".") if _FRACTION.fullmatch(cell) else cell

    return cells.map(with_point)


def _place(cells: pd.DataFrame, text: str) -> str:
    return str(cells.apply(texts).eq(text).any(axis="columns").idxmax())


def _best(sheets: Iterator[Sheet], rate: Rate) -> Sheet | None:
    fitting = (sheet for sheet in sheets if len(sheet.header) > 1 and rate(sheet.header))
    return max(fitting, key=lambda sheet: rate(sheet.header), default=None)


def _header(cells: Sequence[object]) -> list[str]:
    header = ["" if pd.isna(cell) else str(cell).strip() for cell in cells]
    while header and not header[-1]:
        header.pop()
    return header


def _in_text(path: Path) -> Iterator[Sheet]:
    """Yield the table that each of the first lines would head, under each delimiter."""
    lines = list(islice(_lines(path), _TITLE_LINES))
    # Spaces also separate the words of titles and names, so a space is the delimiter only if no
    # other occurs.
    delimiters = [mark for mark in _DELIMITERS if any(mark in line for line in lines)] or [" "]
    for above, delimiter in product(range(len(lines)), delimiters):
        # A quote that is left open continues the header on the next line.
        is_open = lines[above].count('"') % 2 == 1
        text = lines[above:] if is_open else [lines[above]]
        reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=is_open)
        with suppress(csv.Error):  # a wrong delimiter can leave a cell of any length
            yield Sheet(path, _header(next(reader)), above + reader.line_num, delimiter)


def _lines(path: Path) -> Iterator[str]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig", newline="") as file:
        try:
            while line := file.readline(MAX_LINE_CHARACTERS):
                if len(line) == MAX_LINE_CHARACTERS:
                    raise InputError(f"has a line of over {len(line):,} characters; use .npz")
                yield line
        except UnicodeDecodeError:
            raise InputError("is not UTF-8 text; save it as CSV UTF-8") from None


def _in_parquet(path: Path) -> Sheet:
    from pyarrow.dataset import dataset

    stored = dataset(path)
    if (count := stored.count_rows() * len(stored.schema)) > MAX_PARQUET_CELLS:
        raise InputError(f"has {count:,} cells, over the limit of {MAX_PARQUET_CELLS:,}; use fewer")
    grid = pd.read_parquet(path)
    # An index with a name is a column that pandas has set aside.
    grid = grid.reset_index([name for name in grid.index.names if name and name not in grid])
    header = _header(grid.columns)
    # Times are stored as objects, so that they are not read as numbers.
    others = grid.select_dtypes(exclude=["number", "bool"]).columns
    grid = grid.astype(dict.fromkeys([*others, *grid.select_dtypes("timedelta")], object))
    grid = grid.reset_index(drop=True).set_axis(range(grid.shape[1]), axis="columns")
    return Sheet(path, header, 0, grid=grid)


def _in_workbook(path: Path, rate: Rate, name: str | None, alone: bool) -> Sheet | None:
    found = {}
    for title, grid in _grids(path, name):
        heads = enumerate(grid[:_TITLE_LINES].to_numpy(), 1)
        sheet = _best((Sheet(path, _header(head), row, grid=grid) for row, head in heads), rate)
        if sheet or (alone and (grid.count(axis="columns") > 1).sum() > 1):
            found[title] = sheet
    if len(found) > 1:
        remedy = "name one in data.sheet" if alone else "hide or remove all but one"
        raise InputError(f"has tables in the sheets {', '.join(map(repr, found))}; {remedy}")
    return next(iter(found.values()), None)


def _grids(path: Path, name: str | None) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield the title and the cells of the sheet ``name``, or else of each visible sheet."""
    # Not pandas.read_excel, which does not keep error values.
    from python_calamine import CellError, SheetTypeEnum, SheetVisibleEnum, load_workbook

    def value(cell: object) -> object:
        if isinstance(cell, CellError):
            return cell.value or "#VALUE!"
        if isinstance(cell, float) and cell.is_integer():
            return int(cell)
        return None if isinstance(cell, str) and not cell.strip() else cell

    with path.open("rb") as file, load_workbook(file) as book:
        sheets = [own for own in book.sheets_metadata if own.typ == SheetTypeEnum.WorkSheet]
        if name is None:
            titles = [own.name for own in sheets if own.visible == SheetVisibleEnum.Visible]
        elif not (titles := [own.name for own in sheets if own.name.casefold() == name.casefold()]):
            raise InputError(f"has no sheet {name!r}; {suggest(name, [s.name for s in sheets])}")
        for title in titles:
            stored = book.get_sheet_by_name(title, load_merged_cells=False)
            rows = stored.to_python(skip_empty_area=False, preserve_errors=True, empty_as_none=True)
            _refuse_unsaved(path, title, rows)
            grid = pd.DataFrame([list(map(value, row)) for row in rows], dtype=object)
            grid = grid.dropna(axis="columns", how="all")
            yield title, grid.set_axis(range(grid.shape[1]), axis="columns")


def _refuse_unsaved(path: Path, title: str, rows: list[list[Any]]) -> None:
    """Refuse a formula that may have no saved value, which calamine reads as an empty cell."""
    from openpyxl.utils import get_column_letter

    for row, column in _unsaved(path, title, rows):
        raise InputError(
            f"sheet {title!r}, cell {get_column_letter(column + 1)}{row + 1}: a formula has no "
            "saved value; open the file in a spreadsheet program, and save it as .xlsx"
        )


def _unsaved(path: Path, title: str, rows: list[list[Any]]) -> list[tuple[int, int]]:
    from openpyxl import load_workbook

    with path.open("rb") as file:
        # Like calamine, this goes by the content and not by the suffix.
        if file.read(2) != b"PK":  # .xls, where such a formula holds empty text
            return [(at, row.index("")) for at, row in enumerate(rows) if "" in row]
        with zipfile.ZipFile(file) as zipped:
            names = zipped.namelist()
            if "content.xml" in names and b"table:formula=" in zipped.read("content.xml"):
                raise InputError(
                    "has formulas, whose errors .ods may store as zeros or empty cells; open it in "
                    "a spreadsheet program, and save it as .xlsx"
                )
            # openpyxl is slow, so it reads only the workbooks that have formulas.
            if not any(_XLSX_FORMULA.search(zipped.read(n)) for n in names if n.endswith(".xml")):
                return []
        # It warns of each feature that it could not save again.
        quiet = warnings.catch_warnings(action="ignore")
        with quiet, closing(load_workbook(file, read_only=True, keep_links=False)) as book:
            sheet = book[title]
            sheet.reset_dimensions()  # some programs store wrong ones
            places = (
                (cell.row - 1, cell.column - 1)
                for row in sheet.rows
                for cell in row
                if cell.data_type == "f"
            )
            return [
                (row, at)
                for row, at in places
                if row >= len(rows) or at >= len(rows[row]) or rows[row][at] is None
            ]
