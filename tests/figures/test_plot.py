import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text

from otaflsim import figures
from otaflsim.core.errors import InputError
from otaflsim.figures import plot

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def ax():
    return Figure().subplots()


def words(figure):
    return " ".join(text.get_text() for text in figure.findobj(Text))


@pytest.fixture
def troubled(grid):
    """One cell has lost a seed, and one all three."""
    worst = (grid["link.sigma_g"] == 0.1) & ((grid["link.channel.mu_h"] == 2) | (grid["seed"] == 0))
    return grid.assign(status=np.where(worst, "diverged", "done"), label=r"_a $\x{$ 5%")


@pytest.mark.parametrize(
    ("options", "marks"),
    [
        ({"by": "label", "width": "page"}, ["1 of 3 diverged", "3 of 3 diverged"]),
        ({"x": "sigma_g"}, ["1D", "3D", "D: diverged"]),
        ({"x": "mu_h", "y": "sigma_g", "value": "accuracy"}, ["1D", "3D"]),
        ({"x": "sigma_g", "kind": "bars"}, ["1D", "3D"]),
        ({"target": 0.3, "x": "round"}, ["3N", "missed the target"]),
    ],
)
def test_troubled_seeds_are_marked_and_the_csv_redraws(tmp_path, troubled, options, marks):
    shown = words(plot(troubled, out=tmp_path / "a.pdf", **options))
    assert all(mark in shown for mark in marks)
    plot(str(tmp_path / "a.csv"), out=tmp_path / "b.pdf")
    note = "cost is unknown" if "target" in options else "leave out"
    assert note not in shown and note in (tmp_path / "a.caption.txt").read_text("utf-8")
    for suffix in (".pdf", ".csv", ".caption.txt"):
        assert (tmp_path / f"a{suffix}").read_bytes() == (tmp_path / f"b{suffix}").read_bytes()


def test_curves_show_the_means(grid, ax):
    figures.curves(grid, "sigma_g", where="mu_h=1", ax=ax)
    (line,) = (line for line in ax.lines if line.get_marker() == "o")
    np.testing.assert_allclose(line.get_xydata(), [[0, 0.26], [1e-3, 0.259], [0.1, 0.16]])
    assert ax.get_xscale() == "symlog"
    assert r"$\sigma_g$" in ax.get_xlabel()


def test_heat_map_cells_are_where_their_ticks_say(grid, ax):
    figures.heatmap(grid, "mu_h", "sigma_g", ax=ax)
    expected = [[0.26, 0.51], [0.259, 0.509], [0.16, 0.41]]
    np.testing.assert_allclose(ax.collections[0].get_array(), expected)
    assert [text.get_text() for text in ax.get_xticklabels()] == ["1", "2"]
    assert [text.get_text() for text in ax.get_yticklabels()] == ["0", "$10^{-3}$", "$10^{-1}$"]


def test_a_third_key_makes_panels(grid, ax):
    table = pd.concat([grid.assign(label="p"), grid.assign(label="q")])
    assert [a.get_title() for a in plot(table, x="mu_h", y="sigma_g").axes[:2]] == ["p", "q"]
    with pytest.raises(InputError, match="several panels"):
        plot(table, x="mu_h", y="sigma_g", ax=ax)


def test_bars_and_costs(make_run, ax):
    table = pd.concat(make_run(0, [0.1, top, 0.9], label=str(top)) for top in (0.2, 0.8))
    figures.cost_to_target(table, 0.5, ax=ax)
    assert [bar.get_width() for bar in ax.patches] == pytest.approx([1 + 3 / 7, 4 / 7])
    assert ax.get_xlabel() == "Airtime to 50% test accuracy (s)"
    assert [bar.get_width() for bar in figures.bars(table, "round").axes[0].patches] == [20, 20]


def test_airtime_is_logarithmic_when_wide_and_a_free_link_is_a_level(make_run, ax):
    table = pd.concat(
        make_run(0, [0.1, 0.5, 0.8], label=label, airtime_seconds=np.arange(3) * cost)
        for label, cost in {"_analog": 0.01, "digital": 1, "ideal": 0}.items()
    )
    plot(table, x="airtime_seconds", ax=ax)
    assert ax.get_xscale() == "log"
    assert [text.get_text() for text in ax.get_legend().get_texts()] == list(
        table["label"].unique()
    )
    assert list(ax.lines[2].get_ydata()) == [0.8, 0.8]
    assert plot(table, x="airtime_seconds", log="none").axes[0].get_xscale() == "linear"


