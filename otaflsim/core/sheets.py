"""Delimited text as people and spreadsheets save it. Errors name the line, but not the file."""

from __future__ import annotations

import csv
import gzip
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path

from otaflsim.core.errors import InputError
from otaflsim.core.spelling import MINUS_SIGNS

MAX_LINE_CHARACTERS = 2**24

_SIGN = f"[-+{MINUS_SIGNS}]?"
FRACTION = re.compile(rf"{_SIGN}\d*([.,])\d+([eE]{_SIGN}\d+)?")
"""A number with either decimal mark."""
GROUPED = re.compile(rf"{_SIGN}[1-9]\d{{0,2}}[.,]\d{{3}}")
"""One whose mark could as well group thousands."""

_DELIMITERS = "\t;|,"
_TITLE_LINES = 50
_SAMPLED_ROWS = 1000


@dataclass(frozen=True)
class Sheet:
    """A table in a UTF-8 file, which may be gzipped."""

    path: Path
    delimiter: str
    header: list[str]
    skipped: int
    """How many lines lie above the rows."""

    @classmethod
    def find(cls, path: Path, rate: Callable[[list[str]], int]) -> Sheet | None:
        """The table under the first line whose cells ``rate`` highest; None if all rate zero."""
        found, best = None, 0
        lines = list(islice(_lines(path), _TITLE_LINES))
        # Spaces part the words of titles and names too, so they count only where nothing else does.
        delimiters = [mark for mark in _DELIMITERS if any(mark in line for line in lines)] or [" "]
        for above, delimiter in product(range(len(lines)), delimiters):
            # A quote that is left open continues the header on the next line.
            is_open = lines[above].count('"') % 2 == 1
            text = lines[above:] if is_open else [lines[above]]
            reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=is_open)
            with suppress(csv.Error):  # a wrong delimiter can leave a cell of any length
                header = [cell.strip() for cell in next(reader)]
                while header and not header[-1]:
                    header.pop()
                if len(header) > 1 and (rating := rate(header)) > best:
                    found, best = cls(path, delimiter, header, above + reader.line_num), rating
        return found

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """The line number and the cells, one for each column, of every row that is not empty."""
        lines = islice(_lines(self.path), self.skipped, None)
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, strict=True)
        width = len(self.header)
        try:
            for cells in reader:
                if not "".join(cells).strip():
                    continue
                line = self.skipped + reader.line_num
                if len(cells) < width or "".join(cells[width:]).strip():
                    raise InputError(
                        f"line {line}: has {len(cells)} cells instead of {width}; mend or remove it"
                    )
                yield line, cells[:width]
        except csv.Error as error:
            line = self.skipped + reader.line_num
            raise InputError(f"line {line}: {error}; mend its quotes") from None

    def decimal_mark(self, columns: Sequence[int], remedy: str) -> str:
        """The mark of the first number in ``columns`` that can be read in one way only.

        Without one it is the point, which is doubted between semicolons: where those are the
        custom, points group thousands.
        """
        doubt = ""
        for line, cells in islice(self.rows(), _SAMPLED_ROWS):
            for cell in (cells[at].strip() for at in columns if not cells[at].isdigit()):
                if fraction := FRACTION.fullmatch(cell):
                    if not GROUPED.fullmatch(cell):
                        return fraction[1]
                    if self.delimiter == ";" and not doubt:
                        doubt = f"line {line}: {cell!r} may be a fraction or thousands; {remedy}"
        if doubt:
            raise InputError(doubt)
        return "."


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
