"""The errors and the warning that otaflsim addresses to its user."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Raised for invalid input.

    The message is one line that names the key or file, the problem and the remedy.
    """


class SimulationWarning(UserWarning):
    """Warns that a simulation is valid, but that its numbers may not mean what they seem to."""


class Diverged(ArithmeticError):
    """Raised when training reaches a value that is NaN or infinite. The message names the value."""

    def __init__(self, problem: str, remedy: str = "") -> None:
        super().__init__(problem)
        self.remedy = remedy
        """What the user can do about it. It is empty if the cause is not known."""


@contextmanager
def reading(path: object) -> Iterator[None]:
    """Turn any error while a file is read into a one-line `InputError` that names the file."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except MemoryError:
        raise InputError(f"{path}: too large for this machine's memory; use less of it") from None
    except Exception as error:  # a damaged file can make its library raise anything
        problem = " ".join(str(error).split())[:200] or type(error).__name__
        raise InputError(
            f"{path}: cannot be read ({problem}); check that the file is complete, and that its "
            "format matches its suffix"
        ) from error


def warn(message: str) -> None:
    """Issue a `SimulationWarning`."""
    warnings.warn(message, SimulationWarning, stacklevel=2)
