"""Tuned sweeps: a seed's choice splits no series, and captions say what was tuned."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from otaflsim.core.errors import InputError
from otaflsim.figures import plot
from otaflsim.figures.chart import flags
from otaflsim.figures.request import make_chart
from otaflsim.figures.results import gather

pytestmark = pytest.mark.filterwarnings("error")
BETA, GRID = "algorithm.beta", [0.01, 0.03, 0.1]
OURS, THEIRS = [0.61, 0.70, 0.83], [0.60, 0.71, 0.79]


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def case(make_run):
    """A case's seeds, which tune β over their ``grids`` or else fix it."""

    def make(label, scores, beta=np.nan, grids=None, **keys):
        runs = []
        for seed, score in enumerate(scores):
            cell = json.dumps({BETA: grids[seed]}) if grids else None
            own = keys | {BETA: grids[seed][seed] if grids else beta, "tuned": cell}
            runs.append(make_run(seed, [0.1, score], own, label=label))
        return pd.concat(runs)

    return make


def chart(*cases, **options):
    return make_chart(gather([pd.concat(cases)]), kind="bars", **options)


@pytest.mark.parametrize("theirs", [{"grids": [GRID[::-1]] * 3}, {"beta": 0.1}, {}])
@pytest.mark.parametrize(("baseline", "sign"), [("Theirs", 1), ("Ours", -1)])
def test_seeds_that_chose_differently_are_paired(case, theirs, baseline, sign):
    cases = case("Ours", OURS, grids=[GRID] * 3), case("Theirs", THEIRS, **theirs)
    row = chart(*cases, versus=baseline, by=["beta"]).rows.iloc[0]
    expected = sorted(sign * np.array(stats.ttest_rel(OURS, THEIRS).confidence_interval()))
    assert [row["low"], row["high"]] == pytest.approx(expected)


def test_fixed_values_still_split_and_the_legend_omits_the_tuned(case):
    fixed = [case("Fixed", THEIRS, beta) for beta in (0.1, 0.3)]
    table = pd.concat([case("Ours", OURS, grids=[GRID] * 3), *fixed])
    text = plot(table, out="t.md")
    names = [line.split(" | ")[0] for line in text.splitlines()[2:5]]
    assert names == ["| Ours", r"| Fixed, $\beta$ = 0.1", r"| Fixed, $\beta$ = 0.3"]
    assert r"For Ours, outer step size $\beta$ was tuned over 0.01, 0.03 and 0.1. " in text
    assert "Each seed chose on its own validation data." in text
    assert list(chart(table, versus="Ours").rows["averaged"]) == [3, 3]
    assert "tuned" not in plot(table, where="label=Fixed", out="t.md")


def test_the_caption_has_the_union_of_the_grids_after_a_redraw(case, tmp_path):
    same = [case(label, OURS, grids=[GRID] * 3) for label in "AB"]
    assert "seeds. Outer step size $\\beta$ was tuned over" in plot(pd.concat(same), out="t.md")
    wider = case("C", THEIRS, grids=[GRID, [*GRID, 0.3], [0.003, *GRID]])
    pd.concat([*same, wider]).to_csv("results.csv", index=False)
    plot("results.csv", versus="A", out="t.md")
    plot("t.csv", rename="C=Mine", out="f.svg")
    assert (
        r"For A and B, outer step size $\beta$ was tuned over 0.01, 0.03 and 0.1. "
        r"For Mine, outer step size $\beta$ was tuned over 0.003, 0.01, 0.03, 0.1 and 0.3. "
        "Each seed chose on its own validation data, and not every run tried every value."
    ) in (tmp_path / "f.caption.txt").read_text("utf-8")


def test_a_control_that_lacks_the_key_is_named_by_its_label(case):
    wide = [[*GRID, 0.3]] * 3
    low = case("Analog", THEIRS, grids=[GRID] * 3, **{"link.snr_db": -40})
    high = case("Analog", OURS, grids=wide, **{"link.snr_db": 10})
    text = plot(pd.concat([low, high, case("Ideal", OURS, grids=wide)]), out="t.md")
    assert "For Analog, SNR = 10 dB and Ideal, outer step size" in text


def test_any_values_may_be_tuned_and_stay_text(make_run):
    grids = {
        "model.hidden": [[8], [8, 8]],
        "link.my_rule": ["a_b", "c&d"],
        "link.on": [True, False],
    }
    runs = [
        make_run(
            seed, [0.5], {k: str(v[seed]) for k, v in grids.items()} | {"tuned": json.dumps(grids)}
        )
        for seed in (0, 1)
    ]
    text = plot(pd.concat(runs), out="t.tex")
    assert "over 2 seeds" in text and "over true and false" in text
    assert r"link.my\_rule was tuned over a\_b and c\&d." in text
    assert "over {[}8{]} and {[}8, 8{]}." in text


@pytest.mark.parametrize("cell", [None, json.dumps({BETA: GRID})])
def test_a_seed_that_is_still_being_tuned_is_unfinished(case, cell):
    waiting = pd.DataFrame([{"label": "Ours", "seed": 3, "tuned": cell, "status": "pending"}])
    (_, row), *others = chart(case("Ours", OURS, grids=[GRID] * 3), waiting).rows.iterrows()
    assert not others and (row["mean"], flags(row)) == (pytest.approx(np.mean(OURS)), "1U")


@pytest.mark.parametrize("cell", ["{beta", "[0.1]", '{"algorithm.beta": 0.1}', '{"a.b": []}', "1"])
def test_a_malformed_cell_is_refused_with_its_line(case, cell):
    table = case("Ours", OURS, grids=[GRID] * 3)
    table.assign(tuned=table["tuned"].mask(table["seed"] == 1, cell)).to_csv("r.csv", index=False)
    with pytest.raises(InputError, match=r"r\.csv: line 4: tuned is .*write JSON"):
        plot("r.csv")


@pytest.mark.parametrize("score", ["accuracy_validation", "test_nmse_validation"])
def test_the_candidates_show_their_validation_score(score):
    candidates = [
        (f"p{seed}{beta}", "", seed, beta, "done", beta + seed / 10, int(beta == 0.1))
        for seed in (0, 1)
        for beta in GRID
    ]
    columns = ["point", "label", "seed", BETA, "status", score, "chosen"]
    pd.DataFrame(candidates, columns=columns).to_csv("tuning.csv", index=False)
    made = make_chart(gather(["tuning.csv"]), x="beta")
    assert (made.kind, made.value) == ("curves", score)
    assert list(made.rows["mean"]) == pytest.approx(np.add(GRID, 0.05))
