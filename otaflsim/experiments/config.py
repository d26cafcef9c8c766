"""Defines the config of one training run."""

import re
from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, field_validator, model_validator

from otaflsim.core.devices import NO_APPLE_GPU
from otaflsim.core.errors import InputError
from otaflsim.core.family import is_built_in
from otaflsim.core.settings import BadKey, Settings, Table, refuse_shadowing
from otaflsim.data import DataConfig
from otaflsim.data.catalog import CATALOG
from otaflsim.experiments.stop_at import StopAt
from otaflsim.experiments.tables import nest
from otaflsim.learning.algorithms import ALGORITHMS, Algorithm
from otaflsim.learning.models import MODELS, Model
from otaflsim.learning.novel import NovelTrials
from otaflsim.learning.objectives import OBJECTIVES, Classification, Objective
from otaflsim.links import Link, build_link, link_keys
from otaflsim.links.link import MAX_ROUNDS
from otaflsim.protocols import PROTOCOLS, Devices, Protocol
from otaflsim.protocols.synchronous import Synchronous

Seed = Annotated[int, Field(ge=0, lt=2**63)]
Rounds = Annotated[int, Field(ge=1, le=MAX_ROUNDS)]
AnyLink = Annotated[Link, BeforeValidator(build_link)]


class Config(Settings):
    """The settings of one training experiment.

    Every key has a default. An empty config trains FOMAML on mnist5k over Rayleigh fading.
    """

    seed: Seed = 0
    """The random seed.

    It fixes the data partition, the initial weights, the batches and the channel.
    """
    rounds: Rounds = 300
    """The number of communication rounds. Raise it to extend a finished run."""
    stop_at: StopAt | None = None
    """Ends the run when a cumulative cost, such as the airtime, reaches a limit.

    `rounds` is then the largest number of rounds that the run may take.
    """
    eval_every: PositiveInt = 10
    """The number of rounds between evaluations.

    The model is also evaluated before the first round and after the last.
    """
    clients_per_round: PositiveInt | None = None
    """The largest number of clients that take part in a round.

    The default depends on the algorithm. FOMAML, MAML and FedSGD use every client.
    """
    patience: PositiveInt | None = None
    """Stops the run early when this many evaluations have passed since the best validation score.

    It needs validation data.
    """
    patience_counts: Literal["evaluations", "drops"] | None = None
    """Which evaluations count towards `patience`.

    By default, all since the best one count. With ``drops``, an evaluation counts only if its score
    is worse than the one before.
    """
    device: str = "auto"
    """The device that trains the model: ``cpu``, ``cuda``, or one GPU such as ``cuda:1``.

    ``auto`` uses CUDA if it is available. Apple's ``mps`` is not supported.
    """
    dtype: Literal["float32", "float64"] = "float32"
    """The floating-point precision of the model, the updates and the radio signals."""
    threads: PositiveInt | None = None
    """The number of CPU threads, which may not exceed the number of cores.

    By default, the run uses as many as torch does.
    """
    chunk_size: PositiveInt | None = None
    """The number of clients that are computed together.

    It affects memory, speed and rounding, but no random draw. By default, it is chosen to suit the
    device.
    """
    compiled: bool = True
    """Whether to use the fused CPU convolution, if a C compiler is available.

    It is faster, and changes the results only by rounding.
    """
    from_python: tuple[Literal["model", "clients"], ...] | None = None
    """Records that the model or the clients were passed as Python arguments.

    otaflsim writes this key to the run folder, and a rerun then needs the same arguments.
    """

    data: DataConfig = Field(default_factory=DataConfig)
    """The data set, and how it is partitioned among the clients."""
    objective: Annotated[Objective, BeforeValidator(OBJECTIVES.build)] = Field(
        default_factory=lambda: OBJECTIVES.build({})
    )
    """The loss and the score: ``classification``, ``regression``, ``mse`` or your own."""
    model: Annotated[Model, BeforeValidator(MODELS.build)] = Field(
        default_factory=lambda: MODELS.build({})
    )
    """The neural network that is trained."""
    algorithm: Annotated[Algorithm, BeforeValidator(ALGORITHMS.build)] = Field(
        default_factory=lambda: ALGORITHMS.build({})
    )
    """The federated learning algorithm."""
    link: AnyLink = Field(default_factory=lambda: build_link({}))
    """The radio link between the clients and the server."""
    devices: Devices | None = None
    """The clients' processors and batteries. This table also turns the simulated clock on."""
    protocol: Annotated[Protocol | None, BeforeValidator(PROTOCOLS.build_optional)] = None
    """The protocol, which decides when each client computes and sends.

    By default, the server waits for all the clients that it chose.
    """
    novel: NovelTrials | None = None
    """How the model is tested on held-out classes. It needs ``data.novel_classes``."""

    @property
    def has_own_model(self) -> bool:
        """Whether the network is a user's own, and so needs further checks."""
        return "model" in (self.from_python or ()) or not is_built_in(self.model)

    @property
    def effective_link(self) -> Link:
        """The link with the protocol's additions, such as the interference from other cells."""
        return self.chosen_protocol.link_for(self.link)

    @property
    def chosen_protocol(self) -> Protocol:
        return self.protocol or Synchronous()

    @property
    def has_clock(self) -> bool:
        return bool(self.devices or self.chosen_protocol.round_seconds)

    @classmethod
    def _unknown_key(cls, key: str, table: Mapping[str, object]) -> str:
        tables = {"link": link_keys("analog"), "data": {*DataConfig.model_fields}}
        tables |= {
            "devices": {*Devices.model_fields},
            "protocol": {*Synchronous.model_fields} - {"name"},
        }
        for name, keys in tables.items():
            if key.lower() in keys:
                return f"unknown key; did you mean '{name}.{key.lower()}'?"
        return super()._unknown_key(key, table)

    @field_validator("device")
    @classmethod
    def _check_device(cls, device: str) -> str:
        if device.lower().partition(":")[0] == "mps":
            raise ValueError(f'{NO_APPLE_GPU}; use "cpu"')
        if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9]\d?))?", device.lower()):
            raise ValueError(f"expected auto, cpu, cuda or cuda:N, got {device!r}")
        return device.lower()

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.patience_counts and not self.patience:
            raise BadKey(
                "patience_counts", "this setting has no effect without patience; set patience too"
            )
        if self.algorithm.needs_each_upload and not self.link.separable:
            problem = (
                f"{self.link.scheme} delivers only the sum of the updates, but "
                f"{self.algorithm.name} needs"
            )
            raise BadKey("link.scheme", f"{problem} each client's update; use ideal or digital")
        if self.algorithm.needs_each_upload and self.link.groups:
            problem = (
                f"{self.algorithm.name} uses each client's update, and groups deliver only a "
                "combination of them"
            )
            raise BadKey("link.groups", f"{problem}; remove the groups")
        self._check_objective()
        self._check_clock()
        if self.data.new_clients and not self.algorithm.serves_new_clients:
            problem = f"{self.algorithm.name} has no model for a client that it did not train"
            raise BadKey(
                "data.new_clients", f"{problem}; remove the key, or choose another algorithm"
            )
        novel_classes = bool(self.data.novel_classes)
        self.algorithm.check_run_settings(rounds=self.rounds, novel_classes=novel_classes)
        if self.novel and not self.data.novel_classes:
            raise BadKey(
                "novel", "this table needs held-out classes; set data.novel_classes = true"
            )
        if self.data.novel_classes:
            if not self.algorithm.uses_prototypes:
                problem = f"{self.algorithm.name} does not classify by prototypes; use metavers"
                raise BadKey("data.novel_classes", problem)
            vars(self)["novel"] = self.novel or NovelTrials()
        return self

    def _check_clock(self) -> None:
        if self.protocol:
            try:
                refuse_shadowing(type(self.protocol))
            except BadKey as error:
                raise BadKey(f"protocol.{error.key}", str(error)) from None
            self.protocol.check(self.algorithm, self.link, self.devices)
        if self.stop_at:
            self.stop_at.check(has_clock=self.has_clock, has_devices=bool(self.devices))

    def _check_objective(self) -> None:
        algorithm, objective, name = self.algorithm, self.objective, str(self.data.name)
        if self.data.has_tasks and objective.has_classes != bool(CATALOG[name].classes):
            if objective.has_classes:
                raise BadKey("objective", f'{name} has no classes; set it to "mse" or "regression"')
            raise BadKey("objective", f"{name} has class labels; use classification")
        if algorithm.embeds and type(objective) is not Classification:
            problem = f"{algorithm.name} has its own loss, which it computes on embeddings"
        elif algorithm.needs_class_labels and not objective.has_classes:
            problem = f"{algorithm.name} needs class labels"
        elif self.data.novel_classes and not objective.has_classes:
            problem = "data.novel_classes needs class labels"
        else:
            return
        raise BadKey("objective", f"{problem}; use classification, or another algorithm")


def parse_run(flat: Table, remedy: str = "run this config with that command") -> Config:
    """Parse the flat table of a single run into a `Config`.

    A sweep's table is refused, with an error that ends in ``remedy``.
    """
    table = nest(flat)
    for name in ("sweep", "tune", "updates"):
        if name in table:
            raise InputError(f"{name}: only `otaflsim sweep` reads this table; {remedy}")
    return Config.parse(table)
