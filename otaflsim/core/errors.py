"""The errors and the warning that otaflsim addresses to its user."""

import warnings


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


def warn(message: str) -> None:
    """Issue a `SimulationWarning`."""
    warnings.warn(message, SimulationWarning, stacklevel=2)
