"""The results of a round: the `Reception`, and the `Signals` that it can capture."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from otaflsim.core.lazy import torch
from otaflsim.links.plan import BlockWeights
from otaflsim.links.state import LinkState
from otaflsim.waveforms import Frame

METRICS = ("mse", "nmse", "snr_db", "channel_uses", "airtime_seconds", "energy")


@dataclass(frozen=True)
class ReceiverPlan:
    """What the server knows before a round's payload arrives, and needs in order to decode it."""

    frame: Frame
    combiner: BlockWeights
    """The combiner, which applies to samples that have been divided by `rms`."""
    rms: float
    """The channel's √E|H|²."""
    levels: torch.Tensor
    """The level [N] that the server assumes for each client."""
    noise: float
    """The variance that the receiver's noise adds to a decoded value."""
    error_feedback: bool
    is_interleaved: bool = False
    senders: BlockWeights | None = None
    """The number of clients on each bin, if the scheme's decisions use it."""
    span: float = 1.0
    """The unit of the decoded values, if the uploads were rounded to a shared grid."""


@dataclass(frozen=True)
class Signals:
    """One round's baseband samples, in the units of the symbols.

    ``rx`` is each ``tx`` convolved with its ``gains``, summed over clients, plus ``noise``.
    Arrays are complex, and are tensors or numpy arrays as the updates were. Where clients have M
    antennas, ``tx``, ``gains`` and ``precoder`` have N·M rows, and client n's antenna m is n·M + m.
    """

    tx: Any
    """The waveform that each client radiates, [N, samples]. It includes precoding, hardware
    distortion and synchronisation errors."""
    rx: Any
    """The waveform that arrives at each of the server's antennas, [antennas, samples]."""
    noise: Any
    """The noise and the interference in ``rx``, [antennas, samples]."""
    gains: Any
    """The channel taps [N, antennas, L] at the start of the round. They are ``oversampling``
    samples apart."""
    first_lag: int
    """The delay of tap 0, in units of the tap spacing."""
    sample_rate: float
    """The sample rate in Hz, which is the bandwidth times the oversampling."""
    frame: Frame
    """The layout of the blocks. ``frame.matched_filter(rx, count)`` returns the symbols."""
    output: Any = None
    """The waveform ``rx`` after the receiver's front ends, [antennas, samples]."""
    precoder: Any = None
    """The precoder [N, K or 1], as planned at the start of the round."""
    scale: float = 1.0
    """The rms of symbols that use the whole power budget."""
    receiver: ReceiverPlan | None = None
    """What the server needs in order to decode ``output``."""
    beams: Any = None
    """Each client's unit-norm beam [N, M, K or 1], if clients have several antennas. ``precoder``
    includes it as a factor."""


@dataclass(frozen=True)
class Reception:
    """The server's estimate of the mean of the clients' updates, with its error and its cost."""

    estimate: Any
    """The estimate. It has the form of one client's update, with the same keys, shapes, dtypes and
    devices."""
    mse: float
    """The mean squared error per real entry, against the exact weighted mean of the chosen clients'
    updates. It is NaN if no client was chosen."""
    nmse: float
    """The normalised MSE: ``mse`` divided by the mean square of the exact mean."""
    snr_db: float
    """The SNR in dB: the mean received power over the noise power per channel use, for a client
    that sends at its power budget."""
    channel_uses: int
    """The number of complex symbols of payload and side information."""
    airtime_seconds: float
    """The duration of the uplink in seconds. It counts ``channel_uses``, and also pilots, prefixes
    and padding."""
    energy: float
    """The energy in joules that all clients radiate together. Without ``power``, each client's
    power budget is taken as 1 W."""
    extras: dict[str, float] = field(default_factory=dict)
    """Further measurements that only some links report, by name."""
    signals: Signals | None = None
    """The round's baseband samples, if it was sent with ``capture=True``."""
    individual: Any = None
    """Each client's decoded upload [N, d], if the round was opened with ``separate=True``."""
    per_client: dict[str, Any] = field(default_factory=dict)
    """Four arrays [N], with a value for each client. ``chosen`` says whether the scheduler chose
    it. ``energy`` is in joules. ``snr_db`` includes this round's fading, and is NaN if the client
    was not chosen. ``sent`` is the fraction of its symbols that the client sent."""
    state: LinkState = field(default_factory=LinkState)
    """The link's state after this round. Pass it to the next round as ``state``."""
