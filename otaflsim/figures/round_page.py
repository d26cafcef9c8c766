"""Draws the page of one inspected round from its tables."""

import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from otaflsim.figures import style
from otaflsim.figures.style import Look
from otaflsim.figures.timeline import draw_timeline, timeline_height

_BLUE, _RED, _GREEN, _BLACK, _ORANGE, _PINK, _SKY = style.COLOURS
_PALE = "#B0B0B0"
# Parts that share a colour never occur on one link.
_PARTS = {
    "attack": _BLACK,
    "rule": _BLACK,
    "compression": _GREEN,
    "feedback": _GREEN,
    "clipping": "#F0E442",
    "misalignment": _BLUE,
    "distortion": _BLUE,
    "outage": _BLUE,
    "transmitter": _ORANGE,
    "interference": _PINK,
    "noise": _RED,
    "quantisation": _RED,
    "receiver": _SKY,
}
_CROSS: Look = {"facecolor": "white", "edgecolor": style.GREY, "hatch": "/////"}
_GUIDE: Look = {"color": _BLACK, "linestyle": style.DASHES[1], "linewidth": 0.8}
_STATUSES: dict[str, Look] = {
    "sent": {"color": _BLUE, "marker": "o"},
    "attacker": {"color": _BLACK, "marker": "^"},
    "silent": {"color": _RED, "marker": "x"},
    "outage": {"color": _RED, "marker": "x"},
    "not chosen": {"color": _PALE, "marker": "o", "markerfacecolor": "white"},
    "late": {"color": _RED, "marker": "o", "markerfacecolor": "white"},
    "computing": {"color": _BLUE, "marker": "o", "markerfacecolor": "white"},
    "other cell": {"color": _PALE, "marker": "s", "markerfacecolor": "white"},
}
_ON_AIR = ("sent", "silent", "outage")
_MOST_LAYERS, _LONGEST_NAME, _MOST_IDS = 12, 28, 60
_SPECTRUM_DB, _PARTS_DB = 45, 45  # the range in dB that each panel shows
_LETTERS_AT_ONE_POINT = 1160  # the letters of 1 pt size that fit in a line across the page


@dataclass(frozen=True)
class RoundPage:
    """The texts and tables of a page. The tables are those of an ``Inspection``."""

    heading: Sequence[str]
    """The title, a line on the link, and any lines on events such as a divergence."""
    verdict: str
    senders: str
    errors: pd.DataFrame
    layer_kinds: Mapping[str, str]
    """The class of each layer, by its name."""
    entries: pd.DataFrame | None
    """Some entries of the ``exact`` mean and of the ``estimate``."""
    spectrum: pd.DataFrame | str
    """The power spectral densities, or a sentence that says why there are none."""
    clients: pd.DataFrame
    notes: Sequence[str]
    timeline: pd.DataFrame | None = None
    """What each client did and when, if the run has a clock, as `draw_timeline` takes it."""


_Band = tuple[float, Callable[[Any], None]]
"""A strip across the page: its height in inches, and a function that draws it on a subfigure."""


def write_round_page(page: RoundPage, path: Path) -> None:
    """Draw the bands from top to bottom, and save them."""
    title, link, *events = page.heading
    lines: list[tuple[str, Look]] = [
        (title, {"size": 12, "weight": "bold"}),
        (link, {"size": 8, "color": style.GREY}),
        *((event, {"size": 9.5, "color": _RED}) for event in events),
        (style.signed(page.verdict), {"size": 10, "weight": "bold"}),
        (style.signed(page.senders), {"size": 9.5}),
    ]
    bands = [_text(lines)]
    if page.entries is not None:
        bands += [*_errors(page.errors, page.layer_kinds), _arrival(page.entries, page.spectrum)]
    if page.timeline is not None and len(page.timeline):
        bands.append((timeline_height(page.timeline), partial(draw_timeline, page.timeline)))
    bands += [*_clients(page.clients), _text([(note, {"size": 8}) for note in page.notes])]
    heights = [height for height, _ in bands]
    with style.canvas("page", height=sum(heights)) as (figure, unused):
        unused.remove()
        strips: Any = figure.subfigures(len(bands), 1, height_ratios=heights, hspace=0)
        for (_, draw), strip in zip(bands, strips, strict=True):
            draw(strip)
        style.save(figure, path)


def _text(paragraphs: Sequence[tuple[str, Look]]) -> _Band:
    placed, depth = [], 0.08
    for text, look in paragraphs:
        width = _LETTERS_AT_ONE_POINT / look["size"] / (1.08 if "weight" in look else 1)
        for line in textwrap.wrap(style.printable(text), int(width)):
            placed.append((depth, line, look))
            depth += 1.25 * look["size"] / 72
        depth += 0.025
    height = depth + 0.08

    def draw(strip: Any) -> None:
        for top, line, look in placed:
            strip.text(0.012, 1 - top / height, style.plain(line), va="top", **look)

    return height, draw


