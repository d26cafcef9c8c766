from typing import Annotated, Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BeforeValidator, PositiveInt

from otaflsim import InputError
from otaflsim.core.family import Component, Family
from otaflsim.core.files import replacing, write_text
from otaflsim.core.keys import Key
from otaflsim.core.settings import Settings

PARTS = Family("part", Component, {"plain": "otaflsim.core.family:Component"})


class Outer(Settings):
    size: PositiveInt | Literal["full"] = 1
    part: Annotated[Component, BeforeValidator(PARTS.build)] | None = None


def test_keys_and_choices_match_in_any_case():
    parsed = Outer.parse({"SIZE": "Full", "Part": {"Name": "PLAIN"}})
    assert parsed.to_table() == {"size": "full", "part": {"name": "plain"}}


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"sise": 1}, "top.sise: unknown key; did you mean 'size'?"),
        ({"size": 0}, "top.size: should be greater than 0, or should be 'full', got 0"),
        ({"size": True}, "top.size: expected a number, got true"),
        ({"size": 1, "Size": 2}, "top.size: given twice, in different letter case; keep one"),
        ({"part": "plane"}, "top.part.name: unknown part 'plane'; did you mean 'plain'?"),
    ],
)
def test_errors_name_the_key_and_the_remedy(table, message):
    with pytest.raises(InputError) as error:
        Outer.parse(table, "top")
    assert str(error.value) == message


def test_an_edited_plug_in_is_read_again(tmp_path):
    file = tmp_path / "mine.py"
    source = "from otaflsim.core.family import Component\nclass Mine(Component):\n  gain: int = {}"
    for gain in (1, 2):
        file.write_text(source.format(gain))
        assert PARTS.build(f"{file}:Mine").gain == gain
    file.write_text("1 / 0")
    with pytest.raises(InputError, match="ZeroDivisionError"):
        PARTS.resolve(f"{file}:Mine")


paths = st.lists(st.integers(0, 3) | st.sampled_from(["a", "1", ""]), max_size=3)


@given(paths, paths)
def test_keys_draw_alike_exactly_when_their_addresses_are_equal(first, second):
    draws = [Key(5).child(*path).numpy().random() for path in (first, second)]
    assert (draws[0] == draws[1]) == (first == second)


def test_a_failed_write_leaves_the_old_file_alone(tmp_path):
    write_text(tmp_path / "a.txt", "old")
    with pytest.raises(OSError, match="full"), replacing(tmp_path / "a.txt") as scratch:
        scratch.write_text("ne")
        raise OSError("disk full")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


class Later(Settings):
    limit: float | None = 5.0
    count: int | None = None
    table: Outer | None = None


@pytest.mark.parametrize("off", [None, False])
def test_what_is_switched_off_stays_off(off):
    settings = Later.parse({"limit": off, "table": off})
    assert (settings.limit, settings.table) == (None, None)
    assert Later.parse(settings.to_table()) == settings


def test_false_is_not_taken_for_a_missing_number():
    with pytest.raises(InputError, match=r"count: .*number.*false"):
        Later.parse({"count": False})
