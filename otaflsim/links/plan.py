"""A scheme's input `Csi` and output `Plan`, and the packing of entries into complex symbols."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from otaflsim.channels.base import CHANNELS, Channel, Grid
from otaflsim.core.errors import InputError
from otaflsim.core.lazy import torch
from otaflsim.links.batch import Rows, take
from otaflsim.links.state import Tensors


@dataclass(frozen=True)
class Csi:
    """The channel state information from which a scheme plans, before any client sends.

    Its tensors are on the CPU, in double precision. The channel is normalised to E|H|² = 1. N is
    the number of senders, and K is the number of bins (subcarriers).
    """

    response: torch.Tensor
    """The estimate of H, complex [N, antennas, K]. The last axis has length 1 under flat fading."""
    mean_power: torch.Tensor
    """Each client's long-term mean of |`response`|², [N]. It is 1 without path loss and pilots."""
    noise: float
    """The noise power per channel use, for a power budget of 1. It is 0 if ``sigma_g`` sets the
    noise."""
    bins: int
    """The number of bins, K."""
    rms: float
    """The channel's √E|H|² before it was normalised."""
    ids: torch.Tensor | None = None
    """The id of the client in each row, [N]."""
    round: Any = 0
    """The round's index, an int counted from 0. For a scheme that `takes_batches` it is a tensor
    [batch, 1, 1]."""
    error_feedback: bool = False
    """Whether clients send in a later round what they do not send now. The combiner should then
    divide by all N clients, including the silent ones."""
    error: float = 0.0
    """The fraction of the channel estimate's power that is estimation error, for a client of mean
    gain."""
    law: torch.Tensor | None = None
    """Samples of |H|, [M], if a reconfigurable surface or the clients' beams have changed its
    distribution. Otherwise it is None."""
    weights: torch.Tensor | None = None
    """The coefficients [N] of the sum that the server wants. Each is 1/N unless the mean is
    weighted. The clients have applied them already, so a plan should still aim at the plain
    mean."""
    state: Tensors = field(default_factory=dict)
    """The scheme's own tensors, from `Scheme.start` or the last `Plan.state`. What `plan` writes
    here is kept."""
    channel: Channel = field(default_factory=lambda: CHANNELS.build({}))
    """The fading model, from which a scheme can read long-term statistics."""
    grid: Grid = field(default_factory=Grid)
    """The band and the antennas at which ``channel`` is sampled."""
    power_is_maximum: bool = False
    """Whether the power budget is a hard limit in every round, as it is under ``link.power``."""
    _levels: torch.Tensor | None = None
    time: float | None = None
    """The time in seconds on the simulated clock at which the slot begins, or None without a
    clock."""

    @property
    def levels(self) -> torch.Tensor:
        """Each client's `Scheme.level` [N], which is the rms of the values that it will send."""
        if self._levels is None:
            raise InputError(
                "link.scheme: plan reads csi.levels, which the clients did not report; put "
                "reads_levels = True in its class, which also charges for the reports"
            )
        return self._levels


@dataclass(frozen=True)
class Plan:
    """The precoder and the combiner that a scheme chooses for a round.

    The server receives Σ_a combiner[a]·(Σ_n H[n, a]·precoder[n]·symbol[n] + noise[a]), for antennas
    a and clients n. Either weight may also be a numpy array, or one number for all its entries.
    """

    precoder: torch.Tensor
    """The clients' transmit weights, [N, K] or [N, 1]. With a mean square of 1, the largest upload
    is sent at the power budget."""
    combiner: torch.Tensor
    """The server's receive weights, [antennas, K] or [antennas, 1]. They include any division by
    N."""
    extras: dict[str, Any] = field(default_factory=dict)
    """Named numbers that are passed on to `Reception.extras`."""
    state: Tensors | None = None
    """The scheme's next state. If it is None, ``csi.state`` is kept."""


