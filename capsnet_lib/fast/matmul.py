"""The matrix product that the tuned code is made of.

`torch.mm` calls MKL, which does not use AVX-512 on AMD processors. PyTorch's convolutions call
oneDNN, which does. So where there is AVX-512, products of two matrices call oneDNN too.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from capsnet_lib.fast import guard


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Return the product of the matrices `a` and `b`."""
    if guard.ONEDNN_LINEAR is not None and a.is_cpu:
        return OneDNNMatmul.apply(a, b)
    return a @ b


class Linear(nn.Linear):
    """`nn.Linear`, computed by oneDNN where that is faster."""

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if not guard.should_use_onednn(input, weight, bias):
            return F.linear(input, weight, bias)
        output = matmul(input.flatten(0, -2), weight.T) + bias
        return output.unflatten(0, input.shape[:-1])


class OneDNNMatmul(torch.autograd.Function):
    """`a @ b` by oneDNN. Each gradient has its operand's layout, so that it is not copied later."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        needs_a, needs_b = ctx.needs_input_grad
        ctx.save_for_backward(a if needs_b else None, b if needs_a else None)
        ctx.is_b_transposed = b.T.is_contiguous()
        return _multiply(a, b)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (a, b), grad_b = ctx.saved_tensors, None
        multiply = torch.mm if guard.needs_plain_backward(grad) else _multiply
        if a is not None:
            grad_b = multiply(grad.T, a).T if ctx.is_b_transposed else multiply(a.T, grad)
        return None if b is None else multiply(grad, b.T), grad_b


def _multiply(a: Tensor, b: Tensor) -> Tensor:
    """oneDNN copies `a` unless it is contiguous, and takes `b` contiguous or transposed."""
    assert guard.ONEDNN_LINEAR is not None
    return guard.ONEDNN_LINEAR(a, b.T if b.T.is_contiguous() else b.contiguous().T, None)
