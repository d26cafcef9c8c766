"""The parts of a model that algorithms treat differently: its head, body and norm layers."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.core.lazy import torch

if TYPE_CHECKING:
    from otaflsim.learning.engine import Engine


def top(engine: Engine, count: int, key: str) -> torch.Tensor:
    """Return a mask [d] of the last ``count`` layers in the forward pass.

    ``key`` is the config key that an error names.
    """
    names = engine.layers
    if count >= len(names):
        raise InputError(
            f"{key}: the model has only {len(names)} layers, so none would be left for its body; "
            "use a deeper model, or fewer layers in the head"
        )
    return _mask(engine, names[-count:])


def batch_norms(engine: Engine) -> torch.Tensor:
    """Return a mask [d] of the layers that keep running statistics."""
    statistics = (name.rpartition(".") for name in engine.buffer_layout)
    return _mask(engine, {layer for layer, _, leaf in statistics if leaf.startswith("running_")})


class Features:
    """A classifier cut before its last dense layer, whose inputs are the features."""

    def __init__(self, engine: Engine, sample: torch.Tensor) -> None:
        """Split the model, and check on the batch ``sample`` that the parts reproduce the whole."""
        from otaflsim.learning.engine.looped import seeded_globally
        from otaflsim.learning.engine.modules import layer_of, outputs_of, sharing_frozen

        whole, body = engine.modules_with([engine.weights()] * 2, [engine.buffers()] * 2).eval()
        name = engine.layers[-1]
        head = whole.get_submodule(name)
        fits = bool(name) and isinstance(head, torch.nn.Linear) and len(engine.layers) > 1
        if fits:
            body.set_submodule(name, torch.nn.Identity())
            with seeded_globally(Key(0), sample.device):
                features = outputs_of(sharing_frozen(body)(sample.clone()))
            with seeded_globally(Key(0), sample.device):
                logits = outputs_of(sharing_frozen(whole)(sample.clone()))
            fits = features.shape[1:] == (head.in_features,)
            fits = fits and sharing_frozen(head)(features).allclose(logits)
        if not fits or not all(parameter.requires_grad for parameter in head.parameters()):
            raise InputError("model: this algorithm needs one that ends in a trainable nn.Linear")
        self.body, self._classifier = (
            engine.part(body, sample),
            engine.part(head, features.detach()),
        )
        if self.body.buffer_layout != engine.buffer_layout:
            raise InputError(
                f"model: its last layer, {name}, keeps state, as under spectral norm; this "
                "algorithm needs one that keeps none"
            )
        self.size: int = features.shape[1]
        start = min(place.start for own, place in engine.layout.items() if layer_of(own) == name)
        self._head = slice(start, start + self._classifier.size)

    def below_head(self, weights: torch.Tensor) -> torch.Tensor:
        """Return the part of ``weights`` [n, d] that belongs to the `body`."""
        before, after = weights[:, : self._head.start], weights[:, self._head.stop :]
        return torch.cat([before, after], 1) if after.shape[1] else before

    def logits(self, weights: torch.Tensor, z: torch.Tensor) -> torch.Tensor:
        """Apply the head of one client's ``weights`` [d] to the features ``z`` [m, size]."""
        own = weights[None, self._head]
        return self._classifier.forward(
            own, z, [len(z)], buffers=own[:, :0], training=False, keys=[Key(0)]
        )


def _mask(engine: Engine, chosen: Collection[str]) -> torch.Tensor:
    from otaflsim.learning.engine.modules import layer_of

    mask = torch.zeros(engine.size, dtype=torch.bool, device=engine.device)
    for name, place in engine.layout.items():
        mask[place] = layer_of(name) in chosen
    return mask
