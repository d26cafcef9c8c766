"""What each link costs, and what each scheme achieves.

python -m benchmarks.link speed      one aggregation on several links, on one thread
python -m benchmarks.link schemes    error, airtime and energy of every scheme
"""

import argparse
import statistics
from itertools import count

import torch

from benchmarks.race import Row, Work, race, spread
from otaflsim.channels import backend
from otaflsim.core.keys import Key
from otaflsim.links import SCHEMES, make_link

CLIENTS, ENTRIES = 50, 84_975
SIONNA_ENTRIES, BINS, BANDWIDTH_HZ = 86_016, 1024, 15.36e6

NR = {
    "scheme": "optimal-power",
    "waveform": "nr",
    "channel": {"name": "umi", "max_delay_seconds": 2e-6, "spec_version": "19.2"},
    "power": {"tx_dbm": 23, "noise_figure_db": 5},
    "pilots": {"uses": 4, "every": 10},
    "impairments": {"cfo": 350 / 30e3},
    "transmitter": {"rapp": {"backoff_db": 6}},
}
LINKS = {
    "default: analog, Rayleigh, waveform": {},
    "symbol fidelity": {"fidelity": "symbol"},
    "TDL-A": {"channel": "tdl"},
    "UMi": {"channel": "umi"},
    "CFO and clipping, client by client": {"impairments": {"cfo": 0.01, "clip_db": 6}},
    "TDL-A at 30 m/s, client by client": {"channel": {"name": "tdl", "speed_mps": 30}},
    "digital": {"scheme": "digital"},
    "beamforming, 16 antennas": {"scheme": "beamforming"},
    "beamforming over TDL-A": {"scheme": "beamforming", "channel": "tdl"},
    "the full NR link": NR,
}


def synthetic(clients: int, entries: int, device: str = "cpu") -> torch.Tensor:
    """Unit Gaussian updates, half of whose power is common to all clients."""
    rows = torch.randn(clients + 1, entries, generator=Key(0).torch())
    return ((rows[:1] + rows[1:]) / 2**0.5).to(device)


def ours(table: dict, updates: torch.Tensor) -> Work:
    link, rounds = make_link(table), count()
    return lambda: link.aggregate(updates, round=next(rounds))


def sionna(updates: torch.Tensor) -> Work:
    """Draw TDL-A, align phases, modulate, convolve, add noise and demodulate; no oversampling."""
    phy, device = backend.phy(), {"device": str(updates.device)}
    model = phy.channel.tr38901.TDL("A", 100e-9, 3.5e9, **device)
    first, last = -6, 21  # the same taps as ours
    symbols = torch.view_as_complex(updates.reshape(CLIENTS, -1, BINS, 2))
    prefix = last - first
    modulate = phy.ofdm.OFDMModulator(prefix, **device)
    apply = phy.channel.ApplyTimeChannel(symbols.shape[1] * (BINS + prefix), prefix + 1, **device)
    demodulate = phy.ofdm.OFDMDemodulator(BINS, first, prefix, **device)

    def work() -> torch.Tensor:
        gains, delays = model(CLIENTS, 1, BANDWIDTH_HZ)
        paths = gains.transpose(0, 3), delays.transpose(0, 2)
        taps = phy.channel.cir_to_time_channel(BANDWIDTH_HZ, *paths, first, last)
        padded = torch.nn.functional.pad(taps.reshape(CLIENTS, 1, -1), (0, BINS - prefix - 1))
        response = torch.fft.fftshift(torch.fft.fft(padded.roll(first, -1)), dim=-1)
        sent = modulate((symbols * response.sgn().conj())[None, :, None])
        return demodulate(apply(sent, taps, 1e-3)) / CLIENTS

    return work


def against_sionna(device: str, repeats: int) -> Row:
    updates = synthetic(CLIENTS, SIONNA_ENTRIES, device)
    work = {
        "Sionna": sionna(updates),
        "ours": ours({"channel": "tdl", "interleave": False}, updates),
    }
    theirs, own = race(work, repeats, device).values()
    return Row("TDL-A OFDM aggregation, 50 × 86,016", "Sionna's time-domain chain", theirs, own)


def speed(device: str, repeats: int = 7) -> None:
    updates = synthetic(CLIENTS, ENTRIES, device)
    times = race({name: ours(table, updates) for name, table in LINKS.items()}, repeats, device)
    print("| Link | Time |\n|:--|--:|")
    for name, seconds in times.items():
        print(f"| {name} | {spread(seconds)} |")


def schemes(device: str, rounds: int = 100) -> None:
    updates = synthetic(CLIENTS, 20_480, device)
    print("| Scheme | NMSE | Predicted | Airtime, ms | Energy, mJ |\n|---|---|---|---|---|")
    cases = {f"`{name}`": {"scheme": name} for name in SCHEMES.builtin}
    cases["`digital`, `rate = 2`"] = {"scheme": "digital", "rate": 2}
    for name, table in cases.items():
        link = make_link({**table, "snr_db": 10})
        results = [link.aggregate(updates, round=round) for round in range(rounds)]
        errors = [each.nmse for each in results]
        error = f"{statistics.mean(errors):.2e} ± {statistics.stdev(errors) / rounds**0.5:.0e}"
        mse = link.predicted_mse(updates)
        predicted = "" if mse is None else f"{mse / float(updates.mean(0).square().mean()):.2e}"
        airtime = 1e3 * statistics.mean(each.airtime_seconds for each in results)
        energy = 1e3 * statistics.mean(each.energy for each in results)
        print(f"| {name} | {error} | {predicted} | {airtime:.2f} | {energy:.1f} |")


if __name__ == "__main__":
    studies = {study.__name__: study for study in (speed, schemes)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("study", choices=studies, nargs="?", default="speed")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    studies[arguments.study](arguments.device)
