import math

import numpy as np
import pytest
import torch

from otaflsim import InputError, SimulationWarning, make_link
from otaflsim.core.keys import Key
from otaflsim.links import Scheduler
from otaflsim.theory.estimation import pilot_error
from otaflsim.validation.bench import planning

ECHOES = {"name": "multipath", "taps": 8, "decay_db": 3}
PROFILE = 10 ** (-0.3 * np.arange(8)) / np.sum(10 ** (-0.3 * np.arange(8)))


def known(clients=2000, **keys):
    """What a scheme is told with pilots, and the true H."""
    table = {"scheme": "optimal-power", "waveform": {"block": 64}, **keys}
    csi, exact = (planning(make_link(t), 0, clients)[0] for t in (table, table | {"pilots": False}))
    return csi, exact.response


@pytest.mark.parametrize("channel", ["rayleigh", ECHOES])
@pytest.mark.parametrize("estimator", ["ls", "lmmse"])
def test_the_error_is_the_textbook_s(channel, estimator, assert_mean):
    csi, truth = known(channel=channel, snr_db=-3, pilots={"uses": 4, "estimator": estimator})
    powers = np.ones(1) if channel == "rayleigh" else PROFILE
    v = 10**0.3 / (4 * len(powers))
    error = v * len(powers) if estimator == "ls" else np.sum(powers * v / (powers + v))
    assert_mean((csi.response - truth).abs().square().mean((1, 2)), error)
    assert_mean(csi.response.abs().square().mean((1, 2)), float(csi.mean_power[0]))


@pytest.mark.parametrize("estimator", ["ls", "lmmse"])
@pytest.mark.parametrize("uses", [2, 16])
def test_with_guards_only_the_bins_in_use_are_sounded(estimator, uses):
    channel, pilots = {**ECHOES, "taps": 32, "decay_db": 0}, {"uses": uses, "estimator": estimator}
    keys = {"channel": channel, "waveform": {"block": 256, "guard": 0.5}, "pilots": pilots}
    csi, truth = known(300, snr_db=5, **keys)
    frequencies = np.arange(-16 * uses, 16 * uses) / (64 * uses)
    error = pilot_error(frequencies, np.eye(32) / 32, 10**-0.5, is_lmmse=estimator == "lmmse")
    # Between the pilot's last bin and the band's edge, the estimate is a little worse.
    assert (csi.response - truth).abs().square().mean() == pytest.approx(error, rel=0.15)


def test_rescaled_ls_is_the_csi_error_of_the_same_share(updates, assert_mean):
    rows, v = updates(8, 16), 10**0.6 / 2
    link = make_link({"snr_db": -6, "pilots": {"uses": 2, "estimator": "ls"}, "fidelity": "symbol"})
    twin = make_link({"snr_db": -6, "impairments": {"csi_error": v / (1 + v)}})
    assert_mean([link.aggregate(rows, round=t).mse for t in range(300)], twin.predicted_mse(rows))


@pytest.mark.parametrize("estimator", ["ls", "lmmse"])
def test_inversion_keeps_its_budget_on_a_poor_estimate(estimator, assert_mean):
    pilots = {"uses": 1, "estimator": estimator}
    link = make_link({"scheme": "inversion", "snr_db": -3, "pilots": pilots})
    assert_mean(planning(link, 0, 3000)[1].precoder.abs().square(), 1)


def test_a_blind_server_sounds_the_sum_with_the_noise_of_one_pilot(assert_mean):
    keys = {"scheme": "blind", "antennas": 1000, "snr_db": 0}
    csi, truth = known(5, **keys, pilots={"uses": 2, "estimator": "ls"})
    assert_mean((csi.response - truth).sum(0).abs().square(), 1 / 2)


@pytest.mark.parametrize("impairments", [{"phase": 1.0}, {"timing": 2.5}])
@pytest.mark.parametrize("channel", ["constant", ECHOES])
def test_pilots_learn_the_offsets(impairments, channel, updates):
    keys = {"channel": channel, "snr_db": 60, "waveform": {"block": 64, "guard": 0.25}}
    rows, clean = updates(4, 256), make_link(keys)
    wanted = clean.aggregate(rows).estimate
    errors = [
        (
            make_link(keys | {"impairments": impairments, "pilots": pilots})
            .aggregate(rows)
            .estimate
            - wanted
        ).norm()
        / wanted.norm()
        for pilots in (False, {})
    ]
    assert errors[0] > 0.2 and errors[1] < 0.02


def test_sounding_again_resets_the_phase_of_a_carrier_offset():
    keys = {"channel": "constant", "snr_db": 300, "waveform": {"block": 256}, "interleave": False}
    keys["impairments"], rows = {"cfo": 0.0125}, torch.ones(400, 512 * 40).double()

    def gains(pilots):
        return make_link(keys | {"pilots": pilots}).aggregate(rows).estimate.reshape(40, -1).mean(1)

    with pytest.warns(SimulationWarning, match=r"cfo: turns .* 40 blocks .*every 10 blocks"):
        once = gains({"every": 40})
    cycles = 0.0125 * (np.arange(40) + 0.5)
    error = 4 * math.sqrt(0.5 / 400)
    np.testing.assert_allclose(once, np.sinc(2 * cycles), atol=error)
    again = gains({"every": 8}).reshape(5, 8)
    np.testing.assert_allclose(again, again[:1].expand(5, -1), atol=1e-9)
    np.testing.assert_allclose(again[0], np.sinc(2 * cycles[:8]), atol=0.02)


