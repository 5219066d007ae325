"""scikit-learn estimators, which need no run directory."""

import abc
import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np
import sklearn.base
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d

from ieam_jax import predictor
from ieam_jax.config.few_shot_schema import FewShotConfig
from ieam_jax.config.zero_shot_schema import ZeroShotConfig
from ieam_jax.data import table_matching
from ieam_jax.data.class_names import ClassNames, read_class_names
from ieam_jax.data.estimator_inputs import read_attributes, read_samples
from ieam_jax.data.image_sources import ImageList
from ieam_jax.data.names import check_unique_names
from ieam_jax.data.thumbnails import group_images
from ieam_jax.errors import UserError
from ieam_jax.evaluation.cross_validation import CrossValidation
from ieam_jax.fewshot.classifier import ExampleClassifier
from ieam_jax.fewshot.fitting import check_support_size
from ieam_jax.fewshot.heads.base import create_head
from ieam_jax.names.fitting import LabelledImages, NameRequest, fit_names
from ieam_jax.runs.encoding import DEFAULT_CONFIG, Encoder
from ieam_jax.tasks.classifier import Assessment, Classifier
from ieam_jax.utils import files
from ieam_jax.zsl import cross_validation as zero_shot_folds
from ieam_jax.zsl.classifier import AttributeClassifier
from ieam_jax.zsl.fitting import HeadFitter, LabelledFeatures
from ieam_jax.zsl.heads import ZERO_SHOT_HEADS, FeatureHead

_LABELS = "labels.json"  # For labels that are numbers. A model's class names are text.

type _Fitted = tuple[Classifier, CrossValidation | None]
type _FitFunction = Callable[[np.ndarray, np.ndarray | None], _Fitted]  # Of features and groups.


@functools.lru_cache(2)  # `clone` makes an estimator per fold, and they share a compiled backbone.
def _open_encoder(spec: str, overrides: tuple[tuple[str, str], ...]) -> Encoder:
    return Encoder.from_spec(spec, dict(overrides))


class _Estimator(sklearn.base.TransformerMixin, sklearn.base.BaseEstimator):
    """The parameters that all estimators share.

    Args:
        backbone: a name or a path, as `model.backbone` takes. None is the config's.
        config: what `--config` takes. Its recipe must train nothing.
        overrides: values for the config's fields, such as {"model.image_size": 336}.
    """

    _default_config: ClassVar[str] = DEFAULT_CONFIG

    def __init__(
        self,
        backbone: str | None = None,
        *,
        config: str | None = None,
        overrides: Mapping[str, object] | None = None,
    ) -> None:
        self.backbone, self.config, self.overrides = backbone, config, overrides

    def _get_encoder(self) -> Encoder:
        values = {"model.backbone": self.backbone} if self.backbone else {}
        if getattr(self, "class_names", None) is not None:
            values["names.from_labels"] = "True"
        texts = {name: str(x) for name, x in {**values, **(self.overrides or {})}.items()}
        return _open_encoder(self.config or self._default_config, tuple(sorted(texts.items())))


class FeatureExtractor(_Estimator):
    """From images to a frozen backbone's features, which are cached on disk by content."""

    def fit(self, X: object = None, y: object = None) -> Self:
        self._get_encoder()
        return self

    def transform(self, X: object) -> np.ndarray:
        if not isinstance(images := read_samples(X), ImageList):
            raise UserError("X must hold images, and it is a matrix of numbers.")
        return self._get_encoder().encode(images)

    def __sklearn_is_fitted__(self) -> bool:
        return True


