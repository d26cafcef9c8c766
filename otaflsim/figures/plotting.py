"""Defines `plot`, and a shorthand for each kind of figure."""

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
    """Draw results as a figure, or format them as a table.

    Means are taken only over seeds. Any other key that varies splits the runs into series.

    Args:
        sources: The results to show: a result of `run` or `load`, a sweep or run folder, a CSV file
            or a DataFrame. Several can be given as a list, or as a dict whose keys name them. The
            CSV of an earlier figure redraws that figure, and several are drawn side by side.
        x: The horizontal axis: ``round``, a cumulative cost such as ``airtime_seconds``, or a swept
            key. Against a swept key, each run's last row is drawn. A key may be given by its
            ending, such as ``mu_h``.
        y: The metric on the vertical axis. A second swept key here gives a heat map.
        value: The metric to show. The default is ``accuracy``, or else ``test_nmse``, ``test_loss``
            or ``mse``.
        by: The keys that split the runs into series. Other keys that vary are added after them.
        where: ``KEY=VALUE`` strings that choose the runs. ``round=N`` cuts every run at that round.
        target: Show the cost at which the metric first reaches this level. The cost is the airtime,
            unless ``x`` or ``value`` names another. Accuracies rise to their target, and errors
            fall to it.
        at: Show the metric at one cost, such as ``"energy=0.5"`` or ``{"energy": 0.5}``. Each seed
            is interpolated there, and none is extrapolated.
        better: ``higher`` if a metric of your own rises to ``target``, or ``lower`` if it falls.
        kind: The kind of figure: ``curves``, ``heatmap`` or ``bars``. By default, it follows from
            the axes.
        log: The axes that are logarithmic: ``x``, ``y``, ``xy``, ``none`` or, by default, ``auto``.
            A heat map's colours count as ``y``.
        width: The figure's width: ``column`` (3.5 in) or ``page`` (7.16 in). The default is
            ``page`` for panels side by side, and otherwise ``column``.
        versus: Show the differences from this series, paired by seed. Name the series by a value,
            such as ``local``, or by ``KEY=VALUE``.
        row: Draw one row of panels for each value of this key.
        column: Draw one column of panels for each value of this key.
        band: The uncertainty to show: ``ci`` (the 95% confidence interval), ``se`` (the standard
            error), ``sd`` (the standard deviation) or ``none``. The default is ``ci`` in an image,
            ``se`` in a table and ``none`` in a heat map. In a table with differences beside the
            means, the differences have ``ci`` by default.
        unit: The unit of the metric: ``percent``, ``db``, ``si`` (with an SI prefix) or ``plain``.
        xunit: The unit of ``x``, with the same choices.
        xlabel: The label of the horizontal axis, as plain text.
        ylabel: The label of the vertical axis.
        clabel: The label of the colour bar.
        xlim: The limits of the horizontal axis in the unit shown, as ``(low, high)`` or
            ``"LOW:HIGH"``. Either end may be left open.
        ylim: The limits of the vertical axis, in the same form.
        clim: The limits of the colour scale, in the same form.
        rename: New names for series, as a dict or as ``OLD=NEW`` strings.
        order: The series to put first, in this order.
        out: The file to write: an image (.pdf, .eps, .png or .svg) or a table (.tex or .md). The
            numbers are written beside it as a .csv, and an image's caption as a .caption.txt.
        ax: Existing matplotlib axes to draw on, instead of a new figure.

    Returns:
        The matplotlib figure, or the text of a table.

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
        raise InputError(
            "--better says whether a metric rises or falls to --target; give --target too, or "
            "leave --better out"
        )

    display: dict[str, Any] = {"row": row, "column": column, "rename": rename, "order": order}
    display |= {"band": band, "unit": unit, "xunit": xunit}
    display |= {"xlabel": xlabel, "ylabel": ylabel, "clabel": clabel}
    display |= {"xlim": xlim, "ylim": ylim, "clim": clim}
    if markup:
        options.refuse_unfit(display, "table")
    if width and (markup or ax is not None):
        raise InputError(
            f"--width {width}: this option does not size {'a table' if markup else 'ax'}; leave "
            "it out"
        )

    keys, conditions, baseline = map(options.listed, (by, where, versus))
    if any(map(_is_figure, listed)):
        choices = [names, x, y, value, keys, conditions, kind, baseline, target is not None, at]
        if not all(map(_is_figure, listed)) or any(choices):
            raise InputError(
                "a figure's CSV is redrawn alone or beside other figures' CSVs, without --x, --y, "
                "--value, --by, --where, --kind, --target, --at and --versus; for those, plot the "
                "results that it came from"
            )
        stored = [from_table(source) for source in listed]
        charts = [chart for own, _ in stored for chart in own]
        stored_width = stored[0][1] if len(stored) == 1 else "page"
        charts = [options.with_display(chart, display, charts) for chart in charts]
        width = width or stored_width
        warn_of_fixed_noise(charts)
    else:
        results = gather(listed, names).where(conditions)
        # A table shows the runs' final values, unless x asks for values along the way.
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
    # A single seed has at most a standard error over its trials. Their deviation is not stored.
    has_band = means["averaged"] > 1 if band == "sd" else means["sem"].notna()
    if means["mean"].notna().any() and not has_band.any():
        raise InputError(
            f"--band {band}: no mean has two seeds, so there is no spread to show; sweep over "
            "seed, or leave the option out"
        )


def _is_figure(source: Source) -> bool:
    """Return whether ``source`` holds the numbers of a figure, rather than results."""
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
    """Plot the metric ``y`` against ``x``, which is the round, a cost or a swept key.

    ``options`` are those of `plot`, such as ``ax``.
    """
    return cast(Figure, plot(results, x=x, value=y, kind="curves", **options))


def heatmap(results: Sources, x: str, y: str, value: str | None = None, **options: Any) -> Figure:
    """Plot a metric's final value as a heat map over the swept keys ``x`` and ``y``.

    ``options`` are those of `plot`, such as ``ax``.
    """
    return cast(Figure, plot(results, x=x, y=y, value=value, kind="heatmap", **options))


def bars(results: Sources, value: str | None = None, **options: Any) -> Figure:
    """Plot a metric's final value as one bar for each series.

    ``options`` are those of `plot`, such as ``ax``.
    """
    return cast(Figure, plot(results, value=value, kind="bars", **options))


def cost_to_target(
    results: Sources, target: float, cost: str = "airtime_seconds", **options: Any
) -> Figure:
    """Plot the ``cost`` at which the score first reaches ``target``.

    ``options`` are those of `plot`, such as ``ax``.
    """
    return cast(Figure, plot(results, x=cost, target=target, **options))
