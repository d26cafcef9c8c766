"""Draws curves: with bands against a round or a cost, and with error bars against a swept key."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.transforms import ScaledTranslation

from otaflsim.figures import labels, scales, style
from otaflsim.figures.caption import seed_count
from otaflsim.figures.cells import numbers
from otaflsim.figures.panels import Panel
from otaflsim.figures.postscript import BAND
from otaflsim.figures.view import View

_LOST: style.Look = {
    "marker": "x",
    "markersize": 5,
    "markeredgewidth": 1.1,
    "linestyle": "",
    "zorder": 4,
}
_RUNAWAY: style.Look = {
    "marker": "*",
    "markersize": 8,
    "markeredgewidth": 0.4,
    "linestyle": "",
    "zorder": 4,
}
_BACKING: style.Look = {"facecolor": "white", "linewidth": 0, "pad": 0.3}
_OFFSET = "_offset"
_VISIBLE = 0.03  # the least height of an error bar that shows, as a share of the axis
_LINE = 8  # the height of a mark, in points
_STEP, _SPREAD = 2.5, 11  # between series that are offset, and at most over all, in points

Series = list[tuple[str, int, pd.DataFrame]]
"""For each series: its name, the index of its style, and its rows with their positions ``at``."""


def draw_curves(placed: Sequence[tuple[Axes, Panel]], looks: Mapping[str, int]) -> style.Entries:
    """Draw the panels of one chart, which share their axes, and return the legend."""
    view = placed[0][1].view
    chart, at = view.chart, view.xunit(numbers(view.rows[view.chart.x]))
    _set_scales(placed[0][0], view, at)
    drawn = [
        (ax, [(name, looks[name], rows.assign(at=at)) for name, rows in panel.series()])
        for ax, panel in placed
    ]
    # Several panels share one legend, so each panel reports the problems of its own seeds.
    is_alone = len(placed) == 1
    entries = [e for ax, series in drawn for e in _draw_series(ax, view, series, is_alone)]
    for ax, series in drawn:
        ax.set(xlabel=view.label("x", chart.x), ylabel=view.label("y"))
        if chart.versus:
            ax.axhline(0, **style.ZERO)
        # A point without a mean still needs its place, for its mark.
        for *_, rows in series if not chart.is_progress else []:
            ax.update_datalim([(x, 1) for x in scales.finite(rows["at"])], updatey=False)
    _set_limits(placed[0][0], view, at)
    above = 0
    for ax, series in drawn:
        if chart.is_progress:
            _mark_seeds(ax, series)
        else:
            above = max(above, _mark_points(ax, view, series))
        if not is_alone:
            _list_fates(ax, view, series)
    for ax, panel in placed:
        if above and panel.title:
            ax.set_title(ax.get_title(), pad=5 + _LINE * above)
    entries.sort(key=lambda entry: entry[0])
    return [(handle, name) for _, handle, name in entries if name] + _keys(view)


def is_offset(figure: Figure) -> bool:
    """Return whether some series were moved sideways."""
    return any(line.get_label() == _OFFSET for ax in figure.axes for line in ax.lines)


def _draw_series(
    ax: Axes, view: View, series: Series, tells_fates: bool
) -> list[tuple[int, Line2D, str]]:
    """Draw the means, and return each legend entry with the index of its look."""
    chart, entries, swept = view.chart, [], []

    def named(name: str, row: pd.Series) -> str:
        fates = _fates(view, row) if tells_fates else ""
        return f"{name or 'Seeds'} ({fates})" if fates else name

    for name, index, rows in series:
        means = rows[rows["lone_seed"] == ""]
        points, levels = means[means["at"].notna()], means[means["at"].isna()]
        look = style.line(index, len(points))
        if len(points) and chart.is_progress:
            entries.append((index, _draw_band(ax, points, look), named(name, points.iloc[-1])))
        elif len(points):
            handle, parts = _draw_points(ax, points, look)
            entries.append((index, handle, name))
            swept.append((points, [handle, *parts]))
        for _, level in levels.iterrows():
            is_clear = chart.is_progress or (name and points.empty)
            unset = f"{labels.title(chart.x, style.plain)} not set"
            words = name if is_clear else ", ".join(filter(None, [name, unset]))
            entries.append((index, _draw_level(ax, level, look), named(words, level)))
    _offset(ax, swept)
    return entries


def _offset(ax: Axes, swept: list[tuple[pd.DataFrame, list[Artist]]]) -> None:
    """Move series sideways on the page, and not in the data, if their error bars overlap."""
    if len(swept) < 2:
        return
    bars = pd.concat(points for points, _ in swept).dropna(subset="low").sort_values("low")
    low, high = (
        ax.yaxis.get_transform().transform(bars[end].to_numpy()) for end in ("low", "high")
    )
    # Bars that hide behind their markers are no reason to move a curve.
    with np.errstate(over="ignore", invalid="ignore"):
        bars = bars[high - low >= _VISIBLE * np.ptp([*low, *high] or [0])]
    reached = bars.groupby("at")["high"].cummax().groupby(bars["at"]).shift()
    if not (bars["low"] < reached).any():
        return
    for shared in ax.get_shared_x_axes().get_siblings(ax):
        shared.set_xmargin(0.08)
    step = min(_STEP, _SPREAD / (len(swept) - 1)) / 72
    for index, (_, artists) in enumerate(swept):
        inches = (index - (len(swept) - 1) / 2) * step
        moved = ax.transData + ScaledTranslation(inches, 0, ax.figure.dpi_scale_trans)
        for artist in artists:
            artist.set(transform=moved, label=_OFFSET)


def _set_scales(ax: Axes, view: View, at: pd.Series) -> None:
    chart, every = view.chart, scales.finite(at)
    if chart.is_progress:
        # Every run starts near zero, so only the spread of their ends asks for a logarithm.
        ends = [at[rows.index].max() for _, rows in view.series(view.rows, chart.by)]
        is_wide = chart.x != "round" and scales.is_wide(ends, 8)
    else:
        is_wide = len(set(every)) > 2 and scales.is_wide(every, 19) and not _is_even(every)
    is_wide = is_wide and not view.xunit.symbol.startswith("dB")
    if scales.is_log(chart.log, "x", every, automatic=is_wide):
        if chart.is_progress:
            ax.set_xscale("log", nonpositive="mask")
            scales.thin_labels(ax, "x")
        else:
            scales.set_log(ax, "x", every)
            scales.label_swept_values(ax, every)
    elif (every == every.round()).all():
        ax.xaxis.set_major_locator(scales.whole_numbers())
    if view.is_log:
        scales.set_log(ax, "y", view.means["mean"])


def _is_even(positions: np.ndarray) -> bool:
    steps = np.diff(np.unique(positions))
    return bool(steps.max() < 3 * steps.min())


def _draw_band(ax: Axes, points: pd.DataFrame, look: style.Look) -> Line2D:
    if ax.get_xscale() == "log":
        points = points[points["at"] > 0]
    at, low, high = points["at"], points["low"], points["high"]
    if low.notna().any():
        ax.fill_between(at, low, high, color=look["color"], alpha=0.16, linewidth=0, label=BAND)
    if len(points) == 1:  # a band of no width would not show
        ax.vlines(at, low, high, color=look["color"], linewidth=0.6)
    return ax.plot(at, points["mean"], **look)[0]


def _draw_points(ax: Axes, points: pd.DataFrame, look: style.Look) -> tuple[Line2D, list[Artist]]:
    """Draw the means, with their error bars and any closed form."""
    at, mean, colour = points["at"], points["mean"], look["color"]
    look, parts = look | {"markevery": None}, []
    if points["predicted"].notna().any():
        dash = "_" if points["predicted"].count() == 1 else ""
        pen: style.Look = {"color": colour, "linewidth": 0.7, "marker": dash, "markersize": 11}
        parts = ax.plot(at, points["predicted"], **pen)
        look["linestyle"] = ""
    reach = np.clip([mean - points["low"], points["high"] - mean], 0, None)
    bars = ax.errorbar(at, mean, reach, fmt="none", ecolor=colour, elinewidth=0.6, capsize=1.5)
    return ax.plot(at, mean, zorder=3, **look)[0], [*parts, *bars.get_children()]


def _draw_level(ax: Axes, level: pd.Series, look: style.Look) -> Line2D:
    """Draw a series without an x value as a horizontal line.

    The ideal link, for one, has no SNR.
    """
    pen: style.Look = {"color": look["color"], "linestyle": look["linestyle"]}
    if np.isnan(level["mean"]):
        return Line2D([], [], **pen)
    if np.isfinite(level["low"]):
        tint: style.Look = {"color": look["color"], "alpha": 0.12, "linewidth": 0, "label": BAND}
        ax.axhspan(level["low"], level["high"], **tint)
    return ax.axhline(level["mean"], **pen)


def _fates(view: View, row: pd.Series) -> str:
    """Describe what went wrong with a series' seeds, or give their number if others have more."""
    meanings = view.chart.flag_words
    befell = [f"{row[flag]:.0f} {words}" for flag, words in meanings.items() if row[flag]]
    if befell:
        return ", ".join(befell).replace(" ", f" of {row['seeds']:.0f} ", 1)
    return seed_count(pd.DataFrame([row])) if view.marks(row) else ""


