"""The options that say how the numbers are shown, and the files beside a figure."""

import itertools
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from matplotlib.image import imread
from matplotlib.text import Text
from scipy import stats

from otaflsim.core.errors import InputError, SimulationWarning
from otaflsim.figures import plot
from otaflsim.figures.labels import proper_name
from otaflsim.figures.plotting import publish
from otaflsim.figures.request import make_chart
from otaflsim.figures.results import gather
from otaflsim.learning.algorithms import ALGORITHMS
from otaflsim.links import SCHEMES

pytestmark = pytest.mark.filterwarnings("error")
NAME, MU, SPREAD, NOISE = (
    "algorithm.name",
    "link.channel.mu_h",
    "link.channel.sigma_h",
    "link.sigma_g",
)
MAP = {"x": "mu_h", "y": "sigma_h"}


def words(artist):
    return [text.get_text() for text in artist.findobj(Text) if text.get_visible()]


def legend(figure):
    made = figure.legends[0]
    return [text.get_text() for text in made.get_texts()]


def means(ax):
    return [line for line in ax.lines if line.get_markerfacecolor() == "white"]


def swept(axes, value, seeds=2):
    return pd.DataFrame(
        {"seed": seed, **dict(zip(axes, place, strict=True)), "status": "done", "round": 1}
        | {"accuracy": value(*place) + seed / 50}
        for place in itertools.product(*axes.values())
        for seed in range(seeds)
    )


@pytest.fixture
def cube():
    """The accuracy's digits are the algorithm, σ_g and μ_h; σ_h changes nothing."""
    axes = {NAME: ["fomaml", "maml"], MU: [1, 2, 3], SPREAD: [0, 1, 2], NOISE: [1, 2, 3]}
    return swept(axes, lambda name, mu, _, noise: (name == "maml") / 2 + noise / 10 + mu / 1000)


def test_the_projects_sweep_is_a_grid_within_a_page(cube, tmp_path):
    figure = plot(cube, **MAP, out=tmp_path / "f.png")
    width, height = np.divide(imread(tmp_path / "f.png").shape[1::-1], 300)
    assert width == 7.16 and height < 4.5
    for ax in figure.axes[:6]:
        place = ax.get_subplotspec()
        expected = place.rowspan.start / 2 + (place.colspan.start + 1) / 10 + 0.01
        np.testing.assert_allclose(ax.collections[0].get_array()[0] - expected, [1e-3, 2e-3, 3e-3])
    assert [ax.get_title()[-1] for ax in figure.axes[:3]] == ["1", "2", "3"]
    assert "FOMAML" in words(figure.axes[2]) and "MAML" in words(figure.axes[5])
    turned = plot(cube, **MAP, row="sigma_g")
    assert turned.axes[0].get_subplotspec().get_geometry()[:2] == (3, 2)


@pytest.mark.parametrize(("count", "options"), [(9, {"width": "column"}), (7, {"row": "sigma_g"})])
def test_many_panels_shrink_to_a_page(count, options):
    table = swept({MU: [1, 2], SPREAD: [0, 1], NOISE: range(count)}, lambda *_: 0.5)
    assert plot(table, **MAP, **options).get_figheight() <= 8.8


def test_panels_of_curves_share_limits_and_looks_and_repeat_a_control(cube):
    cube = cube[(cube[SPREAD] == 0) & ((cube[NOISE] > 1) | (cube[NAME] == "maml"))]
    control = swept({NAME: ["local"]}, lambda _: 0.05)
    figure = plot(pd.concat([cube, control]), x="mu_h", column="sigma_g")
    assert len(figure.axes) == 3 and len({ax.get_ylim() for ax in figure.axes}) == 1
    for noise, ax in enumerate(figure.axes, 1):
        maml = means(ax)[-1]
        np.testing.assert_allclose(maml.get_ydata(), 0.51 + noise / 10 + np.array([1, 2, 3]) / 1000)
        assert maml.get_color() == means(figure.axes[0])[0].get_color()
        assert any(np.allclose(line.get_ydata(), 0.06) for line in ax.lines)
    assert sorted(legend(figure)) == ["FOMAML", "Local", "MAML"]


def test_each_panel_tells_of_its_own_lost_seeds(grid):
    is_lost = (grid[MU] == 2) & (grid[NOISE] == 0.1) & (grid["seed"] == 0)
    figure = plot(grid.assign(status=np.where(is_lost, "diverged", "done")), column="mu_h")
    assert ["1 of 3 diverged" in words(ax) for ax in figure.axes] == [False, True]


