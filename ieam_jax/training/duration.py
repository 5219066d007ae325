"""The estimate of a run's duration, extrapolated from the work that it has timed so far."""

import dataclasses
import time
from collections.abc import Iterable, Iterator

import numpy as np

from ieam_jax.config.schema import Config
from ieam_jax.utils.console import logger

MIN_TIMED_SECONDS = 10
MIN_REPORTED_SECONDS = 3600
# The estimate is printed again if it changes by this factor.
_CORRECTION_FACTOR = 1.3
# The cost of an image in inference relative to training, until a validation has been timed.
INFERENCE_COST = 1 / 3


@dataclasses.dataclass
class DurationEstimate:
    """Prints the remaining time of a long run. The counts are those of the remaining work.

    Attributes:
        advice: the sentences after the estimate.
        validation_steps: one validation's assumed cost, in steps.
        test_steps: the assumed cost of the inference after training, in steps.
    """

    advice: str
    step_count: int
    validation_count: int = 0
    validation_steps: float = 0.0
    test_steps: float = 0.0

    def __post_init__(self) -> None:
        self._timed_steps, self._timed_seconds = 0, 0.0
        self._validation_seconds: list[float] = []
        self._reported_total: float | None = None

    def record_steps(self, step_count: int, seconds: float | None) -> None:
        """`seconds` is None for steps whose time includes compilation."""
        self.step_count -= step_count
        if seconds is not None:
            self._timed_steps += step_count
            self._timed_seconds += seconds
            self._report()

    def record_validation(self, seconds: float) -> None:
        self.validation_count -= 1
        self._validation_seconds.append(seconds)

    def _report(self) -> None:
        if self._timed_seconds < MIN_TIMED_SECONDS:
            return
        step_seconds = self._timed_seconds / self._timed_steps
        validation_seconds = self.validation_steps * step_seconds
        if len(self._validation_seconds) > 1:  # The first one compiles and decodes.
            validation_seconds = self._validation_seconds[-1]
        remaining = (self.step_count + self.test_steps) * step_seconds
        remaining += self.validation_count * validation_seconds
        total = remaining + self._timed_seconds + sum(self._validation_seconds)
        if self._reported_total is None:
            is_due = remaining >= MIN_REPORTED_SECONDS
        else:
            is_due = not 1 / _CORRECTION_FACTOR < total / self._reported_total < _CORRECTION_FACTOR
        if is_due:
            self._reported_total = total
            logger.info(
                f"This run will take up to about {remaining / 3600:,.1f} hours on this hardware. "
                f"{self.advice}"
            )


def estimate_training(
    config: Config,
    images_per_step: int,
    step_count: int,
    validation_count: int,
    validation_image_count: int,
    test_image_count: int,
) -> DurationEstimate:
    backbone, epochs, demo = {
        "zero_shot": ("vit_tiny_patch16_224", 3, "demo"),
        "few_shot": ("conv4", 30, "demo_fewshot"),
    }[config.task]
    quicker = f"--config {demo}"
    if not config.model.backbone.startswith(backbone) or config.train.epochs > epochs:
        smaller = f"--config.model.backbone={backbone} --config.train.epochs={epochs}"
        quicker = f"{smaller}, or try {quicker}"
    steps_per_image = INFERENCE_COST / images_per_step
    return DurationEstimate(
        f"It can be stopped and resumed at any time. For a quicker one, use {quicker}.",
        step_count,
        validation_count,
        validation_image_count * steps_per_image,
        test_image_count * steps_per_image,
    )


def time_batches(batches: Iterable[np.ndarray], image_count: int) -> Iterator[np.ndarray]:
    """Passes on the outputs for `image_count` images, and prints the estimate if it is long."""
    estimate, previous_time = DurationEstimate("It can be resumed.", image_count), None
    for rows in batches:
        now = time.monotonic()
        estimate.record_steps(len(rows), None if previous_time is None else now - previous_time)
        previous_time = now
        yield rows
