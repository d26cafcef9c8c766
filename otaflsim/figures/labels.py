"""Names keys and metrics for axes and legends, in mathematics that matplotlib and LaTeX read."""

import math
from collections.abc import Callable, Mapping, Sequence

from otaflsim.core.family import reference_file
from otaflsim.figures import digits, units
from otaflsim.figures.cells import number

Escape = Callable[[object], str]
"""A function that makes a user's text safe for one medium, such as LaTeX."""

SCORES = {"accuracy": "accuracy", "test_nmse": "NMSE", "test_loss": "loss"}
"""Maps each score to its word in a label. A run's main score is the first of these that it has."""
_VARIANTS = {
    "": "Test {}",
    "_unadapted": "Test {} before adaptation",
    "_validation": "Validation {}",
    "_selected": "Test {}, best validation round",
    "_selected_pooled": "Test {}, pooled, best validation round",
    "_mean": "Test {}, mean over clients",
    "_pooled": "Test {}, all samples pooled",
    "_worst_decile": "Test {}, worst decile of clients",
    "_new": "Test {} of new clients",
    "_unadapted_new": "Unadapted test {} of new clients",
}
METRICS = {
    "round": "Communication round",
    **{
        score + ending: label.format(word)
        for score, word in SCORES.items()
        for ending, label in _VARIANTS.items()
    },
    "accuracy_majority": "Majority-class accuracy",
    "loss": "Training loss",
    "grad_norm": "Gradient norm",
    "mse": "Aggregation MSE",
    "nmse": "Normalised aggregation MSE",
    "snr_db": "SNR (dB)",
    "channel_uses": "Channel uses",
    "airtime_seconds": "Airtime (s)",
    "energy": "Transmit energy",
    "elapsed_seconds": "Elapsed time (s)",
    "downlink_seconds": "Downlink time (s)",
    "compute_energy": "Computing energy (J)",
    "total_energy": "Total energy (J)",
    "late": "Share of late clients",
    "staleness": "Mean staleness in server steps",
    "alive": "Share of clients with energy left",
    "train_seconds": "Running time (s)",
    "mean_squared_gradient": r"Mean $\|\nabla F\|^2$",
}
OPTIONAL_COSTS = {
    **dict.fromkeys(["elapsed_seconds", "compute_energy", "total_energy"], "a [devices] table"),
    "downlink_seconds": "a link.downlink.scheme",
}
"""The costs that only some runs log, each with what a run needs for it."""
COSTS = ("round", "channel_uses", "airtime_seconds", "energy", "train_seconds", *OPTIONAL_COSTS)
TUNED = "tuned"
"""The value shown for a key that each seed tuned. It also names the column with the grids."""