def test_a_seed_that_explodes_does_not_flatten_the_rest(make_run, ax):
    runs = [
        make_run(0, [0, 0], loss=[2, 1]),
        make_run(1, [0, 0], loss=[2, 1e30], status="diverged"),
    ]
    plot(pd.concat(runs), y="loss", ax=ax)
    assert ax.get_ylim()[1] < 3


@pytest.mark.parametrize("options", [{}, {"kind": "bars"}, {"x": "a.p", "y": "a.q"}])
def test_link_only_figures_show_the_closed_form_and_a_zero(tmp_path, options):
    table = pd.DataFrame(
        {"seed": 0, "a.p": [1, 2, 1, 2], "a.q": [1, 1, 2, 2], "status": "done"}
        | {"mse": [0, 1e-4, 1e-2, 1], "mse_sem": 1e-3, "mse_predicted": [0, 1e-4, 1e-2, np.nan]}
    )
    assert "closed form" in words(plot(table, out=tmp_path / "a.svg", **options)).lower()


@pytest.mark.parametrize("options", [{}, {"x": "mu_h"}, {"kind": "bars"}, {"kind": "heatmap"}])
def test_a_sweep_in_which_nothing_has_finished(grid, options):
    assert "unfinished" in words(plot(grid.assign(status="pending"), **options))


def test_results_are_never_overwritten(tmp_path, grid):
    grid.to_csv(tmp_path / "results.csv", index=False)
    with pytest.raises(InputError, match="would replace"):
        plot(tmp_path, out=tmp_path / "results.pdf")
    assert [path.name for path in tmp_path.iterdir()] == ["results.csv"]


def test_saved_figures_stand_side_by_side_and_keep_their_own_bands(tmp_path, grid):
    plot(grid, x="mu_h", band="se", out=tmp_path / "a.svg")
    plot(grid, where="mu_h=2", out=tmp_path / "b.svg")
    plot(grid, x="mu_h", y="sigma_g", out=tmp_path / "c.svg")
    plot([tmp_path / f"{name}.csv" for name in "abc"], out=tmp_path / "all.svg")
    captions = [(tmp_path / f"{name}.caption.txt").read_text("utf-8") for name in ("b", "all")]
    assert captions[0].strip() in captions[1] and "one standard error" in captions[1]
    left = plot(tmp_path / "all.csv").axes[0]
    assert any(list(line.get_ydata()) == pytest.approx([0.26, 0.51]) for line in left.lines)
    with pytest.raises(InputError, match="beside other figures"):
        plot([tmp_path / "a.csv", grid])


@pytest.mark.parametrize(
    ("swept", "labels"), [([2, 4, 8, 32], ["2", "4", "8", "32"]), ([2, 30, 31], ["2", "31"])]
)
def test_a_short_logarithmic_axis_is_labelled_at_its_values(make_run, swept, labels):
    runs = pd.concat(make_run(0, [0.1, 0.5], {"data.clients": count}) for count in swept)
    ax = plot(runs, x="clients", log="x").axes[0]
    assert [label.get_text() for label in ax.get_xticklabels()] == labels


def test_a_figures_csv_takes_no_other_choices_and_outlives_a_table(tmp_path, grid):
    plot(grid, x="mu_h", out=tmp_path / "a.svg")
    plot(grid, out=tmp_path / "a.tex")
    stored = pd.read_csv(tmp_path / "a.csv")
    assert set(stored["plot_kind"]) == {"curves"}
    with pytest.raises(InputError, match="redrawn alone"):
        plot(tmp_path / "a.csv", x="round")
    with pytest.raises(InputError, match="column mean is missing"):
        plot(stored.drop(columns="mean"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": "link.sigma"}, "did you mean 'link.sigma_g'"),
        ({"y": "acuracy"}, "did you mean 'accuracy'"),
        ({"by": ["link.bits"]}, "--by link.bits"),
        ({"where": ["mu_h"]}, "KEY=VALUE"),
        ({"where": ["mu_h=3"]}, "choose from '1', '2'"),
        ({"x": "mu_h", "by": ["mu_h"]}, "used twice"),
        ({"x": "round", "y": "mu_h"}, "heat map"),
        ({"x": "round", "kind": "bars"}, "--value round"),
        ({"target": 75}, "0.75"),
        ({"target": float("nan")}, "finite"),
        ({"kind": "pie"}, "bars"),
        ({"log": "z"}, "none"),
        ({"width": "wide"}, "column or page"),
        ({"out": "a.jpg"}, r"\.pdf"),
        ({"by": ["seed"]}, "--where"),
    ],
)
def test_bad_options_name_the_remedy(grid, options, message):
    with pytest.raises(InputError, match=message):
        plot(grid, **options)
