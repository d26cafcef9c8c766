"""`--at`, tables along a cost, seeds that stop at a cost, and the unit of energy."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from otaflsim.core.errors import InputError, SimulationWarning
from otaflsim.figures import plot
from otaflsim.figures.chart import flags
from otaflsim.figures.request import make_chart
from otaflsim.figures.results import gather

pytestmark = pytest.mark.filterwarnings("error")
CASES = ("Analog", "Ours", "Digital")


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows(runs, **options):
    return make_chart(gather([pd.concat(runs)]), **options).rows


def read(runs, amount, label=""):
    chosen = [run for run in runs if run["label"][0] == label]
    return np.array([np.interp(amount, run["energy"], run["accuracy"]) for run in chosen])


@pytest.fixture
def runs(make_run):
    """Three cases of three seeds, which each spend their own energy, from 3 to 6 in all."""
    random = np.random.default_rng(0)
    return [
        make_run(
            seed,
            np.sort(random.uniform(0.1, 0.9, 5)),
            label=label,
            energy=np.r_[0, random.uniform(0.75, 1.5, 4).cumsum()],
        )
        for label in CASES
        for seed in range(3)
    ]


def test_the_table_has_each_mean_and_its_paired_interval(runs):
    text = plot(pd.concat(runs), at="energy=2", versus="Analog", out="t.md")
    table, base = pd.read_csv("t.csv"), read(runs, 2, "Analog")
    own, gaps = (table.dropna(subset=name).set_index("label") for name in ("own_mean", "mean"))
    assert (list(own.index), list(gaps.index)) == (list(CASES), list(CASES[1:]))
    for label in CASES:
        values = read(runs, 2, label)
        assert own["own_mean"][label] == pytest.approx(values.mean())
        assert own["own_sem"][label] == pytest.approx(stats.sem(values))
        if label != "Analog":
            interval = stats.ttest_rel(values, base).confidence_interval()
            assert tuple(gaps.loc[label, ["low", "high"]]) == pytest.approx(tuple(interval))
    head, _, analog, ours, *_ = text.splitlines()
    assert "at transmit energy 2 (%) | Difference from Analog (% points)" in head
    assert analog.endswith("| – |") and "95% confidence interval" in text
    printed = json.loads(ours[ours.index("[") : ours.index("]") + 1])
    assert printed == pytest.approx(list(100 * gaps.loc["Ours", ["low", "high"]]), abs=5)
    assert plot("t.csv", out="again.md") == text
    assert "[" not in plot("t.csv", band="se", out="se.md")


def test_a_swept_key_may_be_the_axis_and_the_csv_redraws_it(runs):
    swept = [run.assign(label="", **{"link.snr_db": 10 * (at // 3)}) for at, run in enumerate(runs)]
    plot(pd.concat(swept), x="snr_db", at={"energy": 2.5}, out="f.svg")
    ax = plot("f.csv").axes[0]
    expected = [read(runs, 2.5, label).mean() for label in CASES]
    assert list(ax.lines[-1].get_ydata()) == pytest.approx(expected)
    assert ax.get_ylabel().replace("\n", " ") == "Test accuracy at transmit energy 2.5"
    with pytest.raises(InputError, match=r"redrawn alone.*--at"):
        plot("f.csv", at="energy=1")


def test_a_heat_map_is_read_at_a_round(grid):
    found = rows([grid], x="mu_h", y="sigma_g", at="round=15")
    last = found["link.channel.mu_h"].astype(float) / 4 - found["link.sigma_g"].astype(float) + 0.01
    assert list(found["mean"]) == pytest.approx(list((0.1 + last) / 2))


@pytest.mark.parametrize(
    ("energy", "loss", "status", "mean", "marks"),
    [
        ([0, 0.1, 0.5, 0.6], [4, 3, 2, 1], "diverged", 2.5, ""),  # afterwards
        ([0, 0.1, 0.2, 0.25], [4, 3, 2, 1], "diverged", np.nan, "1D 1N"),
        ([0, 0.1, 0.2, 0.25], [4, 3, 2, 1], "done", np.nan, "1N"),
        ([0, 0, 0, 0], [4, 3, 2, 1], "done", np.nan, "1N"),
        ([0, 0.1, 0.2, 0.7 - 0.4], [4, 3, 2, 1], "done", 1, ""),  # just short, by rounding
        ([0, 0.1 + 0.2, 0.5, 0.6], [np.nan, 3, 2, 1], "done", 3, ""),  # just past
        ([0, 0.3, 0.3, 0.6], [4, 3, 2, 1], "done", 3, ""),  # when it first got there
        ([0, 0.2, 0.2, 0.4], [4, 3, 2, 1], "done", 1.5, ""),
        ([0, 0.4, 0.5, 0.6], [np.nan, 3, 2, 1], "done", np.nan, "1M"),
        ([0, 0.2, 0.35, 0.4], [4, 3, np.nan, 1], "done", 2, ""),
        ([0, 0.2, 0.4, 0.6], [4, 3, np.inf, 1], "done", np.nan, "1M"),
    ],
)
def test_a_seed_is_never_extrapolated(make_run, energy, loss, status, mean, marks):
    run = make_run(0, [0.1] * 4, label="a", status=status, energy=energy, loss=loss)
    other = make_run(0, [0.1] * 2, label="b", energy=[0, 1], loss=1)
    row = rows([run, other], at="energy=0.3", value="loss").iloc[0]
    assert (row["mean"], flags(row)) == (pytest.approx(mean, nan_ok=True), marks)


def test_one_seed_short_of_the_cost_leaves_no_mean_and_no_difference(runs):
    runs[3] = runs[3][:2]
    text = plot(pd.concat(runs[:-1]), at="energy=2", versus="Analog", out="t.md")
    assert "| Ours | n/a<sup>1N</sup> | n/a<sup>1N</sup> |" in text
    assert "]<sup>1M</sup> |" in text and "N: never reached the cost" in text
    with pytest.warns(SimulationWarning, match="no run gets that far"):
        assert rows(runs, at="energy=50")["mean"].isna().all()


def test_a_runaway_counts_once_it_has_happened(make_run):
    run = make_run(0, [0.1, 0.6, 0.7, 0.2], runaway=[0, 0, 0, 1])
    assert [flags(rows([run], at=f"round={at}").iloc[0]) for at in (20, 25)] == ["", "1R"]


def test_what_cannot_be_read_at_a_cost_is_refused(runs):
    results = gather([pd.concat(runs).assign(channel_uses=np.nan, own=[2, 1, 0] * 15)])
    malformed = ("energy", "energy=", "energy=2J", "energy=-1", "energy=nan", "energy=inf", 2, {})
    for options, message in [
        *(({"at": at}, "--at .*COST=VALUE") for at in malformed),
        ({"at": {"energy": 1, "round": 2}}, "one COST=VALUE"),
        ({"at": "enrgy=1"}, "not a cost that these runs log.*energy"),
        ({"at": "channel_uses=1"}, "not a cost"),
        ({"at": "accuracy=0.5"}, "not a cost"),
        ({"at": "own=1"}, "does not accumulate"),
        ({"at": "energy=1", "target": 0.5}, "--at .*--target"),
        ({"at": "energy=1", "x": "round"}, "--at .*--x round"),
    ]:
        with pytest.raises(InputError, match=message):
            make_chart(results, **options)
    link_only = pd.DataFrame({"seed": [0], "status": "done", "mse": 1.0, "energy": 2.0})
    with pytest.raises(InputError, match="needs runs with rounds"):
        rows([link_only], at="energy=1")


def test_a_table_along_a_cost_has_common_round_values(runs, make_run):
    free = make_run(0, [0.1, 0.95], label="Ideal", energy=0)
    text = plot(pd.concat([*runs, free]), x="energy", out="t.md")
    table = pd.read_csv("t.csv").dropna(subset="energy")
    reach = min(run["energy"].max() for run in runs)
    assert list(table["energy"].unique()) == list(np.arange(0.5, reach, 0.5))
    expected = [read(runs, row.energy, row.label).mean() for row in table.itertuples()]
    assert list(table["mean"]) == pytest.approx(expected)
    assert text.startswith("| Transmit energy | Analog |")
    assert "| none |  |  |  | 95.0<sup>n=1</sup> |" in text
    assert plot("t.csv", out="again.md") == text


@pytest.fixture
def stopped(make_run):
    """Seeds that end in the first round past an energy of 2, evaluated every four rounds."""

    def run(label, seed, pace):
        end = int(np.ceil(2 / pace))
        rounds = np.r_[np.arange(0, end, 4), end]
        costs = {"round": rounds, "airtime_seconds": rounds, "energy": pace * rounds}
        return make_run(seed, 0.9 - 0.8 * 0.9**rounds, label=label, **costs)

    paces = {"a": (0.11, 0.15, 0.35), "b": (0.09, 0.21, 0.7)}
    return [run(label, *seed) for label in paces for seed in enumerate(paces[label])]


def test_seeds_that_stop_at_a_cost_have_whole_curves(stopped):
    for label, curve in rows(stopped, x="energy").groupby("label"):
        spent = curve["energy"].astype(float)
        assert spent.iloc[0] == 0 and spent.iloc[-1] >= 2 and spent.diff().max() < 0.9
        assert list(curve["mean"]) == pytest.approx(
            [read(stopped, at, label).mean() for at in spent]
        )
        assert not any(flags(row) for _, row in curve.iterrows())
    gap = rows(stopped, x="energy", versus="a").iloc[-1]
    at = float(gap["energy"])
    assert at >= 2
    assert gap["mean"] == pytest.approx((read(stopped, at, "b") - read(stopped, at, "a")).mean())
    assert list(rows(stopped[:3])["round"]) == ["0", "4"]
    with pytest.raises(InputError, match=r"--at COST=VALUE.*--where round=4"):
        rows(stopped[:3], kind="bars")


def test_energy_is_in_joules_only_under_a_true_power(runs, tmp_path):
    def head(source, **options):
        return plot(source, out="t.md", **options).splitlines()[0]

    table = pd.concat(runs[:6])
    assert "J" not in head(table, value="energy")
    table.attrs["true_power"] = list(table["point"].unique())
    assert "Transmit energy (J) |" in head(table, x="energy") == head("t.csv")
    assert "at 2 J (%)" in head(table, at="energy=2")
    assert "at 500 µJ (%)" in head(table, at="energy=5e-4")
    table.attrs["true_power"].pop()
    assert "J" not in head(table, value="energy")

    (tmp_path / "s").mkdir()
    table.assign(energy=table["energy"] / 1e3).to_csv("s/results.csv", index=False)
    (tmp_path / "s/manifest.json").write_text(json.dumps({"identity": {"link.power.tx_dbm": 10}}))
    assert plot("s", x="energy", xunit="si").axes[0].get_xlabel() == "Transmit energy (mJ)"
