"""The LDPC codes of the 5G NR uplink, modelled by the block error rates that Sionna measured."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import Any

from otaflsim.channels import backend
from otaflsim.core.keys import Key
from otaflsim.core.lazy import np, torch
from otaflsim.links.codes.base import Packets

BLOCK_BITS = 2000
"""The length in bits of the longest code block in the tables."""
_CRC_BITS = 24
_TARGET_ERROR = 0.1


@dataclass(frozen=True)
class McsTable:
    """PUSCH's first table of modulation and coding schemes. Arrays have a row for each."""

    indices: np.ndarray
    efficiency: np.ndarray
    """The spectral efficiency in bits per channel use."""
    beta: np.ndarray
    """The parameter β of the exponential effective-SNR mapping."""
    snr_db: np.ndarray
    """The SNRs [points] in dB at which the error rates were measured."""
    errors: np.ndarray
    """The block error rates [schemes, points], without fading."""

    def choose(self, snr: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Choose for each client the fastest scheme with a block error rate of at most 10%.

        Return the schemes' rows [N] and their error rates [N]. If none qualifies, the row is 0.
        """
        errors = self.block_errors(snr)
        rows = np.where(errors <= _TARGET_ERROR, self.efficiency, 0).argmax(1)
        return rows, errors[np.arange(len(rows)), rows]

    def block_errors(self, snr: np.ndarray) -> np.ndarray:
        """Return the block error rates [N, schemes] for the SNRs [N, bins] of a block's bins.

        The curves are read at the effective SNR, −β·ln mean exp(−SNR/β). They fall within one step
        of their grid. Linear interpolation across that step is nearer to real decoding than
        logarithmic interpolation, which is too optimistic.
        """
        from scipy.special import logsumexp

        columns = []
        for beta, errors in zip(self.beta, self.errors, strict=True):
            effective = -beta * (logsumexp(-snr / beta, axis=1) - math.log(snr.shape[1]))
            columns.append(np.interp(10 * np.log10(effective.clip(1e-30)), self.snr_db, errors))
        return np.stack(columns, axis=1)


@cache
def mcs_table() -> McsTable:
    def read(name: str) -> Any:
        return json.loads(resources.files("sionna").joinpath("sys", name).read_bytes())

    phy = backend.phy()
    curves = read("bler_tables/PUSCH_table1.json")["category"]["0"]["index"]["1"]["MCS"]
    indices = np.array(sorted(map(int, curves)))
    schemes = (phy.nr.utils.decode_mcs_index(int(index), is_pusch=True) for index in indices)
    snr_db = curves[str(indices[0])]["SNR_db"]
    # One step past the tables' end, even the fastest scheme is taken to lose no block.
    return McsTable(
        indices,
        np.array([float(order) * float(rate) for order, rate in schemes]),
        np.array(read("esm_params/eesm_beta_table.json")["index"]["1"])[indices],
        np.array([*snr_db, 2 * snr_db[-1] - snr_db[-2]]),
        np.array([[*curves[str(index)]["CBS"][str(BLOCK_BITS)]["BLER"], 0] for index in indices]),
    )


class NrPackets(Packets):
    """Packets in code blocks, each of which is sent again until it arrives, with no combining.

    A client gives its packet up at the first block that has used all its tries.
    """

    def __init__(self, snr: torch.Tensor, bits: int, max_tries: int, keys: Sequence[Key]) -> None:
        """Draw the tries of packets of ``bits`` bits, at the linear ``snr`` [N, bins or 1].

        Only those first ``bits`` decide whether a packet arrives.
        """
        table, self._max_tries, self._keys = mcs_table(), max_tries, keys
        choice, self._errors = table.choose(snr.numpy())
        self._mcs, self._efficiency = table.indices[choice], table.efficiency[choice]
        self._needed = [self._tries_needed(row, _blocks(bits)) for row in range(len(keys))]
        self.arrives = torch.tensor([bool(needed.max() <= max_tries) for needed in self._needed])

    def uses(self, bits: int) -> torch.Tensor:
        tries = [self._tries(row, _blocks(bits)).sum() for row in range(len(self._keys))]
        return torch.from_numpy(np.array(tries) * np.ceil(BLOCK_BITS / self._efficiency))

    @property
    def tallies(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        tries = [self._tries(row, len(needed)) for row, needed in enumerate(self._needed)]
        counted = np.array([own.sum() for own in tries]), np.array([len(own) for own in tries])
        return {"mcs": (self._mcs, np.ones(len(tries))), "tries": counted}

    def _tries(self, row: int, blocks: int) -> np.ndarray:
        """Return the number of tries of each block that the client in ``row`` sends."""
        if not self.arrives[row]:
            blocks = 1 + int(np.argmax(self._needed[row] > self._max_tries))
        return self._tries_needed(row, blocks).clip(max=self._max_tries)

    def _tries_needed(self, row: int, blocks: int) -> np.ndarray:
        """Draw the geometric number of tries that each block needs.

        A longer packet begins with the same draws.
        """
        if not 0 < (error := self._errors[row]) < 1:
            return np.full(blocks, math.inf if error else 1.0)
        return 1 + np.floor(np.log1p(-self._keys[row].numpy().random(blocks)) / math.log(error))


def _blocks(bits: int) -> int:
    return math.ceil(bits / (BLOCK_BITS - _CRC_BITS))
