"""The worked examples of a scheduler and a compressor, through the public interface alone."""

import math
from pathlib import Path
from typing import Any

import pandas as pd
import pytest
import torch

import otaflsim
from otaflsim.links import Link

EXAMPLES = Path(__file__).parents[2] / "learning"
AGE_AWARE = f"{EXAMPLES / 'custom_scheduler.py'}:AgeAware"
COUNT_SKETCH = f"{EXAMPLES / 'custom_compressor.py'}:CountSketch"


def gaussian(*shape: int, seed: int = 0) -> torch.Tensor:
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def sketched(width: int, **keys: Any) -> Link:
    compressor = {"name": COUNT_SKETCH, "width": width}
    return otaflsim.make_link({"scheme": "ideal", "compressor": compressor, **keys})


def assert_mean(samples: torch.Tensor, expected: torch.Tensor | float) -> None:
    """The mean over the first axis is within five standard errors of `expected`."""
    error = samples.std(0) / math.sqrt(len(samples))
    assert ((samples.mean(0) - expected).abs() <= 5 * error).all()


def picks(link: Link, population: int, count: int, rounds: int) -> list[list[int]]:
    state, chosen = link.start(), []
    for round in range(rounds):
        reception = link.aggregate(gaussian(population, 8), round=round, count=count, state=state)
        state = reception.state
        chosen.append(reception.per_client["chosen"].nonzero().flatten().tolist())
    return chosen


@pytest.mark.parametrize("exponent", [0, 1, 2.5])
def test_age_aware_picks_as_a_plain_loop_does(exponent: float) -> None:
    population, count, rounds = 9, 2, 30
    table = {"scheme": "cotaf", "snr_db": 10, "fidelity": "symbol"}
    # Fading is the same on every link, so one on which all send reveals each client's gain.
    everyone = otaflsim.make_link(table)
    last_sent, expected = [-1] * population, []
    for round in range(rounds):
        snr_db = everyone.aggregate(gaussian(population, 8), round=round).per_client["snr_db"]
        priority = [
            (round - last) ** exponent * 10 ** (float(level) / 10)
            for last, level in zip(last_sent, snr_db, strict=True)
        ]
        expected.append(sorted(sorted(range(population), key=priority.__getitem__)[-count:]))
        for client in expected[-1]:
            last_sent[client] = round

    link = otaflsim.make_link({**table, "scheduling": {"name": AGE_AWARE, "exponent": exponent}})
    assert picks(link, population, count, rounds) == expected


def test_age_aware_takes_turns_without_fading() -> None:
    link = otaflsim.make_link({"scheme": "cotaf", "channel": "constant", "scheduling": AGE_AWARE})
    chosen = picks(link, population=6, count=2, rounds=9)
    assert sorted(client for clients in chosen[:3] for client in clients) == list(range(6))
    assert chosen == chosen[:3] * 3


def test_count_sketch_is_unbiased_with_the_variance_of_its_collisions() -> None:
    width, updates = 4, gaussian(3, 24)
    link, mean = sketched(width), updates.mean(0)
    receptions = [link.aggregate(updates, round=round) for round in range(600)]
    assert_mean(torch.stack([each.estimate for each in receptions]), mean)
    # An entry is disturbed by the width - 1 others in its bucket, whose signs are independent.
    assert_mean(torch.tensor([each.nmse for each in receptions]), width - 1)
    assert receptions[0].channel_uses == 24 / width / 2


@pytest.mark.parametrize("error_feedback", [False, True])
def test_count_sketches_add_in_the_air(error_feedback: bool) -> None:
    updates = gaussian(5, 103)  # The buckets are not all equally full.
    air = sketched(4, scheme="analog", channel="constant", sigma_g=0, error_feedback=error_feedback)
    alone = sketched(4, error_feedback=error_feedback)
    torch.testing.assert_close(
        air.aggregate(updates).estimate, alone.aggregate(updates.mean(0, keepdim=True)).estimate
    )


def test_count_sketch_under_feedback_loses_nothing_and_keeps_a_bounded_error() -> None:
    width, rounds, clients, d = 4, 12, 2, 40
    link, kept = sketched(width, error_feedback=True), []
    for seed in range(40):
        state, owed = link.start(), torch.zeros(d, dtype=torch.float64)
        for round in range(rounds):
            updates = gaussian(clients, d, seed=seed * rounds + round)
            reception = link.aggregate(updates, seed=seed, round=round, state=state)
            state, owed = reception.state, owed + updates.mean(0) - reception.estimate
        errors = torch.stack([each["error"] for each in state.clients.load(range(clients))])
        torch.testing.assert_close(errors.mean(0), owed)
        kept.append(errors.square().mean())
    # A random projection leaves 1 - 1/width of the power, to which each round adds 1.
    assert_mean(torch.stack(kept), sum((1 - 1 / width) ** age for age in range(1, rounds + 1)))


def test_a_run_with_both_resumes_to_the_unbroken_result(tmp_path: Path) -> None:
    config = {
        "eval_every": 1,
        "clients_per_round": 2,
        "data": {"clients": 6},
        "model": {"name": "mlp"},
        "algorithm": {"name": "fedsgd"},
        "link": {
            "scheme": "cotaf",
            "scheduling": {"name": AGE_AWARE, "exponent": 2},
            "compressor": {"name": COUNT_SKETCH, "width": 4},
            "error_feedback": True,
        },
    }
    unbroken = otaflsim.run({**config, "rounds": 6}, out=tmp_path / "unbroken")
    begun = otaflsim.run({**config, "rounds": 2}, out=tmp_path / "resumed")
    resumed = otaflsim.run({**config, "rounds": 6}, out=tmp_path / "resumed")

    # The same timings show that the first rounds were kept, and not trained again.
    pd.testing.assert_frame_equal(resumed.metrics[:3], begun.metrics)
    pd.testing.assert_frame_equal(
        resumed.metrics.drop(columns="train_seconds"),
        unbroken.metrics.drop(columns="train_seconds"),
        check_exact=True,
    )
    torch.testing.assert_close(
        resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0
    )
