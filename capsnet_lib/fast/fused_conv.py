"""CapsNet's first convolution and ReLU, written directly in the layout that `conv` takes."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from capsnet_lib.fast import guard
from capsnet_lib.fast.blocks import copy_views, split
from capsnet_lib.fast.cache import are_weights_frozen, get_cached
from capsnet_lib.fast.conv import add_bias, convolve, get_axes
from capsnet_lib.fast.toom_cook import Axis


def convolve_twice(
    images: Tensor,
    first_weight: Tensor,
    first_bias: Tensor,
    weight: Tensor,
    bias: Tensor,
    rows: Axis,
    columns: Axis,
) -> Tensor:
    """Return `conv2d(F.conv2d(images, first_weight, first_bias).relu(), weight, bias, ...)`.

    Both convolutions must be unpadded, and the first must have stride 1. A wide layer is computed
    as one convolution for each stride phase, so that a phase with fewer taps takes fewer points.
    """
    stride, first_size = rows.stride, first_weight.shape[2:]
    filters = first_weight.permute(0, 3, 2, 1).flatten(1)
    iter_blocks = partial(_iter_first_conv, filters, first_bias, first_size, stride)
    if not guard.should_separate_phases(weight, stride):
        images = F.pad(images, columns.explicit_padding + rows.explicit_padding)
        return add_bias(convolve(images, partial(iter_blocks, 1), weight, rows, columns), bias)
    y: Any = None
    phases = itertools.product(range(stride), repeat=2)
    kernels = get_cached(weight, ("phases", stride), lambda: _separate_phases(weight, stride))
    for (row, column), kernel in zip(phases, kernels, strict=True):
        size = rows.output_size + kernel.shape[2] - 1, columns.output_size + kernel.shape[3] - 1
        height, width = ((n - 1) * stride + k for n, k in zip(size, first_size, strict=True))
        window = images[:, :, row : row + height, column : column + width]
        part = convolve(window, partial(iter_blocks, stride), kernel, *get_axes(size, kernel, 1, 0))
        y = part if y is None else y + part
    return add_bias(y, bias)


def _iter_first_conv(
    filters: Tensor,
    bias: Tensor,
    kernel_size: Sequence[int],
    phase_step: int,
    stride: int,
    x: Tensor,
    block_size: int,
) -> Iterable[Tensor]:
    """A `BlockSource` for a convolution at `stride` and a ReLU, as patches times `filters`.

    The patches are ordered so that the output is already in the layout of `conv`. Those
    of one phase are `phase_step` pixels apart.
    """
    phase_count = phase_step // stride
    x = x.permute(0, 3, 2, 1).contiguous()  # (batch, width, height, channels)
    # Only vertical strips are copied. A patch is a run of adjacent strips, which is a view.
    strips = x.unfold(2, kernel_size[0], stride).unflatten(2, (-1, phase_count))
    strips = strips.unfold(1, x.shape[1] - phase_count + 1, 1).permute(2, 0, 3, 1, 6, 5, 4)
    # (height, batch, row and column phase) x width x (kernel height, channels)
    strips = strips.flatten(0, 3).flatten(2).contiguous()
    patches = strips.unfold(1, kernel_size[1], phase_step).permute(1, 0, 3, 2).flatten(2)
    blocks = split(filters, block_size), split(bias, block_size)
    for block_filters, block_bias in zip(*blocks, strict=True):
        block_filters = block_filters.T.expand(len(patches), -1, -1)
        yield torch.baddbmm(block_bias, patches, block_filters).relu_()


def _separate_phases(weight: Tensor, stride: int) -> list[Tensor]:
    """Return `weight[:, :, row::stride, column::stride]` for each phase, taps outermost."""

    def iter_phases(weight: Tensor) -> Iterator[Tensor]:
        for row, column in itertools.product(range(stride), repeat=2):
            yield weight[:, row::stride, column::stride].transpose(0, 2)

    channels_last = weight.permute(0, 2, 3, 1).contiguous()  # faster than four strided passes
    kernels = [x.permute(2, 3, 1, 0) for x in copy_views(channels_last, iter_phases)]
    # `get_cached` caches only what is computed from a parameter.
    return [nn.Parameter(x, False) for x in kernels] if are_weights_frozen() else kernels
