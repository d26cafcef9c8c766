"""The step from channel estimates to precoders and combiners, which calls the scheme's `plan`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from otaflsim.channels.client_arrays import steered
from otaflsim.core.errors import InputError
from otaflsim.core.lazy import np, torch
from otaflsim.links.batch import stacked, unbatch
from otaflsim.links.beams import Steering
from otaflsim.links.chosen_gain import correction_from_old_estimates, expected_taps, with_gain
from otaflsim.links.coder import Coder
from otaflsim.links.costs import CUMULATIVE
from otaflsim.links.plan import Csi, Plan, checked
from otaflsim.links.radio.estimators import Estimate
from otaflsim.links.radio.radio import Radio, on_bins
from otaflsim.links.reception import METRICS
from otaflsim.links.round import id_tensor
from otaflsim.links.state import Memory
from otaflsim.links.transport import MAIN_STREAM, Extras, Slot
from otaflsim.waveforms import Frame


@dataclass(frozen=True)
class Planner:
    """Gives a scheme its `Csi`, checks the `Plan` that it returns, and keeps its state."""

    coder: Coder
    power_is_maximum: bool
    """Whether the power budget is a hard limit, which no client may exceed in any round."""
    uniform_gain: Callable[[], float] | None = None
    """A function that returns the gain that the estimate must keep. It is set if the senders were
    chosen for their channels."""
    chosen_by: Callable[[], Estimate] | None = None
    """A function that returns the channel estimates by which the senders were chosen. It is set if
    they have sent new pilots since."""

    def plan(
        self,
        radio: Radio,
        frame: Frame,
        estimate: Estimate,
        response: torch.Tensor,
        memory: Memory,
        levels: torch.Tensor | None,
    ) -> Plan:
        """Plan from one channel ``estimate``, whose frequency ``response`` on the bins is given."""
        slot, scheme, count = radio.slot, self.coder.scheme, len(radio.slot.senders)
        owner = state_owner(slot)
        is_batched = scheme.is_batched("plan")
        even = torch.full([count], 1 / count, dtype=torch.float64)
        csi = Csi(
            response,
            estimate.mean_power,
            radio.noise.level.power,
            frame.bins,
            radio.fading.rms,
            id_tensor(slot.senders),
            torch.from_numpy(np.array(slot.rounds))[:, None, None] if is_batched else 0,
            slot.error_feedback and scheme.defers_silent_bins,
            estimate.error,
            radio.fading.law,
            even if slot.weights is None else slot.weights.detach().clone(),
            memory.started(owner, scheme.start, slot.population) if scheme.remembers else {},
            radio.fading.channel,
            radio.fading.grid.of_any_client,
            self.power_is_maximum,
            None if levels is None else levels.to("cpu", torch.float64),
            slot.time,
        )
        steering = None
        if radio.fading.grid.client_antennas > 1:
            steering = Steering(scheme, csi, radio.fading)
            csi = steering.csi
        if is_batched:
            plan = checked(scheme.plan(csi), csi)
        else:
            plan = _joined([checked(scheme.plan(own), own) for own in _members(csi, slot.rounds)])

        for name in plan.extras.keys() & {*METRICS, *CUMULATIVE, "chosen"}:
            raise InputError(
                f"link.scheme: plan's extra {name!r} is one of the link's own; rename it"
            )
        if scheme.remembers:
            memory.replace(owner, csi.state if plan.state is None else plan.state, "plan")
        elif csi.state or plan.state:
            raise InputError(
                "link.scheme: plan gives a state, but the class keeps none; "
                "define start, and return the first state from it"
            )
        if self.power_is_maximum:
            _check_power(plan, csi, self.coder)
        plan = steering.plan(plan) if steering else plan
        if self.uniform_gain is None:
            return plan
        expected = expected_taps(estimate, radio.fading)
        if self.chosen_by and estimate.slope is not None:
            expected = expected + correction_from_old_estimates(
                self.chosen_by(), estimate, radio.fading, slot
            )
        expected = on_bins(expected, estimate.first_lag, frame)
        expected = steered(expected, steering.beams) if steering else expected
        return with_gain(plan, expected, self.uniform_gain())


def state_owner(slot: Slot) -> str:
    """Name the scheme's part of the link's state. Each stream has its own."""
    return "scheme" if slot.stream == MAIN_STREAM else f"scheme {slot.stream}"


def _members(csi: Csi, rounds: range) -> Iterator[Csi]:
    """Split a batch into rounds. Each has its own tensors, as a plug-in may work in place."""
    levels = [None] * len(rounds) if csi._levels is None else unbatch(csi._levels, len(rounds))
    for response, round, own in zip(csi.response, rounds, levels, strict=True):
        member = replace(csi, response=response, round=round, _levels=own)
        copies: dict[str, Any] = {
            k: v.clone() for k, v in vars(member).items() if torch.is_tensor(v)
        }
        yield replace(member, **copies)


def _joined(plans: Sequence[Plan]) -> Plan:
    """Join the plans of a batch's rounds."""
    precoder = stacked(torch.broadcast_tensors(*(plan.precoder for plan in plans)))
    combiner = stacked(torch.broadcast_tensors(*(plan.combiner for plan in plans)))
    extras: Extras = {
        name: torch.tensor(
            [float(p.extras.get(name, math.nan)) for p in plans], dtype=torch.float64
        )
        for name in dict.fromkeys(name for plan in plans for name in plan.extras)
    }
    return Plan(precoder, combiner, extras, plans[-1].state)


def mean_extras(plans: Sequence[Plan]) -> Extras:
    """Average the diagnostics over the soundings that have them."""
    extras = dict(plans[0].extras)
    for name in extras if len(plans) > 1 else ():
        each = [torch.as_tensor(p.extras[name]).double() for p in plans if name in p.extras]
        extras[name] = torch.stack(each).nanmean(0)
    return extras


def _check_power(plan: Plan, csi: Csi, coder: Coder) -> None:
    """Refuse a plan in which a client sends above its power budget."""
    power = plan.precoder.detach().abs().square().mean(-1)
    limit = "1"
    if coder.scheme.reads_levels:  # a quieter upload leaves room for a larger precoder
        limit = "(largest level/its own level)²"
        levels = csi.levels.detach()
        own = coder.scale(levels.reshape(-1, 1)).view_as(levels)
        power = power * (own / coder.scale(levels)[:, None]).square().nan_to_num()
    if (largest := float(power.max())) > 1 + 1e-6:
        raise InputError(
            f"link.scheme: plan has a client send {10 * math.log10(largest):.2g} dB above "
            "link.power.tx_dbm, which is a maximum; keep each precoder's mean square within "
            f"{limit}, or set link.snr_db in place of link.power"
        )
