import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from otaflsim import InputError, SimulationWarning, make_link
from otaflsim.channels import backend, cellular
from otaflsim.channels.base import Channel
from otaflsim.channels.cell import Cell
from otaflsim.core.keys import Key
from otaflsim.links import Plan, Scheme
from otaflsim.waveforms import Frame
from otaflsim.waveforms.ofdm import Ofdm

NOISE_DBM = -174 + 10 * math.log10(15.36e6)


class Strong(Channel):
    gain_db: float = 0.0

    def sample(self, rng, count, grid):
        phases = np.exp(2j * np.pi * rng.random((count, grid.antennas, 1)))
        return phases * 10 ** (self.gain_db / 20)


def snrs_db(clients=3, **keys):
    link = make_link({"channel": "constant", **keys})
    return link.aggregate(np.ones((clients, 4))).per_client["snr_db"]


@given(
    scheme=st.sampled_from(["analog", "inversion", "digital"]),
    tx_dbm=st.floats(0, 40),
    figure_db=st.floats(0, 10),
    metres=st.lists(st.floats(1, 500), min_size=1, max_size=4),
)
def test_a_client_s_snr_is_its_budget_in_decibels(scheme, tx_dbm, figure_db, metres):
    power, cell = {"tx_dbm": tx_dbm, "noise_figure_db": figure_db}, {"distances_m": metres}
    wanted = tx_dbm - 30 - 30 * np.log10(metres) - NOISE_DBM - figure_db
    np.testing.assert_allclose(snrs_db(len(metres), scheme=scheme, power=power, cell=cell), wanted)


def test_the_noise_on_the_samples_is_that_of_the_bins_in_use():
    keys = {"power": {"tx_dbm": 0}, "cell": {"distances_m": [100]}, "waveform": "nr"}
    rows = torch.randn(1, 612 * 2 * 14, dtype=torch.float64, generator=torch.manual_seed(0))
    reception = make_link(keys | {"channel": "constant"}).aggregate(rows)
    snr_db = 0 - 90 + 174 - 10 * math.log10(612 * 30e3)
    assert reception.nmse == pytest.approx(
        10 ** (-snr_db / 10), rel=4 * math.sqrt(2 / rows.numel())
    )
    assert reception.energy == pytest.approx(1e-3 * reception.airtime_seconds)


def test_a_channel_that_is_stronger_lowers_the_noise_by_as_much_and_not_the_step(updates):
    rows = updates()
    weak, strong = (
        make_link({"channel": Strong(gain_db=gain_db), "power": {}}).aggregate(rows)
        for gain_db in (-120, -99)
    )
    assert weak.snr_db == pytest.approx(23 - 120 - NOISE_DBM)
    assert weak.nmse / strong.nmse == pytest.approx(10**2.1)


def test_a_trace_keeps_its_own_gains(tmp_path):
    np.savez(tmp_path / "t.npz", 10 ** (np.array([[-100, -110, -90]]) / 20))
    found = snrs_db(power={}, channel={"name": "trace", "path": tmp_path / "t.npz"})
    np.testing.assert_allclose(found, 23 + np.array([-100, -110, -90]) - NOISE_DBM)


@pytest.mark.usefixtures("rough")
def test_umi_has_sionna_s_own_loss_at_the_cell_s_distances():
    if backend._on_tensorflow():
        pytest.skip("Sionna 1 draws a building's loss anew in each call; otaflsim keeps one draw")
    metres = np.geomspace(20, 400, 16).tolist()
    link = make_link({"channel": "umi", "power": {}, "cell": {"distances_m": metres}})
    channel, key, grid = link.link_budget.propagation, Key(3), link.grid(0, 16)
    model, _ = cellular._drop(channel, key.child("geometry"), range(16), 1, True)
    np.testing.assert_allclose(backend.array(model._scenario.distance_2d).ravel(), metres)
    with backend.seeded(key):
        calls = [backend.array(model(1, 1.0)[0]) for _ in range(40)]
    gains_db = 10 * np.log10(np.mean([np.sum(abs(a) ** 2, axis=-2).ravel() for a in calls], axis=0))
    relative = channel.draw(key, range(16), grid).mean_power / channel.moments(key, grid).power
    found = link.population_snr_db(key, grid) + 10 * relative.log10().numpy()
    # A client's 40 draws give its gain to within 0.7 dB, and the mean of 16 to within 0.2.
    np.testing.assert_allclose(found, 23 + gains_db - NOISE_DBM, atol=2.8)
    assert found.mean() == pytest.approx(23 + gains_db.mean() - NOISE_DBM, abs=0.8)