# Maps a key's ending to its name on an axis, its symbol in a legend, and its unit. The first match
# is used.
_KEYS = {
    "downlink.snr_db": ("Downlink SNR", "Downlink SNR", "dB"),
    "downlink.tx_dbm": ("Server's transmit power", "Server's power", "dBm"),
    "downlink.bits": ("Downlink bits per entry", "Downlink bits", ""),
    "downlink.rate": ("Downlink bits per channel use", "Downlink rate", ""),
    "downlink.threshold": ("Downlink outage threshold", "Downlink threshold", ""),
    "downlink.whole_every": ("Rounds between whole models", "Rounds per whole model", ""),
    "mu_h": (r"Fading mean $\mu_h$", r"$\mu_h$", ""),
    "sigma_h": (r"Fading deviation $\sigma_h$", r"$\sigma_h$", ""),
    "sigma_g": (r"Noise deviation $\sigma_g$", r"$\sigma_g$", ""),
    "algorithm.alpha": (r"Inner step size $\alpha$", r"$\alpha$", ""),
    "algorithm.beta": (r"Outer step size $\beta$", r"$\beta$", ""),
    "learning_rate": ("Learning rate", "Learning rate", ""),
    "samples_per_client": ("Training samples of a client", "Samples", ""),
    "gamma": (r"$\gamma$", r"$\gamma$", ""),
    "concentration": ("Dirichlet concentration Dir", "Dir", ""),
    "snr_db": ("SNR", "SNR", "dB"),
    "clip_db": ("Clipping level", "Clipping", "dB"),
    "bandwidth_hz": ("Bandwidth", "$B$", "Hz"),
    "clients": ("Clients $N$", "$N$", ""),
    "clients_per_round": ("Clients per round", "Clients per round", ""),
    "rounds": ("Rounds $T$", "$T$", ""),
    "antennas": ("Receive antennas", "Antennas", ""),
    "adc.bits": ("Converter's bits", "ADC bits", ""),
    "tx_dbm": ("Transmit power", "Power", "dBm"),
    "cell.radius_m": ("Cell radius", "Cell radius", "m"),
    "scheduling.radius_m": ("Scheduling radius", "Radius", "m"),
    "backoff_db": ("Amplifier back-off", "Back-off", "dB"),
    "linewidth_hz": ("Oscillator linewidth", "Linewidth", "Hz"),
    "pilots.uses": ("Pilot symbols per tap", "Pilots", ""),
    "pilots.every": ("Blocks between soundings", "Blocks per sounding", ""),
    "bits": ("Bits per entry", "Bits", ""),
    "slot_uses": ("Channel uses in a slot", "Slot", ""),
    "compressor.measurements": ("Measurements per entry $m/d$", "$m/d$", ""),
    "batch_size": ("Batch size", "Batch", ""),
    "csi_error": ("Channel estimation error", "CSI error", ""),
    "cfo": ("Carrier frequency offset", "CFO", ""),
    "heterogeneity": ("Heterogeneity", "Heterogeneity", ""),
    "cycles_per_sample": ("Cycles per sample", "Cycles per sample", ""),
    "clock_hz": ("Processor clock", "Clock", "Hz"),
    "devices.jitter": ("Jitter of the computing time", "Jitter", ""),
    "devices.capacitance": ("Switched capacitance", "Capacitance", ""),
    "battery_joules": ("Battery", "Battery", "J"),
    "deadline_seconds": ("Deadline", "Deadline", "s"),
    "protocol.first": ("Clients awaited", "Clients awaited", ""),
    "round_seconds": ("Least time between rounds", "Round time", "s"),
    "protocol.size": ("Buffer size", "Buffer", ""),
    "staleness_exponent": ("Staleness exponent", "Staleness exponent", ""),
    "protocol.cells": ("Cells", "Cells", ""),
    "edge_rounds": ("Edge rounds", "Edge rounds", ""),
    "protocol.band": ("Use of the band", "Band", ""),
    "csi_age_seconds": ("Age of the channel estimate", "CSI age", "s"),
    "speed_mps": ("Speed", "Speed", "m/s"),
    "access_points": ("Access points", "Access points", ""),
}
# A legend shows the values of these keys without the key's name.
_NAMING = {
    "label": "Case",
    "source": "Source",
    "downlink.scheme": "Downlink",
    "downlink.send": "Downlink sends",
    "scheme": "Scheme",
    "protocol.name": "Protocol",
    "algorithm.name": "Algorithm",
    "link.scheduling": "Scheduler",
    "scheduling.name": "Scheduler",
    "compressor.name": "Compressor",
    "channel.name": "Channel",
    "waveform.name": "Waveform",
    "model.name": "Model",
    "optimizer.name": "Optimiser",
    "data.name": "Data set",
}
_METRIC_UNITS = {"snr_db": "dB", "compute_energy": "J", "total_energy": "J"}
_METRIC_UNITS |= {cost: "s" for cost in COSTS if cost.endswith("_seconds")}
_SUFFIX_UNITS = {"_db": "dB", "_dbm": "dBm", "_hz": "Hz", "_m": "m", "_seconds": "s"}
_SUFFIX_UNITS |= {"_mps": "m/s", "_joules": "J"}
_AMPLITUDES = ("mu_h", "sigma_h", "sigma_g", "grad_norm")


def _spelt(words: str) -> dict[str, str]:
    return {word.lower(): word for word in words.split()}


