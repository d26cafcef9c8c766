"""The base classes of over-the-air schemes, with the steps in which schemes differ."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import Field, model_validator

from otaflsim.channels.base import Channel
from otaflsim.channels.surface import Cascade
from otaflsim.core.declarations import still_holds
from otaflsim.core.family import load_reference
from otaflsim.core.keys import Key
from otaflsim.core.lazy import np, torch
from otaflsim.core.norms import norms
from otaflsim.core.settings import Settings, Table, refuse_shadowing, suggest
from otaflsim.links.air_keys import AirKeys
from otaflsim.links.costs import Knowledge
from otaflsim.links.plan import Csi, Plan, pack, unpack
from otaflsim.links.stages.quantising import SharedGrid
from otaflsim.links.state import Tensors

GIVEN_KEYS, HOLDER_KEYS = "_given_keys", "_holder_keys"
"""The names of two attributes of a scheme. The first stores the link keys that were passed to the
scheme, and the second stores the keys of the link that holds it."""


class Scheme(Settings):
    """The part of an over-the-air link that chooses its precoder, its combiner and its symbols.

    A subclass must define `plan`. By default, entries 2i and 2i + 1 form one complex symbol. To
    send something else, also define `encode` and `decode`, and if needed `uses`, `level` and
    `scale`. To remember something between rounds, define `start`. The subclass's fields become
    further keys of ``[link]``.

    ``make_link(Mine(...))`` and ``Mine.parse(table)`` both return a link that holds the scheme, and
    both accept the link's own keys too. A scheme inside a link can read those keys as its
    attributes.
    """

    knows: ClassVar[Knowledge] = "each"
    """The channel knowledge that `plan` needs, and for which pilots are charged: ``each`` client's
    channel, only the ``sum`` of the channels, or ``nothing``."""
    reads_levels: ClassVar[bool] = False
    """Whether `plan` reads ``csi.levels``. The clients then report their levels before they send,
    and the reports are charged."""
    takes_batches: ClassVar[bool] = True
    """Set it to True in your class if the methods that you define there also accept many rounds at
    once, on a leading axis. `Link.simulate` is then faster. Such methods must not write into their
    arguments. A class that does not set it is called once for each round, with copies."""
    sends_linearly: ClassVar[bool] = True
    """Whether the uploads are packed into symbols unchanged, with the default scaling. It becomes
    False in a class that defines `encode`, `level` or `scale`."""
    codes_linearly: ClassVar[bool] = True
    """Whether the symbols are the entries themselves. It becomes False in a class that defines
    `encode` or `decode`."""
    defers_silent_bins: ClassVar[bool] = False
    """Whether error feedback may keep for later the values on bins where a client's precoder is 0.
    If ``csi.error_feedback`` is true, `plan` must then not scale up to make up for those bins. It
    becomes False in a subclass that defines `plan`, `encode` or `decode`."""
    decodes_each_antenna: ClassVar[bool] = False
    """Whether `decode` is called on each antenna's weighted symbols separately, as an energy
    detector needs. The server then averages the antennas' estimates instead of adding their
    signals."""
    codes_sizes: ClassVar[bool] = False
    """Whether the scheme estimates the mean although its symbols are not the entries themselves. A
    majority vote, for example, does not. If it is True, the scheme accepts weights."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if not still_holds(cls, "sends_linearly", ["encode", "level", "scale"]):
            cls.sends_linearly = False
        if not still_holds(cls, "codes_linearly", ["encode", "decode"]):
            cls.codes_linearly = False
        if not still_holds(cls, "defers_silent_bins", ["plan", "encode", "decode"]):
            cls.defers_silent_bins = False
        if not still_holds(cls, "closed_form_mse", ["plan", "decode"]):
            cls.closed_form_mse = Scheme.closed_form_mse  # type: ignore[method-assign]

    @classmethod
    def parse(cls, table: Any, prefix: str = "") -> Any:
        """Build the link that holds this scheme, from the keys of both."""
        # The link imports this module, and so is looked up only now.
        return load_reference("otaflsim.links.air_link:AirLink").parse_with(cls, table, prefix)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Copy the scheme. ``update`` may hold the link's keys too."""
        own, others = self.split_keys(update or {})
        waiting = {GIVEN_KEYS: vars(self).get(GIVEN_KEYS, {}) | others} if others else {}
        return super().model_copy(update=own | waiting, deep=deep)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            keys = vars(self).get(HOLDER_KEYS) or vars(self).get(GIVEN_KEYS, {})
            if name in keys:
                return keys[name]
            if name in AirKeys.model_fields or name in ("aggregate", "simulate", "open"):
                remedy = f"make_link({type(self).__name__}(...)) gives"
                raise AttributeError(f"{name} belongs to the link, which {remedy}")
            return super().__getattr__(name)

    def __eq__(self, other: object) -> bool:
        return super().__eq__(other) is True and vars(self).get(GIVEN_KEYS) == vars(other).get(
            GIVEN_KEYS
        )

    def __repr_args__(self) -> Iterable[tuple[str | None, Any]]:
        return [*super().__repr_args__(), *vars(self).get(GIVEN_KEYS, {}).items()]

    def start(self, population: int) -> Tensors:
        """Return the scheme's state before the first round. `plan` finds it in ``csi.state``."""
        return {}

    @abstractmethod
    def plan(self, csi: Csi) -> Plan:
        """Choose the round's precoder and combiner from the channel state information ``csi``."""

    def surface_phases(self, paths: Cascade) -> torch.Tensor | None:
        """Choose the phases [elements], in radians, of a surface whose phases are ``optimised``.

        It is called before `plan`. Return None to use the built-in search. It is also called once
        on each of up to 2,048 other channel draws, to measure the mean gain that the phases bring.
        """
        return None

    def uses(self, d: int) -> int:
        """Return the number of complex symbols that carry d entries."""
        return (d + 1) // 2

    def encode(self, upload: torch.Tensor, keys: Sequence[Key]) -> torch.Tensor:
        """Encode the uploads [n, d] as complex symbols [n, uses].

        ``keys`` holds a random key for each row.
        """
        return pack(upload)

    def decode(self, symbols: torch.Tensor, levels: torch.Tensor, d: int) -> torch.Tensor:
        """Decode the combined ``symbols`` [uses] into the estimate [d].

        ``levels`` [N] holds every client's `level`.
        """
        return unpack(symbols, d)

    def nearest_sum(self, symbols: torch.Tensor, senders: torch.Tensor) -> torch.Tensor:
        """Map the combined ``symbols`` [uses] to the nearest valid sums, before `decode`.

        By default they are returned unchanged. ``senders`` [uses] holds, for each symbol, the
        number of clients whose precoder was not 0.
        """
        return symbols

    def learn_from(self, state: Tensors, estimate: torch.Tensor, noise: float) -> Tensors:
        """Return the next state, from the last `Plan`'s ``state`` and the decoded ``estimate`` [d].

        ``noise`` is the variance that the receiver's noise has added to each entry. A class that
        defines this method must also define `start`.
        """
        return state

    @property
    def shared_grid(self) -> SharedGrid | None:
        """The quantisation grid that all uploads are rounded to, or None.

        With a grid, the scheme sees values in [−1, 1].
        """
        return None

    def level(self, upload: torch.Tensor) -> torch.Tensor:
        """Compute the levels [n] that the clients report exactly: by default, each upload's rms."""
        return norms(upload) / math.sqrt(upload.shape[-1])

    def scale(self, levels: torch.Tensor) -> torch.Tensor:
        """Compute the rms of symbols that use the whole power budget, from the clients' ``levels``.

        By default it is the rms of the largest upload's symbols.
        """
        return math.sqrt(2) * levels.amax(-1)

    # The link also reads the members below.

    @property
    def remembers(self) -> bool:
        return type(self).start is not Scheme.start

    @property
    def counts_senders(self) -> bool:
        return type(self).nearest_sum is not Scheme.nearest_sum

    @property
    def holds_uploads(self) -> bool:
        """Whether no upload can be sent before all clients have reported."""
        return self.reads_levels or self.shared_grid is not None

    @property
    def server_antennas(self) -> int:
        return 1

    def server_beam(self, csi: Csi) -> torch.Tensor | None:
        """Return the combiner [batch, antennas, K] that multi-antenna clients aim at, or None."""
        return None

    @property
    def fixed_noise(self) -> float | None:
        """The σ_g that sets the noise in place of the link's ``snr_db``, if one does."""
        return None

    @property
    def decodes_by_levels(self) -> bool:
        """Whether the server needs the clients' levels to scale the estimate or its noise."""
        return self.fixed_noise is None

    def is_batched(self, method: str) -> bool:
        """Return whether ``method`` accepts a leading axis over rounds."""
        return self.takes_batches and still_holds(type(self), "takes_batches", [method])

    def is_scaled_for_average_gain(self, link: AirKeys) -> bool:
        """Return whether the estimate is unbiased only for clients with typical fading.

        If so, and the senders were chosen for their channels, the link rescales the estimate to the
        gain that it has under uniform scheduling. The link also does that for a stateless plug-in
        whose combiner ignores the channels.
        """
        return False

    def nominal_gain(self, channel: Channel) -> float:
        """Return the estimate's mean gain under uniform scheduling, with known channels."""
        return 1.0

    def closed_form_mse(self, link: AirKeys, updates: np.ndarray) -> float | None:
        """Compute the MSE per entry under flat fading and Gaussian noise, if a formula is known."""
        return None

    @property
    def predicts_beams(self) -> bool:
        """Whether `closed_form_mse` takes ``link.client_antennas`` into account."""
        return False

    def check_link(self, link: AirKeys) -> None:
        """Raise `BadKey` for a key of the link that this scheme cannot work with."""

    @classmethod
    def accepted_keys(cls) -> set[str]:
        """Return the keys that the table of a link with this scheme may hold."""
        return AirKeys.accepted_keys() | cls.model_fields.keys()

    @classmethod
    def split_keys(cls, table: Mapping[str, Any]) -> tuple[Table, Table]:
        """Split a table into the scheme's keys and the link's. A key that both have is in both."""
        names = {name.lower() for name in cls.model_fields}
        own = {key: value for key, value in table.items() if str(key).lower() in names}
        shared = (
            key for key in table if key not in own or str(key).lower() in AirKeys.model_fields
        )
        return own, {key: table[key] for key in shared}

    @classmethod
    def _unknown_key(cls, key: str, table: Mapping[str, object]) -> str:
        return f"not a key of {cls.__name__}; {suggest(key, cls.accepted_keys())}"

    @model_validator(mode="wrap")
    @classmethod
    def _keep_link_keys(cls, table: object, handler: Any) -> Any:
        refuse_shadowing(cls, AirKeys)
        if not isinstance(table, Mapping):
            return handler(table)
        own, others = cls.split_keys(table)
        known = {key: v for key, v in others.items() if str(key).lower() in AirKeys.model_fields}
        scheme = handler(own | {key: v for key, v in others.items() if key not in known})
        if known:
            vars(scheme)[GIVEN_KEYS] = known
        return scheme


class ArrayScheme(Scheme):
    """A scheme whose server has several antennas, 16 unless ``antennas`` says otherwise."""

    antennas: int = Field(16, ge=1, le=1024)
    """The number of antennas at the server."""

    @property
    def server_antennas(self) -> int:
        return self.antennas
