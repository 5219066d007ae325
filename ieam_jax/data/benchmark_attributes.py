"""A benchmark with other class embeddings than its own."""

import copy
import dataclasses
from pathlib import Path

from ieam_jax.data import attributes
from ieam_jax.data.dataset import Dataset
from ieam_jax.data.splits import ZeroShotSplits


def replace_attributes(
    dataset: Dataset[ZeroShotSplits], path: Path | None
) -> Dataset[ZeroShotSplits]:
    """Takes the attributes from the table at `path`, if there is one."""
    if path is None:
        return dataset
    class_names = dataset.splits.class_names
    table = attributes.read_table(path, known_classes=class_names, in_label_order=True)
    replaced = copy.copy(dataset)
    replaced.splits = dataclasses.replace(dataset.splits, attributes=table.get_rows(class_names))
    replaced.attribute_names, replaced.official = table.attribute_names, False
    return replaced
