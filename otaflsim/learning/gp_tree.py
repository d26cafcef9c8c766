"""Multi-class GP classification by a tree of binary GPs with Pólya-Gamma augmentation."""

from __future__ import annotations

import math

from otaflsim.core.errors import Diverged
from otaflsim.core.lazy import np, torch
from otaflsim.learning.prototypes import class_means

VARIANCE = 8.0
_JITTER = 1e-3
_QUADRATURE_POINTS = 20
_SERIES_TERMS = 40
# Each chain factorises its own kernel matrix. The chains are processed in groups, so that a group's
# matrices stay within this many values.
_FACTORED_VALUES = 2**23


class GpTree:
    """A tree of binary GP classifiers.

    Each node splits its classes in two, by 2-means on their mean embeddings, and holds one GP.
    """

    def __init__(
        self,
        z: torch.Tensor,
        y: torch.Tensor,
        rng: np.random.Generator,
        *,
        chains: int,
        sweeps: int,
    ) -> None:
        _require_finite(z)
        self._rng, self._chains, self._sweeps = rng, chains, sweeps
        self._labels, dense = y.unique(return_inverse=True)
        means = class_means(z, dense, len(self._labels)).double().cpu().numpy()
        self.nodes = [
            (self._labels[left], self._labels[right])
            for left, right in _splits(means, np.arange(len(means)), rng)
        ]

    def loss(self, z: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        """Sum, over the nodes, the mean −log p of half their samples given the other half."""
        _require_finite(z)
        total = 0 * z.sum()  # a client with one class has no node, and a zero gradient
        for left, right in self.nodes:
            sides = [torch.where(torch.isin(y, side))[0] for side in (left, right)]
            sides = [rows[self._rng.permutation(len(rows))] for rows in sides]
            asked = torch.cat([rows[: len(rows) // 2] for rows in sides])
            given = torch.cat([rows[len(rows) // 2 :] for rows in sides])
            if len(asked):
                p = self._goes_left(z[given], torch.isin(y[given], left), z[asked])
                total = (
                    total - (torch.where(torch.isin(y[asked], left), p, 1 - p) + 1e-12).log().mean()
                )
        return total

    def predict(
        self, z: torch.Tensor, y: torch.Tensor, query: torch.Tensor, classes: int
    ) -> torch.Tensor:
        """Return the class probabilities [m, classes] of ``query``, as products along paths."""
        probabilities = query.new_zeros(len(query), classes)
        probabilities[:, self._labels] = 1
        for left, right in self.nodes:
            given = torch.isin(y, torch.cat([left, right]))
            p = self._goes_left(z[given], torch.isin(y[given], left), query)[:, None]
            probabilities[:, left] *= p
            probabilities[:, right] *= 1 - p
        return probabilities

    def _goes_left(
        self, z: torch.Tensor, is_left: torch.Tensor, query: torch.Tensor
    ) -> torch.Tensor:
        """Return the probability [m] that each query belongs to the node's left side.

        It is the mean over chains of exp E log σ(f), as pFedGP's authors compute it.
        """
        gram = kernel(z, z) + _JITTER * torch.eye(len(z), dtype=z.dtype, device=z.device)
        kappa = is_left.to(z) - 0.5
        omega = gibbs(gram.detach(), kappa, self._rng, self._chains, self._sweeps)
        cross = kernel(z, query)
        # The backward pass keeps every factor, so taking turns would save it nothing.
        groups = [omega] if gram.requires_grad else omega.split(_chains_together(len(z)))
        moments = [predictive(gram, cross, kappa, group) for group in groups]
        mean, variance = map(torch.cat, zip(*moments, strict=True))
        points, weights = map(z.new_tensor, np.polynomial.hermite.hermgauss(_QUADRATURE_POINTS))
        latent = mean[..., None] + (2 * variance).sqrt()[..., None] * points
        expected_log = torch.nn.functional.logsigmoid(latent) @ weights / math.sqrt(math.pi)
        return expected_log.exp().mean(0)


def _chains_together(samples: int) -> int:
    return max(1, _FACTORED_VALUES // max(1, samples**2))


def kernel(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Return 8·exp(−‖u − u′‖²/2) between the rows of ``a`` and ``b``, scaled to unit length."""
    a, b = (torch.nn.functional.normalize(rows, dim=1) for rows in (a, b))
    return VARIANCE * (a @ b.T - 1).exp()


def predictive(
    gram: torch.Tensor, cross: torch.Tensor, kappa: torch.Tensor, omega: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the latent mean and variance [chains, m], given ω [chains, n] and ``cross`` [n, m].

    Given ω, the labels act as observations κ/ω with noise variance 1/ω.
    """
    factor = torch.linalg.cholesky(gram + torch.diag_embed(1 / omega))
    columns = torch.cat([(kappa / omega)[..., None], cross.expand(len(omega), -1, -1)], -1)
    whitened = torch.linalg.solve_triangular(factor, columns, upper=False)
    observed, asked = whitened[..., :1], whitened[..., 1:]
    variance = VARIANCE + _JITTER - asked.square().sum(1)
    return (observed * asked).sum(1), variance.clamp(min=_JITTER)


def gibbs(
    gram: torch.Tensor, kappa: torch.Tensor, rng: np.random.Generator, chains: int, sweeps: int
) -> torch.Tensor:
    """Return ω [chains, n] after Gibbs ``sweeps`` of f | ω and ω | f from the prior. κ is ±½."""

    def normal() -> torch.Tensor:
        return torch.from_numpy(rng.standard_normal((chains, len(kappa)))).to(gram)

    def solve(residual: torch.Tensor, omega: torch.Tensor) -> torch.Tensor:
        factor = torch.linalg.cholesky(gram + torch.diag_embed(1 / omega))
        return residual[..., None].cholesky_solve(factor)[..., 0]

    together = _chains_together(len(kappa))
    root = torch.linalg.cholesky(gram.double()).to(gram)
    omega = polya_gamma(normal() @ root.T, rng)
    for _ in range(sweeps):
        # A prior draw, corrected by its own residual, is a posterior draw.
        prior = normal() @ root.T
        residual = kappa / omega - prior - normal() / omega.sqrt()
        solved = map(solve, residual.split(together), omega.split(together))
        omega = polya_gamma(prior + torch.cat(list(solved)) @ gram, rng)
    return omega


def polya_gamma(c: torch.Tensor, rng: np.random.Generator) -> torch.Tensor:
    """Draw from PG(1, c) by its series of exponentials. The omitted terms enter by their mean."""
    halves = torch.arange(_SERIES_TERMS).to(c) + 0.5
    scales = 1 / (2 * math.pi**2 * halves**2 + c[..., None] ** 2 / 2)
    terms = torch.from_numpy(rng.standard_exponential(tuple(scales.shape), np.float32)).to(c)
    size = c.abs().clamp(min=1e-6)
    return (size / 2).tanh() / (2 * size) + (scales * (terms - 1)).sum(-1)


def _splits(
    means: np.ndarray, members: np.ndarray, rng: np.random.Generator
) -> list[tuple[np.ndarray, np.ndarray]]:
    from scipy.cluster.vq import kmeans, vq

    if len(members) < 2:
        return []
    is_left = np.arange(len(members)) < len(members) // 2
    if len(members) > 2:
        cluster, _ = vq(means[members], kmeans(means[members], 2, iter=50, seed=rng)[0])
        if cluster.min() < cluster.max():  # classes that coincide are simply halved
            is_left = cluster == cluster[0]
    left, right = members[is_left], members[~is_left]
    return [(left, right), *_splits(means, left, rng), *_splits(means, right, rng)]


def _require_finite(z: torch.Tensor) -> None:
    if not z.isfinite().all():
        raise Diverged("an embedding is not finite")
