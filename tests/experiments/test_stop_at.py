"""Runs that end at a cost, against the rows of a longer run."""

import pandas as pd
import pytest

import otaflsim
from otaflsim import InputError, SimulationWarning
from otaflsim.experiments.stop_at import StopAt


def numbers(rows):
    return rows.drop(columns="train_seconds").reset_index(drop=True)


@pytest.fixture
def digital(tiny):
    """Makes a config whose rounds differ in cost."""
    return lambda **changes: tiny(link__scheme="digital", **{"rounds": 12} | changes)


@pytest.fixture
def every_round(digital):
    return otaflsim.run(digital(eval_every=1)).metrics.set_index("round")


@pytest.mark.parametrize("cost", ["channel_uses", "airtime_seconds", "energy"])
def test_a_run_ends_in_the_round_that_reaches_the_cost(digital, every_round, cost):
    spent = every_round[cost]
    for limit in (spent[5], (spent[4] + spent[5]) / 2):
        result = otaflsim.run(digital(stop_at={cost: limit}))
        assert result.status == "done" and cost in result.message
        assert list(result.metrics["round"]) == [0, 2, 4, 5]
        assert result.metrics["accuracy"].iloc[-1] == every_round["accuracy"][5]


def test_the_first_cost_to_be_reached_ends_it(digital, every_round):
    limits = {"energy": every_round["energy"][7], "channel_uses": every_round["channel_uses"][3]}
    assert otaflsim.run(digital(stop_at=limits)).metrics["round"].iloc[-1] == 3
    assert otaflsim.run(digital(stop_at={"train_seconds": 1e-9})).metrics["round"].iloc[-1] == 1


def test_a_whole_number_of_equal_rounds_reaches_their_total():
    limit = StopAt(energy=0.8)  # in floats, 0.7 + 0.1 is less
    assert limit.reached({"energy": 0.7 + 0.1}) and not limit.reached({"energy": 0.799999})


def test_a_higher_cost_extends_a_run_and_a_passed_one_is_refused(
    digital, every_round, tmp_path, steps
):
    def until(round, out):
        return otaflsim.run(digital(stop_at__energy=every_round["energy"][round]), out).metrics

    until(3, tmp_path)
    steps.clear()
    extended = until(7, tmp_path)
    until(7, tmp_path)
    assert steps == [3, 4, 5, 6]
    pd.testing.assert_frame_equal(numbers(extended), numbers(until(7, None)))
    before = (tmp_path / "manifest.json").read_bytes()
    with pytest.raises(InputError, match=r"stop_at\.energy.*--at"):
        until(6, tmp_path)
    assert (tmp_path / "manifest.json").read_bytes() == before
    assert otaflsim.load(tmp_path).metrics["round"].iloc[-1] == 7
    assert otaflsim.run(digital(), tmp_path).metrics["round"].iloc[-1] == 12


def test_a_sweep_follows_its_costs(digital, every_round, tmp_path, steps):
    def last_rounds(*rounds):
        axis = {"stop_at.energy": [every_round["energy"][round] for round in rounds]}
        rows = otaflsim.sweep(digital(sweep=axis), tmp_path)
        assert set(rows["status"]) == {"done"}
        return list(rows.groupby("stop_at.energy")["round"].max())

    assert last_rounds(3) == [3]
    steps.clear()
    assert last_rounds(5) == [5] and steps == [3, 4]
    with pytest.raises(InputError, match=r"stop_at\.energy"):
        last_rounds(2)
    steps.clear()
    assert last_rounds(2, 5) == [2, 5] and steps == [0, 1]


def test_rounds_that_run_out_first_are_warned_of(tiny, tmp_path):
    with pytest.warns(SimulationWarning, match=r"stop_at\.energy.*raise rounds"):
        otaflsim.run(tiny(stop_at__energy=1e30))
    with pytest.warns(SimulationWarning, match=r"stop_at\.energy.*spends none"):
        otaflsim.run(tiny(stop_at__energy=1, link__scheme="ideal"))


def test_a_control_that_spends_nothing_runs_all_its_rounds(tiny, tmp_path):
    axis = {"link.scheme": ["analog", "ideal"]}
    rows = otaflsim.sweep(tiny(stop_at__energy=1e-9, sweep=axis), tmp_path)
    assert rows.groupby("link.scheme")["round"].max().to_dict() == {"analog": 1, "ideal": 6}


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ({"airtime": 1}, r"stop_at\.airtime.*airtime_seconds"),
        ({"accuracy": 0.9}, r"stop_at\.accuracy.*not a cost"),
        ({"rounds": 3}, r"stop_at\.rounds.*top-level"),
        ({"energy": 0}, r"stop_at\.energy"),
        ({}, "stop_at.*no cost"),
        (1.0, "stop_at.*table"),
    ],
)
def test_bad_costs_are_refused(tiny, table, cause):
    with pytest.raises(InputError, match=cause):
        otaflsim.run(tiny(stop_at=table))
