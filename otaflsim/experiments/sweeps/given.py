"""Holds the model and the clients that a sweep is given from Python, for all its points."""

import io
from dataclasses import dataclass
from functools import cached_property

import torch

from otaflsim.core.errors import InputError
from otaflsim.experiments.experiment import Clients
from otaflsim.learning.engine.copies import has_gradient_hooks

_REMEDY = "define the model's class in a module that the workers can import, or use workers=1"


@dataclass(frozen=True, eq=False)
class PythonArguments:
    model: torch.nn.Module | None = None
    clients: Clients | None = None

    @property
    def names(self) -> list[str]:
        return [name for name in ("model", "clients") if getattr(self, name) is not None]

    @cached_property
    def packed(self) -> bytes:
        """The model and the clients as bytes.

        Views of one tensor stay shared, unlike with pickle.
        """
        if not self.names:
            return b""
        if self.model is not None and has_gradient_hooks(self.model):
            raise InputError(
                "model: the hooks on its gradients cannot be sent to workers; register them in the "
                "build method of a Model plug-in, or use workers=1"
            )
        buffer = io.BytesIO()
        try:
            torch.save((self.model, self.clients), buffer)
        except Exception as error:  # pickling runs a user's code
            raise InputError(f"model: cannot be sent to workers ({error}); {_REMEDY}") from None
        return buffer.getvalue()

    @classmethod
    def unpack(cls, packed: bytes) -> "PythonArguments":
        """Rebuild the arguments from `packed`.

        This unpickles them, so use it only on bytes from the process that started this work.
        """
        if not packed:
            return cls()
        try:
            return cls(*torch.load(io.BytesIO(packed), weights_only=False))
        except (AttributeError, ImportError) as error:
            raise InputError(f"model: cannot be rebuilt by workers ({error}); {_REMEDY}") from None
