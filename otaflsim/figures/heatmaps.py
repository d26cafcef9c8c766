"""Draws heat maps, with one mean in each cell and one colour scale for all panels."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.colors import LogNorm, Normalize
from matplotlib.text import Text

from otaflsim.core.errors import InputError
from otaflsim.figures import digits, labels, scales, style
from otaflsim.figures.panels import Panel
from otaflsim.figures.view import View

_CELL: style.Look = {"ha": "center", "va": "center", "fontsize": 7, "in_layout": False}


def draw_heatmaps(placed: Sequence[tuple[Axes, Panel]]) -> None:
    """Colour the cells. `write_numbers` labels them, once the panels have their size."""
    view, axes = placed[0][1].view, [ax for ax, _ in placed]
    means, norm = scales.finite(view.rows["mean"]), _norm(view)
    for ax, panel in placed:
        mesh = _draw_cells(ax, panel, norm)
    is_over = bool((means < norm.vmin).any()), bool((means > norm.vmax).any())
    extend = {(True, True): "both", (True, False): "min", (False, True): "max"}.get(is_over)
    rows = len({ax.get_position().y0 for ax in axes})
    shape: style.Look = {"pad": 0.02, "aspect": 20 * rows**0.7, "extend": extend}
    bar = axes[0].figure.colorbar(mesh, ax=axes, label=view.label("c"), **shape)
    bar.ax.tick_params(which="both", direction="out")


def _norm(view: View) -> Normalize:
    means = scales.finite(view.rows["mean"])
    is_log = view.is_log and bool((means > 0).any())
    coloured = means[means > 0] if is_log else means
    low, high = (coloured.min(), coloured.max()) if len(coloured) else (0, 1)
    if view.chart.versus and not is_log:
        high = max(-low, high) or 1
        low = -high
    if limits := view.chart.display.clim:
        scales.check_limits("--clim", limits, coloured, is_log=is_log)
        low, high = (
            end if asked is None else asked for end, asked in zip((low, high), limits, strict=True)
        )
        if low >= high:
            raise InputError(
                "--clim: this limit leaves no range for the colours; give both LOW and HIGH"
            )
    return (LogNorm if is_log else Normalize)(low, high)


def _draw_cells(ax: Axes, panel: Panel, norm: Normalize) -> QuadMesh:
    # Cells are of equal size, whatever the spacing of the swept values.
    view, chart = panel.view, panel.view.chart
    xs, ys = view.values(chart.x), view.values(chart.y)
    grid = panel.rows.pivot(index=chart.y, columns=chart.x, values="mean")
    # A logarithmic scale gives zero its lowest colour.
    values = np.clip(grid.reindex(index=ys, columns=xs).to_numpy(float), norm.vmin, None)
    # White stands for no difference only while the scale is centred on it.
    colours = "RdBu" if chart.versus and -(norm.vmin or 0) == norm.vmax else "cividis"
    mesh = ax.pcolormesh(values, norm=norm, cmap=colours, edgecolors="face", linewidth=0.1)
    for axis, key, ticks in ((ax.xaxis, chart.x, xs), (ax.yaxis, chart.y, ys)):
        step = -(-len(ticks) // 9)
        names = [view.tick(key, value) for value in ticks]
        axis.set_ticks(np.arange(len(ticks))[::step] + 0.5, names[::step])
    ax.set(xlabel=view.label("x", chart.x), ylabel=view.label("y", chart.y))
    if np.isnan(values).any():
        ax.patch.set(hatch="/////", edgecolor="#CCCCCC")
    ax.grid(False)
    ax.tick_params(length=0)
    return mesh


def write_numbers(placed: Sequence[tuple[Axes, Panel]]) -> None:
    """Write each cell's marks, and also its numbers if they fit in every cell."""
    view = placed[0][1].view
    xs, ys = view.values(view.chart.x), view.values(view.chart.y)
    placed[0][0].figure.figure.draw_without_rendering()
    room = 0.97 * np.divide(style.size(placed[0][0]), [len(xs), len(ys)])

    def fits(text: Text, lines: list[str]) -> bool:
        text.set_text("\n".join(lines))
        return bool((np.array(style.size(text)) < room).all())

    cells = []
    for ax, panel in placed:
        _rotate_crowded_ticks(ax)
        mesh = ax.collections[-1]
        for _, row in panel.rows.iterrows():
            *rgb, alpha = mesh.to_rgba(np.maximum(row["mean"], mesh.norm.vmin or 0))
            is_dark = alpha and np.dot(rgb, [0.3, 0.59, 0.11]) < 0.5
            place = xs.index(row[view.chart.x]) + 0.5, ys.index(row[view.chart.y]) + 0.5
            text = ax.text(*place, "", color="white" if is_dark else "black", **_CELL)
            cells.append((text, _lines(view, row), view.marks(row)))
    has_room = all(fits(text, lines) for text, lines, _ in cells)
    for text, lines, marks in cells:
        if not (has_room and lines):
            text.set_text(marks)
        elif marks and not fits(text, [*lines, marks]):
            is_inline = fits(text, [f"{lines[0]}, {marks}", *lines[1:]])
            if not is_inline and not fits(text, [lines[0], marks]):
                text.set_text(marks)
    if has_room and view.rows["predicted"].notna().any() and view.chart.display.clabel is None:
        assert mesh.colorbar is not None
        mesh.colorbar.set_label(f"{mesh.colorbar.ax.get_ylabel()}\n(closed form in brackets)")
    if not has_room and view.band != "none":
        raise InputError(
            f"--band {view.band}: the cells have no room for it; use --width page, or a table"
        )


def _rotate_crowded_ticks(ax: Axes) -> None:
    """Rotate the tick labels under narrow cells, which would otherwise overlap."""
    boxes = [label.get_window_extent() for label in ax.get_xticklabels()]
    if any(left.x1 + 2 > right.x0 for left, right in pairwise(boxes)):
        ax.tick_params(axis="x", labelrotation=90)


def _lines(view: View, row: pd.Series) -> list[str]:
    mean, error, lines = row["mean"], row["error"], []
    if np.isfinite(error):
        beside = [row["low"], row["high"]] if view.unit.decibels else [error]
        (first, *rest), power = digits.written(mean, error, beside, view.decimals)
        second = f"[{', '.join(rest)}]" if view.unit.decibels else f"±{rest[0]}"
        lines = [labels.scaled(text, power) for text in (first, second)]
    elif np.isfinite(mean):
        # The error of a few seeds may be small by luck, and cells with different numbers of digits
        # are hard to compare. So the median error also limits the digits.
        errors = scales.finite(view.rows["sem"])
        usual = np.sort(errors)[len(errors) // 2] if len(errors) and not view.is_log else np.nan
        lines = [labels.amount(mean, np.maximum(row["sem"], np.nan_to_num(usual)), view.decimals)]
    if np.isfinite(row["predicted"]):
        lines.append(f"({labels.amount(row['predicted'], decimals=view.decimals)})")
    return [style.signed(line) for line in lines]
