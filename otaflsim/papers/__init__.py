"""The papers' figures and tables, each as a recipe that ``otaflsim reproduce`` runs."""

from otaflsim.core.errors import InputError
from otaflsim.core.settings import suggest
from otaflsim.papers import (
    amiri2020,
    cao2020,
    chen2026,
    fomaml,
    liu2021,
    metavers,
    sery2021,
    wen2024,
    zhang2020,
    zhu2020,
)
from otaflsim.papers.kinds import Recipe

PAPERS = {
    "fomaml": fomaml.RECIPES,
    "metavers": metavers.RECIPES,
    "zhu2020": zhu2020.RECIPES,
    "amiri2020": amiri2020.RECIPES,
    "cao2020": cao2020.RECIPES,
    "sery2021": sery2021.RECIPES,
    "liu2021": liu2021.RECIPES,
    "wen2024": wen2024.RECIPES,
    "zhang2020": zhang2020.RECIPES,
    "chen2026": chen2026.RECIPES,
}
# The theorem is listed after its paper's recipes, but is not run with them.
_LISTED = PAPERS | {"fomaml": [*fomaml.RECIPES, fomaml.THEOREM]}
RECIPES = {recipe.name: recipe for recipes in _LISTED.values() for recipe in recipes}


def choose(name: str) -> list[Recipe]:
    """Return the named recipe, or all those of a paper. A recipe's name may omit its paper."""
    wanted = name.lower()
    if wanted in PAPERS:
        return list(PAPERS[wanted])
    for candidate in (wanted, *(f"{paper}-{wanted}" for paper in PAPERS)):
        if candidate in RECIPES:
            return [RECIPES[candidate]]
    raise InputError(f"unknown recipe {name!r}; {suggest(name, PAPERS | RECIPES)}")
