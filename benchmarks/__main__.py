"""Prints the tables of otaflsim against its rivals."""

import argparse

import torch

from benchmarks import commands, link, link_sweeps, rounds, studies
from benchmarks.race import Row

# These parts share one table, of wall-clock times on all threads.
ROWS = {
    "meta": lambda o: rounds.meta(o.device, o.repeats),
    "pfl": lambda o: [rounds.fedsgd(o.device, o.repeats, o.peers)],
    "metavers": lambda o: rounds.metavers(o.device, o.repeats),
    "sionna": lambda o: [link.against_sionna(o.device, o.repeats)],
    "start-up": lambda o: commands.start_up(o.repeats),
}
PARTS = ["studies", *ROWS, "link-sweeps"]


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("--only", nargs="+", choices=PARTS, help="the parts to run")
parser.add_argument("--device", default="cpu")
parser.add_argument("--repeats", type=positive, help="default: 2 for studies, and 7 for the rest")
parser.add_argument("--peers", help="a Python interpreter that has the packages in peers.txt")
group = parser.add_argument_group("the part `studies`")
group.add_argument("--rows", nargs="+", choices=studies.STUDIES, help="run just these studies")
group.add_argument("--rounds", type=positive, help="in place of each study's own")
group.add_argument("--no-release", action="store_true", help=f"leave out {studies.RELEASE}")
options = parser.parse_args()
parts = options.only or (["studies"] if options.rows else PARTS)
if "studies" not in parts and (options.rows or options.rounds or options.no_release):
    parser.error("--rows, --rounds and --no-release need the part studies")
if "pfl" in parts and not options.peers:
    parser.error("pfl needs --peers; `make bench` sets that up")
if options.repeats == 1 and set(parts) & set(ROWS):
    parser.error("quartiles need two repeats or more")

if "studies" in parts:
    clock = "CPU time" if options.device == "cpu" else "wall-clock time"
    print(f"\n{options.device}, one thread, {clock}; medians, with the least and the most\n")
    names, release = (
        options.rows or studies.STUDIES,
        None if options.no_release else studies.RELEASE,
    )
    for line in studies.table(names, options.repeats or 2, options.device, release, options.rounds):
        print(line, flush=True)
options.repeats = options.repeats or 7
if chosen := [part for part in parts if part in ROWS]:
    print(f"\n{options.device}, {torch.get_num_threads()} threads; medians, with quartiles\n")
    print(Row.HEADER)
    for part in chosen:
        for row in ROWS[part](options):
            print(row, flush=True)
if "link-sweeps" in parts:
    print("", *link_sweeps.table(options.repeats), sep="\n")
