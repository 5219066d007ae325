"""Episodes: a few classes, with a few labelled images and a few queries of each."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Int, UInt32

from ieam_jax.errors import UserError


class Episode(NamedTuple):
    """Indices into the labels. Row n of both holds images of the episode's class n."""

    support: Int[Array, "ways shots"]
    query: Int[Array, "ways queries"]


@dataclasses.dataclass(frozen=True)
class EpisodeShape:
    ways: int
    shots: int
    queries: int

    @property
    def image_count(self) -> int:
        return self.ways * (self.shots + self.queries)

    def check(self, labels: np.ndarray, names: Sequence[str] | None = None) -> None:
        """Raises an error unless every class can take part. `names` is indexed by label."""
        if min(self.ways, self.shots, self.queries) < 1:
            raise UserError(f"Ways, shots and queries must be at least 1, unlike in {self}.")
        classes, sizes = np.unique(labels[labels >= 0], return_counts=True)
        if len(classes) < self.ways:
            raise UserError(
                f"A {self.ways}-way episode cannot be drawn from {len(classes)} classes. "
                "Ask for fewer ways."
            )
        if sizes.min() < self.shots + self.queries:
            label = classes[sizes.argmin()]
            raise UserError(
                f"Class {names[label] if names else label} has {sizes.min()} images, and an "
                f"episode takes {self.shots + self.queries} of each class: {self.shots} shots and "
                f"{self.queries} queries. Ask for fewer."
            )


def sample_episode(
    key: Array, labels: Int[ArrayLike, " images"], ways: int, shots: int, queries: int
) -> Episode:
    """Draws classes uniformly, and distinct images of each. It can be jitted and vmapped.

    Labels may come in any order, and images with a negative one are left out. If the labels are
    traced, their values are unknown here, so call `EpisodeShape.check` on them first.
    """
    if not isinstance(labels, jax.core.Tracer):
        EpisodeShape(ways, shots, queries).check(np.asarray(labels))
    labels = jnp.asarray(labels, int)
    order = jnp.argsort(labels)
    # Along `order`, each image's class, counted from 0. Those left out come first, as class -1.
    ordered = labels[order]
    ranks = jnp.cumsum((jnp.diff(ordered, prepend=-1) != 0) & (ordered >= 0)) - 1
    bits = jax.random.bits(key, (ways, 1 + shots + queries))  # One draw compiles faster than two.
    classes = sample_distinct(bits[:, 0], ranks[-1] + 1)
    starts, ends = jnp.searchsorted(ranks, jnp.stack([classes, classes + 1]))
    images = order[starts[:, None] + sample_distinct(bits[:, 1:], ends - starts)]
    return Episode(images[:, :shots], images[:, shots:])


class Imbalance(NamedTuple):
    """Queries in Dirichlet proportions (Veilleux et al.).

    Attributes:
        pool_size: the distinct queries that a class can give. Further ones repeat them.
    """

    concentration: float
    pool_size: int


def select_unbalanced_queries(
    key: Array, pool: Int[Array, "ways pool_size"], total: int, concentration: float
) -> tuple[Int[Array, " total"], Int[Array, " total"]]:
    """Some of each class's images, and their classes."""
    proportions = jax.random.dirichlet(key, jnp.full(len(pool), concentration))
    starts = jnp.round(total * (jnp.cumsum(proportions) - proportions)).astype(int)
    labels = jnp.searchsorted(starts, jnp.arange(total), side="right") - 1
    return pool[labels, (jnp.arange(total) - starts[labels]) % pool.shape[1]], labels


def sample_distinct(
    bits: UInt32[Array, "*batch count"], upper_bound: Int[ArrayLike, "#*batch"]
) -> Int[Array, "*batch count"]:
    """Turns rows of random bits into distinct integers below `upper_bound`, in random order."""
    indices = jnp.arange(bits.shape[-1])
    # Draw n is a rank among the numbers that the draws before it left over. From last to first,
    # each draw shifts the later ones that are not below it.
    ranks = (bits % (jnp.asarray(upper_bound)[..., None] - indices).astype(bits.dtype)).astype(int)

    def shift_later_ranks(ranks: Array, index: Array) -> tuple[Array, None]:
        return ranks + ((indices > index) & (ranks >= ranks[..., index, None])), None

    return lax.scan(shift_later_ranks, ranks, indices, reverse=True)[0]
