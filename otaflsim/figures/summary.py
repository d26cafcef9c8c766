"""Draws the learning curve that each run folder holds."""

from pathlib import Path

import numpy as np
import pandas as pd

from otaflsim.figures import scales, style
from otaflsim.figures.labels import SCORES
from otaflsim.figures.runaways import harmful

# Maps the ending of a score's column name to its label.
_CURVES = {
    "": "Personalised",
    "_unadapted": "Before adaptation",
    "_validation": "Validation",
    "_majority": "Majority class",
    "_new": "New clients",
    "_worst_decile": "Worst decile",
}
_MARGINS = {"left": 0.2, "right": 0.96, "bottom": 0.16, "top": 0.94}


def run_summary(metrics: pd.DataFrame, path: Path) -> None:
    """Draw one run's main score against the round, and write the image to ``path``.

    ``metrics`` holds the rows of ``metrics.csv``. Absent columns are left out, and an infinite
    value leaves a gap. No CSV is written, because ``metrics.csv`` already holds the numbers.
    """
    score = next((name for name in SCORES if name in metrics), "accuracy")
    curves = {score + ending: label for ending, label in _CURVES.items()}
    table = metrics.reindex(columns=["round", *curves, "runaway"]).astype(float)
    table = table.mask(table.abs() > 1e200, np.inf)  # an axis's margin would overflow
    with style.canvas() as (figure, ax):
        # Every run draws this figure, and an automatic layout would render it twice.
        figure.set_layout_engine(None)
        figure.subplots_adjust(**_MARGINS)
        ax.ticklabel_format(useMathText=False)  # parsing it takes a third of the time
        entries = []
        for index, (column, label) in enumerate(curves.items()):
            rows = table[["round", column]].dropna()
            if not np.isfinite(rows[column]).any():
                continue
            look = style.line(index, len(rows))
            if column == "accuracy_majority":
                look |= {"color": style.GREY, "marker": "" if len(rows) > 1 else "_"}
            entries.append((ax.plot(rows["round"], rows[column], **look)[0], label))
        runaway = table.loc[harmful(table), "round"]
        if not runaway.empty:
            onset = ax.axvline(runaway.min(), color=style.GREY, linewidth=0.7)
            entries.append((onset, "Runaway cost accuracy"))
        word, values = SCORES[score], table[list(curves)]
        ax.set(xlabel="Communication round", ylabel=word[0].upper() + word[1:])
        if score == "accuracy":
            ax.set_ylim(-0.02, 1.02)
        elif scales.is_wide(values):
            scales.set_log(ax, "y", values)
        ax.xaxis.set_major_locator(scales.whole_numbers())
        if entries:
            style.legend(ax, entries, loc="best")
        style.save(figure, Path(path))
