"""Parquet files and workbooks, whose cells have types."""

import datetime
import io
import re
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

TABLE = pd.read_csv(
    io.StringIO("gain,label,client,delay\n0.1,los,7,2\n-3,nlos,10,0.04\n1e-30,los,10,6\n")
)
X = TABLE[["gain", "delay"]].to_numpy().tolist()


@pytest.fixture
def saved(tmp_path):
    def save(suffix, table=TABLE, **options):
        path = tmp_path / f"mesures é{suffix}"
        if suffix == ".parquet":
            table.to_parquet(path, **options)
        else:
            table.to_excel(path, **{"index": False} | options)
        return path

    return save


@pytest.mark.parametrize(
    ("suffix", "table", "options"),
    [
        (".parquet", TABLE, {}),
        (".parquet", TABLE.set_axis([9, 4, 4]), {}),
        (".parquet", TABLE.set_index("client"), {}),
        (".parquet", TABLE.convert_dtypes().astype({"label": "category"}), {}),
        (".parquet", TABLE.astype(str), {}),
        (".xlsx", TABLE, {}),
        (".xlsx", TABLE.rename(columns=str.upper), {"startrow": 3, "startcol": 2}),
        (".xlsx", TABLE.reindex([0, 9, 1, 2, 9]), {"na_rep": " "}),
        (".xlsx", TABLE.assign(delay=[2, "0,04", "6"]), {}),
    ],
)
def test_it_reads_as_the_csv_does(source, saved, suffix, table, options):
    read = source(saved(suffix, table, **options), partition="natural")
    assert (read.x.tolist(), read.y.tolist(), read.client.tolist()) == (X, [0, 1, 0], [0, 1, 1])
    assert (read.class_names, read.client_names) == (["los", "nlos"], ["7", "10"])


@pytest.mark.parametrize("suffix", [".parquet", ".xlsx"])
def test_flags_are_inputs_and_numbers_are_targets(source, saved, suffix):
    path = saved(suffix, TABLE.assign(on=[True, False, True]))
    read = source(path, classes=False, x_key=["on"], y_key=["gain", "delay"])
    assert (read.x.tolist(), read.values.tolist()) == ([[1], [0], [1]], X)


@pytest.mark.parametrize("suffix", [".parquet", ".xlsx"])
@pytest.mark.parametrize(
    ("column", "values", "cause"),
    [
        ("gain", [1, None, 2], "missing"),
        ("gain", pd.array([1, None, 2], "Int64"), "missing"),
        ("label", ["a", None, "b"], "missing"),
        ("gain", pd.to_datetime([0, 1, 2], unit="D"), "no number"),
        ("gain", [datetime.time(hour) for hour in (1, 2, 3)], "no number"),
        ("gain", [[1.5, 2], [3, 4], [5, 6]], "number"),
        ("label", ["a", "#NUM!", "b"], "missing"),
    ],
)
def test_a_cell_that_is_no_number_is_named(refusal, saved, suffix, column, values, cause):
    message = refusal(saved(suffix, TABLE.assign(**{column: values})))
    row = 1 + (cause == "missing") + (suffix == ".xlsx")
    assert f"row {row}:" in message and f"column '{column}'" in message and cause in message


def test_a_duration_is_no_number(refusal, saved):
    table = TABLE.assign(gain=pd.to_timedelta([1, 2, 3], "s"))
    assert "no number" in refusal(saved(".parquet", table), x_key=["gain"])


def test_columns_by_number(source, refusal, saved):
    table = pd.DataFrame(np.c_[X, [1, 2, 1]], columns=["0", "1", "2"])
    for path in (saved(".parquet", table), saved(".xlsx", table, header=False)):
        assert source(path, y_key=-1).x.tolist() == X
    assert "data.y_key" in refusal(saved(".parquet", table.set_axis([*"123"], axis=1)), y_key=1)


ROWS = [["gain", "delay", "y"], *([*x, y] for x, y in zip(X, [1, 2, 1], strict=True))]


@pytest.fixture
def book(tmp_path):
    def save(hidden=(), **sheets):
        file = openpyxl.Workbook()
        for title, rows in sheets.items():
            sheet = file.create_sheet(title)
            sheet.sheet_state = "hidden" if title in hidden else "visible"
            for row in rows:
                sheet.append(row)
        file.save(tmp_path / "a.xlsx")
        return tmp_path / "a.xlsx"

    return save


def test_the_sheet_is_the_only_visible_table_or_the_named_one(source, refusal, book):
    june = [ROWS[0], *ROWS[:0:-1]]
    path = book(["June"], Notes=[["Drive test"], ["by", "Ann"]], June=june, May=ROWS)
    assert source(path).x.tolist() == X and source(path, sheet="june").x.tolist() == X[::-1]
    assert "June" in refusal(path, sheet="Jnue")
    unlabelled = [["gain", "delay", "modulation"], *ROWS[1:]]
    assert "data.y_key" in refusal(book(["Old"], Old=ROWS, May=unlabelled))
    for rows in (june, unlabelled, ROWS[1:]):
        assert "'May', 'June'; name one in data.sheet" in refusal(book(May=ROWS, June=rows))


