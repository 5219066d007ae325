"""Fitting a feature head to all labelled features."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Self

import numpy as np
import scipy.ndimage

from ieam_jax.config.zero_shot_schema import ZeroShotConfig
from ieam_jax.evaluation.calibration import Calibration, create_calibration
from ieam_jax.evaluation.cross_validation import CrossValidation
from ieam_jax.evaluation.unknown import compute_references
from ieam_jax.weights.backbone import Readout
from ieam_jax.zsl.classes import Classes
from ieam_jax.zsl.heads import FeatureHead
from ieam_jax.zsl.settings import get_initial_settings

_MAX_MARGIN_FRACTION = 0.95


@dataclasses.dataclass(frozen=True)
class LabelledFeatures:
    """Labels index `attributes` and `class_names`. `groups` are known near-duplicates."""

    features: np.ndarray
    labels: np.ndarray
    attributes: np.ndarray
    class_names: Sequence[str]
    groups: np.ndarray | None = None


@dataclasses.dataclass(frozen=True)
class HeadFitter:
    """A head's kind and settings. Cross-validation chooses those that are left open."""

    head_class: type[FeatureHead]
    readout: Readout
    settings: object
    search_space: Mapping[str, Sequence[object]]
    gamma: float | None
    is_gamma_from_folds: bool = False

    @classmethod
    def from_config(cls, config: ZeroShotConfig, head_class: type[FeatureHead]) -> Self:
        readout = Readout.from_config(config.features)
        return cls(
            head_class, readout, *get_initial_settings(head_class, config.head), config.score.gamma
        )

    def with_choices(self, settings: object, gamma: float | None) -> Self:
        return dataclasses.replace(self, settings=settings, search_space={}, gamma=gamma)

    def bind_data(self, data: LabelledFeatures, unseen: np.ndarray) -> Callable[[object], Classes]:
        """A function from settings to fitted classes, whose calls share the head's summary."""
        seen, labels = np.unique(data.labels, return_inverse=True)
        summary = self.head_class.summarize(data.features, labels, self.readout)

        def fit(settings: object) -> Classes:
            head = self.head_class.fit(summary, data.attributes[seen], settings, self.readout)
            return Classes(data.attributes, seen, unseen, head)

        return fit

    def fit(self, data: LabelledFeatures, unseen: np.ndarray) -> tuple[Classes, float]:
        """With the settings as they are. Also returns γ."""
        classes = self.bind_data(data, unseen)(self.settings)
        if self.gamma is None:
            return classes, min(self.head_class.default_gamma, self._bound_gamma(classes, data) / 2)
        if self.is_gamma_from_folds:  # They could not try the real unseen classes' images.
            return classes, min(self.gamma, _MAX_MARGIN_FRACTION * self._bound_gamma(classes, data))
        return classes, self.gamma

    def _bound_gamma(self, classes: Classes, data: LabelledFeatures) -> float:
        """The γ at which unseen classes would take half of some seen class's training images."""
        if not len(classes.unseen):
            return np.inf
        columns = np.searchsorted(classes.candidates, data.labels)
        is_unseen, margins, start = np.isin(classes.candidates, classes.unseen), [], 0
        for scores in classes.score_in_blocks(data.features):
            own_scores = scores[np.arange(len(scores)), columns[start : start + len(scores)]]
            margins.append(own_scores - scores[:, is_unseen].max(axis=1))
            start += len(scores)
        medians = scipy.ndimage.median(np.concatenate(margins), data.labels, classes.seen)
        return max(float(np.min(medians)), 0)

    def calibrate(
        self, data: LabelledFeatures, validation: CrossValidation | None
    ) -> Calibration | None:
        labels = np.unique(data.labels, return_inverse=True)[1]
        references = compute_references(data.features, labels)
        parameters = validation.parameters if validation else None
        return create_calibration(references, parameters, self.head_class.default_scale)
