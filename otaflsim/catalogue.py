"""Lists everything that a user can choose by name, with a one-line description of each."""

import inspect
from typing import Any

from otaflsim.core.family import Family
from otaflsim.data import DATASETS
from otaflsim.examples import describe_examples
from otaflsim.experiments.tables import FAMILIES
from otaflsim.frontends import FRONT_ENDS
from otaflsim.links import SCHEMES
from otaflsim.papers import RECIPES


def catalogue() -> dict[str, dict[str, str]]:
    """Return the names and their descriptions, grouped by the key or command that takes them."""
    return {
        "data.name": dict(DATASETS),
        **{f"{table}.name": _describe(family) for table, family in FAMILIES.items()},
        "link.transmitter, link.receiver": _describe(FRONT_ENDS),
        "link.scheme": _describe(SCHEMES),
        "reproduce": {name: recipe.description for name, recipe in RECIPES.items()},
        "example": describe_examples(),
    }


def _describe(family: Family[Any]) -> dict[str, str]:
    summaries = {name: inspect.getdoc(family.resolve(name)) or "" for name in family.builtin}
    return {name: text.splitlines()[0].replace("``", "") for name, text in summaries.items()}
