"""One uplink stream of a round, which checks the uploads and measures the error and the costs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from otaflsim.core.devices import as_typed, refuse_apple_gpu
from otaflsim.core.errors import InputError, warn
from otaflsim.core.factored import Factored
from otaflsim.core.lazy import np, torch
from otaflsim.core.norms import norms
from otaflsim.links.batch import Rows, RunningSum, compact, take
from otaflsim.links.reception import Reception
from otaflsim.links.state import Memory
from otaflsim.links.transport import BatchReception, Extras, Transmission

_SHORT, _PIECE = 2**12, 2**17  # a short sum loses nothing in single precision


@dataclass(frozen=True)
class Measured:
    """A batch's receptions, measured against the exact mean."""

    received: BatchReception
    estimate: torch.Tensor
    """The estimate [batch, d], in the dtype of the uploads."""
    metrics: Extras
    """The numeric fields of a `Reception`, by name."""
    joules: torch.Tensor
    """Each sender's energy [batch, N] in joules."""


class Uplink:
    """An open uplink, which takes the uploads of one round and returns their `Reception`.

    Call `add` until every client has sent, in any order and in chunks of any size. Then call
    `close`.
    """

    def __init__(
        self, transmission: Transmission, memory: Memory, bandwidth_hz: float, watts: float
    ) -> None:
        self.slot, self._transmission, self._memory = transmission.slot, transmission, memory
        self._bandwidth_hz, self._joules_per_use = bandwidth_hz, watts / bandwidth_hz
        self._rows = {client: row for row, client in enumerate(self.slot.senders)}
        self._waiting, self._exact = set(self._rows), RunningSum()

    @as_typed()
    def add(self, clients: Sequence[int], upload: torch.Tensor) -> None:
        """Send ``upload`` [n, d], a row for each of ``clients``. It is not modified or kept."""
        refuse_apple_gpu("updates", upload)
        ids = [int(client) for client in clients]
        if upload.shape != (len(ids), self.slot.size):
            wanted = [len(ids), self.slot.size]
            raise InputError(f"updates: expected shape {wanted}, got {list(upload.shape)}")
        if not upload.is_floating_point():
            raise InputError(
                f"updates: expected real floating point, got {upload.dtype}; cast it to a float "
                "type"
            )
        if not ids:
            return
        self._dtype, rows = upload.dtype, self._take_turn(ids)
        values = upload.to(torch.promote_types(upload.dtype, torch.float32))[None]
        if (factors := self.slot.factors) is None:
            self._exact.add_rows(values.detach())
        else:
            self._exact.add_product(
                take(factors.detach()[None, None], rows, 2).to(values), values.detach()
            )
        self._transmission.add(rows, values)

    def add_factored(self, clients: Sequence[int], uploads: Factored) -> None:
        """Send factored uploads, forming them only if the transmission needs more than sums."""
        if not self._transmission.takes_factored:
            for place, formed in uploads.formed():
                self.add(clients[place], formed)
            return
        self._dtype, rows = uploads.norms.dtype, self._take_turn(list(clients))
        self._exact.add(self._transmission.add_factored(rows, uploads))

    def weights(self, clients: Sequence[int]) -> list[float]:
        """Return the weight of each of ``clients`` in a mean of the side values."""
        weights, delivered = self.slot.weights, self._transmission.delivered
        if weights is None and delivered is None:
            return [1 / len(self._rows)] * len(clients)
        shares = (
            torch.ones(len(self._rows), dtype=torch.float64)
            if weights is None
            else weights.detach()
        )
        shares = shares if delivered is None else shares * delivered[0]
        return (shares[[self._rows[client] for client in clients]] / (shares.sum() or 1)).tolist()

    def close(self, side_values: int = 0) -> Reception:
        """Finish the round, and return the server's `Reception`.

        Each client is also charged for sending ``side_values`` exact real numbers.
        """
        [reception] = self.close_each(side_values)
        return reception

    def close_each(self, side_values: int = 0) -> list[Reception]:
        """Finish a batch of several runs in one round, and return each run's `Reception`."""
        measured = self.measure(side_values)
        received, count = measured.received, len(measured.estimate)
        numbers, extras = (
            _by_member(named, count) for named in (measured.metrics, received.extras)
        )
        gain_db, chosen = (
            10 * received.gain[0].log10(),
            torch.ones(len(self._rows), dtype=torch.bool),
        )
        individual = None if received.individual is None else received.individual[0].to(self._dtype)
        state, sent = self._memory.state(self.slot.rounds.stop), received.sent[0]
        return [
            Reception(
                estimate,
                **own | {"channel_uses": int(own["channel_uses"])},  # type: ignore[arg-type]
                extras={name: value for name, value in more.items() if not math.isnan(value)},
                signals=received.signals,
                individual=individual,
                per_client={
                    "energy": joules,
                    "snr_db": gain_db + own["snr_db"],
                    "sent": sent,
                    "chosen": chosen,
                },
                state=state,
            )
            for estimate, joules, own, more in zip(
                (measured.estimate[i] for i in range(count)),
                measured.joules,
                numbers,
                extras,
                strict=True,
            )
        ]

    @as_typed()
    def measure(self, side_values: int = 0) -> Measured:
        """Finish a batch of any number of rounds, and measure its errors and its costs."""
        if self._waiting:
            missing = min(self._waiting)
            raise InputError(f"clients: client {missing} has not sent; add it before closing")
        received = self._transmission.close(side_values)
        estimate, charge = received.estimate.to(self._dtype), received.charge
        joules = (torch.zeros_like(received.gain) + charge.energy) * self._joules_per_use
        metrics = self._errors(estimate) | {
            "snr_db": received.snr_db,
            "channel_uses": charge.channel_uses,
            "airtime_seconds": charge.duration / self._bandwidth_hz,
            "energy": joules.sum(1) + charge.others_energy * self._joules_per_use,
        }
        return Measured(received, estimate, metrics, joules)

    @property
    def exact_mean(self) -> torch.Tensor:
        """The exact weighted mean [batch, d] of the uploads, once all have been added."""
        return self._exact.value.reshape(-1, self.slot.size) / len(self._rows)

    def _take_turn(self, ids: list[int]) -> Rows:
        if len(set(ids)) < len(ids) or not self._waiting >= set(ids):
            raise InputError(
                "clients: each client that the uplink was opened for sends once; remove any id "
                "that is repeated, has already sent or is not among them"
            )
        self._waiting -= set(ids)
        return compact([self._rows[client] for client in ids])

    def _errors(self, estimate: torch.Tensor) -> Extras:
        """Compute the MSE and the NMSE of ``estimate`` against the exact mean of the uploads."""
        mean = self.exact_mean
        lengths = torch.cat([_exact_norms(estimate.detach() - mean), _exact_norms(mean)]).cpu()
        error, length = np.split(lengths.numpy(), [len(estimate)])
        if np.isfinite(length).all() and not np.isfinite(error).all():
            warn(
                f"link: the estimate is not finite in {self._dtype}, although the updates are; "
                "use a wider type, or check the scheme's plan in deep fades"
            )
        with np.errstate(all="ignore"):
            mse, nmse = error**2 / self.slot.size, np.where(error == 0, 0, error / length) ** 2
        return {"mse": torch.from_numpy(mse), "nmse": torch.from_numpy(nmse)}


def _by_member(named: Extras, count: int) -> list[dict[str, float]]:
    """Split named values, each [batch] or one number for all, into one dict for each member."""
    columns = {k: v.flatten().tolist() if torch.is_tensor(v) else [v] for k, v in named.items()}
    return [{k: float(v[i % len(v)]) for k, v in columns.items()} for i in range(count)]


def _exact_norms(rows: torch.Tensor) -> torch.Tensor:
    """Compute norms as float64. A CPU widens only long rows, in pieces that fit its cache."""
    if rows.is_cpu and rows.shape[1] <= _SHORT:
        return norms(rows).double()
    if not rows.is_cpu or rows.shape[1] <= _PIECE:
        return norms(rows.double())
    return norms(torch.stack([norms(piece.double()) for piece in rows.split(_PIECE, 1)], 1))