def _errors(errors: pd.DataFrame, kinds: Mapping[str, str]) -> list[_Band]:
    """Return the band that splits each layer's error by cause, if the error is finite and not 0."""
    total = errors.sum(skipna=False)
    parts = [name for name in errors if name in _PARTS]
    if not (parts and np.isfinite(total).all() and total["mse"]):
        return []
    rows = _layers(errors, kinds)
    shares = rows.div(rows["mse"].where(rows["mse"] > 0), axis=0).fillna(0)

    def draw(strip: Any) -> None:
        bars, sizes = strip.subplots(1, 2, sharey=True, width_ratios=[3, 2])
        places = np.arange(len(rows)) + 0.4 * (np.arange(len(rows)) > 0)
        entries, left = [], np.zeros(len(rows))
        for name in [*parts, *rows.columns.intersection(["cross"])]:
            look, widths = _CROSS if name == "cross" else {"color": _PARTS[name]}, shares[name]
            bars.barh(places, widths, 0.72, np.where(widths < 0, 0, left), **look)
            left += widths.to_numpy()
            entries.append((Patch(**look), style.signed(f"{name} {_percent(widths.iloc[0])}")))
        bars.axvline(0, **style.ZERO)
        bars.set_yticks(places, [style.plain(name) for name in rows.index])
        bars.get_yticklabels()[0].set_weight("bold")
        bars.xaxis.set_major_formatter(PercentFormatter(1))
        bars.set(xlabel="Share of the row's error", ylim=(places[-1] + 0.6, -0.6))
        _sizes(sizes, rows, parts, places)
        for ax in (bars, sizes):
            ax.grid(False, axis="y")
            ax.tick_params(axis="y", length=0)
        options = {"ncols": min(len(entries), 5), "handlelength": 1.2, "frameon": False}
        style.legend(strip, entries, loc="outside upper center", **options)

    return [(0.85 + 0.19 * len(rows) + 0.15 * (len(parts) > 4), draw)]


def _layers(errors: pd.DataFrame, kinds: Mapping[str, str]) -> pd.DataFrame:
    """Return a row for the whole upload, and one for each layer.

    If there are many layers, those with the least error share a row.
    """
    is_shown = errors["mse"].rank(ascending=False, method="first") < _MOST_LAYERS
    is_shown |= len(errors) == _MOST_LAYERS
    rows = [errors.sum().rename("All")]
    for name, row in errors[is_shown].iterrows() if len(errors) > 1 else ():
        text = style.printable(f"{name} ({kinds[str(name)]})" if name in kinds else name)
        rows.append(row.rename(text if len(text) <= _LONGEST_NAME else f"…{text[-_LONGEST_NAME:]}"))
    if not is_shown.all():
        rows.append(errors[~is_shown].sum().rename(f"{(~is_shown).sum()} others"))
    return pd.DataFrame(rows)


def _sizes(ax: Axes, rows: pd.DataFrame, parts: list[str], places: np.ndarray) -> None:
    """Draw each row's NMSE and its parts. Above 0 dB, the error is larger than the mean itself."""
    with np.errstate(all="ignore"):
        nmse = 10 * np.log10(rows[[*parts, "mse"]].div(rows["signal"], axis=0))
    nmse = nmse.where(np.isfinite(nmse))
    whole = nmse["mse"].dropna()
    nmse = nmse.where(nmse >= min([0, *whole]) - _PARTS_DB)
    drawn = nmse.stack().dropna()
    low, high = min([-25, *drawn]), max([5, *drawn])
    margin = 0.06 * (high - low)
    ax.axvspan(0, high + margin, color="#FBE9DD", linewidth=0, zorder=0)
    for name in parts:
        ax.plot(nmse[name], places, "o", color=_PARTS[name])
    ax.plot(nmse["mse"], places, "D", color=_BLACK, markerfacecolor="none", markersize=6)
    ax.set(xlabel="NMSE (dB) of the whole (◇) and of its parts", xlim=(low - margin, high + margin))
    shares = ax.secondary_yaxis("right")
    shares.set_yticks(places, [_percent(mse / rows["mse"].iloc[0]) for mse in rows["mse"]])
    shares.tick_params(length=0)
    shares.set_ylabel("Share of the MSE", size=8)


def _percent(share: float) -> str:
    return f"{share:.0%}" if abs(share) >= 0.0995 else f"{round(share, 3) + 0:.1%}"


def _arrival(entries: pd.DataFrame, spectrum: pd.DataFrame | str) -> _Band:
    def draw(strip: Any) -> None:
        left, right = strip.subplots(1, 2)
        _estimate(left, entries)
        _spectrum(right, spectrum)

    return 2.15, draw


def _estimate(ax: Axes, entries: pd.DataFrame) -> None:
    finite = entries[np.isfinite(entries).all(axis=1)]
    ax.set_title(f"The estimate, at {len(finite):,} entries", loc="left")
    if finite.empty:
        return _absent(ax, "The estimate is not finite.")
    ax.plot(finite["exact"], finite["estimate"], ".", color=_BLUE, markersize=2, markeredgewidth=0)
    ax.axline((0, 0), slope=1, label="Without error", **_GUIDE)
    ax.set(xlabel="Exact mean", ylabel="Estimate")
    ax.locator_params(nbins=5)
    ax.legend(loc="upper left", frameon=False, handlelength=1.8)


