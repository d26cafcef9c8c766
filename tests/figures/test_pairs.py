"""`--versus`: differences from a baseline, paired by seed."""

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
NAME = "algorithm.name"
OURS, THEIRS = np.array([0.61, 0.70, 0.83, 0.55]), np.array([0.60, 0.71, 0.81, 0.54])


def rows(runs, **options):
    return make_chart(gather([pd.concat(runs)]), **options).rows


@pytest.fixture
def runs(make_run):
    """The baseline's seeds come in the other order, so pairing by position would be wrong."""
    ours = [make_run(s, [0.1, v / 2, v], {NAME: "fomaml"}) for s, v in enumerate(OURS)]
    return ours + [make_run(s, [0.1, 0.2, THEIRS[s]], {NAME: "local"}) for s in (3, 2, 1, 0)]


@pytest.mark.parametrize("options", [{}, {"kind": "bars"}, {"x": "airtime_seconds"}, {"x": "name"}])
@pytest.mark.parametrize("name", ["local", "Local", "name=local"])
def test_the_interval_is_that_of_the_paired_t_test(runs, options, name):
    found = rows(runs, versus=name, **options)
    expected = stats.ttest_rel(OURS, THEIRS).confidence_interval()
    assert tuple(found.iloc[-1][["low", "high"]]) == pytest.approx(tuple(expected))
    assert set(found[NAME]) == {"fomaml"} and set(found["averaged"]) == {4}


def test_the_band_is_drawn_below_zero_and_survives_a_redraw(runs, tmp_path):
    plot(pd.concat(runs), versus="local", unit="percent", out=tmp_path / "f.svg")
    ax = plot(tmp_path / "f.csv").axes[0]
    band = ax.collections[0].get_paths()[0].vertices
    low = stats.ttest_rel(OURS, THEIRS).confidence_interval().low
    assert band[:, 1].min() == pytest.approx(100 * low) and low < 0
    assert ax.get_ylabel().replace("\n", " ") == "Test accuracy minus Local (% points)"
    assert "paired by seed" in (tmp_path / "f.caption.txt").read_text("utf-8")


@pytest.mark.parametrize("options", [{}, {"kind": "bars"}])
def test_a_pair_that_lacks_a_run_is_marked_and_left_out(runs, options):
    runs[4] = runs[4].assign(status="diverged")  # the baseline's seed 3
    row = rows(runs[1:], versus="local", **options).iloc[-1]
    assert row["mean"] == pytest.approx((OURS - THEIRS)[1:3].mean())
    assert (flags(row), row["seeds"], row["averaged"]) == ("1D 1M", 4, 2)


def test_each_place_has_its_own_partner_and_a_control_serves_all(make_run):
    def run(name, snr, accuracy):
        return make_run(0, [accuracy], {NAME: name, "link.snr_db": snr}, label=name.upper())

    runs = [run("a", 0, 0.5), run("a", 10, 0.7), run("a", 20, 0.9), run("c", None, 0.6)]
    runs += [run("b", 0, 0.1), run("b", 10, 0.2)]
    assert list(rows(runs, x="snr_db", versus="C")["mean"]) == pytest.approx(
        [-0.1, 0.1, 0.3, -0.5, -0.4]
    )
    found = rows(runs, x="snr_db", versus="name=b", by=["label"])
    assert list(found["mean"]) == pytest.approx([0.4, 0.5, np.nan, 0.5, 0.4], nan_ok=True)
    assert list(found["link.snr_db"]) == ["0", "10", "20", "0", "10"]
    assert list(found["missing"]) == [0, 0, 1, 0, 0]


def test_the_baseline_may_be_a_value_on_the_axis(grid):
    found = rows([grid], x="sigma_g", versus="sigma_g=0.0")
    assert list(found["mean"]) == pytest.approx([-1e-3, -0.1] * 2)
    assert found["sem"].max() < 1e-12


def test_curves_are_subtracted_at_equal_cost(make_run):
    fast = make_run(0, [0, 0.4, 0.6], label="fast", airtime_seconds=[0, 2, 4])
    slow = make_run(0, [0, 0.3, 0.9], label="slow", airtime_seconds=[0, 3, 6])
    found = rows([fast, slow], x="airtime_seconds", versus="slow")
    assert list(found["airtime_seconds"]) == ["0", "2", "3", "4"]
    assert list(found["mean"]) == pytest.approx([0, 0.4 - 0.2, 0.5 - 0.3, 0.6 - 0.5])
    with pytest.raises(InputError, match=r"spends no airtime_seconds.*--x round"):
        rows([fast, slow.assign(airtime_seconds=0)], x="airtime_seconds", versus="slow")


def test_costs_to_a_target_are_paired_if_all_seeds_reached_it(runs):
    row = rows(runs, target=0.58, versus="local").iloc[0]
    assert np.isnan(row["mean"]) and flags(row) == "1N"
    row = rows([*runs[:3], *runs[5:]], target=0.58, versus="local").iloc[0]
    ours = [np.interp(0.58, [v / 2, v], [1, 2]) for v in OURS[:3]]
    theirs = [np.interp(0.58, [0.2, v], [1, 2]) for v in THEIRS[:3]]
    assert (row["mean"], flags(row)) == (pytest.approx(np.subtract(ours, theirs).mean()), "")


def test_what_cannot_be_paired_is_refused(runs):
    apart = runs[:4] + [run.assign(seed=run["seed"] + 10) for run in runs[4:]]
    for table, options, message in [
        (apart, {"versus": "local"}, "same seeds"),
        (runs, {"versus": "lokal"}, "--versus lokal.*algorithm.name=local"),
        (runs, {"versus": ["local", "fomaml"]}, "one series"),
        (runs[:4], {"versus": "fomaml"}, "omit it"),
        (runs, {"versus": "local", "unit": "db"}, "--unit db"),
    ]:
        with pytest.raises(InputError, match=message):
            plot(pd.concat(table), **options)
