"""The recipes that compare tuned methods, at their quick size."""

import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import exp1

from otaflsim import __version__
from otaflsim.core.errors import InputError
from otaflsim.experiments.sweeps.grids import without_tune
from otaflsim.experiments.sweeps.points import expand
from otaflsim.figures import plot
from otaflsim.learning.schedules import InverseTime
from otaflsim.papers import RECIPES, choose
from otaflsim.papers.comparison import Comparison
from otaflsim.papers.request import Request
from otaflsim.papers.sery2021 import least_squares

pytestmark = pytest.mark.filterwarnings("error::otaflsim.SimulationWarning")
COMPARISONS = [name for name, recipe in RECIPES.items() if isinstance(recipe, Comparison)]


@pytest.fixture
def quick(tmp_path, monkeypatch):
    """Runs a recipe, and gives its figure's numbers and the rows of the runs that it reports."""
    from otaflsim.figures import chart, plotting

    def numbers_alone(charts, width, path):  # drawing takes longer than these runs
        chart.to_table(charts, width).to_csv(path.with_suffix(".csv"), index=False)

    monkeypatch.setattr(plotting, "publish", numbers_alone)

    def run(name, changes=None):
        assert RECIPES[name].make(Request(tmp_path, True, changes or {})).is_complete
        return [pd.read_csv(tmp_path / f"{name}{end}-quick.csv") for end in ("", "-runs")]

    return run


def configs(name):
    """The config of each case of a trial run, by label."""
    return {s.label: s.config for s in RECIPES[name].settings(Request(Path(), True))[1]}


def last(runs, label):
    return runs[runs["label"].str.startswith(label)].iloc[-1]


@pytest.mark.parametrize("name", COMPARISONS)
def test_every_case_of_the_full_size_is_valid_and_has_three_seeds(name, tmp_path):
    recipe = RECIPES[name]
    flat, settings = recipe.settings(Request(tmp_path))
    assert len(flat["sweep.seed"]) >= 3
    for setting in {setting.label: setting for setting in settings}.values():
        assert len(expand(without_tune(setting.config))) == 1  # tuning would read the data


def test_a_paper_names_all_its_recipes():
    assert [recipe.name for recipe in choose("Cao2020")] == [
        "cao2020-independent",
        "cao2020-correlated",
    ]


def test_zhu_ofdma_waits_for_the_slowest_share_of_the_band(quick):
    changes = {"link.channel.name": "constant", "link.cell.exponent": 1e-9}
    ratios, runs = quick("zhu2020-latency", changes | {"link.cell.min_distance_m": 99.999})
    assert (runs.loc[runs["label"].str.startswith("Analog"), "channel_uses"] == 640).all()
    ratios = ratios[ratios["plot_panel"] == 0].set_index(["label", "updates.clients"])["mean"]
    for label, bits, gap in [("16 bit, uncoded QAM", 16, 3.5322), ("4 bit, at capacity", 4, 1)]:
        for n in (10, 40):
            expected = n * (bits + 64 / 640) / math.log2(1 + n * 10 / gap)
            assert ratios[f"OFDMA, {label}", n] == pytest.approx(expected, rel=3e-3)


def test_zhu_the_farthest_sender_sets_the_receive_snr(quick):
    distances = [10.0] * 10 + [25.0] * 10 + [100.0] * 20
    drawn, _ = quick("zhu2020-snr", {"updates.clients": 40, "link.cell.distances_m": distances})
    snr, share = (drawn.loc[drawn["plot_panel"] == panel, "mean"] for panel in (0, 1))
    expected = 10 + 10 * np.log10(np.array([100 / 25, 1]) ** 3 / exp1(0.1))
    # The noise power is a mean of 4,096 squares, and the share in use one of 5,120 fades or more.
    error_db = 4.34 * math.hypot(math.sqrt(2 / 4096), 2 * math.sqrt(0.105 / 5120))
    assert snr.tolist() == pytest.approx(expected, abs=4 * error_db)
    assert share.tolist() == [0.5, 1]


def test_zhu_the_ideal_link_hears_the_same_clients(quick):
    _, runs = quick("zhu2020-accuracy", {"algorithm.beta": 0.1})
    analog, ideal = last(runs, "Analog"), last(runs, "Ideal")
    assert 0 < analog["participation"] == ideal["participation"] < 1
    assert ideal["mse"] == 0 < analog["mse"]


