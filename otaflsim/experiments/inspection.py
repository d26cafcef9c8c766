"""Inspects one round of a run: who sent, what arrived, and what caused the error."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

import pandas as pd

from otaflsim.core.errors import InputError
from otaflsim.experiments import round_tables, round_words
from otaflsim.experiments.original import StoredRun
from otaflsim.experiments.replay import (
    NothingSent,
    Replayed,
    as_in_training,
    replay_without_signals,
)
from otaflsim.links import Reception
from otaflsim.links.error_parts import error_parts
from otaflsim.links.metering import metered
from otaflsim.links.probes import Readings
from otaflsim.links.resending import Resent

# Sending a round again may round differently. The estimates may differ by these fractions of the
# error's norm and of the mean's norm.
_OF_THE_ERROR, _OF_THE_MEAN = 0.05, 1e-4


@dataclass(frozen=True)
class Inspection:
    """The analysis of one round of a run, which `Run.inspect` returns."""

    round: int
    """The number of the round, counted from 1."""
    verdict: str
    """One line that states the NMSE and the largest cause of the error."""
    errors: pd.DataFrame = field(repr=False)
    """The round's aggregation error, split by layer (rows) and by cause (columns).

    Each cause contributes an error vector e. Its column holds ‖e‖²/d over the layer's entries,
    where d is the length of the whole upload. The column ``entries`` counts the layer's entries,
    and ``cross`` holds the cross terms between the causes. The causes and ``cross`` add up to the
    column ``mse``, and that column adds up to the round's MSE. ``signal`` is the same measure of
    the exact mean. The table is empty if no client was chosen.
    """
    clients: pd.DataFrame = field(repr=False)
    """What each client did in the round, with one row for each client.

    ``status`` says whether the client sent, and ``attacker`` whether it is an attacker. ``sent`` is
    the fraction of its symbols that it transmitted. ``gain_db`` is its channel gain relative to the
    mean of all clients, and ``power_db`` is its transmit power relative to its budget. ``energy``
    is in joules. ``wanted_weight`` is the weight that its update should have in the estimate, and
    ``true_weight`` the weight that it had. A column that does not apply to the link is left out.
    """
    spectrum: pd.DataFrame | None = field(repr=False)
    """The power spectral densities ``signal_db`` and ``noise_db`` at a server antenna.

    The index is the frequency in MHz. It is None if the link forms no waveform.
    """
    timeline: pd.DataFrame | None = field(repr=False)
    """What each client did when. It is None if the run has no simulated clock.

    Each row has a ``client``, an ``activity``, and its ``start`` and ``end`` in seconds. The
    activities are ``downlink``, ``computing``, ``late``, ``waiting`` and ``uplink``.
    """
    reception: Reception = field(repr=False)
    """The round's reception, as `Run.replay` returns it."""
    checked: str
    """A sentence that says which recorded metrics the replay was compared with."""
    notes: tuple[str, ...]
    """Notes on what the error's causes mean for this link, and on what is left out and why."""
    _heading: tuple[str, ...] = field(repr=False)
    _entries: pd.DataFrame | None = field(repr=False)
    _no_spectrum: str = field(repr=False)
    _layer_kinds: dict[str, str] = field(repr=False)

    def save(self, out: str | os.PathLike[str]) -> None:
        """Draw the inspection as one page, and write it to a .pdf, .eps, .png or .svg file."""
        from otaflsim.figures.round_page import RoundPage, write_round_page

        page = RoundPage(
            heading=self._heading,
            verdict=self.verdict,
            senders=round_words.senders(self.clients),
            errors=self.errors,
            layer_kinds=self._layer_kinds,
            entries=self._entries,
            spectrum=self._no_spectrum if self.spectrum is None else self.spectrum,
            clients=self.clients,
            timeline=self.timeline,
            notes=(*self.notes, self.checked),
        )
        write_round_page(page, _image_path(out))

    def __str__(self) -> str:
        title, *others = self._heading
        lines = [title, *others[1:], self.verdict]
        if len(self.errors):
            total = self.errors.sum(skipna=False).drop(["entries", "signal"])
            terms = " + ".join(f"{name} {value:.3g}" for name, value in total.iloc[:-1].items())
            lines.append(f"mse {total['mse']:.3g}" + f" = {terms}" * bool(terms))
        return "\n".join([*lines, round_words.senders(self.clients), self.checked])


