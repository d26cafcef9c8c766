"""The arguments of one `Link.aggregate` call, and the conversion of its result to their form."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from otaflsim.core.devices import as_typed
from otaflsim.core.errors import InputError, warn
from otaflsim.core.lazy import torch
from otaflsim.core.norms import norms
from otaflsim.links.arrays import as_arrays, as_rows
from otaflsim.links.layers import Layers, has_layers
from otaflsim.links.open_round import OpenRound
from otaflsim.links.reception import Reception
from otaflsim.links.transport import MAIN_STREAM
from otaflsim.links.uplink import Measured, Uplink
from otaflsim.links.weights import as_weights


class Aggregation:
    """The checked updates, client ids and weights of one call of `Link.aggregate`."""

    def __init__(
        self,
        updates: Any,
        clients: Sequence[int] | None = None,
        weights: Any = None,
        *,
        feeds_back: bool = False,
    ) -> None:
        self._layers = Layers(updates, in_one_order=feeds_back) if has_layers(updates) else None
        self._has_tensors = isinstance(updates, torch.Tensor)
        if self._layers:
            updates, self._has_tensors = self._layers.rows, self._layers.has_tensors
        self.rows = as_rows(updates)
        count = len(self.rows)
        self.ids = list(range(count)) if clients is None else [int(client) for client in clients]
        if len(self.ids) != count:
            raise InputError(
                f"clients: {len(self.ids)} ids for {count} rows of updates; give one id for each "
                "row"
            )
        self._row_of = {client: row for row, client in enumerate(self.ids)}
        self._weights, self._is_weighted = as_weights(weights, count), weights is not None
        pairs = list(zip(self.ids, self._weights.tolist(), strict=True))
        self.taking_part = [client for client, weight in pairs if weight]
        """The ids of the clients whose weight is not zero. The others are treated as absent."""

    def through(self, current: OpenRound, *, capture: bool) -> Reception:
        """Send the updates in the round ``current``, which was opened for those `taking_part`."""
        if current.needs_reports:
            # Who will send is not known yet, so the reports are relative to everyone's mean weight.
            reported = self._weighted(current.candidates, self.taking_part)
            current.report(current.candidates, norms(reported))
        if senders := current.senders:
            weights = self._weights_of(senders)
            current.add(senders, self._rows_of(senders), capture=capture, weights=weights)
        receptions = current.close(self._layers.integers.shape[1] if self._layers else 0)
        per_client = current.per_client(self.ids, receptions)
        reception = replace(receptions[MAIN_STREAM], per_client=per_client, state=current.state)

        shares = self._weights.new_zeros(0)
        if not senders:
            reception = replace(reception, estimate=self.rows.new_zeros(self.rows.shape[1]))
        elif self._layers:
            shares = self._weights.new_tensor(current.weights(senders))
            reception = self._rounded(reception, self._layers, senders)
        converted = reception if self._has_tensors else as_arrays(reception)
        if not self._layers:
            return converted
        integers = _rounded_mean(self._layers.integers[self._places(senders)], shares)
        return replace(converted, estimate=self._layers.restored(reception.estimate, integers))

    @property
    def is_plain(self) -> bool:
        """Whether the updates are plain rows [N, d], and not state dicts or lists of layers."""
        return self._layers is None

    def in_batch(self, open_uplink: Callable[..., Uplink]) -> Measured:
        """Send the rows of all participating clients in each round of a batch, and measure them."""
        senders = self.taking_part
        uplink = open_uplink(senders, self.rows.shape[1], weights=self._weights_of(senders))
        uplink.add(senders, self._rows_of(senders))
        return uplink.measure()

    def _weights_of(self, clients: list[int]) -> torch.Tensor | None:
        return self._weights[self._places(clients)] if self._is_weighted else None

    def _places(self, clients: list[int]) -> list[int]:
        return [self._row_of[client] for client in clients]

    def _rows_of(self, clients: list[int]) -> torch.Tensor:
        return self.rows if clients == self.ids else self.rows[self._places(clients)]

    def _weighted(self, clients: list[int], among: list[int]) -> torch.Tensor:
        """Scale each row of ``clients`` by its weight over the mean weight of ``among``."""
        factors = self._weights[self._places(clients)] / self._weights[self._places(among)].mean()
        rows = self._rows_of(clients).detach()
        rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
        return rows * factors.detach().to(rows)[:, None]

    def refuse_what_is_not_finite(self) -> None:
        # A sum is finite only if every term is, and costs one pass with no temporary.
        if math.isfinite(self.rows.detach().sum()):
            return
        for row in self._places(self.taking_part):
            if len(places := (~self.rows[row].isfinite()).nonzero()):
                entry = self._layers.name_at(int(places[0])) if self._layers else int(places[0])
                raise InputError(
                    f"updates[{row}][{entry!r}]: holds NaN or infinity, which would spoil the "
                    "estimate; find out why that client's training diverged, or leave it out"
                )

    @as_typed()
    def _rounded(self, reception: Reception, layers: Layers, senders: list[int]) -> Reception:
        """Round the estimate to each entry's own dtype, and compute its MSE and NMSE again."""
        estimate = layers.rounded(reception.estimate)
        if torch.equal(estimate, reception.estimate):
            return replace(reception, estimate=estimate)

        mean = self._weighted(senders, senders).mean(0)
        error, length = norms(torch.stack([estimate.detach() - mean, mean]).double()).tolist()
        if math.isfinite(reception.mse) and not math.isfinite(error):
            warn(
                "link: the estimate is not finite in the updates' type; give the updates in a "
                "wider one, such as float32"
            )
        ratio = error / length if length else (math.inf if error else 0.0)
        mse = error * error / len(mean)
        return replace(reception, estimate=estimate, mse=mse, nmse=ratio * ratio)


def _rounded_mean(integers: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
    """Return the weighted mean of ``integers`` [n, m], rounded half up; zero if nothing arrived."""
    if not shares.any():
        return integers.new_zeros(integers.shape[1])
    # Only the differences pass through floating point, which would round large values.
    differences = (integers - integers[0]).double()
    return integers[0] + (shares @ differences / shares.sum() + 0.5).floor().long()
