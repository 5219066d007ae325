"""Training on one few-shot data set, and testing on another."""

from collections.abc import Sequence

import numpy as np

from ieam_jax.data.dataset import Dataset
from ieam_jax.data.splits import FewShotSplits
from ieam_jax.errors import UserError, format_truncated_list

_Part = tuple[Dataset[FewShotSplits], np.ndarray]


class _JoinedRecords:
    """Some images of several data sets, with each name under its data set's."""

    def __init__(self, parts: Sequence[_Part]) -> None:
        self._members = [(data, index) for data, indices in parts for index in indices.tolist()]
        self.digests = {
            f"{data.name}/{data.splits.images[index]}": data.get_digest(index)
            for data, index in self._members
        }

    def get_indices(self, names: Sequence[str]) -> np.ndarray:
        return np.arange(len(self._members))

    def __getitem__(self, index: int) -> bytes:
        dataset, member = self._members[index]
        return dataset.read_image(member)


def join_datasets(
    train: Dataset[FewShotSplits], test: Dataset[FewShotSplits]
) -> Dataset[FewShotSplits]:
    """`train`'s base and validation classes, and `test`'s novel ones."""
    if train.is_user_data or test.is_user_data or train.name == test.name:
        raise UserError(
            "data.name and data.test_name must be two different benchmarks. To test on your own "
            "images, use predict --support or evaluate --images."
        )
    known, novel = np.concatenate([train.splits.base, train.splits.val]), test.splits.novel
    records = _JoinedRecords([(train, known), (test, novel)])
    learned = set(map(train.get_digest, known.tolist()))
    if shared := [test.splits.images[x] for x in novel.tolist() if test.get_digest(x) in learned]:
        raise UserError(
            f"{train.name} would train or validate on test images of {test.name}: "
            f"{format_truncated_list(shared, 3)}."
        )
    offset = len(train.splits.class_names)
    labels = np.concatenate([train.splits.labels[known], offset + test.splits.labels[novel]])
    indices = np.split(np.arange(len(labels)), [len(train.splits.base), len(known)])
    names = train.splits.class_names + test.splits.class_names
    splits = FewShotSplits(list(records.digests), labels, names, *indices)
    name, official = f"{train.name} to {test.name}", train.official and test.official
    return Dataset(name, records, splits, official=official)
