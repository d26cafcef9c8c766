"""One stream of one round, fed a chunk of clients at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from otaflsim.core.devices import as_typed
from otaflsim.core.errors import InputError, warn
from otaflsim.core.lazy import torch
from otaflsim.core.norms import norms
from otaflsim.links.attackers import Attackers
from otaflsim.links.compression import Compression
from otaflsim.links.reception import Reception
from otaflsim.links.slots import Slots
from otaflsim.links.state import LinkState
from otaflsim.links.transport import RunningSum, in_row_order

_PIECE = 2**17


class Uplink:
    """Call `add` until every client has sent, in any order and any chunks, then `close`."""

    def __init__(
        self,
        compression: Compression,
        slots: Slots,
        attackers: Attackers | None,
        state: LinkState,
        d: int,
        bandwidth_hz: float,
        watts: float,
        factors: torch.Tensor | None,
        *,
        separate: bool,
    ) -> None:
        """``factors`` [N] multiply the uploads, which makes their mean a weighted one."""
        self.transmission, self._factors = slots.transmission, factors
        self._compression, self._slots, self._attackers = compression, slots, attackers
        self._state = state
        self._d, self._bandwidth_hz, self._separate = d, bandwidth_hz, separate
        self._joules_per_use = watts / bandwidth_hz
        self._rows = {client: row for row, client in enumerate(self.transmission.clients)}
        self._waiting = set(self._rows)
        self._exact = RunningSum()
        self._individual: dict[int, torch.Tensor] = {}

    @as_typed()
    def add(self, clients: Sequence[int], upload: torch.Tensor) -> None:
        """Send ``upload`` [n, d], a row for each of ``clients``. It is not modified or kept."""
        ids = [int(client) for client in clients]
        if upload.shape != (len(ids), self._d):
            wanted = [len(ids), self._d]
            raise InputError(f"updates: expected shape {wanted}, got {list(upload.shape)}")
        if not upload.is_floating_point():
            raise InputError(f"updates: expected real floating point, got {upload.dtype}; cast it")
        if len(set(ids)) < len(ids) or not self._waiting >= set(ids):
            raise InputError("clients: each client that the uplink was opened for sends once")
        self._waiting -= set(ids)
        self._dtype = upload.dtype
        upload = upload.to(torch.promote_types(upload.dtype, torch.float32))
        if self._factors is not None:
            factors = self._factors[[self._rows[client] for client in ids]]
            upload = upload * factors.to(upload)[:, None]
        self._exact.add_rows(upload.detach())

        upload = self._compression.with_errors(ids, upload)
        self._send(*(self._attackers.sift(ids, upload) if self._attackers else (ids, upload)))

    def weights(self, clients: Sequence[int]) -> list[float]:
        """What each of ``clients`` counts in a mean of values that travel with the uploads."""
        if self._factors is None:
            return self._slots.weights(list(clients))
        shares = self._shares.detach()
        shares = shares / shares.sum() if shares.any() else shares
        return shares[[self._rows[client] for client in clients]].tolist()

    @cached_property
    def _shares(self) -> torch.Tensor:
        """What each client's update counts [N] in the mean of the weighted uploads that arrive."""
        assert self._factors is not None
        return self._factors * self._factors.new_tensor(self._slots.weights(list(self._rows)))

    @as_typed()
    def close(self, side_values: int = 0) -> Reception:
        """Receive, charging for ``side_values`` exact real numbers from each client as well."""
        if self._waiting:
            missing = min(self._waiting)
            raise InputError(f"clients: client {missing} has not sent; add it before closing")
        for ids, due, forged in self._attackers.release() if self._attackers else ():
            self._send(ids, forged, due)
        arrival = self._slots.receive(side_values)
        estimate = arrival.estimate
        # After an outage, the server divides by the weight that arrived. Under error feedback it
        # must not, since the rest comes later.
        if self._factors is not None and not self.transmission.error_feedback:
            estimate = estimate / (self._shares.sum().to(estimate) if self._shares.any() else 1)
        estimate = estimate.to(self._dtype)

        charge, hertz = arrival.charge, self._bandwidth_hz
        joules = (torch.zeros_like(arrival.gain) + charge.energy) * self._joules_per_use
        state = self._slots.remember(self._state)
        return Reception(
            estimate,
            *self._error(estimate),
            arrival.snr_db,
            charge.channel_uses,
            airtime_seconds=charge.duration / hertz,
            energy=float(joules.sum()) + charge.others_energy * self._joules_per_use,
            extras=arrival.extras,
            signals=arrival.signals,
            individual=in_row_order(self._individual).to(self._dtype) if self._separate else None,
            per_client={
                "energy": joules,
                "snr_db": arrival.snr_db + 10 * arrival.gain.log10(),
                "sent": arrival.sent,
                "chosen": torch.ones_like(joules, dtype=torch.bool),
            },
            state=replace(
                state, clients=self._compression.memory, round=self.transmission.round + 1
            ),
        )

    def _send(self, ids: list[int], upload: torch.Tensor, due: torch.Tensor | None = None) -> None:
        for slot, own, (values, owed) in self._slots.sorted(ids, upload, due):
            assert values is not None
            if (decoded := slot.send(own, values, owed, separate=self._separate)) is not None:
                self._individual.update(zip(map(self._rows.__getitem__, own), decoded, strict=True))

    def _error(self, estimate: torch.Tensor) -> tuple[float, float]:
        """The MSE and the NMSE of what the caller gets, against the mean of what was given."""
        mean = self._exact.value / len(self._rows)
        pair = estimate.detach() - mean, mean
        error, length = torch.cat([_exact_norm(vector) for vector in pair]).tolist()
        if math.isfinite(length) and not math.isfinite(error):
            warn(
                f"link: the estimate is not finite in {self._dtype}, although the updates are; "
                "use a wider type, or check the scheme's plan in deep fades"
            )
        ratio = error / length if length else (math.inf if error else 0.0)
        return error * error / self._d, ratio * ratio


def _exact_norm(vector: torch.Tensor) -> torch.Tensor:
    """In float64, [1]. On a CPU it is widened a piece at a time, which stays in the cache."""
    pieces = vector.split(_PIECE) if vector.is_cpu else [vector]
    return norms(torch.cat([norms(piece.double()[None]) for piece in pieces])[None])
