"""Accuracy over many episodes, from features."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from ieam_jax.config.few_shot_schema import FewShotConfig
from ieam_jax.fewshot.episodes import (
    Episode,
    EpisodeShape,
    Imbalance,
    sample_episode,
    select_unbalanced_queries,
)
from ieam_jax.fewshot.heads import Head
from ieam_jax.fewshot.transduction import create_test_head
from ieam_jax.inference.batched import put_replicated
from ieam_jax.runtime import devices, targets
from ieam_jax.runtime.parallel import compile_data_parallel

# A device adapts at once as many episodes as hold this many feature values. For an accelerator
# that is all of the default 600. A CPU is four times faster on groups that stay in its cache.
_MAX_GROUP_VALUES = 2**27
_MAX_GROUP_VALUES_ON_CPU = 2**22


def list_test_shapes(config: FewShotConfig) -> list[EpisodeShape]:
    test = config.test
    return [EpisodeShape(test.ways, shots, test.queries) for shots in sorted(set(test.shots))]


def evaluate_features(
    config: FewShotConfig,
    features: np.ndarray,
    labels: np.ndarray,
    names: Sequence[str] | None = None,
    head: Head | None = None,
) -> dict[str, dict[str, float]]:
    """The accuracy and its interval by shot count, for the config's `head` and `test`."""
    head, shapes = create_test_head(config.head, head), list_test_shapes(config)
    for shape in shapes:
        shape.check(labels, names)
    settings = (
        config.test.episodes,
        config.test.seed,
        config.train.strategy,
        config.test.concentration,
    )
    # Compiling takes about as long as running, and each shot count has a program of its own.
    with ThreadPoolExecutor(2) as pool:
        accuracies = pool.map(
            lambda shape: episode_accuracies(head, features, labels, shape, *settings), shapes
        )
        return {
            str(shape.shots): summarize_accuracies(x)
            for shape, x in zip(shapes, accuracies, strict=True)
        }


def episode_accuracies(
    head: Head,
    features: Float[np.ndarray | Array, "images features"],
    labels: Int[np.ndarray, " images"],
    shape: EpisodeShape,
    episodes: int,
    seed: int = 0,
    strategy: str = "pmap",
    concentration: float | None = None,
    params: Mapping[str, Any] | None = None,
) -> Float[np.ndarray, " episodes"]:
    """Each episode's accuracy in percent. Episode n depends on the seed and n alone.

    Args:
        concentration: of the Dirichlet distribution by which classes share the queries, if any.
        params: a loss's, from which the head takes its learned settings without compiling again.
    """
    features = features if isinstance(features, Array) else np.asarray(features)
    shape.check(labels)
    if len(features) != len(labels):
        raise ValueError(f"There are {len(features)} features and {len(labels)} labels.")
    if not features.__array_namespace__().isfinite(features).all():
        raise ValueError("The features must be finite.")
    device_count = devices.get_device_count(local=True)
    max_values = _MAX_GROUP_VALUES_ON_CPU if targets.is_cpu() else _MAX_GROUP_VALUES
    group_size = min(
        max(max_values // (shape.image_count * features.shape[1]), 1),
        math.ceil(episodes / device_count),
    )
    group_count = device_count * math.ceil(episodes / device_count / group_size)
    keys = draw_episode_keys(seed, group_count * group_size).reshape(group_count, group_size, 2, 2)
    imbalance = None
    if concentration:
        min_size = int(np.unique(labels[labels >= 0], return_counts=True)[1].min())
        imbalance = Imbalance(
            concentration, min(min_size - shape.shots, shape.ways * shape.queries)
        )
    learned = head.select_learned(params or {})
    shared = put_replicated((features.astype(np.float32), labels, learned))
    sharded_keys = jax.device_put(keys, devices.get_batch_sharding(local=True))
    run_episodes = _compile_episodes(head, shape, imbalance, strategy)
    return np.asarray(run_episodes(shared, sharded_keys)).ravel()[:episodes]


def draw_episode_keys(seed: int, count: int) -> np.ndarray:
    """Two keys' data per episode. Splitting keys in JAX takes longer to compile than to run."""
    return np.random.default_rng(seed).integers(2**32, size=(count, 2, 2), dtype="uint32")


def summarize_accuracies(accuracies: np.ndarray) -> dict[str, float]:
    """The mean, and the half-width of its 95% interval."""
    accuracies = accuracies.astype(np.float64)
    ci95 = 1.96 * accuracies.std() / math.sqrt(len(accuracies))
    return {"accuracy": float(accuracies.mean()), "ci95": float(ci95)}


def run_episode(
    head: Head, shape: EpisodeShape, features: Array, labels: Array, key_data: Array
) -> tuple[Episode, Int[Array, "ways queries"]]:
    """Draws an episode from two keys' data, and predicts each query's class among its ways."""
    sample_key, fit_key = jax.random.wrap_key_data(key_data, impl="threefry2x32")
    support, query = episode = sample_episode(sample_key, labels, *dataclasses.astuple(shape))
    return episode, _predict(head, fit_key, features, support, query.ravel()).reshape(query.shape)


def _predict(head: Head, key: Array, features: Array, support: Array, queries: Array) -> Array:
    ways, shots = support.shape
    support_labels = jnp.asarray(np.arange(ways).repeat(shots))
    fitted = head.fit(key, features[support.ravel()], support_labels, ways)
    return head.score_together(fitted, features[queries]).argmax(axis=1)


def _measure_unbalanced_episode(
    head: Head, shape: EpisodeShape, imbalance: Imbalance, *inputs: Array
) -> Array:
    features, labels, key_data = inputs
    sample_key, key = jax.random.wrap_key_data(key_data, impl="threefry2x32")
    fit_key, share_key = jax.random.split(key)
    support, pool = sample_episode(sample_key, labels, shape.ways, shape.shots, imbalance.pool_size)
    total = shape.ways * shape.queries
    queries, truths = select_unbalanced_queries(share_key, pool, total, imbalance.concentration)
    return 100 * jnp.mean(_predict(head, fit_key, features, support, queries) == truths)


@functools.cache
def _compile_episodes(
    head: Head, shape: EpisodeShape, imbalance: Imbalance | None, strategy: str
) -> Callable[[Any, Any], Array]:
    def run_on_device(shared: Any, keys: Array) -> Array:
        *data, learned = shared

        def compute_accuracy(key_data: Array) -> Array:
            trained = head.with_learned(learned)
            if imbalance:
                return _measure_unbalanced_episode(trained, shape, imbalance, *data, key_data)
            predictions = run_episode(trained, shape, data[0], data[1], key_data)[1]
            return 100 * jnp.mean(predictions == np.arange(shape.ways)[:, None])

        return lax.map(jax.vmap(compute_accuracy), keys)

    return compile_data_parallel(run_on_device, strategy, short_lived=True)