# Maps a key's ending to its built-in values, spelt as papers write them.
_PROPER = {
    "algorithm.name": _spelt(
        "FOMAML MAML FedSGD MetaVers Local FedAvg LG-FedAvg pFedMe FedProto Per-FedAvg pFedHN "
        "pFedGP FedPer FedRep kNN-Per FedBABU FedOpt FedBN Ditto FedEM Fed-Distill"
    ),
    "protocol.name": _spelt("Synchronous Buffered Hierarchical"),
    "downlink.scheme": {"analog": "Analog downlink", "digital": "Digital downlink"},
    "downlink.send": {"model": "Whole model", "difference": "Differences"},
    "scheme": _spelt("Analog Ideal Digital COTAF OBDA Blind Beamforming MMSE")
    | {"inversion": "Channel inversion", "fsk-vote": "FSK vote"}
    | {"optimal-power": "Optimal power", "full-power": "Full power"}
    | {"correlated-power": "Correlated power", "biased-inversion": "Biased inversion"}
    | {"reed": "REED", "sumcomp": "SumComp", "balanced-numerals": "Balanced numerals"},
    "optimizer.name": _spelt("SGD Adam ADOTA"),
    "channel.name": _spelt("Rayleigh Constant Nakagami Rician Multipath TDL CDL UMi UMa RMa Sionna")
    | {"sionna-rayleigh": "Rayleigh (Sionna)", "raytraced": "Ray-traced", "trace": "Trace"},
    "waveform.name": _spelt("OFDM Cosine Walsh RRC Chirp DFT-s-OFDM NR"),
    "model.name": _spelt("CNN MLP LeNet Conv4 ResNet18") | {"cnn1d": "1-D CNN"},
    "data.name": _spelt("MNIST Fashion-MNIST EMNIST miniImageNet Sinusoids Demodulation Omniglot")
    | {"mnist5k": "MNIST-5k", "cifar10": "CIFAR-10", "cifar100": "CIFAR-100"}
    | {"cinic10": "CINIC-10"},
}


def is_accuracy(metric: str) -> bool:
    """Return whether the metric is a fraction from 0 to 1, of which more is better."""
    return metric.startswith("accuracy")


def is_share(metric: str) -> bool:
    """Return whether the metric is a fraction from 0 to 1."""
    return is_accuracy(metric) or metric in ("late", "alive")


def score_of(metric: str) -> str | None:
    """Return the entry of `SCORES` of which the metric is a variant, or None."""
    return next((s for s in SCORES if metric in METRICS and metric.startswith(s)), None)


def metric_title(name: str, escape: Escape) -> str:
    """Return a metric's title. Unlike `title`, it never mistakes a user's metric for a key."""
    own = name.removesuffix("_new")
    return METRICS.get(name) or escape(own) + " of new clients" * (own != name)


def _ending(key: str, endings: Sequence[str]) -> str | None:
    return next((ending for ending in endings if f".{key}".endswith(f".{ending}")), None)


def title(name: str, escape: Escape) -> str:
    """Return the heading of an axis or column that shows a key or metric."""
    if ending := _ending(name, list(_KEYS)):
        words, _, unit = _KEYS[ending]
        return f"{words} ({unit})" if unit else words
    if ending := _ending(name, list(_NAMING)):
        return _NAMING[ending]
    return METRICS.get(name) or escape(name)


def symbol(key: str, escape: Escape) -> str:
    """Return the symbol of a key, which stands before the equals sign in a legend."""
    ending = _ending(key, list(_KEYS))
    return _KEYS[ending][1] if ending else escape(key)


def unit_of(name: str, *, is_key: bool) -> str:
    """Return the unit of a key or metric, or an empty string if it has none that is known."""
    suffixed = next((unit for end, unit in _SUFFIX_UNITS.items() if name.endswith(end)), "")
    if name.lower().endswith(("(db)", "(dbm)")):
        return "dBm" if name.lower().endswith("m)") else "dB"
    return suffixed if is_key or suffixed.startswith("dB") else _METRIC_UNITS.get(name, "")


def is_name(key: str) -> bool:
    """Return whether the key chooses a part, and so implies the keys that only that part takes."""
    return _ending(key, [*_NAMING, "name", "partition", "experiment"]) is not None


