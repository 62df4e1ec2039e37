"""The only module that uses private torch APIs.

Each function tolerates the removal of its API, and then returns the conservative value: the one
that turns the tuned code off, so that the reference code runs.
"""

from collections.abc import Callable
from operator import attrgetter

import torch
from torch import Tensor, nn

_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_get_module_hooks = attrgetter(*_MODULE_HOOKS)
_get_global_hooks = attrgetter(*("_global" + name for name in _MODULE_HOOKS))
_PARAMETER_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


def find_onednn_linear() -> Callable[..., Tensor] | None:
    """Return oneDNN's `linear(input, weight, bias)`, or None if this build or CPU lacks it."""
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return None
    try:
        operator = torch.ops.mkldnn._linear_pointwise.default
        ones = torch.ones(1, 1, dtype=torch.float32, device="cpu")
        operator(ones, ones, None, "none", [], "")  # fails if the signature has changed
    except (AttributeError, RuntimeError, TypeError):
        return None
    return lambda input, weight, bias: operator(input, weight, bias, "none", [], "")


def is_transformed(tensor: Tensor) -> bool:
    """Return whether a `torch.func` transform is active, or autograd has batched `tensor`."""
    try:
        active = torch._C._are_functorch_transforms_active()
        return active or torch._C._functorch.is_legacy_batchedtensor(tensor)
    except AttributeError:
        return True


def has_module_hooks(module: nn.Module) -> bool:
    """Return whether calling `module` would run a forward or backward hook, local or global."""
    try:
        return any(_get_module_hooks(module)) or any(_get_global_hooks(nn.modules.module))
    except AttributeError:
        return True


def has_parameter_hooks(parameter: Tensor) -> bool:
    """Return whether a backward pass would run a hook that is registered on `parameter`."""
    return any(getattr(parameter, name, True) for name in _PARAMETER_HOOKS)


def unwrap_compiled(model: nn.Module) -> nn.Module:
    """Return the module inside a `torch.compile` wrapper, or `model` if it is not one."""
    return getattr(model, "_orig_mod", model)
