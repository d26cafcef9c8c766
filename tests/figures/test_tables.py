import numpy as np
import pandas as pd
import pytest

from otaflsim.core.errors import InputError
from otaflsim.figures import comparison_table, plot


def test_accuracy_is_in_percent_with_its_standard_error(tmp_path, grid):
    text = plot(grid, x="mu_h", out=tmp_path / "t.md")
    assert text == (tmp_path / "t.md").read_text(encoding="utf-8")
    # Seeds one point apart have a standard error of 1/√3 points.
    assert "| 0 | 26.0 ± 0.6 | 51.0 ± 0.6 |" in text
    assert plot(tmp_path / "t.csv", out=tmp_path / "again.md") == text


def test_users_text_stays_text(tmp_path, make_run):
    table = make_run(0, [0.5], label="[a]_b & 5% | α", mse=1.234e-6)
    latex = plot(table, by="label", value="mse", out=tmp_path / "t.tex")
    assert r"{[}a{]}\_b \& 5\% \textbar{} $\alpha$ & 1.23 $\times 10^{-6}$ \\" in latex
    assert r"| \[a\]\_b \& 5% \| α | 50.0 |" in plot(table, by="label", out=tmp_path / "t.md")


@pytest.fixture
def cells():
    return pd.DataFrame(
        [
            ("Ours", "50", 0, "done", 90.0, 90.8),
            ("Ours", "50", 1, "done", 92.0, 90.8),
            ("Ours", "50", 2, "diverged", 10.0, 90.8),
            ("Ours", "100", None, None, np.nan, 90.25),
            ("Local", "50", 0, "failed", np.nan, 86),
            ("Local", "100", 0, "done", 80.0, None),
        ],
        columns=["row", "column", "seed", "status", "value", "published"],
    )


def test_ours_stands_beside_the_published(tmp_path, cells):
    lines = comparison_table(cells).splitlines()
    assert lines[0] == "|  | 50 | 100 |"
    assert lines[2] == "| Ours | 91.0 ± 1.0<sup>1D</sup> (90.8) | – (90.25) |"
    assert lines[3] == "| Local | n/a<sup>1F</sup> (86.0) | 80.0 |"
    latex = comparison_table(cells, tmp_path / "t.tex")
    assert r"91.0 $\pm$ 1.0\textsuperscript{1D} (90.8)" in latex
    assert comparison_table(tmp_path / "t.csv", tmp_path / "again.tex") == latex


def test_only_rows_and_columns_that_were_run_are_shown(tmp_path, cells):
    idle = [("Idle", "50", 70.1), ("Idle", "500", 60.1), ("Ours", "500", 80.1)]
    more = pd.concat([pd.DataFrame(idle, columns=["row", "column", "published"]), cells])
    *grid, note = comparison_table(more, tmp_path / "t.md").splitlines()
    assert grid == comparison_table(cells).splitlines()[:-1]
    assert "are left out" in note and "are left out" not in comparison_table(cells)
    assert len(pd.read_csv(tmp_path / "t.csv")) == len(more)
    assert "| Idle | – (70.1) | – (60.1) |" in comparison_table(more[:3])


@pytest.mark.parametrize(
    ("mean", "error", "cell"),
    [
        (0.123456, 0.04, "0.12 ± 0.04"),
        (0.123456, 0.014, "0.123 ± 0.014"),
        (0.123456, 0.096, "0.12 ± 0.10"),
        (0.123456, 0.00004, "0.12346 ± 0.00004"),
        (0.123456, 0, "0.123 ± 0.000"),
        (12345, 2345, "12000 ± 2000"),
        (12345.67, 0.3, "12345.7 ± 0.3"),
        (-0.0003, 0.5, "0.0 ± 0.5"),
        (2.468e-7, 3e-8, r"(2.5 ± 0.3) $\times 10^{-7}$"),
    ],
)
def test_a_mean_has_no_more_digits_than_its_error_supports(tmp_path, make_run, mean, error, cell):
    # The standard error of two values is half their distance.
    runs = pd.concat(make_run(s, [0.5], loss=mean + d) for s, d in enumerate([-error, error]))
    assert f"| {cell} |" in plot(runs, value="loss", out=tmp_path / "t.md")


def test_ambiguous_cells_are_refused(cells):
    with pytest.raises(InputError, match="repeats a seed"):
        comparison_table(pd.concat([cells, cells]))
    with pytest.raises(InputError, match="second published"):
        comparison_table(cells.assign(published=range(6)))
    with pytest.raises(InputError, match="the rows 'OURS' and 'Ours' look alike"):
        comparison_table(cells.assign(row=["OURS", *cells["row"][1:]]))
    with pytest.raises(InputError, match="row 6: has no column"):
        comparison_table(pd.concat([cells, pd.DataFrame({"row": ["Total"], "value": [272]})]))
    with pytest.raises(InputError, match="no 'value'"):
        comparison_table(cells.drop(columns="value"))


@pytest.mark.parametrize(
    ("notes", "expected"),
    [
        (["short"] * 4, "All our results: short."),
        (["short", "short", "short", ""], "A; B, x: short."),
        (["short", "long", "", ""], "A, x: short. A, y: long."),
    ],
)
def test_a_note_names_its_cells_as_briefly_as_it_can(notes, expected):
    cells = {"row": list("AABBA"), "column": list("xyxyz"), "published": 1, "note": [*notes, ""]}
    text = comparison_table(pd.DataFrame(cells | {"value": [1, 2, 3, 4, None]}))
    assert text.strip().endswith(f"left out. {expected}")
