"""The labelled images on which names are checked and weighed."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from jaxtyping import Float, Int

from ieam_jax.data.names import normalize_name
from ieam_jax.evaluation.held_out import HeldOut

# An image tower costs more than the backbone, and a few numbers need no more images than this.
_MAX_IMAGES, _MIN_IMAGES_PER_CLASS = 1200, 2


@dataclasses.dataclass(frozen=True)
class Examples:
    """Labels index `class_names`, in `held_out` too, whose `indices` are rows of `embeddings`."""

    class_names: list[str]
    labels: Int[np.ndarray, " images"]
    embeddings: Float[np.ndarray, "images width"]
    held_out: HeldOut | None = None

    def with_classes(self, class_names: Sequence[str]) -> Self:
        """Numbered as those are. The examples of any other class are dropped."""
        columns = {normalize_name(name): column for column, name in enumerate(class_names)}
        classes = np.array([columns.get(normalize_name(x), -1) for x in self.class_names], int)
        labels, held_out = classes[self.labels], self.held_out
        if held_out and min(labels.min(), classes[held_out.classes].min()) >= 0:
            held_out = held_out.with_numbering(np.arange(len(labels)), classes)
        else:
            held_out = None
        is_kept = labels >= 0
        return type(self)(list(class_names), labels[is_kept], self.embeddings[is_kept], held_out)

    def with_images(self, embeddings: Mapping[str, np.ndarray]) -> Self:
        """More examples, by class name. `with_classes` merges the names that then repeat."""
        labels = np.repeat(np.arange(len(embeddings)), list(map(len, embeddings.values())))
        return type(self)(
            [*self.class_names, *embeddings],
            np.concatenate([self.labels, len(self.class_names) + labels]),
            np.concatenate([self.embeddings, *embeddings.values()]),
            self.held_out,
        )

    def to_arrays(self) -> dict[str, Any]:
        held_out = dict(vars(self.held_out)) if self.held_out else {}
        return {"labels": self.labels, "embeddings": self.embeddings, "held_out": held_out}

    @classmethod
    def from_arrays(cls, class_names: list[str], arrays: Mapping[str, Any]) -> Self:
        held_out = HeldOut(**arrays["held_out"]) if "held_out" in arrays else None
        return cls(class_names, arrays["labels"], arrays["embeddings"], held_out)


@dataclasses.dataclass(frozen=True)
class ExampleSelection:
    """Some of a model's training images, by their ascending `indices` in the input.

    Attributes:
        rows: those of the model's held-out predictions that are of these images.
        held_out: the predictions in those rows, with the input's numbering.
    """

    indices: np.ndarray
    rows: np.ndarray | None = None
    held_out: HeldOut | None = None

    @classmethod
    def create(
        cls,
        indices: np.ndarray,
        labels: np.ndarray,
        groups: np.ndarray,
        digests: Sequence[str],
        held_out: HeldOut | None,
    ) -> Self:
        """Takes the images with the lowest digests, so that no name or order has an effect.

        `labels`, `groups` and `digests` have an entry for each of `indices`.
        """
        order: np.ndarray = np.lexsort([np.array(digests), labels])
        first_of_groups = np.unique(groups[order], return_index=True)[1]
        order = order[np.sort(first_of_groups)]
        ranks = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
        count = max(_MAX_IMAGES // len(np.unique(labels)), _MIN_IMAGES_PER_CLASS)
        order = order if len(order) <= _MAX_IMAGES else order[ranks < count]
        chosen = np.sort(indices[order])
        if held_out is None or not len(rows := np.flatnonzero(np.isin(held_out.indices, chosen))):
            return cls(chosen)
        return cls(chosen, rows, held_out.select_rows(rows))

    def to_examples(
        self, class_names: list[str], labels: np.ndarray, embeddings: np.ndarray
    ) -> Examples:
        """`labels` are those of all of the input's images."""
        if held_out := self.held_out:
            positions = np.searchsorted(self.indices, held_out.indices)
            held_out = dataclasses.replace(held_out, indices=positions)
        return Examples(class_names, labels[self.indices], embeddings, held_out)

    def to_arrays(self) -> dict[str, Any]:
        return {"indices": self.indices, "held_out": vars(self.held_out) if self.held_out else {}}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> Self:
        held_out = HeldOut(**arrays["held_out"]) if "held_out" in arrays else None
        return cls(arrays["indices"], None, held_out)
