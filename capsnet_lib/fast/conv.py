"""Two-dimensional Toom-Cook convolution. Every step is a matrix product.

Feature maps are laid out as (width, height, batch, channels), so that a transform along a spatial
axis is a product with long contiguous rows. The stride phases are part of the channel axis.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from capsnet_lib.fast import guard
from capsnet_lib.fast.blocks import CopyToBlocks, divide_evenly, split, split_permuted
from capsnet_lib.fast.cache import get_cached
from capsnet_lib.fast.matmul import matmul
from capsnet_lib.fast.pages import retain_highest_allocation
from capsnet_lib.fast.toom_cook import Axis, Transform, build_axis_transform

# Floats in a temporary tensor. It should fit in the last-level cache, and stay under the 32 MB
# above which the C allocator maps fresh pages for every request.
MAX_BLOCK_SIZE = 3_500_000
SLICE_SIZE = 1_400_000  # floats in a fully transformed tensor
MIN_TILES = 256  # in a chunk of the batch, to amortize transforming the kernel

# Given part of the batch and a block size, yields the input for each block of channels.
BlockSource = Callable[[Tensor, int], Iterable[Tensor]]


def get_axes(size: Sequence[int], weight: Tensor, stride: int, padding: int) -> tuple[Axis, Axis]:
    """Return the (rows, columns) axes of convolving maps of `size` with `weight`."""
    return (
        Axis(size[0], weight.shape[2], stride, padding),
        Axis(size[1], weight.shape[3], stride, padding),
    )


def conv2d(x: Tensor, weight: Tensor, bias: Tensor, rows: Axis, columns: Axis) -> Tensor:
    """Return `F.conv2d(x, weight, bias, stride, padding)`, as a permuted view."""

    def iter_blocks(maps: Tensor, block_size: int) -> Iterable[Tensor]:
        for block in split(maps, block_size, dim=1):
            yield _sort_phases(block, columns.explicit_padding + rows.explicit_padding, rows.stride)

    return add_bias(convolve(x, iter_blocks, weight, rows, columns), bias)


def add_bias(y: Tensor, bias: Tensor) -> Tensor:
    """Return (width, height, batch, channels) maps plus `bias`, in the order of `F.conv2d`."""
    return (y + bias).permute(2, 3, 1, 0)


def convolve(
    batch: Tensor, iter_blocks: BlockSource, weight: Tensor, rows: Axis, columns: Axis
) -> Tensor:
    """Convolve the maps that `iter_blocks` makes of `batch`, in chunks of bounded size.

    The result has no bias, and is (width, height, batch, channels).
    """
    down, across = build_axis_transform(rows, False), build_axis_transform(columns, True)
    out_channels, in_channels = weight.shape[:2]
    # Divide the batch into chunks and the channels into blocks, so that no temporary is too large.
    image_numel = len(across.inputs) * rows.phase_size * rows.stride**2  # for each channel
    kernel_numel = columns.point_count * rows.tap_count * rows.stride**2 * out_channels
    tile_count = rows.tile_count * columns.tile_count
    max_chunk_size = MAX_BLOCK_SIZE // (image_numel * in_channels)
    chunk_size = divide_evenly(len(batch), max(max_chunk_size, MIN_TILES // tile_count))
    block_size = MAX_BLOCK_SIZE // max(image_numel * chunk_size, kernel_numel)
    block_size = divide_evenly(in_channels, block_size)

    def transform_kernel() -> list[Tensor]:
        shape = columns.point_count, rows.tap_count, out_channels, -1
        blocks = _split_kernel(weight, block_size, rows, columns)
        return [_transform_columns(across.kernel, block).view(shape) for block in blocks]

    kernels = get_cached(weight, (rows, columns, block_size), transform_kernel)
    chunks = []
    for chunk in split(batch, chunk_size):
        y: Any = None
        for x, w in zip(iter_blocks(chunk, block_size), kernels, strict=True):
            x = _transform_columns(across.inputs, x)
            x = x.view(columns.tile_count, columns.point_count, rows.phase_size, -1)
            product = ToomCookRows.apply(down, x, w)
            y = product if y is None else y.add_(product)
        y = _transform_columns(across.outputs, y)
        chunks.append(y.view(columns.output_size, rows.output_size, -1, out_channels))
    return torch.cat(chunks, dim=2) if len(chunks) > 1 else chunks[0]


class ToomCookRows(torch.autograd.Function):
    """Convolves along the height, at each point of an already transformed width.

    x (tiles, points, height, batch · in) and w (points, taps, out, in) -> (tiles, points,
    output height, batch · out). The fully transformed tensors exist for only a few points at a
    time, so they stay in the cache, and the backward pass recomputes them.
    """

    @staticmethod
    def forward(ctx: Any, t: Transform, x: Tensor, w: Tensor) -> Tensor:
        ctx.transform = t
        ctx.save_for_backward(x, w)
        y = x.new_empty(*x.shape[:2], len(t.outputs), x.shape[3] // w.shape[3] * w.shape[2])
        for points, transform, kernel, inputs in _iter_point_slices(t, x, w):
            for x_tile, y_tile in zip(x[:, points], y[:, points], strict=True):
                transform(t.inputs, x_tile, out=inputs)
                # The only step that mixes channels: one matrix product for each point.
                transform(t.outputs, torch.bmm(inputs, kernel.mT), out=y_tile)
        return retain_highest_allocation(y)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        t, (x, w) = ctx.transform, ctx.saved_tensors
        if guard.needs_plain_backward(grad):
            return None, *guard.plain_backward(partial(_convolve_rows, t), (x, w), grad)
        # Every transform is linear, so its gradient is the transposed matrix, in reverse order.
        grad_x, grad_w = (retain_highest_allocation(torch.empty_like(a)) for a in (x, w))
        for points, transform, kernel, inputs in _iter_point_slices(t, x, w):
            shape = len(kernel), -1, w.shape[2]
            grads = [transform(t.outputs.T, g).view(shape) for g in grad[:, points]]
            for g, grad_x_tile in zip(grads, grad_x[:, points], strict=True):
                transform(t.inputs.T, torch.bmm(g, kernel, out=inputs), out=grad_x_tile)
            for tile, g in enumerate(grads):  # overwrites the kernel with its gradient
                transform(t.inputs, x[tile, points], out=inputs)
                kernel.baddbmm_(g.mT, inputs, beta=1 if tile else 0)
            transform(t.kernel.T, kernel, out=grad_w[points])
        return None, grad_x, grad_w


def _convolve_rows(t: Transform, x: Tensor, w: Tensor) -> Tensor:
    """`ToomCookRows` in differentiable operations."""
    inputs = (t.inputs @ x).view(*x.shape[:2], len(t.kernel), -1, w.shape[3])
    kernel = (t.kernel @ w.flatten(2)).unflatten(2, w.shape[2:])
    return t.outputs @ (inputs @ kernel.mT).view(*x.shape[:2], len(t.inputs), -1)


def _iter_point_slices(
    t: Transform, x: Tensor, w: Tensor
) -> Iterable[tuple[slice, Callable[..., Tensor], Tensor, Tensor]]:
    """Yield slices of the points axis whose transformed tensors have about `SLICE_SIZE` floats.

    Each comes with `_transform_rows` for its width, its transformed kernel (points, out, in), and
    memory for one tile's transformed inputs (points, batch, in). All slices use the same memory,
    which therefore stays in the cache.
    """
    point_size = max(len(t.inputs) * x.shape[3], len(t.kernel) * w.shape[2:].numel())
    step = divide_evenly(len(w), SLICE_SIZE // point_size)
    kernel = w.new_empty(step * len(t.kernel), *w.shape[2:])
    inputs = x.new_empty(step * len(t.inputs) * x.shape[3]).view(len(kernel), -1, w.shape[3])
    for start in range(0, len(w), step):
        points, count = slice(start, start + step), (len(w) - start) * len(t.kernel)
        transform = partial(_transform_rows, min(step, len(w) - start))
        transform(t.kernel, w[points], out=kernel[:count])
        yield points, transform, kernel[:count], inputs[:count]


def _split_kernel(weight: Tensor, block_size: int, rows: Axis, columns: Axis) -> Sequence[Tensor]:
    """Return `_sort_phases` of each block of input channels, padded to a multiple of the stride."""
    if rows.stride == 1:
        return split_permuted(weight, block_size, 1, (3, 2, 0, 1))
    stride, starts = rows.stride, range(0, weight.shape[1], block_size)
    shape = columns.tap_count, rows.tap_count, len(weight), stride, stride
    shapes = [(*shape, min(block_size, weight.shape[1] - start)) for start in starts]

    def iter_views(weight: Tensor, blocks: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        for start, block in zip(starts, blocks, strict=True):
            for row, column in itertools.product(range(stride), repeat=2):
                taps = weight[:, row::stride, column::stride, start : start + block_size]
                taps = taps.transpose(0, 2)
                yield taps, block[: taps.shape[0], : taps.shape[1], :, row, column]

    # With the channels last, the backward pass copies whole rows.
    return CopyToBlocks.apply(weight.permute(0, 2, 3, 1), shapes, iter_views)


def _sort_phases(x: Tensor, padding: tuple[int, ...], stride: int) -> Tensor:
    """Pad (n, channels, height, width), and reorder it as (width, height, n, phases, channels)."""
    x = x.permute(0, 2, 3, 1)
    if any(padding):
        x = F.pad(x.unsqueeze(0), (0, 0, *padding)).squeeze(
            0
        )  # `F.pad` would keep a 4D tensor's layout
    phases = x.unflatten(2, (-1, stride)).unflatten(1, (-1, stride))
    return phases.permute(3, 1, 0, 2, 4, 5).contiguous()


def _transform_columns(matrix: Tensor, x: Tensor) -> Tensor:
    """Apply `matrix` along the width of `x`, which is its outermost axis in memory."""
    return retain_highest_allocation(matmul(matrix, x.view(matrix.shape[1], -1)))


def _transform_rows(width: int, matrix: Tensor, x: Tensor, out: Tensor | None = None) -> Tensor:
    """Apply `matrix` along the height of `x`. In memory, it and `out` are (width, height, ...)."""
    out = None if out is None else out.view(width, len(matrix), -1)
    return torch.bmm(matrix.expand(width, -1, -1), x.reshape(width, matrix.shape[1], -1), out=out)
