"""What a scheme is told and what it decides, and the packing that most schemes share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from otaflsim.core.errors import InputError
from otaflsim.core.lazy import torch


@dataclass(frozen=True)
class Csi:
    """What is known before anyone sends, on the CPU in double precision, with E|H|² = 1."""

    response: torch.Tensor
    """The estimate of H, complex [N, antennas, K]. The last axis is 1 under flat fading."""
    mean_power: torch.Tensor
    """[N]: each client's long-term mean of |`response`|²: 1 without path loss and pilots."""
    noise: float
    """Noise power per channel use, for a power budget of 1; 0 if ``sigma_g`` sets the noise."""
    bins: int
    """K."""
    rms: float
    """√E|H|² of the channel before it was scaled."""
    ids: torch.Tensor | None = None
    """[N]: the id of the client in each row."""
    round: int = 0
    """Counted from 0."""
    error_feedback: bool = False
    """Whether clients send later what they do not send now. The combiner is then for all N."""
    error: float = 0.0
    """The share of an estimate's power that is error, for a client of mean gain."""
    law: torch.Tensor | None = None
    """Draws of |H| [M], where a surface has changed its law from the channel's own."""


@dataclass(frozen=True)
class Plan:
    """The server receives Σ_a combiner[a]·(Σ_n H[n, a]·precoder[n]·symbol[n] + noise[a]).

    Either weight may also be a numpy array, or one number for all its entries.
    """

    precoder: torch.Tensor
    """[N, K] or [N, 1]. A mean square of 1 is a client's power budget."""
    combiner: torch.Tensor
    """[antennas, K] or [antennas, 1], with any division by N."""
    extras: dict[str, float] = field(default_factory=dict)
    """Diagnostics, passed on to `Reception.extras`."""


@dataclass(frozen=True)
class BlockWeights:
    """The precoders or the combiners of all of a transmission's soundings."""

    values: torch.Tensor
    """[clients or antennas, soundings, K or 1]."""
    every: int
    """The blocks that a sounding serves."""

    def of(self, rows: list[int]) -> BlockWeights:
        return replace(self, values=self.values[rows])

    def times(self, factors: torch.Tensor) -> BlockWeights:
        """With each row multiplied by its ``factors`` [rows, K or 1]."""
        return replace(self, values=self.values * factors[:, None])

    def apply(self, bins: torch.Tensor) -> torch.Tensor:
        """``bins`` [rows, blocks, K], weighted."""
        weights = self.values.to(bins)
        if weights.shape[1] > 1:
            weights = weights.repeat_interleave(self.every, 1)[:, : bins.shape[1]]
        return bins * weights


@dataclass(frozen=True)
class Plans:
    """A `Plan` for each sounding."""

    precoder: BlockWeights
    combiner: BlockWeights
    extras: dict[str, float]

    @classmethod
    def of(cls, plans: Sequence[Plan], every: int) -> Plans:
        precoder, combiner = (
            BlockWeights(torch.stack(torch.broadcast_tensors(*weights), 1), every)
            for weights in zip(*((plan.precoder, plan.combiner) for plan in plans), strict=True)
        )
        extras = plans[0].extras
        if len(plans) > 1:
            extras = {key: fmean(p.extras[key] for p in plans if key in p.extras) for key in extras}
        return cls(precoder, combiner, extras)


def checked(plan: object, csi: Csi) -> Plan:
    """What a scheme's ``plan`` returned, as complex double tensors of the right shapes."""
    if not isinstance(plan, Plan):
        found = "nothing" if plan is None else f"a {type(plan).__name__}"
        raise InputError(f"link.scheme: plan returned {found}; return Plan(precoder, combiner)")
    clients, antennas, _ = csi.response.shape
    return Plan(
        _weights(plan.precoder, "precoder", "clients", clients, csi.bins),
        _weights(plan.combiner, "combiner", "antennas", antennas, csi.bins),
        plan.extras,
    )


def check_power(plan: Plan) -> None:
    """Refuse a `checked` plan in which a client sends above its power budget."""
    power = float(plan.precoder.detach().abs().square().mean(1).max())
    if power > 1 + 1e-6:
        raise InputError(
            f"link.scheme: plan has a client send {10 * math.log10(power):.2g} dB above "
            "link.power.tx_dbm, which is a maximum; keep each precoder's mean square within 1, "
            "or set link.snr_db in place of link.power"
        )


def _weights(given: object, name: str, axis: str, rows: int, bins: int) -> torch.Tensor:
    try:
        weights = torch.as_tensor(given, dtype=torch.complex128, device="cpu")
    except (TypeError, ValueError) as error:
        raise InputError(f"link.scheme: plan's {name} is no tensor ({error}); give one") from None
    if weights.ndim == 0:
        return weights.expand(rows, 1)
    if weights.shape not in ((rows, 1), (rows, bins)):
        raise InputError(
            f"link.scheme: plan gave a {name} of shape {list(weights.shape)}; "
            f"give [{axis}, 1] or [{axis}, bins], here [{rows}, 1] or [{rows}, {bins}]"
        )
    return weights


def pack(values: torch.Tensor) -> torch.Tensor:
    """Real [..., d] to complex [..., ⌈d/2⌉]: entries 2i and 2i + 1 are symbol i's two parts."""
    padded = torch.cat([values, values.new_zeros(*values.shape[:-1], values.shape[-1] % 2)], -1)
    return torch.view_as_complex(padded.contiguous().unflatten(-1, (-1, 2)))


def unpack(symbols: torch.Tensor, d: int) -> torch.Tensor:
    """The inverse of `pack`."""
    return torch.view_as_real(symbols.resolve_conj()).flatten(-2)[..., :d]


def align(response: torch.Tensor) -> torch.Tensor:
    """exp(−j∠H), which turns a gain H into |H|."""
    return torch.exp(-1j * response.angle())
