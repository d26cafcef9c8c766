"""What every link promises, whatever its scheme, bank and channel."""

import itertools
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from otaflsim.channels.base import CHANNELS
from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.links import SCHEMES, link_keys, make_link
from otaflsim.links.attacks import ATTACKS
from otaflsim.links.radio import reflection
from otaflsim.waveforms import BANKS

EXAMPLE = f"{Path(__file__).parents[2]}/learning/custom_scheme.py:Regularised"
LINKS = [*SCHEMES.builtin, EXAMPLE]
RADIOS = [name for name in LINKS if name not in ("ideal", "digital")]
WITHOUT_CSI = ("fsk-vote", "reed", "balanced-numerals")
OWN_SYMBOLS = ("obda", "sumcomp", *WITHOUT_CSI)
EVERY_IMPAIRMENT = {"timing": 0.4, "cfo": 0.02, "phase": 0.1, "clip_db": 4, "interference": {}}


STAGES = {
    "power": {"tx_dbm": 40},
    "pilots": {"uses": 2, "every": 2},
    "interleave": True,
    "transmitter": {"rapp": {"backoff_db": 12}, "phase-noise": {"linewidth_hz": 1}, "iq": {}},
    "receiver": {"adc": {"bits": 10}, "phase-noise": {"linewidth_hz": 1}, "iq": {}},
}
pytestmark = pytest.mark.filterwarnings("ignore:link.*(turns a client|misses over|fractional)")


def staged(scheme, **keys):
    """The link, with all the stages of a real radio that it takes."""
    taken = {key: value for key, value in STAGES.items() if key in link_keys(scheme)}
    if scheme in WITHOUT_CSI:
        del taken["pilots"]
    if scheme == "digital":  # it sounds once in a round
        taken["pilots"] = {"uses": 2}
    return small(scheme, **taken | ({"coding": "nr"} if scheme == "digital" else {}) | keys)


def streamed(link, rows):
    uplink = link.open(Key(0), range(len(rows)), rows.shape[1], round=0, population=len(rows))
    uplink.add(range(len(rows)), rows)
    return uplink.close()


def short_blocks(bank, **keys):
    if bank == "nr":
        return {"name": "nr", "channel_mhz": 5, "spacing_khz": 15, "resource_blocks": 1}
    return {"name": bank, "block": 16, **keys}


def is_off_the_lattice(scheme, bank, channel):
    return scheme == "sumcomp" and bank not in ("ofdm", "nr") and not channel.flat


def each(names):
    return pytest.mark.parametrize("scheme", names, ids=lambda name: name.split(":")[-1])


def small(scheme, **keys):
    """The link, with whichever of these economies it takes."""
    cheap = {"antennas": 2, "iterations": 3, "similarity": 0.5, "waveform": {"block": 16}}
    taken = {key: value for key, value in cheap.items() if key in link_keys(scheme)}
    return make_link({"scheme": scheme, **taken, **keys})


@pytest.fixture(scope="module", params=[name for name in CHANNELS.builtin if name != "raytraced"])
def channel(request, tmp_path_factory):
    if request.param != "trace":
        return {"name": request.param}
    path = tmp_path_factory.mktemp("trace") / "taps.npz"
    np.savez(path, np.random.default_rng(0).normal(size=(2, 4, 3, 2)).view(complex)[..., 0])
    return {"name": "trace", "path": path}


@pytest.mark.usefixtures("rough")
def test_every_scheme_and_bank_works_on_the_channel_or_says_why(channel, updates):
    """Without noise, the bins alone, the mixed waveform and each client's own waveform agree."""
    rows, channel = updates(3, 41), CHANNELS.build(channel)
    for scheme in ("ideal", "digital"):
        antennas = {"antennas": 1, "threshold": 0} if scheme == "digital" else {}
        assert small(scheme, channel=channel, **antennas).aggregate(rows).nmse < 1e-3
    for scheme, bank in itertools.product(RADIOS, BANKS.builtin):
        keys = {"channel": channel, "snr_db": 300, "waveform": short_blocks(bank)}
        if is_off_the_lattice(scheme, bank, channel):
            with pytest.raises(InputError, match=r"link\.waveform: .* lattice"):
                small(scheme, **keys)
            continue
        link = small(scheme, **keys)
        if channel.name in ("trace", "sionna") and "antennas" in link_keys(scheme):
            with pytest.raises(InputError, match=r"antennas.*link.* 2"):
                link.aggregate(rows)
            continue
        physical = link.aggregate(rows, capture=True)
        assert physical.estimate.isfinite().all()
        for fast in (link, small(scheme, fidelity="symbol", **keys)):
            if bank == "nr" and not fast.makes_samples and physical.signals.gains.shape[-1] > 37:
                with pytest.raises(InputError, match=r"prefix.* 36 .*shorter"):
                    fast.aggregate(rows)
                continue
            reception = fast.aggregate(rows)
            agree = torch.isclose(reception.estimate, physical.estimate, rtol=1e-9, atol=1e-9)
            if scheme == "obda":  # rounding breaks the tie where clients are silent
                agree |= rows.sign().sum(0).abs() < 3
                assert agree.double().mean() > 0.9
            else:
                assert agree.all(), (scheme, bank)
            assert reception.energy == pytest.approx(physical.energy)
            assert reception.airtime_seconds == physical.airtime_seconds


