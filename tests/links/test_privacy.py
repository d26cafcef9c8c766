"""The privacy cost covers everything that the server receives."""

import numpy as np
import pytest
import torch

from otaflsim import InputError, make_link
from otaflsim.core.keys import Key

ECHOES = {"name": "multipath", "taps": 6}


@pytest.mark.parametrize(
    ("keys", "slack"),
    [
        ({}, 1),
        ({"waveform": {"block": 16, "prefix": 3}}, 1.01),
        ({"impairments": {"timing": 1.3}}, 1.1),
        ({"channel": ECHOES}, 4),
        ({"channel": ECHOES, "waveform": {"block": 16, "prefix": 9, "name": "rrc"}}, 4),
        ({"channel": ECHOES, "scheme": "beamforming", "antennas": 2, "iterations": 3}, 4),
    ],
    ids=str,
)
def test_the_cost_bounds_the_worst_upload_on_all_received_samples(keys, slack):
    usual = {"scheme": "inversion", "privacy": {}, "snr_db": 0, "waveform": {"block": 16}}
    link = make_link(usual | keys)
    heard = [link.aggregate(row[None], seed=1, capture=True) for row in np.eye(64)]
    response = np.array([(one.signals.rx - one.signals.noise).ravel() for one in heard])
    worst = np.linalg.norm(response.view(float), 2) ** 2
    # At 0 dB the noise on a sample has the power of a symbol at the budget, times E|H|².
    cost = worst / (2 / 64 * 4 / np.pi)
    assert cost * (1 - 1e-9) <= heard[0].extras["privacy_cost"] <= slack * cost * (1 + 1e-9)


def test_the_integers_of_a_state_dict_are_refused():
    updates = [{"weight": torch.ones(3), "steps": torch.tensor(n)} for n in (4, 9)]
    with pytest.raises(InputError, match=r"link\.privacy: .*integers"):
        make_link({"privacy": {}}).aggregate(updates)


def test_side_values_beside_a_further_stream_alone_are_refused():
    link = make_link({"privacy": {}})
    current = link.open_round(Key(0), 0, 1, 1, 4, link.start())
    current.add([0], torch.ones(1, 4), "further")
    with pytest.raises(InputError, match=r"link\.privacy: .*3 exact values"):
        current.close(side_values=3)
