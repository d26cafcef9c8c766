"""Draws the figures of a validation report, each from one table."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from otaflsim.figures import style
from otaflsim.figures.cells import write_cells
from otaflsim.figures.style import Look

_SUFFIXES = (".pdf", ".png")
_FLOOR_DB = -320
_BLUE, _RED, _GREEN = style.COLOURS[:3]
_THEORY: Look = {"color": "black", "linestyle": style.DASHES[1], "linewidth": 0.9}
_RING: Look = {"linestyle": "", "marker": "o", "markerfacecolor": "white", "color": _BLUE}


def draw_all(tables: Mapping[str, pd.DataFrame], out: Path) -> list[Path]:
    """Write each table's figure and CSV, and return the paths of the PNG files.

    Any other figure left by an earlier report is deleted.
    """
    for name, draw in _FIGURES.items():
        if name not in tables:
            for suffix in (*_SUFFIXES, ".csv"):
                (out / f"{name}{suffix}").unlink(missing_ok=True)
            continue
        stacked: Look = {"rows": 2, "height": 3.4, "sharex": True} if name == "waveforms" else {}
        with style.canvas(**stacked) as (figure, axes):
            draw(axes, tables[name])
            for suffix in _SUFFIXES:
                style.save(figure, out / f"{name}{suffix}")
        write_cells(tables[name], out / f"{name}.csv")
    return [out / f"{name}.png" for name in _FIGURES if name in tables]


def _legend_above(ax: Axes, columns: int) -> None:
    place: Look = {"loc": "lower center", "bbox_to_anchor": (0.5, 1.0), "borderaxespad": 0.1}
    ax.legend(ncols=columns, frameon=False, handlelength=2.0, markerscale=2, **place)


def _gram(ax: Axes, table: pd.DataFrame) -> None:
    magnitude = table.pivot(index="row", columns="column", values="magnitude").to_numpy()
    decibels = 20 * np.log10(np.maximum(magnitude, 10 ** (_FLOOR_DB / 20)))
    image = ax.imshow(decibels, vmin=_FLOOR_DB, vmax=0, interpolation="none")
    ax.figure.colorbar(image, ax=ax, label=r"$|\langle u_i, u_j\rangle|$ (dB)")
    ax.set(xlabel="Waveform $j$", ylabel="Waveform $i$")
    ax.locator_params(integer=True)
    ax.grid(False)


def _waveforms(axes: Any, table: pd.DataFrame) -> None:
    before, after = axes
    time, clients = table["time_us"], table.filter(like="client_")
    for index, name in enumerate(clients):
        look = style.line(index) | {"marker": "", "linewidth": 0.8}
        before.plot(time, table[name], label=name.replace("client_", "Client "), **look)
    after.plot(time, table["received"], color="#AAAAAA", linewidth=0.7, label="With noise")
    after.plot(time, table["superposed"], color="black", label="Sum of all clients")
    before.set(ylabel="Sent, in phase")
    after.set(xlabel="Time (µs)", ylabel="Received, in phase")
    after.margins(x=0)
    before.margins(x=0)
    before.figure.align_ylabels()
    if not clients.empty:
        _legend_above(before, 3)
    _legend_above(after, 2)


def _spectrum(ax: Axes, table: pd.DataFrame) -> None:
    labels = {"transmitted_db": "One client", "received_db": "Received", "noise_db": "Noise"}
    for index, (column, label) in enumerate(labels.items()):
        if table[column].notna().any():
            look: Look = style.line(index) | {"marker": ""}
            ax.plot(table["frequency_mhz"], table[column], label=label, **look)
    ax.set(xlabel="Frequency from the carrier (MHz)", ylabel="Relative power density (dB)")
    ax.margins(x=0)
    if ax.lines:
        _legend_above(ax, 3)


def _emission(ax: Axes, table: pd.DataFrame) -> None:
    ax.plot(table["frequency_mhz"], table["measured_db"], color=_BLUE, label="Radiated")
    if table["predicted_db"].notna().any():
        ax.plot(table["frequency_mhz"], table["predicted_db"], label="Theory", **_THEORY)
    for side, label in ((-1, "Channel"), (1, None)):
        edge = side * table["edge_mhz"].iloc[0]
        ax.axvline(edge, color=_GREEN, linestyle=style.DASHES[3], label=label)
    ax.set(xlabel="Frequency from the carrier (MHz)", ylabel="Relative power density (dB)")
    ax.margins(x=0)
    _legend_above(ax, 3)


def _amplifier(ax: Axes, table: pd.DataFrame) -> None:
    ax.plot(table["input"], table["measured"], label="Samples", **_RING)
    ax.plot(table["input"], table["predicted"], label="Rapp's curve", **_THEORY)
    ax.set(
        xlabel="Input envelope / rms at the budget", ylabel="Output envelope / rms at the budget"
    )
    ax.legend(loc="lower right")


def _budget(ax: Axes, table: pd.DataFrame) -> None:
    place = table.columns[0]
    cross: Look = {"linestyle": "", "marker": "+", "color": "black"}
    ax.plot(table[place], table["measured"], label="Simulated", **_RING)
    ax.plot(table[place], table["predicted"], label="Link budget", **cross)
    ax.set(xlabel="Client" if place == "client" else "Distance (m)", ylabel="Long-term SNR (dB)")
    ax.legend(loc="best")


def _papr(ax: Axes, table: pd.DataFrame) -> None:
    looks = {
        "transmitted": ("As transmitted", {"color": _BLUE, "drawstyle": "steps-pre"}),
        "gaussian": ("Gaussian, Nyquist rate", {"color": _RED, "drawstyle": "steps-pre"}),
        "closed_form": ("$1-(1-e^{-r})^M$", _THEORY),
    }
    for series, rows in table.groupby("series", sort=False):
        label, look = looks[series]
        ax.plot(rows["papr_db"], rows["ccdf"], label=label, **look)
    ax.set(
        xlabel=r"Threshold, $10\log_{10} r$ (dB)", ylabel="Pr(PAPR of a block $> r$)", yscale="log"
    )
    ax.set_ylim(1e-3, 1.3)
    if ax.lines:
        ax.legend(loc="best", handlelength=1.8)


def _scatter(ax: Axes, x: pd.Series, y: pd.Series) -> None:
    ax.plot(x, y, ".", color=_BLUE, markersize=2.2, markeredgewidth=0, alpha=0.6, label="Entries")
    ax.axline((x.mean(), x.mean()), slope=1, label="Equality", **_THEORY)
    ax.locator_params(nbins=6)
    _legend_above(ax, 2)


def _matched_filter(ax: Axes, table: pd.DataFrame) -> None:
    _scatter(ax, table["predicted"], table["measured"])
    ax.set(xlabel="Faded sum of the symbols", ylabel="Matched-filter output")


def _estimate(ax: Axes, table: pd.DataFrame) -> None:
    _scatter(ax, table["exact_mean"], table["estimate"])
    ax.set(xlabel="Exact mean of the updates", ylabel="Estimate at the server")


def _fading(ax: Axes, table: pd.DataFrame) -> None:
    bars: Look = {"color": "#B8D6EA", "edgecolor": _BLUE, "linewidth": 0.4}
    ax.bar(table["gain"], table["measured"], table["width"], label="Drawn", **bars)
    if table["predicted"].notna().any():
        ax.plot(table["gain"], table["predicted"], label="Closed form", **_THEORY)
        ax.legend(loc="best")
    ax.set(xlabel="Channel gain $|H|$", ylabel="Probability density")
    ax.margins(x=0)


def _noise_qq(ax: Axes, table: pd.DataFrame) -> None:
    ax.plot(table["normal"], table["measured"], label="Noise samples", **_RING)
    ax.axline((0, 0), slope=1, label="Normal law", **_THEORY)
    ax.set(xlabel="Standard normal quantile", ylabel="Standardised noise quantile")
    ax.legend(loc="upper left")


def _noise_autocorrelation(ax: Axes, table: pd.DataFrame) -> None:
    ax.plot(table["lag"], table["magnitude"], label="Noise samples", **_RING)
    ax.plot(table["lag"], table["tolerance"], label="Limit for white noise", **_THEORY)
    ax.set(xlabel="Lag (samples)", ylabel="Normalised autocorrelation magnitude", yscale="log")
    ax.legend(loc="upper right")


def _mse(ax: Axes, table: pd.DataFrame) -> None:
    key, statistic = table.columns[:2]
    if key == "sigma_g":
        table = table[table[key] > 0]
        ax.set(xlabel=r"Noise standard deviation $\sigma_g$", xscale="log")
    else:
        ax.set(xlabel="SNR (dB)")
    if table["predicted"].notna().any():
        ax.plot(table[key], table["predicted"], label="Closed form", **_THEORY)
    table = table.dropna(subset=statistic)
    errors = table.get("standard_error")
    label = "Simulated, median" if errors is None else "Simulated, ± standard error"
    look: Look = _RING | {"linestyle": "" if ax.lines else "-"}
    ax.errorbar(
        table[key], table[statistic], errors, label=label, elinewidth=0.7, capsize=2, **look
    )
    for value in table.loc[table["configured"], key]:
        ax.axvline(value, color=_GREEN, linestyle=style.DASHES[3], label="As configured")
    ax.set(ylabel="MSE per entry")
    if (table[statistic] > 0).all():
        ax.set(yscale="log")
        low, high = ax.get_ylim()
        if high < 10 * low:  # a flat curve would otherwise magnify its own sampling error
            ax.set_ylim(np.sqrt(low * high / 10), np.sqrt(low * high * 10))
    ax.legend(loc="best")


_FIGURES: dict[str, Callable[[Any, pd.DataFrame], None]] = {
    "gram": _gram,
    "waveforms": _waveforms,
    "spectrum": _spectrum,
    "emission": _emission,
    "amplifier": _amplifier,
    "budget": _budget,
    "papr": _papr,
    "matched_filter": _matched_filter,
    "estimate": _estimate,
    "fading": _fading,
    "noise_qq": _noise_qq,
    "noise_autocorrelation": _noise_autocorrelation,
    "mse": _mse,
}