@pytest.mark.usefixtures("rough")
def test_a_real_radio_works_with_every_scheme_and_bank_on_the_channel(channel, updates):
    """Mild stages, at a high SNR, leave the estimate near that of the same link without them."""
    rows, channel = updates(3, 70), CHANNELS.build(channel)
    budget = {} if channel.name in ("trace", "umi", "uma", "rma") else {"distances_m": [20, 25, 30]}
    power = {"tx_dbm": {"trace": -55, "sionna": 20}.get(channel.name, 20 if budget else 90)}
    shared = {"channel": channel, "power": power, "cell": budget or False}
    assert staged("digital", antennas=1, threshold=0, **shared).aggregate(rows).nmse < 1e-3
    pairs = itertools.product(RADIOS, BANKS.builtin)
    if channel.name in ("cdl", "umi", "uma", "rma"):  # slow: each scheme and each bank, but once
        pairs = zip(RADIOS, itertools.cycle(BANKS.builtin))
    for scheme, bank in pairs:
        bank = "ofdm" if is_off_the_lattice(scheme, bank, channel) else bank
        keys = shared | {"waveform": short_blocks(bank, guard=0.4), "interleave": True}
        if "antennas" in link_keys(scheme) and channel.name in ("trace", "sionna"):
            keys["antennas"] = 1
        real, ideal = (make(scheme, **keys).aggregate(rows) for make in (staged, small))
        assert real.nmse < 1.5 * ideal.nmse + 0.25, (scheme, bank)
        assert real.airtime_seconds >= ideal.airtime_seconds
        decides = scheme in ("obda", "fsk-vote", "sumcomp")  # which can undo mild stages
        assert not real.estimate.equal(ideal.estimate) or decides


@each(RADIOS)
@pytest.mark.parametrize("multipath", [False, True])
def test_the_routes_agree_under_pilots_guards_and_real_symbols(scheme, multipath, echoes, updates):
    keys = {"transmitter": False, "receiver": False, "cell": {}, "power": {"tx_dbm": -10}}
    keys |= {
        "channel": echoes if multipath else "rayleigh",
        "waveform": short_blocks("ofdm", guard=0.3),
    }
    keys |= {} if scheme in OWN_SYMBOLS else {"packing": "real"}
    link = staged(scheme, impairments={"phase": 0.2, "timing": 1.7 * multipath}, **keys)
    fast, physical = (link.aggregate(updates(), capture=flag) for flag in (False, True))
    torch.testing.assert_close(fast.estimate, physical.estimate)
    assert fast.energy == pytest.approx(physical.energy)


@each(RADIOS)
@pytest.mark.parametrize("multipath", [False, True])
def test_capture_changes_nothing_under_noise_and_offsets(scheme, multipath, echoes, updates):
    impairments = {"phase": 0.2, "timing": 1.7 * multipath, "interference": {}}
    link = small(scheme, channel=echoes if multipath else "rayleigh", impairments=impairments)
    captured = link.aggregate(updates(), capture=True)
    torch.testing.assert_close(link.aggregate(updates()).estimate, captured.estimate)


