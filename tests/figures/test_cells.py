"""The CSV files that figures read and write, as spreadsheets save and open them."""

import csv
import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.text import Text

from otaflsim import sweep
from otaflsim.core.errors import InputError
from otaflsim.figures import comparison_table, plot
from otaflsim.figures.cells import numbers, read_cells, write_cells

RESULTS = """point,label,seed,link.sigma_g,status,round,accuracy
a,"Bruité, 1",0,0.001,done,1000,0.5
b,"Bruité, 1",1,0.001,done,1000,0.7
c,"1,5",0,0.25,done,1000,0.25
"""
LEDGER = """row,column,published,seed,status,value,note
Méthode,Dir = 0.1,90.8,0,done,88.5,
Méthode,Dir = 0.1,90.8,1,done,89.5,
Local,Dir = 0.1,84.25,,,,
"""

forms = st.fixed_dictionaries(
    {
        "marks": st.sampled_from([",.", ";.", ";,", "\t.", "\t,", ",,"]),
        "newline": st.sampled_from(["\n", "\r\n", "\r"]),
        "encoding": st.sampled_from(["utf-8", "utf-8-sig"]),
        "case": st.sampled_from([str, str.upper, str.title]),
        "title": st.sampled_from([[], [["Essai, mai"], []], [["By seed", "round", ""]]]),
        "gap": st.sampled_from([[], [[]], [["", "", ""]]]),
    }
)


def resave(text, folder, marks, newline, encoding, case, title, gap):
    def local(column, cell):
        is_text = column in ("label", "column") or column.startswith("plot_")
        return cell if is_text else cell.replace(".", marks[1])

    header, *rows = csv.reader(io.StringIO(text))
    path = folder / "mes résultats.csv"
    with path.open("w", encoding=encoding, newline="") as file:
        writer = csv.writer(file, delimiter=marks[0], lineterminator=newline)
        writer.writerows([*title, map(case, header)])
        for row in rows:
            writer.writerows([*gap, map(local, header, row)])
    return path


@settings(max_examples=12)
@given(forms)
def test_results_and_a_figures_numbers_as_people_save_them(tmp_path_factory, form):
    folder = tmp_path_factory.mktemp("é a")
    text = plot(resave(RESULTS, folder, **form), where="sigma_g=1e-3", out=folder / "one.md")
    assert "60 ± 10" in text
    text = plot(resave(RESULTS, folder, **form), out=folder / "all.md")
    assert "| Bruité, 1 | 60 ± 10 |\n| 1,5 | 25.0<sup>n=1</sup> |" in text
    numbers = (folder / "all.csv").read_text(encoding="utf-8")
    assert plot(resave(numbers, folder, **form), out=folder / "again.md") == text


@given(forms)
def test_a_papers_table_as_people_save_it(tmp_path_factory, form):
    lines = comparison_table(resave(LEDGER, tmp_path_factory.mktemp("é a"), **form)).splitlines()
    assert lines[0] == "|  | Dir = 0.1 |"
    assert lines[2:4] == ["| Méthode | 89.0 ± 0.5 (90.8) |", ""]
    assert "nothing was run" in lines[4]


@given(st.text("=+-@'\",;\ta1é\r\n\v\x85\u2028").map(lambda text: text.strip("\t")).filter(bool))
def test_any_label_comes_back(tmp_path_factory, label):
    path, table = tmp_path_factory.mktemp("cells") / "a.csv", pd.DataFrame({"label": [label]})
    write_cells(table.assign(seed=0), path)
    assert list(read_cells(path, ["label", "seed"])["label"]) == [label]
    assert list(read_cells(table, ["label"])["label"]) == [label]


@pytest.mark.parametrize("label", ["=1+1", "+ momentum", "-3 dB", "@home", " =A1"])
def test_no_text_is_a_formula_and_numbers_stay_numbers(tmp_path, label):
    write_cells(pd.DataFrame({"label": [label], "snr": ["-3"], "mean": [-0.5]}), tmp_path / "a.csv")
    assert (tmp_path / "a.csv").read_text().splitlines()[1] == f"'{label},-3,-0.5"