def is_amplitude(name: str) -> bool:
    """Return whether the key or metric is an amplitude, whose square is a power."""
    return _ending(name, _AMPLITUDES) is not None


def with_unit(words: str, own: str, unit: str) -> str:
    """Return the title ``words``, with ``unit`` in place of its ``own`` unit."""
    return words if unit == own else f"{words.removesuffix(f' ({own})')} ({unit})"


def lower_first(words: str) -> str:
    """Lower the first letter of a built-in title, for use in the middle of a sentence."""
    return words[:1].lower() + words[1:] if words[1:2].islower() else words


def proper_name(key: str, value: str) -> str:
    """Return a built-in method's name as papers write it. Any other value is unchanged."""
    ending = _ending(key, list(_PROPER))
    return _PROPER[ending].get(value, value) if ending else value


def value_text(key: str, value: str, escape: Escape) -> str:
    """Format a key's value, writing very small and very large numbers as powers of ten."""
    parsed = None if key in ("label", "source", "experiment", "seed") else number(value)
    if not value:
        return "not set"
    if key not in ("label", "source", "experiment") and (file := reference_file(value)):
        return escape(f"{file.name}:{value.rpartition(':')[2]}")
    if len(ends := _clock_range(key, value)) > 1:
        return "–".join(value_text(key, end, escape) for end in ends)
    least = 1 if key.endswith("sigma_g") else 1e-3
    if parsed is None or not (0 < abs(parsed) < least or 1e6 <= abs(parsed) < float("inf")):
        return escape(proper_name(key, value))
    mantissa, _, exponent = f"{parsed:.11e}".partition("e")
    factor = mantissa.rstrip("0").rstrip(".")
    return f"$10^{{{int(exponent)}}}$" if factor == "1" else _power(factor, exponent)


def _clock_range(key: str, value: str) -> list[str]:
    """Return the two ends of ``clock_hz = [low, high]``, or else a list with the value alone."""
    is_range = key.endswith("clock_hz") and value.startswith("[")
    return [end.strip() for end in value.strip("[]").split(",")] if is_range else [value]


def _power(factor: str, exponent: str) -> str:
    return rf"${factor}{{\times}}10^{{{int(exponent)}}}$"


def amount(mean: float, error: float = math.nan, decimals: int | None = None) -> str:
    """Format a measured number, with the digits that `digits.written` gives it."""
    (text,), power = digits.written(mean, error, decimals=decimals)
    return scaled(text, power)


def scaled(factor: str, power: int) -> str:
    """Format ``factor`` times ten to the ``power``."""
    return f"{factor}{_power('', str(power))}" if power else factor


def series_text(
    keys: Sequence[str],
    values: Sequence[str],
    escape: Escape,
    renamed: Mapping[tuple[str, str], str] | None = None,
) -> str:
    """Return the legend entry of the runs that have these values of these keys."""
    parts = []
    for key, value in zip(keys, values, strict=True):
        shown = value_text(key, value, escape)
        if renamed and (key, value) in renamed:
            parts.append(escape(renamed[key, value]))
        elif not value or (value == TUNED and key not in ("label", "source", "experiment")):
            continue
        elif _ending(key, list(_NAMING)):
            parts.append(shown)
        elif ending := _ending(key, list(_KEYS)):
            _, sign, unit = _KEYS[ending]
            ends = [number(end) or 0 for end in _clock_range(key, value)]
            if unit == "Hz" and 1e3 <= max(ends) < math.inf:
                multiple = units.with_prefix(max(ends), unit)
                shown, unit = "–".join(f"{multiple(end):.12g}" for end in ends), multiple.symbol
            parts.append(f"{sign} = {shown} {unit}".rstrip())
        else:
            short = key.rpartition(".")[2]
            is_clear = sum(other.rpartition(".")[2] == short for other in keys) == 1
            parts.append(f"{escape(short if is_clear else key)} = {shown}")
    if parts or not keys:
        return ", ".join(parts)
    if TUNED in values:
        return f"{title(keys[values.index(TUNED)], escape)} tuned"
    return f"{title(keys[0], escape)} not set"
