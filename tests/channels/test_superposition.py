import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from otaflsim.channels import backend
from otaflsim.channels.superposition import frequency_response, superpose, through_varying
from otaflsim.core.norms import norms


def normal(*shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, dtype=torch.complex128, generator=generator)


def naive(signals, gains, first_lag, spacing):
    """Taps [T, n, antennas, L] at every sample."""
    length = signals.shape[-1]
    received = np.zeros((gains.shape[2], length), complex)
    for tap in range(gains.shape[-1]):
        sources = np.arange(length) - (first_lag + tap) * spacing
        delayed = signals[:, sources % length] * ((sources >= 0) & (sources < length))
        received += np.einsum("tna,nt->at", gains[..., tap], delayed)
    return received


@given(
    length=st.integers(40, 3000),
    taps=st.integers(1, 20),
    antennas=st.integers(1, 2),
    first_lag=st.integers(-6, 0),
    spacing=st.integers(1, 3),
)
def test_superposition_is_summed_convolution(length, taps, antennas, first_lag, spacing):
    signals, gains = normal(3, length), normal(3, antennas, taps)
    expected = naive(signals.numpy(), gains.expand(length, -1, -1, -1).numpy(), first_lag, spacing)
    np.testing.assert_allclose(superpose(signals, gains, first_lag, spacing), expected, atol=1e-10)


@pytest.mark.parametrize(("taps", "first_lag", "step"), [(1, 0, 7), (9, -3, 4), (5, -1, 50)])
def test_moving_taps_are_interpolated_at_every_sample(taps, first_lag, step):
    signals, hop = normal(3, 301), 2 * step
    gains = normal(-(-301 // hop) + 1, 3, 2, taps)
    index, part = np.divmod(np.arange(301), hop)
    each = torch.lerp(
        gains[index], gains[index + 1], torch.tensor(part / hop + 0j).view(-1, 1, 1, 1)
    )
    expected = naive(signals.numpy(), each.numpy(), first_lag, 2)
    received = through_varying(signals, gains, first_lag, 2, step).samples()
    np.testing.assert_allclose(received, expected, atol=1e-10)


def test_superposition_equals_sionnas():
    signals, gains = normal(5, 2500), normal(5, 2, 17)
    apply = backend.phy().channel.ApplyTimeChannel(2500, 17, **backend.options())
    taps = gains.transpose(0, 1)[None, None, :, :, None, None].expand(-1, -1, -1, -1, -1, 2516, -1)
    theirs = np.asarray(
        apply(backend.tensor(signals[None, :, None].numpy()), backend.tensor(taps.numpy()))
    )
    np.testing.assert_allclose(superpose(signals, gains, -6), theirs[0, 0, :, 6:2506], atol=1e-10)


@pytest.mark.parametrize("bins", [4, 15, 64, 8191, 8192])
def test_the_response_is_the_transform_of_the_taps(bins):
    gains = normal(2, 9)
    turns = np.outer(np.arange(9) - 3, np.arange(bins) - bins // 2) / bins
    expected = gains.numpy() @ np.exp(-2j * np.pi * turns)
    np.testing.assert_allclose(frequency_response(gains, -3, bins), expected, atol=1e-12)


def test_long_float32_norms_are_accurate():
    rows = torch.randn(1, 10_000_000, generator=torch.Generator().manual_seed(0)) + 1
    assert float(norms(rows)) == pytest.approx(np.linalg.norm(rows.double()), rel=1e-5)
