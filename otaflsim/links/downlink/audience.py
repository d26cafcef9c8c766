"""The clients that a broadcast is sent to, and their downlink SNRs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from otaflsim.channels.base import Grid
from otaflsim.channels.trace import Trace
from otaflsim.core.keys import Key
from otaflsim.core.lazy import torch
from otaflsim.links.downlink.keys import Downlink
from otaflsim.links.radio.budget import LinkBudget
from otaflsim.links.radio.fading import Fading
from otaflsim.links.radio.framing import frame_for
from otaflsim.links.radio.radio import on_bins
from otaflsim.waveforms import Bank, Frame

_AT_ONCE = 256  # clients, whose responses on every bin are held together
_SHORT_PREFIX = ", and the downlink has no interference between blocks; lengthen it"


@dataclass(frozen=True)
class Audience:
    """The receivers of one broadcast. Tensors [n] are on the CPU, in the order of ``ids``."""

    ids: torch.Tensor
    snr: torch.Tensor
    """The linear SNR of an equivalent flat channel. It is 0 for a client below the threshold."""
    mean_power: torch.Tensor
    """Each client's long-term E|H|², relative to the population's mean."""
    snr_db: float
    """The SNR in dB at the population's mean gain."""
    bank: Bank
    frame: Frame
    grid: Grid


def audience_of(
    keys: Downlink,
    budget: LinkBudget,
    bank: Bank,
    key: Key,
    clients: Sequence[int],
    grid: Grid,
    flat_snr: Callable[[torch.Tensor], torch.Tensor],
) -> Audience:
    """Draw the channels of ``clients``. ``flat_snr`` turns their SNRs [n, bins] into one each.

    The server knows no channel, so its antennas share its power equally: SNR = r·mean_a |H_a|².
    """
    budget = replace(budget, power=keys.server_power(budget.power))
    snr_db = budget.mean_snr_db(keys.nominal_snr_db, key, grid)
    assert snr_db is not None
    channel, band = budget.propagation, _DownlinkKey(key.seed, (*key.path, "downlink"))
    # A trace has only the uplink's band, so the downlink reads it from its end.
    when = replace(grid, round=-1 - grid.round) if isinstance(channel, Trace) else grid
    snrs, powers = [], []
    for first in range(0, len(clients), _AT_ONCE):
        fading = Fading(channel, band, clients[first : first + _AT_ONCE], when)
        taps = fading.taps
        frame = frame_for(bank, taps, 0, None if bank.standard_numerology else _SHORT_PREFIX)
        each = (on_bins(h, taps.first_lag, frame).abs().square() for h in taps.gains[0].unbind(1))
        snr = sum(each, torch.zeros(())) * (10 ** (snr_db / 10) / grid.antennas)
        # The margin keeps a constant channel at a threshold of 1 from failing by rounding.
        listens = fading.gain[0] >= keys.least_gain * (1 - 1e-12) * taps.mean_power
        snrs.append(flat_snr(snr) * listens)
        powers.append(taps.mean_power)
    ids = torch.tensor(list(clients), dtype=torch.int64)
    return Audience(ids, torch.cat(snrs), torch.cat(powers), snr_db, bank, frame, grid)


def weakest(levels: torch.Tensor, *, in_turns: bool) -> torch.Tensor:
    """Return the level that each transmission must serve.

    That is the least of ``levels`` [n] for a broadcast, and each of them if sent ``in_turns``.
    """
    return levels if in_turns or not len(levels) else levels.min()[None]


def rows_of(clients: torch.Tensor | Sequence[int], among: torch.Tensor) -> torch.Tensor:
    """Return each client's position ``among`` some ids, or −1."""
    rows = {client: row for row, client in enumerate(among.tolist())}
    return torch.tensor([rows.get(int(client), -1) for client in clients], dtype=torch.int64)


class _DownlinkKey(Key):
    """A random key for the downlink's band, with the same positions but independent fading.

    With the uplink's fading, outage on the downlink would select strong uplinks, and so bias the
    gain of the server's estimate.
    """

    def child(self, *parts: str | int) -> Key:
        is_shared = parts[:1] == ("geometry",)
        return Key(self.seed, self.path[:-1] if is_shared else self.path).child(*parts)
