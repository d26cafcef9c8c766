"""Links carry the clients' updates to the server, which estimates their mean.

A link also reports the error of that estimate, and its cost in airtime and energy.
"""

from otaflsim.channels.surface import Cascade
from otaflsim.links.air_link import AirLink
from otaflsim.links.attacks import Attack, DataAttack, Honest
from otaflsim.links.catalog import SCHEMES, build_link, link_keys, make_link
from otaflsim.links.compressors import Compressor
from otaflsim.links.link import Link
from otaflsim.links.plan import Csi, Plan
from otaflsim.links.quantisers import Quantiser
from otaflsim.links.reception import Reception, Signals
from otaflsim.links.round import Round
from otaflsim.links.rules import Rule
from otaflsim.links.schedulers import Scheduler, SchedulerCsi
from otaflsim.links.scheme import ArrayScheme, Scheme
from otaflsim.links.stages.quantising import SharedGrid
from otaflsim.links.state import LinkState
from otaflsim.links.uplink import Uplink

__all__ = [
    "SCHEMES",
    "AirLink",
    "ArrayScheme",
    "Attack",
    "Cascade",
    "Compressor",
    "Csi",
    "DataAttack",
    "Honest",
    "Link",
    "LinkState",
    "Plan",
    "Quantiser",
    "Reception",
    "Round",
    "Rule",
    "Scheduler",
    "SchedulerCsi",
    "Scheme",
    "SharedGrid",
    "Signals",
    "Uplink",
    "build_link",
    "link_keys",
    "make_link",
]
