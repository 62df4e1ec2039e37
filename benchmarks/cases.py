"""The sizes that are timed."""

from typing import Any, Literal, NamedTuple


class Case(NamedTuple):
    """One row of the results. The defaults are a training step of the paper's network.

    `work` is "step" (forward, loss, backward and Adam), "forward" (no gradients), or the library
    function to call. The baseline is always timed on bare batches, with no loop around them.
    """

    work: Literal["step", "forward", "fit", "evaluate", "predict"] = "step"
    channels: int = 256
    batch_size: int = 128
    shape: tuple[int, int, int] = (1, 28, 28)
    num_classes: int = 10
    group: str = "grid"
    # These two replace CapsNet. Their baseline is the same model inside `plain_operations`.
    pretrained: str | None = None
    matrix: dict[str, Any] | None = None  # arguments for MatrixCapsNet


def format_name(case: Case) -> str:
    """Return a name that mentions only what differs from the paper's network."""
    parts = [
        {"step": "training", "forward": "inference"}.get(case.work, case.work),
        case.pretrained and f"pretrained {case.pretrained}",
        case.channels != 256 and f"{case.channels} channels",
        case.shape != (1, 28, 28) and "x".join(map(str, case.shape)),
        case.num_classes != 10 and f"{case.num_classes} classes",
        f"batch {case.batch_size}",
    ]
    return ", ".join(part for part in parts if part)


HEADLINE = Case()
CAPSNET_CASES = [
    *(Case("step", width, size) for width in (16, 32, 64, 256) for size in (1, 8, 32, 128)),
    *(Case("step", width, 256) for width in (16, 64)),
    Case("step", 64, 32, num_classes=2),
    Case("step", 64, 32, num_classes=100),
    Case("step", 64, 128, (3, 32, 32)),
    Case("step", 256, 32, (1, 40, 40)),
    Case("step", 32, 16, (3, 64, 64)),
    *(Case("forward", width, 1) for width in (16, 64, 256)),
    Case("forward", 64, 4),
    Case("forward", 32, 32),
    *(Case("fit", width, size) for width, size in [(32, 32), (64, 128), (256, 128)]),
    *(Case("predict", width) for width in (16, 64, 256)),
    *(Case("evaluate", width) for width in (32, 256)),
    *(
        Case("predict", group="pretrained", pretrained=name)
        for name in ("mnist", "mnist-paper", "affnist", "multimnist")
    ),
    # No threshold in `fast` was chosen by timing these sizes.
    Case("step", 48, 50, (2, 25, 45), 5, "held-out"),
    Case("step", 96, 20, (1, 36, 36), 26, "held-out"),
    Case("step", 24, 100, (3, 30, 30), 7, "held-out"),
    Case("step", 160, 12, (1, 24, 24), 3, "held-out"),
    Case("predict", 128, 75, (3, 26, 34), 12, "held-out"),
]

SMALL_MATRIX = Case(shape=(1, 32, 32), batch_size=32, matrix={"types": (8, 8, 8), "iterations": 2})
SUITES = {
    "speed": {format_name(case): case for case in CAPSNET_CASES},
    "matrix-speed": {
        "training, small, batch 32": SMALL_MATRIX,
        "inference, small, batch 32": SMALL_MATRIX._replace(work="forward"),
        "training, small, one image": SMALL_MATRIX._replace(batch_size=1),
        "training, paper's size, batch 8": SMALL_MATRIX._replace(batch_size=8, matrix={}),
    },
}
