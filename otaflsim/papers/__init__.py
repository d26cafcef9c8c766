"""The papers' figures and tables, each as a recipe that ``otaflsim reproduce`` runs."""

from otaflsim.core.errors import InputError
from otaflsim.core.settings import suggest
from otaflsim.papers import fomaml, metavers
from otaflsim.papers.kinds import Recipe

RECIPES = {recipe.name: recipe for recipe in (*fomaml.RECIPES, fomaml.THEOREM, *metavers.RECIPES)}
PAPERS = {"fomaml": fomaml.RECIPES, "metavers": metavers.RECIPES}


def choose(name: str) -> list[Recipe]:
    """One recipe, or all those of a paper. A recipe's name may leave out its paper."""
    wanted = name.lower()
    if wanted in PAPERS:
        return list(PAPERS[wanted])
    for candidate in (wanted, *(f"{paper}-{wanted}" for paper in PAPERS)):
        if candidate in RECIPES:
            return [RECIPES[candidate]]
    raise InputError(f"unknown recipe {name!r}; {suggest(name, [*PAPERS, *RECIPES])}")
