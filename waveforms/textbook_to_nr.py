"""From the textbook link to an NR radio, a step at a time: NMSE, FOMAML's accuracy and airtime.

Each step keeps all those before it. A step that loses something is followed by the setting that
wins it back. It downloads NIST's archive (562 MB), and takes about an hour of one core.

    python waveforms/textbook_to_nr.py --out runs/nr [--workers 2] [--data my.npz] [--quick]
"""

import argparse
from pathlib import Path

import pandas as pd

import otaflsim
from otaflsim.figures import style

UMI = {"name": "umi", "max_delay_seconds": 2e-6, "spec_version": "19.2"}
POWER = {"tx_dbm": 23, "noise_figure_db": 5}
# The link would interleave and sound again by itself. Here each of those is a step of its own.
ONCE = 10**6
STEPS = {
    "Textbook link": {"sigma_g": 1e-3, "interleave": False},
    "+ NR, 20 MHz, in UMi": {"waveform": "nr", "channel": UMI},
    "+ 23 dBm and path loss": {"power": POWER, "sigma_g": None},
    "→ power control": {"scheme": "optimal-power"},
    "+ pilots: LS, 1 per tap": {"pilots": {"estimator": "ls", "uses": 1}},
    "→ LMMSE, 4 per tap": {"pilots": {"uses": 4, "every": ONCE}},
    # 0.1 ppm of 3.5 GHz, in subcarriers of 30 kHz.
    "+ carrier offset, 0.1 ppm": {"impairments": {"cfo": 350 / 30e3}},
    "→ sound every 10 blocks": {"pilots": {"uses": 4, "every": 10}},
    "+ Rapp, 6 dB back-off": {"transmitter": {"rapp": {"backoff_db": 6}}},
    "→ interleave": {"interleave": True},
}
CONTROLS = {
    "Digital: NR codes, 4 bits": {"scheme": "digital", "coding": "nr", "bits": 4}
    | {"channel": UMI, "power": POWER, "waveform": "nr", "threshold": 0},
    "Ideal link": {"scheme": "ideal"},
}
PANELS = {
    "nmse": "NMSE",
    "accuracy": "Personalised accuracy (%)",
    "airtime": "Airtime per round (ms)",
}
EMNIST = {"name": "emnist", "split": "bymerge-test"}
QUICK = {
    "rounds": 1,
    "sweep.seed": [0],
    "data": {"clients": 2},
    "model": {"name": "mlp", "hidden": [8]},
}


def cases() -> list[dict]:
    links, link = {}, {}
    for label, change in STEPS.items():
        link = {key: value for key, value in (link | change).items() if value is not None}
        links[label] = link
    return [{"label": label, "link": link} for label, link in (links | CONTROLS).items()]


def last_rows(results: pd.DataFrame) -> pd.DataFrame:
    """A row for each case and seed. The NMSE is the mean over all its rounds."""
    last = results[results["round"] == results["round"].max()]
    rows = last.assign(
        accuracy=100 * last["accuracy"], airtime=1e3 * last["airtime_seconds"] / last["round"]
    )
    return rows[["label", "seed", *PANELS]].assign(version=otaflsim.__version__)


def draw(rows: pd.DataFrame, out: Path) -> None:
    """A dot for each seed, and a bar for their mean."""
    labels = [*STEPS, *CONTROLS]
    with style.canvas(columns=3, width="page", height=3.2, sharey=True) as (figure, axes):
        for ax, (column, name) in zip(axes, PANELS.items(), strict=True):
            for place, label in enumerate(labels):
                values = rows.loc[rows["label"] == label, column]
                if label == "Ideal link" and column != "accuracy":  # it has no error and no radio
                    continue
                colour = {"+": style.COLOURS[1], "→": style.COLOURS[0]}.get(label[0], "black")
                ax.plot(values, [place] * len(values), "o", color=colour, markerfacecolor="none")
                ax.plot(values.mean(), place, "|", color=colour, markersize=9)
            ax.set(xlabel=name, xscale="log" if column == "airtime" else "linear")
        axes[0].set_xlim(left=0)
        axes[2].set_xticks([3, 10, 30, 100, 300], ["3", "10", "30", "100", "300"])
        axes[0].set_yticks(range(len(labels)), labels)
        axes[0].invert_yaxis()
        for suffix in (".pdf", ".png"):
            style.save(figure, out.with_suffix(suffix), rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("runs/nr"), help="output folder")
    parser.add_argument("--workers", type=int, default=1, help="processes")
    parser.add_argument("--data", type=Path, help="a data file, in place of the download")
    parser.add_argument("--quick", action="store_true", help="one round of two clients, offline")
    options = parser.parse_args()
    config = {"rounds": 150, "eval_every": 150, "sweep.seed": [0, 1, 2], "sweep.cases": cases()}
    config |= {"data": EMNIST} | (QUICK if options.quick else {})
    config |= {"data": {"path": options.data}} if options.data else {}
    rows = last_rows(otaflsim.sweep(config, options.out / "sweep", workers=options.workers))
    draw(rows, options.out / "textbook-to-nr")
    print(rows.groupby("label", sort=False)[list(PANELS)].agg(["mean", "sem"]).round(3).to_string())
