"""Lays panels out on a figure: its size, the titles, the axis labels and the legend."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from otaflsim.core.errors import InputError, warn
from otaflsim.figures import caption, style
from otaflsim.figures.bar_charts import draw_bars
from otaflsim.figures.heatmaps import draw_heatmaps, write_numbers
from otaflsim.figures.lines import draw_curves
from otaflsim.figures.panels import Page, Panel

Placed = list[tuple[Axes, Panel]]


def compose(page: Page) -> Figure:
    """Draw the page's panels on a new figure."""
    total, shape = len(page.panels), {"rows": page.down, "columns": page.across}
    with style.canvas(page.width, height=_height(page), **shape) as (figure, grid):
        axes = list(np.ravel(grid))
        for spare in axes[total:]:
            spare.remove()
        charts = _by_chart(list(zip(axes, page.panels, strict=False)))
        if len(charts) == 1:
            for ax in axes[1:total]:
                ax.sharex(axes[0])
                ax.sharey(axes[0])
        _set_titles(figure, page, axes)
        entries = _draw(charts) + _letters(page)
        _label(figure, page, charts)
        if entries:
            _put_legend_above(figure, entries)
        _fit_page(figure, page)
        _finish(charts)
    return figure


def draw_on(ax: Axes, page: Page) -> None:
    """Draw on a user's axes, in the user's fonts."""
    if len(page.panels) > 1:
        raise InputError("this figure has several panels; leave out ax, or choose one with where")
    (panel,) = page.panels
    if panel.title:
        ax.set_title(panel.title)
    if entries := _draw([[(ax, panel)]]) + _letters(page):
        style.legend(ax, entries)
    _finish([[(ax, panel)]])


def _by_chart(placed: Placed) -> list[Placed]:
    return [list(group) for _, group in groupby(placed, lambda pair: id(pair[1].view))]


def _height(page: Page) -> float:
    """Return the figure's height in inches, without the legend."""
    first, width = page.panels[0], style.inches(page.width) / page.across
    if len(page.panels) == 1 and first.view.chart.kind == "bars":
        count = max(len(first.rows), 3)
        return 0.75 + count * float(np.clip(7 / count, 0.12, 0.22))
    if len(page.panels) == 1:
        return min(0.72 * width, 3.2)
    if all(panel.view is first.view for panel in page.panels):
        return 0.65 + page.down * min(0.7 * width, 1.9)
    return page.down * min(0.72 * width + 0.45 * (page.across > 1), 3.2)


def _draw(charts: Sequence[Placed]) -> style.Entries:
    """Draw every panel. A series has one look throughout, and one entry in the legend."""
    panels = [panel for placed in charts for _, panel in placed]
    names = [name for panel in panels for name, _ in panel.view.series(panel.view.rows, panel.by)]
    looks = {name: index for index, name in enumerate(dict.fromkeys(names))}
    entries: dict[str, object] = {}
    for placed in charts:
        ax, panel = placed[0]
        if panel.view.chart.kind == "heatmap":
            draw_heatmaps(placed)
            continue
        is_bars = panel.view.chart.kind == "bars"
        for handle, name in draw_bars(ax, panel, looks) if is_bars else draw_curves(placed, looks):
            entries.setdefault(name, handle)
    return [(handle, name) for name, handle in entries.items()]


def _finish(charts: Sequence[Placed]) -> None:
    """Draw the parts that depend on the panels' final size."""
    for placed in charts:
        if placed[0][1].view.chart.kind == "heatmap":
            write_numbers(placed)


def _letters(page: Page) -> style.Entries:
    """Return legend entries for the letters, so that the image is clear without its caption."""
    marked = [panel for panel in page.panels if not panel.view.chart.is_progress]
    rows = [panel.rows for panel in marked]
    meanings = caption.letters(pd.concat(rows), marked[0].view.chart) if marked else []
    if any(p.view.rows["seeds"].nunique() > 1 for p in page.panels if not p.view.chart.is_progress):
        meanings.append("n: seeds")
    return [(Line2D([], [], linestyle=""), meaning) for meaning in meanings]


