"""Loads pickles that hold only plain values and numpy arrays, and refuses all others."""

import io
import pickle
from typing import Any

from otaflsim.core.errors import InputError

_ALLOWED = {
    ("_codecs", "encode"),
    ("numpy", "dtype"),
    ("numpy", "ndarray"),
    ("numpy.core.multiarray", "_reconstruct"),
    ("numpy.core.multiarray", "scalar"),
    ("numpy.core.numeric", "_frombuffer"),
}


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module.replace("numpy._core", "numpy.core"), name) not in _ALLOWED:
            raise InputError(
                f"a pickle asks to run {module}.{name}, which is not allowed; use the official file"
            )
        # numpy 1.26 and 2 both answer to the new name; the old one warns.
        return super().find_class(module.replace("numpy.core", "numpy._core"), name)


def unpickle(content: bytes) -> dict[str, Any]:
    """Load a dict that Python 2 or 3 pickled, and return it with its keys as text."""
    table = _ArrayUnpickler(io.BytesIO(content), encoding="latin1").load()
    return {key.decode() if isinstance(key, bytes) else key: v for key, v in table.items()}
