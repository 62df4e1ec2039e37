"""Dynamic routing in terms of three contractions, which tuned code computes without the votes."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Protocol

import torch
from torch import Tensor

from capsnet_lib.equations import Routing


class Votes(Protocol):
    """The operations that routing performs on the votes û(j|i) of some of the children.

    Logits and couplings have their three axes in whatever order the implementation is fastest in.
    """

    axes: tuple[int, int, int]  # the indices of their batch, child and parent axes

    def sum(self) -> Tensor:
        """Σ_i û(j|i), as (batch, parents, dim)."""

    def weighted_sum(self, c: Tensor) -> Tensor:
        """s(j) = Σ_i c(i,j) û(j|i), as (batch, parents, dim)."""

    def agreement(self, v: Tensor) -> Tensor:
        """û(j|i) · v(j), for v as (batch, parents, dim)."""


def route(
    blocks: Sequence[Votes],
    iterations: int,
    squash: Callable[[Tensor], Tensor],
    *,
    leaky: bool = False,
    detach: bool = False,
) -> Routing:
    """Run `equations.dynamic_routing` on votes that are divided into `blocks` of children.

    Agreement is linear, so the logits are the agreement with the sum of all earlier v. A block
    thus needs no state, and takes a whole iteration while it is in the cache. After a single
    iteration, the couplings are one scalar.
    """
    _, child_axis, parent_axis = axes = blocks[0].axes
    s = reduce(torch.add, [votes.sum() for votes in blocks])
    uniform = 1 / (s.shape[1] + leaky)
    v = v_sum = squash(s * uniform)
    if iterations == 1:
        return Routing(v, v.new_full((), uniform))
    for r in range(1, iterations):
        v_sum = v_sum + v if r > 1 else v
        couplings, sums = [], []
        for votes in blocks:
            b = votes.agreement(v_sum).detach() if detach else votes.agreement(v_sum)
            couplings.append(_leaky_softmax(b, parent_axis) if leaky else b.softmax(parent_axis))
            sums.append(votes.weighted_sum(couplings[-1]))
        v = squash(reduce(torch.add, sums))
    c = torch.cat(couplings, child_axis) if len(blocks) > 1 else couplings[0]
    return Routing(v, c.permute(axes))


def _leaky_softmax(b: Tensor, dim: int) -> Tensor:
    """Return the softmax of `b` with one more logit, which is zero."""
    padded = torch.cat([b, torch.zeros_like(b.narrow(dim, 0, 1))], dim)
    return padded.softmax(dim).narrow(dim, 0, b.shape[dim])