@pytest.mark.parametrize(
    ("rows", "table", "message"),
    [
        ([*ROWS, ["#N/A"] * 3], {}, "row 5: '#N/A' in column 'gain'"),
        ([["#DIV/0!", *row] for row in ROWS[1:]], {"y_key": -1}, "row 1: '#DIV/0!' in column '0'"),
        ([*ROWS, ["=A2", "=B2", "=C2"]], {}, "sheet 'May', cell A5: a formula has no saved value"),
        ([*ROWS[:2], [None, "=B2"], *ROWS[2:]], {}, "cell B3: a formula"),
        ([[*row, "=A1"] for row in ROWS[1:]], {"y_key": -1}, "cell D1: a formula"),
    ],
)
def test_errors_and_unsaved_formulas_are_not_empty(refusal, book, rows, table, message):
    assert message in refusal(book(May=rows), **table)


def test_saved_formulas_and_unused_errors_are_read(source, refusal, book, tmp_path):
    rows = [[*ROWS[0], "note"], [0.1, "=2", 1, "#N/A"], *ROWS[2:], ["=T(1)"]]

    def with_cells(empty_text):
        with (
            zipfile.ZipFile(book(May=rows)) as old,
            zipfile.ZipFile(tmp_path / "b.xlsx", "w") as new,
        ):
            for name in old.namelist():
                text = re.sub(r"<f>2</f><v.*?</c>", "<f>2</f><v>2</v></c>", old.read(name).decode())
                new.writestr(name, re.sub(r"><f>T.*?</c>", f' t="str">{empty_text}</c>', text))
        return tmp_path / "b.xlsx"

    assert source(with_cells("<f>T(1)</f><v></v>"), x_key=["gain", "delay"]).x.tolist() == X
    assert "cell A5" in refusal(with_cells("<f>T(1)</f>"))


def test_an_ods_file_is_read_unless_it_has_formulas(source, refusal, tmp_path):
    def ods(last):
        cell = '<table:table-cell office:value-type="float" office:value="{}"/>'
        rows = ["".join(map(cell.format, row)) for row in ROWS[1:]]
        table = "".join(f"<table:table-row>{row}</table:table-row>" for row in [*rows, last])
        with zipfile.ZipFile(tmp_path / "a.ods", "w") as file:
            file.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
            file.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
            file.writestr("content.xml", f'<table:table table:name="May">{table}</table:table>')
        return tmp_path / "a.ods"

    assert source(ods(""), y_key=-1).x.tolist() == X
    assert "has formulas" in refusal(ods('<table:table-cell table:formula="of:=1"/>'), y_key=-1)


@pytest.mark.parametrize("column", ["gain", "label", "client", "site"])
@pytest.mark.parametrize("cell", [[1.0], {"a": 1}, np.eye(2000)[700]])
def test_nested_values_are_refused_where_they_are_used(source, refusal, saved, column, cell):
    table = TABLE.assign(site=[1, 2, 3], unused=[cell] * 3)
    keys = {"x_key": ["gain", "delay"], "partition": "natural", "group_key": "site"}
    assert source(saved(".parquet", table), **keys).x.tolist() == X
    path = saved(".parquet", table.assign(**{column: [cell] * 3}))
    assert f"row 1: column '{column}' holds a list" in refusal(path, **keys)


@pytest.mark.parametrize("is_text", [False, True])
def test_a_title_may_stand_above_an_empty_column(source, refusal, book, tmp_path, is_text):
    def titled(rows):
        rows = [["Drive test", *[None] * len(rows[0])], *([None, *row] for row in rows)]
        pd.DataFrame(rows).to_csv(tmp_path / "a.csv", header=False, index=False)
        return tmp_path / "a.csv" if is_text else book(May=rows)

    assert source(titled(ROWS)).x.tolist() == source(titled(ROWS[1:]), y_key=-1).x.tolist() == X
    if is_text:
        assert "column 0 (from 0) is empty" in refusal(titled(ROWS[1:]), y_key=2)
    rows = [[name, *row] for name, row in zip(["name", *"abc"], ROWS, strict=True)]
    for classes in (False, True):
        path = titled([*rows, ["Total", -2.9, 8.04, 4]])
        assert "6: 'Total' stands alone" in refusal(path, classes=classes, x_key=["gain"])


def test_what_else_is_refused(refusal, saved, tmp_path, monkeypatch):
    assert "row index" in refusal(saved(".xlsx", index=True))
    note = TABLE.assign(**{" ": [None, "check", None]})
    assert "row 3: has a cell beyond" in refusal(saved(".xlsx", note))
    assert "row 3: '1.234'" in refusal(saved(".xlsx", TABLE.assign(gain=[1, "1.234", 2])))
    for suffix in (".xlsx", ".parquet"):
        (tmp_path / f"a{suffix}").write_text("a,y\n1,0\n")
        assert "cannot be read" in refusal(tmp_path / f"a{suffix}")
    monkeypatch.setattr("otaflsim.core.sheets.MAX_PARQUET_CELLS", 11)
    assert "over the limit" in refusal(saved(".parquet"))