@each(LINKS)
@pytest.mark.parametrize("setting", ["flat", "multipath", "impaired", "staged"])
def test_chunks_and_their_order_change_nothing(scheme, setting, echoes, updates):
    keys = {} if setting == "flat" else {"channel": echoes}
    if setting == "impaired" and scheme in RADIOS:
        keys["impairments"] = {**EVERY_IMPAIRMENT, "csi_error": 0.1 * (scheme not in WITHOUT_CSI)}
    link = staged(scheme, cell={}, **keys) if setting == "staged" else small(scheme, **keys)
    rows, ids = updates(5), [70, 3, 9, 4, 11]
    whole = link.aggregate(rows, seed=2, round=6, clients=ids, population=80)
    uplink = link.open(Key(2), ids[::-1], rows.shape[1], round=6, population=80)
    for chunk in ([3], [0, 4], [2, 1]):
        uplink.add([ids[row] for row in chunk], rows[chunk])
    parts = uplink.close()
    torch.testing.assert_close(parts.estimate, whole.estimate)
    assert (parts.mse, parts.energy) == pytest.approx((whole.mse, whole.energy))
    assert torch.equal(rows, updates(5))


def surrounded(scheme, part):
    """The keys of one of `SURROUNDINGS`."""
    if part in ATTACKS.builtin:
        return {"attack": {"name": part, "clients": 5}, "groups": {"count": 3}}
    phases = "random" if scheme in ("blind", *WITHOUT_CSI) else "optimised"
    surface = {"ris": {"elements": 3, "gain_db": 0, "phases": phases, "phase_bits": 3}}
    return surface if part == "ris" else {"neighbours": {"cells": 2}, "cell": {}}


SURROUNDINGS = ["ris", "neighbours", *(name for name in ATTACKS.builtin if name != "label-flip")]


@each(LINKS)
@pytest.mark.parametrize("part", SURROUNDINGS)
def test_surroundings_keep_the_contract(scheme, part, updates, monkeypatch):
    """In a plain and in a real radio: chunks, routes, units, silence and the table."""
    keys = surrounded(scheme, part)
    monkeypatch.setattr(reflection, "_CLIENT_DRAWS", 64)
    monkeypatch.setattr("otaflsim.links.radio.phase_search._STEPS", 10)
    rows, ids = updates(6), [70, 3, 9, 4, 11, 5]
    place = {"seed": 2, "round": 6, "clients": ids, "population": 80}
    # Inversion refuses a surface under path loss, which a power implies.
    inverts = scheme in ("inversion", "obda", "sumcomp", "biased-inversion")
    budget = {"power": False} if "ris" in keys and inverts else {}
    for link in (small(scheme, snr_db=10, **keys), staged(scheme, **keys, **budget)):
        whole = link.aggregate(rows, **place)
        uplink = link.open(Key(2), ids, rows.shape[1], round=6, population=80)
        for chunk in ([3], [0, 4], [2, 1, 5]):
            uplink.add([ids[row] for row in chunk], rows[chunk])
        parts = uplink.close()
        torch.testing.assert_close(parts.estimate, whole.estimate)
        assert parts.energy == pytest.approx(whole.energy)
        assert torch.equal(rows, updates(6))
        assert make_link(link.to_table()).to_table() == link.to_table()

    link = small(scheme, snr_db=10, **keys)
    whole = link.aggregate(rows, **place).estimate
    torch.testing.assert_close(link.aggregate(rows * 2**-20, **place).estimate * 2**20, whole)
    assert not link.aggregate(0 * rows, **place).estimate.any()
    assert (link.predicted_mse(rows) is None) != (scheme == "ideal" and "attack" not in keys)
    if scheme in RADIOS and "groups" not in keys:
        torch.testing.assert_close(link.aggregate(rows, capture=True, **place).estimate, whole)


@pytest.mark.parametrize("part", SURROUNDINGS)
def test_cuda_equals_the_cpu_in_any_surroundings(part, cuda, updates):
    link, rows = small("beamforming", **surrounded("beamforming", part)), updates(8)
    estimate = link.aggregate(rows.to(cuda)).estimate
    torch.testing.assert_close(estimate.cpu(), link.aggregate(rows).estimate)


@each(LINKS)
def test_the_seed_and_round_alone_decide(scheme, updates):
    link, state = small(scheme), torch.get_rng_state()
    first, other_round, other_seed, again = (
        link.aggregate(updates(), seed=seed, round=round).estimate
        for seed, round in [(0, 0), (0, 1), (1, 0), (0, 0)]
    )
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(first, again)
    assert torch.equal(first, other_round) == torch.equal(first, other_seed) == (scheme == "ideal")


