"""Divides tensors into blocks that fit in the cache."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

# Given a tensor and its blocks, yields (a view of the tensor, the view of a block that equals it).
# It must be lazy: autograd cannot write to a view that predates a write to its base.
ViewPairs = Callable[[Tensor, Sequence[Tensor]], Iterator[tuple[Tensor, Tensor]]]


def divide_evenly(size: int, max_part_size: int) -> int:
    """Return the size of the fewest equal parts of `size` that are within `max_part_size`."""
    return math.ceil(size / math.ceil(size / max(1, max_part_size)))


def split(x: Tensor, size: int, dim: int = 0) -> Sequence[Tensor]:
    """`x.split`, whose backward pass would copy even a single part."""
    return x.split(size, dim) if x.shape[dim] > size else [x]


def split_permuted(x: Tensor, size: int, dim: int, order: tuple[int, ...]) -> Sequence[Tensor]:
    """Return `[part.permute(order).contiguous() for part in x.split(size, dim)]`."""
    if x.shape[dim] <= size:
        return [x.permute(order).contiguous()]

    def iter_parts(x: Tensor) -> Iterator[Tensor]:
        for start in range(0, x.shape[dim], size):
            yield x.narrow(dim, start, min(size, x.shape[dim] - start)).permute(order)

    return copy_views(x, iter_parts)


def copy_views(x: Tensor, iter_views: Callable[[Tensor], Iterator[Tensor]]) -> Sequence[Tensor]:
    """Return contiguous copies of `iter_views(x)`, which must hold each element exactly once."""
    shapes = [view.shape for view in iter_views(x.detach())]
    return CopyToBlocks.apply(x, shapes, lambda x, blocks: zip(iter_views(x), blocks, strict=True))


class CopyToBlocks(torch.autograd.Function):
    """Copies each element of `x` to one of several new tensors, which are zero elsewhere.

    Each pass is one copy. With `split`, `pad` and `permute`, the backward pass would take three.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, shapes: Sequence[Sequence[int]], iter_views: ViewPairs
    ) -> tuple[Tensor, ...]:
        ctx.shape, ctx.iter_views = x.shape, iter_views
        is_padded = sum(map(math.prod, shapes)) > x.numel()
        blocks = tuple(map(x.new_zeros if is_padded else x.new_empty, shapes))
        for source, target in iter_views(x, blocks):
            target.copy_(source)
        return blocks

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        grad_x = grads[0].new_empty(ctx.shape)
        for target, source in ctx.iter_views(grad_x, grads):
            target.copy_(source)
        return grad_x, None, None
