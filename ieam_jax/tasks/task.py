"""What the runner needs from a task."""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ieam_jax.config.requirements import Requirement
from ieam_jax.config.schema import Config
from ieam_jax.config.validation import is_source_name
from ieam_jax.data import sources
from ieam_jax.data.dataset import Dataset
from ieam_jax.data.datasets import DatasetRequest
from ieam_jax.data.splits import Splits
from ieam_jax.evaluation.cross_validation import CrossValidation
from ieam_jax.registry import Registry
from ieam_jax.storage.layout import RunLayout
from ieam_jax.tasks.classifier import Classifier
from ieam_jax.weights.backbone import Backbone
from ieam_jax.weights.initial import InitialWeights

Results = dict[str, object]  # Entries of results.json.


@dataclasses.dataclass(frozen=True)
class FinalModel[M: Classifier]:
    """`cross_validation` is numbered as the data set is. `results` replace those of `fit`.

    Attributes:
        train: the images from which it knows its classes.
    """

    classifier: M
    train: np.ndarray
    cross_validation: CrossValidation | None = None
    results: Results = dataclasses.field(default_factory=dict)


class Experiment[M: Classifier](abc.ABC):
    """One run's work. The runner calls `plan`, `fit`, `finalize` and `test` in that order."""

    @property
    @abc.abstractmethod
    def fingerprints(self) -> dict[str, str]:
        """Digests of all data that it reads, by the config field that locates it."""

    @property
    @abc.abstractmethod
    def tested_train(self) -> np.ndarray | None:
        """The images from which `fit`'s model knows its classes. None if episodes test it."""

    def plan(self, layout: RunLayout) -> None:  # noqa: B027
        """Checks the run's length against its checkpoints, before anything is written."""

    @abc.abstractmethod
    def fit(self, layout: RunLayout) -> tuple[M, Results]:
        """Trains or resumes, without the test images. Also returns choices and measurements."""

    @abc.abstractmethod
    def test(self, classifier: Classifier, layout: RunLayout) -> Mapping[str, object]:
        """The classifier's `base` is from `fit`."""

    def score_user_test(self, classifier: Classifier) -> Results:
        """For a user's test split, if `test` cannot run."""
        return {}

    @abc.abstractmethod
    def finalize(self, tested: M, layout: RunLayout) -> FinalModel[M]:
        """Calibrates the model. For a user's own data, it first learns from all of their images."""


class Task[C: Config, S: Splits, M: Classifier](abc.ABC):
    """A kind of learning problem, bound to a config."""

    def __init__(self, config: C) -> None:
        self.config = config

    @abc.abstractmethod
    def list_traits(self) -> list[Requirement]:
        """The traits that decide which config fields have an effect."""

    @abc.abstractmethod
    def check(self, backbone: Backbone) -> None:
        """Refuses what can be refused without the data."""

    @abc.abstractmethod
    def open_dataset(self) -> Dataset[S]: ...

    def create_request(self, source_field: str = "data.source", **fields: Any) -> DatasetRequest:
        """The config's `data` section, with the task's own `fields`."""
        data, values = self.config.data, self.config.flatten()
        source, is_name = values[source_field], is_source_name(source_field, values)
        return DatasetRequest(
            None if is_name else sources.get_local_path(source, source_field),
            source_name=source if is_name else "",
            options=data.options,
            class_depth=data.class_depth,
            reader_version=data.reader_version,
            split_version=data.split_version,
            **fields,
        )

    @abc.abstractmethod
    def create_experiment(self, dataset: Dataset[S], weights: InitialWeights) -> Experiment[M]: ...

    @abc.abstractmethod
    def evaluate(self, classifier: Classifier, open_dataset: Callable[[], Dataset[S]]) -> Results:
        """Tests a finished model again. `open_dataset` refuses splits other than the run's."""


TASKS = Registry[type[Task]]("task", "ieam_jax.zsl.task", "ieam_jax.fewshot.task")


def create_task(config: Config) -> Task:
    return TASKS.get(config.task)(config)
