"""Writes a figure's caption and a table's notes, which explain the means, bands and marks."""

from collections.abc import Sequence

import pandas as pd

from otaflsim.figures import labels, panels, tuning
from otaflsim.figures.chart import FLAGS, Chart
from otaflsim.figures.view import View

_BANDS = {
    "ci": "95% confidence intervals",
    "se": "one standard error each way",
    "sd": "one standard deviation each way",
}


def caption(views: Sequence[View], *, is_offset: bool) -> str:
    """Return the caption of an image. ``is_offset`` says whether series were moved sideways."""
    methods = {(view.chart.x, *_band_notes(view), *method_notes(view)) for view in views}
    if len(methods) > 1:  # one panel's notes would be false of another
        each = [caption([view], is_offset=is_offset and view is views[-1]) for view in views]
        return " ".join(text.strip() for text in each) + "\n"
    rows = pd.concat([view.means for view in views])
    headings = dict.fromkeys(view.heading for view in views)
    notes = [_subject(views[0]) if len(views) == 1 else "; ".join(headings) + "."]
    notes.append(f"Mean of {seed_count(rows)}." if rows["seeds"].max() > 1 else "One seed.")
    for view in views:
        notes += [*_band_notes(view), *method_notes(view), *_control_notes(view)]
    if is_offset:
        notes.append("Series are offset sideways, so that their error bars can be told apart.")
    if any(view.chart.kind == "heatmap" and view.rows["predicted"].notna().any() for view in views):
        notes.append("Numbers in brackets are closed forms.")
    is_lettered = not all(view.chart.is_progress for view in views)
    if any(view.rows["seeds"].nunique() > 1 for view in views if not view.chart.is_progress):
        notes.append("n is the number of seeds, where there are fewer.")
    notes += flag_notes(rows, views[0].chart, lettered=is_lettered)
    return " ".join(dict.fromkeys(notes)) + "\n"


def _subject(view: View) -> str:
    axes = [labels.lower_first(view.title(key)) for key in (view.chart.x, view.chart.y) if key]
    word = "by" if view.chart.kind == "bars" else "against"
    return f"{view.heading} {word} {' and '.join(axes)}." if axes else f"{view.heading}."


def _band_notes(view: View) -> list[str]:
    banded = view.means[view.means["error"].notna()]
    shape = {"progress": "Bands", "heatmap": "Second lines"}.get(view.chart.kind, "Error bars")
    if banded.empty:
        return []
    return [f"{shape} show {_BANDS[view.band]}, over {spread_over(banded)}."]


def _control_notes(view: View) -> list[str]:
    keys = [key for key in (view.chart.display.row, view.chart.display.column) if key]
    by = [key for key in view.chart.by if key not in keys and view.chart.kind != "heatmap"]
    return [
        f"A series that does not set {labels.lower_first(view.title(key))} is repeated along it."
        for key in keys
        if panels.is_shared(view, key, by).any()
    ]


def spread_over(rows: pd.DataFrame) -> str:
    """Say whether these rows' errors were measured over seeds or over trials.

    A link-only point with a single seed has an error over its many trials.
    """
    is_lone = rows["averaged"] == 1
    if is_lone.any() and not is_lone.all():
        return "seeds, or over trials where there is one seed"
    return "trials" if is_lone.any() else "seeds"


def method_notes(view: View) -> list[str]:
    """Return sentences on how the numbers were derived from the runs."""
    notes = []
    if view.chart.at is not None:
        notes.append(interpolation_note(view, view.chart.at[0]))
    if view.chart.versus:
        marks = "; a pair has the marks of both its runs" * bool(letters(view.means))
        notes.append(f"Differences from {view.baseline} are paired by seed{marks}.")
    if view.unit.decibels:
        notes.append(f"Decibels are {view.unit.decibels} log10 of the mean.")
    if view.xunit.decibels:
        notes.append(f"The swept values in decibels are {view.xunit.decibels} log10 of those set.")
    return notes + tuning.notes(view.chart.tuned, view.name, view.escape)


def interpolation_note(view: View, cost: str) -> str:
    """Return a sentence on how a seed's metric was read at a given amount of ``cost``."""
    return f"Each seed is interpolated linearly in {view.cost_name(cost)} between two evaluations."


def seed_count(rows: pd.DataFrame) -> str:
    """Return the number of seeds in these rows as text: ``"3 seeds"`` or ``"2 to 5 seeds"``."""
    counts = rows.loc[rows["seeds"] > 0, "seeds"]
    least, most = int(counts.min()), int(counts.max())
    return f"{least} to {most} seeds" if least < most else f"{most} seed{'s' * (most > 1)}"


def letters(rows: pd.DataFrame, chart: Chart | None = None) -> list[str]:
    """List each letter that marks one of the rows, with its meaning in ``chart``."""
    meanings = chart.flag_words if chart else {}
    return [
        f"{letter}: {meanings.get(name, words)}"
        for name, (letter, words) in FLAGS.items()
        if rows[name].any()
    ]


def flag_notes(
    rows: pd.DataFrame, chart: Chart | None = None, *, lettered: bool = True
) -> list[str]:
    """Return sentences that explain the letters in use, and say which seeds are in the means."""
    used = letters(rows, chart)
    notes = [f"Seeds marked {'; '.join(used)}."] if used and lettered else []
    miss = "Where a seed missed the target, the mean cost is unknown."
    if chart and chart.target is None:
        miss = "Where a seed never reached the cost, there is no mean: nothing is extrapolated."
    misses = [miss] * bool(rows["unreached"].any())
    rows = rows[rows["unreached"] == 0]
    if (rows["averaged"] < rows["seeds"]).any():
        exception = ", except runaways" if rows["runaway"].any() else ""
        notes.append(f"Means leave out the marked seeds{exception}.")
    elif letters(rows):
        notes.append("Means include them." if lettered else "Means include the runaways.")
    return notes + misses
