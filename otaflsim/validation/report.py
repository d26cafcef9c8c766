"""Run every check that applies to a link, and write the table and the figures."""

import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from otaflsim.core.errors import InputError, SimulationWarning
from otaflsim.core.files import write_text
from otaflsim.experiments.first_round import gaussian_updates
from otaflsim.links import AirLink, Link, Scheme, make_link
from otaflsim.links.arrays import as_rows
from otaflsim.links.digital import Digital
from otaflsim.links.ideal import Ideal
from otaflsim.links.schemes.votes import FskVote, Obda
from otaflsim.validation import (
    bank,
    budget,
    chain,
    emission,
    error,
    fading,
    front_ends,
    gain,
    impairments,
    noise,
    packets,
    pilots,
)
from otaflsim.validation.bench import Bench, changed, normalised, settled
from otaflsim.validation.checks import UNDECIDED, Check, skipped

MAX_CLIENTS = 1000

_RUN = 2048  # entries in one block of the default length
_MOST_RUNS = 8
_MOST_VALUES = 2**20
_NON_RADIO_KEYS_OFF = {
    "compressor": None,
    "error_feedback": False,
    "scaling": "largest",
    "attack": None,
    "groups": None,
    "ris": None,
    "neighbours": None,
    "slot_uses": None,
}
_EXPLAINED = (gain.GAIN, emission.EVM, emission.ACLR, budget.SNR)
_PASS, _FAIL, _NOT_APPLYING = "pass", "FAIL", "does not apply"


@dataclass(frozen=True)
class Report:
    """The results of `validate`, with one row for each check."""

    table: pd.DataFrame
    """A table with a row per check, and the columns check, measured, predicted, tolerance, passed,
    note and result.

    ``result`` is ``pass``, ``FAIL``, ``undecided`` or ``does not apply``. ``passed`` is True for
    ``pass``, NA for ``does not apply``, and otherwise False. The note gives the reason.
    """

    @property
    def passed(self) -> bool:
        """Whether every check that applies has passed. An undecided check has not passed."""
        return bool(_results(self.table).isin([_PASS, _NOT_APPLYING]).all())

    def __str__(self) -> str:
        """Return the checks that apply, the reasons why the others do not, and the verdict."""
        table = self.table.assign(result=_results(self.table))
        applies = table["result"] != _NOT_APPLYING
        ran = table[applies]
        shown = ran[["check", "measured", "predicted", "tolerance", "result"]]
        text = shown.to_string(index=False, float_format="{:.4g}".format, na_rep="-")
        lines = [text] if len(ran) else []
        explained = ran[(ran["result"] != _PASS) | ran["check"].isin(_EXPLAINED)]
        lines += [f"{row.check}: {row.note}" for row in explained.itertuples()]
        for note, rows in table[~applies].groupby("note", sort=False):
            lines.append(f"{', '.join(rows['check'])} ({note})")
        passes, failures, doubts = ((ran["result"] == r).sum() for r in (_PASS, _FAIL, UNDECIDED))
        verdict = f"{passes} of {len(ran)} checks passed"
        if not self.passed:
            verdict = f"not validated: {failures} failed, {doubts} undecided; {verdict}"
        return "\n".join([*lines, verdict])


def _results(table: pd.DataFrame) -> pd.Series:
    results = table["passed"].astype(object).map({True: _PASS, False: _FAIL})
    is_undecided = table["note"].str.startswith(UNDECIDED, na=False)
    return results.mask(results.isna(), _NOT_APPLYING).mask(is_undecided, UNDECIDED)