@pytest.mark.parametrize(
    ("options", "mark"),
    [
        ({}, "(2 seeds)"),
        ({"x": "mu_h"}, "n=2"),
        ({"kind": "bars"}, "n=2"),
        ({"kind": "heatmap"}, "n=2"),
    ],
)
def test_a_seed_without_rows_shows_in_the_image(grid, options, mark):
    is_kept = (grid[MU] == 2) | (grid[NOISE] > 0) | (grid["seed"] > 0)
    assert sum(mark in text for text in set(words(plot(grid[is_kept], **options)))) == 1


VALUES = [0.50, 0.53, 0.61, 0.52]
REACH = {
    "ci": stats.t.ppf(0.975, 3) * stats.sem(VALUES),
    "se": stats.sem(VALUES),
    "sd": stats.tstd(VALUES),
}


@pytest.mark.parametrize(
    ("band", "named", "cell"),
    [("ci", "95%", "54 ± 8"), ("se", "standard error", "54 ± 2"), ("sd", "deviation", "54 ± 5")],
)
def test_each_band_is_what_it_is_called(make_run, tmp_path, band, named, cell):
    runs = pd.concat(make_run(seed, [value] * 2) for seed, value in enumerate(VALUES))
    figure = plot(runs, band=band, out=tmp_path / "f.svg")
    drawn = figure.axes[0].collections[0].get_paths()[0].vertices[:, 1]
    assert (drawn.min(), drawn.max()) == pytest.approx((0.54 - REACH[band], 0.54 + REACH[band]))
    assert named in (tmp_path / "f.caption.txt").read_text("utf-8")
    assert not any("seeds" in text for text in words(figure))
    text = plot(runs, band=band, out=tmp_path / "t.md")
    assert f"| {cell} |" in text and named in text
    assert not plot(tmp_path / "f.csv", band="none").axes[0].collections


def test_an_error_over_trials_is_not_passed_off_as_a_deviation(tmp_path):
    table = pd.DataFrame({"seed": [0], "status": "done", "mse": 1.0, "mse_sem": 0.1})
    with pytest.raises(InputError, match="--band sd"):
        plot(table, band="sd", out=tmp_path / "t.md")


def test_error_bars_that_overlap_are_offset_on_the_page_alone(grid):
    def places(figure):
        lines = means(figure.axes[0])
        assert all(list(line.get_xdata()) == [1, 2] for line in lines)
        return [line.get_transform().transform(line.get_xydata())[0, 0] for line in lines]

    figure = plot(grid, x="mu_h")
    assert np.diff(places(figure)) * 72 / figure.dpi == pytest.approx([2.5, 2.5])
    bars = [
        c.get_transform().transform(c.get_segments()[0])[0, 0] for c in figure.axes[0].collections
    ]
    assert bars == pytest.approx(places(figure))
    assert len(set(places(plot(grid[grid[NOISE] != 0], x="mu_h")))) == 1
    too_short_to_see = grid.assign(accuracy=grid["accuracy"] / 1e3 + grid[MU] / 4)
    assert len(set(places(plot(too_short_to_see, x="mu_h")))) == 1


@pytest.mark.parametrize(
    ("options", "xy", "labels"),
    [
        ({"unit": "percent"}, [2e7, 50], ["Bandwidth (Hz)", "Test accuracy (%)"]),
        (
            {"xunit": "si", "value": "mse", "unit": "db"},
            [20, -20],
            ["Bandwidth (MHz)", "Aggregation MSE (dB)"],
        ),
        (
            {"value": "grad_norm", "unit": "db"},
            [2e7, -40],
            ["Bandwidth (Hz)", "Gradient norm (dB)"],
        ),
        (
            {"value": "airtime_seconds", "unit": "si"},
            [2e7, 250],
            ["Bandwidth (Hz)", "Airtime (µs)"],
        ),
        ({"xunit": "si", "xlabel": "$B$", "ylabel": "5%"}, [20, 0.5], [r"\$B\$ (MHz)", "5%"]),
    ],
)
def test_units_change_the_numbers_and_the_labels_together(make_run, options, xy, labels):
    metrics = {"mse": 0.01, "grad_norm": 0.01, "airtime_seconds": 2.5e-4}
    ax = plot(
        make_run(0, [0.5], {"link.bandwidth_hz": 2e7}, **metrics), x="bandwidth_hz", **options
    ).axes[0]
    assert means(ax)[0].get_xydata()[0] == pytest.approx(xy)
    assert [ax.get_xlabel(), ax.get_ylabel()] == labels


