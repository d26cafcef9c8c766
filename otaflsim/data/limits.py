"""The size limits that the data layer checks before it allocates memory."""

import math
from collections.abc import Sequence

from otaflsim.core.errors import InputError

MAX_CLIENTS = 100_000
MAX_CLASSES = 10_000
MAX_CLASS_CLIENT_PAIRS = 20_000_000
MAX_VALUES = 2**31
"""The largest number of input values in one source, which is 8 GiB as float32."""
MAX_FILES = 2_000_000
MAX_FILE_BYTES = 2**31
"""The largest size, after any decompression, of a file that is read whole."""
MAX_ARCHIVE_BYTES = 2**35


def check_size(shape: Sequence[int], remedy: str = "use fewer or smaller samples") -> None:
    """Refuse an array of ``shape`` that has more than `MAX_VALUES` values."""
    if math.prod(shape) > MAX_VALUES:
        raise InputError(
            f"an array of shape {list(shape)} needs {math.prod(shape) * 4 / 2**30:,.1f} GiB as "
            f"float32, over the limit of {MAX_VALUES * 4 / 2**30:g} GiB; {remedy}"
        )
