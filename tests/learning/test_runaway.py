import pytest

from otaflsim.learning.algorithms import ALGORITHMS
from otaflsim.learning.runaway import RunawayWatch, runaway_warning

FALLING, GROWING = [0.02, 0.2, 0.3, 0.03, 0.2], [1, 2, 9, 30]


def rows(unadapted, norms):
    """Round 0 has no gradient."""
    later = zip(unadapted[1:], norms, strict=True)
    first = {"accuracy_unadapted": unadapted[0]}
    return [first, *({"accuracy_unadapted": a, "grad_norm": norm} for a, norm in later)]


@pytest.mark.parametrize(
    ("table", "flags"),
    [
        (rows(FALLING, GROWING), [0, 0, 0, 1, 1]),
        (rows(FALLING, [1, 1, 1, 1]), [0] * 5),
        (rows([0.02, 0.2, 0.3, 0.4, 0.5], GROWING), [0] * 5),
        (rows([0.02, 0.03, 0.03, 0.01, 0.01], GROWING), [0] * 5),
        ([{"accuracy_unadapted": a} for a in FALLING], [0] * 5),
        ([{"grad_norm": norm} for norm in GROWING], [0] * 4),
    ],
)
def test_a_runaway_needs_both_signs_and_stays_flagged(table, flags):
    watch = RunawayWatch(chance=0.02)
    assert [watch.observe(row) for row in table] == flags


def test_a_closing_row_is_judged_and_then_forgotten():
    watch, table = RunawayWatch(chance=0.02), rows(FALLING, GROWING)
    for row in table[:3]:
        watch.observe(row)
    assert (watch.peek(table[3]), watch.observe(table[4])) == (1, 0)


@pytest.mark.parametrize("name", ["fomaml", "maml", "fedsgd", "metavers"])
def test_only_fomaml_is_told_of_fomaml(name):
    text = runaway_warning(30, ALGORITHMS.build(name).runaway_advice)
    assert text.startswith("runaway by round 30: ")
    assert ("FOMAML" in text) == ("algorithm.alpha" in text) == (name == "fomaml")
