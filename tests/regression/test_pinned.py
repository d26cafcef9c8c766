"""Seeded float64 results of release 0.1.0, which every later release must repeat to rounding.

``python tests/regression/test_pinned.py`` adds new cases to ``pinned.json``. It changes no old one.
"""

import json
import tempfile
import warnings
from functools import partial
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
import torch

import otaflsim
from otaflsim.core.keys import Key

PINNED = Path(__file__).with_name("pinned.json")
ROOT = Path(__file__).parents[2]
BLOBS = ROOT / "tests" / "experiments" / "format1" / "blobs.npz"

ECHOES = {"name": f"{ROOT}/channels/custom_channel.py:Exponential", "taps": 5}
RADIOS = {
    "analog": {"snr_db": 10},
    "inversion": {"threshold": 0.4},
    "optimal-power": {},
    "cotaf": {"threshold": 0.4},
    "obda": {},
    "fsk-vote": {},
    "blind": {"antennas": 3},
    "beamforming": {"antennas": 3, "iterations": 5},
}
SIONNA = ("tdl", "cdl", "umi", "uma", "rma", "sionna-rayleigh", "sionna")
IMPAIRMENTS = {"csi_error": 0.1, "timing": 1.3, "cfo": 0.02, "phase": 0.2, "clip_db": 2}
IMPAIRMENTS["interference"] = {"alpha": 1.7}
LINKS = {
    "default": {},
    "debias": {"debias": True, "channel": {"mu_h": 2}, "sigma_g": 0.1},
    "ideal": {"scheme": "ideal"},
    "digital": {"scheme": "digital", "bits": 4},
    "digital, outage": {"scheme": "digital", "rate": 5, "ber": 0.001, "snr_db": 22},
    "digital, ofdma": {"scheme": "digital", "access": "ofdma", "channel": ECHOES},
    "own scheme": {"scheme": f"{ROOT}/learning/custom_scheme.py:Regularised"},
    "own bank": {"waveform": {"name": f"{ROOT}/waveforms/custom_bank.py:Otfs"}, "channel": ECHOES},
    "peak budget": {"scheme": "inversion", "budget": "peak"},
    "path loss": {"scheme": "inversion", "channel": {"path_loss": True}},
    "correlation": {"channel": {"correlation": 0.8}},
    "held draws": {"channel": ECHOES | {"correlation": 0.8}},
    "doppler": {"channel": {"name": "tdl", "speed_mps": 100}},
    "short prefix": {"channel": ECHOES, "waveform": {"block": 16, "prefix": 1}},
    "median clip": {"median_clip": 0.5},
    "privacy": {"scheme": "inversion", "privacy": {"clip_norm": 5}},
    "downlink": {"downlink": {"snr_db": 5}},
    "every impairment": {"impairments": IMPAIRMENTS, "channel": ECHOES, "snr_db": 10},
}
for name, keys in RADIOS.items():
    LINKS[name] = {"scheme": name, **keys}
    LINKS[f"{name}, multipath"] = LINKS[name] | {"channel": ECHOES, "waveform": {"block": 16}}
    LINKS[f"{name}, symbol"] = LINKS[name] | {"fidelity": "symbol"}
for name in ("ofdm", "cosine", "walsh", "rrc", "chirp"):
    LINKS[name] = {"waveform": {"name": name, "block": 16}, "channel": ECHOES, "snr_db": 10}
for name in ("rayleigh", "constant", "nakagami", "rician", "trace", *SIONNA):
    LINKS[name] = {"channel": {"name": name}, "snr_db": 10}
for name, value in IMPAIRMENTS.items():
    LINKS[name] = {"impairments": {name: value}, "snr_db": 10}
for name in ("analog", "blind", "fsk-vote", "digital", "ideal"):
    LINKS[f"{name}, best-channel"] = {"scheme": name, "scheduling": "best-channel"}

SHORT = {"local_steps": 2, "batch_size": 8}
RUNS = {
    name: {"algorithm": {"name": name, "batch_size": 8}} for name in ("fomaml", "maml", "fedsgd")
}
for name in (
    *("local", "fedavg", "pfedme", "fedproto", "per-fedavg", "pfedhn", "pfedgp", "fedper"),
    *("fedrep", "knn-per", "fedbabu", "fedopt", "fedbn", "ditto", "fedem", "lg-fedavg"),
):
    RUNS[name] = {"algorithm": {"name": name, **SHORT}, "clients_per_round": 2}
RUNS["lg-fedavg"]["algorithm"] |= {"pretraining_rounds": 1, "global_layers": 1}
RUNS["pfedhn"] |= {"link.scheme": "digital", "algorithm.width": 4}
RUNS["metavers"] = {"algorithm": {"name": "metavers", "shots": 2, "warmup_rounds": 1}}
RUNS["metavers, margin over the air"] = RUNS["metavers"] | {"algorithm.margin_uplink": "air"}
RUNS["own algorithm"] = {"algorithm.name": f"{ROOT}/learning/custom_algorithm.py:Reptile"}
RUNS["adam"], RUNS["adota"] = ({"algorithm.optimizer": name} for name in ("adam", "adota"))
RUNS["selection"] = {"data.validation_fraction": 0.3}
for name in ("privacy", "downlink", "digital, outage", "analog, best-channel"):
    RUNS[f"fedavg, {name}"] = RUNS["fedavg"] | {"link": LINKS[name]}