@each(LINKS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_the_estimate_is_like_the_updates(scheme, dtype, updates):
    rows = updates(dtype=dtype)
    reception = small(scheme).aggregate(rows)
    assert (reception.estimate.dtype, reception.estimate.shape) == (dtype, (75,))
    if dtype == torch.float32:
        errors = (reception.estimate - rows.mean(0)).square()
        assert reception.mse == pytest.approx(float(errors.mean()), rel=1e-4, abs=1e-12)
        from_array = small(scheme).aggregate(rows.numpy()[:, ::-1][:, ::-1]).estimate
        np.testing.assert_array_equal(from_array, reception.estimate.numpy(), strict=True)


@pytest.mark.parametrize("is_real", [False, True])
@given(scheme=st.sampled_from(LINKS), clients=st.integers(1, 4), d=st.integers(1, 70))
def test_any_size_works_and_the_scale_is_free(is_real, scheme, clients, d, updates):
    link = staged(scheme, cell={}) if is_real else small(scheme, snr_db=10)
    rows = updates(clients, d)
    plain, scaled = link.aggregate(rows), link.aggregate(rows * 2**-20)
    assert plain.estimate.shape == (d,)
    torch.testing.assert_close(scaled.estimate * 2**20, plain.estimate)
    assert scaled.energy == pytest.approx(plain.energy)


@each(LINKS)
def test_silence_gives_zero(scheme):
    keys = {"impairments": EVERY_IMPAIRMENT} if scheme in RADIOS else {}
    reception = small(scheme, snr_db=10, **keys).aggregate(torch.zeros(3, 20))
    assert not reception.estimate.any()
    assert (reception.mse, reception.nmse) == (0, 0)
    assert math.isfinite(reception.energy)
    assert not staged(scheme).aggregate(torch.zeros(3, 20)).estimate.any()


@each(LINKS)
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_non_finite_update_is_never_hidden(scheme, value, updates):
    rows = updates()
    rows[1, 3] = value
    for link in (small(scheme), staged(scheme)):
        assert not streamed(link, rows).estimate.isfinite().all()


@each(LINKS)
def test_the_table_round_trips(scheme):
    for table in (small(scheme).to_table(), staged(scheme, cell={}).to_table()):
        assert make_link(table).to_table() == table
        assert table.keys() <= link_keys(scheme)


@each(LINKS)
@pytest.mark.parametrize("impaired", [False, True])
def test_cuda_equals_the_cpu(scheme, impaired, cuda, echoes, updates):
    keys = {"impairments": EVERY_IMPAIRMENT} if impaired and scheme in RADIOS else {}
    link = small(scheme, channel=echoes, **keys)
    estimate = link.aggregate(updates().to(cuda)).estimate
    assert estimate.is_cuda
    torch.testing.assert_close(estimate.cpu(), link.aggregate(updates()).estimate)


@each(LINKS)
def test_cuda_equals_the_cpu_in_a_real_radio(scheme, cuda, echoes, updates):
    link = staged(scheme, channel=echoes, cell={})
    estimate = link.aggregate(updates().to(cuda)).estimate
    torch.testing.assert_close(estimate.cpu(), link.aggregate(updates()).estimate)


def innermost(uplink):
    transmission = uplink._transmission
    while hasattr(transmission, "inner"):
        transmission = transmission.inner
    return transmission


def test_front_ends_and_the_interleaver_stay_on_the_device(echoes):
    link = staged("inversion", channel=echoes, scaling=1.0, cell={})
    uplink = link.open(Key(0), [0, 1], 100, round=0, population=2)
    uplink.add([0, 1], torch.empty(2, 100, device="meta"))
    one = torch.ones(1, device="meta")
    assert innermost(uplink)._at_antenna(0, one, one).is_meta


@each(RADIOS)
@pytest.mark.parametrize("setting", ["flat", "multipath", "impaired"])
def test_sending_never_reads_the_device(scheme, setting, echoes):
    """Tensors on the meta device hold no values, and refuse to mix with those on the CPU."""
    keys = {} if setting == "flat" else {"channel": echoes}
    link = small(scheme, impairments=EVERY_IMPAIRMENT if setting == "impaired" else {}, **keys)
    uplink = link.open(Key(0), [0, 1], 40, round=0, population=2)
    uplink.add([0, 1], torch.empty(2, 40, device="meta"))
    air = innermost(uplink)
    if not link.transceiver.holds_uploads:
        assert air._own.mixer.samples(0).is_meta
        return
    # They wait for the reports, which are read. Their symbols are made on the device.
    values, draws = torch.empty(1, 2, 40, device="meta"), air.slot.draws().for_clients([0, 1])
    if grid := link.transceiver.shared_grid:
        values = grid.rounded(values, grid.spans(values).amax(1), draws)
    assert link.coder.encode(values, draws).is_meta
