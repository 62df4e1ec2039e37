"""A model on the fast path must behave as any other module does."""

import copy

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import capsnet_lib as caps
from capsnet_lib.fast import conv, guard, routing
from capsnet_lib.utils import torch_compat
from tests.helpers import assert_relative_close, make_tiny_capsnet


@pytest.fixture(params=["whole", "divided"])
def model(monkeypatch, request):
    """A tiny model on the tuned path. "divided" also separates phases and blocks of children."""
    if request.param == "divided":
        monkeypatch.setattr(guard, "MIN_PHASE_CHANNELS", 1)
        monkeypatch.setattr(routing, "MAX_BLOCK_SIZE", 1000)
    monkeypatch.setattr(guard, "MAX_TINY_COST", 0)
    monkeypatch.setattr(guard, "MIN_INFERENCE_VOTE_SIZE", 0)
    monkeypatch.setattr(guard, "should_use_toom_cook", lambda *_: True)
    monkeypatch.setattr(guard, "MIN_VOTE_SIZE", 0)
    return make_tiny_capsnet((2, 21, 23))


@pytest.fixture
def images():
    return torch.rand(16, 2, 21, 23, requires_grad=True)


def compute_loss(model, images):
    labels = torch.arange(len(images)) % 3
    return caps.capsnet_loss(model(images, labels), images, labels)


def find_tuned_nodes(tensor):
    seen, queue = set(), [tensor.grad_fn]
    while queue:
        if (node := queue.pop()) is not None and node not in seen:
            seen.add(node)
            queue += [parent for parent, _ in node.next_functions]
    return {node.name() for node in seen} & {"ToomCookRowsBackward", "RoutingContractionBackward"}


def assert_matches_reference(compute):
    with caps.plain_operations():
        expected = compute()
    assert_relative_close(compute(), expected)


def test_the_default_model_uses_the_tuned_code_and_matches_the_reference():
    model, images = caps.CapsNet(), torch.rand(32, 1, 28, 28)
    assert len(find_tuned_nodes(compute_loss(model, images))) == 2
    with caps.plain_operations():
        assert not find_tuned_nodes(compute_loss(model, images))
    assert_matches_reference(
        lambda: [
            *model(images),
            *torch.autograd.grad(compute_loss(model, images), list(model.parameters())),
        ]
    )


@pytest.mark.parametrize("batch_size", [1, 3, 40])
@pytest.mark.parametrize("channels", [8, 192])
def test_default_thresholds_match_the_reference(batch_size, channels):
    model = caps.CapsNet((2, 21, 26), 3, channels=channels, decoder=(16,))
    images = torch.rand(batch_size, 2, 21, 26, requires_grad=True)
    inputs = [images, *model.parameters()]
    assert_matches_reference(lambda: torch.autograd.grad(compute_loss(model, images), inputs))
    with torch.no_grad():
        assert_matches_reference(lambda: model(images))


def test_predict_matches_the_reference_in_every_batch(model):
    images = torch.rand(50, 2, 21, 23)
    assert_matches_reference(lambda: caps.predict(model, images, batch_size=17, progress=False))


def test_two_forward_passes_before_one_backward(model, images):
    def compute():
        total = compute_loss(model, images) * compute_loss(model, 1 - images)
        inputs = [images, *model.parameters()]
        return [
            *torch.autograd.grad(total, inputs, retain_graph=True),
            *torch.autograd.grad(total, inputs),
        ]

    assert len(find_tuned_nodes(compute_loss(model, images))) == 2
    assert_matches_reference(compute)


def test_weights_edited_through_data_take_effect(model, images):
    with torch.inference_mode():
        before = model(images).capsules
    for p in model.parameters():
        p.data.mul_(1.5)
    assert not torch.allclose(before, model(images).capsules)
    assert_matches_reference(
        lambda: [*model(images), *torch.autograd.grad(compute_loss(model, images), images)]
    )


def test_frozen_layers_and_outputs_edited_in_place(model, images):
    model.features.requires_grad_(False)
    model.class_caps.requires_grad_(False)
    model.primary_caps.register_forward_hook(lambda _, __, out: out.mul_(2))
    assert_matches_reference(
        lambda: torch.autograd.grad(compute_loss(model, images.detach()), model.primary_caps.weight)
    )