@pytest.mark.parametrize("mark", ["\r", "\n", "\r\n", '"', "\x85", "\u2028"])
def test_line_breaks_survive_in_any_column_and_its_name(tmp_path, mark):
    table = pd.DataFrame({f"my{mark}key": [f"a{mark}b"], "label": [f"{mark}ho"], "seed": ["0"]})
    write_cells(table, tmp_path / "a.csv")
    assert read_cells(tmp_path / "a.csv", ["seed"]).to_dict("list") == table.to_dict("list")
    assert (tmp_path / "a.csv").read_bytes().endswith(b",0\n")


def test_a_label_with_line_breaks_is_swept_plotted_and_tabulated(tmp_path):
    label = "$\rho$\u2028=\n1"
    cases = [{"label": label}, {"label": "other", "link.snr_db": 0}]
    sweep({"rounds": 2, "updates": {"clients": 3, "size": 8}, "sweep": {"cases": cases}}, tmp_path)
    assert list(pd.read_csv(tmp_path / "results.csv")["label"]) == [label, "other"]
    for name, row in (("t.md", r"| \$ ho\$ = 1 | "), ("t.tex", r"\$ ho\$ = 1 & ")):
        text = plot(tmp_path, out=tmp_path / name)
        assert sum(line.startswith(row) for line in text.splitlines()) == 1
        assert plot(tmp_path / "t.csv", out=tmp_path / name) == text
    drawn = [text.get_text() for text in plot(tmp_path, kind="bars").findobj(Text)]
    assert "\\$ ho\\$ =\n1" in drawn


@pytest.mark.parametrize("dtype", ["float64", "Float64", "object", "str", "category"])
def test_numbers_keep_their_last_digit_and_their_gaps_in_any_type(tmp_path, dtype):
    values = np.random.default_rng(0).lognormal(0, 20, 200)
    values[[3, 7]] = np.nan, np.inf
    table = pd.DataFrame({"round": range(200), "mse": pd.Series(values).astype(dtype)})
    table.to_csv(tmp_path / "a.csv", sep=";", decimal="," if dtype == "float64" else ".")
    for source in (table, tmp_path / "a.csv"):
        np.testing.assert_array_equal(numbers(read_cells(source, ["round"])["mse"]), values)


def test_a_workbook_gives_its_one_visible_sheet_of_results(tmp_path):
    def read(state, last):
        with pd.ExcelWriter(tmp_path / "r.xlsx") as file:
            pd.DataFrame({"who": ["Ann"], "when": ["May"]}).to_excel(file, sheet_name="Notes")
            pd.DataFrame({"round": [1], "mse": [9]}).to_excel(file, sheet_name="Old")
            pd.DataFrame({"round": [1, 2], "mse": [3, last]}).to_excel(file, sheet_name="New")
            file.book["Old"].sheet_state = state
        return numbers(read_cells(tmp_path / "r.xlsx", ["round"])["mse"]).tolist()

    assert read("hidden", 2) == [3, 2]
    with pytest.raises(InputError, match="'Old', 'New'; hide or remove"):
        read("visible", 2)
    with pytest.raises(InputError, match="row 3: mse is '#DIV/0!'"):
        read("hidden", "#DIV/0!")


def test_results_in_parquet_or_a_workbook(tmp_path):
    table = pd.read_csv(io.StringIO(RESULTS))
    table.to_parquet(tmp_path / "r.parquet")
    table.to_excel(tmp_path / "r.xlsx", index=False)
    for name in ("r.parquet", "r.xlsx"):
        text = plot(tmp_path / name, out=tmp_path / "t.md")
        assert "| Bruité, 1 | 60 ± 10 |\n| 1,5 | 25.0<sup>n=1</sup> |" in text