def test_amiri_both_payloads_fill_the_same_channel_uses(quick):
    fixed = {
        "algorithm.beta": 0.01,
    }
    _, runs = quick("amiri2020", fixed)
    d, clients, rounds, uses = 7850, 20, 2, 1963
    analog = last(runs, "Analog")
    assert analog["channel_uses"] == rounds * (uses + 16 * clients)  # and each reports its level
    budget = uses * math.log2(1 + clients) / clients  # a share of the sum capacity at 0 dB
    rivals = {"D-DSGD": lambda k: 33, "Top-k": lambda k: 2 * 2 ** math.ceil(math.log2(k)) + 32}
    for label, value_bits in rivals.items():
        digital = last(runs, label)
        k = round(digital["kept_entries"])
        fitting, longer = (value_bits(n) + math.log2(math.comb(d, n)) for n in (k, k + 1))
        assert fitting <= budget < math.ceil(longer)
        assert digital["channel_uses"] == rounds * uses


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"link.scheme": "cotaf"}, "the sweep sets it"),
        (
            {
                "sweep.cases": [
                    {"label": "A", "link.scheme": "ideal", "tune.algorithm.beta": False}
                ],
                "algorithm.beta": 0.1,
            },
            "none of",
        ),
    ],
)
def test_amiri_refuses_what_it_cannot_compare(changes, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        RECIPES["amiri2020"].make(Request(tmp_path, True, changes))


def test_cao_inversion_meets_the_least_value_of_its_closed_form(cli, tmp_path):
    status, _, error = cli("reproduce", "cao2020-independent", "--quick")
    assert status == 0, error
    stem = tmp_path / "runs/papers/cao2020-independent"
    drawn = pd.read_csv(f"{stem}-quick.csv").set_index(["label", "link.snr_db"])
    t = np.linspace(1e-3, 2, 2000)
    for snr_db in (0, 20):
        expected = min(np.expm1(t) / 20 + 10 ** (-snr_db / 10) * np.exp(2 * t) / (t * 20**2))
        # The loudest of 20 clients is about 6% above the others' power, and raises the noise.
        assert 0.95 < drawn.at[("Truncated inversion", snr_db), "mean"] / expected < 1.12
    assert (drawn["mean"].unstack().idxmin() == "Threshold power control").all()
    assert plot(f"{stem}-quick.csv").axes[0].get_yscale() == "log"


def test_cao_unbiased_inversion_does_not_mind_correlated_updates(quick):
    drawn, _ = quick("cao2020-correlated", {"sweep.link.snr_db": [-10]})
    inversion = drawn.set_index("label").at["Truncated inversion", "mean"]
    t = np.linspace(1e-3, 2, 2000)
    expected = min(np.expm1(t) / 20 + 10 * np.exp(2 * t) / (t * 20**2))
    assert 0.95 < inversion / expected < 1.12


def test_sery_the_test_targets_are_the_optimum_of_the_training_loss():
    x, y, x_test, y_test = least_squares()
    fit = np.linalg.solve(np.c_[x_test, np.ones(len(x_test))][:91], y_test[:91])
    design = np.c_[x, np.ones(len(x))]
    residual = design @ fit - y
    assert np.abs(design.T @ residual).max() < 1e-6 < residual.std()


def test_sery_the_untuned_step_follows_from_the_curvature_of_the_training_loss():
    x = least_squares()[0]
    design = np.c_[x, np.ones(len(x))]
    mu, *_, smoothness = np.linalg.eigvalsh(2 * design.T @ design / len(x))
    for label in ("Time-varying scale", "Ideal"):
        config = configs("sery2021")[label]
        decay = InverseTime(rounds=config["algorithm.schedule.rounds"])
        for index in (0, 10, 99):
            steps = index * config["algorithm.local_steps"]
            step = config["algorithm.learning_rate"] * decay.factor(index)
            assert step == pytest.approx(4 / (16 * smoothness + mu * steps), rel=0.01)


def test_sery_the_fixed_scale_keeps_the_noise_of_the_first_round(quick):
    step = configs("sery2021")["Ideal"]["algorithm.learning_rate"]
    fixed = {"algorithm.learning_rate": step, "eval_every": 1}
    _, runs = quick("sery2021", fixed)
    varying, constant = (
        runs.loc[runs["label"].str.startswith(label), "mse"].dropna().to_numpy()
        for label in ("Time-varying", "Fixed")
    )
    assert varying[0] == pytest.approx(constant[0])
    # Each round's error is a mean of 91 squares.
    assert np.abs(constant / constant.mean() - 1).max() < 4 * math.sqrt(2 / 91)
    assert varying[-1] < constant[-1] / 10


def test_liu_the_cases_differ_by_the_surface_alone(quick):
    _, runs = quick("liu2021", {"algorithm.beta": 0.1, "rounds": 1, "link.ris.gain_db": -200})
    tuned, random, none = (last(runs, label) for label in ("Optimised", "Random", "No surface"))
    # A surface that reflects nothing leaves the same direct paths, beam and noise.
    assert [tuned["mse"], random["mse"]] == pytest.approx([none["mse"]] * 2, rel=0.02)
    assert last(runs, "Ideal")["mse"] == 0 < none["mse"]
    assert tuned["channel_uses"] == random["channel_uses"] == none["channel_uses"]
    pilots = (tuned["airtime_seconds"] - none["airtime_seconds"]) * 15.36e6
    assert pilots == pytest.approx(20 * 8)  # one for each client and element


def test_liu_optimised_phases_lower_the_error_most(quick):
    _, runs = quick("liu2021", {"algorithm.beta": 0.1, "rounds": 1})
    tuned, random, none = (last(runs, label) for label in ("Optimised", "Random", "No surface"))
    assert 1.5 * tuned["mse"] < random["mse"] < none["mse"] / 1.5


def test_wen_the_methods_spend_the_same(quick):
    _, runs = quick("wen2024-accuracy", {"algorithm.alpha": 0.03, "algorithm.beta": 0.1})
    maml, fedsgd = last(runs, "MAML, over"), last(runs, "FedSGD, over")
    d = 785 * 16 + 17 * 10
    assert maml["channel_uses"] == fedsgd["channel_uses"] == 2 * (0.4 * d / 2 + 16 * 5)
    batches = {
        label: own["algorithm.batch_size"] for label, own in configs("wen2024-accuracy").items()
    }
    assert batches["FedSGD, ideal"] == 2 * batches["MAML, ideal"]
    assert last(runs, "MAML, ideal")["mse"] == 0
    assert runs.loc[runs["round"] == 0, "accuracy_new"].nunique() == 1


def test_wen_the_gap_is_taken_at_equal_steps(quick):
    drawn, runs = quick("wen2024-gap")
    steps = {(c["algorithm.alpha"], c["algorithm.beta"]) for c in configs("wen2024-gap").values()}
    assert len(steps) == 1
    gaps = drawn[drawn["plot_panel"] == 2].set_index("label")["mean"]
    for label in ("MAML, over the air", "MAML, ideal"):
        run = last(runs, label)
        assert gaps[label] == pytest.approx(run["test_loss_new"] - run["loss"])


def test_a_case_that_ignores_an_axis_is_one_level(quick):
    cases = [{"label": "Air", "link.scheme": "cotaf"}, {"label": "Exact", "link.scheme": "ideal"}]
    changes = {"sweep.cases": cases, "updates.size": 256}
    drawn, _ = quick("cao2020-independent", changes)
    assert drawn["link.snr_db"].fillna(-1).tolist() == [0, 20, -1]
    assert drawn["seeds"].tolist() == [2, 2, 2]


def test_a_recipe_records_its_candidates_by_validation_data_with_the_version(tiny, tmp_path):
    config = tiny(rounds=3, link__scheme="ideal", sweep__seed=[0], sweep__cases=[{"label": "A"}])
    config |= {"tune.algorithm.beta": [1e-9, 0.1, 1e30]}
    recipe = Comparison("mine", "", config, {}, {})
    assert recipe.make(Request(tmp_path)).is_complete
    tried, runs = (pd.read_csv(tmp_path / f"mine-{end}.csv") for end in ("tuning", "runs"))
    assert tried[["algorithm.beta", "status", "chosen"]].to_numpy().tolist() == [
        [1e-9, "done", False],
        [0.1, "done", True],
        [1e30, "diverged", False],
    ]
    assert "accuracy" not in tried and set(runs["algorithm.beta"]) == {0.1}
    assert {*tried["version"], *runs["version"]} == {__version__}


def test_a_recipe_without_a_data_set_refuses_one(cli):
    status, _, error = cli("reproduce", "cao2020", "--data", "mine.npz")
    assert (status, "makes its own numbers" in error) == (2, True)


def test_zhang_the_policies_differ_once_the_statistics_are_learnt(quick):
    _, runs = quick("zhang2020", {"algorithm.beta": 0.03})
    aware, threshold = (last(runs, label) for label in ("Statistics", "Threshold"))
    assert aware["channel_uses"] == threshold["channel_uses"]
    assert aware["similarity"] > 0.1 and aware["nmse"] < threshold["nmse"]


def test_chen_more_chips_take_more_symbols_and_the_same_energy(quick):
    _, runs = quick("chen2026", {"rounds": 1})
    one, four = (last(runs, f"REED, M = {chips}") for chips in (1, 4))
    assert four["channel_uses"] - one["channel_uses"] == 2 * 3 * 7850
    for chips in (1, 4):
        snr_db = configs("chen2026")[f"REED, M = {chips}"]["link.snr_db"]
        assert snr_db + 10 * math.log10(2 * chips) == pytest.approx(20)
    assert four["nmse"] < one["nmse"] / 2