def test_second_derivatives(model, images):
    def compute():
        (grad,) = torch.autograd.grad(model(images).lengths.sum(), images, create_graph=True)
        return torch.autograd.grad(
            grad.square().sum(),
            [model.features[0].weight, model.primary_caps.weight, model.class_caps.weight],
        )

    assert_matches_reference(compute)


def test_transforms_and_forward_mode(model, images):
    def sum_lengths(x):
        return model(x).lengths.sum(dim=0)

    def compute():
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(
                sum_lengths(forward_ad.make_dual(images, images))
            ).tangent
        return [
            tangent,
            torch.func.jacrev(sum_lengths)(images),
            torch.func.vmap(sum_lengths)(torch.stack([images, 1 - images])),
            torch.autograd.functional.jacobian(sum_lengths, images, vectorize=True),
        ]

    assert_matches_reference(compute)


def test_activation_checkpointing(model, images):
    from torch.utils.checkpoint import checkpoint

    assert_matches_reference(
        lambda: torch.autograd.grad(
            checkpoint(compute_loss, model, images, use_reentrant=False), images
        )
    )


@pytest.mark.parametrize(
    "name",
    ["features", "features.0", "features.1", "primary_caps", "class_caps", "decoder.layers.0"],
)
def test_a_hook_is_called_once_with_the_whole_batch_and_can_replace_the_output(model, images, name):
    calls = []
    before = model(images).reconstruction
    model.get_submodule(name).register_forward_hook(
        lambda _, __, out: calls.append(len(out)) or 9 * out
    )
    assert not torch.equal(model(images).reconstruction, before)
    assert calls == [16]
    assert_matches_reference(lambda: model(images))


def test_a_global_hook_is_called_for_every_layer(model, images):
    seen = set()
    with nn.modules.module.register_module_forward_hook(lambda layer, *_: seen.add(layer)):
        model(images)
    assert seen == set(model.modules())


def test_replaced_and_pruned_layers_are_used(model, images):
    from torch.nn.utils import prune

    prune.l1_unstructured(model.primary_caps, "weight", 0.5)
    assert_matches_reference(lambda: model(images))
    other = make_tiny_capsnet((2, 21, 23))
    other.features[1] = nn.Tanh()
    assert_matches_reference(lambda: other(images))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_other_precisions_use_the_plain_operations(model, images, dtype):
    out = copy.deepcopy(model).to(dtype)(images.to(dtype))
    assert not find_tuned_nodes(out.lengths)
    assert_relative_close(out, model(images), 0.05)


def test_channels_last_weights(model, images):
    expected = model(images)
    assert_relative_close(model.to(memory_format=torch.channels_last)(images), expected)
    assert_matches_reference(
        lambda: torch.autograd.grad(compute_loss(model, images), list(model.parameters()))
    )


def test_a_users_stem_receives_contiguous_images():
    class Stem(nn.Module):
        def forward(self, x):
            return x.view(len(x), -1).view_as(x)

    images = torch.rand(guard.MIN_CHANNELS_LAST_BATCH, 3, 4, 4)
    assert torch.equal(caps.fast.run_layers(nn.Sequential(Stem()), images), images)


@pytest.mark.parametrize(
    ("batch_size", "channels", "kernel_size", "stride", "expected"),
    [
        (128, 256, 9, 2, True),
        (32, 32, 9, 2, True),
        (1, 256, 9, 2, False),  # too few images to amortize the kernel transform
        (128, 256, 9, 1, False),  # too many taps to be accurate
        (128, 256, 1, 1, False),
        (128, 64, 3, 2, False),
        (128, 256, 21, 8, False),  # larger than the input
    ],
)
def test_should_use_toom_cook(batch_size, channels, kernel_size, stride, expected):
    weight = torch.empty(channels, channels, kernel_size, kernel_size, device="meta")
    axes = conv.get_axes((20, 20), weight, stride, 0)
    assert guard.should_use_toom_cook(batch_size, weight, *axes) == expected


def test_the_onednn_product_matches_the_reference(model, images, monkeypatch):
    monkeypatch.setattr(guard, "ONEDNN_LINEAR", torch_compat.find_onednn_linear())

    def compute():
        inputs = [images, *model.parameters()]
        grads = torch.autograd.grad(compute_loss(model, images), inputs, create_graph=True)
        return [*grads, *torch.autograd.grad(compute_loss(model, images), inputs)]

    assert_matches_reference(compute)
