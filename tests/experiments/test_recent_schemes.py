"""The schemes with their own grids, detectors or statistics, in whole runs."""

import numpy as np
import pytest

import otaflsim

SCHEMES = ["reed", "balanced-numerals", "sumcomp", "correlated-power", "biased-inversion"]
PROTOCOLS = {
    "buffered": {"protocol": {"name": "buffered", "size": 3}, "devices": {"clock_hz": [2e8, 2e9]}},
    "hierarchical": {"protocol": {"name": "hierarchical", "cells": 2}, "devices": {}},
}


def halves():
    """Two classes on the sides of a plane."""
    x = np.random.default_rng(0).normal(size=(900, 12))
    y = (x.sum(1) > 0).astype(int)
    return x[:600], y[:600], x[600:], y[600:]


def config_of(link, **keys):
    data = {"loader": f"{__file__}:halves", "partition": "iid", "clients": 6}
    config = {"data": data, "model": {"name": "mlp", "hidden": []}, "clients_per_round": 4}
    config |= {"algorithm": {"name": "fedavg", "learning_rate": 0.2, "local_steps": 2}}
    config |= {"rounds": 8, "eval_every": 8, "threads": 1, "link": link}
    return config | keys


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_it_learns_under_the_protocol(scheme, protocol):
    run = otaflsim.run(config_of({"scheme": scheme}, **PROTOCOLS[protocol]))
    assert run.metrics["accuracy"].iloc[-1] > 0.7


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_round_is_inspected_under_the_stages(scheme, tmp_path):
    link = {"scheme": scheme, "compressor": {"fraction": 0.5}, "median_clip": 1, "cell": {}}
    link |= {"channel": "multipath", "transmitter": "rapp", "waveform": {"block": 32}}
    otaflsim.run(config_of(link, rounds=2), out=tmp_path)
    found = otaflsim.load(tmp_path, plug_ins=True).inspect(round=2)
    assert found.errors["noise"].sum() > 0
    assert found.errors["mse"].sum() == pytest.approx(found.reception.mse, rel=1e-4)
