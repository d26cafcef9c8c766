"""Samples in SigMF recordings, by the ``sigmf`` package, and in GNU Radio's raw files."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from otaflsim.core.errors import InputError
from otaflsim.core.files import replacing
from otaflsim.core.lazy import np

MAX_RECORDING_SAMPLES = 2**25
"""The largest number of samples in a recording, summed over its channels."""
_PAIR = (".sigmf-meta", ".sigmf-data")
_RAW = (".cfile", ".cf32", ".fc32")  # complex float32, as GNU Radio's file sink writes it


@dataclass(frozen=True)
class Recording:
    samples: np.ndarray
    """The complex samples [channels, T]."""
    sample_rate: float | None
    """The sample rate in Hz, or None, since SigMF does not require one."""


def require_sigmf() -> Any:
    try:
        import sigmf
    except ImportError:
        raise InputError('recordings need the sigmf package; pip install ".[sdr]"') from None
    return sigmf


def write(stem: Path, recording: Recording, description: str, parts: dict[str, range]) -> None:
    """Write ``stem``.sigmf-data and .sigmf-meta in complex float32, and annotate the ``parts``."""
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


def read(path: Path, rate: float | None = None) -> Recording:
    """Read SigMF of any sample type, or a raw file. A stored checksum is verified.

    ``rate`` is the sample rate in Hz that the user gave.
    """
    if rate is not None and not 0 < rate < math.inf:
        raise InputError(
            f"--rate {rate:g}: is not a valid sample rate; give it in Hz, such as 20e6"
        )
    if path.suffix.lower() in _RAW:
        return _read_raw(path, rate)
    recording = _read_sigmf(path)
    if rate and (stated := recording.sample_rate) and not math.isclose(rate, stated):
        raise InputError(
            f"--rate {rate:.10g}: {path} states {stated:.10g} Hz; remove --rate, or correct "
            "core:sample_rate"
        )
    return Recording(recording.samples, rate or recording.sample_rate)


def _read_raw(path: Path, rate: float | None) -> Recording:
    if not path.is_file() or not (count := path.stat().st_size // np.dtype("<c8").itemsize):
        raise InputError(f"{path}: is missing or empty; give the file that the radio wrote")
    if rate is None:
        raise InputError(f"{path}: a raw file states no sample rate; give it in Hz with --rate")
    _check_size(path, count)
    return Recording(np.fromfile(path, "<c8", count)[None], rate)


def _read_sigmf(path: Path) -> Recording:
    sigmf = require_sigmf()
    try:
        file = _open_pair(sigmf, path) if path.suffix in _PAIR else sigmf.fromfile(path)
        channels = int(file.get_global_field("core:num_channels", 1))
        _check_size(path, file.sample_count * channels)
        rate = file.get_global_field("core:sample_rate")
        return Recording(_samples(path, file).reshape(-1, channels).T, rate and float(rate))
    except InputError:
        raise
    except Exception as error:  # the package has many errors for a damaged recording
        problem = f"{type(error).__name__}: {error}".splitlines()[0]
        raise InputError(
            f"{path}: cannot be read as SigMF ({problem}); give a .sigmf archive, or a "
            ".sigmf-meta beside its .sigmf-data, named in lower case, in valid JSON with "
            "integers for counts and with whole samples, or give a raw file of complex float32 "
            "the suffix .cfile"
        ) from error


def _open_pair(sigmf: Any, path: Path) -> Any:
    """Open a recording that is a pair of files.

    The size of its data is given explicitly, or the package would read later headers as samples.
    """
    meta = path.with_suffix(".sigmf-meta")
    file = sigmf.SigMFFile(metadata := json.loads(meta.read_bytes()))
    if not (data := sigmf.sigmffile.get_dataset_filename_from_metadata(meta, metadata)):
        raise InputError(f"{meta}: has no samples; put {meta.stem}.sigmf-data beside it")
    other_bytes = sum(_headers(file)) + file.get_global_field("core:trailing_bytes", 0)
    file.set_data_file(data, size_bytes=data.stat().st_size - other_bytes)
    return file


def _headers(file: Any) -> list[int]:
    return [capture.get("core:header_bytes", 0) for capture in file.get_captures()]


def _samples(path: Path, file: Any) -> np.ndarray:
    """Read the samples between the captures' headers. The package skips the first one at most."""
    headers, is_pair = _headers(file), path.suffix in _PAIR
    if not is_pair and any(headers[1:]):
        raise InputError(f"{path}: its captures have headers; unpack it, and give its .sigmf-meta")
    if not (is_pair and any(headers)):
        return np.asarray(file.read_samples())
    starts = [capture["core:sample_start"] for capture in file.get_captures()]
    # SigMF counts samples from core:offset, but some recorders count from the file's start.
    edges = [0, *(start - min(file.offset, starts[0]) for start in starts), file.sample_count]
    if edges != sorted(edges):
        raise InputError(f"{path}: its captures are out of order or cut; correct core:sample_start")
    parts, file.data_offset = [], 0
    for header, (first, end) in zip([0, *headers], pairwise(edges), strict=True):
        file.data_offset += header
        parts += [file.read_samples(first, end - first)] if end > first else []
    return np.concatenate(parts)


def _check_size(path: Path, count: int) -> None:
    if count > MAX_RECORDING_SAMPLES:
        raise InputError(
            f"{path}: has {count:,} samples, over the limit of {MAX_RECORDING_SAMPLES:,}; "
            "cut it down to about one frame"
        )
