"""Checks that the simulated clock runs forwards, and that the channel can follow it."""

from __future__ import annotations

from numbers import Real

from otaflsim.channels.base import Channel, Grid
from otaflsim.core.errors import InputError

MAX_SECONDS = 10**9
"""The latest time allowed. Up to it, a double holds the phase of a 1 kHz Doppler shift to a
thousandth of a radian."""
REMEDY = (
    "turn a clock on, with [devices] or protocol.round_seconds in a run, or with time= in aggregate"
)


def checked_time(time: object, earliest: float | None, name: str = "time") -> float | None:
    """Return ``time`` as a float in seconds, or None if it is None.

    Raise `InputError` if it is not a number from 0 to `MAX_SECONDS`, or lies before ``earliest``.
    """
    if time is None:
        return None
    if isinstance(time, bool) or not isinstance(time, Real) or not 0 <= float(time) <= MAX_SECONDS:
        raise InputError(f"{name}: give seconds from 0 to {MAX_SECONDS:,}, got {time!r}")
    if earliest is not None and float(time) < earliest:
        raise InputError(
            f"{name}: runs backwards, from the state's {earliest!r} s to {float(time)!r} s; give "
            "a later time, or start from link.start()"
        )
    return float(time)


def check_channel(channel: Channel, has_clock: bool) -> None:
    """Raise `InputError` where the channel's speed, its ``correlation`` and the clock disagree."""
    if not (channel.varies or (has_clock and channel.follows_clock)):
        return
    if not has_clock:
        if channel.correlation == 1:
            raise InputError(
                "link.channel.correlation: 1 would put moving clients back on the same taps in "
                f"every round; lower it, or remove it and {REMEDY}"
            )
        return
    if not channel.follows_clock:
        raise InputError(
            "link.channel: its Doppler shifts hold only within one round's draw, so it cannot "
            "follow a clock; remove its speed, or use a channel such as rayleigh, tdl or umi"
        )
    if channel.correlation:
        raise InputError(
            "link.channel.correlation: under a clock, fading between rounds follows from "
            "speed_mps; remove one of the two"
        )
    if not channel.has_common_distribution and channel.metres_moved(Grid(time=1.0)):
        raise InputError(
            f"link.cell: {channel.name} fixes each client's walls, line of sight and clusters "
            "where it is dropped, so the clients cannot move; give link.cell.distances_m, or use "
            "tdl or cdl"
        )
