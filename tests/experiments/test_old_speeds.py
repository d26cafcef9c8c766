"""What earlier releases stored of clients with a speed, whose estimates did not age."""

import numpy as np
import pytest

from otaflsim.channels.base import CHANNELS, Grid
from otaflsim.core.keys import Key
from otaflsim.experiments.store.migrate.exports import replanned
from otaflsim.experiments.store.migrate.link_errata import WRONG_LINKS
from otaflsim.experiments.store.migrate.old import Old
from otaflsim.links.transport import Slot


@pytest.mark.usefixtures("rough")
def test_an_old_export_is_planned_from_its_own_taps(tmp_path):
    channel = {"name": "tdl", "speed_mps": 1, "correlation": 1}
    taps = CHANNELS.build(channel).draw(Key(0), range(3), Grid(population=3))
    np.save(tmp_path / "taps.npy", taps.gains.numpy())
    link, doubts = replanned({"channel": channel}, tmp_path / "taps.npy", taps.first_lag)
    link.open(Key(0), range(3), 2, round=0, population=3)
    radio = link.radio(Slot(Key(0), range(1), (0, 1, 2), 3, 2))
    [estimate] = radio.estimator.estimates(radio.sounding, [0])
    np.testing.assert_allclose(estimate.gains[0] * radio.fading.rms, taps.gains, rtol=1e-12)
    assert not doubts


@pytest.mark.parametrize(
    ("scheme", "speed", "correlation", "count"),
    [("analog", 0.0, 1, 0), ("analog", 3, 0, 1), ("blind", 3, 0.5, 0), ("blind", 3, 1, 1)],
)
@pytest.mark.usefixtures("rough")
def test_only_runs_that_are_corrected_are_not_extended(scheme, speed, correlation, count):
    channel = {"name": "tdl", "speed_mps": speed, "correlation": correlation}
    old = Old({"link.scheme": scheme} | {f"link.channel.{k}": v for k, v in channel.items()}, 2)
    assert sum(bool(is_wrong(old)) for is_wrong in WRONG_LINKS.values()) == count
