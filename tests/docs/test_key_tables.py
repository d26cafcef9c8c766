"""The tables that give config keys for a system model, or for lifting an assumption."""

import pkgutil
import re
import tomllib
from pathlib import Path

import pytest

from otaflsim.core.errors import InputError
from otaflsim.experiments import tables
from otaflsim.experiments.sweeps.points import expand

DOCS = Path(__file__).parents[2] / "docs"


def rows_of(text):
    """Return the three cells of each row, without the tables' headings."""
    bodies = re.findall(r"^\|---.*\n((?:\|.*\n)+)", text, re.MULTILINE)
    lines = "".join(bodies).splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def check(config):
    assert expand(tables.read(tomllib.loads(config)))


BUILT_IN, PLUG_INS = (DOCS / "system-models.md").read_text("utf-8").split("## Parts that need")
ASSUMPTIONS = rows_of((DOCS / "assumptions.md").read_text("utf-8"))
KEYS = [keys for *_, keys in rows_of(BUILT_IN) + ASSUMPTIONS if keys != "None"]


@pytest.mark.parametrize("keys", KEYS)
def test_the_keys_of_a_row_make_a_valid_config(keys):
    assignments = re.findall(r"`([^`]+)`", keys)
    assert assignments
    check("\n".join(assignments))


@pytest.mark.parametrize(("base", "key"), [row[1:] for row in rows_of(PLUG_INS)])
def test_a_plug_in_row_pairs_a_base_class_with_the_key_that_takes_it(base, key, tmp_path):
    base, key = pkgutil.resolve_name(base.strip("`")), key.strip("`")
    path = tmp_path / "mine.py"
    path.write_text("class Unrelated:\n    pass\n", encoding="utf-8")
    scheme = 'link.scheme = "digital"\n' if "quantiser" in key else ""
    with pytest.raises(InputError) as refusal:
        check(f'{scheme}{key} = "{path.as_posix()}:Unrelated"')
    # The refusal names the class to derive from, which for ArrayScheme is its parent.
    assert any(each.__name__ in str(refusal.value) for each in base.__mro__[:2])