def _spectrum(ax: Axes, spectrum: pd.DataFrame | str) -> None:
    ax.set_title("The spectrum at an antenna", loc="left")
    if isinstance(spectrum, str):
        return _absent(ax, spectrum)
    spectrum = spectrum.where(np.isfinite(spectrum)).dropna(axis=1, how="all")
    if spectrum.empty:
        return _absent(ax, "There is no finite signal or noise.")
    looks = {"signal_db": ("Signal", _BLUE), "noise_db": ("Noise, with any interference", _RED)}
    for column in spectrum:
        label, colour = looks[str(column)]
        ax.plot(spectrum.index, spectrum[column], color=colour, label=label, linewidth=0.9)
    low, high = min(-_SPECTRUM_DB, spectrum.max().min() - 10), spectrum.max().max()
    ax.set(xlabel="Frequency from the carrier (MHz)", ylabel="Relative density (dB)")
    ax.set_ylim(low, high + 0.25 * (high - low))
    ax.margins(x=0)
    ax.legend(loc="upper center", ncols=2, frameon=False, handlelength=1.5)


def _absent(ax: Axes, reason: str) -> None:
    ax.text(0.5, 0.5, style.plain(reason), ha="center", color=style.GREY, transform=ax.transAxes)
    ax.set(xticks=[], yticks=[])


def _clients(clients: pd.DataFrame) -> list[_Band]:
    """Return the band with a panel for each per-client quantity, with clients ordered by gain."""
    by_gain = "gain_db" in clients
    table = clients.sort_values("gain_db", kind="stable") if by_gain else clients
    table = table.assign(
        place=np.arange(len(table)),
        kind=table["status"].mask(table["attacker"] & (table["status"] == "sent"), "attacker"),
    )
    count = table["status"].isin(_ON_AIR).sum()
    panels = {"gain_db": "Channel gain\nover mean (dB)"}
    if "power_db" in table:
        panels["power_db"] = "Transmit power\nover budget (dB)"
    elif count:
        panels["energy"] = "Energy (J)"
    if "true_weight" in table:
        table["weight"] = table["true_weight"] * count
    panels["weight"] = f"True weight\n(times {count})"
    panels = {column: label for column, label in panels.items() if column in table}

    def draw(strip: Any) -> None:
        axes = strip.subplots(len(panels), 1, sharex=True, squeeze=False)[:, 0]
        size = 3.8 if len(table) <= 2 * _MOST_IDS else 1.8
        common: Look = {"linestyle": "", "markersize": size}
        looks = {kind: look | common for kind, look in _STATUSES.items()}
        entries = [(Line2D([], [], **looks[k]), k) for k in looks if (table["kind"] == k).any()]
        for ax, (column, label) in zip(axes, panels.items(), strict=True):
            for kind, own in table.groupby("kind"):
                own = own[np.isfinite(own[column])]
                ax.plot(own["place"], own[column], **looks[str(kind)])
            ax.set_ylabel(label, size=8)
            ax.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
            ax.grid(False, axis="x")
            ax.tick_params(axis="x", length=0)
            ax.margins(y=0.1)
            if column == "weight":
                entries.append((_wanted(ax, table, count), "wanted weight"))
            else:
                ax.axhline(0, **style.ZERO)
        _name_clients(axes[-1], table, by_gain)
        strip.align_ylabels(axes)
        options = {"ncols": len(entries), "handlelength": 1.8, "frameon": False}
        style.legend(strip, entries, loc="outside upper center", **options)

    return [(0.7 + 0.9 * len(panels), draw)] if panels else []


def _wanted(ax: Axes, table: pd.DataFrame, count: int) -> Line2D:
    """Mark each chosen client's wanted weight, and join it to its true one."""
    chosen = table[table["status"].isin(_ON_AIR)]
    wanted = chosen["wanted_weight"] * count
    ax.vlines(chosen["place"], wanted, chosen["weight"], color=_PALE, linewidth=0.7, zorder=1.5)
    ax.hlines(wanted, chosen["place"] - 0.5, chosen["place"] + 0.5, color=_BLACK, linewidth=0.9)
    low, high = ax.get_ylim()
    ax.set_ylim(min(low, -0.08 * high), max(high, 1.15 * wanted.max()))
    return Line2D([], [], color=_BLACK, linewidth=0.9)


def _name_clients(ax: Axes, table: pd.DataFrame, by_gain: bool) -> None:
    named = table.iloc[:: math.ceil(len(table) / _MOST_IDS)]
    rotation = 90 if len(table) > 100 else 0
    ax.set_xticks(named["place"], [str(id) for id in named.index], size=6, rotation=rotation)
    order = ", from the weakest channel to the strongest" if by_gain else ""
    ax.set(xlabel=f"Client{order}", xlim=(-0.8, len(table) - 0.2))
