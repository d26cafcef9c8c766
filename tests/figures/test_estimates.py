import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from otaflsim.core.errors import InputError, SimulationWarning
from otaflsim.figures.chart import flags
from otaflsim.figures.estimates import estimate
from otaflsim.figures.request import make_chart
from otaflsim.figures.results import gather


def chart(runs, where=(), **options):
    table = pd.concat(runs) if isinstance(runs, list) else runs
    return make_chart(gather([table]).where(where), **options)


@given(st.lists(st.integers(0, 1000), min_size=2, max_size=9, unique=True))
def test_interval_is_students(values):
    found = estimate(values)
    expected = stats.ttest_1samp(values, 0).confidence_interval(0.95)
    assert (found["low"], found["high"]) == pytest.approx(tuple(expected))
    assert found["sem"] == pytest.approx(stats.sem(values))


def test_a_key_that_was_not_named_splits_the_series(grid):
    made = chart(grid, x="mu_h")
    assert made.by == ("link.sigma_g",)
    assert list(made.rows["mean"]) == pytest.approx([0.26, 0.51, 0.259, 0.509, 0.16, 0.41])
    assert set(made.rows["seeds"]) == {3}
    assert chart(grid, by=["sigma_g"]).by == ("link.sigma_g", "link.channel.mu_h")


@pytest.mark.parametrize("options", [{}, {"kind": "bars"}, {"target": 0.1}, {"x": "sigma_g"}])
def test_row_order_changes_nothing(grid, options):
    shuffled = grid.sample(frac=1, random_state=0)
    pd.testing.assert_frame_equal(chart(shuffled, **options).rows, chart(grid, **options).rows)


def test_a_label_speaks_for_its_keys(make_run):
    runs = [make_run(0, [0.1], {"link.scheme": name}, label=name.title()) for name in "ab"]
    assert chart(runs).by == ("label",)


def test_a_line_joins_cases_in_step_with_x_but_not_unlike_ones(make_run):
    def runs(labels):
        return [make_run(0, [0.1], {"a.n": n}, label=label) for n, label in enumerate(labels)]

    assert chart(runs("pqrs"), x="n").by == ()
    assert chart(runs("ppqq"), x="n").by == ("label",)


@pytest.fixture
def troubled(make_run):
    return [
        make_run(0, [0.1, 0.5, 0.8], runaway=[0, 1, 1]),
        make_run(1, [0.4, 0.3, 0.6], runaway=[0, 1, 1]),
        make_run(2, [0.1, 0.9], status="diverged"),
        make_run(3, [0.1], status="pending"),
        make_run(4, [np.nan], status="failed", round=np.nan, airtime_seconds=np.nan),
    ]


def test_last_rows_count_every_seed_and_average_the_finished(troubled):
    (_, row), *others = chart(troubled, kind="bars").rows.iterrows()
    assert not others
    assert (row["mean"], row["seeds"], row["averaged"]) == (pytest.approx(0.7), 5, 2)
    assert flags(row) == "1D 1F 1U 1R"


def test_a_curve_averages_the_same_seeds_throughout(troubled):
    made = chart(troubled)
    assert list(made.means["mean"]) == pytest.approx([0.25, 0.4, 0.7])
    assert list(made.means["runaway"]) == [0, 1, 1]
    assert list(made.rows.loc[made.rows["lone_seed"] == "2", "mean"]) == [0.1, 0.9]


def test_cutting_at_a_round_keeps_those_that_never_got_there(troubled):
    row = chart(troubled, ["round=10"], kind="bars").rows.iloc[0]
    assert row["mean"] == pytest.approx((0.5 + 0.3 + 0.9) / 3)
    assert flags(row) == "1F 1U 1R"