@dataclass(frozen=True)
class BlockWeights:
    """The precoders or the combiners of a transmission, with one set for each channel sounding."""

    values: torch.Tensor
    """The weights [..., clients or antennas, soundings, K or 1]."""
    every: int
    """The number of blocks for which one sounding's weights are used."""

    def of(self, rows: Rows) -> BlockWeights:
        return BlockWeights(take(self.values, rows, -3), self.every)

    def times(self, factors: torch.Tensor) -> BlockWeights:
        """Multiply each row by its ``factors`` [..., rows, K or 1]."""
        return BlockWeights(self.values * factors.unsqueeze(-2), self.every)

    def counted(self) -> BlockWeights:
        """Count the rows that are not 0 on each bin, which gives a single row."""
        return BlockWeights((self.values != 0).double().sum(-3, keepdim=True), self.every)

    def apply(self, bins: torch.Tensor) -> torch.Tensor:
        """Multiply ``bins`` [..., rows, blocks, K] by the weights of each block."""
        weights = self.values.to(bins)
        if weights.shape[-2] > 1:
            weights = weights.repeat_interleave(self.every, -2)[..., : bins.shape[-2], :]
        return bins * weights


def checked(plan: object, csi: Csi) -> Plan:
    """Convert what a scheme's ``plan`` returned to complex doubles, and check their shapes."""
    if not isinstance(plan, Plan):
        found = "nothing" if plan is None else f"a {type(plan).__name__}"
        raise InputError(f"link.scheme: plan returned {found}; return Plan(precoder, combiner)")
    *batch, clients, antennas, _ = csi.response.shape
    return replace(
        plan,
        precoder=_weights(plan.precoder, "precoder", "clients", batch, clients, csi.bins),
        combiner=_weights(plan.combiner, "combiner", "antennas", batch, antennas, csi.bins),
    )


def _weights(
    given: object, name: str, axis: str, batch: list[int], rows: int, bins: int
) -> torch.Tensor:
    try:
        weights = torch.as_tensor(given, dtype=torch.complex128, device="cpu")
    except (TypeError, ValueError) as error:
        raise InputError(
            f"link.scheme: plan's {name} is no tensor ({error}); give a tensor, a numpy array or "
            "a number"
        ) from None
    weights = weights.expand(rows, 1) if weights.ndim == 0 else weights
    is_for_the_batch = [*weights.shape[:-2]] in ([], batch, [1] * len(batch))
    if weights.shape[-2:] not in ((rows, 1), (rows, bins)) or not is_for_the_batch:
        raise InputError(
            f"link.scheme: plan gave a {name} of shape {list(weights.shape)}; "
            f"give [{axis}, 1] or [{axis}, bins], here [{rows}, 1] or [{rows}, {bins}]"
        )
    return weights[None] if batch and weights.ndim == 2 else weights


def pack(values: torch.Tensor) -> torch.Tensor:
    """Pack real values [..., d] into complex symbols [..., ⌈d/2⌉].

    Entries 2i and 2i + 1 become the real and imaginary parts of symbol i.
    """
    padded = torch.cat([values, values.new_zeros(*values.shape[:-1], values.shape[-1] % 2)], -1)
    return torch.view_as_complex(padded.contiguous().unflatten(-1, (-1, 2)))


def unpack(symbols: torch.Tensor, d: int) -> torch.Tensor:
    """Unpack complex symbols [..., ⌈d/2⌉] into real values [..., d], which inverts `pack`."""
    return torch.view_as_real(symbols.resolve_conj()).flatten(-2)[..., :d]


def align(response: torch.Tensor) -> torch.Tensor:
    """Return exp(−j∠H), the phase rotation that turns a gain H into |H|."""
    return (response.sgn() + (response == 0)).conj_physical()


def share_of(bins: torch.Tensor) -> torch.Tensor | float:
    """Compute the fraction of true values in a mask [N, K], or in each round of [batch, N, K]."""
    share = bins.double().mean((-2, -1))
    return share if share.ndim else float(share)