def _room(figure: Figure, page: Page) -> tuple[float, float]:
    """Estimate the width and the height of a panel, in inches."""
    return (figure.get_figwidth() - 0.5) / page.across, (figure.get_figheight() - 0.3) / page.down


def _set_titles(figure: Figure, page: Page, axes: Sequence[Axes]) -> None:
    width, height = _room(figure, page)
    for ax, panel in zip(axes, page.panels, strict=False):
        ax.set_title(style.wrapped(panel.title, width - 0.1))
        if panel.side:
            beside: style.Look = {"textcoords": "offset points", "rotation": 270, "va": "center"}
            side = style.wrapped(panel.side, height - 0.2)
            ax.annotate(side, (1, 0.5), (3, 0), xycoords="axes fraction", ma="center", **beside)
        if panel.rows.empty:
            ax.text(0.5, 0.5, "not run", transform=ax.transAxes, ha="center", va="center")


def _label(figure: Figure, page: Page, charts: Sequence[Placed]) -> None:
    """Write the labels that the panels share only once, and wrap the labels that are too long."""
    axes, (width, height) = [ax for chart in charts for ax, _ in chart], _room(figure, page)
    if len(charts) == 1:
        _label_once(figure, axes, page)
    elif len({(ax.get_ylabel(), ax.get_yscale()) for ax in axes}) == 1 and all(
        panel.view.chart.value_axis == "y" for panel in page.panels
    ):
        _share_ordinate(axes, page.across)
    for ax in figure.axes:
        tall = height if ax in axes else figure.get_figheight() - 0.5  # or it is a colour bar
        ax.set_xlabel(style.wrapped(ax.get_xlabel(), width))
        ax.set_ylabel(style.wrapped(ax.get_ylabel(), tall))


def _label_once(figure: Figure, axes: Sequence[Axes], page: Page) -> None:
    """Label a grid of panels that share both axes. Only the outer panels get tick labels."""
    xlabel, ylabel = axes[0].get_xlabel(), axes[0].get_ylabel()
    for index, ax in enumerate(axes):
        is_left, is_lowest = index % page.across == 0, index + page.across >= len(axes)
        ax.tick_params(which="both", labelleft=is_left, labelbottom=is_lowest)
        ax.set_xlabel(xlabel if is_lowest and page.across == 1 else "")
        ax.set_ylabel(ylabel if is_left and page.down == 1 else "")
    if page.across > 1:
        figure.supxlabel(xlabel, fontsize="medium")
    if page.down > 1:
        figure.supylabel(style.wrapped(ylabel, figure.get_figheight()), fontsize="medium")


def _share_ordinate(axes: Sequence[Axes], across: int) -> None:
    limits = [ax.get_ylim() for ax in axes]
    for index, ax in enumerate(axes):
        ax.set_ylim(np.min(limits), np.max(limits))
        if index % across:
            ax.set_ylabel("")
            ax.tick_params(labelleft=False)


def _put_legend_above(figure: Figure, entries: style.Entries) -> None:
    """Put the legend above the panels, trying fewer columns until it fits the figure's width."""
    for columns in range(min(len(entries), 6), 0, -1):
        options: style.Look = {"loc": "outside upper center", "ncols": columns, "frameon": False}
        legend = style.legend(figure, entries, borderpad=0, **options)
        width, height = style.size(legend)
        if width < 0.97 * figure.get_figwidth() or columns == 1:
            figure.set_figheight(figure.get_figheight() + height)
            return
        legend.remove()


def _fit_page(figure: Figure, page: Page) -> None:
    """Shrink a figure of several panels to the height of a page.

    A bar chart cannot shrink, because each bar needs a line of text. It gets a warning instead.
    """
    height = round(figure.get_figheight(), 2)
    if len(page.panels) > 1:
        height = min(height, style.PAGE_HEIGHT)
    elif height > style.PAGE_HEIGHT:
        warn(
            f"the figure is {height:g} in tall, which is over a page; choose fewer runs with "
            "--where"
        )
    figure.set_figheight(height)
