import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import capsnet_lib as caps
from capsnet_lib import fast
from capsnet_lib.fast import cache, guard
from tests.helpers import (
    assert_relative_close,
    have_equal_weights,
    make_tiny_capsnet,
    make_tiny_cnn,
)

STEM = [(8, 5, 2), (8, 3, 1), (16, 3, 1)]
MODELS = {
    "paper": make_tiny_capsnet,
    "stem": lambda: make_tiny_capsnet(stem=STEM),
    "cnn": lambda: make_tiny_cnn(stem=STEM, pool=2),
}


@pytest.fixture(params=MODELS)
def model(request, monkeypatch):
    monkeypatch.setattr(guard, "should_use_toom_cook", lambda *_: True)
    monkeypatch.setattr(guard, "MAX_TINY_COST", 0)
    model = MODELS[request.param]()
    caps.calibrate(model, 0.3 * torch.rand(32, 1, 20, 20))
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
                tensor.data.uniform_(0.1, 0.9)
    return model


def assert_predict_matches_reference(model):
    images = torch.rand(37, 1, 20, 20)
    actual = caps.predict(model, images, batch_size=16, progress=False)
    with caps.plain_operations():
        assert_relative_close([actual], [caps.predict(model, images, progress=False)])


def test_predict_matches_the_reference_and_leaves_the_model_unchanged(model):
    original = copy.deepcopy(model)
    assert_predict_matches_reference(model)
    assert have_equal_weights(model, original)


def test_weights_edited_between_calls_take_effect(model):
    assert_predict_matches_reference(model)
    for parameter in model.parameters():
        parameter.data.mul_(0.7)
    assert_predict_matches_reference(model)


@pytest.mark.parametrize("change", [None, "train", "hook", "gradients"])
def test_batch_norm_is_folded_only_where_that_is_equivalent(change, monkeypatch):
    layers = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
    layers.train(change == "train")
    if change == "hook":
        layers[1].register_forward_hook(lambda *_: None)
    calls = []
    monkeypatch.setattr(nn.functional, "batch_norm", lambda x, *_: calls.append(x) or x)
    with fast.frozen_weights(), torch.set_grad_enabled(change == "gradients"):
        fast.run_layers(layers, torch.rand(2, 1, 5, 5))
    assert len(calls) == (change is not None)


@torch.no_grad()
def test_the_cache_lasts_for_one_block_and_belongs_to_one_thread():
    weight = nn.Parameter(torch.ones(1))

    @torch.no_grad()
    def get_value():
        return cache.get_cached(weight, "key", object)

    with fast.frozen_weights(), ThreadPoolExecutor(1) as executor:
        value = get_value()
        assert get_value() is value
        assert executor.submit(get_value).result() is not value
    assert get_value() is not value