@pytest.mark.parametrize("seed", range(3))
def test_without_power_the_snr_is_the_edge_s_wherever_the_clients_fall(seed):
    link = make_link({"channel": "constant", "snr_db": 5, "cell": {"exponent": 3.76}})
    metres = link.link_budget.propagation.client_distances(Key(seed), link.grid(0, 9))
    reception = link.aggregate(np.ones((9, 4)), seed=seed)
    np.testing.assert_allclose(reception.per_client["snr_db"], 5 + 37.6 * np.log10(100 / metres))
    quiet = make_link({"channel": "constant", "snr_db": 200, "cell": {}})
    np.testing.assert_allclose(quiet.aggregate(np.ones((9, 4)), seed=seed).estimate, 1)


def test_clients_fill_the_ring_evenly_and_shadowing_is_gaussian():
    cell = Cell(radius_m=200, min_distance_m=50, shadowing_db=8)
    metres, gains = cell.distances(Key(0), 5000), cell.power_gains(Key(0), 5000)[:, 0]
    assert stats.kstest((metres**2 - 50**2) / (200**2 - 50**2), "uniform").pvalue > 1e-3
    assert stats.kstest((10 * np.log10(gains * metres**3) + 30) / 8, "norm").pvalue > 1e-3


def test_the_cell_s_interior(assert_mean):
    scheduling, cell = {"name": "cell-interior", "radius_m": 30}, {"min_distance_m": 0.01}
    link, counts, farthest = make_link({"scheduling": scheduling, "cell": cell}), [], []
    for seed in range(400):
        chosen = link.schedule(Key(seed), round=0, population=50, count=50)
        metres = link.link_budget.propagation.client_distances(Key(seed), link.grid(0, 50))
        assert chosen == np.flatnonzero(metres <= 30).tolist()
        counts.append(k := len(chosen))
        farthest += [metres[chosen].max() * (2 * k + 1) / (2 * k)] if k else []
        assert set(link.schedule(Key(seed), round=1, population=50, count=2)) <= set(chosen)
    assert_mean(counts, 50 * 0.09)
    assert_mean(farthest, 30)


def test_halving_the_farthest_distance_gains_nine_decibels_under_inversion():
    keys = {"scheme": "inversion", "channel": "constant", "power": {"tx_dbm": -20}}
    near, far = (
        make_link(keys | {"cell": {"distances_m": [10, r]}}).aggregate(torch.ones(2, 50).double())
        for r in (40, 80)
    )
    assert 10 * math.log10(far.mse / near.mse) == pytest.approx(9.03, abs=0.005)


def test_reports_and_side_values_go_at_each_client_s_own_rate():
    keys = {"power": {"tx_dbm": -20}, "cell": {"distances_m": [10, 100, 100]}}
    link = make_link(
        keys
        | {
            "scheduling": {"name": "best-norm", "shortlist": 3},
            "channel": "constant",
            "scheme": "optimal-power",
        }
    )
    reception = link.aggregate(torch.ones(3, 2048) * torch.tensor([[1.0], [2.0], [1.0]]), count=1)
    slow = math.ceil(32 / math.log2(1 + 10 ** ((-20 - 90 - NOISE_DBM) / 10)))
    assert reception.channel_uses == 1024 + slow + (16 + 2 * slow)
    uses = reception.per_client["energy"] / 1e-5 * 15.36e6
    assert uses.tolist() == pytest.approx([16, 1024 + 1 + 2 * slow, slow])
    assert reception.energy == pytest.approx(float(reception.per_client["energy"].sum()))


def test_a_plug_in_under_power_takes_a_scheduler_that_reads_the_channels():
    class Aligned(Scheme):
        def plan(self, csi):
            response = csi.response[:, 0]
            return Plan(response.sgn().conj(), 1 / response.abs().sum(0, keepdim=True))

    link = Aligned.parse({"power": {"noise_dbm_hz": -300}, "scheduling": "best-channel"})
    np.testing.assert_allclose(link.aggregate(np.ones((6, 4)), count=3).estimate, 1, rtol=1e-6)


def test_the_ideal_link_schedules_as_the_radio_does():
    keys = {"power": {}, "cell": {}, "scheduling": "best-channel"}
    radio, ideal = (make_link(keys | {"scheme": scheme}) for scheme in ("cotaf", "ideal"))
    assert radio.schedule(Key(1), round=2, population=30, count=5) == ideal.schedule(
        Key(1), round=2, population=30, count=5
    )


