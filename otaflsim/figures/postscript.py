"""Renders a figure as EPS, a format without transparency."""

import copy
import io
import re
from contextlib import ExitStack

import numpy as np
from matplotlib.collections import Collection
from matplotlib.figure import Figure
from matplotlib.patches import Patch

BAND = "_band"
"""The label of a translucent band. The underscore keeps it out of legends."""


def render(figure: Figure) -> bytes:
    """Return the bytes of the EPS file, without a date. The figure is left as it was."""
    output = io.BytesIO()
    with ExitStack() as undo:
        for ax in figure.axes:
            for band in ax.get_children():
                if isinstance(band, Collection | Patch) and band.get_label() == BAND:
                    _flatten(band, undo)
        figure.savefig(output, format="eps")
    return re.sub(rb"%%CreationDate: .*\n", b"", output.getvalue(), count=1)


def _flatten(band: Collection | Patch, undo: ExitStack) -> None:
    """Replace a translucent band by an opaque tint below the grid, and an outline.

    The outline shows the band where other bands cover it.
    """
    assert band.axes is not None
    colour = np.ravel(band.get_facecolor())[:3]
    tint, edge = (tuple(1 - share * (1 - colour)) for share in (band.get_alpha() or 1, 0.45))
    for face, line, zorder in ((tint, "none", 0.1), ("none", edge, 1)):
        twin = copy.copy(band)
        twin.set(alpha=None, facecolor=face, edgecolor=line, linewidth=0.3, zorder=zorder)
        undo.callback(band.axes.add_artist(twin).remove)
    undo.callback(band.set_visible, band.get_visible())
    band.set_visible(False)
