"""Labels, and the splits of either task."""

import abc
import dataclasses
from collections.abc import Iterable
from typing import ClassVar, Self

import numpy as np
from jaxtyping import Float, Int

from ieam_jax.utils import files
from ieam_jax.utils.console import logger


@dataclasses.dataclass(frozen=True)
class Splits(abc.ABC):
    """Each split holds indices into `images`, which are the names of prepared records.

    Attributes:
        user_test: the images that a user set aside for testing. No model learns from them.
        groups: for a user's data, a number for each image that its near-duplicates share.
    """

    images: list[str]
    labels: Int[np.ndarray, " images"]
    class_names: list[str]
    user_test: np.ndarray | None = dataclasses.field(default=None, kw_only=True)
    groups: np.ndarray | None = dataclasses.field(default=None, kw_only=True)

    # Stored runs hold the digest of these, in this order. A field that is None is left out.
    fingerprint_fields: ClassVar[tuple[str, ...]] = ("images", "labels", "class_names", "user_test")

    @property
    @abc.abstractmethod
    def test(self) -> np.ndarray: ...

    @abc.abstractmethod
    def get_counts(self) -> dict[str, int]: ...

    @abc.abstractmethod
    def describe_classes(self) -> str: ...

    @abc.abstractmethod
    def describe_test(self) -> str:
        """What the test figures of a user's data cover."""

    @property
    def final_train(self) -> np.ndarray:
        """The images that the final model of a user's data learns from."""
        indices = np.arange(len(self.images))
        return indices if self.user_test is None else np.setdiff1d(indices, self.user_test)

    def get_classes(self, split: np.ndarray) -> np.ndarray:
        return np.unique(self.labels[split])

    def get_groups(self) -> np.ndarray:
        return np.arange(len(self.images)) if self.groups is None else self.groups

    def compute_fingerprint(self) -> str:
        values = [getattr(self, name) for name in self.fingerprint_fields]
        return files.digest_json([np.asarray(x).tolist() for x in values if x is not None])


@dataclasses.dataclass(frozen=True)
class ZeroShotSplits(Splits):
    attributes: Float[np.ndarray, "classes attributes"]
    train: np.ndarray
    val: np.ndarray  # Its classes are unseen in the select stage, and seen in the final one.
    test_seen: np.ndarray
    test_unseen: np.ndarray
    val_seen: np.ndarray | None = None  # The user's validation images, a subset of `train`.

    fingerprint_fields = (
        *Splits.fingerprint_fields,
        *("attributes", "train", "val", "test_seen", "test_unseen", "val_seen"),
    )

    @property
    def trainval(self) -> np.ndarray:
        return np.union1d(self.train, self.val)

    @property
    def test(self) -> np.ndarray:
        return np.concatenate([self.test_seen, self.test_unseen])

    def get_counts(self) -> dict[str, int]:
        return {
            "seen_classes": len(self.get_classes(self.trainval)),
            "unseen_classes": len(self.get_classes(self.test_unseen)),
            "attributes": self.attributes.shape[1],
            "images": len(self.images),
            "train": len(self.train),
            "val": len(self.val),
            "test_seen": len(self.test_seen),
            "test_unseen": len(self.test_unseen),
        }

    def describe_classes(self) -> str:
        text = "{seen_classes} seen and {unseen_classes} unseen classes, {attributes} attributes"
        return text.format(**self.get_counts())

    def describe_test(self) -> str:
        images = "held-out images" if self.user_test is None else "your test split"
        return (
            "A separate model with {seen_classes} seen and {unseen_classes} unseen classes, "
            "on {images}:".format(**self.get_counts() | {"images": images})
        )


