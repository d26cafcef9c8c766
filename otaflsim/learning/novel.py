"""The novel-class protocol: new clients classify classes that training never saw."""

from __future__ import annotations

from pydantic import Field, PositiveInt

from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.core.lazy import np, torch
from otaflsim.core.settings import Settings
from otaflsim.data.samples import Samples
from otaflsim.learning.prototypes import nearest_prototype


class NovelTrials(Settings):
    """Sets the trials in which new clients classify classes that training never saw.

    A trial divides the samples of some unseen classes evenly among new clients. Each client splits
    its samples at random into a support half and a query half. It classifies the queries by their
    nearest prototype, which is a class's mean embedding in the support half.
    """

    ways: int = Field(5, ge=2)
    """The number of classes in a trial."""
    clients: PositiveInt = 10
    """The number of new clients in a trial."""
    validation_trials: PositiveInt = 500
    """The number of trials on the validation classes at each evaluation."""
    test_trials: int = Field(1000, ge=2)
    """The number of trials on the test classes at each evaluation."""

    def check(self, held_out: Samples) -> None:
        """Raise `InputError` if ``held_out`` has too few classes or samples for a trial."""
        _, counts = held_out.y.unique(return_counts=True)
        if len(counts) < self.ways:
            raise InputError(f"novel.ways: only {len(counts)} classes are held out; ask for fewer")
        if counts.min() < self.clients:
            raise InputError(
                f"novel.clients: a held-out class has only {int(counts.min())} samples; "
                "ask for no more clients than that"
            )

    def accuracies(self, embedded: Samples, key: Key, trials: int) -> np.ndarray:
        """Return each trial's mean accuracy over clients [trials], given embeddings [m, f]."""
        from otaflsim.learning.evaluation import best_class

        labels = embedded.labels
        members = [np.flatnonzero(labels == label) for label in embedded.classes]
        classes = int(labels.max()) + 1
        results = embedded.x.new_empty(trials, self.clients)
        for trial in range(trials):
            rng = key.child(trial).numpy()
            chosen = rng.choice(len(members), self.ways, replace=False)
            dealt = [np.array_split(rng.permutation(members[k]), self.clients) for k in chosen]
            for client, shares in enumerate(zip(*dealt, strict=True)):
                rows = np.array_split(rng.permutation(np.concatenate(shares)), 2)
                support, query = map(embedded.take, rows)
                guesses = best_class(
                    nearest_prototype(support.x, labels[rows[0]], query.x, classes)
                )
                results[trial, client] = torch.mean(guesses == query.y, dtype=results.dtype)
        return results.mean(1).double().cpu().numpy()
