"""Detects names that are probably one name, typed in two ways."""

import re
import unicodedata
from collections.abc import Iterable

from otaflsim.core.errors import InputError

MINUS_SIGNS = "\u2010\u2011\u2012\u2013\u2014\u2212\ufe63\uff0d"
"""What typesetting and word processors put in the place of a minus."""
ASCII_MINUS = str.maketrans(dict.fromkeys(MINUS_SIGNS, "-"))


def plain(name: str) -> str:
    """Return a name in lower case, without spaces and punctuation."""
    return "".join(filter(str.isalnum, name.casefold()))


def check_spelling(names: Iterable[str], noun: str) -> None:
    """Refuse two names that look alike.

    They may differ in case, spacing, Unicode form, redundant zeros or terminal colour codes.
    """
    spellings: dict[str, str] = {}
    for name in names:
        shown = re.sub(r"\x1b\[[\d;]*m|\x00", "", name)  # a terminal's colours, and padding
        words = unicodedata.normalize("NFKC", shown).casefold().split()
        other = spellings.setdefault(re.sub(r"^0*(\d+)(\.0+)?$", r"\1", " ".join(words)), name)
        # Single letters, as in EMNIST, are names of their own in each case.
        if other != name and not (len(name) == 1 and name.isalpha()):
            raise InputError(f"{noun}s {other!r} and {name!r} look alike; spell them the same")
