"""The Gaussian head: a closed-form classifier on a backbone's features.

Kernel ridge regression predicts each class's mean feature from its attributes. Features and means
are compared by cosine, after whitening by how much images vary and by the regression's errors.
"""

import dataclasses
from typing import Self

import numpy as np
from jax import Array
from jaxtyping import Float

from ieam_jax.config import zero_shot_schema
from ieam_jax.utils.vectors import compute_class_means, l2_normalize
from ieam_jax.weights.backbone import Readout
from ieam_jax.zsl.evidence import regress_attributes
from ieam_jax.zsl.heads import ZERO_SHOT_HEADS, Attributes, FeatureHead, check_variance

_MAX_RELATIVE_DEVIATION = 2  # Times the median attribute's deviation.
_NEIGHBOR_COUNT = 5
# The exact regression takes memory that is quadratic in the seen classes, and cubic time.
_MAX_EXACT_CLASSES, _LANDMARK_COUNT = 4096, 2048
_BLOCK_SIZE = 512
_SEARCH_SPACE = {
    "shrinkage": (0.3, 3.0),
    "ridge": (0.01, 0.1),
    "sharpness": (0.1, 1.0),
    "evenness": (0.2,),
    "crowding": (0.1,),
}


@dataclasses.dataclass(frozen=True)
class Settings:
    """docs/frozen.md explains these. Validation starts from the defaults."""

    sharpness: float = 0.3
    ridge: float = 0.03
    shrinkage: float = 1.0
    evenness: float = 0.0
    crowding: float = 0.0
    prior_classes: float = 0.0

    def get_scarcity(self, seen_count: int) -> float:
        """From 0 for many seen classes to 1 for few. It is one half at `prior_classes`."""
        return self.prior_classes**2 / (self.prior_classes**2 + seen_count**2)

    def adjust(self, seen_count: int) -> "Settings":
        """Few classes predict a mean poorly, and the errors lie along what tells them apart."""
        scarcity = self.get_scarcity(seen_count)
        return Settings(
            sharpness=self.sharpness * (1 + 2 * scarcity),
            ridge=self.ridge * (1 + 2 * scarcity),
            shrinkage=self.shrinkage * (1 + 6 * scarcity),
            evenness=self.evenness - 0.4 * scarcity**2,
            crowding=self.crowding,
        )


@dataclasses.dataclass(frozen=True)
class Statistics:
    """All that the head takes from the training images."""

    centre: Float[np.ndarray, "parts width"]
    means: Float[np.ndarray, "seen features"]
    covariance: Float[np.ndarray, "features features"]

    @classmethod
    def of(cls, features: np.ndarray, labels: np.ndarray, parts: int) -> "Statistics":
        centre = features.mean(axis=0, dtype=float).reshape(parts, -1)
        classes, indices = np.unique(labels, return_inverse=True)
        rows = _normalize_parts(features, centre)
        means, _ = compute_class_means(rows, indices, len(classes))
        rows -= means[indices]
        return cls(centre, means, rows.T @ rows / len(rows))


def _normalize_parts[A: (np.ndarray, Array)](features: A, centre: np.ndarray) -> A:
    """Each part of the readout at unit length, since their scales differ severalfold."""
    parts = l2_normalize(features.reshape(-1, *centre.shape) - centre)
    return parts.reshape(-1, centre.size)


def _embed_attributes(attributes: np.ndarray, seen: np.ndarray) -> np.ndarray:
    roots = np.sign(attributes) * np.sqrt(np.abs(attributes))
    roots -= roots[seen].mean(axis=0)
    check_variance(roots[seen])
    # A column in other units, such as grams beside yes and no, must not dominate the rest.
    deviations = roots[seen].std(axis=0)
    max_deviation = _MAX_RELATIVE_DEVIATION * np.median(deviations[deviations > 1e-9])
    return l2_normalize(roots / np.maximum(deviations / max_deviation, 1))


def _compute_kernel(left: np.ndarray, right: np.ndarray, sharpness: float) -> np.ndarray:
    kernel = left @ right.T
    kernel -= 1
    kernel *= sharpness
    return np.exp(kernel, out=kernel)


def _solve_exactly(
    embeddings: np.ndarray, means: np.ndarray, settings: Settings
) -> tuple[np.ndarray, np.ndarray]:
    """Kernel ridge regression's coefficients, and its leave-one-out residuals."""
    kernel = _compute_kernel(embeddings, embeddings, settings.sharpness)
    inverse = np.linalg.inv(kernel + settings.ridge * np.eye(len(kernel)))
    coefficients = inverse @ means
    return coefficients, coefficients / np.diag(inverse)[:, None]


def _solve_with_landmarks(
    embeddings: np.ndarray, means: np.ndarray, settings: Settings
) -> tuple[np.ndarray, np.ndarray]:
    """The same by Nyström's approximation, in which only some classes have coefficients."""
    import scipy.linalg  # It is slow to import, and `predict` does without.

    rows = np.linspace(0, len(embeddings) - 1, _LANDMARK_COUNT).astype(int)
    kernel = _compute_kernel(embeddings, embeddings[rows], settings.sharpness)
    # With K as `kernel` and L as its landmarks' rows, the coefficients are (KᵀK + ridge·L)⁻¹ Kᵀy.
    # K's columns are nearly dependent, so that is solved in a basis in which L is the identity.
    root = np.linalg.cholesky(kernel[rows] + 1e-8 * np.eye(len(rows)))
    basis = scipy.linalg.solve_triangular(root, kernel.T, lower=True, overwrite_b=True)
    factor = np.linalg.cholesky(basis @ basis.T + settings.ridge * np.eye(len(rows)))
    weights = scipy.linalg.cho_solve((factor, True), basis @ means)
    coefficients, residuals = np.zeros_like(means), means - basis.T @ weights
    coefficients[rows] = scipy.linalg.solve_triangular(root.T, weights)
    basis = scipy.linalg.solve_triangular(factor, basis, lower=True, overwrite_b=True)
    leverages = np.einsum("mn,mn->n", basis, basis)
    return coefficients, residuals / (1 - leverages[:, None])


