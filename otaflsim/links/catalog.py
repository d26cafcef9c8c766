"""The registry of the names that ``link.scheme`` takes, and the functions that build a link."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from otaflsim.core.errors import InputError, warn
from otaflsim.core.family import Family
from otaflsim.core.settings import BadKey, explain
from otaflsim.links.air_link import AirLink
from otaflsim.links.link import Link
from otaflsim.links.scheme import Scheme

SCHEMES: Family[Any] = Family(
    "scheme",
    Scheme,
    {
        "analog": "otaflsim.links.schemes.analog:Analog",
        "ideal": "otaflsim.links.ideal:Ideal",
        "digital": "otaflsim.links.digital:Digital",
        "inversion": "otaflsim.links.schemes.inversion:Inversion",
        "optimal-power": "otaflsim.links.schemes.optimal_power:OptimalPower",
        "full-power": "otaflsim.links.schemes.full_power:FullPower",
        "cotaf": "otaflsim.links.schemes.cotaf:Cotaf",
        "obda": "otaflsim.links.schemes.votes:Obda",
        "fsk-vote": "otaflsim.links.schemes.votes:FskVote",
        "blind": "otaflsim.links.schemes.blind:Blind",
        "beamforming": "otaflsim.links.schemes.beamforming:Beamforming",
        "mmse": "otaflsim.links.schemes.mmse:Mmse",
        "correlated-power": "otaflsim.links.schemes.correlated_power:CorrelatedPower",
        "biased-inversion": "otaflsim.links.schemes.biased_inversion:BiasedInversion",
        "reed": "otaflsim.links.schemes.reed:Reed",
        "balanced-numerals": "otaflsim.links.schemes.balanced_numerals:BalancedNumerals",
        "sumcomp": "otaflsim.links.schemes.sumcomp:SumComp",
    },
    other_bases=(Link,),
)


def make_link(table: Mapping[str, Any] | Link | Scheme | None = None) -> Link:
    """Build the link that a ``[link]`` table describes.

    The default is the ``analog`` scheme over Rayleigh fading.

    ```python
    link = otaflsim.make_link({"scheme": "inversion", "snr_db": 10, "channel": "rician"})
    ```
    """
    try:
        link = build_link({} if table is None else table)
    except ValidationError as error:
        raise explain(error, "link") from None
    except BadKey as error:
        raise InputError(f"link.{error.key}: {error}") from None
    except InputError as error:
        raise InputError(f"link: {error}") from None
    for message in link.cautions():
        warn(message)
    return link


def build_link(value: object) -> Link:
    """Build a link as `make_link` does, for use as a pydantic ``BeforeValidator``.

    Its errors name keys relative to the link's table.
    """
    if isinstance(value, Scheme):
        value = AirLink.holding(value, {})
    if isinstance(value, Link):
        name = SCHEMES.name_of(type(value.table_holders()[-1]))
        return value if value.scheme else value.model_copy(update={"scheme": name})
    chosen, table = SCHEMES.choose(value, "scheme")
    if issubclass(chosen, Scheme):
        return AirLink.holding(chosen, table)
    return chosen.model_validate(table)


def link_keys(scheme: str) -> set[str]:
    """Return the config keys that a link with this ``scheme`` accepts."""
    return SCHEMES.resolve(scheme).accepted_keys()
