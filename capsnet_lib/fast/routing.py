"""Chooses how routing represents the votes: factored, materialized, or through shared matrices."""

import torch
from torch import Tensor

from capsnet_lib.equations import Routing
from capsnet_lib.fast import gpu, guard
from capsnet_lib.fast.blocks import divide_evenly, split_permuted
from capsnet_lib.fast.cache import get_cached
from capsnet_lib.fast.contraction import FactoredVotes, TritonVotes
from capsnet_lib.fast.procedure import Votes, route
from capsnet_lib.fast.squash import squash_on_cpu
from capsnet_lib.validation import check_counts

MAX_BLOCK_SIZE = 1_400_000  # floats in a (parents, d, children, batch) temporary, to stay in cache


def should_fuse_routing(u: Tensor, weight: Tensor) -> bool:
    """Return whether `route_without_votes` applies.

    Args:
        u: the children, as (batch, children, in_dim).
        weight: the transformation matrices of a `RoutedCaps` layer.

    Returns:
        False wherever the reference code must run, such as inside `plain_operations`.
    """
    if guard.can_route_on_cpu(u, weight):
        return True
    parents, dim = weight.shape[1:3]
    return (
        gpu.can_use_triton_kernels(u, weight)
        and dim <= gpu.MAX_DIM
        and parents * max(u.numel(), len(u) * dim) < gpu.MAX_SIZE
    )


def route_without_votes(u: Tensor, weight: Tensor, iterations: int, **options: bool) -> Routing:
    """Return `dynamic_routing` of the votes W u. Under autocast it stays in float32.

    Only a small batch on the CPU materializes the votes, since it is faster that way.

    Args:
        u: the children, as (batch, children, in_dim).
        weight: W, as (matrices, parents, out_dim, in_dim).
        iterations: the number of routing iterations.
        options: `leaky` and `detach`, as in `dynamic_routing`.

    Returns:
        The parent capsules and the coupling coefficients.
    """
    check_counts(iterations=iterations)
    device = u.device
    if torch.is_autocast_enabled(device.type):
        with torch.autocast(device.type, enabled=False):
            return route_without_votes(u.float(), weight, iterations, **options)
    is_triton = gpu.load_kernels(device) is not None
    blocks = _build_votes(u, weight, is_triton)
    v, c = route(blocks, iterations, gpu.squash if is_triton else squash_on_cpu, **options)
    return Routing(v, c if c.ndim else c.expand(*u.shape[:2], v.shape[1]))


def _build_votes(u: Tensor, weight: Tensor, is_triton: bool) -> list[Votes]:
    """Return the votes for each block of children."""
    batch_size, child_count, in_dim = u.shape
    if weight.shape[0] != child_count:
        return [SharedVotes(u, weight)]
    if is_triton:
        return [TritonVotes(u, weight)]
    if not guard.should_factor_votes(u, weight):
        return [DenseVotes(u, weight)]
    size = divide_evenly(child_count, MAX_BLOCK_SIZE // (weight.shape[1] * in_dim * batch_size))
    matrices = get_cached(
        weight,
        ("by dimension", size),
        lambda: split_permuted(weight, size, 0, (3, 0, 1, 2)),
    )
    workspace = u.new_empty(weight.shape[1] * in_dim * size * batch_size)
    blocks = zip(split_permuted(u, size, 1, (2, 1, 0)), matrices, strict=True)
    return [FactoredVotes(*block, workspace) for block in blocks]


class DenseVotes:
    """`Votes` that are materialized, which takes the fewest operations for a small batch."""

    axes = 0, 2, 1

    def __init__(self, u: Tensor, weight: Tensor) -> None:
        child_count, parent_count, out_dim, _ = weight.shape
        self.shape, self.row_shape = (
            (u.shape[0], parent_count, -1),
            (u.shape[0] * parent_count, 1, -1),
        )
        votes = torch.bmm(u.transpose(0, 1), weight.flatten(1, 2).mT)  # (i, n, j·e)
        votes = votes.view(child_count, -1, out_dim).transpose(0, 1)  # (n·j, i, e)
        self.votes = votes.contiguous() if votes.requires_grad else votes
        self.transposed_votes = self.votes.mT

    def sum(self) -> Tensor:
        return self.votes.sum(dim=1).view(self.shape)

    def weighted_sum(self, c: Tensor) -> Tensor:
        return torch.bmm(c.reshape(self.row_shape), self.votes).view(self.shape)

    def agreement(self, v: Tensor) -> Tensor:
        return torch.bmm(v.view(self.row_shape), self.transposed_votes).view(self.shape)


class SharedVotes:
    """`Votes` for W (groups, parents, e, d), each shared by a group of consecutive children.

    A shared matrix can be applied after the sum over its children, and only once to a parent.
    """

    axes = 0, 2, 1

    def __init__(self, u: Tensor, weight: Tensor) -> None:
        self.u = u.unflatten(1, (len(weight), -1)).contiguous()  # (n, g, i, d)
        self.weight = weight

    def sum(self) -> Tensor:
        return torch.einsum("gjed,ngd->nje", self.weight, self.u.sum(dim=2))

    def weighted_sum(self, c: Tensor) -> Tensor:
        weighted_children = c.unflatten(2, (len(self.weight), -1)).transpose(1, 2) @ self.u
        return torch.einsum("gjed,ngjd->nje", self.weight, weighted_children)

    def agreement(self, v: Tensor) -> Tensor:
        projected_parents = torch.einsum("gjed,nje->ngjd", self.weight, v)
        return (projected_parents @ self.u.mT).transpose(1, 2).flatten(2)
