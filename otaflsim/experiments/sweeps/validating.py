"""Provides the validation data on which a tuned sweep chooses its candidates."""

from functools import cache

from otaflsim import data
from otaflsim.core.errors import InputError
from otaflsim.core.settings import Table
from otaflsim.experiments.sweeps.given import PythonArguments
from otaflsim.experiments.sweeps.work import Training

_FRACTION = 0.2


class Validating:
    """Parses the points of a tuned sweep, and holds out validation data where they have none.

    Cases that tune nothing hold out the same samples, so that all cases stay paired by seed.
    """

    def __init__(self, given: PythonArguments) -> None:
        self._given, self._has_own_set = given, cache(data.has_validation_set)

    def parse(self, table: Table) -> Training:
        work = Training.parse(table, self._given)
        config, fraction = work.config, work.config.data.validation_fraction
        if config.patience and config.stop_at:
            raise InputError(
                "patience: a run that stops early cannot be compared at the cost of stop_at; "
                "remove one of the two from a tuned sweep"
            )
        if fraction == 0:
            raise InputError(
                "data.validation_fraction: is 0, but [tune] chooses on validation data; remove it"
            )
        classes, is_read = config.objective.has_classes, self._given.clients is None
        if fraction or (is_read and self._has_own_set(config.data, classes=classes)):
            return work
        held_out = config.data.model_copy(update={"validation_fraction": _FRACTION})
        return Training(config.model_copy(update={"data": held_out}), self._given)