def _list_fates(ax: Axes, view: View, series: Series) -> None:
    """Give a panel its own legend, for lines without error bars that have a flagged seed."""
    entries: style.Entries = []
    for _, index, rows in series:
        means = rows[(rows["lone_seed"] == "") & (view.chart.is_progress | rows["at"].isna())]
        if len(means) and (fates := _fates(view, means.iloc[-1])):
            entries.append((Line2D([], [], **style.line(index)), fates))
    if entries:
        small: style.Look = {"fontsize": 7, "handlelength": 1.5, "borderpad": 0.2, "frameon": False}
        style.legend(ax, entries, loc="best", **small).set_in_layout(False)


def _set_limits(ax: Axes, view: View, at: pd.Series) -> None:
    ax.autoscale_view()
    has_lone = (view.rows["lone_seed"] != "").any() and view.means["mean"].notna().any()
    # A seed that grows without bound would flatten the means.
    if view.span or (has_lone and not labels.is_accuracy(view.chart.value)):
        ax.set_ylim(view.span or ax.get_ylim())
    scales.set_limits(ax, "x", view.chart.display.xlim, at)
    scales.set_limits(ax, "y", view.chart.display.ylim, view.rows["mean"])


def _within(ax: Axes, value: float) -> float:
    """Clip ``value`` to fixed y limits, so that its mark stays visible at the edge."""
    return value if ax.get_autoscaley_on() else float(np.clip(value, *ax.get_ylim()))


