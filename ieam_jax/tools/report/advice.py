"""Which classes need more images. docs/reports.md has the learning curve behind the counts."""

import dataclasses
from collections.abc import Iterable

MIN_IMAGE_COUNT = 5
SUFFICIENT_IMAGE_COUNT = 10  # Beyond it, a few more images change little.
_GOOD_ACCURACY, _POOR_ACCURACY = 90, 75


@dataclasses.dataclass(frozen=True)
class ClassResult:
    """Accuracies are in percent, and None if they were not measured."""

    label: int
    name: str
    distinct_count: int
    accuracy: float | None
    unseen_accuracy: float | None = None


def select_classes_needing_images(results: Iterable[ClassResult]) -> list[ClassResult]:
    """Those that would gain most come first."""

    def needs_images(result: ClassResult) -> bool:
        is_good = (result.accuracy or 0) >= _GOOD_ACCURACY
        return result.distinct_count < (MIN_IMAGE_COUNT if is_good else SUFFICIENT_IMAGE_COUNT)

    return sorted(filter(needs_images, results), key=_estimate_gain, reverse=True)


def select_difficult_classes(results: Iterable[ClassResult]) -> list[ClassResult]:
    """Those that are often wrong although they have enough images, worst first."""
    sufficient = (x for x in results if x.distinct_count >= SUFFICIENT_IMAGE_COUNT)
    return [x for x in sort_by_accuracy(sufficient) if (x.accuracy or 0) < _POOR_ACCURACY]


def sort_by_accuracy(results: Iterable[ClassResult]) -> list[ClassResult]:
    """The classes that were scored, worst first. Among equals, more images are more telling."""
    scored = (x for x in results if x.accuracy is not None)
    return sorted(scored, key=lambda x: (x.accuracy, -x.distinct_count, x.name))


def _estimate_gain(result: ClassResult) -> float:
    """The error rate by Laplace's rule, over the image count, as a learning curve's slope is."""
    count = result.distinct_count
    return (count * (1 - (result.accuracy or 0) / 100) + 1) / (count + 2) / count