def test_a_band_in_decibels_is_that_of_the_mean_and_may_have_no_lower_end(make_run, tmp_path):
    runs = pd.concat(make_run(seed, [0, 0], mse=mse) for seed, mse in enumerate([0.05, 0.15]))
    ax = plot(runs, value="mse", unit="db").axes[0]
    band = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert band.max() == pytest.approx(10 * np.log10(0.1 + 0.05 * stats.t.ppf(0.975, 1)))
    assert band.min() < ax.get_ylim()[0] and -15 < ax.get_ylim()[0] < -10
    assert "| -10 [-13, -8] |" in plot(runs, value="mse", unit="db", out=tmp_path / "t.md")


def test_limits_are_in_the_unit_shown_and_hide_no_lost_seed(grid):
    table = grid.assign(status=np.where(grid["seed"] == 0, "diverged", "done"))
    ax = plot(table, where="sigma_g=0", unit="percent", ylim="40:60", xlim=(5, None)).axes[0]
    assert ax.get_ylim() == (40, 60) and ax.get_xlim()[0] == 5 and ax.get_xlim()[1] > 20
    crosses = [line.get_ydata()[0] for line in ax.lines if line.get_marker() == "x"]
    assert crosses == pytest.approx([40, 50])
    mesh = plot(grid, kind="heatmap", clim="0.2:0.3").axes[0].collections[0]
    assert mesh.get_clim() == (0.2, 0.3) and mesh.colorbar.extend == "both"
    assert not plot(grid, kind="bars", xlim="0.1:").axes[0].patches  # cut bars would mislead


def test_series_are_renamed_and_ordered_with_their_numbers(make_run, tmp_path):
    named = {"α = 1": 0.1, "α = 1=2": 0.2, "c": 0.3}
    runs = pd.concat(make_run(0, [value], label=label) for label, value in named.items())
    options = {"rename": ["α = 1=2=$x$", "c=k = 5"], "order": ["k = 5", "α = 1=2"]}
    figure = plot(runs, **options)
    assert legend(figure) == ["k = 5", r"\$x\$", "α = 1"]
    assert [line.get_ydata()[0] for line in means(figure.axes[0])] == [0.3, 0.2, 0.1]
    assert "| k = 5 | 30.0 |\n| \\$x\\$ | 20.0 |" in plot(runs, **options, out=tmp_path / "t.md")
    with pytest.raises(InputError, match="would both be c"):
        plot(runs, rename={"α = 1": "c"})


def test_a_series_has_one_name_and_look_in_a_figure_of_several_charts(make_run, tmp_path):
    results = gather([pd.concat(make_run(0, [0.5], label=name, loss=1) for name in "ab")])
    charts = [make_chart(results), make_chart(results.where(["label=b"]), by=["label"], y="loss")]
    publish(charts, "page", tmp_path / "f.svg")
    figure = plot(tmp_path / "f.csv", rename="a=First")
    assert legend(figure) == ["First", "b"]
    assert len({means(ax)[-1].get_color() for ax in figure.axes}) == 1


def test_cells_follow_their_ordered_ticks(grid):
    ax = plot(grid, x="mu_h", y="sigma_g", order="mu_h=2", rename={"mu_h=2": "Strong"}).axes[0]
    assert [text.get_text() for text in ax.get_xticklabels()] == ["Strong", "1"]
    assert list(ax.collections[0].get_array()[0]) == pytest.approx([0.51, 0.26])
    assert {text.get_position(): text.get_text() for text in ax.texts}[0.5, 0.5] == "0.510"


def test_every_built_in_method_has_a_proper_name():
    for key, family in ((NAME, ALGORITHMS), ("link.scheme", SCHEMES)):
        assert not [name for name in family.builtin if proper_name(key, name) == name]
    assert proper_name("label", "fomaml") == "fomaml"


def test_the_command_line_stores_every_option_for_a_redraw(cli, cube):
    cube.to_csv("r.csv", index=False)
    options = ["--x=mu_h", "--row=name", "--column=sigma_g", "--versus=sigma_h=0", "--band=se"]
    options += ["--unit=percent", "--xunit=db", "--xlabel==1,5", "--ylabel=Gap", "--xlim=-1:12"]
    options += ["--ylim", "-5:5", "--rename=maml=Theirs", "--order=maml"]
    assert cli("plot", "r.csv", *options, "--out=a.eps")[0] == 0
    figure = plot("a.csv", out="b.eps")
    for suffix in (".eps", ".csv", ".caption.txt"):
        assert Path(f"a{suffix}").read_bytes() == Path(f"b{suffix}").read_bytes()
    assert {"=1,5", "Gap"} < set(words(figure)) and "Theirs" in words(figure.axes[2])
    assert (figure.axes[0].get_xlim(), figure.axes[0].get_ylim()) == ((-1, 12), (-5, 5))
    with pytest.warns(SimulationWarning, match="drops the stored --yl"):
        assert "Gap" not in words(plot("a.csv", unit="plain"))
    Path("c.csv").write_text(Path("a.csv").read_text("utf-8").replace('""band', '""bend'), "utf-8")
    status, _, error = cli("plot", "c.csv")
    assert status == 2 and "plot_display is damaged" in error


