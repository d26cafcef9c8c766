import csv
import gzip

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

CLEAN = "gain,label,client,delay\n1.5,los,ann,2\n-3,nlos,bo,4e-2\n0,los,bo,6\n"
X = [[1.5, 2], [-3, 0.04], [0, 6]]


@pytest.fixture
def saved(tmp_path):
    def save(content, name="mesures é.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("\n", "\n\n,,,\n"),
        CLEAN.replace("-", "\u2212").replace("1.5", "１．５"),
        CLEAN.replace("label,client", "Label,CLIENT"),
        "Drive test, May\n\nby label\n" + CLEAN,
        "Labels,,,\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
    ],
)
def test_as_people_save_it(source, saved, content):
    read = source(saved(content), partition="natural")
    assert (read.x.tolist(), read.y.tolist(), read.client.tolist()) == (X, [0, 1, 0], [0, 1, 1])
    assert (read.class_names, read.client_names) == (["los", "nlos"], ["ann", "bo"])


@given(
    st.lists(st.floats(-1e30, 1e30), min_size=6, max_size=6),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(['a "b"', "a,b;c", "=1+1", "two\nlines", "日本"]),
)
def test_what_csv_writes_is_read_back(source, tmp_path_factory, values, delimiter, quoting, word):
    path, x = tmp_path_factory.mktemp("csv") / "a.csv", np.reshape(values, (2, 3)).tolist()
    with path.open("w", encoding="utf-8", newline="") as file:
        rows = [["y", "a", "b", "c"], ["0", *x[0]], [word, *x[1]]]
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows(rows)
    assert source(path).x.tolist() == x and source(path).class_names == ["0", word]


def test_the_client_column_is_never_an_input(source, saved):
    assert source(saved(CLEAN.replace("client", "who")), client_key="who").x.tolist() == X


def test_chosen_columns(source, saved):
    read = source(saved(CLEAN.replace("1.5", "1")), x_key=["Delay"], y_key="gain")
    assert (read.x.tolist(), read.y.tolist()) == ([[2], [0.04], [6]], [2, 0, 1])


def test_a_decimal_comma(source, saved):
    path = saved(CLEAN.replace(",", ";").replace(".", ","))
    assert source(path).x.tolist() == source(path, decimal=",").x.tolist() == X


@pytest.mark.parametrize(("header", "table"), [("", {"y_key": -1}), ("a b label", {})])
def test_what_savetxt_writes(source, tmp_path, header, table):
    np.savetxt(tmp_path / "a.txt", np.c_[X, [1, 2, 1]], "%16.7e", header=header, comments="")
    read = source(tmp_path / "a.txt", **table)
    assert (read.x.tolist(), read.y.tolist()) == (X, [0, 1, 0])


def test_a_doubtful_number_is_found_in_any_block(source, refusal, saved, monkeypatch):
    monkeypatch.setattr("otaflsim.core.sheets._BLOCK_CELLS", 2)
    whole = "a;y\n1;0\n2;1\n3;0\n"
    assert source(saved(whole + "4,5;1\n6;0\n1,234;1\n")).x.T.tolist() == [[1, 2, 3, 4.5, 6, 1.234]]
    assert "line 5: '1.234'" in refusal(saved(whole + "1.234;1\n"))


def test_no_header(source, saved):
    read = source(saved(gzip.compress(b"5,6,1\n7,8,2.0\n9,9,2\n"), "a.csv.gz"), y_key=-1)
    assert (read.x.tolist(), read.y.tolist()) == ([[5, 6], [7, 8], [9, 9]], [0, 1, 1])


ROWS = np.arange(30)
NOISE = np.random.default_rng(0).normal(size=30)


