"""The work that is timed. Each variant runs in a process of its own, with its own heap."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import capsnet_lib as caps
from benchmarks.baseline import PlainCapsNet, plain_loss
from benchmarks.cases import Case

# The number of images in one call of a library function.
IMAGE_COUNTS = {"fit": 1280, "evaluate": 2000, "predict": 2000}
WARMUP_SECONDS = 0.2

# Each ablation replaces one function in `capsnet_lib.fast`, to show what that idea contributes.
ABLATIONS: dict[str, tuple[str, Callable[..., Any]]] = {
    "without Toom-Cook": ("guard.should_use_toom_cook", lambda *_: False),
    "with materialized votes": ("guard.should_factor_votes", lambda *_: False),
    "without retaining pages": ("conv.retain_highest_allocation", lambda tensor: tensor),
}

_patches = ExitStack()  # open until the process exits
_workload: dict[str, Any] = {}


def prepare_workload(case: Case, variant: str) -> None:
    """Build and warm up the work of `variant`: "baseline", "library" or a key of `ABLATIONS`."""
    torch.manual_seed(0)
    if variant in ABLATIONS:
        target, replacement = ABLATIONS[variant]
        _patches.enter_context(mock.patch(f"capsnet_lib.fast.{target}", replacement))
    is_plain_model = variant == "baseline" and case.pretrained is None and case.matrix is None
    if variant == "baseline" and not is_plain_model:
        _patches.enter_context(caps.plain_operations())

    model = build_model(case, is_plain_model)
    is_library_call = case.work in IMAGE_COUNTS and not is_plain_model
    image_count = IMAGE_COUNTS[case.work] if is_library_call else case.batch_size
    images = torch.rand(image_count, *getattr(model, "input_shape", case.shape))
    labels = torch.arange(image_count) % case.num_classes
    build = build_library_call if is_library_call else build_batch_call
    _workload.update(run=build(case, model, images, labels), image_count=image_count)
    if is_library_call:  # a short call is enough to load the code and size the heap
        size = 2 * case.batch_size
        build(case, model, images[:size], labels[:size])()
    else:
        measure_rates(WARMUP_SECONDS, min_count=2)  # the second step includes Adam's state


def measure_rates(seconds: float, min_count: int = 1) -> list[float]:
    """Repeat the prepared work for at least `seconds`, and return each call's images a second."""
    rates: list[float] = []
    start = time.perf_counter()
    while (before := time.perf_counter()) - start < seconds or len(rates) < min_count:
        _workload["run"]()
        rates.append(_workload["image_count"] / (time.perf_counter() - before))
    return rates


def build_model(case: Case, is_plain_model: bool) -> nn.Module:
    if case.pretrained is not None:
        return caps.pretrained(case.pretrained)
    if case.matrix is not None:
        return caps.MatrixCapsNet(case.shape, case.num_classes, **case.matrix)
    model_class = PlainCapsNet if is_plain_model else caps.CapsNet
    return model_class(case.shape, case.num_classes, channels=case.channels)


def build_library_call(
    case: Case, model: nn.Module, images: Tensor, labels: Tensor
) -> Callable[[], Any]:
    """Return a call of `fit` (for one epoch, with shifts), `evaluate` or `predict`."""
    data = images if case.work == "predict" else caps.datasets.Images((images * 255).byte(), labels)
    options: dict[str, Any] = {"epochs": 1, "shift": 2} if case.work == "fit" else {}
    options |= {"batch_size": case.batch_size, "device": "cpu", "progress": False}
    return partial(getattr(caps, case.work), model, data, **options)


def build_batch_call(case: Case, model: Any, images: Tensor, labels: Tensor) -> Callable[[], Any]:
    """Return one training step, or one forward pass without gradients, on a batch."""
    is_plain_model = isinstance(model, PlainCapsNet)
    if case.work == "evaluate":  # it returns the loss, which needs the decoder
        return torch.no_grad()(lambda: plain_loss(model(images, labels), images, labels))
    if case.work not in ("step", "fit"):
        # `predict` runs no decoder, so its baseline does not either.
        forward = model if case.work == "forward" else model.compute_capsules
        return partial(torch.no_grad()(forward), images)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def run_step() -> None:
        if case.matrix is not None:
            loss = caps.spread_loss(model(images).activations, labels)
        else:
            loss_function: Any = plain_loss if is_plain_model else caps.capsnet_loss
            loss = loss_function(model(images, labels), images, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return run_step
