"""Defines ``model.json``, which holds what is needed to use a run's weights without its data."""

import json
import math
from pathlib import Path

import torch

from otaflsim.core.errors import InputError
from otaflsim.core.files import write_text
from otaflsim.core.settings import Settings
from otaflsim.data.encoding import Encoding
from otaflsim.learning.engine.looped import training_state
from otaflsim.learning.engine.modules import as_real

DESCRIPTION = "model.json"


class Description(Settings):
    encoding: Encoding
    trained: tuple[tuple[str, tuple[int, ...]], ...]
    """The name and shape of each tensor that a checkpoint holds, in its order."""
    constants: dict[str, tuple[float, float]]
    """The norm and a weighted sum of each tensor that no checkpoint holds, as when frozen."""
    layers: dict[str, str] | None = None
    """The kind of each layer, since weights of the same shapes fit other activations too."""

    @classmethod
    def of(cls, encoding: Encoding, module: torch.nn.Module) -> "Description":
        weights = {name: p for name, p in module.named_parameters() if p.requires_grad}
        trained = {**weights, **training_state(module)}
        known = set(map(id, trained.values()))
        constants = {
            name: _signature(tensor)
            for name, tensor in module.state_dict(keep_vars=True).items()
            if isinstance(tensor, torch.Tensor) and id(tensor) not in known
            if not name.endswith("num_batches_tracked")
        }
        shapes = tuple((name, tuple(as_real(t).shape)) for name, t in trained.items())
        return cls(encoding=encoding, trained=shapes, constants=constants, layers=_layers(module))

    def save(self, folder: Path) -> None:
        write_text(folder / DESCRIPTION, json.dumps(self.to_table(), ensure_ascii=False) + "\n")

    @classmethod
    def load(cls, folder: Path) -> "Description | None":
        """Read the folder's ``model.json``, or return None if it has none."""
        path = folder / DESCRIPTION
        try:
            return cls.parse(json.loads(path.read_bytes())) if path.exists() else None
        except ValueError:
            raise InputError(f"{path} is damaged; delete it, and the data is read again") from None

    def require_same(self, module: torch.nn.Module) -> None:
        """Refuse a ``module`` whose trained shapes or untrained tensors differ from the run's."""
        found = self.of(self.encoding, module)
        if found.trained != self.trained:
            pairs = zip([*self.trained, None], [*found.trained, None], strict=False)
            theirs, ours = next(pair for pair in pairs if pair[0] != pair[1])
            raise InputError(
                f"model: trains {ours or 'no more'} where the run trained {theirs or 'no more'}; "
                "give the same network, with the same parts frozen"
            )
        for name in sorted(self.constants | found.constants):
            then, now = (d.constants.get(name, (math.nan, math.nan)) for d in (self, found))
            if not math.dist(then, now) <= 1e-5 * then[0]:
                raise InputError(
                    f"model: {name} is not trained, so the run did not store it, and it differs "
                    "from the run's; give the model that the run began with"
                )

    def require_same_layers(self, module: torch.nn.Module) -> None:
        """Refuse a ``module`` that has other layers around the same weights."""
        then, now = self.layers or {}, _layers(module)
        for name in then | now if then else ():
            if then.get(name) != now.get(name):
                raise InputError(
                    f"model: layer {name} is {now.get(name, 'absent')}, but was "
                    f"{then.get(name, 'absent')} in the run; give the same network, or, if it "
                    "computes the same, pass strict=False"
                )


def _layers(module: torch.nn.Module) -> dict[str, str]:
    return {name: _kind(layer) for name, layer in module.named_modules() if name}


def _kind(layer: torch.nn.Module) -> str:
    """Describe a layer by its class, with its settings if it is one of torch's own.

    The text of any other layer may show weights or devices.
    """
    home = type(layer).__module__
    is_plain = home.startswith("torch.nn.modules.") and not home.endswith(".container")
    return f"{type(layer).__name__}({layer.extra_repr() if is_plain else ''})"


def _signature(tensor: torch.Tensor) -> tuple[float, float]:
    """Return a tensor's norm and a weighted sum of its entries.

    Unlike a hash, the pair tolerates rounding. The weighted sum depends on the entries' order.
    """
    values = as_real(tensor.detach()).flatten().cpu().double().nan_to_num(0.0, 0.0, 0.0)
    weights = torch.arange(len(values), dtype=torch.float64).sin_()
    return float(values.norm()), float(values @ weights)
