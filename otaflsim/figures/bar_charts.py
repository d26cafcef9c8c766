"""Draws horizontal bar charts, with one mean for each category."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from otaflsim.figures import labels, scales, style
from otaflsim.figures.panels import Panel
from otaflsim.figures.view import View

_HATCHES = ("", "/////", "....", "\\\\\\\\\\", "xxxx", "||||", "----", "++++")
_PREDICTED: style.Look = {
    "marker": "|",
    "markersize": 11,
    "color": "black",
    "linestyle": "",
    "zorder": 4,
}


def draw_bars(ax: Axes, panel: Panel, looks: Mapping[str, int]) -> style.Entries:
    """Draw the bars, grouped by the chart's ``x`` if it has one, and return the legend."""
    view, chart, series = panel.view, panel.view.chart, panel.series()
    means, limits = view.rows["mean"], chart.display.xlim
    if view.is_log:
        scales.set_log(ax, "x", means)
    # A bar's length means nothing on a logarithmic axis, or on one that excludes zero. Dots are
    # drawn there instead.
    low, high = limits or (None, None)
    is_dots = bool(view.is_log or view.unit.decibels or (low or 0) > 0 or (high or 0) < 0)
    categories = view.values(chart.x) if chart.x else []
    thickness = 0.8 / len(series) if chart.x else 0.65
    entries: style.Entries = []
    drawn = []
    for index, (name, rows) in enumerate(series):
        look = style.line(looks[name])
        fill: style.Look = {
            "facecolor": tuple(0.55 + 0.45 * np.array(to_rgb(look["color"]))),
            "edgecolor": look["color"],
            "hatch": _HATCHES[looks[name] % len(_HATCHES)],
        }
        dot: style.Look = look | {"linestyle": "", "markersize": 5, "zorder": 3}
        for _, row in rows.iterrows():
            shift = (index - (len(series) - 1) / 2) * thickness
            at = categories.index(row[chart.x]) + shift if chart.x else index
            if is_dots:
                ax.plot(row["mean"], at, **dot)
            else:
                ax.barh(at, np.nan_to_num(row["mean"]), thickness, **fill)
            _draw_error(ax, row, at)
            drawn.append((row, at))
        if chart.x and name:
            entries.append((Line2D([], [], **dot) if is_dots else Patch(**fill), name))
    names = [view.tick(chart.x, category) for category in categories]
    names = names or [name for name, _ in series]
    ax.set_yticks(range(len(names)), names)
    ax.set(xlabel=view.label("x"), ylim=(len(names) - 0.5, -0.5))
    ax.set_ylabel(view.label("y", "" if chart.x == "label" else chart.x))
    ax.grid(False, axis="y")
    ax.tick_params(axis="y", length=0)
    ax.spines[["top", "right"]].set_visible(False)
    if chart.versus:
        ax.axvline(0, **style.ZERO)
    elif not is_dots and not (means < 0).any():
        ax.set_xlim(left=0)
    if span := view.span:
        ax.set_xlim(span)
    scales.set_limits(ax, "x", limits, means)
    for row, at in drawn:
        _write_number(ax, view, row, at)
    if view.rows["predicted"].notna().any():
        entries.append((Line2D([], [], **_PREDICTED), "Closed form"))
    return entries


def _draw_error(ax: Axes, row: pd.Series, at: float) -> None:
    """Draw the error bar and the closed-form value of one bar."""
    if np.isfinite(mean := row["mean"]):
        reach = np.clip([[mean - row["low"]], [row["high"] - mean]], 0, None)
        ax.errorbar(mean, at, xerr=reach, fmt="none", ecolor="black", elinewidth=0.6, capsize=2)
        ax.plot(row["predicted"], at, **_PREDICTED)


def _write_number(ax: Axes, view: View, row: pd.Series, at: float) -> None:
    text: style.Look = {
        "textcoords": "offset points",
        "va": "center",
        "fontsize": 7.5,
        "annotation_clip": False,
    }
    mean, marks = row["mean"], view.marks(row)
    if np.isnan(mean):
        ax.annotate(marks, (0, at), (4, 0), xycoords=ax.get_yaxis_transform(), **text)
        return
    # The number goes to the right of a bar that points left, so that it does not cover the bar.
    base = 0 if ax.patches and mean < 0 else np.nan
    end = np.clip(np.nanmax([mean, row["high"], row["predicted"], base]), *ax.get_xlim())
    number = style.signed(labels.amount(mean, row["sem"], view.decimals))
    ax.annotate(number + (f" ({marks})" if marks else ""), (end, at), (5, 0), **text)
