"""Four equivalent ways to compute the sum of the clients' signals at the server's antennas.

`SampleMixer` follows the physics: it passes each client's waveform through that client's taps. If
the channel is one gain per bin, `BinMixer` adds the clients on the bins and synthesises only their
sum. If that gain is the same on every bin, `FlatMixer` adds the symbols before they are mapped to
bins. `CombiningMixer` applies the combiner to the gains, and so adds the clients once for all the
antennas.

If clients have several antennas, the first two mixers take ``beams`` and send from each antenna in
turn. The other two take the effective channel, with the beams applied.

Each `add` returns the square root of the energy [batch, n] that its clients radiated, without the
cyclic prefix.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

from otaflsim.channels.superposition import OverlapSave, combine, mix, through_varying
from otaflsim.core.factored import Factored
from otaflsim.core.lazy import torch
from otaflsim.core.transfer import to_device_of
from otaflsim.links.batch import ByClient, Rows, RunningSum, stacked, take
from otaflsim.links.plan import BlockWeights, pack
from otaflsim.links.radio.fading import Fading
from otaflsim.links.radio.hardware import Devices, Emission, delay_response, root_energy
from otaflsim.links.radio.transmit import radiate_with_kernel
from otaflsim.waveforms import Frame

_ROUNDING = 1e-15


class BinMixer:
    """Computes Y[a, k] = Σ_n H[n, a, k]·precoder[n, k]·X[n, k] on each bin k of each block."""

    def __init__(
        self,
        frame: Frame,
        response: torch.Tensor,
        precoder: BlockWeights,
        delay: torch.Tensor | None = None,
        beams: Sequence[BlockWeights] = (),
    ) -> None:
        """Take H [batch, N, antennas, K or 1] and the clients' ``delay`` [batch, N] in samples."""
        self._frame, self._response, self._precoder, self._delay = frame, response, precoder, delay
        self._beams, self._sum = beams, RunningSum()

    def working_size(self, symbols: int) -> int:
        """Return how many complex numbers one client's symbols become in this mixer."""
        return self._frame.blocks(symbols) * self._frame.bins

    def add(self, rows: Rows, symbols: torch.Tensor, payload: Emission) -> torch.Tensor:
        """Send the ``symbols`` [batch, n, uses] of the clients at ``rows``."""
        bins = self._precoded(rows, symbols)
        for own, response in self._by_antenna(rows, bins, take(self._response, rows).to(bins)):
            self._sum.add(mix(own, response))
        return root_energy(bins.flatten(-2))

    def bins(self, antenna: int) -> torch.Tensor:
        """Return what one antenna receives, without noise: [batch, blocks, K]."""
        return self._sum.value[:, antenna]

    def samples(self, antenna: int) -> torch.Tensor:
        """Return one antenna's noiseless waveform, which is exact within the receiver's windows."""
        return self._frame.modulate(self.bins(antenna))

    def _by_antenna(
        self, rows: Rows, bins: torch.Tensor, gains: torch.Tensor
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yield the bins that each client antenna sends, and its ``gains`` [..., pairs, L or K]."""
        if not self._beams:
            yield bins, gains
        for antenna, beam in enumerate(self._beams):
            yield beam.of(rows).apply(bins), gains[..., antenna :: len(self._beams), :]

    def _precoded(self, rows: Rows, symbols: torch.Tensor) -> torch.Tensor:
        precoder = self._precoder.of(rows)
        if self._delay is not None:
            precoder = precoder.times(delay_response(take(self._delay, rows), self._frame))
        return precoder.apply(self._frame.spread(symbols))


class FlatMixer(BinMixer):
    """Computes the sum of `BinMixer` directly on the symbols, for flat fading."""

    def __init__(self, frame: Frame, response: torch.Tensor, precoder: BlockWeights) -> None:
        super().__init__(frame, response, precoder)
        self._gains = (response[..., 0] * precoder.values[..., 0]).mT
        self._amplitudes = precoder.values[..., 0, 0].detach().abs()
        # If clients correct their phase, the gains are real up to rounding, which saves a product.
        gains = self._gains.detach().numpy()
        is_rounding = (abs(gains.imag) <= _ROUNDING * abs(gains.real)).all()
        self._is_real = bool(is_rounding) and not self._gains.requires_grad

    def add(self, rows: Rows, symbols: torch.Tensor, payload: Emission) -> torch.Tensor:
        self._sum.add_product(take(self._gains, rows, 2).to(symbols), symbols)
        return self.radiated(rows, root_energy(symbols))

    def add_packed(self, rows: Rows, uploads: torch.Tensor, rms: torch.Tensor) -> torch.Tensor:
        """Add ``pack(uploads)`` as `add` would, in one real product.

        ``rms`` holds each row's rms.
        """
        self._sum.add_product(self._real_gains(rows).to(uploads), uploads)
        return self.radiated(rows, rms.detach().double() * math.sqrt(uploads.shape[-1]))

    def add_factored(self, rows: Rows, uploads: Factored) -> torch.Tensor:
        """Add factored uploads as `add_packed` would, and return their plain sum [batch, size]."""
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
        """Return the square root of the energy radiated for symbols whose norms are ``lengths``."""
        return take(self._amplitudes, rows).to(lengths) * lengths


class CombiningMixer(BinMixer):
    """Computes the sum of `BinMixer` after the combiner, so that many antennas cost as much as one.

    An antenna gets only the part of its signal that the combiner passes, and all of its noise.
    """

    def __init__(
        self,
        frame: Frame,
        response: torch.Tensor,
        precoder: BlockWeights,
        delay: torch.Tensor | None,
        combiner: BlockWeights,
    ) -> None:
        super().__init__(frame, response, precoder, delay)
        weights = combiner.values
        gains = [combine(response, each) for each in weights.unbind(-2)]
        self._gains = BlockWeights(torch.stack(gains, -2), combiner.every)
        total = (weights * weights.conj()).real.sum(1, keepdim=True)
        self._shares = BlockWeights(weights.conj() / total.where(total > 0, 1), combiner.every)

    def add(self, rows: Rows, symbols: torch.Tensor, payload: Emission) -> torch.Tensor:
        bins = self._precoded(rows, symbols)
        self._sum.add(self._gains.of(rows).apply(bins).sum(1, keepdim=True))
        return root_energy(bins.flatten(-2))

    def bins(self, antenna: int) -> torch.Tensor:
        return self._shares.of(range(antenna, antenna + 1)).apply(self._sum.value)[:, 0]


class SampleMixer(BinMixer):
    """Computes y[a, t] = Σ_n Σ_l taps[n, a, l]·x[n, t − l] from the transmitted samples x."""

    def __init__(
        self,
        frame: Frame,
        path: Fading,
        precoder: BlockWeights,
        devices: Devices,
        motion: range | None,
        beams: Sequence[BlockWeights] = (),
        *,
        capture: bool,
    ) -> None:
        super().__init__(frame, path.taps.gains, precoder, beams=beams)
        self._path, self._devices, self._motion = path, devices, motion
        self.captured = ByClient() if capture else None
        """Each client's waveform, if captured. With M antennas, row n·M + m is client n's antenna
        m."""
        self._antennas = max(len(beams), 1)

    def working_size(self, symbols: int) -> int:
        return self._frame.duration(self._frame.blocks(symbols)) * self._frame.bank.oversampling

    def add(self, rows: Rows, symbols: torch.Tensor, payload: Emission) -> torch.Tensor:
        bins, motion = self._precoded(rows, symbols), self._motion
        taps = take(self._response, rows) if motion is None else self._path.taps_at(motion, rows)
        length, radiated = self.working_size(symbols.shape[-1]), []
        for antenna, (own, gains) in enumerate(self._by_antenna(rows, bins, taps.to(bins))):
            radiated.append(self._send(rows, antenna, own, gains, length, payload))
        return torch.stack(radiated).norm(dim=0) if self._beams else radiated[0]

    def _send(
        self,
        rows: Rows,
        antenna: int,
        bins: torch.Tensor,
        gains: torch.Tensor,
        length: int,
        payload: Emission,
    ) -> torch.Tensor:
        """Send ``length`` samples from one antenna of each client, through its own front ends."""
        lags = self._path.taps.first_lag, self._frame.bank.oversampling
        if (motion := self._motion) is not None:
            samples, radiated = self._radiate(bins, rows, antenna, payload)
            pairs = zip(samples, gains.to(samples).unbind(1), strict=True)
            arriving = [through_varying(*pair, *lags, motion.step) for pair in pairs]
            self._sum.add(stacked([each.terms for each in arriving]))
            self._finish = arriving[0].finish
            return radiated

        layout = OverlapSave(self._path.length, *lags, length)
        sent = (
            None
            if self.captured
            else radiate_with_kernel(self._devices, bins, rows, payload, layout)
        )
        if sent is None:
            samples, radiated = self._radiate(bins, rows, antenna, payload)
            sent = layout.cut(samples), radiated
        self._mix(*layout.spectra(sent[0], gains))
        self._finish = layout.finish
        return sent[1]

    def _mix(self, spectra: torch.Tensor, response: torch.Tensor) -> None:
        if spectra.shape[1] == 1:  # a long waveform comes alone, and a temporary would be large
            self._sum.add_times(spectra, response[:, 0, :, None])
        else:
            self._sum.add(mix(spectra, response))

    def _radiate(
        self, bins: torch.Tensor, rows: Rows, antenna: int, payload: Emission
    ) -> tuple[torch.Tensor, torch.Tensor]:
        samples, radiated = self._devices.radiate(bins, rows, payload)
        if self.captured:
            self.captured.add([row * self._antennas + antenna for row in rows], samples)
        return samples, radiated

    def samples(self, antenna: int) -> torch.Tensor:
        return self._arrived[:, antenna]

    @cached_property
    def _arrived(self) -> torch.Tensor:
        return stacked([self._finish(terms) for terms in self._sum.value])
