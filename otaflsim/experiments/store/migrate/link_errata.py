"""Lists the settings under which the link of formats 1 and 2 gave wrong results."""

from collections.abc import Callable

from otaflsim.experiments.store.migrate.old import Old

_READ_CHANNELS = ("best-channel", "proportional-fair", "best-norm", "energy-queue")
_VOTES = ("obda", "fsk-vote")
_NO_TURNS = ("blind", "fsk-vote")


def _chose_by_channel(old: Old) -> bool:
    name, everyone = old.part("link.scheduling"), old.get("clients_per_round", 0) == old.population
    return name == "energy-queue" or (name in _READ_CHANNELS and not everyone)


def _grew_its_step(old: Old) -> bool:
    if old.scheme == "inversion":
        return _chose_by_channel(old) and not old.get("link.error_feedback")
    is_near = old.part("link.scheduling") == "cell-interior"
    return old.scheme in ("analog", "blind") and (is_near or _chose_by_channel(old))


def _estimated(old: Old) -> bool:
    return bool(old.get("link.impairments.csi_error")) or old.has("link.pilots")


def _had_a_prefix(old: Old) -> bool:
    asked = old.get("link.waveform.prefix") or old.get("link.impairments.timing")
    return bool(asked) or old.part("link.waveform") == "nr" or not old.is_flat


def _had_a_backlog(old: Old) -> bool:
    drops = old.has("link.compressor") or old.scheme in ("inversion", "cotaf", "beamforming")
    return bool(old.get("link.error_feedback")) and drops


def _had_dependent_rounds(old: Old) -> bool:
    remembers = old.get("link.error_feedback") or old.part("link.scheduling") == "energy-queue"
    return bool(remembers or old.get("link.channel.correlation"))


def lost_size_weights(old: Old) -> bool:
    """Return whether the link lost the weights of clients with different amounts of data."""
    is_bounded = old.has("link.privacy") or old.get("link.scaling", "largest") != "largest"
    is_robust = old.has("link.groups") and old.get("link.groups.rule.name") != "mean"
    has_outage = old.is_digital and (old.has("link.rate") or old.get("link.coding") == "nr")
    is_late = has_outage and old.get("link.error_feedback")
    loses = is_bounded or is_robust or is_late or old.scheme in _VOTES
    return bool(loses) and old.get("algorithm.weighting") == "size"


WRONG_LINKS: dict[str, Callable[[Old], object]] = {
    "its inversion was not held to power.tx_dbm": lambda old: (
        old.has("link.power") and old.get("link.budget") == "average"
    ),
    "the server received the clients' whole power": lambda old: (
        old.lacks_path_loss and old.get("link.power.tx_dbm", 23) > -20
    ),
    "its scheduler raised the step size": _grew_its_step,
    "its scheduler read the true channels": lambda old: (
        _chose_by_channel(old) and old.get("link.impairments.csi_error")
    ),
    "its scheduler did not see the surface": lambda old: (
        _chose_by_channel(old) and old.get("link.ris.phases") == "random"
    ),
    "no energy budget could bind on the ideal link": lambda old: (
        old.scheme == "ideal" and old.part("link.scheduling") == "energy-queue"
    ),
    "its surface was set from the true channels": lambda old: (
        old.get("link.ris.phases") == "optimised" and _estimated(old)
    ),
    "its ε did not cover the prefix": lambda old: old.has("link.privacy") and _had_a_prefix(old),
    "its digital link paid for no prefix": lambda old: old.is_digital and not old.is_flat,
    "the first round's scale cut off the remembered errors": lambda old: (
        old.get("link.scaling") == "first-round" and _had_a_backlog(old)
    ),
    "the projection took a vote's noise for that of the entries": lambda old: (
        old.scheme in _VOTES and old.part("link.compressor") == "projection"
    ),
    "its estimates did not age during the pilots' turns": lambda old: (
        old.get("link.channel.speed_mps") and old.is_over_the_air and old.scheme not in _NO_TURNS
    ),
    "its moving clients began every round on the same taps": lambda old: (
        old.get("link.channel.speed_mps") and old.get("link.channel.correlation") == 1
    ),
    "its transform precoding was shifted by half of its subcarriers": lambda old: (
        old.part("link.waveform") == "nr"
        and old.get("link.waveform.transform_precoding")
        and old.is_over_the_air
    ),
    "its mse_sem took the rounds as independent": lambda old: (
        not old.trains and _had_dependent_rounds(old)
    ),
}
