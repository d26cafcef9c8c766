"""The errors and the warning that otaflsim addresses to its user."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Bad input. The message is one line that names the key or file, and the remedy."""


class SimulationWarning(UserWarning):
    """The simulation is valid, but its numbers may not mean what they seem to."""


class Diverged(ArithmeticError):
    """Training reached a value that is not finite. The message says which."""

    def __init__(self, problem: str, remedy: str = "") -> None:
        super().__init__(problem)
        self.remedy = remedy
        """Empty where the cause is not known."""


@contextmanager
def reading(path: object) -> Iterator[None]:
    """Turn whatever goes wrong while a file is read into one line that names it."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except MemoryError:
        raise InputError(f"{path}: too large for this machine's memory; use less of it") from None
    except Exception as error:  # a damaged file can make its library raise anything
        problem = " ".join(str(error).split())[:200] or type(error).__name__
        raise InputError(
            f"{path}: cannot be read ({problem}); check that it is whole and of its suffix's format"
        ) from error


def warn(message: str) -> None:
    """Issue a `SimulationWarning`."""
    warnings.warn(message, SimulationWarning, stacklevel=2)
