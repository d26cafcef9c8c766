"""The uplinks of several runs that share a seed, sent as one transmission along the batch axis.

The runs have the same fading and the same noise draws, and each has its own noise level.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace

from otaflsim.channels.flat import FlatChannel
from otaflsim.core.defaults import changed_keys
from otaflsim.core.factored import Factored
from otaflsim.links.air_link import AirLink
from otaflsim.links.link import Link
from otaflsim.links.over_the_air import OverTheAir
from otaflsim.links.planning import Planner
from otaflsim.links.radio.noise import Noise, NoiseOfEach
from otaflsim.links.reception import Reception
from otaflsim.links.schemes.analog import Analog
from otaflsim.links.schemes.biased_inversion import BiasedInversion
from otaflsim.links.schemes.cotaf import Cotaf
from otaflsim.links.schemes.inversion import Inversion
from otaflsim.links.state import LinkState, Memory
from otaflsim.links.transport import Slot
from otaflsim.links.uplink import Uplink

_SCHEMES = Analog, Inversion, BiasedInversion, Cotaf  # whose plans do not read the noise
_NOISE_KEYS = {"snr_db", "sigma_g"}
_PLAIN_KEYS = {"scheme", "transceiver", "channel", "fidelity", "waveform", "bandwidth_hz"}


def kind_of(link: Link) -> str | None:
    """Return a string that is equal for links that can be sent in one batch, or None.

    Only the textbook link can be batched: flat fading, no path loss, no stages and no state.
    """
    if not isinstance(link, AirLink) or type(link.transceiver) not in _SCHEMES or link.has_state:
        return None
    plain = _PLAIN_KEYS | _NOISE_KEYS | type(link.transceiver).model_fields.keys()
    if not {key.partition(".")[0] for key in changed_keys(link)} <= plain:
        return None
    if not isinstance(link.channel, FlatChannel) or link.channel.path_loss or link.channel.varies:
        return None
    # Under ``snr_db`` the clients report their levels, and are charged for that.
    table = {key: value for key, value in link.to_table().items() if key not in _NOISE_KEYS}
    return repr((table, type(link.antenna_noise)))


def send_together(
    links: Sequence[Link], slot: Slot, chunks: Iterable[tuple[Sequence[int], Factored]]
) -> list[Reception | None]:
    """Send each chunk's uploads [links, n, d] over ``links`` of one kind, in a single round.

    A link whose error is not finite gets None. It then sends again alone, so that its own run gets
    the warning.
    """
    first, memory = links[0], Memory(LinkState())
    assert isinstance(first, AirLink)
    levels = NoiseOfEach([link.antenna_noise for link in links if isinstance(link, AirLink)])
    radio = replace(first.radio(slot), noise=Noise(levels, None))
    planner = Planner(first.coder, power_is_maximum=False)
    air = OverTheAir(planner, radio, first.cell_radio, memory, on_samples=first.makes_samples)
    uplink = Uplink(air, memory, first.bandwidth_hz, first.link_budget.watts)
    for clients, uploads in chunks:
        uplink.add_factored(clients, uploads)
    with warnings.catch_warnings(action="ignore"):
        return [each if math.isfinite(each.mse) else None for each in uplink.close_each()]
