"""Classification by distance to class means, and the two losses of MetaVers."""

from __future__ import annotations

from otaflsim.core.lazy import np, torch
from otaflsim.core.transfer import to_device_of
from otaflsim.learning.cohort import Cohort


def class_means(z: torch.Tensor, y: torch.Tensor, classes: int) -> torch.Tensor:
    """Return each class's mean [classes, f] of embeddings ``z`` [m, f], or zero if it is absent."""
    members = (y == torch.arange(classes, device=y.device)[:, None]).to(z.dtype)
    return members @ z / members.sum(1, keepdim=True).clamp(min=1)


def squared_distances(z: torch.Tensor, centres: torch.Tensor) -> torch.Tensor:
    """Return ‖z − c‖² [m, k] for ``z`` [m, f] and ``centres`` [k, f]."""
    # Centring first keeps the expansion accurate when all embeddings share a large offset.
    origin = centres.detach().mean(0)
    z, centres = z - origin, centres - origin
    return z.square().sum(1, keepdim=True) - 2 * z @ centres.T + centres.square().sum(1)


def nearest_prototype(
    support: torch.Tensor, labels: np.ndarray, query: torch.Tensor, classes: int
) -> torch.Tensor:
    """Return the scores [m, classes] of ``query``: minus its squared distance to each prototype.

    A class without ``support`` embeddings scores −∞.
    """
    present, dense = (
        to_device_of(support, part, torch.int64) for part in np.unique(labels, return_inverse=True)
    )
    scores = query.new_full((len(query), classes), -torch.inf)
    scores[:, present] = -squared_distances(query, class_means(support, dense, len(present)))
    return scores


def prototype_loss(z: torch.Tensor, y: torch.Tensor, support_size: int, ways: int) -> torch.Tensor:
    """Return L_S, the queries' mean cross-entropy against the prototypes of the support set.

    The first ``support_size`` rows of ``z`` [m, f] are the support. With no query it is zero.
    """
    prototypes = class_means(z[:support_size], y[:support_size], ways)
    logits = -squared_distances(z[support_size:], prototypes)
    total = torch.nn.functional.cross_entropy(logits, y[support_size:], reduction="sum")
    return total / max(1, len(logits))


def local_margin(centroids: torch.Tensor) -> torch.Tensor:
    """Return the mean distance, not squared, between the pairs of two or more ``centroids``."""
    return torch.pdist(centroids).mean()


def triplet_loss(
    z: torch.Tensor, y: torch.Tensor, centroids: torch.Tensor, margin: torch.Tensor | float
) -> torch.Tensor:
    """Return L_T, the mean over classes k of the mean of max(0, D(c_k, u) − D(c_k, v) + margin).

    u runs over the embeddings of class k and v over all the others. It needs two classes.
    """
    from_own_centroid = squared_distances(z, centroids).T[y]  # [u, v]: D(c_y(u), z_v)
    hinge = (from_own_centroid.diagonal()[:, None] - from_own_centroid + margin).relu()
    other = y[:, None] != y
    negatives = other.sum(1)
    pairs = negatives * (len(y) - negatives)
    return ((hinge * other).sum(1) / pairs).sum() / len(centroids)


def holdings(cohort: Cohort) -> torch.Tensor:
    """Return whether each client has training samples of each class, [n, classes]."""
    holds = [np.isin(range(cohort.task.classes), data.classes) for data in cohort.train]
    return to_device_of(cohort.weights, np.stack(holds), torch.bool)
