"""Draws embeddings that were projected on a plane, with one panel for each model."""

from pathlib import Path

import numpy as np
import pandas as pd

from otaflsim.figures import style


def draw_embeddings(table: pd.DataFrame, path: Path) -> None:
    """Draw the columns ``first`` and ``second`` by ``class``, with a panel for each ``label``.

    ``separation`` goes into the panel's title. ``table`` is written beside the figure as a CSV.
    """
    panels = table.groupby("label", sort=False)
    grid = {"columns": len(panels), "sharex": True, "sharey": True}
    with style.canvas("page", height=3.0, **grid) as (figure, axes):
        for ax, (label, panel) in zip(np.atleast_1d(axes), panels, strict=True):
            entries = []
            for index, (name, points) in enumerate(panel.groupby("class")):
                look = style.line(index) | {"linestyle": "", "markerfacecolor": "none"}
                (dots,) = ax.plot(points["first"], points["second"], markersize=3, **look)
                entries.append((dots, style.plain(f"Class {name}")))
            ax.set_title(f"{style.plain(label)}: separation {panel['separation'].iloc[0]:.2f}")
            ax.set(xlabel="First axis (within-class spreads)", aspect="equal")
        figure.axes[0].set_ylabel("Second axis (within-class spreads)")
        style.legend(figure, entries, loc="outside right center")
        style.save(figure, path, table)
