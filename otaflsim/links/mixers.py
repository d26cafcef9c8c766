"""From the clients' symbols to what reaches the antennas, by three routes that agree.

`SampleMixer` is the physical one: each client's waveform through its own taps. Where the channel
is one gain per bin, `BinMixer` adds the clients first and synthesises their sum; where that gain
is the same on every bin, `FlatMixer` adds them even before the bank.

Each `add` returns the root of the energy [batch, n] that its clients radiated, the prefix aside.
"""

from __future__ import annotations

import math
from functools import cached_property

from otaflsim.channels.superposition import mix, through_static, through_varying
from otaflsim.core.factored import Factored
from otaflsim.core.lazy import torch
from otaflsim.core.transfer import to_device_of
from otaflsim.links.batch import ByClient, Rows, RunningSum, stacked, take
from otaflsim.links.plan import BlockWeights, pack
from otaflsim.links.radio.fading import Fading
from otaflsim.links.radio.hardware import Devices, Emission, delay_response, root_energy
from otaflsim.waveforms import Frame

_ROUNDING = 1e-15


class BinMixer:
    """Y[a, k] = Σ_n H[n, a, k]·precoder[n, k]·X[n, k], on each bin k of each block."""

    def __init__(
        self,
        frame: Frame,
        response: torch.Tensor,
        precoder: BlockWeights,
        delay: torch.Tensor | None = None,
    ) -> None:
        """H is [batch, N, antennas, K or 1], and ``delay`` [batch, N] is in samples."""
        self._frame, self._response, self._precoder, self._delay = frame, response, precoder, delay
        self._sum = RunningSum()

    def working_size(self, symbols: int) -> int:
        """Return how many complex numbers a client's symbols become on this route."""
        return self._frame.blocks(symbols) * self._frame.bins

    def add(self, rows: Rows, symbols: torch.Tensor, payload: Emission) -> torch.Tensor:
        """Send the ``symbols`` [batch, n, uses] of the clients at ``rows``."""
        bins = self._precoded(rows, symbols)
        self._sum.add(mix(bins, take(self._response, rows).to(bins)))
        return root_energy(bins.flatten(-2))

    def bins(self, antenna: int) -> torch.Tensor:
        """Return what one antenna receives, without noise: [batch, blocks, K]."""
        return self._sum.value[:, antenna]

    def samples(self, antenna: int) -> torch.Tensor:
        """Return the same as a waveform, which is exact wherever the receiver looks."""
        return self._frame.modulate(self.bins(antenna))

    def _precoded(self, rows: Rows, symbols: torch.Tensor) -> torch.Tensor:
        precoder = self._precoder.of(rows)
        if self._delay is not None:
            precoder = precoder.times(delay_response(take(self._delay, rows), self._frame))
        return precoder.apply(self._frame.spread(symbols))


class FlatMixer(BinMixer):
    """The same sum, taken over the symbols."""

    def __init__(self, frame: Frame, response: torch.Tensor, precoder: BlockWeights) -> None:
        super().__init__(frame, response, precoder)
        self._gains = (response[..., 0] * precoder.values[..., 0]).mT
        self._amplitudes = precoder.values[..., 0, 0].detach().abs()
        # Clients who undo their phase leave only rounding in quadrature, which needs no product.
        gains = self._gains.detach().numpy()
        is_rounding = (abs(gains.imag) <= _ROUNDING * abs(gains.real)).all()
        self._is_real = bool(is_rounding) and not self._gains.requires_grad

    def add(self, rows: Rows, symbols: torch.Tensor, payload: Emission) -> torch.Tensor:
        self._sum.add_product(take(self._gains, rows, 2).to(symbols), symbols)
        return self.radiated(rows, root_energy(symbols))

    def add_packed(self, rows: Rows, uploads: torch.Tensor, rms: torch.Tensor) -> torch.Tensor:
        """Do as `add` for ``pack(uploads)``, in one real product. ``rms`` is each row's."""
        self._sum.add_product(self._real_gains(rows).to(uploads), uploads)
        return self.radiated(rows, rms.detach().double() * math.sqrt(uploads.shape[-1]))

    def add_factored(self, rows: Rows, uploads: Factored) -> torch.Tensor:
        """Add them as `add_packed` does, and return their plain sum [batch, size]."""
        [gains] = self._real_gains(rows)
        sums = uploads.sums(
            to_device_of(uploads.norms, torch.cat([gains, torch.ones_like(gains[:1])]))
        )
        self._sum.add(sums[:, :-1])
        return sums[:, -1]

    def _real_gains(self, rows: Rows) -> torch.Tensor:
        gains = take(self._gains, rows, 2)
        return gains.real if self._is_real else torch.cat([gains.real, gains.imag], 1)

    def bins(self, antenna: int) -> torch.Tensor:
        if (total := self._sum.value).is_complex():
            return self._frame.spread(total[:, antenna])
        parts = total[:, antenna :: self._gains.shape[1]]
        is_even = parts.shape[-1] % 2 == 0  # which spares `pack` its copy
        symbols = torch.view_as_complex(parts.unflatten(-1, (-1, 2))) if is_even else pack(parts)
        if self._is_real:
            return self._frame.spread(symbols[:, 0])
        return self._frame.spread(torch.add(*symbols.unbind(1), alpha=1j))

    def radiated(self, rows: Rows, lengths: torch.Tensor) -> torch.Tensor:
        """Return the root of the energy that clients radiate for symbols of these ``lengths``."""
        return take(self._amplitudes, rows).to(lengths) * lengths


class SampleMixer(BinMixer):
    """y[a, t] = Σ_n Σ_l taps[n, a, l]·x[n, t − l], where x is what each transmitter puts out."""

    def __init__(
        self,
        frame: Frame,
        path: Fading,
        precoder: BlockWeights,
        devices: Devices,
        motion: range | None,
        *,
        capture: bool,
    ) -> None:
        super().__init__(frame, path.taps.gains, precoder)
        self._path, self._devices, self._motion = path, devices, motion
        self.captured = ByClient() if capture else None
        """Each client's waveform."""

    def working_size(self, symbols: int) -> int:
        return self._frame.duration(self._frame.blocks(symbols)) * self._frame.bank.oversampling

    def add(self, rows: Rows, symbols: torch.Tensor, payload: Emission) -> torch.Tensor:
        samples, radiated = self._devices.radiate(self._precoded(rows, symbols), rows, payload)
        if self.captured:
            self.captured.add(rows, samples)

        lags, motion = (self._path.taps.first_lag, self._frame.bank.oversampling), self._motion
        if motion is None:
            pairs = zip(samples, take(self._path.taps.gains, rows).to(samples), strict=True)
            arriving = [through_static(*pair, *lags) for pair in pairs]
        else:
            pairs = zip(
                samples, self._path.taps_at(motion, rows).to(samples).unbind(1), strict=True
            )
            arriving = [through_varying(*pair, *lags, motion.step) for pair in pairs]
        self._sum.add(stacked([each.terms for each in arriving]))
        self._finish = arriving[0].finish
        return radiated

    def samples(self, antenna: int) -> torch.Tensor:
        return self._arrived[:, antenna]

    @cached_property
    def _arrived(self) -> torch.Tensor:
        return stacked([self._finish(terms) for terms in self._sum.value])