@dataclasses.dataclass(frozen=True)
class FewShotSplits(Splits):
    base: np.ndarray
    val: np.ndarray
    novel: np.ndarray
    # If given, there are no episodes: a head fitted to these images classifies `val` and `novel`.
    support: np.ndarray | None = None

    fingerprint_fields = (*Splits.fingerprint_fields, "base", "val", "novel", "support")

    @property
    def test(self) -> np.ndarray:
        return self.novel

    @classmethod
    def from_names(cls, names: Iterable[str]) -> Self:
        """Chen et al.'s split of "class/image" names: base, val, base, novel, in sorted order."""
        images = sorted(names)
        classes, labels = np.unique([name.split("/")[0] for name in images], return_inverse=True)
        masks = labels % 2 == 0, labels % 4 == 1, labels % 4 == 3
        return cls(images, labels, classes.tolist(), *map(np.flatnonzero, masks))

    def get_counts(self) -> dict[str, int]:
        splits = {"base": self.base, "val": self.val, "novel": self.novel}
        return (
            {f"{name}_classes": len(self.get_classes(split)) for name, split in splits.items()}
            | {"images": len(self.images)}
            | {name: len(split) for name, split in splits.items()}
        )

    def describe_classes(self) -> str:
        text = "{base_classes} base, {val_classes} validation and {novel_classes} novel classes"
        if self.support is not None:
            text = "{base_classes} classes, {base} support images and {novel} test images"
        return text.format(**self.get_counts())

    def describe_test(self) -> str:
        if self.support is not None:
            return f"A model of your training split alone, on {len(self.novel):,} test images:"
        return (
            "For comparison with benchmarks only, small episodes from "
            f"{len(self.get_classes(self.novel)):,} of the {len(self.class_names):,} classes:"
        )


def hold_out(
    split: np.ndarray, labels: np.ndarray, fraction: float, groups: np.ndarray | None = None
) -> np.ndarray:
    """A fraction of each class's images or groups, never all. It is the same for every seed."""
    rng = np.random.default_rng(0)
    order: np.ndarray = np.argsort(labels[split], kind="stable")
    held_out, by_class = [], split[order]
    for indices in np.split(by_class, np.flatnonzero(np.diff(labels[by_class])) + 1):
        # Groups are numbered by their content, so their order is random already.
        members = rng.permutation(indices) if groups is None else np.unique(groups[indices])
        held_out.append(members[: min(max(round(fraction * len(members)), 1), len(members) - 1)])
    chosen = np.concatenate(held_out)
    if groups is not None:
        is_chosen: np.ndarray = np.isin(groups[split], chosen)
        chosen = split[is_chosen]
    return np.sort(chosen)


def shuffle_classes(
    split: np.ndarray, labels: np.ndarray, min_images: int, groups: np.ndarray | None = None
) -> np.ndarray:
    """The classes with at least `min_images` images or groups, in an order that no seed changes."""
    labels = labels[select_representatives(split, groups)]
    classes, first, sizes = np.unique(labels, return_index=True, return_counts=True)
    order = slice(None) if groups is None else np.argsort(first)
    classes, sizes = classes[order], sizes[order]
    return np.random.default_rng(0).permutation(classes[sizes >= min_images])


def select_representatives(split: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """One image of each group, in the order of the groups."""
    if groups is None:
        return split
    _, first = np.unique(groups[split], return_index=True)
    return split[first]


def remove_leaks(
    train: np.ndarray, test: np.ndarray, labels: np.ndarray, groups: np.ndarray | None
) -> np.ndarray:
    """`train` without the near-duplicates of `test`, unless they are all that a class has."""
    if groups is None:
        return train
    is_leak = np.isin(groups[train], groups[test])
    train_labels: np.ndarray = labels[train]
    kept_labels: np.ndarray = train_labels[~is_leak]
    is_removed = is_leak & np.isin(train_labels, kept_labels)
    if is_removed.any():
        logger.info(
            f"{is_removed.sum():,} training image(s) are near-duplicates of your test images. The "
            "tested model does not learn from them."
        )
    if kept_count := np.sum(is_leak & ~is_removed):
        logger.warning(
            f"Warning: {kept_count:,} training image(s) are near-duplicates of your test images, "
            "and their classes have no others. The figure for your test split is too high."
        )
    return train[~is_removed]


def describe_too_few(expected: int, min_images: int, actual: int, noun: str = "classes") -> str:
    return (
        f"There is no separate test: it takes {expected} {noun} with at least {min_images} "
        f"distinct images each, and there are {actual}."
    )
