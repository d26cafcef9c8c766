"""Converts a user's options to a chart's `Display`, and refuses any option that does not apply."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from otaflsim.core.errors import InputError, warn
from otaflsim.figures import labels, names
from otaflsim.figures.cells import ordered
from otaflsim.figures.chart import Chart
from otaflsim.figures.display import Display, Limits

BANDS = ("ci", "se", "sd", "none")
UNITS = ("plain", "percent", "db", "si")
_CHOICES = {"band": BANDS, "unit": UNITS, "xunit": UNITS}

_NO_COLOURS = dict.fromkeys(
    ["clabel", "clim"], "only a heat map has a colour bar; use --{axis}{end}"
)
_OF_IMAGES = ("row", "column", "xlabel", "ylabel", "clabel", "xlim", "ylim", "clim")
# Maps each kind of chart to the options that it refuses, each with the reason and the remedy.
_REFUSED = {
    "progress": _NO_COLOURS,
    "curves": _NO_COLOURS,
    "heatmap": dict.fromkeys(
        ["xlim", "ylim"],
        "the axes of a heat map are cells, which have no limits; choose the cells with "
        "--where, or limit the colours with --clim",
    ),
    "bars": _NO_COLOURS
    | dict.fromkeys(
        ["row", "column"], "a bar chart has only one panel; group its bars with --x KEY"
    )
    | {
        "ylim": "the bars are horizontal; use --xlim",
        "xunit": "this option converts the --x of curves and heat maps; for bars, use --unit",
    },
    "table": dict.fromkeys(_OF_IMAGES, "a table has no panels or axes; leave it out"),
}


def listed(given: object) -> list[str]:
    """Return an option that may be repeated as a list of strings."""
    if isinstance(given, str) or not isinstance(given, Iterable):
        return [] if given is None else [str(given)]
    return [str(one) for one in given]


def refuse_unfit(options: Mapping[str, Any], kind: str, axis: str = "") -> None:
    """Raise if an option was given that a ``kind`` of chart, or a ``"table"``, has no use for."""
    for name, reason in _REFUSED[kind].items():
        if options.get(name) is not None:
            raise InputError(f"--{name}: {reason.format(axis=axis, end=name[1:])}")


def with_display(chart: Chart, options: Mapping[str, Any], beside: Sequence[Chart] = ()) -> Chart:
    """Return the chart with the user's ``options`` applied on top of its `Display`.

    An option may also name a series of the figure's other charts, which are ``beside``.
    """
    for name in options.keys() - {field.name for field in fields(Display)}:
        raise TypeError(f"{name} is not an option of plot")
    refuse_unfit(options, chart.kind, chart.value_axis)
    given = {name: value for name, value in options.items() if value is not None}
    changes = _dropped_by_new_unit(chart, given)
    for name, value in given.items():
        if name.endswith("lim"):
            changes[name] = _limits(value, name)
        elif name in ("row", "column"):
            changes[name] = _panel_key(chart, str(value), name)
        elif name not in ("rename", "order"):
            changes[name] = str(value)
    values = _values([chart, *beside])
    display = _renamed(values, replace(chart.display, **changes), given.get("rename", ()))
    if order := listed(given.get("order")):
        found = (names.find_value(one, values, "--order", display.renamed) for one in order)
        display = replace(display, order=tuple(dict.fromkeys(found)))
    _check(chart, display)
    return replace(chart, display=display)


def _check(chart: Chart, display: Display) -> None:
    """Check the display settings, which may also come from an edited CSV."""
    for name, choices in _CHOICES.items():
        if getattr(display, name) not in (None, *choices):
            raise InputError(f"--{name} {getattr(display, name)}: choose from {', '.join(choices)}")
    for name in ("row", "column"):
        _panel_key(chart, getattr(display, name) or "", name)
    if display.row and display.row == display.column:
        raise InputError(f"{display.row} is used twice; give it to one of --row and --column")


def _dropped_by_new_unit(chart: Chart, given: Mapping[str, Any]) -> dict[str, Any]:
    """Drop stored labels and limits when the unit changes, because they would then be wrong."""
    dropped: dict[str, Any] = {}
    for unit, axis in (("unit", chart.value_axis), ("xunit", "x")):
        if unit in given and given[unit] != (getattr(chart.display, unit) or "plain"):
            for name in (f"{axis}label", f"{axis}lim"):
                if getattr(chart.display, name) and name not in given:
                    warn(
                        f"--{unit} {given[unit]} drops the stored --{name}, which was written for "
                        "the old unit; give it again"
                    )
                    dropped[name] = None
    return dropped


def _limits(given: Any, option: str) -> Limits | None:
    try:
        ends = given.split(":") if isinstance(given, str) else given
        low, high = (None if end is None or end == "" else float(end) for end in ends)
        is_valid = all(end is None or abs(end) < 1e200 for end in (low, high))
        is_valid &= (-math.inf if low is None else low) < (math.inf if high is None else high)
    except (TypeError, ValueError):
        is_valid = False
    if not is_valid:
        raise InputError(
            f"--{option} {given}: write two finite numbers as LOW:HIGH, the lower first, "
            "as in 0.5:1; either may be left out"
        )
    return None if low is None and high is None else (low, high)


def _panel_key(chart: Chart, name: str, option: str) -> str | None:
    key = names.find_key(name, chart.by) if name else None
    if name and key is None:
        remedy = f"choose from {', '.join(chart.by)}" if chart.by else "leave it out"
        raise InputError(f"--{option} {name}: not a key that splits this figure; {remedy}")
    return key


def _values(charts: Sequence[Chart]) -> dict[str, list[str]]:
    """Return the values that a figure shows by name, and not by their position on an axis."""
    values: dict[str, dict[str, None]] = {}
    for chart in charts:
        keys = chart.places if chart.kind in ("bars", "heatmap") else chart.by
        named = [(key, value) for key in keys for value in ordered(chart.rows[key])]
        for key, value in (*named, *chart.versus):
            values.setdefault(key, {})[value] = None
    return {key: list(found) for key, found in values.items()}


def _renamed(
    values: Mapping[str, list[str]], display: Display, given: Mapping[Any, Any] | Sequence[str]
) -> Display:
    renamed = display.renamed
    if isinstance(given, Mapping):
        pairs = [(str(old), str(new)) for old, new in given.items()]
    else:
        pairs = [_split(text, values, display) for text in listed(given)]
    for old, new in pairs:
        if not new.strip():
            raise InputError(f"--rename {old}: has no new name; write OLD=NEW, as in fomaml=Ours")
        renamed[names.find_value(old, values, "--rename", display.renamed)] = new.strip()
    for (key, value), new in renamed.items():
        for other in set(values.get(key, [])) - {value}:
            if new == renamed.get((key, other), labels.proper_name(key, other)):
                raise InputError(f"--rename: {value} and {other} would both be {new}; change one")
    return replace(display, rename=tuple((*name, new) for name, new in renamed.items()))


def _split(text: str, values: Mapping[str, list[str]], display: Display) -> tuple[str, str]:
    """Split ``OLD=NEW``, where either may hold an equals sign. OLD is the longest known name."""
    cuts = [(text[:at], text[at + 1 :]) for at, char in enumerate(text) if char == "="]
    known = [cut for cut in cuts if names.matches(cut[0], values, display.renamed)]
    return (known or cuts or [(text, "")])[-1]
