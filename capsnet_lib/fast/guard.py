"""Every rule for when tuned CPU code may replace the reference code, and when it is faster."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from capsnet_lib.fast.cache import are_weights_frozen
from capsnet_lib.fast.toom_cook import MAX_TAPS, Axis
from capsnet_lib.standardization import InputConv2d
from capsnet_lib.utils import torch_compat

# Without AVX-512, MKL's product is as fast as oneDNN's, and has less overhead for each call.
ONEDNN_LINEAR = (
    torch_compat.find_onednn_linear()
    if torch.backends.cpu.get_cpu_capability() == "AVX512"
    else None
)
MIN_ONEDNN_BATCH = 16
MIN_CHANNELS_LAST_BATCH = 32  # the kernels are converted to channels last in every call
MIN_IM2COL_REORDER_SIZE = 3 << 18  # floats
MAX_TINY_COST = 400_000_000  # input pixels times weights
MAX_PATCHED_SIZE = 20_000  # floats in a batch of images
MIN_PHASE_CHANNELS = 160
MIN_FACTORED_BATCH = 16  # the matrices are transposed in every call
MIN_VOTE_SIZE = 1 << 19  # floats in a vote tensor that is worth not materializing
MIN_INFERENCE_VOTE_SIZE = 5 << 19  # without gradients, the votes are written only once

# The cost model of `should_use_toom_cook`, fitted to timings on two AVX2 cores. The unit is the
# time of one multiply-add in a large matrix product.
CALL_COST = 30_000_000
TRANSFORM_COST = 90  # for each transformed input or output value
KERNEL_TRANSFORM_COST = 100  # for each transformed kernel value; half of it can be cached
KERNEL_REORDER_COST = 50  # for each weight, in `F.conv2d`
BACKWARD_PENALTY = 1.8  # the direct convolution's backward pass is less efficient than its forward

_enabled = ContextVar("fast_path_enabled", default=True)


@contextmanager
def plain_operations() -> Iterator[None]:
    """Use only plain PyTorch operations inside this block, to compare with or to profile them."""
    token = _enabled.set(False)
    try:
        yield
    finally:
        _enabled.reset(token)


# When tuned code is correct.


def is_fast_path_enabled() -> bool:
    """Return whether execution is eager (not traced or compiled), outside `plain_operations`."""
    return not (torch.compiler.is_compiling() or torch.jit.is_tracing()) and _enabled.get()


def can_accelerate(x: Tensor) -> bool:
    """Return whether a layer may hand its input to the tuned code.

    Args:
        x: the layer's input.

    Returns:
        True for an ordinary tensor in an eager call, outside `plain_operations`.
    """
    return is_fast_path_enabled() and is_base_tensor(x)


def can_use_cpu_kernels(x: Tensor, *parameters: Tensor | None) -> bool:
    """Return whether this is an eager float32 CPU call on a non-empty input, without autocast."""
    return (
        is_fast_path_enabled()  # first, so that a tracer never records the size test
        and all(map(is_cpu_float32, (x, *parameters)))
        and x.numel() > 0
        and not torch.is_autocast_enabled("cpu")
    )


def can_route_on_cpu(u: Tensor, weight: Tensor) -> bool:
    """Return `can_use_cpu_kernels`, except under autocast, where routing upcasts `u` to float32."""
    if can_use_cpu_kernels(u, weight):
        return True
    if is_fast_path_enabled() and torch.is_autocast_enabled("cpu"):
        with torch.autocast("cpu", enabled=False):
            return can_use_cpu_kernels(u.float(), weight)
    return False


def is_cpu_float32(tensor: Tensor | None) -> bool:
    """Return whether `tensor` is a float32 CPU tensor for which `is_base_tensor` holds."""
    return (
        tensor is not None
        and tensor.is_cpu
        and tensor.dtype == torch.float32
        and is_base_tensor(tensor)
    )


def is_base_tensor(tensor: Tensor) -> bool:
    """Return whether no subclass, `torch.func` transform or forward-mode tangent wraps `tensor`."""
    if type(tensor) is nn.Parameter:  # a transform replaces a parameter by a tensor
        return True
    return (
        type(tensor) is Tensor
        and not torch_compat.is_transformed(tensor)
        and forward_ad.unpack_dual(tensor).tangent is None
    )


def is_unmodified_module(module: nn.Module, *classes: type) -> bool:
    """Return whether the call of a module may be replaced by equivalent code.

    Args:
        module: the module to test.
        classes: the classes that the replacement implements.

    Returns:
        True if `module` has exactly one of these classes, no hook and no patched `forward`.
    """
    return (
        not torch.compiler.is_compiling()
        and type(module) in classes
        and "forward" not in vars(module)
        and not torch_compat.has_module_hooks(module)
    )


def is_conv_relu_stem(stem: Any) -> bool:
    """Return whether `stem` is an unpadded convolution at stride 1 with a bias, then a ReLU."""
    if not is_unmodified_module(stem, nn.Sequential) or len(stem) != 2:
        return False
    block = match_conv_block(list(stem))
    return len(block) == 2 and (block[0].stride, block[0].padding) == ((1, 1), (0, 0))


def can_fuse_layers(layers: nn.Module, x: Tensor) -> bool:
    """Return whether `layers` is a sequence with frozen weights, whose members may be fused."""
    return (
        is_fast_path_enabled()  # first, since a compiler cannot trace the next test
        and are_weights_frozen()
        and can_use_cpu_kernels(x, *layers.parameters())
        and is_unmodified_module(layers, nn.Sequential)
        and x.ndim == 4
    )


def match_conv_block(layers: list[Any]) -> list[Any]:
    """Return the convolution, optional eval-mode batch norm and ReLU that start `layers`, or []."""
    if len(layers) < 2 or not is_unmodified_module(layers[0], nn.Conv2d, InputConv2d):
        return []
    conv, norm = layers[:2]
    has_norm = is_unmodified_module(norm, nn.BatchNorm2d)
    block = layers[: 3 if has_norm else 2]
    is_supported = (
        is_unmodified_module(block[-1], nn.ReLU)
        and (conv.dilation, conv.groups, conv.padding_mode) == ((1, 1), 1, "zeros")
        and len(set(conv.stride)) == len(set(conv.padding)) == 1
        and (
            not norm.training and norm.running_var is not None
            if has_norm
            else conv.bias is not None
        )
    )
    return block if is_supported else []


def needs_plain_backward(grad: Tensor) -> bool:
    """Return whether a backward pass is itself being differentiated, batched or autocast."""
    is_autocast = torch.is_autocast_enabled(grad.device.type)
    return torch.is_grad_enabled() or not is_base_tensor(grad) or is_autocast


def plain_backward(
    reference: Callable[..., Any], inputs: Sequence[Tensor], grad: Any
) -> tuple[Tensor, ...]:
    """Return the vector-Jacobian product of `reference(*inputs)`, which is differentiable."""
    with torch.autocast(inputs[0].device.type, enabled=False):
        return torch.func.vjp(reference, *inputs)[1](grad)


# When tuned code is faster.


def is_tiny_convolution(x: Tensor, weight: Tensor) -> bool:
    """Return whether choosing an algorithm for this inference call costs more than it saves."""
    return (
        x.is_cpu
        and not torch.is_grad_enabled()
        and x.ndim == 4
        and x.numel() * weight.numel() < MAX_TINY_COST * x.shape[1]
    )


def should_multiply_patches(images: Tensor) -> bool:
    """Return whether a first convolution is faster as a matrix product. Its backward pass is."""
    return torch.is_grad_enabled() and images.numel() <= MAX_PATCHED_SIZE


def should_use_toom_cook(batch_size: int, weight: Tensor, rows: Axis, columns: Axis) -> bool:
    """Return whether Toom-Cook is accurate enough here, and faster than direct convolution."""
    position_count = batch_size * rows.output_size * columns.output_size
    direct_cost: float = (position_count + KERNEL_REORDER_COST) * weight.numel()
    direct_cost *= BACKWARD_PENALTY if torch.is_grad_enabled() else 1
    if direct_cost < CALL_COST or any(
        axis.output_size < 1 or axis.tap_count > MAX_TAPS for axis in (rows, columns)
    ):
        return False
    out_channels, in_channels = weight.shape[0], weight.shape[1] * rows.stride**2
    point_count = rows.point_count * columns.point_count
    tile_count = batch_size * rows.tile_count * columns.tile_count
    transform_cost = TRANSFORM_COST + rows.phase_size + columns.phase_size
    kernel_cost = KERNEL_TRANSFORM_COST / (2 if are_weights_frozen() else 1)
    cost = CALL_COST + point_count * (
        (tile_count + kernel_cost) * in_channels * out_channels
        + tile_count * transform_cost * (in_channels + out_channels)
    )
    return cost < direct_cost


def should_separate_phases(weight: Tensor, stride: int) -> bool:
    """Return whether each stride phase has enough channels to be a convolution of its own."""
    return 1 < stride <= min(weight.shape[2:]) and weight.shape[1] >= MIN_PHASE_CHANNELS


def should_use_im2col(batch_size: int, weight: Tensor, rows: Axis, columns: Axis) -> bool:
    """Return whether copying patches is cheaper than `F.conv2d`'s reordering of the kernel."""
    reorder_count = 3 if torch.is_grad_enabled() else 1
    return (
        reorder_count * weight.numel() >= MIN_IM2COL_REORDER_SIZE
        and min(rows.output_size, columns.output_size) >= 1
        and batch_size * rows.output_size * columns.output_size <= 0.2 * reorder_count * len(weight)
    )


def should_factor_votes(u: Tensor, weight: Tensor) -> bool:
    """Return whether routing on the CPU is faster without materializing the votes W u."""
    batch_size, child_count, _ = u.shape
    if batch_size < MIN_FACTORED_BATCH:
        return False
    vote_size = batch_size * child_count * weight.shape[1:3].numel()
    return vote_size >= (MIN_VOTE_SIZE if torch.is_grad_enabled() else MIN_INFERENCE_VOTE_SIZE)


def should_use_channels_last(layers: nn.Module, images: Tensor) -> bool:
    """Return whether the batch is large, and `layers` has no user module, which may call `view`."""
    packages = "torch.nn.", "capsnet_lib."
    return (
        is_fast_path_enabled()
        and len(images) >= MIN_CHANNELS_LAST_BATCH
        and all(type(layer).__module__.startswith(packages) for layer in layers.modules())
    )


def should_use_onednn(x: Tensor, *parameters: Tensor) -> bool:
    """Return whether a linear layer is faster by oneDNN than by `F.linear`."""
    return (
        ONEDNN_LINEAR is not None
        and can_use_cpu_kernels(x, *parameters)
        and x.ndim >= 2
        and len(x) >= MIN_ONEDNN_BATCH
    )
