from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from capsnet_lib.fast import conv, fused_conv, guard, primary, toom_cook
from capsnet_lib.utils import torch_compat
from tests.helpers import assert_relative_close


def assert_matches_float64(function, reference, shapes):
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    actual, expected = function(*inputs), reference(*(t.double() for t in inputs))
    grad = torch.randn_like(actual)
    assert_relative_close(*([y, *torch.autograd.grad(y, inputs, grad)] for y in (actual, expected)))


def assert_conv2d_matches(shape, out_channels, kernel_size, stride, padding):
    """Also requires that tuned code computed it, and not `F.conv2d`."""

    def convolve(*inputs):
        with mock.patch.object(F, "conv2d", side_effect=AssertionError("the tuned path is off")):
            return primary.conv2d(*inputs, stride, padding)

    shapes = shape, (out_channels, shape[1], *kernel_size), (out_channels,)
    assert_matches_float64(convolve, lambda *inputs: F.conv2d(*inputs, stride, padding), shapes)


@pytest.mark.parametrize(("output_size", "tap_count"), [(1, 1), (2, 3), (8, 3), (6, 5)])
def test_transform_computes_a_correlation(output_size, tap_count):
    t = toom_cook.build_transform(output_size, tap_count)
    x, w = torch.randn(output_size + tap_count - 1).double(), torch.randn(tap_count).double()
    actual = t.outputs @ (t.kernel @ w * (t.inputs @ x))
    torch.testing.assert_close(actual, x.unfold(0, tap_count, 1) @ w)


@settings(max_examples=60)
@given(st.data(), st.integers(1, 4), st.integers(0, 5))
def test_toom_cook_matches_conv2d_for_any_shape(data, stride, padding):
    kernel_size = [data.draw(st.integers(1, toom_cook.MAX_TAPS * stride)) for _ in range(2)]
    size = [max(1, k - 2 * padding) + data.draw(st.integers(0, 25)) for k in kernel_size]
    in_channels, out_channels = (data.draw(st.integers(1, 5)) for _ in range(2))
    torch.manual_seed(data.draw(st.integers(0, 100)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(guard, "should_use_toom_cook", lambda *_: True)
        patch.setattr(conv, "MAX_BLOCK_SIZE", data.draw(st.sampled_from([2000, 1 << 22])))
        patch.setattr(conv, "SLICE_SIZE", data.draw(st.sampled_from([1, 1 << 22])))
        patch.setattr(conv, "MIN_TILES", data.draw(st.sampled_from([3, 256])))
        assert_conv2d_matches((7, in_channels, *size), out_channels, kernel_size, stride, padding)


@settings(max_examples=60)
@given(st.data(), st.integers(1, 3), st.integers(1, 3))
def test_fused_convolutions_match_separate_ones(data, stride, in_channels):
    first_kernel_size = [data.draw(st.integers(1, 9)) for _ in range(2)]
    kernel_size = data.draw(st.integers(1, toom_cook.MAX_TAPS * stride))
    map_size = [kernel_size + data.draw(st.integers(0, 18)) for _ in range(2)]
    size = [n + k - 1 for n, k in zip(map_size, first_kernel_size, strict=True)]
    shapes = [(5, in_channels, *size), (3, in_channels, *first_kernel_size), (3,)]
    shapes += [(4, 3, kernel_size, kernel_size), (4,)]
    torch.manual_seed(data.draw(st.integers(0, 100)))

    def fused(x, w1, b1, w2, b2):
        return fused_conv.convolve_twice(x, w1, b1, w2, b2, *conv.get_axes(map_size, w2, stride, 0))

    def separate(x, w1, b1, w2, b2):
        return F.conv2d(F.conv2d(x, w1, b1).relu(), w2, b2, stride)

    with (
        mock.patch.object(conv, "MAX_BLOCK_SIZE", data.draw(st.sampled_from([2000, 1 << 22]))),
        mock.patch.object(guard, "MIN_PHASE_CHANNELS", data.draw(st.sampled_from([1, 128]))),
    ):
        assert_matches_float64(fused, separate, shapes)


def test_a_large_kernel_on_two_images_uses_im2col():
    assert_conv2d_matches((2, 128, 13, 20), 128, (9, 9), 2, 1)


@pytest.mark.parametrize("use_onednn", [True, False])
def test_the_papers_layer_is_accurate_on_white_noise(use_onednn, monkeypatch):
    operator = torch_compat.find_onednn_linear() if use_onednn else None
    monkeypatch.setattr(guard, "ONEDNN_LINEAR", operator)
    assert_conv2d_matches((32, 64 if use_onednn else 256, 20, 20), 64, (9, 9), 2, 0)
