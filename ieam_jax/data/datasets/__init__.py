"""Data sets by `data.name`, one module each. A data set is prepared when it is first opened."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path

from ieam_jax.data.dataset import Dataset
from ieam_jax.data.splits import FewShotSplits, Splits, ZeroShotSplits
from ieam_jax.registry import Registry


@dataclasses.dataclass(frozen=True)
class EpisodeRequirements:
    """What an episode takes, and whether classes are needed for training and validation too."""

    ways: int = 5
    images_per_class: int = 10
    is_training: bool = False


@dataclasses.dataclass(frozen=True)
class DatasetRequest:
    """A config's `data` section. The paths exist, and None downloads that part of a benchmark.

    Attributes:
        source_name: `data.source` for a data set that takes a name there, and not a path.
        class_depth: how many directory levels form a class name, if the user gave it.
        reader_version: the version of the rules for listing files. Stored runs keep theirs.
        split_version: the same for splitting a user's data.
    """

    source: Path | None = None
    splits: Path | None = None
    attributes: Path | None = None
    options: Mapping[str, object] = dataclasses.field(default_factory=dict)
    episodes: EpisodeRequirements = dataclasses.field(default_factory=EpisodeRequirements)
    class_depth: int | None = None
    reader_version: int = 2
    split_version: int = 2
    source_name: str = ""


type DatasetBuilder[S: Splits] = Callable[[DatasetRequest], Dataset[S]]

ZERO_SHOT_DATASETS = Registry[DatasetBuilder[ZeroShotSplits]]("zero-shot data set", __name__)
FEW_SHOT_DATASETS = Registry[DatasetBuilder[FewShotSplits]]("few-shot data set", __name__)
