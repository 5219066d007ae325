"""A trained model of any task, as kept in a run's model/ directory."""

import abc
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from ieam_jax.data.image_sources import ImageSource
from ieam_jax.data.preprocessing import Preprocessor, ResizeMethod
from ieam_jax.evaluation.calibration import Calibration
from ieam_jax.evaluation.unknown import measure_familiarity
from ieam_jax.registry import Registry
from ieam_jax.storage import formats
from ieam_jax.storage.arrays import load_arrays, save_arrays
from ieam_jax.storage.layout import MODEL_DESCRIPTION
from ieam_jax.utils import files
from ieam_jax.utils.vectors import compute_softmax
from ieam_jax.weights.backbone import Backbone, Variables

_WEIGHTS = "weights.safetensors"
_MAX_CHUNK_SIZE, _MAX_CHUNK_SCORES = 20_000, 2**23

HeadState = dict[str, Any]  # A pytree of arrays.
Outputs = Float[Array, "images width"]


class Assessment(NamedTuple):
    """A model without a calibration gives only scores."""

    scores: Float[Array, "images columns"]
    probabilities: Float[Array, "images columns"] | None
    is_unknown: Bool[Array, " images"] | None


@dataclasses.dataclass(frozen=True)
class Classifier(abc.ABC):
    """Pixels become outputs, and outputs become scores, in pure functions of explicit arrays.

    Attributes:
        variables: empty for a model that was fitted to features, and therefore takes no images.
        learned_images: the first eight bytes of the digest of each of a user's training images.
    """

    backbone: Backbone
    variables: Variables
    _: dataclasses.KW_ONLY
    stored_calibration: Calibration | None = None
    learned_images: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.uint64))

    resize_method: ClassVar[ResizeMethod]  # Unless the backbone has its own.

    @classmethod
    def get_preprocessor(cls, backbone: Backbone) -> Preprocessor:
        return backbone.get_preprocessor(cls.resize_method)

    @property
    def preprocessor(self) -> Preprocessor:
        return self.get_preprocessor(self.backbone)

    @property
    def base(self) -> "Classifier":
        """The model without the evidence of names. Its candidates and outputs come first."""
        return self

    @classmethod
    def get_base(cls, classifier: "Classifier") -> Self:
        """`classifier.base`, which must be of this class."""
        assert isinstance(classifier.base, cls)
        return classifier.base

    def complete_outputs(
        self, base_outputs: np.ndarray, images: ImageSource, indices: np.ndarray
    ) -> np.ndarray:
        """This model's outputs for some images, given those of `base`."""
        return base_outputs

    @property
    def backbone_variables(self) -> Variables:
        return self.variables

    @property
    @abc.abstractmethod
    def candidate_names(self) -> list[str]:
        """The class of each column of `score`."""

    @property
    def evidence_names(self) -> list[str]:
        """What `find_evidence` indexes. It is empty for a model that explains nothing."""
        return []

    @property
    @abc.abstractmethod
    def head_state(self) -> HeadState: ...

    @property
    def calibration(self) -> Calibration | None:
        return self.stored_calibration

    @property
    def detects_unknown(self) -> bool:
        return bool(self.calibration and not np.isnan(self.calibration.parameters.min_familiarity))

    @property
    def output_width(self) -> int | None:
        return self.calibration.references.shape[1] if self.calibration else None

    @property
    def is_unseen(self) -> Bool[np.ndarray, " candidates"]:
        """Which candidates are known from no image."""
        return np.zeros(len(self.candidate_names), bool)

    @property
    def state(self) -> HeadState:
        """The arrays that `assess` takes."""
        references = self.calibration and self.calibration.references
        return {"head": self.head_state, "references": references}

    @abc.abstractmethod
    def compute_outputs(self, variables: Variables, pixels: Array) -> Outputs: ...

    @abc.abstractmethod
    def score(self, state: HeadState, outputs: Outputs) -> Float[Array, "images candidates"]:
        """The highest score names the class."""

    @abc.abstractmethod
    def score_on_host(self, outputs: np.ndarray) -> np.ndarray:
        """The same from NumPy arrays of any length, for which it mostly need not compile."""

    def assess(
        self, state: HeadState, outputs: Any, columns: np.ndarray, scores: Any = None
    ) -> Assessment:
        """Among the candidates in `columns`. Given their `scores`, it takes NumPy arrays too."""
        scores = self.score(state["head"], outputs)[:, columns] if scores is None else scores
        if not self.calibration:
            return Assessment(scores, None, None)
        seen_scale, unseen_scale, _ = self.calibration.parameters
        scales = np.where(self.is_unseen[columns], unseen_scale, seen_scale).astype(np.float32)
        scales = scores.__array_namespace__().asarray(scales)[scores.argmax(axis=1), None]
        probabilities = compute_softmax(scores * scales)
        if not self.detects_unknown:
            return Assessment(scores, probabilities, None)
        best = scores.__array_namespace__().asarray(columns)[scores.argmax(axis=1)]
        return Assessment(scores, probabilities, self.flag_unknown(state, outputs, best))

    def flag_unknown(self, state: HeadState, outputs: Any, best_columns: Any) -> Any:
        """Which images seem to be of none of the classes, given each one's best candidate."""
        assert self.calibration
        threshold = self.calibration.parameters.min_familiarity
        return measure_familiarity(state["references"], outputs) < threshold

    @abc.abstractmethod
    def adapt(
        self, outputs: np.ndarray, columns: np.ndarray, is_known: np.ndarray, offsets: Any = 0.0
    ) -> np.ndarray:
        """The scores of `columns`, after adapting to the unlabelled images that are known.

        `offsets` are other evidence, which is added to the scores beforehand.
        """

    def check_adaptable(self) -> None:  # noqa: B027
        """Refuses a model whose head cannot `adapt`."""

    @property
    def max_chunk_size(self) -> int:
        """How many images are scored, and adapt, together on the host."""
        return min(_MAX_CHUNK_SIZE, _MAX_CHUNK_SCORES // len(self.candidate_names))

    def split_into_chunks(self, outputs: np.ndarray) -> list[np.ndarray]:
        return np.array_split(outputs, -(-len(outputs) // self.max_chunk_size))

    def score_test_outputs(self, outputs: np.ndarray, *, adapt: bool) -> Iterator[np.ndarray]:
        """In chunks. Every test image is of a known class."""
        columns = np.arange(len(self.candidate_names))
        for rows in self.split_into_chunks(outputs):
            is_known = np.ones(len(rows), bool)
            yield self.adapt(rows, columns, is_known) if adapt else self.score_on_host(rows)

    def predict_columns(self, outputs: np.ndarray, *, adapt: bool = False) -> np.ndarray:
        chunks = self.score_test_outputs(outputs, adapt=adapt)
        return np.concatenate([scores.argmax(axis=1) for scores in chunks])

    def find_known(self, outputs: np.ndarray) -> Bool[np.ndarray, " images"]:
        if not (calibration := self.calibration):
            return np.ones(len(outputs), bool)
        familiarity = measure_familiarity(calibration.references, outputs)
        return familiarity >= calibration.parameters.min_familiarity

    def with_backbone(self, backbone: Backbone, variables: Variables) -> Self:
        """The network whose features the head was fitted to."""
        return dataclasses.replace(self, backbone=backbone, variables=variables)

    def map_backbones(self, transform: Callable[[Backbone], Backbone]) -> Self:
        """The same model, with networks that run in another way."""
        return dataclasses.replace(self, backbone=transform(self.backbone))

    def with_learned_images(self, digests: Iterable[str]) -> Self:
        learned = np.union1d(self.learned_images, _shorten_digests(digests))
        return dataclasses.replace(self, learned_images=learned)

    def has_learned(self, digests: Iterable[str]) -> Bool[np.ndarray, " images"]:
        return np.isin(_shorten_digests(digests), self.learned_images)

    def find_evidence(
        self, state: HeadState, outputs: Outputs, columns: Int[Array, " images"]
    ) -> Int[Array, "images count"]:
        """What supports each image's column of `score`, strongest first, and padded with -1."""
        return jnp.zeros((len(outputs), 0), int)

    @abc.abstractmethod
    def with_table(self, path: Path) -> tuple[Self, list[str]]:
        """Adds the classes of an attribute table. Also returns their names."""

    @abc.abstractmethod
    def with_examples(self, examples: Mapping[str, np.ndarray], *, only: bool) -> Self:
        """Adds classes by their images' outputs. With `only`, it may drop the other classes."""

    @abc.abstractmethod
    def to_stored(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The JSON description and the arrays, without the backbone's description."""

    @classmethod
    @abc.abstractmethod
    def from_stored(
        cls, backbone: Backbone, description: Mapping[str, Any], arrays: dict[str, Any]
    ) -> Self: ...

    def serialize(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """`to_stored`, with what all models share. `deserialize_classifier` is the inverse."""
        description, arrays = self.to_stored()
        calibration = self.stored_calibration
        arrays["calibration"] = calibration.to_arrays() if calibration else {}
        common = {
            "task": CLASSIFIERS.get_name(type(self)),
            "backbone": self.backbone.to_dict(),
            "precision": self.backbone.precision,
            "decoding_version": self.backbone.decoding_version,
        }
        return common | description, arrays | {"learned_images": self.learned_images}

    def save(self, directory: Path) -> None:
        """A directory without its description holds no model, so that is written last."""
        description, arrays = self.serialize()
        directory.mkdir(exist_ok=True)
        with files.atomic_file(directory / _WEIGHTS) as partial:
            save_arrays(partial, arrays)
            (directory / MODEL_DESCRIPTION).unlink(missing_ok=True)
        formats.MODEL.write(directory / MODEL_DESCRIPTION, description)


CLASSIFIERS = Registry[type[Classifier]](
    "task",
    *("ieam_jax.zsl.classifier", "ieam_jax.fewshot.classifier"),
    *("ieam_jax.names.classifier", "ieam_jax.names.joint"),
)


def load_classifier(directory: Path) -> Classifier:
    description = formats.MODEL.read(directory / MODEL_DESCRIPTION)
    advice = "Restore it from a copy, or delete the run's results.json and run its command again."
    return deserialize_classifier(description, load_arrays(directory / _WEIGHTS, advice))


def deserialize_classifier(description: Mapping[str, Any], arrays: dict[str, Any]) -> Classifier:
    """In the precision that it was tested in, if that is fast here."""
    precision = "auto" if description["precision"] == "bf16" else description["precision"]
    backbone = Backbone.from_dict(description["backbone"]).with_precision(precision)
    backbone = dataclasses.replace(backbone, decoding_version=description["decoding_version"])
    calibration = Calibration.from_arrays(arrays.pop("calibration", None))
    learned_images = arrays.pop("learned_images", _shorten_digests([]))
    classifier = CLASSIFIERS.get(description["task"]).from_stored(backbone, description, arrays)
    return dataclasses.replace(
        classifier, stored_calibration=calibration, learned_images=learned_images
    )


def _shorten_digests(digests: Iterable[str]) -> np.ndarray:
    return np.array([int(digest[:16], 16) for digest in digests], np.uint64)
