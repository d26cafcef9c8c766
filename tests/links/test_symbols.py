"""Real symbols, the votes' fixed step, and where power control is optimal."""

import numpy as np
import pytest
import torch

from otaflsim import InputError, make_link
from otaflsim.core.keys import Key


def test_eq_9_as_printed_puts_each_entry_on_a_real_waveform_of_its_own(updates):
    from scipy.fft import idct

    bank = {"name": "cosine", "block": 32, "oversampling": 1}
    link = make_link({"packing": "real", "waveform": bank, "sigma_g": 0})
    reception = link.aggregate(rows := updates(3, 32).numpy(), capture=True)
    signals = reception.signals
    np.testing.assert_allclose(signals.tx / signals.precoder, idct(rows, norm="ortho"), atol=1e-12)
    np.testing.assert_allclose(reception.estimate, abs(signals.gains[:, 0, 0]) @ rows / 3)
    assert reception.channel_uses == 32


@pytest.mark.parametrize("keys", [{"sigma_g": 0.5}, {"scheme": "inversion", "snr_db": 0}])
def test_real_symbols_meet_their_closed_form_at_the_power_budget(keys, updates, assert_mean):
    link, rows = make_link({"packing": "real", "fidelity": "symbol", **keys}), updates(4, 64)
    assert_mean([link.aggregate(rows, round=t).mse for t in range(400)], link.predicted_mse(rows))
    alone = make_link({"packing": "real"}).aggregate(torch.ones(1, 2048))
    assert alone.energy == pytest.approx(alone.airtime_seconds)


@pytest.mark.parametrize("scheme", ["obda", "fsk-vote"])
def test_a_fixed_step_sends_the_same_signs_and_no_levels(scheme, updates):
    rows = updates(5)
    scaled, fixed = (make_link({"scheme": scheme, "step": s}).aggregate(rows) for s in (None, 0.25))
    assert fixed.estimate.equal(0.25 * scaled.estimate.sign())
    assert scaled.channel_uses - fixed.channel_uses == 5 * 16
    rows[1, 3] = torch.inf
    uplink = make_link({"scheme": scheme, "step": 1}).open(
        Key(0), range(5), 75, round=0, population=5
    )
    uplink.add(range(5), rows)
    assert not uplink.close().estimate.isfinite().all()
    with pytest.raises(InputError, match=r"link.packing: .*own symbols"):
        make_link({"scheme": scheme, "packing": "real"})


@pytest.mark.parametrize(("similarity", "winner"), [(0, "optimal-power"), (0.5, "analog")])
def test_power_control_is_optimal_for_independent_symbols_only(similarity, winner):
    draws = np.random.default_rng(0).normal(size=(51, 256))
    rows = similarity**0.5 * draws[0] + (1 - similarity) ** 0.5 * draws[1:]
    links = {
        s: make_link({"scheme": s, "snr_db": -5, "fidelity": "symbol"})
        for s in ("analog", "optimal-power")
    }
    errors = {
        s: np.array([link.aggregate(rows, round=t).mse for t in range(40)])
        for s, link in links.items()
    }
    lead = sum(errors.values()) - 2 * errors[winner]
    assert lead.mean() > 4 * lead.std() / 40**0.5