def test_a_csv_of_the_first_release_redraws(tmp_path):
    (tmp_path / "old.csv").write_text(
        "label,round,mean,sem,low,high,predicted,seeds,averaged,diverged,failed,pending,missing,"
        "unreached,runaway,lone_seed,plot_kind,plot_value,plot_x,plot_by,plot_log,plot_width\n"
        "Analog,0,0.25,0.01,0.2,0.3,,3,3,0,0,0,0,0,0,,progress,accuracy,round,label,auto,page\n"
        "Analog,30,0.5,0.02,0.4,0.6,,3,3,0,0,0,0,0,1,,progress,accuracy,round,label,auto,page\n"
    )
    figure = plot(tmp_path / "old.csv")
    assert means(figure.axes[0])[0].get_xydata().tolist() == [[0, 0.25], [30, 0.5]]
    assert figure.get_figwidth() == 7.16 and legend(figure)[0] == "Analog (1 of 3 ran away)"


@pytest.mark.skipif(not shutil.which("gs"), reason="needs Ghostscript")
def test_eps_looks_like_the_pdf_though_it_has_no_transparency(make_run, tmp_path, caplog):
    runs = pd.concat(make_run(seed, [0.4 + seed / 20] * 3) for seed in range(3))
    inks = []
    for name in ("f.eps", "f.pdf"):
        plot(runs, out=tmp_path / name)
        command = ["gs", "-q", "-dEPSCrop", "-r100", "-sDEVICE=pnggray", "-o", "f.png", name]
        subprocess.run(command, cwd=tmp_path, check=True)
        inks.append(1 - imread(tmp_path / "f.png").mean())
    assert inks[0] == pytest.approx(inks[1], rel=0.1)
    assert "transparen" not in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"band": "iqr"}, "--band iqr: choose from ci"),
        ({"unit": "furlongs"}, "--unit furlongs: choose from"),
        ({"unit": "percent", "value": "airtime_seconds"}, "in s already"),
        ({"xunit": "db"}, "--xunit db: 0 has no level"),
        *(
            ({"ylim": bad}, "--ylim.*LOW:HIGH")
            for bad in ("1", "1:0", "a:b", "0:nan", 3, (0, 1, 2))
        ),
        ({"ylim": "70:90"}, "--ylim: these limits leave out all"),
        ({"ylim": "0:1", "log": "y", "x": "mu_h"}, "--ylim.*logarithmic"),
        ({"clim": "0:1"}, "--clim.*use --ylim"),
        ({"kind": "heatmap", "xlim": "0:1"}, "--xlim.*--where"),
        ({"kind": "bars", "row": "mu_h"}, "--row.*--x KEY"),
        ({"kind": "bars", "ylim": "0:1"}, "use --xlim"),
        ({"out": "t.md", "xlabel": "a"}, "--xlabel: a table"),
        ({"row": "mu"}, "--row mu"),
        ({"row": "mu_h", "column": "mu_h"}, "used twice"),
        ({"x": "mu_h", "column": "mu_h"}, "used twice"),
        ({"rename": "mu_h=1"}, "--rename mu_h.*choose from"),
        ({"rename": "1"}, "OLD=NEW"),
        ({"order": "7"}, "--order 7"),
    ],
)
def test_bad_options_name_themselves_and_the_remedy(grid, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        plot(grid, **{"out": "f.png"} | options)
    assert not list(tmp_path.iterdir())


def test_options_that_cannot_act_are_refused(grid, tmp_path):
    for options, message in [
        ({"width": "page", "out": tmp_path / "t.md"}, "--width"),
        ({"width": "page", "ax": Figure().subplots()}, "--width"),
        ({"kind": "heatmap", "log": "x"}, "use --log y"),
        ({"kind": "bars", "log": "xy"}, "use --log x"),
    ]:
        with pytest.raises(InputError, match=message):
            plot(grid, **options)
