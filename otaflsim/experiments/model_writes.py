"""Refuses a user's model that changes or reads its weights in ways that training cannot follow."""

import warnings
from contextlib import suppress

import torch
from torch import Tensor, nn

from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.learning.engine.attributes import attributes
from otaflsim.learning.engine.copies import gradient_hooks, was_detached
from otaflsim.learning.engine.looped import seeded_globally, writes_weights
from otaflsim.learning.engine.modules import Reading, placed

# The weights are moved this far, so that any clamp on them takes effect.
_PERTURBATION = 100.0


def check_weights(module: nn.Module, x: Tensor, dtype: torch.dtype) -> None:
    """Check how ``module`` reads and writes its weights, by running a copy on the batch ``x``.

    Both training and evaluation mode are tried. If the forward pass fails, other checks report it.
    """
    probe = placed(module, "cpu", dtype)
    with seeded_globally(Key(0), x.device), warnings.catch_warnings(action="ignore"):
        _refuse_stale_reads(module, probe, x)
        _refuse_writes(probe, x)


def _refuse_stale_reads(module: nn.Module, probe: nn.Module, x: Tensor) -> None:
    originals = {id(p): name for name, p in module.named_parameters() if p.requires_grad}
    held, read = attributes(probe), list[Tensor]()
    with Reading(read.append), suppress(Exception), torch.no_grad():
        for training in (False, True):
            probe.train(training)(x.clone())
        for parameter in probe.parameters():
            for hook in gradient_hooks(parameter)[0]:
                hook(torch.ones_like(parameter))
    for tensor in read:
        if id(tensor) in originals:
            raise InputError(
                f"model: its forward pass or a hook reads {originals[id(tensor)]} through a "
                "global name, and so does not see the copy that is trained; reach the weight "
                "through self, or through the module that the hook is given"
            )
        if was_detached(tensor):
            name = next((name for name, value in held.items() if value is tensor), "a tensor")
            raise InputError(
                f"model: reads {name}, which was computed from weights before the run and cannot "
                "follow them; compute it in forward, or detach it if it is a constant"
            )


def _refuse_writes(probe: nn.Module, x: Tensor) -> None:
    with torch.no_grad():
        for parameter in probe.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter), alpha=_PERTURBATION)
    before = _summaries(probe)
    for training in (False, True):
        probe.train(training)
        for name, _ in _summaries(probe).items() - before.items():
            raise InputError(
                f"model: its train() or eval() writes to the weight {name}, as a layer that merges "
                "an adapter does; switch that off, as with loralib's merge_weights=False"
            )
        with suppress(Exception), torch.no_grad():
            probe(x.clone())
        for name, _ in _summaries(probe).items() - before.items():
            raise writes_weights(name)


def _summaries(module: nn.Module) -> dict[str, str]:
    """Return each weight's sum and squared norm, which show a change without copying the model."""
    weights = ((name, p.detach()) for name, p in module.named_parameters())
    return {name: f"{w.sum().item()} {(w * w).sum().item()}" for name, w in weights}
