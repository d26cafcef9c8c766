"""Describes an inspected round in words: its verdict, and the notes on its page."""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd

from otaflsim.core.defaults import changed_keys
from otaflsim.experiments.replay import Replayed
from otaflsim.experiments.round_tables import WHOLE_UPLOAD
from otaflsim.experiments.tables import flatten
from otaflsim.links import AirLink, DataAttack, Link
from otaflsim.links.error_parts import has_own_physical_layer, pilots_meet_hardware
from otaflsim.links.metering import why_no_true_weights
from otaflsim.links.radio_link import RadioLink
from otaflsim.protocols.hierarchical import Hierarchical

_SMALL_DB = -20
_NOT_PARTS = ["entries", "signal", "cross", "mse"]
_CAUSES = {
    "attack": "the attack",
    "rule": "the groups' rule",
    "feedback": "the backlog of error feedback",
    "transmitter": "the clients' hardware",
    "interference": "the other cells' interference",
    "receiver": "the server's hardware",
}
_STATUSES = {"silent": "stayed silent", "outage": "in outage", "not chosen": "not chosen"}
_STATUSES |= {"late": "late", "computing": "still computing", "other cell": "in other cells"}


def link_line(replayed: Replayed) -> str:
    """Name the scheme, the keys that are not at their defaults, and what is assumed."""
    link = replayed.trainer.parties.link
    table, changed = flatten(link.to_table()), set(changed_keys(link)) - {"scheme"}
    keys = [
        f"{key} = {str(value).lower() if isinstance(value, bool) else value}"
        for key, value in table.items()
        if isinstance(value, str | int | float)
        and any(f"{key}.".startswith(f"{own}.") for own in changed)
    ]
    line = ", ".join([f"scheme = {link.scheme}", *keys])
    if replayed.sent and isinstance(link, RadioLink):
        line += f"; {link.uplink_assumptions(replayed.reception.snr_db)}"
    return line


def size_of_mean(errors: pd.DataFrame) -> str:
    """State the rms of the uploads' mean, which shows whether training was already diverging."""
    return f"The exact mean has an rms of {math.sqrt(errors['signal'].sum(skipna=False)):.3g}."


def verdict(errors: pd.DataFrame, link: Link) -> str:
    """State the NMSE and the largest part of the error in one line."""
    if errors.empty:
        return "Nobody was chosen or in time, so nothing was sent and the server stood still."
    total = errors.sum(skipna=False)
    parts, mse = total.drop(_NOT_PARTS, errors="ignore"), total["mse"]
    if not math.isfinite(mse):
        first = next((name for name in parts.index if not math.isfinite(parts[name])), "the sum")
        return f"The estimate is not finite. It overflows with {_CAUSES.get(first, first)}."
    if parts.empty or not mse:
        return "The estimate is the exact mean."
    largest = str(parts.idxmax())
    size = f"The MSE is {mse:.3g}"
    if 0 < total["signal"] < math.inf:
        nmse_db = 10 * (math.log10(mse) - math.log10(total["signal"]))
        size = f"The NMSE is {nmse_db:.1f} dB"
        size += ", so the error exceeds the mean" * (nmse_db > 0)
        size += ", so the error is small" * (nmse_db < _SMALL_DB)
    cause, share = _CAUSES.get(largest, largest), parts[largest] / mse
    if largest in ("transmitter", "receiver") and isinstance(link, AirLink):
        is_server = largest == "receiver"
        keys = [
            k
            for k in link.hardware.keys_that_need_samples
            if k.startswith("receiver.") == is_server
        ]
        cause += f" ({', '.join(keys)})"
    offset = ", which other parts partly cancel" if share > 1.1 else ""
    return f"{size}. The largest part is {cause}, at {share:.0%} of the error{offset}."