@pytest.mark.parametrize("numbers", [ROWS + 1, ROWS**2, -ROWS, ROWS * 7 % 30])
@pytest.mark.parametrize(("header", "name", "y_key"), [("", "1", -1), ("a,No.,y", "No.", None)])
def test_a_row_number_is_refused(refusal, tmp_path, numbers, header, name, y_key):
    table = np.c_[NOISE, numbers, ROWS // 10]
    np.savetxt(tmp_path / "a.csv", table, delimiter=",", header=header, comments="")
    assert f"column '{name}' looks like a row number" in refusal(tmp_path / "a.csv", y_key=y_key)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("column", "x_key"),
    [(ROWS, [0, 1]), (np.sort(NOISE), [0, 1]), (ROWS // 28, None), ((1e6 * NOISE).round(), None)],
)
def test_other_columns_and_listed_ones_are_read(source, tmp_path, column, x_key):
    np.savetxt(tmp_path / "a.csv", np.c_[column, NOISE, ROWS // 10], delimiter=",")
    assert np.array_equal(source(tmp_path / "a.csv", y_key=-1, x_key=x_key).x[:, 0], column)


@pytest.mark.parametrize(
    ("content", "table", "message"),
    [
        ("a;y\n.5;0\n1,5;1\n", {}, "line 3: '1,5' in column 'a' is no number; remove thousands"),
        ("a;y\n1;0\n1,500;1\n", {}, "line 3: '1,500' may be a fraction or thousands"),
        ("ID,a,y\n1,1,0\n2,1,1\n", {}, "named 'ID', may be a row index"),
        ("a;y\n1.234;0\n", {"decimal": ","}, "line 2: '1.234'"),
        ("a,y\n1,5,0\n", {}, "line 2: has 3 cells instead of 2"),
        ("Title\na,b,y\n\n1,2\n", {}, "line 4: has 2 cells instead of 3"),
        ("a,y\n,0\n", {}, "line 2: '' in column 'a' is no number"),
        ("a,y\nnan,0\n", {}, "line 2: 'nan'"),
        ("a,y\n1,N/A\n", {}, "line 2: 'N/A' in column 'y' is a missing value"),
        ('a,y\n1,"x\n2,z\n', {}, "correct its quotes"),
        (",a,y\n0,1,0\n1,1,1\n", {}, "may be a row index"),
        ("a,y,label\n1,0,0\n", {}, "has both 'y' and 'label'; set data.y_key"),
        ("1,0\n2,1\n", {}, "set data.y_key"),
        ("0,1,label\n1,1,0\n2,2,1\n", {"y_key": 2}, "header"),
        ("0,1,2\n1,1,0\n2,2,1\n", {"y_key": 2}, "header"),
        ("a,b\n1,0\n2,1\n3,Summe\n", {"y_key": "b"}, "'Summe' stands alone"),
        ("a,y\n1,am\n2,fm\n3,Total\n", {}, "'Total' stands alone"),
        ("n,m,a,y\n1,p,1,0\n2,q,2,1\n,Sum,3,1\n", {"x_key": ["a"]}, "line 4: 'Sum' stands alone"),
        (",a,y\n,1,0\n7,2,1\n", {}, "may be a row index"),
        ("a,y\n1,01\n2,1\n3,2\n", {}, "labels '01' and '1' look alike"),
        ("a,y\n1,a b\n2,a\xa0b\n3,c\n", {}, r"'a b' and 'a\xa0b' look alike"),
        ("a,y\n1,am\n2,\x1b[32mam\x1b[0m\n3,fm\n", {}, "look alike"),
        ("a,y\n", {}, "no rows"),
        ("a,y\n2024_05,0\n", {}, "line 2: '2024_05' in column 'a'"),
        ("a,y\n?,0\n", {}, "fill in the missing value"),
        ('a,y\n"1,234.5",0\n', {}, "is no number; remove thousands separators"),
        ("a,b\n1,0\n2,1\n", {"y_key": -1}, "line 1 has no number, so it is a header or a title"),
        ("1\n2\n", {"y_key": -1}, "has no line with a separator"),
        ("a,b,c\n1,2,3\n", {"y_key": ["b", "c"]}, 'set objective = "regression"'),
        ("a,y\n1,0\n", {"x_key": ["a", "y"]}, "column 'y' has two roles"),
        ("", {}, "no header"),
        ("a,y\n1,0\n2,1\n", {"partition": "natural"}, "set data.client_key"),
        ("a,y\n1,é\n".encode("cp1252"), {}, "save it as CSV UTF-8"),
    ],
)
def test_refusals(refusal, saved, content, table, message):
    assert message in refusal(saved(content), **table)
