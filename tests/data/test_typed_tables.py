"""Parquet files and workbooks, whose cells have types."""

import datetime
import io

import numpy as np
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
        ("gain", [[1.5, 2], [3, 4], [5, 6]], "no number"),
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


def test_the_sheet_is_the_only_one_with_labels_or_the_named_one(source, refusal, tmp_path):
    def book(name, **sheets):
        with pd.ExcelWriter(tmp_path / name) as file:
            for title, table in sheets.items():
                table.to_excel(file, sheet_name=title, index=False)
        return tmp_path / name

    path = book("a.xlsx", Empty=pd.DataFrame(), Notes=TABLE[["gain", "delay"]], May=TABLE)
    assert source(path).x.tolist() == X
    path = book("b.xlsx", May=TABLE, June=TABLE[::-1])
    assert "data.sheet" in refusal(path) and "June" in refusal(path, sheet="Jnue")
    assert source(path, sheet="june").x.tolist() == X[::-1]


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
