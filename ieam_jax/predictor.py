"""Labelling images with a run's model. It needs no data, network or checkpoint."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ieam_jax.data import images, inputs, listing
from ieam_jax.data.class_names import ClassNames, read_class_names
from ieam_jax.data.image_sources import ImageList
from ieam_jax.data.names import check_unique_names, match_names, normalize_name
from ieam_jax.errors import UserError, get_first_line
from ieam_jax.inference.batched import Inference, check_finite, pad_batch, put_replicated, run_ahead
from ieam_jax.names.classifier import NameClassifier, TextSettings
from ieam_jax.names.fitting import NameRequest
from ieam_jax.names.joint import JointClassifier, merge_descriptions
from ieam_jax.names.prompts import check_distinct
from ieam_jax.runs.directory import RunDirectory
from ieam_jax.runtime.compilation_cache import enable_compilation_cache
from ieam_jax.tasks.classifier import Assessment, Classifier, HeadState, load_classifier
from ieam_jax.utils import console, threads
from ieam_jax.weights.backbone import Variables

# Receives an unreadable file and the reason. Unless it raises an error, the file is skipped.
OnUnreadable = Callable[[Path, str], None]

UNCALIBRATED_ADVICE = (
    "It is from an earlier release, or had no held-out images. Train it in a new --workdir, with "
    "two images of some classes."
)


@dataclasses.dataclass(frozen=True)
class Prediction:
    """An image's best classes.

    Attributes:
        path: None unless the image came from a file.
        top: (class, score) pairs, best first. Scores rank classes, and are not probabilities.
        attributes: for zero-shot, those that most support the best class.
        probability: that the best class is right, if the image is of any of the model's classes.
        is_unknown: whether it seems to be of none. Both are None if the model has no calibration.
        is_rejected: whether `label` is empty for that reason.
    """

    path: str | None
    top: list[tuple[str, float]]
    attributes: list[str]
    probability: float | None = None
    is_unknown: bool | None = None
    is_rejected: bool = False

    @property
    def label(self) -> str:
        return "" if self.is_rejected else self.top[0][0]

    @property
    def score(self) -> float:
        return self.top[0][1]


def load(workdir: str | Path) -> "Predictor":
    """The predictor of a finished run, from its directory or from a copy of its model/."""
    enable_compilation_cache()
    directory = RunDirectory(workdir)
    return Predictor(load_classifier(directory.find_final_model()), directory=directory)


def from_class_names(
    class_names: ClassNames, model: str | None = None, prompts: Sequence[str] | None = None
) -> "Predictor":
    """A predictor that needs no training data.

    Args:
        class_names: a file, a list of names, or a mapping from names to descriptions.
        model: a CLIP or SigLIP model's Hub name or directory.
        prompts: texts with {} for the class, whose embeddings are averaged.
    """
    enable_compilation_cache()
    return _create_names_predictor(
        read_class_names(class_names), TextSettings().override(model, prompts)
    )


def _create_names_predictor(descriptions: Mapping[str, str], settings: TextSettings) -> "Predictor":
    classifier = NameClassifier.create(descriptions, settings)
    check_distinct(classifier.targets, classifier.candidate_names, settings.model)
    return Predictor(classifier)


def check_new_directory(path: Path) -> None:
    if path.is_file() or (path.exists() and any(path.iterdir())):
        raise UserError(f"{path} exists. Give a new or empty directory for the model.")


def _raise_unreadable(path: Path, reason: str) -> None:
    raise UserError(f"{path} is not a readable image: {reason}")


class Predictor:
    """Images are a file, a directory, a PIL image or an array, or any iterable of those."""

    def __init__(
        self,
        classifier: Classifier,
        only: Sequence[str] | None = None,
        inference: Inference | None = None,
        directory: RunDirectory | None = None,
    ) -> None:
        self._directory = directory
        self.classifier, self._names = classifier, classifier.candidate_names
        self._inference = inference or Inference(
            classifier.compute_outputs, classifier.backbone, classifier.preprocessor
        )
        allowed = set(map(normalize_name, only or self._names))
        self.columns = np.flatnonzero([normalize_name(name) in allowed for name in self._names])
        self._rank = jax.jit(self._rank_classes, static_argnames="top_k")

    @property
    def class_names(self) -> list[str]:
        return [self._names[column] for column in self.columns]

    def predict(
        self, images: object, top_k: int = 5, *, adapt: bool = False, reject_unknown: bool = False
    ) -> list[Prediction]:
        """With `adapt`, the classes adapt to these images, so each result depends on the others."""
        return list(self.stream(images, top_k, adapt=adapt, reject_unknown=reject_unknown))

    __call__ = predict

    def stream(
        self,
        images: object,
        top_k: int = 5,
        on_unreadable: OnUnreadable = _raise_unreadable,
        *,
        adapt: bool = False,
        reject_unknown: bool = False,
    ) -> Iterator[Prediction]:
        """Like `predict`, in bounded memory."""
        if top_k < 1:
            raise UserError(f"The number of top classes must be at least 1, not {top_k}.")
        if reject_unknown and not self.classifier.detects_unknown:
            advice = "Name more classes." if self.classifier.calibration else UNCALIBRATED_ADVICE
            raise UserError(f"This model cannot tell unknown images. {advice}")
        if adapt:
            self.classifier.check_adaptable()
        rank = functools.partial(self._rank, self._state, top_k=min(top_k, len(self.columns)))
        map_batches = self._map_adapted_batches if adapt else self._map_batches
        evidence_names = self.classifier.evidence_names
        for paths, (is_finite, *results) in map_batches(rank, images, on_unreadable):
            check_finite(is_finite[: len(paths)].all())
            lists = (itertools.repeat(None) if x is None else x.tolist() for x in results)
            for path, columns, scores, evidence, *assessed in zip(paths, *lists, strict=False):
                top = [(self._names[x], score) for x, score in zip(columns, scores, strict=True)]
                attributes = [evidence_names[x] for x in evidence if x >= 0]
                probability, is_unknown = assessed
                is_rejected = reject_unknown and is_unknown
                yield Prediction(path, top, attributes, probability, is_unknown, is_rejected)

    def compute_outputs(self, images: object, description: str = "features") -> np.ndarray:
        """What the head scores: a row of features, or of predicted attributes, for each image."""
        batches = self._map_batches(lambda x: x, images, _raise_unreadable)
        rows = (outputs[: len(paths)] for paths, outputs in batches)
        total = len(images) if isinstance(images, list) else None
        outputs = np.concatenate(list(console.track_batches(description, rows, total)))
        check_finite(np.isfinite(outputs).all())
        return outputs

    def assess_outputs(self, outputs: np.ndarray, *, adapt: bool = False) -> Iterator[Assessment]:
        """On the host, for some rows at a time. Those adapt together."""
        model, columns = self.classifier, self.columns
        for rows in model.split_into_chunks(outputs):
            scores = self._adapt(rows) if adapt else model.score_on_host(rows)[:, columns]
            yield model.assess(model.state, rows, columns, scores)

    def classify_outputs(
        self, outputs: np.ndarray, *, adapt: bool = False
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Indices into `class_names`, and which rows are unknown, if the model can tell."""
        chunks = self.assess_outputs(outputs, adapt=adapt)
        indices, flags = zip(
            *((x.scores.argmax(axis=1), x.is_unknown) for x in chunks), strict=True
        )
        return np.concatenate(indices), None if flags[0] is None else np.concatenate(flags)

    def save(self, directory: str | Path) -> None:
        """Writes the model, with its added classes, into a new or empty directory."""
        path = Path(directory).expanduser()
        check_new_directory(path)
        if len(self.columns) < len(self._names):
            raise UserError("A model is saved with all of its classes, so leave out `only`.")
        path.mkdir(parents=True, exist_ok=True)
        calibration = self.classifier.calibration
        dataclasses.replace(self.classifier, stored_calibration=calibration).save(path)

    def with_classes(self, table: str | Path, *, only: bool = False) -> "Predictor":
        """Adds classes by their attributes. With `only`, the table's are the only candidates."""
        return self._extend(*self.classifier.with_table(Path(table).expanduser()), only)

    def with_support(
        self, support: str | Path | Mapping[str, object], *, only: bool = False
    ) -> "Predictor":
        """Adds classes by examples: a directory with one per class, or images by class name."""
        if not isinstance(support, Mapping):
            support = listing.list_files_by_class(Path(support).expanduser(), "--support")
        check_unique_names("The support has more than one entry for", support)
        members = {name: list(self._iterate_images(x)) for name, x in support.items()}
        if not (members and all(members.values())):
            raise UserError("The support needs at least one class, and an image of each class.")
        if isinstance(self.classifier, NameClassifier):
            from ieam_jax.runs.names import fit_support  # It imports the training engine.

            request = NameRequest(self.classifier.descriptions, self.classifier.settings)
            return self._extend(fit_support(request, members), list(members), only)
        images = ImageList([image for group in members.values() for image in group])
        outputs = self.compute_outputs(images.items, "support")
        ends = np.cumsum([len(x) for x in members.values()])
        examples = dict(zip(members, np.split(outputs, ends[:-1]), strict=True))
        classifier = self.classifier.with_learned_images(map(images.get_digest, range(ends[-1])))
        return self._extend(classifier.with_examples(examples, only=only), list(members), only)

    def with_class_names(
        self,
        class_names: ClassNames,
        model: str | None = None,
        prompts: Sequence[str] | None = None,
        *,
        only: bool = False,
    ) -> "Predictor":
        """Adds classes in words, and describes known ones. See `from_class_names`."""
        from ieam_jax.runs.names import add_names_to_model

        current, descriptions = self.classifier, read_class_names(class_names, min_count=1)
        names = current.names if isinstance(current, JointClassifier) else current
        if not isinstance(names, NameClassifier):
            request = NameRequest(descriptions, TextSettings().override(model, prompts))
            extended: Classifier = add_names_to_model(current, request, self._directory)
        elif names.settings.override(model, prompts) != names.settings:
            raise UserError(f"This model has names already, and keeps its {names.settings}.")
        else:
            merged = merge_descriptions(names.descriptions, descriptions)
            extended = (
                current.rejoin(current.base, current.examples, merged)
                if isinstance(current, JointClassifier)
                else _create_names_predictor(merged, names.settings).classifier
            )
        return self._extend(extended, list(descriptions), only)

    def _extend(self, classifier: Classifier, added: list[str], only: bool) -> "Predictor":
        if only and len(added) < 2:
            raise UserError(f"{added[0]} would be the only candidate. Add at least two classes.")
        names = classifier.candidate_names
        matches = match_names(added, names), match_names([] if only else self.class_names, names)
        kept = [names[index] for group in matches for indices in group for index in indices]
        inference = self._inference if type(classifier) is type(self.classifier) else None
        return Predictor(classifier, kept, inference, self._directory)

    def _adapt(self, outputs: np.ndarray) -> np.ndarray:
        return self.classifier.adapt(outputs, self.columns, self.classifier.find_known(outputs))

    @functools.cached_property
    def _variables(self) -> Variables:
        if not self.classifier.variables:
            raise UserError("This model was fitted to features, so it takes no images.")
        return self._inference.put_on_devices(self.classifier.variables)

    @functools.cached_property
    def _state(self) -> HeadState:
        return put_replicated(self.classifier.state)

    def _rank_classes(
        self, state: HeadState, outputs: Array, scores: Array | None = None, *, top_k: int
    ) -> tuple[Array | None, ...]:
        """For each image: whether its outputs are finite, and then a `Prediction`'s contents."""
        with jax.default_matmul_precision("highest"):
            assessment = self.classifier.assess(state, outputs, self.columns, scores)
            best_scores, indices = lax.top_k(assessment.scores, top_k)
            columns = jnp.asarray(self.columns)[indices]
            evidence = self.classifier.find_evidence(state["head"], outputs, columns[:, 0])
        _, probabilities, is_unknown = assessment
        probability = None if probabilities is None else probabilities.max(axis=1)
        is_finite = jnp.isfinite(outputs).all(axis=1)
        return is_finite, columns, best_scores, evidence, probability, is_unknown

    def _map_adapted_batches(
        self, function: Callable[..., object], source: object, on_unreadable: OnUnreadable
    ) -> Iterator[tuple[list[str | None], Any]]:
        """Like `_map_batches`, for larger batches whose adapted scores `function` also gets."""
        batches = self._map_batches(lambda x: x, source, on_unreadable)
        rows = (row for paths, outputs in batches for row in zip(paths, outputs, strict=False))
        for chunk in itertools.batched(rows, self.classifier.max_chunk_size):
            outputs = np.stack([output for _, output in chunk])
            check_finite(np.isfinite(outputs).all())
            scores = self._adapt(outputs)
            yield [path for path, _ in chunk], jax.device_get(function(outputs, scores))

    def _map_batches(
        self, function: Callable[[Array], object], source: object, on_unreadable: OnUnreadable
    ) -> Iterator[tuple[list[str | None], Any]]:
        """Each batch's paths, and `function` of its padded outputs, which stay on the devices."""
        inference = self._inference

        def decode_all() -> Iterator[tuple[str | None, np.ndarray]]:
            for image, result in threads.ordered_map(self._decode, self._iterate_images(source)):
                if not isinstance(result, str):
                    yield str(image) if isinstance(image, Path) else None, result
                elif isinstance(image, Path):
                    on_unreadable(image, result)

        def dispatch_all() -> Iterator[tuple[list[str | None], object]]:
            decoded = decode_all()
            # The first images show whether the job is smaller than the largest batch.
            first = list(itertools.islice(decoded, inference.max_batch_size))
            size = inference.choose_batch_size(len(first))
            for batch in itertools.batched(itertools.chain(first, decoded), size):
                _, pixels = pad_batch(np.stack([pixels for _, pixels in batch]), size)
                yield (
                    [path for path, _ in batch],
                    function(inference.apply(self._variables, pixels)),
                )

        return ((paths, jax.device_get(result)) for paths, result in run_ahead(dispatch_all()))

    def _iterate_images(self, source: object) -> Iterator[inputs.ImageInput]:
        return inputs.iterate_images(source, self.classifier.backbone.decoding_version)

    def _decode(self, image: inputs.ImageInput) -> tuple[inputs.ImageInput, np.ndarray | str]:
        """Adds the pixels, or the reason why a file has none."""
        if not isinstance(image, Path):
            return image, self._inference.preprocessor(image)
        try:
            return image, self._inference.preprocessor(image.read_bytes())
        except images.UNKNOWN_FORMAT:
            return image, "its format is unknown"
        except images.UNREADABLE as error:
            return image, get_first_line(error)