class _Classifier(sklearn.base.ClassifierMixin, _Estimator, abc.ABC):
    """X holds paths, PIL images or arrays, one per image. A 2-D matrix holds features.

    Args:
        class_names: also compares images with their classes' names. True takes the labels alone. A
            file, a list or a mapping to descriptions may add classes that have only a name.

    Attributes:
        classes_: the labels, sorted as the columns of `predict_proba` are.
        cross_validation_: as in results.json.
        model_: the fitted model.
    """

    _model_class: ClassVar[type[Classifier]]

    def __init__(
        self,
        backbone: str | None = None,
        *,
        class_names: ClassNames | Literal[True] | None = None,
        config: str | None = None,
        overrides: Mapping[str, object] | None = None,
    ) -> None:
        super().__init__(backbone, config=config, overrides=overrides)
        self.class_names = class_names

    def fit(self, X: object, y: Any, groups: Any = None) -> Self:
        """Images with the same value in `groups` are held out together, as near-duplicates are."""
        samples, y = read_samples(X), column_or_1d(y, warn=True)
        check_classification_targets(y)
        for name, values in ("y", y), ("groups", y if groups is None else groups):
            if len(values) != len(samples):
                raise UserError(f"X has {len(samples):,} samples, and {name} {len(values):,}.")
        classes, labels = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise UserError(f"y has only one class, {classes[0]}. Two are needed.")
        check_unique_names("y has several spellings of", map(str, classes))
        if groups is not None:
            groups = np.unique(groups, return_inverse=True)[1] * len(classes) + labels
        encoder = self._get_encoder()
        fit_model = self._prepare_fit(encoder, labels, list(map(str, classes)))
        request = self._create_name_request(encoder, samples)
        if isinstance(samples, ImageList):
            samples.check_readable()
            groups = group_images(samples, labels, groups)
            model, validation = fit_model(encoder.encode(samples), groups)
            model = model.with_backbone(encoder.backbone, encoder.variables)
            model = model.with_learned_images(map(samples.get_digest, range(len(samples))))
            if request:
                data = LabelledImages(samples, labels, groups, model.candidate_names)
                selection = data.select_examples(np.arange(len(samples)), validation)
                model, validation = fit_names(model, request, data, selection, validation)
        else:
            model, validation = fit_model(samples, groups)
        self.cross_validation_ = validation.summary if validation else None
        added = _convert_names(model.candidate_names[len(classes) :], classes.dtype)
        self._set_model(model, np.concatenate([classes, added]) if len(added) else classes)
        self._has_encoder = True
        return self

    def transform(self, X: object) -> np.ndarray:
        """The features that the head scores."""
        check_is_fitted(self)
        samples = read_samples(X)
        if not isinstance(samples, ImageList):
            if (width := self.model_.output_width) not in (None, samples.shape[1]):
                raise UserError(f"X has {samples.shape[1]} features, and the model takes {width}.")
            return samples
        if self._has_encoder and self.model_.variables:
            features = self._get_encoder().encode(samples)
            return self.model_.complete_outputs(features, samples, np.arange(len(samples)))
        return self._predictor.compute_outputs(samples.items)

    def predict(self, X: object, *, adapt: bool = False) -> np.ndarray:
        """With `adapt`, the classes adapt to these images, so each result depends on the others."""
        outputs = self.transform(X)
        return self._labels[self._predictor.classify_outputs(outputs, adapt=adapt)[0]]

    def predict_proba(self, X: object, *, adapt: bool = False) -> np.ndarray:
        chunks = self._assess_with_calibration(X, adapt)
        probabilities = np.vstack([np.asarray(x.probabilities, float) for x in chunks])
        return probabilities[:, np.argsort(self._labels)] / probabilities.sum(axis=1, keepdims=True)

    def predict_unknown(self, X: object) -> np.ndarray:
        """Whether each image seems to be of none of the classes."""
        chunks = self._assess_with_calibration(X, adapt=False)
        return np.concatenate([np.asarray(x.is_unknown) for x in chunks])

    def save(self, directory: str | Path) -> None:
        """Writes a model directory, which `load` and every command's `--workdir` take."""
        check_is_fitted(self)
        self._predictor.save(directory)
        if self._labels.dtype.kind in "biuf":
            files.write_json(Path(directory).expanduser() / _LABELS, self._labels.tolist())

    @classmethod
    def load(cls, directory: str | Path) -> Self:
        """From a saved model or a finished run. It has the default parameters for a new `fit`."""
        model, estimator = predictor.load(directory).classifier, cls()
        if not isinstance(model.base, cls._model_class):
            raise UserError(f"{directory} holds a model of the other task than {cls.__name__}.")
        path = Path(directory).expanduser() / _LABELS
        estimator._set_model(
            model, np.array(files.read_json(path) if path.exists() else model.candidate_names)
        )
        estimator._has_encoder = False
        return estimator

    def __getstate__(self) -> dict[str, Any]:
        """Compiled functions cannot be copied to another process."""
        return {name: x for name, x in super().__getstate__().items() if name != "_predictor"}

    @abc.abstractmethod
    def _prepare_fit(self, encoder: Encoder, labels: np.ndarray, names: list[str]) -> _FitFunction:
        """Refuses what it can without the features. The model's classes start with `names`."""

    def _create_name_request(self, encoder: Encoder, samples: object) -> NameRequest | None:
        if not (request := NameRequest.from_config(encoder.config)):
            return None
        if not isinstance(samples, ImageList):
            raise UserError("Names are compared with images, and X is a matrix of numbers.")
        if self.class_names is None or self.class_names is True:
            return request
        return NameRequest(read_class_names(self.class_names, min_count=1), request.settings)

    @functools.cached_property
    def _predictor(self) -> predictor.Predictor:
        return predictor.Predictor(self.model_)

    def _set_model(self, model: Classifier, labels: np.ndarray) -> None:
        self.model_, self._labels, self.classes_ = model, labels, np.sort(labels)
        self.__dict__.pop("_predictor", None)

    def _assess_with_calibration(self, X: object, adapt: bool) -> Iterator[Assessment]:
        outputs = self.transform(X)
        if not self.model_.calibration:
            raise UserError(f"This model has no calibration. {predictor.UNCALIBRATED_ADVICE}")
        return self._predictor.assess_outputs(outputs, adapt=adapt)


