"""The one-line summary of its modelling assumptions that a run prints."""

from collections.abc import Mapping, Sequence

from otaflsim.links.radio.budget import LinkBudget


def of_channel(budget: LinkBudget, snr_db: float, noise_key: str = "") -> str:
    """Describe the channel and its mean SNR in words.

    ``noise_key`` names the setting that fixes the noise, if that setting gives no fixed SNR.
    """
    channel, name = budget.propagation, budget.channel.name.rpartition(":")[2]
    loss = "with path loss" if channel.path_loss else "without path loss"
    source = f" ({noise_key}, on its first uploads)" if noise_key else ""
    if budget.power:
        source = f" ({budget.power.tx_dbm:g} dBm)"
    if budget.cell and budget.cell.points > 1:
        loss += f" to {budget.cell.points} access points"
    if speed := channel.clocked_speed:
        loss += f", at {speed:g} m/s"
    if correlation := channel.correlation:
        loss += f", with a correlation of {correlation:g} between rounds"
    return f"{name} channel {loss}; mean SNR {snr_db:.1f} dB{source}"


def of_radio(departures: Mapping[str, Sequence[str]]) -> str:
    """Describe in words which parts of the radio are ideal, and which are not.

    ``departures`` holds, for each part, the keys that make it less than ideal.
    """
    ideal = [part for part, keys in departures.items() if not keys]
    parts = [f"{part}: {', '.join(keys)}" for part, keys in departures.items() if keys]
    return "; ".join([*parts, *([f"ideal {', '.join(ideal)}"] if ideal else [])])