SWEEPS = {
    "seeds and noise": {"sweep": {"seed": [0, 1], "link.sigma_g": [0.01, 0.1]}},
    "schemes": {"link.snr_db": 5, "sweep.link.scheme": ["analog", "cotaf", "digital", "ideal"]},
    "channels": {"sweep.link.channel": ["rician", "nakagami", "tdl"]},
    "schedulers": {"clients_per_round": 2, "sweep.link.scheduling": ["uniform", "best-channel"]},
    "rounds": {"sweep.rounds": [2, 4]},
    "algorithms": {"sweep.algorithm.name": ["maml", "metavers", "ditto"]},
    "link only": {"updates.size": 16, "sweep.link.snr_db": [0, 10]},
}


def digest(values):
    """A few numbers, which any change of an entry or of their order moves."""
    flat = np.asarray(values, dtype=float).ravel()
    weights = np.random.default_rng(0).uniform(0.5, 1.5, (2, len(flat)))
    return [float(np.linalg.norm(flat)), *(weights @ flat).tolist()]


def of_link(table, folder):
    rng = np.random.default_rng(1)
    rows = rng.normal(size=75) + rng.normal(size=(4, 75)) * np.linspace(1, 0.5, 4)[:, None]
    if table.get("channel") == {"name": "trace"}:
        np.savez(folder / "taps.npz", rng.normal(size=(3, 9, 3, 2)).view(complex)[..., 0])
        table = table | {"channel": {"name": "trace", "path": folder / "taps.npz"}}
    link = otaflsim.make_link(table)
    ids = link.schedule(Key(3), round=2, population=9, count=4)
    reception = link.aggregate(rows, seed=3, round=2, clients=ids, population=9)
    heard = link.broadcast(Key(3), ids, torch.from_numpy(rows[0]), round=2)
    names = ("mse", "nmse", "snr_db", "channel_uses", "airtime_seconds", "energy")
    return {
        "clients": ids,
        "estimate": digest(reception.estimate),
        "broadcast": digest(heard),
        "predicted_mse": link.predicted_mse(rows),
        **{name: getattr(reception, name) for name in names},
        **reception.extras,
    }


def training(changes):
    base = {"rounds": 3, "eval_every": 2, "device": "cpu", "dtype": "float64"}
    base |= {"data.path": str(BLOBS), "data.clients": 4, "data.concentration": 1}
    return base | {"model.name": "mlp", "model.hidden": [4]} | changes


def of_run(changes, folder):
    config, model = training(changes), None
    if changes is RUNS["fedbn"]:  # no built-in network has BatchNorm for such samples
        config = {key: value for key, value in config.items() if not key.startswith("model")}
        with torch.random.fork_rng():
            torch.manual_seed(0)
            layers = torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4)
            model = torch.nn.Sequential(*layers)
    result = otaflsim.run(config, model=model)
    weights = torch.nn.utils.parameters_to_vector(result.model.parameters()).detach()
    columns = result.metrics.drop(columns="train_seconds").astype(float).to_dict("list")
    return {"weights": digest(weights), **columns}


def of_sweep(changes, folder):
    config = changes if "updates.size" in changes else training(changes)
    return {"points": otaflsim.sweep(config, folder, dry_run=True)["point"].tolist()}


CASES = {
    f"{kind}: {name}": partial(measure, table)
    for kind, measure, tables in (
        ("link", of_link, LINKS),
        ("run", of_run, RUNS),
        ("sweep", of_sweep, SWEEPS),
    )
    for name, table in tables.items()
}


@pytest.mark.filterwarnings("ignore::otaflsim.SimulationWarning")
@pytest.mark.parametrize("case", CASES)
def test_a_released_result_repeats(case, tmp_path):
    is_sionna = case.removeprefix("link: ") in (*SIONNA, "doppler")
    if is_sionna and not metadata.version("sionna-no-rt").startswith("2.2."):
        pytest.skip("these draws are those of Sionna 2.2")
    pinned, found = json.loads(PINNED.read_text())[case], CASES[case](tmp_path)
    # The noise is drawn in single precision, which another processor rounds otherwise.
    for name, value in pinned.items():
        if name != "points" and value is not None:
            value = pytest.approx(value, rel=1e-6, abs=1e-12, nan_ok=True)
        assert found[name] == value, name


if __name__ == "__main__":
    warnings.simplefilter("ignore", otaflsim.SimulationWarning)
    results = json.loads(PINNED.read_text()) if PINNED.exists() else {}
    for case in [case for case in CASES if case not in results]:
        with tempfile.TemporaryDirectory() as scratch:
            results[case] = CASES[case](Path(scratch))
    lines = (f"{json.dumps(case)}: {json.dumps(values)}" for case, values in results.items())
    PINNED.write_text("{\n" + ",\n".join(lines) + "\n}\n", newline="\n")
