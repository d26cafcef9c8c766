"""Draws the band of a round's page that shows what each client did, and when."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.collections import PolyCollection
from matplotlib.patches import Patch

from otaflsim.figures import style, units

_BLUE, _RED, _GREEN, _BLACK, _ORANGE, _PINK, _SKY = style.COLOURS
# Each has a colour, and an outline in points that keeps the briefest span visible.
_ACTIVITIES = {
    "downlink": (_GREEN, 2.0),
    "computing": (_SKY, 0.4),
    "waiting": ("#D9D9D9", 0.4),
    "uplink": (_BLACK, 2.0),
    "late": (_RED, 0.4),
}
_MOST_IDS = 20
_MARGIN = 0.1  # of the round, on a side where some work goes on


def timeline_height(timeline: pd.DataFrame) -> float:
    """Return the height of the timeline's band, in inches."""
    return 1.15 + 0.09 * min(timeline["client"].nunique(), _MOST_IDS)


def draw_timeline(timeline: pd.DataFrame, strip: Any) -> None:
    """Draw a row for each client: the senders and then the others, in the order that they finish.

    ``timeline`` has a ``client``, an ``activity``, a ``start`` and an ``end`` in each row, and its
    ``attrs`` have the round's ``start`` and ``end``. All times are seconds on the run's clock.
    """
    began, ended = timeline.attrs["start"], timeline.attrs["end"]
    unit, ax = units.with_prefix(ended - began, "s"), strip.subplots()
    rows, entries = _rows(timeline), []
    half = (0.36 if len(rows) <= 3 * _MOST_IDS else 0.5) * np.array([-1, -1, 1, 1])
    for activity, (colour, outline) in _ACTIVITIES.items():
        spans = timeline[(timeline["activity"] == activity) & (timeline["end"] > timeline["start"])]
        if spans.empty:
            continue
        x = unit(spans[["start", "end", "end", "start"]].to_numpy(float) - began)
        own = rows.loc[spans["client"]]
        y = own[["middle"]].to_numpy() + own[["height"]].to_numpy() * half
        look: style.Look = {"color": colour, "linewidth": outline, "joinstyle": "miter"}
        ax.add_collection(PolyCollection(list(np.dstack([x, y])), zorder=2 + outline, **look))
        lasted = _durations(spans["end"] - spans["start"])
        entries.append((Patch(color=colour), f"{activity} {lasted}"))
    length = unit(ended - began) or 1.0
    before = _MARGIN if timeline["start"].min() < began else 0.01
    after = _MARGIN if timeline["end"].max() > ended else 0.01
    for bound in (0, unit(ended - began)):
        ax.axvline(bound, color=style.GREY, linestyle=":", linewidth=0.7, zorder=3)
    depth = rows["height"].sum()
    ax.set(xlim=(-before * length, (1 + after) * length), ylim=(1.02 * depth, -0.02 * depth))
    ax.set_xlabel(f"Time ({unit.symbol}) since the round began, {began:,.6g} s into the run")
    if len(rows) <= _MOST_IDS:
        ax.set_yticks(rows["middle"], [str(client) for client in rows.index], size=6)
    else:
        groups = rows.groupby("is_other")["middle"]
        names = [f"{len(own):,}\n{'not sending' if other else 'sending'}" for other, own in groups]
        ax.set_yticks(groups.mean(), names, size=7)
    ax.set_ylabel("Clients", size=8)
    ax.tick_params(axis="y", length=0)
    ax.grid(False)
    options = {"ncols": max(len(entries), 1), "handlelength": 1.0, "frameon": False}
    style.legend(strip, entries, loc="outside upper center", columnspacing=1.0, **options)


def _rows(timeline: pd.DataFrame) -> pd.DataFrame:
    """Return the ``middle`` and the ``height`` of each client's row.

    With many clients, the senders get at least a third of the total height.
    """
    activity, client = timeline["activity"], timeline["client"]
    finished = timeline["end"].where(activity.isin(["computing", "late"])).groupby(client).min()
    is_other = (activity != "uplink").groupby(client).all()
    rows = pd.DataFrame({"is_other": is_other, "finished": finished})
    rows = rows.sort_values(["is_other", "finished"])
    stretch = is_other.sum() / max(2 * (~is_other).sum(), 1) if len(rows) > _MOST_IDS else 1
    height = np.where(rows["is_other"], 1, max(stretch, 1))
    return rows.assign(height=height, middle=height.cumsum() - height / 2)


def _durations(seconds: pd.Series) -> str:
    """Format the range of durations, as in ``0.5–2.1 s``, as outlines exaggerate a brief span."""
    unit = units.with_prefix(seconds.max(), "s")
    ends = (float(f"{unit(end):.2g}") for end in (seconds.min(), seconds.max()))
    return f"{'–'.join(dict.fromkeys(f'{end:g}' for end in ends))} {unit.symbol}"
