"""Tuned code behind the layers. It changes the speed, and the results only by rounding.

- `guard`: every rule for when it applies. Everywhere else the layers run their reference code.
- `primary`: the entry points for convolutional layers.
- `toom_cook` and `conv`: convolution with fewer multiplications.
- `fused_conv`: the first convolution, fused with the one that follows it.
- `routing`, `procedure` and `contraction`: dynamic routing that never materializes the votes.
- `em_routing`: EM routing that never materializes a residual.
- `squash`, `matmul` and `blocks`: operations that the others share.
- `cache`: transformed weights, reused while `predict` or `evaluate` runs.
- `pages`: keeps memory mapped between training steps.
- `gpu` and the modules that it imports: Triton kernels for NVIDIA GPUs.
"""

from capsnet_lib.fast.cache import frozen_weights
from capsnet_lib.fast.guard import (
    can_accelerate,
    is_fast_path_enabled,
    is_unmodified_module,
    plain_operations,
)
from capsnet_lib.fast.matmul import Linear
from capsnet_lib.fast.primary import compute_primary_capsules, run_layers
from capsnet_lib.fast.routing import route_without_votes, should_fuse_routing

__all__ = [
    "Linear",
    "can_accelerate",
    "compute_primary_capsules",
    "frozen_weights",
    "is_fast_path_enabled",
    "is_unmodified_module",
    "plain_operations",
    "route_without_votes",
    "run_layers",
    "should_fuse_routing",
]
