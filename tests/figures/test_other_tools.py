"""Results that other tools wrote, and files that other tools open."""

import pandas as pd
import pytest

from otaflsim import InputError
from otaflsim.figures import comparison_table, plot


def results(**columns):
    return pd.DataFrame({"seed": [0, 1], "status": "done"} | columns)


@pytest.mark.parametrize("minus", "\u2212\u2013\uff0d")
@pytest.mark.parametrize(("separator", "mark"), [(",", "."), (";", ",")])
def test_a_typeset_minus_is_a_minus(tmp_path, minus, separator, mark):
    text = "seed|snr_db|status|gap\n0|3|done|2\n0|-2.5|done|-1.5e-3\n0|-10|done|-4\n"
    text = text.translate(str.maketrans("|.-", separator + mark + minus))
    (tmp_path / "r.csv").write_text(text, "utf-8")
    plot(tmp_path / "r.csv", x="snr_db", value="gap", out=tmp_path / "t.md")
    shown = pd.read_csv(tmp_path / "t.csv")[["snr_db", "mean"]].to_numpy().tolist()
    assert shown == [[-10, -4], [-2.5, -1.5e-3], [3, 2]]


@pytest.mark.parametrize(
    ("metric", "values", "cause"),
    [
        ("accuracy", [0.9, 71], "percent"),
        ("accuracy_top5", [88, 91], "percent"),
        ("accuracy", [-1, 0.5], "0 to 1"),
        ("nmse", [-12, -14], "dB"),
    ],
)
def test_a_metric_in_another_unit_is_refused(metric, values, cause):
    with pytest.raises(InputError, match=f"{metric} is .*{cause}"):
        plot(results(**{metric: values}), value=metric)


@pytest.mark.parametrize("cell", ["(10)", "2.5-", "#DIV/0!"])
def test_a_spreadsheet_s_number_is_no_category(cell, tmp_path):
    plot(results(**{"link.snr_db": [5, 10], "accuracy": 0.5}), x="snr_db", out=tmp_path / "a.md")
    with pytest.raises(InputError, match=r"row 1: link\.snr_db is"):
        plot(pd.read_csv(tmp_path / "a.csv").assign(**{"link.snr_db": ["5", cell]}))
    with pytest.raises(InputError, match=r"row 1: link\.snr_db is"):
        plot(results(**{"link.snr_db": ["5", cell], "accuracy": 0.5}), x="snr_db")


@pytest.mark.parametrize("key", ["@SUM(A1)", "+x", "'=y"])
def test_a_header_is_no_formula_and_still_redraws(tmp_path, key):
    table = results(accuracy=[0.2, 0.4])
    table.insert(1, key, ["a", "b"])
    text = plot(table, x=key, out=tmp_path / "a.md")
    assert pd.read_csv(tmp_path / "a.csv").columns[0] == f"'{key}"
    assert plot(tmp_path / "a.csv", out=tmp_path / "b.md") == text


def test_a_comparison_replaces_no_other_csv(tmp_path):
    cells = pd.DataFrame({"row": "a", "column": "b", "published": 1, "value": [2]})
    results(accuracy=0.5).to_csv(tmp_path / "results.csv")
    with pytest.raises(InputError, match="would replace"):
        comparison_table(cells, tmp_path / "results.tex")
    assert "accuracy" in pd.read_csv(tmp_path / "results.csv")
    assert comparison_table(cells, tmp_path / "t.md") == comparison_table(cells, tmp_path / "t.md")


def test_a_stored_cost_of_only_some_seeds_is_not_redrawn(tmp_path, make_run):
    plot(pd.concat(make_run(s, [0, 1]) for s in range(2)), target=0.5, out=tmp_path / "a.md")
    stored = pd.read_csv(tmp_path / "a.csv").assign(seeds=3, unreached=1)
    assert "n/a<sup>1N</sup>" in plot(stored, out=tmp_path / "b.md")
