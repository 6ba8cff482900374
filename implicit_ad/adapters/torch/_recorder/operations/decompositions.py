"""The operations that Torch itself writes in simpler ones.

Only those are listed whose derivatives are the kernel's. Torch's reference
implementations are not used, since their primitives import Dynamo.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._unstable import decomposition_of

_RESAMPLINGS = """
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d
    upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d
"""
_OTHERS = """
    affine_grid_generator binary_cross_entropy_with_logits col2im
    grid_sampler_2d huber_loss_backward im2col logit_backward mse_loss mse_loss_backward
    nll_loss_backward nll_loss_forward nll_loss2d_backward nll_loss2d_forward
    smooth_l1_loss smooth_l1_loss_backward soft_margin_loss soft_margin_loss_backward
    _weight_norm_interface
"""


def _forward(name: str) -> Callable[..., Any]:
    op = getattr(torch.ops.aten, name).default
    return lambda *args, **kwargs: decomposition_of(op)(*args, **kwargs)


def _backward(name: str) -> Callable[..., Tensor]:
    def backward(g: Tensor, size: Sequence[int], shape: Sequence[int], *rest: Any) -> Any:
        x = g.new_zeros(shape).requires_grad_()
        y = _forward(name)(x, size, *rest)
        return torch.autograd.grad(y, x, g, create_graph=True)[0]

    return backward


DECOMPOSITIONS = {
    **{name: _forward(name) for name in (_RESAMPLINGS + _OTHERS).split()},
    **{f"{name}_backward": _backward(name) for name in _RESAMPLINGS.split()},
}
