"""The keys of ``[link.downlink]``, their defaults and their checks."""

from __future__ import annotations

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from otaflsim.core.settings import BadKey, Settings
from otaflsim.links.radio.budget import Power
from otaflsim.links.radio.noise import Decibels

_USUAL_SNR_DB, _USUAL_BITS, _USUAL_THRESHOLD, _USUAL_PERIOD = 20.0, 8, 0.1, 10
_ONLY_OF = {"bits": "digital", "rate": "digital", "whole_every": "analog"}


class Downlink(Settings):
    """The downlink, on which the server broadcasts to the clients.

    With a ``scheme``, it has fading and takes time.
    """

    snr_db: Decibels | None = None
    """The downlink's SNR in dB. Without a ``scheme``, it is the mean square of the values over each
    client's noise variance per entry, and by default there is no noise. With a ``scheme``, it is a
    client's mean SNR, defined as ``link.snr_db`` is, and the default is 20."""
    scheme: Literal["analog", "digital"] | None = None
    """How the values are sent. ``analog`` sends them uncoded. ``digital`` quantises them, and sends
    them at a rate that every listening client can decode."""
    tx_dbm: Annotated[float, Field(ge=-200, le=100)] | None = None
    """The server's transmit power in dBm. It needs ``link.power``, and replaces ``snr_db``. By
    default it equals a client's power."""
    threshold: Annotated[float, Field(ge=0, le=10)] | None = None
    """A client whose downlink |H|² is below this fraction of its own mean takes no part in the
    round. The default is 0.1, which keeps the mean error and the mean time finite. It is 0 if
    ``rate`` already bounds them."""
    send: Literal["model", "difference"] | None = None
    """What the server sends: the ``model`` itself, which is the default, or its ``difference`` from
    the last broadcast. A client that missed the last broadcast gets the whole model."""
    whole_every: Annotated[int, Field(ge=1, le=1000)] | None = None
    """The number of rounds after which all clients get the whole model again, because the noise of
    analog differences accumulates. The default is 10."""
    bits: Annotated[int, Field(ge=1, le=32)] | None = None
    """The number of bits per entry under the ``digital`` scheme. The values are rounded as on the
    digital uplink. The default is 8."""
    rate: Annotated[float, Field(gt=0, le=100)] | None = None
    """A fixed rate in bits per channel use, under the ``digital`` scheme. A client whose channel
    cannot support it takes no part in the round. By default the server uses the rate of the weakest
    listening client."""

    @property
    def is_perfect(self) -> bool:
        """Whether every client has the server's values exactly, and at once."""
        return self.snr_db is None and self.scheme is None

    @property
    def sends_differences(self) -> bool:
        return self.send == "difference"

    @property
    def nominal_snr_db(self) -> float:
        """The value of ``snr_db``, or its default under a ``scheme``."""
        return _USUAL_SNR_DB if self.snr_db is None else self.snr_db

    @property
    def least_gain(self) -> float:
        """The value of ``threshold``, or its default."""
        usual = _USUAL_THRESHOLD if self.rate is None else 0.0
        return usual if self.threshold is None else self.threshold

    @property
    def period(self) -> int:
        """The value of ``whole_every``, or its default."""
        return self.whole_every or _USUAL_PERIOD

    @property
    def entry_bits(self) -> int:
        """The value of ``bits``, or its default."""
        return self.bits or _USUAL_BITS

    def server_power(self, clients: Power | None) -> Power | None:
        """Return ``link.power``, with the server's watts in place of the clients'."""
        if clients and self.tx_dbm is not None:
            return clients.model_copy(update={"tx_dbm": self.tx_dbm})
        return clients

    def describe(self, clients: Power | None) -> str:
        """Describe the downlink in words, for a run's stated assumptions."""
        if not self.scheme:
            return "perfect downlink" if self.is_perfect else f"downlink at {self.snr_db:g} dB"
        power = self.server_power(clients)
        level = f"{power.tx_dbm:g} dBm" if power else f"{self.nominal_snr_db:g} dB"
        what = " of differences" * self.sends_differences
        return f"{self.scheme} downlink{what} at {level}, with ideal channel knowledge and hardware"

    def check(self, link: Settings) -> None:
        """Raise `BadKey`, naming a key of ``link``, if this downlink conflicts with it."""
        power = getattr(link, "power", None)
        if self.tx_dbm is not None and not power:
            problem = "needs the noise floor of link.power"
            raise BadKey(
                "downlink.tx_dbm", f"{problem}; set link.power, or use link.downlink.snr_db instead"
            )
        if not self.scheme:
            return
        if power and self.snr_db is not None:
            problem = "link.power sets the noise already"
            raise BadKey("downlink.snr_db", f"{problem}; set link.downlink.tx_dbm instead")
        unknown = {
            "ris": "the surface is set for the uplink's channels, and its paths in the downlink's "
            "band are not modelled",
            "neighbours": "the other cells' servers would interfere at each client, over paths "
            "that are not modelled",
        }
        for key, problem in unknown.items():
            if getattr(link, key, None):
                raise BadKey("downlink.scheme", f"{problem}; remove either this key or link.{key}")

    @model_validator(mode="after")
    def _refuse_unused_keys(self) -> Self:
        for key in ("tx_dbm", "threshold", "send", *_ONLY_OF):
            schemes = [_ONLY_OF[key]] if key in _ONLY_OF else ["analog", "digital"]
            if getattr(self, key) is not None and self.scheme not in schemes:
                wanted = " or ".join(f'"{scheme}"' for scheme in schemes)
                raise BadKey(key, f"has no effect unless scheme = {wanted}; set that, or remove it")
        if self.whole_every and not self.sends_differences:
            raise BadKey("whole_every", 'has no effect unless send = "difference"; set that too')
        if self.bits == 1 and self.sends_differences:
            problem = (
                "with one bit the quantisation error is larger than the difference that is sent, "
                "so errors would grow"
            )
            raise BadKey("bits", f"{problem}; use 2 or more")
        return self
