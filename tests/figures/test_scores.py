"""The scores of each objective, and users' own metrics: defaults, labels and directions."""

import numpy as np
import pandas as pd
import pytest

from otaflsim.core.errors import InputError
from otaflsim.figures import cost_to_target, plot, run_summary, style

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
VARIANTS = ("", "_unadapted", "_validation", "_selected", "_mean", "_pooled", "_worst_decile")
VARIANTS += ("_new", "_unadapted_new")


def run(**metrics):
    return pd.DataFrame({"round": [0, 10, 20], "airtime_seconds": [0, 1, 2], **metrics})


def cost(table, target, **options):
    return plot(table, target=target, **options).axes[0].patches[0].get_width()


@pytest.fixture
def summary(monkeypatch, tmp_path):
    def draw(table):
        saved, save = [], style.save
        monkeypatch.setattr(style, "save", lambda f, path: (saved.append(f), save(f, path)))
        run_summary(table, tmp_path / "curve.png")
        monkeypatch.setattr(style, "save", save)
        return saved[0].axes[0]

    return draw


def test_the_default_is_the_first_score_that_there_is():
    table = run(mse=0.4, test_loss=0.3, test_nmse=0.2, accuracy=0.1)
    for label in ("Test accuracy", "Test NMSE", "Test loss", "Aggregation MSE"):
        ax = plot(table).axes[0]
        assert (ax.get_ylabel(), ax.lines[0].get_ydata()[0]) == (label, table.iloc[0, -1])
        table = table.iloc[:, :-1]


def test_the_default_follows_the_runs_that_are_chosen():
    named = {"classes": run(accuracy=0.5, test_loss=1), "values": run(test_nmse=0.2, test_loss=1)}
    assert plot(named, where="source=values").axes[0].get_ylabel() == "Test NMSE"


@pytest.mark.parametrize("score", ["accuracy", "test_nmse", "test_loss"])
def test_each_variant_has_its_own_words_and_its_scores_direction(tmp_path, score):
    values = [0.1, 0.4, 0.9] if score == "accuracy" else [0.9, 0.6, 0.1]
    table, notes = run(**{score + ending: values for ending in VARIANTS}), set()
    for ending in VARIANTS:
        text = plot(table, value=score + ending, target=0.5, out=tmp_path / "t.md")
        assert "| 1.20 |" in text and "_" not in text
        notes.add(text.splitlines()[-1])
    assert len(notes) == len(VARIANTS)
    assert cost(table, 0.5, value="round") == pytest.approx(12)
    assert cost_to_target(table, 0.5).axes[0].patches[0].get_width() == pytest.approx(1.2)
    assert ("| 90.0 |" if score == "accuracy" else "| 0.100 |") in plot(
        table, out=tmp_path / "t.md"
    )


def test_an_own_metric_is_told_its_direction(cli, tmp_path):
    table = run(test_loss=1, f1=[0.1, 0.6, 0.9], mae=[3, 2, 0.4])
    assert cost(table, 0.5, value="f1", better="higher") == pytest.approx(0.8)
    assert cost(table, 0.5, value="mae", better="lower") == 1.9375
    with pytest.raises(InputError, match=r"mae .*--better"):
        cost(table, 0.5, value="mae")
    table.to_csv(tmp_path / "m.csv", index=False)
    options = "--value=f1", "--target=0.5", "--better=higher", f"--out={tmp_path / 't.md'}"
    cli("plot", str(tmp_path / "m.csv"), *options)
    assert "| 0.800 |" in (tmp_path / "t.md").read_text(encoding="utf-8")
    for options in ({"better": "higher"}, {"better": "up", "target": 0.5}):
        with pytest.raises(InputError, match="--better"):
            plot(table, **options)