@pytest.mark.usefixtures("rough")
def test_sounding_again_follows_doppler():
    channel = {"name": "tdl", "speed_mps": 100}
    keys = {"scheme": "inversion", "threshold": 0.5, "channel": channel, "snr_db": 60}
    keys["interleave"] = False
    rows = torch.ones(12, 512 * 24).double() * torch.randn(512 * 24, generator=torch.manual_seed(0))

    def last_gain(pilots):
        link = make_link(keys | {"waveform": {"block": 256}, "pilots": pilots})
        return float(link.aggregate(rows).estimate[-2048:] @ rows[0, -2048:] / 2048)

    with pytest.warns(SimulationWarning, match="speed_mps: turns"):
        assert last_gain(False) < 0.2
    assert last_gain({"every": 1, "uses": 1}) > 0.7
    with pytest.warns(SimulationWarning, match="pilots' turns"):
        assert last_gain({"every": 1, "uses": 32}) < 0.5


def test_an_oscillator_s_drift_counts_from_the_last_sounding():
    keys = {"channel": "constant", "snr_db": 300, "waveform": {"block": 64}, "interleave": False}
    keys["transmitter"], rows = {"phase-noise": {"linewidth_hz": 5e3}}, torch.ones(300, 128 * 32)
    with pytest.warns(SimulationWarning, match=r"phase-noise: turns .*every 1 blocks"):
        ends = [
            make_link(keys | {"pilots": pilots}).aggregate(rows).estimate[-128:].mean()
            for pilots in ({"uses": 1, "every": 32}, {"uses": 1, "every": 4})
        ]
    wanted = np.exp(-np.pi * 5e3 * np.array([31.5, 3.5]) * 64 / 15.36e6)
    np.testing.assert_allclose(ends, wanted, atol=4 * math.sqrt(0.5 / 300))


@pytest.mark.parametrize(("scheme", "turns"), [("analog", 4), ("blind", 1)])
def test_pilots_and_side_values_are_charged_at_what_the_channel_bears(scheme, turns):
    keys = {"scheme": scheme, "snr_db": -20, "channel": ECHOES, "waveform": {"block": 32}}
    reception = make_link(keys | {"pilots": {"uses": 3, "every": 2}}).aggregate(torch.ones(4, 320))
    level, pilot, payload = math.ceil(32 / math.log2(1.01)), 3 * 8 + 7, 5 * (32 + 7)
    assert reception.channel_uses == 160 + 4 * level
    assert reception.airtime_seconds * 15.36e6 == pytest.approx(
        payload + 4 * level + 3 * turns * pilot
    )
    assert reception.energy * 15.36e6 == pytest.approx(4 * (payload + level + 3 * pilot))


def test_a_scheduler_sees_the_estimate_that_the_scheme_then_plans_from():
    seen = []

    class Watching(Scheduler):
        reads_channels = True

        def candidates(self, round, csi, state):
            seen.append(csi.gain)
            return csi.ids[:2]

    keys = {"snr_db": 0, "pilots": {"uses": 1}}
    reception = make_link(keys | {"scheduling": Watching()}).aggregate(torch.ones(6, 2048), count=2)
    planned = planning(make_link(keys), 0, 6)[0].response.abs().square().flatten()
    torch.testing.assert_close(seen[0], planned)
    assert reception.airtime_seconds * 15.36e6 == pytest.approx(1024 + 2 * 32 + 6)


def test_feedback_remembers_the_silent_bins_of_each_sounding(updates):
    keys = {"scheme": "inversion", "threshold": 0.7, "channel": ECHOES, "error_feedback": True}
    keys |= {"snr_db": 0, "pilots": {"uses": 1, "every": 1}, "waveform": {"block": 16}}
    link, rows = make_link(keys | {"interleave": True, "packing": "real"}), updates(1, 160)
    reception = link.aggregate(rows, capture=True)
    signals, [kept] = reception.signals, reception.state.clients.load([0])
    silent = signals.frame.demodulate(signals.tx[0]).abs() < 1e-9
    assert not silent.equal(silent[:1].expand_as(silent))
    assert (kept["error"] != 0).sum() == silent.sum()
    assert ((kept["error"] == 0) | (kept["error"] == rows[0])).all()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"sigma_g": 1}, "link.pilots: need an SNR .* set link.snr_db or link.power"),
        ({"scheme": "fsk-vote"}, "link.pilots: .*no channel estimate"),
        ({"snr_db": 0, "impairments": {"csi_error": 0.1}}, "both set the channel estimate"),
        ({"snr_db": 0, "pilots": {"uses": 10**9}}, "link.pilots.uses: a pilot may have"),
        (
            {"snr_db": 0, "impairments": {"timing": 3000}, "waveform": {"guard": 0.2}},
            "can estimate 2048 taps",
        ),
    ],
)
def test_refusals_name_the_key(keys, message):
    with pytest.raises(InputError, match=message):
        make_link({"pilots": {}, **keys}).open(Key(0), [0], 2, round=0, population=1)


def test_lmmse_s_prior_has_unit_power_on_the_bins_in_use(tmp_path):
    low_pass = np.sinc((np.arange(33) - 16) / 2) * np.hanning(33)
    np.savez(tmp_path / "t.npz", np.broadcast_to(low_pass, (1, 2, 33)))
    channel = {"name": "trace", "path": tmp_path / "t.npz"}
    csi, _ = known(2, channel=channel, snr_db=40, pilots={}, waveform={"guard": 0.65})
    np.testing.assert_allclose(csi.mean_power, 1, rtol=0.02)


def test_a_fractional_delay_needs_guards_to_be_learnt():
    with pytest.warns(SimulationWarning, match=r"timing: pilots .*guard to 0.1"):
        make_link(
            {"snr_db": 20, "pilots": {}, "impairments": {"timing": 0.5}, "waveform": {"guard": 0}}
        )
