from unittest import mock

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import capsnet_lib as caps
from capsnet_lib import fast
from capsnet_lib.fast import contraction, guard, routing
from tests.helpers import assert_relative_close

sizes = st.integers(2, 6)


@settings(max_examples=120)
@given(
    st.tuples(*[sizes] * 6),
    st.integers(1, 4),
    st.sampled_from(["dense", "factored", "shared"]),
    st.booleans(),
    st.booleans(),
    st.sampled_from([1, 200, 1 << 20]),  # one child in a block, several, or all
    st.sampled_from([0, 1 << 15]),
)
def test_tuned_routing_matches_dynamic_routing(
    shape, iterations, votes, leaky, detach, block_size, min_parallel_size
):
    batch_size, groups, group_size, in_dim, parents, out_dim = shape
    torch.manual_seed(sum(shape))
    options = {"leaky": leaky, "detach": detach}
    matrices = groups if votes == "shared" else None
    layer = caps.RoutedCaps(groups * group_size, in_dim, parents, out_dim, matrices=matrices)
    u = caps.squash(torch.randn(batch_size - 1, groups * group_size, in_dim)).requires_grad_()
    with (
        mock.patch.object(guard, "should_factor_votes", return_value=votes == "factored"),
        mock.patch.object(routing, "MAX_BLOCK_SIZE", block_size),
        mock.patch.object(contraction, "MIN_PARALLEL_SIZE", min_parallel_size),
    ):
        actual = fast.route_without_votes(u, layer.weight, iterations, **options)
    expected = caps.dynamic_routing(layer.votes(u).double(), iterations, **options)
    grad = torch.randn_like(actual.capsules)
    assert_relative_close(
        *([v, c, *torch.autograd.grad(v, (u, layer.weight), grad)] for v, c in (actual, expected))
    )