def inspect_round(
    folder: Path, round: int, out: Path, *, plug_ins: bool = False, data: Path | None = None
) -> str:
    """Draw the page of a run's one-based ``round`` to ``out``, and return a summary."""
    _image_path(out)
    remedy = None if plug_ins else "if you trust it, add --plug-ins"
    inspection = inspect(StoredRun(folder, data=data, plug_in_remedy=remedy), round)
    inspection.save(out)
    return str(inspection)


def inspect(original: StoredRun, round: int) -> Inspection:
    """Inspect ``round`` of a run.

    If the run diverged in that round before the uploads were sent, inspect the round before.
    """
    try:
        replayed = replay_without_signals(original, round)
        events = [f"The run {replayed.divergence}."] if replayed.divergence else []
    except NothingSent:
        if round == 1:
            raise
        replayed = replay_without_signals(original, round - 1)
        events = [
            f"The run diverged in round {round} before the uploads were sent. This is the round "
            "before, whose estimate made the model that failed."
        ]
    with as_in_training(replayed.trainer):
        return _build_inspection(original, replayed, events)


def _build_inspection(original: StoredRun, replayed: Replayed, events: list[str]) -> Inspection:
    sent, reception, parties = replayed.sent, replayed.reception, replayed.trainer.parties
    resent, readings = metered(sent) if sent else (None, Readings())
    errors = pd.DataFrame()
    if sent and resent:
        _require_repeatable(reception, resent)
        reception = replace(reception, signals=resent.reception.signals)
        pieces = round_tables.layer_sizes(parties, replayed.round - 1, sent.slot.size)
        errors = round_tables.errors(resent, error_parts(sent, resent), pieces)
        events = [" ".join([event, round_words.size_of_mean(errors)]) for event in events]
    clients = round_tables.clients(replayed, resent, readings)
    return Inspection(
        replayed.round,
        round_words.verdict(errors, parties.link),
        errors,
        clients,
        round_tables.spectrum(reception.signals) if reception.signals else None,
        round_tables.timeline(replayed),
        reception,
        replayed.checked,
        tuple(round_words.notes(replayed, errors, clients)),
        (f"Round {replayed.round} of {original.path}", round_words.link_line(replayed), *events),
        round_tables.entries(resent) if resent else None,
        round_words.why_no_spectrum(parties.link),
        {name: type(layer).__name__ for name, layer in replayed.module.named_modules()},
    )


def _require_repeatable(reception: Reception, resent: Resent) -> None:
    first, mean = reception.estimate.detach().double(), resent.exact_mean.double()
    allowed = _OF_THE_ERROR * (first - mean).norm() + _OF_THE_MEAN * mean.norm()
    if (resent.reception.estimate.double() - first).norm() > allowed:
        raise InputError(
            "link: the link gives another estimate when the same round is sent again, so its "
            "error cannot be split by cause; make its plug-ins draw only from the random keys "
            "that they are given, and keep no state of their own"
        )


def _image_path(out: str | os.PathLike[str]) -> Path:
    from otaflsim.figures.style import IMAGE_SUFFIXES

    if (path := Path(out)).suffix.lower() not in IMAGE_SUFFIXES:
        raise InputError(
            f"{path}: the page is a figure; end its name in {', '.join(IMAGE_SUFFIXES)}"
        )
    if path.is_dir():
        raise InputError(f"{path} is a folder; give the name of a file")
    return path