def senders(clients: pd.DataFrame) -> str:
    """Count who sent and who did not."""
    counts, sending = clients["status"].value_counts(), clients[clients["status"] == "sent"]
    text = f"{len(sending)} of {len(clients)} clients sent"
    if len(sending) and (share := sending["sent"].mean()) < 1:
        text += f", on {share:.0%} of their bins"
    others = [f"{counts[name]} {words}" for name, words in _STATUSES.items() if name in counts]
    if attackers := int(sending["attacker"].sum()):
        others.append(f"{attackers} of the senders attacked")
    text = "; ".join([text, *others]) + "."
    if "true_weight" in clients and np.isfinite(total := clients["true_weight"].sum(skipna=False)):
        wanted = clients["wanted_weight"].sum()
        text += f" Their true weights add up to {total:.2f}, where {wanted:.2g} is wanted."
    return text


def why_no_spectrum(link: Link) -> str:
    """Say why a link has no received waveform, or return an empty string if it has one."""
    if not isinstance(link, AirLink):
        return f"The {link.scheme} link forms no waveform."
    if link.groups:
        return "Each group has its own waveform."
    return "" if link.makes_samples else "Symbol fidelity forms no waveform."


def notes(replayed: Replayed, errors: pd.DataFrame, clients: pd.DataFrame) -> Iterator[str]:
    """Say what is left out for this link, and what its numbers mean."""
    link = replayed.trainer.parties.link
    if replayed.sent is None:
        return
    if isinstance(protocol := replayed.trainer.protocol, Hierarchical) and protocol.cells > 1:
        yield f"The errors are those of the round's last uplink, which is in cell {replayed.cell}."
    if not isinstance(link, RadioLink):
        yield "This link has no radio, so it has no gains, powers, noise or misalignment."
    elif not isinstance(link, AirLink):
        yield "Packets arrive whole or not at all, so the noise causes outage and no other error."
    if reason := why_no_true_weights(link):
        yield f"There are no true weights, as {reason}."
    elif link.compressor or link.attack or replayed.sent.slot.error_feedback:
        yield "A true weight is that of what a client sends, after feedback, attack or compression."
    if "true_weight" in clients and clients["true_weight"].isna().any():
        yield "A client whose values are all zero, or overflow, has no true weight."
    if "gain_db" in clients and clients["gain_db"].isna().any():
        yield "The surface is set for the senders, so the other clients have no channel gain."
    if isinstance(link.attack, DataAttack):
        yield "The attackers poison their data, so their uploads are part of the exact mean."
    elif link.attack and link.groups:
        yield "The attack's part is what is left after the groups' rule, with the rule's own bias."
    if link.compressor and replayed.sent.slot.error_feedback:
        yield "Compression counts what is dropped now, less what error feedback makes up for."
    if has_own_physical_layer(link):
        yield "Distortion is all that the plug-in's transport does, which cannot be split."
    elif isinstance(link, AirLink):
        yield from _of_the_air(link)
    if list(errors.index) == [WHOLE_UPLOAD]:
        yield "The upload does not follow the model's weights, so it is not split by layer."
    for name, reception in replayed.other_streams.items():
        yield f"The stream {name} is not shown. Its MSE is {reception.mse:.3g}."


def _of_the_air(link: AirLink) -> Iterator[str]:
    if not link.is_linear:
        yield (
            "Distortion is the error without noise. It holds the scheme's code, such as a vote, "
            "and the channel, which cannot be told apart. Noise is what the noise then changes."
        )
    elif pilots_meet_hardware(link):
        yield (
            "Distortion is the error without noise. The pilots pass the hardware too, so its "
            "part cannot be told from misalignment. Noise is what the noise then changes."
        )
    elif link.pilots:
        yield "The pilots' noise spoils the channel estimate, and so counts as misalignment."
    if link.impairments.interference:
        yield "Noise includes the impulsive interference."
    if link.privacy:
        yield "The channel's noise is also the privacy noise. Clipping is that to the clip norm."
