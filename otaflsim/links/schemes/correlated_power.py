"""Power control that uses the correlation between the uploads, after Zhang and Tao (2020)."""

from __future__ import annotations

import math
from typing import ClassVar

from pydantic import Field

from otaflsim.core.lazy import torch
from otaflsim.core.norms import norms
from otaflsim.links.plan import Csi, Plan, align, share_of
from otaflsim.links.scheme import Scheme
from otaflsim.links.state import Tensors

_MAX_SIMILARITY = 0.999
_TINY = 1e-300


class CorrelatedPower(Scheme):
    """Extends optimal-power so that strong clients make up for weak ones with similar uploads.

    It assumes symbols at the power budget with the pairwise correlation c. They arrive with the
    gains g_n, after the server's scale u. On each bin it minimises (1 − c)·Σ(g_n − 1)² + c·(Σg_n −
    N)² + σ²u². The estimate is biased.
    """

    reads_levels: ClassVar[bool] = True
    takes_batches: ClassVar[bool] = True

    similarity: float | None = Field(None, ge=0, le=_MAX_SIMILARITY)
    """The pairwise correlation c of the uploads, if it is known. By default it starts at 0, and is
    then measured from the last round's estimate."""

    @property
    def remembers(self) -> bool:
        return self.similarity is None

    def start(self, population: int) -> Tensors:
        if self.similarity is not None:
            return {}
        return {"similarity": torch.zeros(()).double(), "powers": torch.zeros(3).double()}

    def plan(self, csi: Csi) -> Plan:
        similarity = float(csi.state["similarity"]) if self.similarity is None else self.similarity
        response = csi.response[..., 0, :]
        gain, count = response.abs(), response.shape[-2]
        scale, aim = _optimal_scale_and_gain(gain.sort(dim=-2).values, similarity, csi.noise)
        amplitude = aim / (scale * gain).maximum(aim)
        extras = {"full_power": share_of(amplitude == 1), "similarity": similarity}
        if self.remembers:
            # Add up the estimate's mean square for independent uploads and for equal ones, and
            # count the soundings.
            terms = (amplitude * gain * (scale / count) * csi.levels[..., None]).detach()
            apart, alike = terms.square().sum(-2).mean(), terms.sum(-2).square().mean()
            csi.state["powers"] += torch.stack([apart, alike, torch.ones_like(alike)])
        return Plan(align(response) * amplitude, scale / count, extras)

    def learn_from(self, state: Tensors, estimate: torch.Tensor, noise: float) -> Tensors:
        """Measure c by solving mean square = (1 − c)·apart + c·alike + noise.

        ``apart`` and ``alike`` are the mean squares for independent and for equal uploads. A round
        with one sender says nothing about c.
        """
        apart, alike = (state["powers"][:2] / state["powers"][2]).tolist()
        power = float(norms(estimate).double().square()) / len(estimate) - noise
        if math.isfinite(power) and alike > apart * (1 + 1e-9):
            state["similarity"].fill_(
                min(max((power - apart) / (alike - apart), 0), _MAX_SIMILARITY)
            )
        state["powers"].zero_()
        return state


def _optimal_scale_and_gain(
    gain: torch.Tensor, c: float, noise: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Find u, and the gain that strong clients aim at, [..., 1, K], for sorted |H| [..., N, K].

    Row k has the best pair if the k weakest send at full power. The best of the rows whose aim the
    other clients can reach is the optimum.
    """
    count = gain.shape[-2]
    weak = torch.arange(1, count + 1).to(gain)[:, None]
    total, squares, strong = gain.cumsum(-2), gain.square().cumsum(-2), count - weak
    pull = c / (1 - c + c * strong)
    left = pull * (1 - c)  # what the strong clients leave of the weight on the common error
    divisor = (1 - c) * squares + left * total.square() + noise
    scale = (1 - c + left * weak) * total / divisor.clamp_min(_TINY)
    aim = 1 + pull * (weak - scale * total)
    error = (1 - c + left * weak) * (weak - scale * total)
    is_reached = (aim <= scale * gain.roll(-1, -2)) | (strong == 0)
    best = error.where(is_reached, math.inf).argmin(-2, keepdim=True)
    return scale.gather(-2, best), aim.gather(-2, best)
