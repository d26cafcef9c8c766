"""Detects labels and ids that are probably typing errors, or measurements and not classes."""

import difflib
import re
import unicodedata

import numpy as np

from otaflsim.core.errors import InputError
from otaflsim.core.spelling import ASCII_MINUS
from otaflsim.data.labels import FOR_VALUES, name_value
from otaflsim.data.source import Source

# More fractional labels than this are seldom classes.
_MOST_FRACTIONS = 10
_RARITY = 10
_LIKENESS = 0.75
# Signs and decimal marks tell names apart, as in A+ and A-, or 1.5 and 15.
_STRAY_PUNCTUATION = re.compile(r"""^["'`‘“]+|[.,;:!?"'`’”\s]+$|(?<=[^\W\d])[-_ ]+(?=[^\W\d])""")
_OR_ALLOW = "set data.allow_odd_labels = true"


def refuse_odd_labels(source: Source) -> None:
    """Refuse classes, clients or groups that a typing error may have created."""
    classes = source.class_names if source.values is None else []
    named = {"labels": classes, "client ids": source.client_names, "groups": source.group_names}
    for noun, names in named.items():
        spellings: dict[str, str] = {}
        for name in names:
            if (other := spellings.setdefault(_without_stray_punctuation(name), name)) != name:
                raise InputError(
                    f"data: the {noun} {other!r} and {name!r} differ only in punctuation; spell "
                    f"them the same or, if they are distinct, {_OR_ALLOW}"
                )
    if classes:
        _refuse_measurements(classes)
        _refuse_typos(classes, np.bincount(source.y))


def _without_stray_punctuation(name: str) -> str:
    visible = "".join(char for char in name if unicodedata.category(char) != "Cf")
    bare = _STRAY_PUNCTUATION.sub("", visible.translate(ASCII_MINUS))
    # Single letters, as in EMNIST, are names of their own in each case.
    return bare.casefold() if len(bare) > 1 else bare or name


def _refuse_measurements(names: list[str]) -> None:
    """Refuse labels that look like rounded measurements, which repeat and so pass for classes."""
    fractions = [v for v in map(name_value, names) if isinstance(v, float) and v % 1]
    if len(fractions) > _MOST_FRACTIONS:
        raise InputError(
            f"data: the labels, such as {fractions[0]:g}, look like rounded measurements, and "
            f"make {len(names):,} classes; {FOR_VALUES} or, if they are classes, {_OR_ALLOW}"
        )


def _refuse_typos(names: list[str], sizes: np.ndarray) -> None:
    """Refuse a class of one sample whose name is almost that of a common class."""
    common = [name for name, size in zip(names, sizes, strict=True) if size >= _RARITY]
    by_digits: dict[str, list[str]] = {}
    for name in common:
        by_digits.setdefault(re.sub(r"\D", "", name), []).append(name)
    for name in (names[label] for label in np.flatnonzero(sizes == 1)):
        alike = by_digits.get(re.sub(r"\D", "", name), [])
        close = difflib.get_close_matches(name, alike, n=1, cutoff=_LIKENESS)
        close += [other for other in common if len(other) > 2 and _is_word_of(other, name)]
        if close and isinstance(name_value(name), str):
            raise InputError(
                f"data: only one sample has the label {name!r}, which looks like {close[0]!r}; "
                f"spell them the same or, if they are distinct, {_OR_ALLOW}"
            )


def _is_word_of(word: str, text: str) -> bool:
    """Return whether ``text`` is ``word`` with a remark or markup around it."""
    return word in text and bool(re.search(rf"(?<!\w){re.escape(word)}(?!\w)", text))
