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
from otaflsim.waveforms import BANKS

EXAMPLE = f"{Path(__file__).parents[2]}/learning/custom_scheme.py:Regularised"
LINKS = [*SCHEMES.builtin, EXAMPLE]
RADIOS = [name for name in LINKS if name not in ("ideal", "digital")]
EVERY_IMPAIRMENT = {"timing": 0.4, "cfo": 0.02, "phase": 0.1, "clip_db": 4, "interference": {}}


def each(names):
    return pytest.mark.parametrize("scheme", names, ids=lambda name: name.split(":")[-1])


def small(scheme, **keys):
    """The link, with whichever of these economies it takes."""
    cheap = {"antennas": 2, "iterations": 3, "waveform": {"block": 16}}
    taken = {key: value for key, value in cheap.items() if key in link_keys(scheme)}
    return make_link({"scheme": scheme, **taken, **keys})


@pytest.fixture(scope="module", params=[name for name in CHANNELS.builtin if name != "raytraced"])
def channel(request, tmp_path_factory):
    if request.param != "trace":
        return {"name": request.param}
    path = tmp_path_factory.mktemp("trace") / "taps.npz"
    np.savez(path, np.random.default_rng(0).normal(size=(2, 4, 3, 2)).view(complex)[..., 0])
    return {"name": "trace", "path": path}


def test_every_scheme_and_bank_works_on_the_channel_or_says_why(channel, updates):
    """Without noise, the bins alone, the mixed waveform and each client's own waveform agree."""
    rows, channel = updates(3, 41), CHANNELS.build(channel)
    for scheme in ("ideal", "digital"):
        assert small(scheme, channel=channel).aggregate(rows).nmse < 1e-3
    for scheme, bank in itertools.product(RADIOS, BANKS.builtin):
        keys = {"channel": channel, "snr_db": 300, "waveform": {"name": bank, "block": 16}}
        link = small(scheme, **keys)
        if channel.name in ("trace", "sionna") and "antennas" in link_keys(scheme):
            with pytest.raises(InputError, match="antennas, and the link uses 2"):
                link.aggregate(rows)
            continue
        physical = link.aggregate(rows, capture=True)
        assert physical.estimate.isfinite().all()
        for fast in (link, small(scheme, fidelity="symbol", **keys)):
            reception = fast.aggregate(rows)
            agree = torch.isclose(reception.estimate, physical.estimate, rtol=1e-9, atol=1e-9)
            if scheme == "obda":  # rounding breaks the tie where clients are silent
                agree |= rows.sign().sum(0).abs() < 3
                assert agree.double().mean() > 0.9
            else:
                assert agree.all(), (scheme, bank)
            assert reception.energy == pytest.approx(physical.energy)
            assert reception.airtime_seconds == physical.airtime_seconds


@each(RADIOS)
@pytest.mark.parametrize("multipath", [False, True])
def test_capture_changes_nothing_under_noise_and_offsets(scheme, multipath, echoes, updates):
    impairments = {"phase": 0.2, "timing": 1.7 * multipath, "interference": {}}
    link = small(scheme, channel=echoes if multipath else "rayleigh", impairments=impairments)
    captured = link.aggregate(updates(), capture=True)
    torch.testing.assert_close(link.aggregate(updates()).estimate, captured.estimate)


@each(LINKS)
@pytest.mark.parametrize("setting", ["flat", "multipath", "impaired"])
def test_chunks_and_their_order_change_nothing(scheme, setting, echoes, updates):
    keys = {} if setting == "flat" else {"channel": echoes}
    if setting == "impaired" and scheme in RADIOS:
        keys["impairments"] = {**EVERY_IMPAIRMENT, "csi_error": 0.1 * (scheme != "fsk-vote")}
    link, rows, ids = small(scheme, **keys), updates(5), [70, 3, 9, 4, 11]
    whole = link.aggregate(rows, seed=2, round=6, clients=ids, population=80)
    uplink = link.open(Key(2), ids[::-1], rows.shape[1], round=6, population=80)
    for chunk in ([3], [0, 4], [2, 1]):
        uplink.add([ids[row] for row in chunk], rows[chunk])
    parts = uplink.close()
    torch.testing.assert_close(parts.estimate, whole.estimate)
    assert (parts.mse, parts.energy) == pytest.approx((whole.mse, whole.energy))
    assert torch.equal(rows, updates(5))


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


@given(scheme=st.sampled_from(LINKS), clients=st.integers(1, 4), d=st.integers(1, 70))
def test_any_size_works_and_the_scale_is_free(scheme, clients, d, updates):
    link, rows = small(scheme, snr_db=10), updates(clients, d)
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


@each(LINKS)
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_non_finite_update_is_never_hidden(scheme, value, updates):
    rows = updates()
    rows[1, 3] = value
    assert not small(scheme).aggregate(rows).estimate.isfinite().all()


@each(LINKS)
def test_the_table_round_trips(scheme):
    table = small(scheme).to_table()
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


@each(RADIOS)
@pytest.mark.parametrize("setting", ["flat", "multipath", "impaired"])
def test_sending_never_reads_the_device(scheme, setting, echoes):
    """Tensors on the meta device hold no values, and refuse to mix with those on the CPU."""
    keys = {} if setting == "flat" else {"channel": echoes}
    link = small(scheme, impairments=EVERY_IMPAIRMENT if setting == "impaired" else {}, **keys)
    uplink = link.open(Key(0), [0, 1], 40, round=0, population=2)
    uplink.add([0, 1], torch.empty(2, 40, device="meta"))
    assert uplink._transport._mixer.samples(0).is_meta
