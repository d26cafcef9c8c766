"""RF front ends, which model how a radio's hardware distorts its samples."""

from otaflsim.core.family import Family
from otaflsim.frontends.base import Burst, FrontEnd

__all__ = ["FRONT_ENDS", "Burst", "FrontEnd"]

FRONT_ENDS: Family[FrontEnd] = Family(
    "front end",
    FrontEnd,
    {
        "rapp": "otaflsim.frontends.rapp:Rapp",
        "phase-noise": "otaflsim.frontends.phase_noise:PhaseNoise",
        "iq": "otaflsim.frontends.iq:IqImbalance",
        "adc": "otaflsim.frontends.adc:Adc",
    },
)