@ZERO_SHOT_HEADS.register("gaussian")
@dataclasses.dataclass(frozen=True)
class GaussianHead(FeatureHead[Settings, Statistics]):
    """`means`, and the regression's `coefficients`, are whitened and have a row per seen class.

    `noise` is the mean squared distance of a whitened image from its class's mean.
    """

    centre: Float[np.ndarray, "parts width"]
    whitening: Float[np.ndarray, "features features"]
    means: Float[np.ndarray, "seen features"]
    coefficients: Float[np.ndarray, "seen features"]
    noise: Float[np.ndarray, " 1"]

    settings_class = Settings
    search_space = _SEARCH_SPACE
    default_gamma = 0.03  # docs/own-data.md gives its source.
    attribute_scaling = "square_root"
    default_scale = 23.0

    @classmethod
    def read_fields(cls, config: zero_shot_schema.Head) -> dict[str, object]:
        return {name: x for name, x in config if name in vars(Settings()) and x is not None}

    @classmethod
    def summarize(cls, features: np.ndarray, labels: np.ndarray, readout: Readout) -> Statistics:
        return Statistics.of(features, labels, readout.part_count)

    @classmethod
    def fit(
        cls, summary: Statistics, seen_attributes: np.ndarray, settings: Settings, readout: Readout
    ) -> Self:
        import scipy.linalg

        seen = _embed_attributes(seen_attributes, np.arange(len(seen_attributes)))
        solve = _solve_exactly if len(seen) <= _MAX_EXACT_CLASSES else _solve_with_landmarks
        adjusted = settings.adjust(len(seen))
        coefficients, residuals = solve(seen, summary.means, adjusted)
        error_weight = (1 - 0.9 * settings.get_scarcity(len(seen))) / len(residuals)
        covariance = summary.covariance + error_weight * (residuals.T @ residuals)
        floor = adjusted.shrinkage * np.trace(covariance) / len(covariance) + 1e-12
        root = np.linalg.cholesky(covariance + floor * np.eye(len(covariance)))
        whitening = scipy.linalg.lapack.dtrtri(root, lower=True)[0].T
        whitened = summary.means @ whitening, coefficients @ whitening
        noise = np.sum(summary.covariance @ whitening * whitening).reshape(1)
        return cls(settings, readout, summary.centre, whitening, *whitened, noise)

    def embed_attributes(self, attributes: Attributes, seen: np.ndarray) -> Attributes:
        return _embed_attributes(attributes, seen)

    def targets(self, attributes: np.ndarray, seen: np.ndarray) -> np.ndarray:
        """What `scores` compares with, for each class: a direction, and last, a bias."""
        embeddings = _embed_attributes(attributes, seen)
        rows = np.flatnonzero(self.coefficients.any(axis=1))
        landmarks, coefficients = embeddings[seen][rows], self.coefficients[rows]
        means, biases = np.zeros((len(embeddings), self.means.shape[1])), np.zeros(len(embeddings))
        means[seen], seen_directions = self.means, l2_normalize(self.means)
        unseen = np.setdiff1d(np.arange(len(embeddings)), seen)
        for block in np.split(unseen, range(_BLOCK_SIZE, len(unseen), _BLOCK_SIZE)):
            kernel = _compute_kernel(embeddings[block], landmarks, self._adjusted.sharpness)
            means[block] = kernel @ coefficients
            if self.settings.crowding:  # A mean among many seen classes would attract their images.
                cosines = np.sort(l2_normalize(means[block]) @ seen_directions.T, axis=1)
                biases[block] = -self.settings.crowding * cosines[:, -_NEIGHBOR_COUNT:].mean(axis=1)
        return np.column_stack([self._correct_norms(means), biases])

    def compute_example_target(self, outputs: np.ndarray) -> np.ndarray:
        # Noise in a mean of few examples lowers its cosines by about this factor.
        correction = np.sqrt(1 + self.noise / len(outputs) / self._mean_norm**2)
        return np.append(l2_normalize(self._whiten(outputs).mean(axis=0)) * correction, 0)

    def scores[A: (np.ndarray, Array)](self, outputs: A, targets: A) -> A:
        return l2_normalize(self._whiten(outputs)) @ targets[:, :-1].T + targets[:, -1]

    def embed_for_adaptation(
        self, outputs: np.ndarray, targets: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        return l2_normalize(self._whiten(outputs)), l2_normalize(targets[:, :-1])

    def get_biases(self, targets: np.ndarray) -> np.ndarray:
        return targets[:, -1]

    def detect_attributes(self, outputs: Array, seen_embeddings: Array) -> Array:
        return regress_attributes(self._whiten(outputs), self.means, seen_embeddings)

    def _whiten[A: (np.ndarray, Array)](self, outputs: A) -> A:
        return _normalize_parts(outputs, self.centre) @ self.whitening

    def _correct_norms(self, means: np.ndarray) -> np.ndarray:
        """A mean far from the centre has higher cosines with its images. This offsets that."""
        norms = np.linalg.norm(means, axis=1, keepdims=True)
        return (
            l2_normalize(means)
            * np.maximum(norms / self._mean_norm, 0.25) ** -self._adjusted.evenness
        )

    @property
    def _adjusted(self) -> Settings:
        return self.settings.adjust(len(self.means))

    @property
    def _mean_norm(self) -> float:
        return np.linalg.norm(self.means, axis=1).mean() + 1e-12