class FewShotClassifier(_Classifier):
    """Learns classes from a few examples each, as `--config custom_fewshot` does."""

    _model_class = ExampleClassifier

    def _prepare_fit(self, encoder: Encoder, labels: np.ndarray, names: list[str]) -> _FitFunction:
        if not isinstance(encoder.config, FewShotConfig):
            raise UserError(f"FewShotClassifier needs a few-shot config, unlike {self.config}.")
        head = create_head(encoder.config.head, encoder.untrained_backbone)
        check_support_size(head, labels)
        return lambda features, groups: ExampleClassifier.fit(
            encoder.untrained_backbone, head, features, labels, names, groups
        )


class ZeroShotClassifier(_Classifier):
    """Also recognizes the classes that have attributes and no images, as `--config custom` does.

    Args:
        attributes: an attribute table's path, a data frame with a row per class, or a mapping from
            each class to its values.
    """

    _default_config, _model_class = "custom", AttributeClassifier

    def __init__(
        self,
        attributes: object = None,
        backbone: str | None = None,
        *,
        class_names: ClassNames | Literal[True] | None = None,
        config: str | None = None,
        overrides: Mapping[str, object] | None = None,
    ) -> None:
        super().__init__(backbone, class_names=class_names, config=config, overrides=overrides)
        self.attributes = attributes

    def _prepare_fit(self, encoder: Encoder, labels: np.ndarray, names: list[str]) -> _FitFunction:
        config = encoder.config
        if not isinstance(config, ZeroShotConfig):
            raise UserError(f"ZeroShotClassifier needs a zero-shot config, unlike {self.config}.")
        head_class = ZERO_SHOT_HEADS.get(config.head.kind)
        assert issubclass(head_class, FeatureHead)  # The config trains nothing.
        table = read_attributes(self.attributes, names)
        rows = table_matching.match_rows(names, table)
        unseen = np.arange(len(names), len(rows))
        names = names + [table.class_names[row] for row in rows[len(names) :]]

        def fit_model(features: np.ndarray, groups: np.ndarray | None) -> _Fitted:
            data = LabelledFeatures(features, labels, table.values[rows], names, groups)
            fitter = HeadFitter.from_config(config, head_class)
            fitter, validation = zero_shot_folds.cross_validate(fitter, data)
            classes, gamma = fitter.fit(data, unseen)
            arguments = classes, names, table.attribute_names, gamma
            calibration = fitter.calibrate(data, validation)
            return AttributeClassifier(
                encoder.untrained_backbone, {}, *arguments, stored_calibration=calibration
            ), validation

        return fit_model


def _convert_names(names: list[str], dtype: np.dtype) -> np.ndarray:
    """The unseen classes' labels, which are numbers if the others are."""
    try:
        return np.array(names).astype(dtype if dtype.kind in "iuf" else str)
    except ValueError:
        raise UserError("y has numbers, so the attributes' classes must be numbers too.") from None
