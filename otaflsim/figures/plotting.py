"""`plot`, and a shorthand for each kind of figure."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from otaflsim.core.errors import InputError
from otaflsim.core.files import write_text
from otaflsim.figures import options, style
from otaflsim.figures.caption import caption
from otaflsim.figures.cells import Source, has_column, write_cells
from otaflsim.figures.chart import LOGS, Chart, from_table, to_table
from otaflsim.figures.display import Limits
from otaflsim.figures.energy import warn_of_fixed_noise
from otaflsim.figures.experiments import warn_of_differences
from otaflsim.figures.layout import compose, draw_on
from otaflsim.figures.lines import is_offset
from otaflsim.figures.panels import arrange
from otaflsim.figures.request import make_chart
from otaflsim.figures.results import gather
from otaflsim.figures.sources import Sources, unpack
from otaflsim.figures.table_rows import with_table_rows
from otaflsim.figures.tables import MARKUPS, tabulate
from otaflsim.figures.view import for_image


def plot(
    sources: Sources,
    *,
    x: str | None = None,
    y: str | None = None,
    value: str | None = None,
    by: str | Sequence[str] = (),
    where: str | Sequence[str] = (),
    target: float | None = None,
    at: str | Mapping[str, float] | None = None,
    better: str | None = None,
    kind: str | None = None,
    log: str | None = None,
    width: str | None = None,
    versus: str | Sequence[str] = (),
    row: str | None = None,
    column: str | None = None,
    band: str | None = None,
    unit: str | None = None,
    xunit: str | None = None,
    xlabel: str | None = None,
    ylabel: str | None = None,
    clabel: str | None = None,
    xlim: str | Limits | None = None,
    ylim: str | Limits | None = None,
    clim: str | Limits | None = None,
    rename: str | Sequence[str] | Mapping[Any, str] = (),
    order: str | Sequence[str] = (),
    out: str | Path | None = None,
    ax: Axes | None = None,
) -> Figure | str:
    """Draw or tabulate results. Means are over seeds alone; any other key that varies splits them.

    Args:
        sources: A result of `run` or `load`, a sweep or run folder, a CSV file or a DataFrame; a
            list of them, or a dict whose keys name them; or a figure's CSV, to redraw.
        x: ``round``, a cumulative cost such as ``airtime_seconds``, or a swept key, against which
            each run's last row is drawn. A key may be given by its ending, as ``mu_h``.
        y: The metric; or a second swept key, for a heat map.
        value: The metric: by default ``accuracy``, else ``test_nmse``, ``test_loss`` or ``mse``.
        by: Keys that name the series, before those that are added for you.
        where: ``KEY=VALUE`` texts that choose runs. ``round=N`` cuts every run at that round.
        target: Show the cost of first reaching this level of the metric: airtime, or the cost in
            ``x`` or ``value``. Accuracies rise to their target, and errors fall to it.
        at: Show the metric at one cost, as ``"energy=0.5"`` or ``{"energy": 0.5}``. Each seed is
            interpolated there, and none is extrapolated.
        better: ``higher`` or ``lower``: the way in which a metric of your own nears ``target``.
        kind: ``curves``, ``heatmap`` or ``bars``; by default it follows from the axes.
        log: The logarithmic axes: ``x``, ``y``, ``xy``, ``none`` or, by default, ``auto``.
            A heat map's colours count as ``y``.
        width: ``column`` (3.5 in) or ``page`` (7.16 in), which panels side by side default to.
        versus: Show differences from this series, paired by seed. A series is named by a value,
            as ``local``, or by ``KEY=VALUE``.
        row: The key whose values get a row of panels each.
        column: The key whose values get a column of panels each.
        band: ``ci`` (the 95% confidence interval), ``se``, ``sd`` or ``none``. By default ``ci``
            in an image, ``se`` in a table and ``none`` in a heat map. A table that has differences
            beside the means gives the differences ``ci``.
        unit: The metric's: ``percent``, ``db``, ``si`` or ``plain``.
        xunit: The same, for ``x``.
        xlabel: The horizontal axis's label, as text.
        ylabel: The vertical axis's.
        clabel: The colour bar's.
        xlim: ``(low, high)`` or ``"LOW:HIGH"``, in the unit shown. Either may be left open.
        ylim: The same, for the vertical axis.
        clim: The same, for the colours.
        rename: New names for series, as a dict or as ``OLD=NEW`` texts.
        order: The series that come first, in their order.
        out: A .pdf, .eps, .png, .svg, .tex or .md file. The numbers go beside it, as a .csv, and
            an image's caption as a .caption.txt.
        ax: Axes to draw on, in place of a new figure.

    Returns:
        The figure, or the text of a table.

    ```python
    otaflsim.plot("runs/snr", x="snr_db", value="nmse", unit="db", out="nmse.pdf")
    ```
    """
    listed, names = unpack(sources)
    if not listed:
        raise InputError("nothing to plot; give a sweep folder, a run folder or a CSV file")
    path = None if out is None else _checked(Path(out))
    markup = MARKUPS.get(path.suffix.lower()) if path else None
    if markup and (ax is not None or log):
        raise InputError(f"{path} is a table, which has no axes; leave out ax and --log")
    if log is not None and log not in LOGS:
        raise InputError(f"--log {log}: choose from {', '.join(LOGS)}")
    if better is not None and target is None:
        raise InputError("--better says how a metric nears --target; give that, or leave it out")

    display: dict[str, Any] = {"row": row, "column": column, "rename": rename, "order": order}
    display |= {"band": band, "unit": unit, "xunit": xunit}
    display |= {"xlabel": xlabel, "ylabel": ylabel, "clabel": clabel}
    display |= {"xlim": xlim, "ylim": ylim, "clim": clim}
    if markup:
        options.refuse_unfit(display, "table")
    if width and (markup or ax is not None):
        raise InputError(
            f"--width {width}: does not size {'a table' if markup else 'ax'}; leave it out"
        )

    keys, conditions, baseline = map(options.listed, (by, where, versus))
    if any(map(_is_figure, listed)):
        choices = [names, x, y, value, keys, conditions, kind, baseline, target is not None, at]
        if len(listed) > 1 or any(choices):
            raise InputError(
                "a figure's CSV is redrawn alone, without --x, --y, --value, --by, --where, "
                "--kind, --target, --at and --versus; for those, plot the results that it came from"
            )
        charts, stored_width = from_table(listed[0])
        charts = [options.with_display(chart, display, charts) for chart in charts]
        width = width or stored_width
        warn_of_fixed_noise(charts)
    else:
        results = gather(listed, names).where(conditions)
        # A table shows where the runs ended, unless it is asked for their course.
        kind = kind or ("bars" if markup and not x else None)
        asked: dict[str, Any] = {"x": x, "y": y, "value": value, "by": keys, "kind": kind}
        asked |= {"target": target, "at": at, "better": better, "versus": baseline}
        chart = make_chart(results, **asked, **display)
        charts = [with_table_rows(chart, results) if markup else chart]
        warn_of_differences(results.folders, set(results.rows["source"]))
        warn_of_fixed_noise(charts, results)
    for kind, axis in (("heatmap", "x"), ("bars", "y")):
        if log in (axis, "xy") and all(chart.kind == kind for chart in charts):
            other = "xy".replace(axis, "")
            raise InputError(f"--log {log}: the {axis} axis here has categories; use --log {other}")
    if band not in (None, "none"):
        _check_band(pd.concat([chart.means for chart in charts]), band)
    charts = [replace(chart, log=log or chart.log) for chart in charts]
    return publish(charts, width, path, ax)


def publish(
    charts: Sequence[Chart], width: str | None, path: Path | None, ax: Axes | None = None
) -> Figure | str:
    """Draw or tabulate charts, and write them with their CSV if there is a ``path``."""
    style.inches(width or "column")
    if path is not None and (markup := MARKUPS.get(path.suffix.lower())):
        text = "\n".join(tabulate(chart, markup) for chart in charts)
        write_text(path, text)
        # An image of the same name keeps the CSV that redraws it.
        if not any(path.with_suffix(suffix).exists() for suffix in style.IMAGE_SUFFIXES):
            write_cells(to_table(charts, width), path.with_suffix(".csv"))
        return text
    # Our own figure must not depend on the user's settings, which say how text is escaped.
    with style.styled() if ax is None else nullcontext():
        views = [for_image(chart, style.plain) for chart in charts]
        page = arrange(views, width)
    if ax is None:
        figure = compose(page)
    else:
        draw_on(ax, page)
        figure = cast(Figure, ax.figure.figure)
    if path is not None:
        style.save(figure, path, to_table(charts, width))
        plain = [replace(view, escape=style.printable) for view in views]
        write_text(path.with_suffix(".caption.txt"), caption(plain, is_offset=is_offset(figure)))
    return figure


def _check_band(means: pd.DataFrame, band: str) -> None:
    # One seed has an error over its trials at most, whose deviation is not kept.
    has_band = means["averaged"] > 1 if band == "sd" else means["sem"].notna()
    if means["mean"].notna().any() and not has_band.any():
        raise InputError(f"--band {band}: no mean has two seeds; sweep seed, or leave it out")


def _is_figure(source: Source) -> bool:
    """Whether ``source`` holds the numbers of a figure, rather than results."""
    is_table = isinstance(source, pd.DataFrame) or Path(source).is_file()
    return is_table and has_column(source, "plot_kind")


def _checked(path: Path) -> Path:
    suffixes = [*style.IMAGE_SUFFIXES, *MARKUPS]
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise InputError(f"--out {path}: name a file that ends in {', '.join(suffixes)}")
    if any(parent.is_file() for parent in path.parents):
        raise InputError(f"--out {path}: one of its folders is a file; choose another place")
    data_path = path.with_suffix(".csv")
    if data_path.exists() and not _is_figure(data_path):
        raise InputError(
            f"--out {path}: its numbers would replace {data_path}; choose another name"
        )
    return path


def curves(results: Sources, x: str | None = None, y: str | None = None, **options: Any) -> Figure:
    """A metric against a round, a cost or a swept key. Takes `plot`'s options, such as ``ax``."""
    return cast(Figure, plot(results, x=x, value=y, kind="curves", **options))


def heatmap(results: Sources, x: str, y: str, value: str | None = None, **options: Any) -> Figure:
    """A metric's last value over two swept keys. Takes `plot`'s options, such as ``ax``."""
    return cast(Figure, plot(results, x=x, y=y, value=value, kind="heatmap", **options))


def bars(results: Sources, value: str | None = None, **options: Any) -> Figure:
    """A metric's last value, as a bar to a series. Takes `plot`'s options, such as ``ax``."""
    return cast(Figure, plot(results, value=value, kind="bars", **options))


def cost_to_target(
    results: Sources, target: float, cost: str = "airtime_seconds", **options: Any
) -> Figure:
    """The cost of first reaching a score. Takes `plot`'s options, such as ``ax``."""
    return cast(Figure, plot(results, x=cost, target=target, **options))