@pytest.mark.parametrize("status", ["done", "diverged", "pending"])
def test_a_seed_that_misses_the_target_leaves_no_mean_cost(make_run, status):
    quick = [make_run(0, [0, 1]), make_run(1, [0, 1])]
    row = chart([*quick, make_run(2, [0, 0.1], status=status)], target=0.5).rows.iloc[0]
    assert row[["mean", "sem", "low", "high"]].isna().all() and row["unreached"] == 1
    unstarted = make_run(2, [np.nan], status="pending")
    row = chart([*quick, unstarted], target=0.5).rows.iloc[0]
    assert (row["mean"], flags(row)) == (0.5, "1U")


def test_cost_is_interpolated_between_evaluations(troubled):
    # Seed 0 is two thirds of the way from 1 s to 2 s, and seed 2 three quarters of the way to 1 s.
    reached, seconds = [troubled[0], troubled[2]], (5 / 3 + 3 / 4) / 2
    row = chart(reached, target=0.7).rows.iloc[0]
    assert (row["mean"], row["averaged"]) == (pytest.approx(seconds), 2)
    assert chart(reached, target=0.7, x="round").rows["mean"].item() == pytest.approx(10 * seconds)
    assert np.isnan(chart(troubled, target=0.99).rows.iloc[0]["mean"])


@pytest.mark.parametrize(
    ("losses", "seconds"),
    [
        ([np.nan, 3, 1, 2], 1.75),
        ([3, 1, 3, 0], 0.75),  # the first crossing
        ([3, np.nan, 1, 0], 1.5),  # over a gap
        ([np.nan, 1, 3, 0], 1),  # with nothing before it
        ([3, np.inf, 1, 0], 2),
        ([3, 1.5, 1.5, 0], 1),
    ],
)
def test_a_loss_falls_to_its_target(make_run, losses, seconds):
    run = make_run(0, [0.1] * 4, loss=losses)
    assert chart(run, target=1.5, y="loss").rows["mean"].item() == seconds


def test_the_largest_numbers_have_a_mean_and_an_error():
    found = estimate([1.5e308, 1.7e308])
    assert (found["mean"], found["sem"]) == pytest.approx((1.6e308, 1e307))


def test_seeds_are_compared_at_equal_cost(make_run):
    # Both gain 0.1 a second, so at equal cost they agree.
    runs = [
        make_run(0, [0, 0.1, 0.2], airtime_seconds=[0, 1, 2]),
        make_run(1, [0, 0.2, 0.4], airtime_seconds=[0, 2, 4]),
    ]
    rows = chart(runs, x="airtime_seconds").rows
    assert list(rows["airtime_seconds"]) == ["0", "1.5", "2"]
    assert list(rows["mean"]) == pytest.approx([0, 0.15, 0.2])
    assert rows["sem"].max() < 1e-12


def test_seeds_of_unequal_length_are_never_mixed_silently(make_run):
    runs = [make_run(0, [0.1, 0.2]), make_run(1, [0.1, 0.4, 0.9])]
    with pytest.raises(InputError, match="--where round=10"):
        chart(runs, kind="bars")
    with pytest.warns(SimulationWarning, match="different rounds"):
        assert list(chart(runs).rows["mean"]) == pytest.approx([0.1, 0.3])


def test_runs_that_share_a_seed_are_not_repeats(make_run):
    with pytest.raises(InputError, match="same seed"):
        chart([make_run(0, [0.1]), make_run(0, [0.2]).assign(point="other")])


def test_link_only_results_bring_their_error_and_closed_form():
    table = pd.DataFrame(
        {"seed": 0, "link.snr_db": [0, 10], "status": "done", "mse": [1.0, 0.1]}
        | {"mse_sem": 0.01, "mse_predicted": [1.1, np.nan], "snr_db": [0.2, 9.9]}
    )
    made = chart(table)
    assert (made.x, made.value) == ("link.snr_db", "mse")
    assert made.rows["high"][0] == pytest.approx(1.0196, abs=1e-5)
    np.testing.assert_array_equal(made.rows["predicted"], [1.1, np.nan])
    assert list(chart(table, x="snr_db", y="snr_db").rows["mean"]) == [0.2, 9.9]
