"""A convolution, BatchNorm and pooling as one pooled convolution, with rescaled filters.

Over a batch, a filter w gives outputs of mean w·m and variance wᵀCw, where m and C are the mean and
covariance of the patches under it. So the large unpooled outputs are never formed.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from otaflsim.learning.engine.clients import Clients
from otaflsim.learning.engine.layers import BatchNorm, Convolution, PooledConvolution


class FoldedNorm(PooledConvolution):
    grouped = needs_whole_batch = True

    def __init__(self, conv: Any, norm: Any, names: Mapping[int, str], position: int) -> None:
        super().__init__(conv, names, position)
        self._conv, self._norm = Convolution(conv, names, 0), BatchNorm(norm, names, 0)

    @staticmethod
    def starts(modules: Sequence[Any]) -> bool:
        """Return whether the first three modules fold, and have patches small enough to gain."""
        if len(modules) < 3:
            return False
        conv, norm, pool = modules[:3]
        is_folded = PooledConvolution.covers(conv, pool) and type(norm) is nn.BatchNorm2d
        return is_folded and 2 * conv.weight.shape[1:].numel() <= conv.out_channels

    def __call__(self, x: Tensor, clients: Clients) -> Tensor:
        if not x.is_cpu:  # an accelerator has no kernel, and may be slow in float64
            self.used_kernel = False
            return functional.max_pool2d(self._norm(self._conv(x, clients), clients), 2)
        weight, bias = self.tensor("weight", clients), self.tensor("bias", clients)
        gain, shift, *running = (
            self._norm.tensor(name, clients)
            for name in ("weight", "bias", "running_mean", "running_var")
        )
        norm, bias = self._norm.module, 0 if bias is None else bias
        if clients.training:
            mean, variance, count = self._statistics(x, weight)
            with torch.no_grad():
                running[0].lerp_(mean + bias, norm.momentum)
                running[1].lerp_(variance * (count / (count - 1)), norm.momentum)
        else:
            mean, variance = running[0] - bias, running[1]
        scale = (variance + norm.eps).rsqrt() * (1 if gain is None else gain)
        offset = (0 if shift is None else shift) - mean * scale
        return self._pooled(x, weight * scale[:, :, None, None, None], offset, clients)

    def _statistics(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, int]:
        """Return the mean and variance [n, O] of the outputs without a bias, and their number."""
        (rows, columns), (above, beside) = self.module.kernel_size, self.module.padding
        # A variance may be a small difference of large terms, as for an edge filter on a photo.
        padded = functional.pad(x.double().contiguous(), (beside, beside, above, above))
        windows = padded.unfold(2, rows, 1).unfold(3, columns, 1).unflatten(0, (len(weight), -1))
        filters = weight.flatten(2).double()
        patches = windows.permute(0, 2, 5, 6, 1, 3, 4).reshape(len(weight), filters.shape[2], -1)
        count = patches.shape[2]
        centre = patches.mean(2, keepdim=True)
        covariance = patches.bmm(patches.mT) / count - centre * centre.mT
        variance = (filters.bmm(covariance) * filters).sum(2).clamp_min(0)
        return filters.bmm(centre)[..., 0].to(x.dtype), variance.to(x.dtype), count
