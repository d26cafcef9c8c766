"""Theorem 1 of Li, Chen and Yang's OTA-FOMAML paper, as printed and as corrected.

Both bound (1/T) Σ E‖∇F(wᵗ)‖² over rounds 0 to T − 1, where F(w) is the mean over clients of
f_n(w − α∇f_n(w)). They take full batches, every client in every round, and flat fading that is
independent between clients and rounds.
"""

import math
from dataclasses import asdict, dataclass

from otaflsim.core.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Theorem1:
    """The convergence bound of the OTA-FOMAML paper, given its constants in the paper's symbols.

    The constants must hold at every point that the weights reach.
    """

    gap: float
    """The initial optimality gap F(w⁰) − F*."""
    L: float
    """The smoothness constant: each ∇f_n is L-Lipschitz."""
    G: float
    """The bound on the gradients: each ‖∇f_n‖ is at most G."""
    rho: float
    """The Lipschitz constant ρ of each Hessian, which is 0 for quadratic losses. Only the corrected
    bound needs it."""
    sigma: float
    """The clients' dissimilarity (Assumption 3). Only the printed bound needs it."""
    d: int
    """The number of parameters."""
    clients: int
    """N, the number of clients."""
    rounds: int
    """T, the number of rounds."""
    alpha: float
    """α, the clients' step size."""
    beta: float
    """β, the server's step size."""
    mu_h: float = 1.0
    """μ_h, the mean of |H|."""
    sigma_h: float = 0.0
    """σ_h, the standard deviation of |H|."""
    sigma_g: float = 0.0
    """σ_g, the standard deviation of each entry of the noise ξ in eq. 13."""

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            divides = name in ("clients", "rounds", "beta")
            if not 0 <= value < math.inf or (divides and value == 0):
                least = "above 0" if divides else "of 0 or more"
                raise InputError(f"{name}: give a finite number {least}, not {value}")

    @property
    def meta_smoothness(self) -> float:
        """L_F, a Lipschitz constant of ∇F."""
        return self.L * (1 + self.alpha * self.L) ** 2 + self.alpha * self.rho * self.G

    @property
    def _transient(self) -> float:
        return 2 * self.gap / (self.beta * self.rounds)

    def printed(self) -> float:
        """Return the bound as printed in equations 18 to 20, which is not a valid bound.

        They are kept to the letter, dσ_g included, except that the vector ∇F(w⁰) is read as F(w⁰).
        """
        inner = (self.alpha * self.L) ** 2
        moment = (1 + inner) * (self.G**2 + self.sigma**2) / self.clients
        c1 = 8 * ((self.mu_h - 1) ** 2 + inner) * moment
        c2 = 4 * (self.mu_h**2 + self.sigma_h**2) * moment + self.d * self.sigma_g
        return self._transient + c1 + self.beta * self.L * c2

    def corrected(self) -> float:
        """Return the bound that the paper's argument supports. It holds for every β > 0."""
        bias = (abs(self.mu_h - 1) + self.alpha * self.L) * self.G
        gain = self.mu_h**2 + self.sigma_h**2 / self.clients
        power = gain * self.G**2 + self.d * self.sigma_g**2
        return self._transient + bias**2 + self.beta * self.meta_smoothness * power