def test_the_measured_apartment_needs_its_dead_band_edges_guarded(real_data):
    channel = {"name": "trace", "path": real_data / "uwb-apartment.npz"}
    keys = {"channel": channel, "bandwidth_hz": 998.4e6, "snr_db": 15, "fidelity": "symbol"}
    rows = np.random.default_rng(0).normal(size=(37, 8192))
    rows = rows[0] + rows[1:]
    for scheme in ("analog", "inversion"):
        bare, guarded = (
            make_link(keys | {"scheme": scheme, "waveform": {"guard": guard}}).aggregate(rows).nmse
            for guard in (0, 0.5)
        )
        assert bare > 0.3 and guarded < 0.08


def test_the_gain_is_normalised_over_the_bins_in_use(tmp_path):
    low_pass = np.sinc((np.arange(65) - 32) / 2) * np.hanning(65)
    np.savez(tmp_path / "t.npz", np.broadcast_to(low_pass, (1, 2, 65)))
    keys = {"channel": {"name": "trace", "path": tmp_path / "t.npz"}, "snr_db": 20}
    for scheme in ("analog", "inversion"):
        link = make_link(keys | {"scheme": scheme, "waveform": {"guard": 0.65}})
        rows = np.random.default_rng(0).normal(size=(1, 20_480))
        assert link.aggregate(rows).nmse == pytest.approx(0.01, rel=4 * math.sqrt(2 / 20_480))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"power": {}, "snr_db": 3}, "link.power: .*snr_db.*noise"),
        ({"power": {}, "scheme": "digital", "snr_db": 20}, "power and snr_db both"),
        ({"power": {}, "sigma_g": 0.1}, "link.sigma_g: .*power"),
        ({"power": {}, "channel": {"mu_h": 2}}, "link.channel.mu_h: .*link budget"),
        (
            {"cell": {}, "channel": {"path_loss": True}},
            "link.channel.path_loss: has no distances in metres",
        ),
        ({"cell": {}, "channel": "umi"}, "link.cell: umi .*gain .* link.power"),
        (
            {"cell": {"exponent": 2}, "power": {}, "channel": "umi"},
            "cell.exponent: umi has its own",
        ),
        ({"cell": {}, "channel": "trace"}, "link.cell: trace .*gains"),
        ({"cell": {"distances_m": [1, 2]}}, "distances_m: .*2 .*4 clients"),
        ({"cell": {"distances_m": [1], "radius_m": 5}}, "link.cell.radius_m: distances_m places"),
        ({"cell": {"radius_m": 5}}, "link.cell.min_distance_m: 10 lies beyond radius_m"),
        ({"cell": {"loss_1m_db": 300}, "power": {}}, "link.power: .*SNR.* -2"),
        ({"scheduling": "cell-interior"}, "link.scheduling: .* give a link.cell"),
    ],
)
def test_refusals_name_the_key(keys, message, updates):
    with pytest.raises(InputError, match=message):
        make_link(keys).aggregate(updates())


def test_a_loss_that_changes_nothing_gets_a_warning():
    with pytest.warns(SimulationWarning, match=r"loss_1m_db: .*no effect.*link.power"):
        make_link({"cell": {"loss_1m_db": 40}})


@pytest.mark.parametrize("gain_db", [-40, 3])
def test_without_power_a_channel_s_own_scale_does_not_move_the_edge_s_snr(gain_db):
    found = snrs_db(channel=Strong(gain_db=gain_db), snr_db=10, cell={"distances_m": [90] * 3})
    np.testing.assert_allclose(found, 10)


def test_parts_that_would_ignore_a_new_key_refuse_it():
    class OwnDraw(Strong):
        def draw(self, key, clients, grid):
            raise AssertionError

    class OwnFrame(Ofdm):
        def frame(self, early=0, late=0):
            return Frame(self, 64)

    with pytest.raises(InputError, match=r"link.channel: .*own draw"):
        make_link({"channel": OwnDraw(), "power": {}})
    with pytest.raises(InputError, match=r"guard: .*no bin"):
        OwnFrame.parse({"guard": 0.5})


def test_the_ideal_link_takes_pilots():
    assert make_link({"scheme": "ideal", "pilots": {}}).aggregate(np.ones((2, 3))).mse == 0


def test_inversion_works_on_one_resource_block_of_a_wide_channel(tmp_path):
    np.savez(tmp_path / "t.npz", np.ones((1, 2, 2)))
    keys = {"scheme": "inversion", "channel": {"name": "trace", "path": tmp_path / "t.npz"}}
    bank = {"name": "nr", "channel_mhz": 100, "resource_blocks": 1}
    assert (
        make_link(keys | {"waveform": bank, "snr_db": 60}).aggregate(np.ones((2, 24))).nmse < 1e-4
    )