def test_own_metrics_are_taken_for_no_key_and_no_other_metric():
    table = run(mse=1, MSE=2, bits=3, cost_in_usd_new=4)
    shown = {"mse": "Aggregation MSE", "MSE": "MSE", "bits": "bits"}
    for name, label in (shown | {"cost_in_usd_new": "cost_in_usd of new clients"}).items():
        ax = plot(table, y=name).axes[0]
        assert (ax.get_ylabel(), ax.lines[0].get_ydata()[0]) == (label, table[name][0])


@pytest.mark.parametrize(("metric", "mean"), [("test_loss", 0.5), ("test_loss", -3), ("loss", -3)])
def test_the_band_of_a_loss_may_be_negative(metric, mean):
    seeds = [run(seed=s, status="done", **{metric: mean + d}) for s, d in enumerate([-0.1, 0.1])]
    band = plot(pd.concat(seeds), value=metric).axes[0].collections[0].get_paths()[0].vertices
    # With one degree of freedom, Student's t is Cauchy's distribution.
    assert band[:, 1].min() == pytest.approx(mean - 0.1 * np.tan(0.475 * np.pi))


@pytest.mark.parametrize("losses", [[2, np.inf, 1], [2, 1e38, np.inf], [np.inf] * 3])
def test_an_infinite_loss_is_told_of(tmp_path, summary, losses):
    table, finite = run(test_loss=losses), [loss for loss in losses if loss < np.inf]
    if losses[-1] == np.inf:
        plot(table, out=tmp_path / "f.png")
        shown = pd.read_csv(tmp_path / "f.csv")
        assert shown["averaged"].max() == 0 and shown["missing"].max() == 1
        assert shown["mean"].dropna().tolist() == finite
    else:
        with pytest.warns(UserWarning, match="infinite in 1 of the evaluations"):
            assert plot(table).axes[0].lines[0].get_ydata().tolist() == finite
    text = plot(table, out=tmp_path / "t.md")
    assert ("n/a<sup>1M</sup>" in text) == (losses[-1] == np.inf)
    assert len(summary(table).lines) == bool(finite)


@pytest.mark.parametrize(
    ("score", "values", "label", "scale"),
    [
        ("accuracy", [0.001, 0.5, 0.9], "Accuracy", "linear"),
        ("test_nmse", [1.2, 0.1, 0.001], "NMSE", "log"),
        ("test_loss", [200, 1, -3], "Loss", "linear"),
    ],
)
def test_a_runs_curve_shows_its_headline_score(summary, score, values, label, scale):
    ax = summary(run(**{"test_loss": 7, score: values, f"{score}_new": 0.5}))
    assert (ax.get_ylabel(), ax.get_yscale()) == (label, scale)
    assert [list(line.get_ydata()) for line in ax.lines] == [values, [0.5] * 3]
    assert ax.get_ylim()[0] < min(values) < max(values) < ax.get_ylim()[1]


@pytest.mark.parametrize("options", [{}, {"kind": "bars"}, {"x": "a.p"}, {"x": "a.p", "y": "a.q"}])
def test_a_negative_loss_beside_the_largest_is_drawn_and_told_of(tmp_path, options):
    table = pd.concat(
        run(seed=seed, **{"a.p": p, "a.q": 1}, status="done", test_loss=[-3, 2, last])
        for p, lasts in enumerate([(-1, -2), (1.7e308, 1.5e308), (1.7e308, -1.7e308)])
        for seed, last in enumerate(lasts)
    )
    table = table[["seed", "a.p", "a.q", "status", "round", "test_loss"]]
    with pytest.warns(UserWarning, match="beyond ±1e.200 in 1 of the points"):
        plot(table, out=tmp_path / "f.png", **options)
    assert pd.read_csv(tmp_path / "f.csv")["mean"].max() == pytest.approx(1.6e308)
    assert r"(1.60 ± 0.10) $\times 10^{308}$" in plot(table, out=tmp_path / "t.md", **options)


@pytest.mark.parametrize("first", [1, -1])
def test_a_runs_curve_survives_the_largest_loss(summary, first):
    (line,) = summary(run(test_loss=[first, 2, 1.7e308])).lines
    assert list(line.get_ydata()) == [first, 2, np.inf]
