"""Routing's contractions, computed from the children and the matrices, without the votes.

Both are partial derivatives of one sum, which is linear in each of its four factors:

    T = Σ u(d,i,n) · W(j,d,i,e) · c(j,i,n) · v(j,e,n)

for child i, parent j, their dimensions d and e, and image n. ∂T/∂v is the weighted sum of the
votes and ∂T/∂c is their agreement with the parents. The gradients of either are the other
three partial derivatives, so one function serves the forward and the backward pass.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from capsnet_lib.fast import gpu, guard

U, W, C, V = range(4)  # the index of each factor of T
MIN_PARALLEL_SIZE = 1 << 15  # elements below which PyTorch runs an operation on one thread


class FactoredVotes:
    """`Votes` on the CPU, for u (d, i, n) and W (d, i, j, e): products are fastest with n last."""

    axes = 2, 1, 0

    def __init__(self, u: Tensor, weight: Tensor, workspace: Tensor) -> None:
        self.u, self.weight = u, weight.flatten(0, 1)
        kernels = CpuKernels(workspace[: weight.shape[2] * u.numel()].view(-1, *u.shape))
        self.contract = partial(RoutingContraction.apply, kernels, u, self.weight.transpose(0, 1))

    def sum(self) -> Tensor:
        s = self.weight.flatten(1).T @ self.u.flatten(0, 1)
        return s.T.unflatten(1, self.weight.shape[1:])

    def weighted_sum(self, c: Tensor) -> Tensor:
        return self.contract(c, V).permute(2, 0, 1)

    def agreement(self, v: Tensor) -> Tensor:
        return self.contract(v.permute(1, 2, 0), C)


class CpuKernels(NamedTuple):
    """The partial derivatives of T for u (d, i, n), W (j, d·i, e), c (j, i, n) and v (j, e, n)."""

    workspace: Tensor  # (j, d, i, n). All blocks of children share it, so it stays in the cache.

    def compute_partials(self, factors: list[Any], indices: list[int]) -> list[Tensor]:
        """Return ∂T/∂factors[k] for each k in `indices`. A factor that none needs may be None."""
        (u, weight, c, v), block, out = factors, self.workspace, {}
        matrices = block.flatten(1, 2)
        if v is not None:
            v = v.contiguous()
        if V in indices or W in indices:
            torch.mul(c[:, None], u, out=block)  # each child, weighted by its coupling to a parent
            if V in indices:
                out[V] = torch.bmm(weight.mT, matrices)
            if W in indices:
                out[W] = torch.bmm(matrices, v.mT)
        if C in indices or U in indices:
            torch.bmm(weight, v, out=matrices)  # each parent, in each child's own space
            if U in indices:
                out[U] = _sum_products(block, c[:, None])
            if C in indices:
                out[C] = _sum_products(block.transpose(0, 1), u[:, None])
        return [out[k] for k in indices]

    def contract(self, output_index: int, u: Tensor, weight: Tensor, operand: Tensor) -> Tensor:
        """`RoutingContraction` in differentiable operations."""
        if output_index == V:
            return weight.mT @ (operand[:, None] * u).flatten(1, 2)
        return ((weight @ operand).unflatten(1, u.shape[:2]) * u).sum(dim=1)


def _sum_products(a: Tensor, b: Tensor) -> Tensor:
    """Return `(a * b).sum(dim=0)`, for a large `a` in one pass."""
    if a.shape[1:].numel() <= MIN_PARALLEL_SIZE:
        return (a * b).sum(dim=0)
    pairs = zip(a.unbind(), b.unbind(), strict=True)
    total = torch.mul(*next(pairs))
    for left, right in pairs:
        total.addcmul_(left, right)
    return total


class TritonVotes:
    """`Votes` on a GPU, for u (n, i, d) and W (i, j, e, d)."""

    axes = 1, 2, 0

    def __init__(self, u: Tensor, weight: Tensor) -> None:
        self.u = u.mT.contiguous()
        self.weight = weight.permute(1, 2, 3, 0).contiguous().flatten(2)
        self.contract = partial(RoutingContraction.apply, TritonKernels(), self.u, self.weight)

    def sum(self) -> Tensor:
        return (self.u.flatten(1) @ self.weight.flatten(0, 1).T).unflatten(1, self.weight.shape[:2])

    def weighted_sum(self, c: Tensor) -> Tensor:
        return self.contract(c, V).transpose(0, 1)

    def agreement(self, v: Tensor) -> Tensor:
        return self.contract(v.transpose(0, 1), C)


class TritonKernels:
    """As `CpuKernels`, for u (n, d, i), W (j, e, d·i), c (j, n, i) and v (j, n, e)."""

    def compute_partials(self, factors: list[Any], indices: list[int]) -> list[Tensor]:
        u, weight = factors[:2]
        for k, last_size in ((C, u.shape[2]), (V, weight.shape[1])):
            if factors[k] is None:  # the kernel reads only its shape
                factors[k] = u.new_empty(()).expand(len(weight), len(u), last_size)
        return [gpu.load_kernels(u.device).partial(factors, k) for k in indices]

    def contract(self, output_index: int, u: Tensor, weight: Tensor, operand: Tensor) -> Tensor:
        if output_index == V:
            return (operand[:, :, None] * u).flatten(2) @ weight.mT
        return ((operand @ weight).unflatten(2, u.shape[1:]) * u).sum(dim=2)


class RoutingContraction(torch.autograd.Function):
    """∂T/∂c given the `operand` v, or ∂T/∂v given the `operand` c."""

    @staticmethod
    def forward(
        ctx: Any, kernels: Any, u: Tensor, weight: Tensor, operand: Tensor, output_index: int
    ) -> Tensor:
        ctx.kernels, ctx.output_index = kernels, output_index
        ctx.save_for_backward(u, weight, operand)
        factors: list[Tensor | None] = [u, weight, operand]
        factors.insert(output_index, None)
        return kernels.compute_partials(factors, [output_index])[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kernels, index, inputs = ctx.kernels, ctx.output_index, ctx.saved_tensors
        if guard.needs_plain_backward(grad):
            return None, *guard.plain_backward(partial(kernels.contract, index), inputs, grad), None
        factors = [*inputs[:index], grad, *inputs[index:]]
        others = [k for k in (U, W, C, V) if k != index]
        return None, *kernels.compute_partials(factors, others), None
