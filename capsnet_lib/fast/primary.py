"""The entry points for convolutional layers. Each asks `guard` which implementation applies."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from capsnet_lib.equations import to_capsules
from capsnet_lib.fast import conv, fused_conv, gpu, guard
from capsnet_lib.fast.cache import get_cached
from capsnet_lib.fast.matmul import matmul
from capsnet_lib.fast.squash import squash
from capsnet_lib.fast.toom_cook import Axis
from capsnet_lib.standardization import InputConv2d


def compute_primary_capsules(layer: Any, x: Tensor, stem: nn.Module | None = None) -> Tensor:
    """Return the output of a `PrimaryCaps` layer.

    Args:
        layer: the `PrimaryCaps` layer.
        x: its input, or the input of `stem`.
        stem: the layers that precede it, which may then be fused with it.

    Returns:
        `layer(x)` or `layer(stem(x))`, as (batch, capsules, capsule_dim).
    """
    settings = layer.weight, layer.bias, layer.stride, layer.padding
    if guard.is_tiny_convolution(x, settings[0]):
        maps = F.conv2d(x if stem is None else stem(x), *settings)
    else:
        maps = conv2d(x, *settings) if stem is None else fused_conv_relu_conv(stem, x, *settings)
    return squash(to_capsules(maps, layer.capsule_dim).contiguous())


def run_layers(layers: Any, images: Tensor) -> Tensor:
    """Return `layers(images)`, computed in the memory format that convolutions are fastest in.

    Args:
        layers: a module, normally an `nn.Sequential` that starts with convolutions. Inside
            `frozen_weights`, each convolution is fused with its batch norm and ReLU.
        images: (batch, channels, height, width).

    Returns:
        The output of the last layer.
    """
    x = _to_channels_last(images, layers)
    if not guard.can_fuse_layers(layers, x):
        return layers(x)
    remaining = list(layers)
    while fused := guard.match_conv_block(remaining):
        first, *rest = fused
        x = _run_conv_block(x, first, rest[0] if len(rest) == 2 else None)
        del remaining[: len(fused)]
    x = x.contiguous(memory_format=torch.channels_last) if len(remaining) < len(layers) else x
    for layer in remaining:
        x = layer(x)
    return x


def _run_conv_block(x: Tensor, layer: Any, norm: Any) -> Tensor:
    """Return `relu(norm(layer(x)))`, with `norm` folded into the convolution unless it is None."""

    def fold_batch_norm() -> tuple[Tensor, Any]:
        weight, bias = layer.weight, layer.bias
        if norm is not None:
            statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
            weight, bias = nn.utils.fuse_conv_bn_weights(weight, bias, *statistics)
        return nn.Parameter(weight.contiguous(memory_format=torch.channels_last), False), bias

    weight, bias = get_cached(layer.weight, (layer, norm), fold_batch_norm)
    return conv2d(_standardize(layer, x), weight, bias, layer.stride[0], layer.padding[0]).relu_()


def conv2d(x: Tensor, weight: Tensor, bias: Tensor, stride: int, padding: int) -> Tensor:
    """Return `F.conv2d(x, weight, bias, stride, padding)`, in any memory layout."""
    if guard.can_use_cpu_kernels(x, weight, bias) and x.ndim == 4 and x.shape[1] == weight.shape[1]:
        return _convolve_on_cpu(
            x, weight, bias, *conv.get_axes(x.shape[2:], weight, stride, padding)
        )
    return F.conv2d(x, weight, bias, stride, padding)


def fused_conv_relu_conv(
    stem: Any, images: Tensor, weight: Tensor, bias: Tensor, stride: int, padding: int
) -> Tensor:
    """Return `F.conv2d(stem(images), weight, bias, stride, padding)`, in any memory layout."""
    if guard.is_conv_relu_stem(stem):
        first, _ = stem
        if guard.can_use_cpu_kernels(images, weight, bias, first.weight, first.bias):
            x = _standardize(first, images)
            size = [n - k + 1 for n, k in zip(x.shape[2:], first.kernel_size, strict=True)]
            axes = conv.get_axes(size, weight, stride, padding)
            if not padding and guard.should_use_toom_cook(len(x), weight, *axes):
                return fused_conv.convolve_twice(x, first.weight, first.bias, weight, bias, *axes)
            if guard.should_multiply_patches(x):
                features = _multiply_patches(x, first)
            else:
                features = F.conv2d(_to_channels_last(x, stem), first.weight, first.bias).relu_()
            return _convolve_on_cpu(features, weight, bias, *axes)
        if gpu.can_use_triton_kernels(images, weight) and first.weight[0].numel() <= len(
            first.weight
        ):
            features = _convolve_patches(_standardize(first, images), first).relu_()
            return F.conv2d(features.movedim(3, 1), weight, bias, stride, padding)
    return conv2d(run_layers(stem, images), weight, bias, stride, padding)


def _convolve_on_cpu(x: Tensor, weight: Tensor, bias: Tensor, rows: Axis, columns: Axis) -> Tensor:
    """Return `conv2d` by the fastest algorithm, where `guard.can_use_cpu_kernels` holds."""
    batch_size, stride, padding = x.shape[0], rows.stride, rows.padding
    if guard.should_use_toom_cook(batch_size, weight, rows, columns):
        return conv.conv2d(x, weight, bias, rows, columns)
    if guard.should_use_im2col(batch_size, weight, rows, columns):
        patches = F.unfold(x, weight.shape[2:], 1, padding, stride).mT.flatten(0, 1)
        y = matmul(patches, weight.flatten(1).T) + bias
        return y.unflatten(0, (-1, rows.output_size, columns.output_size)).movedim(3, 1)
    if not x.is_contiguous():
        x = x.contiguous(memory_format=torch.channels_last)
    return F.conv2d(x, weight, bias, stride, padding)


def _multiply_patches(images: Tensor, layer: Any) -> Tensor:
    """Return the ReLU of a convolution, as a matrix product with channels first."""
    (height, width), batch_size = layer.kernel_size, len(images)
    patches = images.unfold(2, height, 1).unfold(3, width, 1).permute(0, 1, 4, 5, 2, 3)
    filters = layer.weight.flatten(1).expand(batch_size, -1, -1)
    maps = torch.baddbmm(
        layer.bias[:, None], filters, patches.reshape(batch_size, filters.shape[2], -1)
    )
    return maps.relu_().unflatten(2, patches.shape[4:])


def _standardize(layer: nn.Module, images: Tensor) -> Tensor:
    return layer.standardize(images) if isinstance(layer, InputConv2d) else images


def _convolve_patches(images: Tensor, layer: Any) -> Tensor:
    """Convolve as a matrix product, with channels last. cuDNN is slow on few input channels."""
    height, width = layer.kernel_size
    patches = images.unfold(2, height, 1).unfold(3, width, 1).movedim(1, 3).flatten(3)
    padding = (0, -patches.shape[3] % 8)  # tensor cores require a multiple of 8
    return F.linear(F.pad(patches, padding), F.pad(layer.weight.flatten(1), padding), layer.bias)


def _to_channels_last(images: Tensor, layers: nn.Module) -> Tensor:
    """Return `images` in the channels-last memory format, where `layers` is faster in it."""
    if not guard.should_use_channels_last(layers, images) or not (
        guard.is_cpu_float32(images) or gpu.can_use_triton_kernels(images)
    ):
        return images
    # With one channel the formats coincide, and only these strides tell PyTorch which is meant.
    return images.movedim(1, 3).clone(memory_format=torch.contiguous_format).movedim(3, 1)
