"""Squash with a closed-form backward pass: far fewer operations than autograd records."""

from typing import Any

import torch
from torch import Tensor

from capsnet_lib import equations
from capsnet_lib.fast import gpu, guard

MAX_LENGTH = 1e6  # beyond it, powers of |s| in the backward pass could underflow float32


def squash(s: Tensor) -> Tensor:
    """Return `equations.squash(s)`."""
    return squash_on_cpu(s) if guard.can_use_cpu_kernels(s) else gpu.squash(s)


def squash_on_cpu(s: Tensor) -> Tensor:
    """Return `equations.squash(s)`, where `guard.can_use_cpu_kernels(s)` is known to hold."""
    length = torch.linalg.vector_norm(s.detach() if s.requires_grad else s, dim=-1, keepdim=True)
    if not length.max().item() < MAX_LENGTH:
        return equations.squash(s)
    inverse_scale = length + length.reciprocal()  # (1 + |s|²) / |s|, which is infinite at zero
    return _Squash.apply(s, length, inverse_scale) if s.requires_grad else s / inverse_scale


class _Squash(torch.autograd.Function):
    """v = f(n) · s, where n = |s| and f(n) = n / (1 + n²)."""

    @staticmethod
    def forward(ctx: Any, s: Tensor, length: Tensor, inverse_scale: Tensor) -> Tensor:
        ctx.save_for_backward(s, length, inverse_scale)
        return s / inverse_scale

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        s, length, inverse_scale = ctx.saved_tensors
        if guard.needs_plain_backward(grad):
            return guard.plain_backward(equations.squash, [s], grad)[0], None, None
        # f'(n) / n = (1/n³ − 1/n) · f(n)². The term that it scales tends to zero with n.
        reciprocal = length.clamp_min(1e-9).reciprocal_()
        slope = reciprocal.pow(3).sub_(reciprocal).div_(inverse_scale.square())
        radial = (s * grad).sum(dim=-1, keepdim=True).mul_(slope)
        return (s * radial).addcdiv_(grad, inverse_scale), None, None
