"""The config keys that every link has, their checks, and the properties that follow from them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, model_validator

from otaflsim.channels.base import CHANNELS, Channel, Grid
from otaflsim.channels.cell import Cell
from otaflsim.core.defaults import changed_keys
from otaflsim.core.errors import InputError
from otaflsim.core.family import Family
from otaflsim.core.settings import BadKey, Settings, nothing_if_off, refuse_shadowing, suggest
from otaflsim.links.attacks import ATTACKS, Attack
from otaflsim.links.compressors import COMPRESSORS, Compressor
from otaflsim.links.downlink import Downlink
from otaflsim.links.radio.budget import LinkBudget, Power
from otaflsim.links.schedulers import SCHEDULERS, Scheduler
from otaflsim.links.schedulers.base import NO_DISTANCES
from otaflsim.links.stages.compression import compressed_size, needs_feedback
from otaflsim.links.stages.groups import Groups

_OVER_THE_AIR_KEYS = (
    *("scaling", "interleave", "packing", "transmitter", "receiver"),
    *("impairments", "median_clip", "privacy"),
)
_USUAL_CELL = Cell()


def _scheduling(value: object) -> str | Scheduler:
    """Build a scheduler from its config. A built-in one that has no keys is kept as its name."""
    scheduler = SCHEDULERS.build(value)
    is_bare = scheduler.name in SCHEDULERS.builtin and type(scheduler).model_fields.keys() == {
        "name"
    }
    return scheduler.name if is_bare else scheduler


def _optional(family: Family[Any], value: object) -> Any:
    name = value.get("name") if isinstance(value, Mapping) else value
    if name is not None and str(name).lower() in ("none", "off", "false"):
        raise InputError(f"to switch it off, set link.{family.noun} = false")
    return family.build_optional(value)


class CommonKeys(Settings):
    """The config keys that every link has. The subclass `Link` adds the methods that send."""

    separable: ClassVar[bool] = False
    """Whether the server receives each upload separately, and not only their sum."""

    scheme: str = ""
    """The name of the uplink scheme."""
    bandwidth_hz: float = Field(15.36e6, gt=0)
    """The bandwidth in Hz, which is the number of complex channel uses per second."""
    channel: Annotated[Channel, BeforeValidator(CHANNELS.build)] = Field(
        default_factory=lambda: CHANNELS.build({})
    )
    """The model of the fading channel between the clients and the server."""
    scheduling: Annotated[str | Scheduler, BeforeValidator(_scheduling)] = "uniform"
    """The scheduler, which chooses the clients of a round when not all of them take part."""
    downlink: Annotated[Downlink, BeforeValidator(nothing_if_off)] = Field(default_factory=Downlink)
    """The model of the downlink, on which the server broadcasts to the clients."""
    compressor: Annotated[Compressor | None, BeforeValidator(partial(_optional, COMPRESSORS))] = (
        None
    )
    """The compressor, with which a client sends fewer values than its upload has. A table without a
    name selects ``rand-k``."""
    error_feedback: bool | None = None
    """Whether each client adds to its next upload what compression, truncation or outage dropped
    from this one. By default it is on under a biased compressor, such as ``top-k`` or
    ``projection``, and under a biased quantiser."""
    power: Power | None = None
    """The transmit power and the noise floor in physical units, which replace ``snr_db`` or
    ``sigma_g``. The SNR then depends on the absolute channel gains, so a statistical channel gets
    the default ``cell`` for its path loss."""
    cell: Cell | None = None
    """The cell in which the clients are placed, which gives each a path loss. Without ``power``,
    ``snr_db`` is the SNR at the edge of the cell."""
    attack: Annotated[Attack | None, BeforeValidator(partial(_optional, ATTACKS))] = None
    """The attack that Byzantine clients make. A table without a name selects ``sign-flip``."""
    groups: Groups | None = None
    """Robust aggregation. The clients send in groups, and the server combines the groups' means by
    a robust rule."""

    @property
    def chosen_scheduler(self) -> Scheduler:
        return _named(self.scheduling) if isinstance(self.scheduling, str) else self.scheduling

    @property
    def link_budget(self) -> LinkBudget:
        needs_cell = self.power and not self.cell and self.channel.is_normalised
        return LinkBudget(self.channel, self.power, _USUAL_CELL if needs_cell else self.cell)

    def for_residuals(self) -> Self:
        """Return this link as set up for uploads that already include what did not arrive earlier.

        The compressor must then not rescale what it keeps, just as under error feedback. Give the
        returned link a state that forgets the clients' errors.
        """
        return self.model_copy(update={"error_feedback": True}) if self.compressor else self

    def grid(self, round: int = 0, population: int = 1) -> Grid:
        """Return the `Grid` (band, antennas and round) on which the channel is sampled."""
        return Grid(self.bandwidth_hz, population=population, round=round)

    def compressed_size(self, d: int) -> int:
        """Return the number of real values that are sent for an upload of d entries."""
        return compressed_size(self.compressor, d)

    @classmethod
    def accepted_keys(cls) -> set[str]:
        """Return the keys that this link's table may hold."""
        return set(cls.model_fields)

    def values_in_a_round(self, senders: int, d: int, population: int) -> int:
        """Estimate how many real values each round adds to the largest arrays of a batch."""
        return d * (senders if self.compressor or self.attack else 1) + senders

    def cautions(self) -> Iterator[str]:
        """Yield a warning for each key that has no effect, or that misleads without another key."""
        budget = self.link_budget
        if budget.cell and not budget.power and "loss_1m_db" in changed_keys(budget.cell):
            yield "link.cell.loss_1m_db: has no effect without link.power; set that, or remove it"
        if self._feeds_back and not (self.compressor or self.drops_values):
            yield (
                f"link.error_feedback: {self.scheme or 'this scheme'} drops nothing that a client "
                "could send later, so error feedback has no effect; add a link.compressor, or "
                "remove the key"
            )

    @property
    def drops_values(self) -> bool:
        """Whether a client may know that the radio did not carry all of its values."""
        return False

    @property
    def is_linear(self) -> bool:
        """Whether the values are sent as they are, so that the estimate is a sum of them."""
        return True

    @property
    def carries_weights(self) -> bool:
        """Whether a larger upload counts for more in the estimate, which a weighted mean needs."""
        return self.is_linear

    @property
    def learns_drops_late(self) -> bool:
        """Whether clients learn which values were dropped only after all have sent."""
        return False

    @property
    def makes_samples(self) -> bool:
        return False

    @property
    def uplink_has_state(self) -> bool:
        """Whether the link keeps any state between rounds, apart from its scheduler's."""
        return self._feeds_back

    @property
    def has_state(self) -> bool:
        """Whether a round depends on earlier ones."""
        return self.uplink_has_state or not self.chosen_scheduler.stateless

    @property
    def _feeds_back(self) -> bool:
        if self.error_feedback is None:
            return bool(self.compressor and needs_feedback(self.compressor))
        return self.error_feedback

    @model_validator(mode="before")
    @classmethod
    def _refuse_shadowed_keys(cls, table: object) -> object:
        refuse_shadowing(cls)
        return table

    @model_validator(mode="after")
    def _refuse_indices_in_a_sum(self) -> Self:
        if self.compressor and self.compressor.has_own_indices and not self.separable:
            raise BadKey(
                "compressor",
                f"under {self.compressor.name} each client has its own positions, which are lost "
                "when the signals add up in the air; use rand-k or projection, or the digital "
                "scheme",
            )
        return self

    @model_validator(mode="after")
    def _check_downlink(self) -> Self:
        self.downlink.check(self)
        return self

    @model_validator(mode="after")
    def _check_geometry(self) -> Self:
        budget = self.link_budget
        if budget.cell and self.cell is None and "cell" in self.model_fields_set:
            problem = "link.power needs path loss, and this channel has none of its own"
            raise BadKey("cell", f"{problem}; leave the cell on, or set link.snr_db instead")
        if budget.is_set:
            self.channel.check_link_budget(budget.cell, is_absolute=bool(budget.power))
        if self.chosen_scheduler.reads_distances and not budget.propagation.has_distances:
            raise BadKey("scheduling", NO_DISTANCES)
        return self

    @classmethod
    def _unknown_key(cls, key: str, table: Mapping[str, object]) -> str:
        owner = table.get("scheme") or cls.__name__
        if key.lower() in _OVER_THE_AIR_KEYS:
            reason = f"{owner} forms no samples and adds nothing in the air"
            return f"only the over-the-air schemes take it, as {reason}; remove it"
        return not_a_key(key, owner, cls.accepted_keys())


def not_a_key(key: str, owner: object, accepted: set[str]) -> str:
    """Return the error message for a ``key`` that the scheme ``owner`` does not accept."""
    if key.lower() == "sigma_g":
        return f"only analog takes it; give {owner} an snr_db instead"
    if key.lower() in ("quantiser", "slot_uses"):
        problem = f"{owner} sends no packets of bits, as only digital does"
        return f'{problem}; remove it, or set link.scheme = "digital"'
    return f"not a key of {owner}; {suggest(key, accepted)}"


def unused_mu_h(scheme: str) -> str:
    """Return the warning that ``mu_h`` has no effect on a scheme that sees only H/√E|H|²."""
    return (
        f"link.channel.mu_h: {scheme or 'this scheme'} normalises the channel's gain away, so "
        "this key has no effect; remove it, and set the received power by link.snr_db"
    )


@cache
def _named(name: str) -> Scheduler:
    return SCHEDULERS.build(name)