def _mark_seeds(ax: Axes, series: Series) -> None:
    for _, index, rows in series:
        colour = style.line(index)["color"]
        means = rows[rows["lone_seed"] == ""]
        onsets = means[np.diff(means["runaway"], prepend=0) > 0]
        ax.plot(onsets["at"], onsets["mean"], color=colour, markeredgecolor="k", **_RUNAWAY)
        for _, lone in rows[rows["lone_seed"] != ""].groupby("lone_seed"):
            ax.plot(lone["at"], lone["mean"], color=colour, linewidth=0.5)
            at, value = lone.iloc[-1][["at", "mean"]]
            if ax.get_autoscalex_on() or ax.get_xlim()[0] <= at <= ax.get_xlim()[1]:
                ax.plot(at, _within(ax, value), color=colour, clip_on=False, **_LOST)


def _mark_points(ax: Axes, view: View, series: Series) -> int:
    """Mark the means that have a flagged seed, and return the text lines used above the frame."""
    marked = [
        (row["at"], row["mean"], view.marks(row), style.line(index)["color"])
        for _, index, rows in series
        for _, row in rows[rows["at"].between(*sorted(ax.get_xlim()))].iterrows()
        if view.marks(row)
    ]
    last = max((rows["at"].max() for *_, rows in series), default=0)
    stacked: Counter[float] = Counter()
    taken: dict[float, float] = {}
    for at, mean, marks, colour in sorted(marked, key=lambda mark: np.nan_to_num(mark[1])):
        text: style.Look = {"textcoords": "offset points", "color": colour, "fontsize": 7}
        if np.isnan(mean):
            # Above the frame, a mark cannot be mistaken for a value.
            above: style.Look = {"xycoords": ax.get_xaxis_transform(), "ha": "center"}
            ax.annotate(marks, (at, 1), (0, 3 + _LINE * stacked[at]), **above, **text)
            stacked[at] += 1
            continue
        # Marks of means that lie close together stand one above the other.
        place = at, _within(ax, mean)
        height = ax.transData.transform(place)[1] * 72 / ax.figure.dpi
        taken[at] = max(height, taken.get(at, -np.inf) + _LINE)
        side, shift = ("right", -5) if at == last else ("left", 5)
        beside: style.Look = {"ha": side, "bbox": _BACKING, "annotation_clip": False}
        ax.annotate(marks, place, (shift, 3 + taken[at] - height), **beside, **text)
    return max(stacked.values(), default=0)


def _keys(view: View) -> style.Entries:
    """Return the legend entries for the marks that all series share."""
    grey: style.Look = {"color": style.GREY}
    keys: style.Entries = []
    if view.rows["predicted"].notna().any():
        keys.append((Line2D([], [], linewidth=0.7, **grey), "Closed form"))
    if (view.rows["lone_seed"] != "").any():
        look: style.Look = _LOST | {"linestyle": "-", "linewidth": 0.5}
        keys.append((Line2D([], [], **look, **grey), "Seed that stopped early"))
    if view.chart.is_progress and view.means["runaway"].any():
        keys.append((Line2D([], [], markeredgecolor="k", **_RUNAWAY, **grey), "Runaway"))
    return keys