def validate(
    link: Link | Scheme | Mapping[str, Any],
    *,
    updates: Any = None,
    clients: int = 50,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
) -> Report:
    """Measure ``link`` against theory, and return the `Report`.

    ``updates`` [N, d] are the values that the link carries. If d is large, evenly spaced stretches
    of them are used. Without ``updates``, Gaussian updates are drawn for ``clients`` clients, with
    half of their power in common. If ``out`` names a folder, ``report.html`` is written there,
    along with its table and figures.

    ```python
    report = otaflsim.validate({"scheme": "digital"}, clients=4)
    report.table[["check", "result"]]
    ```
    """
    if out is not None and Path(out).exists() and not Path(out).is_dir():
        raise InputError(f"{out} is a file; give a folder for the report")
    radio, left_out = _radio_alone(make_link(link))
    carried = _updates_to_send(updates, clients, seed)
    fixed = settled(radio, len(carried))
    budgeted = fixed if fixed.link_budget.is_set else None
    bench = Bench(normalised(fixed, seed, len(carried)), carried, seed, budgeted)
    with warnings.catch_warnings(), torch.no_grad():
        # The link warns once, as configured. Its hundreds of variants below would only repeat that.
        bench.link.aggregate(np.ones((len(carried), 1)), seed=seed)
        warnings.simplefilter("ignore", SimulationWarning)
        assumed = radio.stated_assumptions(bench.send(radio).snr_db)
        bench = bench.audible()
        table = pd.DataFrame([*_checks(bench), *left_out]).astype({"passed": "boolean"})
    table["result"] = _results(table)
    if out is not None:
        from otaflsim.figures.validation import draw_all
        from otaflsim.figures.validation_page import write_page

        figures = draw_all(bench.tables, Path(out))
        verdict = str(Report(table)).splitlines()[-1]
        write_page(Path(out) / "report.html", [verdict, assumed], radio.to_table(), table, figures)
        write_text(Path(out) / "checks.csv", table.to_csv(index=False, lineterminator="\n"))
    return Report(table)


def _radio_alone(link: Link) -> tuple[Link, list[Check]]:
    """Return the link in which every client sends its whole update.

    Also return a report row for each key that is switched off to get it.
    """
    on = {
        k: off
        for k, off in _NON_RADIO_KEYS_OFF.items()
        if getattr(link, k, None) not in (None, off)
    }
    on |= {} if link.scheduling == "uniform" else {"scheduling": "uniform"}
    scheme = link.table_holders()[-1]  # a plug-in's own ``step`` means something else
    on |= {"step": None} if isinstance(scheme, Obda | FskVote) and scheme.step else {}
    reason = (
        "switched off here, as the checks are of the radio alone, with everyone sending everything"
    )
    left_out = skipped(reason, *(f"link.{key}" for key in on))
    on |= {"error_feedback": False} if isinstance(link, Digital) else {}  # on by default for sign
    if isinstance(link, Digital) and link.channel.varies:
        link = changed(link, channel=link.channel.standing())
        left_out += skipped("it acts between rounds, under a clock", "link.channel.speed_mps")
    return changed(link, **on), left_out


def _checks(bench: Bench) -> Iterator[Check]:
    on_waveforms = (
        (bank.check_bank, bank.NAMES),
        (chain.check_chain, chain.NAMES),
        (noise.check_noise, noise.NAMES),
        (impairments.check_impairments, impairments.NAMES),
        (front_ends.check_front_ends, front_ends.NAMES),
        (emission.check_emission, emission.NAMES),
        (pilots.check_pilots, pilots.NAMES),
        (gain.check_gain, gain.NAMES),
    )
    for check, names in on_waveforms:
        if isinstance(bench.link, AirLink):
            yield from check(bench)
        else:
            yield from skipped(f"{bench.link.scheme} has no waveform", *names)
    if isinstance(bench.link, Ideal):
        yield from skipped("ideal has no fading", *fading.NAMES)
    else:
        yield from fading.check_fading(bench)
    yield from budget.check_budget(bench)
    yield from packets.check_packets(bench)
    yield from noise.check_downlink(bench)
    yield from error.check_error(bench)


def _updates_to_send(updates: Any, clients: int, seed: int) -> np.ndarray:
    """Return the updates [N, d] that the checks send, in double precision and of bounded size."""
    rows = None if updates is None else as_rows(updates).detach()
    count = clients if rows is None else len(rows)
    if not 1 <= count <= MAX_CLIENTS:
        raise InputError(f"clients: validate takes from 1 to {MAX_CLIENTS}, got {count}")
    runs = min(max(_MOST_VALUES // (count * _RUN), 1), _MOST_RUNS)
    if rows is None:
        return gaussian_updates(seed, count, runs * _RUN)
    if not rows.is_floating_point():
        raise InputError(f"updates: expected real floating point, got {rows.dtype}; cast it")
    if rows.shape[1] > runs * _RUN:
        starts = np.linspace(0, rows.shape[1] - _RUN, runs).astype(int)
        rows = torch.cat([rows[:, start : start + _RUN] for start in starts], dim=1)
    values = rows.cpu().double().contiguous().numpy()
    if not (np.isfinite(values).all() and values.any()):
        raise InputError(
            "updates: they are all zero, or not all finite; give those of a round that has not "
            "diverged"
        )
    return values
