"""Runs that train nothing: a head is fitted to a frozen backbone's cached features."""

import dataclasses
import functools

import numpy as np

from ieam_jax.config.zero_shot_schema import ZeroShotConfig
from ieam_jax.data.dataset import Dataset
from ieam_jax.data.feature_dataset import FeatureDataset
from ieam_jax.data.splits import ZeroShotSplits
from ieam_jax.inference.feature_cache import FeatureCache
from ieam_jax.storage.layout import RunLayout
from ieam_jax.tasks.task import FinalModel, Results
from ieam_jax.training import loop
from ieam_jax.utils.console import logger
from ieam_jax.weights.backbone import Variables
from ieam_jax.weights.initial import InitialWeights
from ieam_jax.zsl.classifier import AttributeClassifier
from ieam_jax.zsl.cross_validation import cross_validate
from ieam_jax.zsl.experiment import ZeroShotExperiment
from ieam_jax.zsl.fitting import HeadFitter, LabelledFeatures
from ieam_jax.zsl.heads import FeatureHead
from ieam_jax.zsl.settings import search_settings
from ieam_jax.zsl.stages import StageSplit

_CALIBRATION_FOLD_COUNT = 3


class FrozenExperiment(ZeroShotExperiment):
    """A benchmark chooses on its validation classes, and a user's data by cross-validation."""

    def __init__(
        self,
        config: ZeroShotConfig,
        dataset: Dataset[ZeroShotSplits],
        weights: InitialWeights,
        head_class: type[FeatureHead],
        *,
        selects: bool,
    ) -> None:
        self._uses_folds = dataset.splits.groups is not None
        super().__init__(config, dataset, weights, selects=selects and not self._uses_folds)
        self._fitter = HeadFitter.from_config(config, head_class)

    def fit(self, layout: RunLayout) -> tuple[AttributeClassifier, Results]:
        fitter, data, validation = self._fitter, self._select_data(self.final_split), None
        if self.select_split:
            fitter, validation = self._search_on_split(self.select_split)
        elif self._uses_folds:
            fitter, self._folds_result = cross_validate(fitter, data)
        classifier = self._fit_classifier(fitter, data, self.final_split)
        return classifier, {
            "chosen": _describe_choices(classifier),
            "validation": validation,
            "throughput": loop.summarize_throughput(),
            "attribute_scaling": classifier.classes.head.attribute_scaling,
        }

    def finalize(
        self, tested: AttributeClassifier, layout: RunLayout
    ) -> FinalModel[AttributeClassifier]:
        dataset, final, fitter = self.dataset, tested, self._fitter
        split = self.refit_split if dataset.is_user_data else self.final_split
        data = self._select_data(split)
        if not self._uses_folds:
            fitter = fitter.with_choices(tested.classes.head.settings, tested.gamma)
        if self._uses_folds and not dataset.is_refitted:
            validation = self._folds_result
        else:
            fold_count = None if dataset.is_user_data else _CALIBRATION_FOLD_COUNT
            fitter, validation = cross_validate(fitter, data, fold_count)
        if dataset.is_refitted:
            final = self._fit_classifier(fitter, data, split)
        labels = np.arange(len(data.attributes))
        return FinalModel(
            dataclasses.replace(final, stored_calibration=fitter.calibrate(data, validation)),
            split.train,
            validation and validation.with_numbering(split.train, labels),
            {"chosen": _describe_choices(final)},
        )

    def _search_on_split(self, split: StageSplit) -> tuple[HeadFitter, dict[str, float]]:
        fitter, fit = self._fitter, self._fitter.bind_data(self._select_data(split), split.unseen)
        features = self._features[split.validation]
        labels = self.dataset.splits.labels[split.validation]
        settings, validation = search_settings(
            lambda settings: fit(settings).validate(features, labels, fitter.gamma),
            fitter.settings,
            fitter.search_space,
        )
        gamma = validation.pop("gamma")
        logger.info(f"Validation: H {validation['harmonic']:.1f} at γ {gamma:.3g}.")
        return fitter.with_choices(settings, gamma), validation

    def _fit_classifier(
        self, fitter: HeadFitter, data: LabelledFeatures, split: StageSplit
    ) -> AttributeClassifier:
        classifier = self._create_classifier({}, *fitter.fit(data, split.unseen))
        return classifier.with_backbone(self.weights.backbone, self._variables)

    def _select_data(self, split: StageSplit) -> LabelledFeatures:
        splits, rows = self.dataset.splits, split.train
        return LabelledFeatures(
            self._features[rows],
            splits.labels[rows],
            splits.attributes,
            splits.class_names,
            splits.get_groups()[rows],
        )

    def _compute_test_outputs(self, classifier: AttributeClassifier) -> np.ndarray:
        return self._features[self.dataset.splits.test]

    @functools.cached_property
    def _variables(self) -> Variables:
        if not self.config.uses_images:
            return {}
        return self.weights.load_or_initialize(self.config.seed)

    @functools.cached_property
    def _features(self) -> np.ndarray:
        """Of every image, by index."""
        if isinstance(self.dataset, FeatureDataset):
            return self.dataset.features
        backbone, strategy = self.weights.backbone, self.config.train.strategy
        preprocessor = AttributeClassifier.get_preprocessor(backbone)
        cache = FeatureCache(
            backbone, self._variables, preprocessor, strategy, self._fitter.readout
        )
        return cache(self.dataset, np.arange(len(self.dataset.splits.images)))


def _describe_choices(classifier: AttributeClassifier) -> dict[str, object]:
    head = classifier.classes.head
    chosen = {"score": head.score_kind, "gamma": classifier.gamma, "epochs": 0, "steps": 0}
    return chosen | dataclasses.asdict(head.settings)
