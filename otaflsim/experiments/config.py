"""The config of one training run."""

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
    """A training experiment. Every key has a default: FOMAML on mnist5k over Rayleigh fading."""

    seed: Seed = 0
    """Fixes the partition, the initial weights, the batches and the channel."""
    rounds: Rounds = 300
    """Communication rounds. Raise it to extend a finished run."""
    stop_at: StopAt | None = None
    """End the run at a cost, such as an airtime. `rounds` is then the most that it may take."""
    eval_every: PositiveInt = 10
    """Rounds between evaluations. There is also one before the first round and after the last."""
    clients_per_round: PositiveInt | None = None
    """Default: the algorithm's own; every client for FOMAML, MAML and FedSGD."""
    patience: PositiveInt | None = None
    """Stop after this many evaluations since the best validation score."""
    patience_counts: Literal["evaluations", "drops"] | None = None
    """With ``drops``, `patience` counts only evaluations that fall below the one before."""
    device: str = "auto"
    """``cpu``, ``cuda``, ``cuda:1``, or ``auto`` for CUDA where there is one; not ``mps``."""
    dtype: Literal["float32", "float64"] = "float32"
    """Precision of the model, the updates and the radio."""
    threads: PositiveInt | None = None
    """CPU threads, at most one a core. Default: as many as torch uses."""
    chunk_size: PositiveInt | None = None
    """Clients computed together. It changes memory, speed and rounding, and no random draw."""
    compiled: bool = True
    """Use the fused CPU convolution where there is a C compiler. It changes only rounding."""
    from_python: tuple[Literal["model", "clients"], ...] | None = None
    """Written to a run folder whose model or clients were Python arguments, which a rerun needs."""

    data: DataConfig = Field(default_factory=DataConfig)
    """The samples and their partition."""
    objective: Annotated[Objective, BeforeValidator(OBJECTIVES.build)] = Field(
        default_factory=lambda: OBJECTIVES.build({})
    )
    """The loss and the score: ``classification``, ``regression``, ``mse`` or your own."""
    model: Annotated[Model, BeforeValidator(MODELS.build)] = Field(
        default_factory=lambda: MODELS.build({})
    )
    """The network."""
    algorithm: Annotated[Algorithm, BeforeValidator(ALGORITHMS.build)] = Field(
        default_factory=lambda: ALGORITHMS.build({})
    )
    """The learning method."""
    link: AnyLink = Field(default_factory=lambda: build_link({}))
    """The radio."""
    devices: Devices | None = None
    """The clients' processors and batteries. It turns the clock on."""
    protocol: Annotated[Protocol | None, BeforeValidator(PROTOCOLS.build_optional)] = None
    """Who computes and who sends when. By default the server waits for all whom it chose."""
    novel: NovelTrials | None = None
    """How held-out classes are tested, with ``data.novel_classes``."""

    @property
    def has_own_model(self) -> bool:
        """Whether the network is a user's, which this package's tests have not seen."""
        return "model" in (self.from_python or ()) or not is_built_in(self.model)

    @property
    def link_as_met(self) -> Link:
        """The link with whatever the protocol adds to it, such as the other cells' interference."""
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
            raise BadKey("patience_counts", "has no effect without patience; set that too")
        if self.algorithm.needs_each_upload and not self.link.separable:
            problem = f"{self.link.scheme} delivers only a sum, but {self.algorithm.name} needs"
            raise BadKey("link.scheme", f"{problem} each client's update; use ideal or digital")
        if self.algorithm.needs_each_upload and self.link.groups:
            problem = f"{self.algorithm.name} uses each client's update, and not their combination"
            raise BadKey("link.groups", f"{problem}; remove the groups")
        self._check_objective()
        self._check_clock()
        if self.data.new_clients and not self.algorithm.serves_new_clients:
            problem = f"{self.algorithm.name} has no model for a client that it did not train"
            raise BadKey("data.new_clients", f"{problem}; remove the key, or choose another")
        novel_classes = bool(self.data.novel_classes)
        self.algorithm.check_run_settings(rounds=self.rounds, novel_classes=novel_classes)
        if self.novel and not self.data.novel_classes:
            raise BadKey("novel", "needs held-out classes; set data.novel_classes = true")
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
            problem = f"{algorithm.name} has a loss of its own, on embeddings"
        elif algorithm.needs_class_labels and not objective.has_classes:
            problem = f"{algorithm.name} needs class labels"
        elif self.data.novel_classes and not objective.has_classes:
            problem = "data.novel_classes needs class labels"
        else:
            return
        raise BadKey("objective", f"{problem}; use classification, or another algorithm")


def parse_run(flat: Table, remedy: str = "use that command") -> Config:
    """The `Config` of a flat table that describes a single run; ``remedy`` is for a sweep's."""
    table = nest(flat)
    for name in ("sweep", "tune", "updates"):
        if name in table:
            raise InputError(f"{name}: only `otaflsim sweep` reads this table; {remedy}")
    return Config.parse(table)
