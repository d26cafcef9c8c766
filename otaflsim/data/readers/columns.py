"""Finds the columns of a table that hold the inputs, targets, client ids and groups."""

from dataclasses import replace
from pathlib import Path

from otaflsim.core.errors import InputError
from otaflsim.core.sheets import Sheet
from otaflsim.core.spelling import plain
from otaflsim.data.config import DataConfig
from otaflsim.data.labels import FOR_VALUES
from otaflsim.data.readers.names import USUAL, choose, find

_ROW_NUMBERS = {"unnamed0", "id", "idx", "index", "sampleid"}


def find_columns(
    path: Path, config: DataConfig, classes: bool
) -> tuple[Sheet, list[int], list[int], int | None, int | None]:
    """Return the table, and the column indices of its inputs, targets, client ids and groups.

    The last two are None if the table has no such column.
    """
    given = _listed(config.y_key)
    if classes and len(given) > 1:
        raise InputError(f"data.y_key lists {len(given)} columns; give one or, {FOR_VALUES}")
    sheet = _find_sheet(path, given, config.sheet)
    names = sheet.header
    keys = *given, *_listed(config.x_key), config.client_key, config.group_key
    is_counted = any(isinstance(key, int) and key != -1 for key in keys)
    if is_counted and sheet.dropped and sheet.grid is None:
        raise InputError(
            f"column {sheet.dropped[0]} (from 0) is empty, so it is unclear how the columns are "
            "numbered; remove it, or give the columns by name"
        )

    def from_start(column: object) -> object:
        return len(names) + column if isinstance(column, int) and column < 0 else column

    chosen = (choose(names, "y", "train", from_start(key), "y_key") for key in given)
    targets = [column for column in chosen if column is not None]
    client = choose(names, "client", "train", from_start(config.client_key), "client_key")
    if client is None and config.partition == "natural":
        raise InputError("has no column 'client'; set data.client_key to its name")
    group = choose(names, "group", "train", from_start(config.group_key), "group_key")
    if config.x_key is not None:
        inputs = [find(names, from_start(column), "x_key") for column in _listed(config.x_key)]
    else:
        inputs = [column for column in range(len(names)) if column not in (*targets, client, group)]
    is_autoencoder = not classes and set(inputs) == set(targets)
    for column in targets:
        if (
            (column in inputs and not is_autoencoder)
            or column == client
            or targets.count(column) > 1
        ):
            raise InputError(
                f"column {names[column]!r} has two roles; give it once in data.x_key, y_key and "
                "client_key or, for an autoencoder under regression, list the same columns in both"
            )
    if not inputs:
        raise InputError(
            "has no column left for inputs; add one, or correct data.x_key, y_key and client_key"
        )
    for column in inputs if config.x_key is None else []:
        if not names[column] or plain(names[column]) in _ROW_NUMBERS:
            # In a table sorted by class, it would give the label away.
            raise InputError(
                f"column {column} (from 0), named {names[column]!r}, may be a row index; remove "
                "it, rename it, or list the input columns in data.x_key"
            )
    return sheet, inputs, targets, client, group


def _listed(key: object) -> tuple[object, ...]:
    return key if isinstance(key, tuple) else (key,)


def _find_sheet(path: Path, given: tuple[object, ...], title: str | None) -> Sheet:
    """Find the table that has the label column. Without a header, columns are named by number."""
    numbered = isinstance(given[0], int)
    wanted = set(USUAL["y"]) if given == (None,) else {plain(str(key)) for key in given}
    sheet = Sheet.find(
        path, lambda names: numbered or not wanted.isdisjoint(map(plain, names)), title, alone=True
    )
    if sheet is None:
        if numbered:
            raise InputError("has no line with a separator; use commas, semicolons or tabs")
        raise InputError(
            f"no header names a column {given[0] or 'label'!r} beside others, in text separated "
            "by commas, semicolons or tabs; set data.y_key to the label column's name or, with no "
            "header, to its number (0 is the first, -1 the last)"
        )
    sheet = sheet.without_empty_columns()
    if not numbered:
        return sheet
    numbers = [str(column) for column in range(len(sheet.header))]
    if not sheet.skipped:  # Parquet, whose names are no row
        if sheet.header != numbers:
            raise InputError("names its columns; set data.y_key to a name, and not to a number")
        return sheet
    if sheet.header[:-1] == numbers[:-1] and len(numbers) > 2:
        raise InputError(
            f"line {sheet.skipped} counts the columns, as a header would; give the label column a "
            "name there, and remove data.y_key or set it to that name"
        )
    if not any(cell.lstrip("+-.,")[:1].isdigit() for cell in sheet.header):
        raise InputError(
            f"line {sheet.skipped} has no number, so it is a header or a title; set data.y_key to "
            "a column's name, as numbers are for a table with neither, or remove that line"
        )
    return replace(sheet, header=numbers, skipped=sheet.skipped - 1)
