"""The keys that every link has, their checks, and what follows from them."""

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
    """A built-in scheduler that has no keys stays a name."""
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
    """`Link` adds what a link does with them."""

    separable: ClassVar[bool] = False
    """Whether the server can tell the uploads apart."""

    scheme: str = ""
    """The name that selects this link."""
    bandwidth_hz: float = Field(15.36e6, gt=0)
    """Complex channel uses per second."""
    channel: Annotated[Channel, BeforeValidator(CHANNELS.build)] = Field(
        default_factory=lambda: CHANNELS.build({})
    )
    """The fading model."""
    scheduling: Annotated[str | Scheduler, BeforeValidator(_scheduling)] = "uniform"
    """Who takes part when not all do."""
    downlink: Annotated[Downlink, BeforeValidator(nothing_if_off)] = Field(default_factory=Downlink)
    """The server's broadcast."""
    compressor: Annotated[Compressor | None, BeforeValidator(partial(_optional, COMPRESSORS))] = (
        None
    )
    """Send fewer values than an upload has. A table without a name is ``rand-k``."""
    error_feedback: bool | None = None
    """Clients add to their next upload what compression, truncation or outage dropped. By default
    they do so under a biased compressor, such as ``top-k`` or ``projection``, or a biased
    quantiser."""
    power: Power | None = None
    """Watts and a noise floor, in place of ``snr_db`` or ``sigma_g``. True gains then count,
    so a statistical channel gets the default ``cell``."""
    cell: Cell | None = None
    """Place the clients, with path loss. Without ``power``, ``snr_db`` is that at the edge."""
    attack: Annotated[Attack | None, BeforeValidator(partial(_optional, ATTACKS))] = None
    """Byzantine clients. A table without a name is ``sign-flip``."""
    groups: Groups | None = None
    """Send in groups, whose means the server combines robustly."""

    @property
    def chosen_scheduler(self) -> Scheduler:
        return _named(self.scheduling) if isinstance(self.scheduling, str) else self.scheduling

    @property
    def link_budget(self) -> LinkBudget:
        needs_cell = self.power and not self.cell and self.channel.is_normalised
        return LinkBudget(self.channel, self.power, _USUAL_CELL if needs_cell else self.cell)

    def for_residuals(self) -> Self:
        """This link, for uploads that make up by themselves for whatever did not arrive.

        Nothing may then be scaled up, as under error feedback. Give it a state that forgets.
        """
        return self.model_copy(update={"error_feedback": True}) if self.compressor else self

    def grid(self, round: int = 0, population: int = 1) -> Grid:
        """What this link asks its channel for."""
        return Grid(self.bandwidth_hz, population=population, round=round)

    def compressed_size(self, d: int) -> int:
        """The real values that go on the air for an upload of d entries."""
        return compressed_size(self.compressor, d)

    @classmethod
    def accepted_keys(cls) -> set[str]:
        """The keys that this link's table may hold."""
        return set(cls.model_fields)

    def values_in_a_round(self, senders: int, d: int, population: int) -> int:
        """Estimate how many real values each round adds to the largest arrays of a batch."""
        return d * (senders if self.compressor or self.attack else 1) + senders

    def cautions(self) -> Iterator[str]:
        """A warning for each key that changes nothing, or that misleads without another."""
        budget = self.link_budget
        if budget.cell and not budget.power and "loss_1m_db" in changed_keys(budget.cell):
            yield "link.cell.loss_1m_db: has no effect without link.power; set that, or remove it"
        if self._feeds_back and not (self.compressor or self.drops_values):
            yield (
                f"link.error_feedback: {self.scheme or 'this scheme'} drops nothing that a client "
                "could send later, so it has no effect; add a link.compressor, or remove it"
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
        """Whether a larger upload counts for more, which is all that carries a weight."""
        return self.is_linear

    @property
    def learns_drops_late(self) -> bool:
        """Whether the clients learn what was not carried only once all have added their values."""
        return False

    @property
    def makes_samples(self) -> bool:
        return False

    @property
    def uplink_has_state(self) -> bool:
        """Whether the link remembers anything besides what its scheduler does."""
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
                f"under {self.compressor.name} each client has its own positions, which a sum in "
                "the air loses; use rand-k or projection, or the digital scheme",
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
    """The refusal of a ``key`` that is not among those ``accepted`` by the scheme ``owner``."""
    if key.lower() == "sigma_g":
        return f"only analog takes it; give {owner} an snr_db"
    if key.lower() in ("quantiser", "slot_uses"):
        problem = f"{owner} sends no packets of bits, as only digital does"
        return f'{problem}; remove it, or set link.scheme = "digital"'
    return f"not a key of {owner}; {suggest(key, accepted)}"


def unused_mu_h(scheme: str) -> str:
    """The warning for a link that sees only H/√E|H|²."""
    return (
        f"link.channel.mu_h: {scheme or 'this scheme'} normalises the channel's gain away, so it "
        "has no effect; remove it, and set the received power by link.snr_db"
    )


@cache
def _named(name: str) -> Scheduler:
    return SCHEDULERS.build(name)
