"""Samples in SigMF recordings, by the ``sigmf`` package."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from otaflsim.core.errors import InputError
from otaflsim.core.files import replacing
from otaflsim.core.lazy import np

MAX_RECORDING_SAMPLES = 2**25
"""Over all channels."""


@dataclass(frozen=True)
class Recording:
    samples: np.ndarray
    """[channels, T]."""
    sample_rate: float | None
    """In Hz; SigMF does not require it."""


def require_sigmf() -> Any:
    try:
        import sigmf
    except ImportError:
        raise InputError('recordings need the sigmf package; pip install ".[sdr]"') from None
    return sigmf


def write(stem: Path, recording: Recording, description: str, parts: dict[str, range]) -> None:
    """``stem``.sigmf-data and -meta, in complex float32, with each of ``parts`` annotated."""
    data = stem.with_suffix(".sigmf-data")
    with replacing(data) as scratch:
        recording.samples.T.astype("<c8").tofile(scratch)
    entries = {
        "core:datatype": "cf32_le",
        "core:sample_rate": recording.sample_rate,
        "core:num_channels": len(recording.samples),
        "core:description": description,
        "core:recorder": "otaflsim",
    }
    file = require_sigmf().SigMFFile(data_file=data, global_info=entries)
    file.add_capture(0)
    for label, span in parts.items():
        file.add_annotation(span.start, len(span), {"core:label": label})
    with replacing(stem.with_suffix(".sigmf-meta")) as scratch:
        file.tofile(scratch, overwrite=True)


def read(path: Path) -> Recording:
    """Any of SigMF's sample types. A stored checksum is verified."""
    sigmf = require_sigmf()
    try:
        file = sigmf.fromfile(path)
        channels = int(file.get_global_field("core:num_channels", 1))
        if (count := file.sample_count * channels) > MAX_RECORDING_SAMPLES:
            raise InputError(
                f"{path}: has {count:,} samples, over the limit of {MAX_RECORDING_SAMPLES:,}; "
                "cut it down to about one frame"
            )
        rate = file.get_global_field("core:sample_rate")
        return Recording(file.read_samples().reshape(-1, channels).T, rate and float(rate))
    except InputError:
        raise
    except Exception as error:  # the package has many errors for a damaged recording
        problem = f"{type(error).__name__}: {error}".splitlines()[0]
        raise InputError(
            f"{path}: cannot be read as SigMF ({problem}); give a .sigmf archive, or a "
            ".sigmf-meta beside its .sigmf-data, named in lower case, in plain UTF-8 and with "
            "whole samples"
        ) from error
